"""The compiled step, with its weights mapped and its KV cache on the device."""

from pathlib import Path

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.batch import Batch
from runtime.device import Device
from runtime.errors import IngotError
from runtime.manifest import MODULE_FILE, PAGE, PARAMETER_SCOPE, WEIGHTS_FILE, Manifest, unreadable


class Step:
    """Not safe for two threads at once."""

    def __init__(self, folder: Path, manifest: Manifest, device: Device, capacity: int) -> None:
        self._device, self._capacity, shape = device, capacity, manifest.shape
        self._vocab_size = shape.vocab_size
        try:
            instance, weights = rt.VmInstance(), rt.ParameterIndex()
            weights.load(str(folder / WEIGHTS_FILE))
            module = rt.VmModule.mmap(instance, str(folder / MODULE_FILE))
            parameters = rt.create_io_parameters_module(instance, weights.create_provider(scope=PARAMETER_SCOPE))
            self._context = rt.VmContext(instance, [parameters, rt.create_hal_module(instance, device.hal), module])
        except (ValueError, RuntimeError, IndexError) as error:
            raise unreadable(folder, error) from error
        self._many, self._one = module.lookup_function("run_initialize"), module.lookup_function("run_forward")
        rows = -(-capacity // PAGE) * PAGE * 2 * shape.kv_heads
        too_large = IngotError(f"A cache of {capacity} slots does not fit in memory. Ask for fewer with --cache-slots.")
        if rows >= 2**31:  # The kernels number cache rows in i32.
            raise too_large
        try:
            self._caches = [
                device.allocate((rows, shape.head_dim), manifest.precision).ref for _ in range(shape.layers)
            ]
        except RuntimeError as error:
            raise too_large from error

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        """Write the batch's tokens to the cache, and give logits `[wanted rows, vocabulary]`."""
        batch.check(self._vocab_size, self._capacity)
        inputs, outputs = rt.VmVariantList(3 + len(self._caches)), rt.VmVariantList(1 + len(self._caches))
        for indices in (batch.table, batch.read_slots, batch.wanted):
            inputs.push_ref(self._device.upload(indices).ref)
        for cache in self._caches:
            inputs.push_ref(cache)
        self._context.invoke(self._one if len(batch.table) == len(batch.wanted) == 1 else self._many, inputs, outputs)
        self._caches = [outputs.get_as_ref(i) for i in range(1, len(outputs))]
        logits = self._device.download(outputs.get_as_object(0, rt.HalBufferView))[:, : self._vocab_size]
        if not np.isfinite(logits).all():
            raise IngotError("The model's output is not finite; f16 may have overflowed. Export with --precision f32.")
        return logits
