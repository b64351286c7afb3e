"""The compiled step, with its weights and its KV cache on the device."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.answer import KnownAnswer
from runtime.batch import Batch
from runtime.device import Device
from runtime.errors import IREE_ERRORS, IngotError, first_line
from runtime.layout import arena_count
from runtime.manifest import MODULE_FILE, PAGE, PARAMETER_SCOPE, WEIGHTS_FILES, Manifest
from runtime.receipts import remembered
from runtime.tenants.arenas import BASE, Arenas

_REBUILD = "Export the model on this machine with no --target or compile_flags, or use another --backend."


class Step:
    """Not safe for two threads at once. The manifest must have been verified; the known answer is checked here."""

    def __init__(self, folder: Path, manifest: Manifest, device: Device, capacity: int) -> None:
        self._folder, self._manifest, self._device = folder, manifest, device
        self._weights = folder / WEIGHTS_FILES[manifest.external_weights]
        self._capacity = -(-capacity // PAGE) * PAGE
        self._load()
        self._caches = self._allocate(capacity)
        self.arenas = Arenas(
            device, arena_count(manifest.base.config) if manifest.base else 0, manifest.shape.vocab_size
        )
        hardware = device.hardware
        remembered(self._check_answer, manifest.checksum, hardware.name, hardware.details, version("iree-base-runtime"))

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        """Write the batch's tokens to the cache, and give logits `[wanted rows, the largest vocabulary among them]`."""
        seats = [self.arenas.seat(each) for each in batch.tenants] or [self.arenas.seat(BASE)] * len(batch.table)
        rows, (numbers, vocab_sizes) = len(batch.wanted), np.array(seats, np.int32).reshape(-1, 2).T.copy()
        batch.check(vocab_sizes, self._capacity)
        if not rows and not self._device.is_cpu:  # GPU drivers refuse empty buffers and grids.
            batch = replace(batch, wanted=np.zeros(1, np.int32))
        try:
            logits = self._invoke(batch, numbers)[:rows, : vocab_sizes.max()]
        except IREE_ERRORS as error:
            raise self._device_fault("failed in a step", error) from error
        if not np.isfinite(logits).all():
            overflow = "f16 may have overflowed: export with --precision f32."
            advice = overflow if self._manifest.precision == "f16" else _REBUILD
            raise IngotError(f"The model's output is not finite. {advice}")
        return logits

    def _invoke(self, batch: Batch, tenants: NDArray[np.int32]) -> NDArray[np.float32]:
        self._device.enter()
        inputs, outputs = rt.VmVariantList(3 + len(self._caches)), rt.VmVariantList(1 + len(self._caches))
        for indices in (batch.table, batch.read_slots, batch.wanted):
            inputs.push_ref(self._device.upload(indices).ref)
        for cache in self._caches:
            inputs.push_ref(cache)
        if arenas := list(self.arenas.current):  # Held until the call ends, as another thread may replace them.
            for view in (*map(self._device.upload, (tenants, tenants[batch.wanted])), *(each.view for each in arenas)):
                inputs.push_ref(view.ref)
        self._context.invoke(self._one if len(batch.table) == len(batch.wanted) == 1 else self._many, inputs, outputs)
        self._caches = [outputs.get_as_ref(i) for i in range(1, len(outputs))]
        return self._device.download(outputs.get_as_object(0, rt.HalBufferView))

    def _load(self) -> None:
        try:
            instance, weights = rt.VmInstance(), rt.ParameterIndex()
            weights.load(str(self._weights))
            self._check_parameters({name: entry.length for name, entry in weights.items()})
            module = rt.VmModule.mmap(instance, str(self._folder / MODULE_FILE))
            parameters = rt.create_io_parameters_module(instance, weights.create_provider(scope=PARAMETER_SCOPE))
            self._context = rt.VmContext(
                instance, [parameters, rt.create_hal_module(instance, self._device.hal), module]
            )
        except IREE_ERRORS as error:
            raise self._device_fault(f"cannot load {self._folder / MODULE_FILE}", error) from error
        self._many, self._one = module.lookup_function("run_initialize"), module.lookup_function("run_forward")

    def _check_parameters(self, found: dict[str, int]) -> None:
        """IREE takes a parameter that is too long without a word."""
        for name, size in self._manifest.parameters.items():
            if found.get(name) != size:
                raise IngotError(
                    f"{self._weights} has {found.get(name, 0)} bytes of {name}, but {MODULE_FILE} reads"
                    f" {size}. Remove the build and export the model again."
                )

    def _allocate(self, slots: int) -> list[rt.VmRef]:
        shape, precision = self._manifest.shape, self._manifest.precision
        size = (self._capacity * 2 * shape.kv_heads, shape.head_dim)
        too_large = IngotError(f"A cache of {slots} slots does not fit in memory. Ask for fewer with --cache-slots.")
        # The kernels number cache rows in i32, and on a GPU bytes too.
        if size[0] * (1 if self._device.is_cpu else 4 * size[1]) >= 2**31:
            raise too_large
        try:
            return [self._device.allocate(size, precision).ref for _ in range(shape.layers)]
        except IREE_ERRORS as error:
            raise too_large from error

    def _check_answer(self) -> str:
        answer, manifest = KnownAnswer.load(self._folder), self._manifest
        failure = (
            f"{self._folder}, built for {manifest.target}, fails its known answer on {self._device.hardware.name}."
        )
        try:
            error, allowed = answer.error(self, manifest.shape.sliding_window), answer.tolerance_for(manifest)
        except IngotError as fault:
            raise IngotError(f"{failure} {fault}") from fault
        if error > allowed:
            raise IngotError(f"{failure} Its logits are off by {error:.3g}, where {allowed:.3g} is allowed. {_REBUILD}")
        return "passed"

    def _device_fault(self, what: str, error: Exception) -> IngotError:
        if "RESOURCE_EXHAUSTED" in str(error):
            advice = "It is out of memory: ask for fewer --cache-slots, or use int4 or a smaller model."
        else:
            advice = _REBUILD
        return IngotError(f"{self._device.hardware.name} {what} ({first_line(error)}). {advice}")
