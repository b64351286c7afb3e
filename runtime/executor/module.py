"""A compiled module on a device, with its weights and a KV cache for each of its layers."""

import errno
from collections.abc import Sequence
from pathlib import Path

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.executor.build_file import BuildFile
from runtime.executor.device import Array, Device, DeviceArray, InputBuffer, call_as_batch_thread
from runtime.executor.memory import Parameters, lookup_only_parameters
from runtime.format.batch import Batch
from runtime.format.layout import round_up
from runtime.format.manifest import NOMINAL_LENGTH, PAGE, PARAMETER_SCOPE, Manifest, Shape
from runtime.system.errors import IREE_ERRORS, IngotError, first_line

REBUILD = "Export the model on this machine with no --target or compile_flags, or use another --backend."

Argument = Array | DeviceArray


class CompiledModule:
    """A build's model, or its draft head, loaded into IREE. For one thread at a time."""

    def __init__(
        self, path: Path, weights: list[Path], manifest: Manifest, device: Device, slots: int, is_draft: bool = False
    ) -> None:
        self.device = device
        self.capacity = round_up(slots, PAGE)
        part = manifest.draft if is_draft and manifest.draft else manifest
        try:
            code, *files = (BuildFile(each, manifest.files[each.name]) for each in (path, *weights))
            lookup_only = lookup_only_parameters(part.parameters)
            self._parameters = Parameters(files, device.is_cpu, lookup_only, part.shape.vocab_size)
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
        self._caches = self._allocate_caches(part.shape, manifest.precision, slots)
        self._slots_buffer = InputBuffer(device, NOMINAL_LENGTH)
        self._input_buffers: list[InputBuffer] = []
        self._views, self._inputs = list[rt.HalBufferView](), rt.VmVariantList(0)  # The last call's.

    def __del__(self) -> None:
        vars(self).pop("_context", None)  # It borrows the parameters' memory, so it must go first.

    def call(
        self, name: str, batch: Batch, before: Sequence[Argument], after: Sequence[Argument], results: Sequence[int]
    ) -> list[NDArray[np.float32]]:
        """Call `name(metadata, slots, *before, *caches, *after)` on a checked batch. Return the chosen `results`."""
        device = self.device
        arguments = [batch.metadata, *before, *after]
        self._input_buffers += [InputBuffer(device) for _ in arguments[len(self._input_buffers) :]]
        try:
            device.make_current()
            views = [
                each.view if isinstance(each, DeviceArray) else buffer.put(each)
                for each, buffer in zip(arguments, self._input_buffers, strict=False)
            ]
            views.insert(1, self._slots_buffer.put(batch.read_slots))
            if views != self._views:  # In plain decoding on a CPU, only their contents change.
                self._inputs = rt.VmVariantList(len(views) + len(self._caches))
                split = 2 + len(before)
                for view in (*views[:split], *(each.view for each in self._caches), *views[split:]):
                    self._inputs.push_ref(view.ref)
                self._views = views
            outputs = rt.VmVariantList(3 + len(self._caches))
            with self._parameters.unchanged():
                if device.is_cpu:
                    self._parameters.load_embeddings(batch.metadata)
                    call_as_batch_thread(self._context.invoke, self._entry_points[name], self._inputs, outputs)
                else:  # Its views must not outlive the call, or they would keep removed tenants in memory.
                    inputs = self._inputs
                    self._views, self._inputs = [], rt.VmVariantList(0)
                    self._context.invoke(self._entry_points[name], inputs, outputs)
            return [device.download(outputs.get_as_object(index, rt.HalBufferView)) for index in results]
        except (*IREE_ERRORS, OSError, MemoryError) as error:
            raise self._user_error("failed in a step", error) from error

    def _allocate_caches(self, shape: Shape, precision: str, slots: int) -> list[DeviceArray]:
        size = shape.of_cache(self.capacity)
        too_large = IngotError(f"A cache of {slots} slots does not fit in memory. Ask for fewer with --cache-slots.")
        if size[0] * (1 if self.device.is_cpu else 4 * size[1]) >= 2**31:  # Row indices are i32, and a GPU's bytes too.
            raise too_large
        try:
            return [self.device.allocate_cache(size, precision) for _ in range(shape.layers)]
        except (*IREE_ERRORS, OSError) as error:
            raise too_large from error

    def _user_error(self, what: str, error: Exception) -> IngotError:
        advice = REBUILD
        is_host_full = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        if is_host_full or "RESOURCE_EXHAUSTED" in str(error):
            advice = "It is out of memory: ask for fewer --cache-slots, or use int4 or a smaller model."
        cause = first_line(error) or type(error).__name__
        return IngotError(f"{self.device.hardware.name} {what} ({cause}). {advice}")


def _read_module(instance: rt.VmInstance, file: BuildFile) -> rt.VmModule:
    """Load a vmfb from a copy in memory. It is small, and IREE would map it only if it could write to it."""
    code = bytearray(file.size)
    file.check()
    file.read_into(memoryview(code), 0)
    file.check()
    return rt.VmModule.copy_buffer(instance, code)
