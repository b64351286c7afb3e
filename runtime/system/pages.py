"""Memory that is mapped from the operating system, in the same words on all of them."""

import ctypes
import mmap
import sys
from contextlib import suppress


def anonymous(size: int) -> mmap.mmap:
    """Map memory that is committed as it is written. Unlike malloc's, it goes back to the system once it is freed."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def prefer_huge(memory: mmap.mmap, start: int) -> None:
    """Ask for huge pages from `start` on, and small ones before it."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            memory.madvise(mmap.MADV_NOHUGEPAGE, 0, start)
            memory.madvise(mmap.MADV_HUGEPAGE, start)


def discard(memory: mmap.mmap) -> None:
    """Let the system take the pages back. A file's are read again when they are needed, and any others are lost."""
    if sys.platform != "win32":
        memory.madvise(mmap.MADV_DONTNEED)


def discard_at(address: int, size: int) -> None:
    """On Linux, do as `discard` for the whole pages in memory that another allocator owns. Its contents are lost."""
    if sys.platform == "linux":
        start, end = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(end - start, 0)), mmap.MADV_DONTNEED)
