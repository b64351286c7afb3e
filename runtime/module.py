"""A compiled module on a device, with its weights and a cache for each of its layers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import iree.runtime as rt

from runtime.device import Device
from runtime.errors import IREE_ERRORS, IngotError, first_line
from runtime.layout import round_up
from runtime.manifest import PAGE, PARAMETER_SCOPE, Shape

REBUILD = "Export the model on this machine with no --target or compile_flags, or use another --backend."


class Module:
    """Not safe for two threads at once. `parameters` has the bytes of each that the module reads."""

    def __init__(
        self,
        path: Path,
        weights: Sequence[Path],
        parameters: dict[str, int],
        shape: Shape,
        precision: str,
        device: Device,
        slots: int,
    ) -> None:
        self._device, self.capacity = device, round_up(slots, PAGE)
        with self._explained(f"cannot load {path}"):
            instance, index = rt.VmInstance(), rt.ParameterIndex()
            for each in weights:
                index.load(str(each))
            found = {name: entry.length for name, entry in index.items()}
            for name, size in parameters.items():
                if found.get(name) != size:  # IREE takes a parameter that is too long without a word.
                    raise IngotError(
                        f"{weights[0]} has {found.get(name, 0)} bytes of {name}, but {path.name} reads"
                        f" {size}. Remove the build and export the model again."
                    )
            self._module = rt.VmModule.mmap(instance, str(path))
            provider = rt.create_io_parameters_module(instance, index.create_provider(scope=PARAMETER_SCOPE))
            self._context = rt.VmContext(instance, [provider, rt.create_hal_module(instance, device.hal), self._module])
        self._caches = self._allocate(shape, precision, slots)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a call, with its uploads and downloads."""
        with self._explained("failed in a step"):
            self._device.enter()
            yield

    def call(
        self, entry: str, before: Iterable[rt.HalBufferView], after: Iterable[rt.HalBufferView]
    ) -> list[rt.HalBufferView]:
        """The caches stand between these arguments. Gives the results before the caches."""
        arguments = [*(each.ref for each in before), *self._caches, *(each.ref for each in after)]
        inputs, outputs = rt.VmVariantList(len(arguments)), rt.VmVariantList(3 + len(self._caches))
        for each in arguments:
            inputs.push_ref(each)
        self._context.invoke(self._module.lookup_function(entry), inputs, outputs)
        count = len(outputs) - len(self._caches)
        self._caches = [outputs.get_as_ref(i) for i in range(count, len(outputs))]
        return [outputs.get_as_object(i, rt.HalBufferView) for i in range(count)]

    def _allocate(self, shape: Shape, precision: str, slots: int) -> list[rt.VmRef]:
        size = (self.capacity * 2 * shape.kv_heads, shape.head_dim)
        too_large = IngotError(f"A cache of {slots} slots does not fit in memory. Ask for fewer with --cache-slots.")
        # The kernels number cache rows in i32, and on a GPU bytes too.
        if size[0] * (1 if self._device.is_cpu else 4 * size[1]) >= 2**31:
            raise too_large
        try:
            return [self._device.allocate(size, precision).ref for _ in range(shape.layers)]
        except IREE_ERRORS as error:
            raise too_large from error

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except IREE_ERRORS as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                advice = "It is out of memory: ask for fewer --cache-slots, or use int4 or a smaller model."
            else:
                advice = REBUILD
            raise IngotError(f"{self._device.hardware.name} {what} ({first_line(error)}). {advice}") from error
