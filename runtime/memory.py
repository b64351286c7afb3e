"""Host memory in huge pages, which a CPU streams through about a quarter faster than through small ones."""

import mmap
from collections.abc import Collection, Sequence
from contextlib import suppress
from os import environ, fstat
from pathlib import Path
from weakref import WeakValueDictionary

import iree.runtime as rt

from runtime.hardware import host_memory

HUGE_PAGE = 2**21
SMALLEST_COPIED = 8 * HUGE_PAGE
_LARGEST_SHARE = 0.3  # Of the machine's memory. Larger weights stay mapped, so that the system can page them.

_copies = WeakValueDictionary[object, mmap.mmap]()


def reserve(size: int, small_until: int = 0) -> mmap.mmap:
    """It is committed as it is written. Unlike the C library's memory, it goes back to the system once it is freed."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError, ValueError):
        memory.madvise(mmap.MADV_NOHUGEPAGE, 0, small_until)
        memory.madvise(mmap.MADV_HUGEPAGE, small_until)
    return memory


def _has_huge_pages() -> bool:
    with suppress(OSError):
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return False


def should_copy(size: int) -> bool:
    """Whether weights of so many bytes are read into huge pages. Few file systems map them so."""
    fits = SMALLEST_COPIED <= size <= _LARGEST_SHARE * host_memory()
    return fits and environ.get("INGOT_MAP_WEIGHTS") != "1" and _has_huge_pages()


def load_parameters(files: Sequence[Path], is_cpu: bool, seldom_read: Collection[str]) -> rt.ParameterIndex:
    """Those that are `seldom_read` always stay mapped, so that only the pages in use take memory."""
    index = rt.ParameterIndex()
    for path in files:
        (mapped := rt.ParameterIndex()).load(str(path))
        places = {name: (*entry.file_storage, entry.length) for name, entry in mapped.items()}
        if is_cpu and should_copy(path.stat().st_size):
            spans = {name: (start, length) for name, (_, start, length) in places.items() if name not in seldom_read}
            handle = rt.FileHandle.wrap_memory(_copy(path, tuple(spans.values())))
            places |= {name: (handle, *span) for name, span in spans.items()}
        for name, (handle, start, length) in places.items():
            index.add_from_file_handle(name, handle, length, offset=start)
    return index


def _copy(path: Path, spans: tuple[tuple[int, int], ...]) -> mmap.mmap:
    """Of these starts and lengths. A process's engines share it, even if their builds only link to the same file."""
    with path.open("rb") as file:
        state = fstat(file.fileno())
        if (copy := _copies.get(key := (state.st_dev, state.st_ino, state.st_mtime_ns, spans))) is None:
            copy = reserve(state.st_size)
            for start, length in spans:
                file.seek(start)
                file.readinto(memoryview(copy)[start : start + length])
            _copies[key] = copy
    return copy
