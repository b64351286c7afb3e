"""How a call's small arrays reach a device, and its results come back. Each kind of build has its own way."""

import math
import mmap
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.executor.device import Array, Device, element_of
from runtime.format.manifest import NOMINAL_LENGTH
from runtime.format.split import LOGITS, READ_SLOTS, Result
from runtime.system import pages

_MAX_UPLOADS_KEPT = 64
_LEAST_MAPPED = 4096  # Bytes.
_REMEMBERED_STEPS, _ALWAYS_KEPT = 16, 2**21
_KINDS: dict[str, np.dtype[Any]] = {"f32": np.dtype(np.float32), "i32": np.dtype(np.int32)}


class Arguments(ABC):
    """Keeps memory for each of a module's arguments from one call to the next."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @abstractmethod
    def put(self, name: str, array: Array) -> rt.HalBufferView:
        """Return a view of the array, for the argument of this name."""

    def result_buffers(self, results: Sequence[Result], values: Mapping[str, Any]) -> list[rt.HalBufferView]:
        """Return any arguments that the results are written into."""
        return []

    def result(self, result: Result, index: int, outputs: rt.VmVariantList) -> Array:
        return self._device.download(outputs.get_as_object(index, rt.HalBufferView), _KINDS[result.element])


class CpuArguments(Arguments):
    """The kernels read the host's memory. A view is made anew only when its shape changes."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._memories: dict[str, tuple[mmap.mmap, rt.HalBuffer]] = {}
        self._views: dict[str, tuple[object, rt.HalBufferView]] = {}
        self._usual_bytes = 0.0  # Of the logits, as a moving average.

    def put(self, name: str, array: Array) -> rt.HalBufferView:
        contents = array.tobytes()
        if name not in self._memories or len(self._memories[name][0]) < len(contents):
            memory = pages.anonymous(2 * len(contents) + mmap.PAGESIZE)
            self._memories[name] = memory, self._device.import_host_memory(memory)
            self._views.pop(name, None)
        memory, buffer = self._memories[name]
        memory[: len(contents)] = contents
        shape = (NOMINAL_LENGTH,) if name == READ_SLOTS else array.shape
        if name not in self._views or self._views[name][0] != shape:
            self._views[name] = shape, rt.HalBufferView(buffer, shape, element_of(array.dtype))
        return self._views[name][1]

    def result(self, result: Result, index: int, outputs: rt.VmVariantList) -> Array:
        """IREE's pool would keep the pages of the largest logits for good, so unusual ones give theirs back."""
        view = outputs.get_as_object(index, rt.HalBufferView)
        array = self._device.download(view, _KINDS[result.element])
        if result.name == LOGITS:
            self._usual_bytes += (array.nbytes - self._usual_bytes) / _REMEMBERED_STEPS
            if array.nbytes > 2 * self._usual_bytes + _ALWAYS_KEPT:
                weakref.finalize(array, _discard, view, array.ctypes.data, array.nbytes).atexit = False
        return array


def _discard(_still_ours: rt.HalBufferView, address: int, size: int) -> None:
    pages.discard_at(address, size)


class UploadedArguments(Arguments):
    """For a portable GPU build. Each upload is a transfer of its own, so an earlier call's serves if it can."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._uploads = defaultdict[str, dict[object, rt.HalBufferView]](dict)

    def put(self, name: str, array: Array) -> rt.HalBufferView:
        uploads, key = self._uploads[name], (array.shape, array.tobytes())
        if key not in uploads:
            if len(uploads) >= _MAX_UPLOADS_KEPT or array.nbytes > mmap.PAGESIZE:
                uploads.clear()
            uploads[key] = self._device.upload(array)
        return uploads[key]


class MappedArguments(Arguments):
    """For a fast GPU build, whose step itself copies from and to memory that the host has mapped. That only grows."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._memories: dict[object, tuple[rt.HalBuffer, NDArray[np.uint8]]] = {}
        self._views: dict[object, tuple[rt.HalBufferView, NDArray[Any]]] = {}
        self._slots = _LEAST_MAPPED // 4

    def put(self, name: str, array: Array) -> rt.HalBufferView:
        shape = array.shape
        if name == READ_SLOTS:  # Its length seldom changes, since the step is recorded again whenever a size does.
            self._slots = max(self._slots, power_of_two(len(array)))
            shape = (self._slots,)
        view, memory = self._mapped(name, shape, array.dtype)
        memory[: len(array)] = array
        return view

    def result_buffers(self, results: Sequence[Result], values: Mapping[str, Any]) -> list[rt.HalBufferView]:
        return [
            self._mapped(("result", each.name), (len(values[each.rows]), each.width), _KINDS[each.element])[0]
            for each in results
        ]

    def result(self, result: Result, index: int, outputs: rt.VmVariantList) -> Array:
        return self._views["result", result.name][1].copy()

    def _mapped(
        self, key: object, shape: tuple[int, ...], kind: np.dtype[Any]
    ) -> tuple[rt.HalBufferView, NDArray[Any]]:
        if key not in self._views or self._views[key][1].shape != shape:
            size = math.prod(shape) * kind.itemsize
            if key not in self._memories or len(self._memories[key][1]) < size:
                self._memories[key] = self._device.allocate_mapped(max(power_of_two(size), _LEAST_MAPPED))
            buffer, memory = self._memories[key]
            self._views[key] = (
                rt.HalBufferView(buffer, shape, element_of(kind)),
                memory[:size].view(kind).reshape(shape),
            )
        return self._views[key]


def power_of_two(least: int) -> int:
    """Round a size up, so that what grows is seldom made anew."""
    return 1 << (least - 1).bit_length()
