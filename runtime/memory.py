"""Host memory in huge pages, which a CPU streams through about a quarter faster than through small ones."""

import mmap
from collections.abc import Collection, Sequence
from contextlib import suppress
from os import environ, fstat
from pathlib import Path
from weakref import WeakValueDictionary

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.hardware import host_memory
from runtime.layout import STRIP, round_up
from runtime.manifest import Column

HUGE_PAGE = 2**21
SMALLEST_COPIED = 8 * HUGE_PAGE
_STRIPS_HELD = 64
_POPULATE_WRITE = 23  # Linux's advice, which Python does not name.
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


class _Rows:
    """A mapped matrix of which a step reads a few strips.

    Linux maps up to a huge page of a file around each read, so one prompt would make all of it resident. A page that is
    asked for as if to be written is copied alone. One that nobody asked for still reads the same.
    """

    def __init__(self, path: Path, start: int, length: int, rows: int) -> None:
        self._strips = range(round_up(rows, STRIP) // STRIP)
        self.start, self._strip_size = start % mmap.ALLOCATIONGRANULARITY, length // len(self._strips)
        with path.open("rb") as file:
            self.view = mmap.mmap(
                file.fileno(), self.start + length, access=mmap.ACCESS_COPY, offset=start - self.start
            )
        self._held = set[int]()

    def fetch(self, strips: set[int]) -> None:
        """Any past its end are a tenant's own."""
        strips = {each for each in strips if each in self._strips}
        if len(self._held) > _STRIPS_HELD:
            self.view.madvise(mmap.MADV_DONTNEED)
            self._held.clear()
        with suppress(OSError):  # Before Linux 5.14.
            for strip in strips - self._held:
                page, within = divmod(self.start + strip * self._strip_size, mmap.PAGESIZE)
                self.view.madvise(_POPULATE_WRITE, page * mmap.PAGESIZE, within + self._strip_size)
        self._held |= strips


class Parameters:
    """Those that are `looked_up` have a row for each token of the vocabulary, and are never copied whole."""

    def __init__(self, files: Sequence[Path], is_cpu: bool, looked_up: Collection[str], vocab_size: int) -> None:
        self.index, self._looked_up = rt.ParameterIndex(), list[_Rows]()
        for path in files:
            (mapped := rt.ParameterIndex()).load(str(path))
            places = {name: (*entry.file_storage, entry.length) for name, entry in mapped.items()}
            if is_cpu and should_copy(path.stat().st_size):
                spans = {name: place[1:] for name, place in places.items()}
                copy = _copy(path, tuple(span for name, span in spans.items() if name not in looked_up))
                held = rt.FileHandle.wrap_memory(copy)
                places = {name: (held, *span) for name, span in spans.items()}
                for name in spans.keys() & looked_up:
                    start, length = spans[name]
                    self._looked_up.append(rows := _Rows(path, start, length, vocab_size))
                    places[name] = (rt.FileHandle.wrap_memory(rows.view), rows.start, length)
            for name, (handle, start, length) in places.items():
                self.index.add_from_file_handle(name, handle, length, offset=start)

    def fetch_rows(self, table: NDArray[np.int32]) -> None:
        """Those of a step's tokens."""
        for each in self._looked_up:
            each.fetch({token // STRIP for token in table[:, Column.TOKEN].tolist()})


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
