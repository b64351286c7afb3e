"""A stand-in for NVIDIA's driver, on which CUDA builds load and run without a GPU. It counts the calls made to it.

It has one sm_90 device, whose 8 GiB are the host's memory and start as 0xFF bytes. A kernel launch calls a Python
function, or does nothing if there is none. The counts are exact, and say nothing of a real driver's time.
"""

import atexit
import ctypes
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.counting import CountingDriver, compile_library

_ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p)
)


@dataclass(frozen=True)
class Launch:
    """A call of a kernel. Its addresses are this process's own, and hold only until the callback returns."""

    ptx: str  # The whole module's.
    name: str
    grid: Sequence[int]  # Blocks along x, y and z.
    block: Sequence[int]  # Threads along x, y and z.
    shared_bytes: int  # Of dynamic shared memory, for each block.
    parameters: Sequence[int]  # The address of each one's value. Only the PTX tells their number and sizes.
    allocations: NDArray[np.uint64]  # The start and size of all that the device may touch: `[count, 2]`.


def build(folder: Path) -> Path:
    """Compile the stand-in into `folder`, and return its path."""
    flags = "-pthread", "-Wl,-soname,libcuda.so", "-Wl,-Bsymbolic"
    return compile_library(Path(__file__).with_suffix(".c"), folder / "libcuda.so", *flags)


class CudaStandIn(CountingDriver):
    """Loads the stand-in for the rest of this process's life. Make one, before IREE first looks for a CUDA device.

    IREE then gets it by the name `libcuda.so`, even on a machine that has the real one. `on_launch` runs in one of
    IREE's threads. If it raises, the traceback is printed and the launch fails. `library` is a result of `build`.
    """

    def __init__(self, on_launch: Callable[[Launch], None] | None = None, library: Path | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            super().__init__(library or build(Path(folder)))
        self._library.copy_allocations.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self._library.copy_allocations.restype = ctypes.c_size_t
        if on_launch:
            self._on_launch, self._callback = on_launch, _ON_LAUNCH(self._launch)
            self._library.set_on_launch(self._callback)
            atexit.register(self._stop_calling_back)  # This also keeps the callback alive until then.

    def allocations(self) -> NDArray[np.uint64]:
        """Return the start and size of each live allocation, with the host memory that the device can reach."""
        table = np.empty((0, 2), np.uint64)
        while (count := self._library.copy_allocations(table.ctypes.data, len(table))) > len(table):
            table = np.empty((count, 2), np.uint64)
        return table[:count]

    def _launch(self, ptx: bytes, name: bytes, sizes: Sequence[int], parameters: Sequence[int]) -> int:
        try:
            grid, block, shared_bytes = sizes[:3], sizes[3:6], sizes[6]
            self._on_launch(
                Launch(ptx.decode(), name.decode(), grid, block, shared_bytes, parameters, self.allocations())
            )
        except BaseException:  # It cannot pass through C.
            traceback.print_exc()
            return 1
        return 0

    def _stop_calling_back(self) -> None:
        self._library.set_on_launch(None)
