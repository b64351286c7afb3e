"""A compiled module on a device, with its weights and a KV cache for each of its layers."""

import errno
from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import iree.runtime as rt

from runtime.executor.arguments import CpuArguments, MappedArguments, UploadedArguments, power_of_two
from runtime.executor.build_file import BuildFile
from runtime.executor.device import Device, DeviceArray, call_as_batch_thread
from runtime.executor.memory import Parameters, lookup_only_parameters
from runtime.format.layout import round_up
from runtime.format.manifest import PAGE, PARAMETER_SCOPE, CacheShape, Manifest
from runtime.format.split import CACHE, METADATA, Segment, Shard
from runtime.system.advice import option
from runtime.system.disk import readable_size
from runtime.system.errors import IREE_ERRORS, IngotError, TooLarge, first_line

REBUILD = "Export the model on this machine with no --target or compile_flags, or use another --backend."
_LEAST_SCRATCH = 2**20

Values = dict[str, Any]  # A step's arrays by name: NumPy's, or a `DeviceArray`.


class CompiledModule:
    """A shard of a build's model, or its draft, loaded into IREE. For one thread at a time."""

    def __init__(
        self,
        folder: Path,
        weights: list[Path],
        manifest: Manifest,
        shard: Shard,
        device: Device,
        slots: int,
        window_slots: int | None = None,
        recurrent_states: int = 0,
        is_draft: bool = False,
    ) -> None:
        """The caches of windowed layers have `window_slots`, if that is given. A hybrid has so many rows of states."""
        self.device, path = device, folder / shard.module
        self.capacity, self.window_capacity = round_up(slots, PAGE), round_up(window_slots or slots, PAGE)
        part = manifest.draft if is_draft and manifest.draft else manifest
        _check_sizes(shard, device)
        try:
            code, *files = (BuildFile(each, manifest.files[each.name]) for each in (path, *weights))
            tables = lookup_only_parameters(part.parameters), part.shape.vocab_size
            self._parameters = Parameters(files, shard.parameters, device.is_cpu, *tables, is_draft)
            index = self._parameters.index
            found = {name: entry.length for name, entry in index.items()}
            for name, size in shard.parameters.items():
                if found.get(name) != size:  # IREE silently accepts a parameter that is too long.
                    mismatch = f"{weights[0]} has {found.get(name, 0)} bytes of {name}, but {path.name} reads {size}."
                    raise IngotError(f"{mismatch} Remove the build and export the model again.")
            device.make_current()
            instance = rt.VmInstance()
            self._module = _read_module(instance, code)
            provider = rt.create_io_parameters_module(instance, index.create_provider(scope=PARAMETER_SCOPE))
            modules = [provider, rt.create_hal_module(instance, device.hal), self._module]
            with self._parameters.unchanged():
                self._context = rt.VmContext(instance, modules)
        except (*IREE_ERRORS, OSError) as error:
            raise self._user_error(f"cannot load {path}", error) from error
        self._entry_points = {name: self._module.lookup_function(name) for name in self._module.function_names}
        cache_type, shapes = manifest.precision if is_draft else manifest.cache_type, part.shape.caches
        self._caches = {
            CACHE.format(at): self._allocate_cache(shapes[at], cache_type, slots)
            if at < len(shapes)
            else self._allocate(recurrent_states, part.shape.recurrent_sizes[at - len(shapes)], "f32", slots)
            for at in shard.caches
        }
        on_gpu = MappedArguments if shard.gpu_features else UploadedArguments
        self._arguments = CpuArguments(device) if device.is_cpu else on_gpu(device)
        self._scratch: rt.HalBuffer = device.allocate(_LEAST_SCRATCH) if shard.gpu_features else None
        self._placed: dict[str, tuple[object, rt.HalBufferView]] = {}  # The arrays that this step has put already.
        self._last_calls: dict[str, tuple[list[rt.HalBufferView], rt.VmVariantList]] = {}  # By entry point.

    def __del__(self) -> None:
        vars(self).pop("_context", None)  # It borrows the parameters' memory, so it must go first.

    def stepping(self, values: Mapping[str, Any]) -> AbstractContextManager[object]:
        """Surround all the calls of one step."""
        self._placed.clear()
        try:
            self._parameters.load_embeddings(values[METADATA])
        except OSError as error:
            raise self._user_error("failed in a step", error) from error
        return self._parameters.unchanged()

    def call(self, name: str, segment: Segment, values: Values, unwanted: Container[str] = ()) -> None:
        """Call an entry point on the values of a checked batch, and add its results to them."""
        device, views, has_deltas = self.device, [], False
        self._check_results(segment, values)
        try:
            device.make_current()
            for each in segment.passed:
                if isinstance(array := values[each], DeviceArray):
                    views.append(array.view)
                    has_deltas = True
                    continue
                if not (placed := self._placed.get(each)) or placed[0] is not array:
                    placed = self._placed[each] = array, self._arguments.put(each, array)
                views.append(placed[1])
            views += self._arguments.result_buffers(segment.results, values)
            last = self._last_calls.get(name)
            if last is None or last[0] != views:  # In plain decoding, only their contents change.
                last = views, self._input_list(name, segment, views)
                if device.is_cpu or not has_deltas:  # Or a removed tenant would stay.
                    self._last_calls[name] = last
            outputs = rt.VmVariantList(len(segment.results) + len(segment.inputs) - len(segment.passed))
            if device.is_cpu:
                call_as_batch_thread(self._context.invoke, self._entry_points[name], last[1], outputs)
            else:
                self._context.invoke(self._entry_points[name], last[1], outputs)
            for index, result in enumerate(segment.results):
                if result.name not in unwanted:
                    values[result.name] = self._arguments.result(result, index, outputs)
        except (*IREE_ERRORS, OSError, MemoryError) as error:
            raise self._user_error("failed in a step", error) from error

    def _check_results(self, segment: Segment, values: Mapping[str, Any]) -> None:
        device = self.device
        for each in segment.results:
            if (size := 4 * len(values[each.rows]) * each.width) > device.max_buffer:
                sizes = f"{readable_size(size)}, and {device.hardware.name} takes {readable_size(device.max_buffer)}"
                what = f"The {each.name} of {len(values[each.rows])} tokens"
                raise TooLarge(f"{what} have {sizes} in one buffer. Ask for fewer at once.")

    def _input_list(self, name: str, segment: Segment, views: list[rt.HalBufferView]) -> rt.VmVariantList:
        """List a call's arguments, with the caches. A fast GPU build's last is its temporary memory."""
        others = iter(views)
        ordered = [self._caches[each].view if each in self._caches else next(others) for each in segment.inputs]
        refs = [each.ref for each in (*ordered, *others)]
        if query := self._entry_points.get(f"{name}$async_transients_size"):
            unused, size = rt.HalFence(0).ref, rt.VmVariantList(1)
            self._context.invoke(query, _listed([*refs, self._scratch.ref, unused, unused]), size)
            if (needed := size.get_variant(0)) > self._scratch.byte_length():
                self._last_calls.clear()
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


def _check_sizes(shard: Shard, device: Device) -> None:
    """Refuse weights beyond a Vulkan device's limits. A driver may read such a buffer wrongly, with no error."""
    parameters, hardware = shard.parameters, device.hardware
    name = max(parameters, key=parameters.__getitem__)
    if hardware.capabilities and parameters[name] > device.max_buffer:
        would_fit = hardware.architecture and parameters[name] <= hardware.capabilities.max_allocation
        advice = f"Export it with --target {hardware.architecture}" if would_fit and not shard.gpu_features else ""
        sizes = f"{readable_size(parameters[name])}, and {hardware.name} takes {readable_size(device.max_buffer)}"
        raise TooLarge(f"The model's {name} has {sizes} in one buffer. {advice or 'Use fewer bits, or the CPU'}.")


def _read_module(instance: rt.VmInstance, file: BuildFile) -> rt.VmModule:
    """Load a vmfb from a copy in memory. It is small, and IREE would map it only if it could write to it."""
    code = bytearray(file.size)
    file.check()
    file.read_into(memoryview(code), 0)
    file.check()
    return rt.VmModule.copy_buffer(instance, code)
