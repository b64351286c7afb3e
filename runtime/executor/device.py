"""The IREE device that a build runs on, and moving arrays to and from it."""

import ctypes
import logging
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from weakref import WeakSet

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.executor.memory import HUGE_PAGE, reserve
from runtime.format.manifest import NOMINAL_LENGTH, Manifest
from runtime.format.split import Shard
from runtime.system import cpu, gpu_memory
from runtime.system.errors import IngotError, first_line
from runtime.system.hardware import DRIVERS, Hardware, host_memory, is_machine_shared

ELEMENTS = {
    "f16": (rt.HalElementType.FLOAT_16, 2),
    "f32": (rt.HalElementType.FLOAT_32, 4),
    "i32": (rt.HalElementType.INT_32, 4),
}
_PLACEMENT = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
_HOST_MEMORY = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
# IREE's Vulkan driver keeps so many recorded steps, and records each further one anew at every call. A build takes
# one when it is loaded, when its tenants change, and each time that its longest text doubles.
_VULKAN_OPTIONS = {"cached_bda_replay_instances": "1024"}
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


def element_of(dtype: np.dtype[Any]) -> rt.HalElementType:
    return rt.HalElementType.INT_32 if dtype == np.int32 else rt.HalElementType.FLOAT_32


class DeviceArray(NamedTuple):
    view: rt.HalBufferView
    buffer: rt.HalBuffer  # Host memory lives as long as this object. The view does not keep it.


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
    library = ctypes.CDLL(gpu_memory.CUDA_LIBRARY)
    context = ctypes.c_void_p()
    library.cuCtxGetCurrent(ctypes.byref(context))
    return partial(library.cuCtxSetCurrent, context)


class _OpenGpu(NamedTuple):
    hal: rt.HalDevice
    bind: Callable[[], object] | None
    users: "WeakSet[Device]"


_gpus: dict[tuple[str, int], _OpenGpu] = {}  # By backend and index.


def _open_gpu(hardware: Hardware, user: "Device") -> tuple[rt.HalDevice, Callable[[], object] | None]:
    """Return the GPU's device, which a process's engines share.

    IREE 3.14 never gives a Vulkan device's pooled memory back, and uses little of it again. So one that no engine uses
    any more is closed here, before it could crowd out the next. Closing it with its last engine would race its buffers.
    """
    key = hardware.backend, hardware.index
    if hardware.is_software and key not in _gpus:
        warning = f"warning: {hardware.address} is {hardware.name}, which imitates a GPU on the CPU."
        logging.getLogger("ingot").warning(f"{warning} --backend cpu is much faster.")
    if hardware.backend == "vulkan" and key in _gpus and not _gpus[key].users:
        del _gpus[key]
    if key not in _gpus:
        try:
            options = _VULKAN_OPTIONS if hardware.backend == "vulkan" else None
            hal = rt.get_driver(DRIVERS[hardware.backend]).create_device(hardware.handle, options)
        except (RuntimeError, ValueError) as error:
            raise IngotError(f"Cannot open {hardware.name} ({first_line(error)}). Update its driver.") from error
        _gpus[key] = _OpenGpu(hal, _cuda_binder() if hardware.backend == "cuda" else None, WeakSet())
    _gpus[key].users.add(user)
    return _gpus[key].hal, _gpus[key].bind


class Device:
    def __init__(self, shard: Shard, hardware: Hardware, threads: int | None) -> None:
        self.hardware, self.is_cpu = hardware, shard.is_cpu
        self._staging: tuple[rt.HalBuffer, NDArray[np.uint8]] | None = None
        self.max_buffer = 2**33 if self.is_cpu else 2**31  # In bytes. Offsets are i32, and on a GPU those of bytes too.
        if limits := self.hardware.capabilities:
            max_binding = limits.max_allocation if shard.gpu_features else limits.max_binding
            self.max_buffer = min(self.max_buffer, limits.max_allocation, max_binding)
        if mismatch := shard.mismatch(hardware):
            advice = "Build the model on this machine, for no other target."
            raise IngotError(f"This build is for {shard.target}, and {mismatch}. {advice}")
        with _lock:
            self.hal, self._bind = (_open_cpu(threads), None) if self.is_cpu else _open_gpu(self.hardware, self)
        self.make_current()

    def make_current(self) -> None:
        """Call this before using the device from a thread."""
        if self._bind:
            self._bind()

    def free_memory(self) -> int | None:
        """Return the bytes that a GPU has free, if its driver tells. A software device gets a part of the host's."""
        self.make_current()
        return host_memory() // 2 if self.hardware.is_software else gpu_memory.free(self.hardware)

    def allocate_cache(self, rows: int, width: int, element: str) -> DeviceArray:
        """Allocate a layer's KV cache or recurrent states. On a CPU, pages are committed only as they are written."""
        kind, element_size = ELEMENTS[element]
        size = element_size * rows * width
        buffer = self.import_host_memory(reserve(size, _CACHE_IN_SMALL_PAGES)) if self.is_cpu else self.allocate(size)
        return DeviceArray(rt.HalBufferView(buffer, (NOMINAL_LENGTH if self.is_cpu else rows, width), kind), buffer)

    def allocate(self, size: int) -> rt.HalBuffer:
        return self.hal.allocator.allocate_buffer(*_PLACEMENT, size)

    def allocate_mapped(self, size: int) -> tuple[rt.HalBuffer, NDArray[np.uint8]]:
        """Allocate host memory that a GPU can use, as a buffer and as an array. Uncached, it is very slow to read."""
        allocator, usage = self.hal.allocator, int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
        cached = int(_HOST_MEMORY | rt.MemoryType.HOST_CACHED)
        is_offered = (
            allocator.query_buffer_compatibility(cached, usage, usage, size) & rt.BufferCompatibility.ALLOCATABLE
        )
        buffer = allocator.allocate_buffer(cached if is_offered else int(_HOST_MEMORY), usage, size)
        return buffer, buffer.map().asarray([size], np.dtype(np.uint8))

    def import_host_memory(self, memory: mmap.mmap) -> rt.HalBuffer:
        return self.hal.allocator.import_host_allocation(memory, *map(int, _PLACEMENT))

    def upload(self, array: Array) -> rt.HalBufferView:
        return self.hal.allocator.allocate_buffer_copy(*_PLACEMENT, self.hal, array, element_of(array.dtype))

    def concatenate(self, pieces: Sequence[Words]) -> tuple[DeviceArray, list[Words]]:
        """Return one new array on the device, and where each piece is in it, for a later call to copy from."""
        self.make_current()
        ends = list(accumulate(map(len, pieces), initial=0))
        if self.is_cpu:
            memory = reserve(4 * ends[-1])
            words = np.frombuffer(memory, np.int32)
            np.concatenate([np.asarray(each) for each in pieces], out=words)
            buffer = self.import_host_memory(memory)
            placed: list[Words] = [words[start:stop] for start, stop in pairwise(ends)]
        else:
            buffer = self.allocate(4 * ends[-1])
            commands = rt.HalCommandBuffer(self.hal)
            for piece, start in zip(pieces, ends, strict=False):
                if len(piece):
                    span = piece if isinstance(piece, _Span) else _Span(self.upload(piece).get_buffer(), 0, len(piece))
                    commands.copy(span.buffer, buffer, 4 * span.start, 4 * start, 4 * len(span))
            commands.end()
            self._submit_and_wait(partial(self.hal.queue_execute, commands))
            placed = [_Span(buffer, *each) for each in pairwise(ends)]
        return DeviceArray(rt.HalBufferView(buffer, [ends[-1]], rt.HalElementType.INT_32), buffer), placed

    def download(self, view: rt.HalBufferView, kind: np.dtype[Any]) -> Array:
        if self.is_cpu:
            return view.get_buffer().map().asarray(view.shape, kind)
        source = view.get_buffer()  # It is copied to memory that the host can map: slow to allocate, and so reused.
        if self._staging is None or len(self._staging[1]) < source.byte_length():
            self._staging = self.allocate_mapped(source.byte_length())
        buffer, memory = self._staging
        self._submit_and_wait(partial(self.hal.queue_copy, source, buffer))
        return memory[: source.byte_length()].view(kind).reshape(view.shape).copy()

    def _submit_and_wait(self, enqueue: Callable[..., object]) -> None:
        done = self.hal.create_semaphore(0)
        enqueue([(done, 0)], [(done, 1)])
        done.wait(1)


def open_devices(manifest: Manifest, address: str | None = None, threads: int | None = None) -> list[Device]:
    """Return the device of each of a build's shards."""
    if threads is not None and threads < 1:
        raise IngotError(f"threads is {threads}, but must be at least 1.")
    return [Device(*each, threads) for each in zip(manifest.shards, manifest.find_devices(address), strict=True)]


def call_as_batch_thread(function: Callable[..., object], *arguments: object) -> None:
    """Call a function under SCHED_BATCH, so that on waking this thread never pushes another off its core.

    In IREE 3.14, a caller that does so to the worker that woke it spins until its time slice ends, waiting for that
    very worker. With a worker on each core, that costs a millisecond for each call.
    """
    if sys.platform != "linux":
        function(*arguments)
        return
    is_changed = False
    try:
        with suppress(OSError):
            if is_changed := os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        function(*arguments)
    finally:
        if is_changed:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
