"""The IREE device, and moving arrays to and from it."""

import threading

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime import cpu
from runtime.errors import IngotError
from runtime.manifest import Manifest

_CPU_NAMES = ("cpu", "cpu-task", "local-task")
_ELEMENTS = {"f16": (rt.HalElementType.FLOAT_16, 2), "f32": (rt.HalElementType.FLOAT_32, 4)}

_lock = threading.Lock()
_opened: tuple[int | None, rt.HalDevice] | None = None  # IREE reads its thread flags once in a process.


def _check_processor(manifest: Manifest) -> None:
    """IREE would load a module that this processor cannot run, and die in the first kernel."""
    if missing := cpu.lacks(manifest.machine, manifest.cpu_features):
        raise IngotError(
            f"This build is for {manifest.target}, and this processor lacks {', '.join(sorted(missing))}."
            " Export the model on this machine, without --target."
        )


def _open_cpu(threads: int | None) -> rt.HalDevice:
    global _opened
    if threads is not None and threads < 1:
        raise IngotError(f"threads is {threads}, but must be at least 1.")
    with _lock:
        if _opened is None:
            # A limit keeps workers pinned to cores, which an exact count does not. Spinning spans the short barriers.
            limit = [f"--task_topology_max_group_count={min(threads, 64)}"] if threads else []
            rt.flags.parse_flags("--task_worker_spin_us=50", *limit)
            _opened = threads, rt.get_device("local-task")
        if threads not in (None, _opened[0]):
            raise IngotError(f"The first Engine fixed this process's threads. Start a new process to use {threads}.")
        return _opened[1]


class Device:
    def __init__(self, manifest: Manifest, name: str | None, threads: int | None) -> None:
        if name is not None and name not in _CPU_NAMES:
            raise IngotError(f"This build is for the CPU and cannot run on {name!r}. Use the device cpu.")
        _check_processor(manifest)
        self.hal = _open_cpu(threads)

    def allocate(self, shape: tuple[int, int], precision: str) -> rt.HalBufferView:
        """Uninitialised, so the operating system commits its pages only as they are written."""
        element, size = _ELEMENTS[precision]
        size *= shape[0] * shape[1]
        buffer = self.hal.allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, size)
        return rt.HalBufferView(buffer, shape, element)

    def upload(self, indices: NDArray[np.int32]) -> rt.HalBufferView:
        place = (rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, self.hal)
        return self.hal.allocator.allocate_buffer_copy(*place, indices, rt.HalElementType.INT_32)

    def download(self, view: rt.HalBufferView) -> NDArray[np.float32]:
        return view.map().asarray(view.shape, np.dtype(np.float32)).copy()
