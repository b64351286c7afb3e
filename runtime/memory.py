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
_TOKENS_HELD = 64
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


class Parameters:
    """Those that are `seldom_read` always stay mapped, and give their pages back after a few tokens."""

    def __init__(self, files: Sequence[Path], is_cpu: bool, seldom_read: Collection[str]) -> None:
        self.index, self._views, self._tokens = rt.ParameterIndex(), list[mmap.mmap](), 0
        for path in files:
            (mapped := rt.ParameterIndex()).load(str(path))
            places = {name: (*entry.file_storage, entry.length) for name, entry in mapped.items()}
            if is_cpu and should_copy(path.stat().st_size):
                spans = {name: place[1:] for name, place in places.items()}
                copy = _copy(path, tuple(span for name, span in spans.items() if name not in seldom_read))
                with path.open("rb") as file:
                    view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._views += [view] * bool(seldom_read)
                held, viewed = map(rt.FileHandle.wrap_memory, (copy, view))
                places = {name: (viewed if name in seldom_read else held, *span) for name, span in spans.items()}
            for name, (handle, start, length) in places.items():
                self.index.add_from_file_handle(name, handle, length, offset=start)

    def note_read(self, tokens: int) -> None:
        """Linux maps far more than a token's row, so a few hundred tokens would make the whole embedding resident."""
        self._tokens += tokens
        if self._tokens >= _TOKENS_HELD:
            self._tokens = 0
            for view in self._views:
                view.madvise(mmap.MADV_DONTNEED)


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
