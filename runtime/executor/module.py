"""A compiled module on a device, with its weights and a cache for each of its layers."""

import errno
from collections.abc import Mapping, Sequence
from pathlib import Path

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.executor.build_file import BuildFile
from runtime.executor.device import Array, Device, Inlet, Resident, call_politely
from runtime.executor.memory import Parameters
from runtime.format.batch import Batch
from runtime.format.layout import round_up
from runtime.format.manifest import NOMINAL_LENGTH, PAGE, PARAMETER_SCOPE, Shape
from runtime.system.digests import Digest
from runtime.system.errors import IREE_ERRORS, IngotError, first_line

REBUILD = "Export the model on this machine with no --target or compile_flags, or use another --backend."
_EMBEDDING = ("embed_tokens.weight", "embed_tokens.scales")

Argument = Array | Resident


class Module:
    """Not safe for two threads at once. `digests` are the manifest's, and `parameters` has the bytes of each."""

    def __init__(
        self,
        path: Path,
        weights: Sequence[Path],
        digests: Mapping[str, Digest],
        parameters: dict[str, int],
        shape: Shape,
        precision: str,
        device: Device,
        slots: int,
    ) -> None:
        self._device, self.capacity = device, round_up(slots, PAGE)
        try:
            code, *files = (BuildFile(each, digests[each.name]) for each in (path, *weights))
            self._parameters = Parameters(files, device.is_cpu, looked_up(parameters), shape.vocab_size)
            instance, index = rt.VmInstance(), self._parameters.index
            found = {name: entry.length for name, entry in index.items()}
            for name, size in parameters.items():
                if found.get(name) != size:  # IREE takes a parameter that is too long without a word.
                    raise IngotError(
                        f"{weights[0]} has {found.get(name, 0)} bytes of {name}, but {path.name} reads"
                        f" {size}. Remove the build and export the model again."
                    )
            self._module = _read_module(instance, code)
            provider = rt.create_io_parameters_module(instance, index.create_provider(scope=PARAMETER_SCOPE))
            modules = [provider, rt.create_hal_module(instance, device.hal), self._module]
            with self._parameters.unchanged():
                self._context = rt.VmContext(instance, modules)
        except (*IREE_ERRORS, OSError) as error:
            raise self._explained(f"cannot load {path}", error) from error
        self._entries = {name: self._module.lookup_function(name) for name in self._module.function_names}
        self._caches = self._allocate(shape, precision, slots)
        self._slots, self._inlets = Inlet(device, NOMINAL_LENGTH), list[Inlet]()
        self._views, self._inputs = list[rt.HalBufferView](), rt.VmVariantList(0)

    def call(
        self, entry: str, batch: Batch, before: Sequence[Argument], after: Sequence[Argument], wanted: Sequence[int]
    ) -> list[NDArray[np.float32]]:
        """The batch's table and slots come first, and the caches stand between the other arguments.

        Gives the results that have the `wanted` numbers. The batch must have been checked.
        """
        device, arguments = self._device, [batch.table, *before, *after]
        self._inlets += [Inlet(device) for _ in arguments[len(self._inlets) :]]
        try:
            device.enter()
            views = [
                each.view if isinstance(each, Resident) else inlet.put(each)
                for each, inlet in zip(arguments, self._inlets, strict=False)
            ]
            views.insert(1, self._slots.put(batch.read_slots))
            if views != self._views:  # In plain decoding on a CPU, only their contents change.
                self._inputs, split = rt.VmVariantList(len(views) + len(self._caches)), 2 + len(before)
                for view in (*views[:split], *(each.view for each in self._caches), *views[split:]):
                    self._inputs.push_ref(view.ref)
                self._views = views
            outputs = rt.VmVariantList(3 + len(self._caches))
            with self._parameters.unchanged():
                if device.is_cpu:
                    self._parameters.fetch_rows(batch.table)
                    call_politely(self._context.invoke, self._entries[entry], self._inputs, outputs)
                else:  # Its views must not outlive the call, or they would keep removed tenants in memory.
                    inputs, self._inputs, self._views = self._inputs, rt.VmVariantList(0), []
                    self._context.invoke(self._entries[entry], inputs, outputs)
            return [device.download(outputs.get_as_object(number, rt.HalBufferView)) for number in wanted]
        except (*IREE_ERRORS, OSError, MemoryError) as error:
            raise self._explained("failed in a step", error) from error

    def _allocate(self, shape: Shape, precision: str, slots: int) -> list[Resident]:
        size = shape.of_cache(self.capacity)
        too_large = IngotError(f"A cache of {slots} slots does not fit in memory. Ask for fewer with --cache-slots.")
        # The kernels number cache rows in i32, and on a GPU bytes too.
        if size[0] * (1 if self._device.is_cpu else 4 * size[1]) >= 2**31:
            raise too_large
        try:
            return [self._device.allocate_cache(size, precision) for _ in range(shape.layers)]
        except (*IREE_ERRORS, OSError) as error:
            raise too_large from error

    def _explained(self, what: str, error: Exception) -> IngotError:
        is_refused = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        if is_refused or "RESOURCE_EXHAUSTED" in str(error):
            advice = "It is out of memory: ask for fewer --cache-slots, or use int4 or a smaller model."
        else:
            advice = REBUILD
        cause = first_line(error) or type(error).__name__
        return IngotError(f"{self._device.hardware.name} {what} ({cause}). {advice}")


def _read_module(instance: rt.VmInstance, file: BuildFile) -> rt.VmModule:
    """Load a vmfb from a copy in memory. It is small, and IREE would map it only if it could write to it."""
    code = bytearray(file.size)
    file.check()
    file.read_into(memoryview(code), 0)
    file.check()
    return rt.VmModule.copy_buffer(instance, code)


def looked_up(parameters: dict[str, int]) -> list[str]:
    """Those of which a step reads only its tokens' rows: the embedding's, unless that is also the head."""
    return [name for name in parameters if name in _EMBEDDING and "lm_head.weight" in parameters]
