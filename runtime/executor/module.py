"""A compiled module on a device, with its weights and a KV cache for each of its layers."""

import errno
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.executor.arguments import CpuArguments, MappedArguments, ResultShape, UploadedArguments, power_of_two
from runtime.executor.build_file import BuildFile
from runtime.executor.device import Array, Device, DeviceArray, call_as_batch_thread
from runtime.executor.memory import Parameters, lookup_only_parameters
from runtime.format.batch import Batch
from runtime.format.layout import round_up
from runtime.format.manifest import PAGE, PARAMETER_SCOPE, CacheShape, Manifest
from runtime.system.advice import option
from runtime.system.disk import readable_size
from runtime.system.errors import IREE_ERRORS, IngotError, TooLarge, first_line

REBUILD = "Export the model on this machine with no --target or compile_flags, or use another --backend."
_LEAST_SCRATCH = 2**20

Argument = Array | DeviceArray


class CompiledModule:
    """A build's model, or its draft, loaded into IREE. For one thread at a time."""

    def __init__(
        self,
        path: Path,
        weights: list[Path],
        manifest: Manifest,
        device: Device,
        slots: int,
        window_slots: int | None = None,
        recurrent_states: int = 0,
        is_draft: bool = False,
    ) -> None:
        """The caches of windowed layers have `window_slots`, if that is given. A hybrid has so many rows of states."""
        self.device = device
        self.capacity, self.window_capacity = round_up(slots, PAGE), round_up(window_slots or slots, PAGE)
        part = manifest.draft if is_draft and manifest.draft else manifest
        _check_sizes(part.parameters, manifest, device)
        try:
            code, *files = (BuildFile(each, manifest.files[each.name]) for each in (path, *weights))
            lookup_only = lookup_only_parameters(part.parameters)
            self._parameters = Parameters(files, device.is_cpu, lookup_only, part.shape.vocab_size, is_draft)
            index = self._parameters.index
            found = {name: entry.length for name, entry in index.items()}
            for name, size in part.parameters.items():
                if found.get(name) != size:  # IREE silently accepts a parameter that is too long.
                    mismatch = f"{weights[0]} has {found.get(name, 0)} bytes of {name}, but {path.name} reads {size}."
                    raise IngotError(f"{mismatch} Remove the build and export the model again.")
            instance = rt.VmInstance()
            self._module = _read_module(instance, code)
            provider = rt.create_io_parameters_module(instance, index.create_provider(scope=PARAMETER_SCOPE))
            modules = [provider, rt.create_hal_module(instance, device.hal), self._module]
            with self._parameters.unchanged():
                self._context = rt.VmContext(instance, modules)
        except (*IREE_ERRORS, OSError) as error:
            raise self._user_error(f"cannot load {path}", error) from error
        self._entry_points = {name: self._module.lookup_function(name) for name in self._module.function_names}
        cache_type, self.recurrent_states = manifest.precision if is_draft else manifest.cache_type, recurrent_states
        self._caches = [self._allocate_cache(each, cache_type, slots) for each in part.shape.caches]
        self._caches += [self._allocate(recurrent_states, each, "f32", slots) for each in part.shape.recurrent_sizes]
        on_gpu = MappedArguments if manifest.gpu_features else UploadedArguments
        self._arguments = CpuArguments(device) if device.is_cpu else on_gpu(device)
        self._scratch: rt.HalBuffer = device.allocate(_LEAST_SCRATCH) if manifest.gpu_features else None
        self._last_call: tuple[str, list[rt.HalBufferView]] | None = None
        self._inputs = rt.VmVariantList(0)  # The last call's.

    def __del__(self) -> None:
        vars(self).pop("_context", None)  # It borrows the parameters' memory, so it must go first.

    def call(
        self,
        name: str,
        batch: Batch,
        before: Sequence[Argument],
        after: Sequence[Argument],
        shapes: Sequence[ResultShape],
        wanted: Sequence[int],
    ) -> list[NDArray[np.float32]]:
        """Call `name(metadata, slots, *before, *caches, *after)` on a checked batch, and return the `wanted` results.

        `shapes` has that of each result before the caches.
        """
        device, arguments = self.device, [batch.metadata, batch.read_slots, *before, *after]
        if (size := 4 * math.prod(shapes[0])) > device.max_buffer:
            sizes = f"{readable_size(size)}, and {device.hardware.name} takes {readable_size(device.max_buffer)}"
            raise TooLarge(f"The logits of {shapes[0][0]} tokens have {sizes} in one buffer. Ask for fewer at once.")
        try:
            device.make_current()
            views = [
                each.view if isinstance(each, DeviceArray) else self._arguments.put(place, each)
                for place, each in enumerate(arguments)
            ]
            views += self._arguments.result_buffers(shapes)
            if (name, views) != self._last_call:  # In plain decoding, only their contents change.
                split = 2 + len(before)
                self._inputs = self._input_list(name, [*views[:split], *(x.view for x in self._caches), *views[split:]])
                self._last_call = name, views
            outputs, inputs = rt.VmVariantList(3 + len(self._caches)), self._inputs
            with self._parameters.unchanged():
                if device.is_cpu:
                    self._parameters.load_embeddings(batch.metadata)
                    call_as_batch_thread(self._context.invoke, self._entry_points[name], inputs, outputs)
                else:
                    if any(isinstance(each, DeviceArray) for each in after):  # Or a removed tenant would stay.
                        self._last_call, self._inputs = None, rt.VmVariantList(0)
                    self._context.invoke(self._entry_points[name], inputs, outputs)
            return [self._arguments.result(index, outputs) for index in wanted]
        except (*IREE_ERRORS, OSError, MemoryError) as error:
            raise self._user_error("failed in a step", error) from error

    def _input_list(self, name: str, views: list[rt.HalBufferView]) -> rt.VmVariantList:
        """List a call's arguments. A fast GPU build's last is its temporary memory, whose size it tells."""
        refs = [each.ref for each in views]
        if query := self._entry_points.get(f"{name}$async_transients_size"):
            unused, size = rt.HalFence(0).ref, rt.VmVariantList(1)
            self._context.invoke(query, _listed([*refs, self._scratch.ref, unused, unused]), size)
            if (needed := size.get_variant(0)) > self._scratch.byte_length():
                self._scratch = self.device.allocate(power_of_two(needed))
            refs.append(self._scratch.ref)
        return _listed(refs)

    def _allocate_cache(self, shape: CacheShape, cache_type: str, slots: int) -> DeviceArray:
        capacity, device = self.window_capacity if shape.is_windowed else self.capacity, self.device
        if capacity * shape.token_bytes(cache_type) > device.max_buffer:
            most = device.max_buffer // shape.token_bytes(cache_type) // PAGE * PAGE
            limit = f"{device.hardware.name} takes no buffer over {readable_size(device.max_buffer)}"
            raise TooLarge(
                f"{limit}, so a layer's cache holds {most} slots, not {slots}. Lower {option('cache_slots')}."
            )
        return self._allocate(*shape.of(capacity, cache_type), slots)

    def _allocate(self, rows: int, width: int, element: str, slots: int) -> DeviceArray:
        try:
            return self.device.allocate_cache(rows, width, element)
        except (*IREE_ERRORS, OSError) as error:
            raise TooLarge(
                f"A cache of {slots} slots does not fit in memory. Ask for fewer with {option('cache_slots')}."
            ) from error

    def _user_error(self, what: str, error: Exception) -> IngotError:
        kind, advice = IngotError, REBUILD
        is_host_full = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        if is_host_full or "RESOURCE_EXHAUSTED" in str(error):
            kind = TooLarge
            advice = f"It is out of memory: use int4 or a smaller model. Fewer {option('cache_slots')} take less too."
        cause = first_line(error) or type(error).__name__
        return kind(f"{self.device.hardware.name} {what} ({cause}). {advice}")


def _listed(refs: Sequence[rt.VmRef]) -> rt.VmVariantList:
    items = rt.VmVariantList(len(refs))
    for each in refs:
        items.push_ref(each)
    return items


def _check_sizes(parameters: Mapping[str, int], manifest: Manifest, device: Device) -> None:
    """Refuse weights beyond a Vulkan device's limits. A driver may read such a buffer wrongly, with no error."""
    name, hardware = max(parameters, key=parameters.__getitem__), device.hardware
    if hardware.capabilities and parameters[name] > device.max_buffer:
        would_fit = hardware.architecture and parameters[name] <= hardware.capabilities.max_allocation
        advice = f"Export it with --target {hardware.architecture}" if would_fit and not manifest.gpu_features else ""
        sizes = f"{readable_size(parameters[name])}, and {hardware.name} takes {readable_size(device.max_buffer)}"
        raise TooLarge(f"The model's {name} has {sizes} in one buffer. {advice or 'Use fewer bits, or the CPU'}.")


def _read_module(instance: rt.VmInstance, file: BuildFile) -> rt.VmModule:
    """Load a vmfb from a copy in memory. It is small, and IREE would map it only if it could write to it."""
    code = bytearray(file.size)
    file.check()
    file.read_into(memoryview(code), 0)
    file.check()
    return rt.VmModule.copy_buffer(instance, code)
