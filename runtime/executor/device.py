"""The IREE device that a build runs on, and moving arrays to and from it."""

import ctypes
import logging
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.executor.memory import HUGE_PAGE, reserve
from runtime.format.manifest import NOMINAL_LENGTH, Manifest
from runtime.system import cpu
from runtime.system.errors import IngotError, first_line
from runtime.system.hardware import DRIVERS, Hardware, find_device, is_machine_shared

ELEMENTS = {"f16": (rt.HalElementType.FLOAT_16, 2), "f32": (rt.HalElementType.FLOAT_32, 4)}
_PLACEMENT = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
_FLOAT32 = np.dtype(np.float32)
_MAX_UPLOADS_KEPT = 64
_CACHE_IN_SMALL_PAGES = 2 * HUGE_PAGE  # Of each layer's. A short text would otherwise take far more than it uses.

_lock = threading.Lock()
_opened: tuple[int | None, rt.HalDevice] | None = None  # IREE reads its thread flags once in a process.


@dataclass(frozen=True)
class _Span:
    """A range of int32 words in a GPU buffer."""

    buffer: rt.HalBuffer
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


Array = NDArray[np.int32] | NDArray[np.float32]
Words = NDArray[np.int32] | _Span


def _element(array: Array) -> rt.HalElementType:
    return rt.HalElementType.INT_32 if array.dtype == np.int32 else rt.HalElementType.FLOAT_32


class DeviceArray(NamedTuple):
    view: rt.HalBufferView
    buffer: rt.HalBuffer  # Host memory lives as long as this object. The view does not keep it.


def target_mismatch(manifest: Manifest, hardware: Hardware) -> str | None:
    """Return why the hardware cannot run a build, or None. IREE would load it, and die in the first kernel."""
    if manifest.backend == "cpu":
        missing = cpu.lacks(manifest.machine, manifest.cpu_features)
        return f"this processor lacks {', '.join(sorted(missing))}" if missing else None
    return hardware.mismatch(manifest.target, manifest.gpu_features)


def worker_flags(threads: int | None) -> list[str]:
    """Return IREE's flags for its CPU workers, which spin long enough to cross the short barriers without sleeping.

    A limit pins workers to the first cores, where every engine of a shared machine would meet. An exact count leaves
    them for the system to place. A CPU quota means such a machine, and workers beyond it would only be throttled.
    """
    quota = cpu.quota()
    threads = min(threads or quota, quota) if quota else threads
    flag = "group_count" if quota or is_machine_shared() else "max_group_count"
    return ["--task_worker_spin_us=50", *([f"--task_topology_{flag}={min(threads, 64)}"] if threads else [])]


def _open_cpu(threads: int | None) -> rt.HalDevice:
    global _opened
    if _opened is None:
        rt.flags.parse_flags(*worker_flags(threads))
        _opened = threads, rt.get_device(DRIVERS["cpu"])
    if threads not in (None, _opened[0]):
        raise IngotError(f"The first Engine fixed this process's threads. Start a new process to use {threads}.")
    return _opened[1]


def _cuda_binder() -> Callable[[], object]:
    """Return a function that makes this CUDA context current in a thread. IREE 3.14 does so only for the opener."""
    library = ctypes.CDLL("libcuda.so")
    context = ctypes.c_void_p()
    library.cuCtxGetCurrent(ctypes.byref(context))
    return partial(library.cuCtxSetCurrent, context)


@cache
def _open_gpu(hardware: Hardware) -> tuple[rt.HalDevice, Callable[[], object] | None]:
    if hardware.is_software:
        warning = f"warning: {hardware.address} is {hardware.name}, which imitates a GPU on the CPU."
        logging.getLogger("ingot").warning(f"{warning} --backend cpu is much faster.")
    try:
        hal = rt.get_driver(DRIVERS[hardware.backend]).create_device(hardware.handle)
    except (RuntimeError, ValueError) as error:
        raise IngotError(f"Cannot open {hardware.name} ({first_line(error)}). Update its driver.") from error
    return hal, _cuda_binder() if hardware.backend == "cuda" else None


class Device:
    def __init__(self, manifest: Manifest, name: str | None, threads: int | None) -> None:
        if threads is not None and threads < 1:
            raise IngotError(f"threads is {threads}, but must be at least 1.")
        self.hardware = find_device(manifest.backend, name)
        self.is_cpu = manifest.backend == "cpu"
        self._staging: rt.HalBuffer | None = None
        if mismatch := target_mismatch(manifest, self.hardware):
            advice = "Export the model on this machine, without --target."
            raise IngotError(f"This build is for {manifest.target}, and {mismatch}. {advice}")
        with _lock:
            self.hal, self._bind = (_open_cpu(threads), None) if self.is_cpu else _open_gpu(self.hardware)
        self.make_current()

    def make_current(self) -> None:
        """Call this before using the device from a thread."""
        if self._bind:
            self._bind()

    def allocate_cache(self, shape: tuple[int, int], precision: str) -> DeviceArray:
        """Allocate a layer's KV cache. On a CPU, its pages are committed only as they are written."""
        element, element_size = ELEMENTS[precision]
        size = element_size * shape[0] * shape[1]
        if self.is_cpu:
            buffer = self.import_host_memory(reserve(size, _CACHE_IN_SMALL_PAGES))
            shape = NOMINAL_LENGTH, shape[1]
        else:
            buffer = self.hal.allocator.allocate_buffer(*_PLACEMENT, size)
        return DeviceArray(rt.HalBufferView(buffer, shape, element), buffer)

    def import_host_memory(self, memory: mmap.mmap) -> rt.HalBuffer:
        return self.hal.allocator.import_host_allocation(memory, *map(int, _PLACEMENT))

    def not_empty(self, rows: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return these row indices, or on a GPU `[0]` if there are none: its driver refuses empty buffers and grids."""
        return rows if self.is_cpu or len(rows) else np.zeros(1, np.int32)

    def upload(self, array: Array) -> rt.HalBufferView:
        return self.hal.allocator.allocate_buffer_copy(*_PLACEMENT, self.hal, array, _element(array))

    def concatenate(self, pieces: Sequence[Words]) -> tuple[DeviceArray, list[Words]]:
        """Return one new array on the device, and where each piece is in it, for a later call to copy from."""
        ends = list(accumulate(map(len, pieces), initial=0))
        if self.is_cpu:
            memory = reserve(4 * ends[-1])
            words = np.frombuffer(memory, np.int32)
            np.concatenate([np.asarray(each) for each in pieces], out=words)
            buffer = self.import_host_memory(memory)
            placed: list[Words] = [words[start:stop] for start, stop in pairwise(ends)]
        else:
            buffer = self.hal.allocator.allocate_buffer(*_PLACEMENT, 4 * ends[-1])
            commands = rt.HalCommandBuffer(self.hal)
            for piece, start in zip(pieces, ends, strict=False):
                if len(piece):
                    span = piece if isinstance(piece, _Span) else _Span(self.upload(piece).get_buffer(), 0, len(piece))
                    commands.copy(span.buffer, buffer, 4 * span.start, 4 * start, 4 * len(span))
            commands.end()
            self._submit_and_wait(partial(self.hal.queue_execute, commands))
            placed = [_Span(buffer, *each) for each in pairwise(ends)]
        return DeviceArray(rt.HalBufferView(buffer, [ends[-1]], rt.HalElementType.INT_32), buffer), placed

    def download(self, view: rt.HalBufferView) -> NDArray[np.float32]:
        if self.is_cpu:
            return view.get_buffer().map().asarray(view.shape, _FLOAT32)
        source = view.get_buffer()  # It is copied to memory that the host can map: slow to allocate, and so reused.
        if self._staging is None or self._staging.byte_length() < source.byte_length():
            memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
            usage = rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED
            self._staging = self.hal.allocator.allocate_buffer(int(memory), int(usage), source.byte_length())
        self._submit_and_wait(partial(self.hal.queue_copy, source, self._staging))
        return self._staging.map().asarray(view.shape, _FLOAT32).copy()

    def _submit_and_wait(self, enqueue: Callable[..., object]) -> None:
        done = self.hal.create_semaphore(0)
        enqueue([(done, 0)], [(done, 1)])
        done.wait(1)


class InputBuffer:
    """A buffer that is reused for one argument of every call. On a CPU, its view has any `nominal` length given."""

    def __init__(self, device: Device, nominal: int = 0) -> None:
        self._device, self._nominal = device, nominal
        self._memory: mmap.mmap | None = None
        self._view_shape: object = None
        self._uploaded: dict[object, rt.HalBufferView] = {}

    def put(self, array: Array) -> rt.HalBufferView:
        """Return a view of the array: an earlier call's if possible, since on a GPU each upload is a transfer."""
        device = self._device
        contents = array.tobytes()
        if not device.is_cpu:
            if (key := (array.shape, contents)) not in self._uploaded:
                if len(self._uploaded) >= _MAX_UPLOADS_KEPT or len(contents) > mmap.PAGESIZE:
                    self._uploaded.clear()
                self._uploaded[key] = device.upload(array)
            return self._uploaded[key]
        if self._memory is None or len(self._memory) < len(contents):
            memory = mmap.mmap(-1, 2 * len(contents) + mmap.PAGESIZE, mmap.MAP_PRIVATE)
            self._buffer = device.import_host_memory(memory)
            self._memory, self._view_shape = memory, None
        self._memory[: len(contents)] = contents
        shape = (self._nominal,) if self._nominal else array.shape
        if shape != self._view_shape:
            self._view, self._view_shape = rt.HalBufferView(self._buffer, shape, _element(array)), shape
        return self._view


def call_as_batch_thread(function: Callable[..., object], *arguments: object) -> None:
    """Call a function under SCHED_BATCH, so that on waking this thread never pushes another off its core.

    In IREE 3.14, a caller that does so to the worker that woke it spins until its time slice ends, waiting for that
    very worker. With a worker on each core, that costs a millisecond for each call.
    """
    is_changed = False
    try:
        with suppress(AttributeError, OSError):
            if is_changed := os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        function(*arguments)
    finally:
        if is_changed:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
