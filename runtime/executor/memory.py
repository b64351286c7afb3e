"""Host memory in huge pages, which a CPU streams through about a quarter faster than through small ones."""

import mmap
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from os import environ
from pathlib import Path
from weakref import WeakValueDictionary

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.executor.build_file import BuildFile
from runtime.format.layout import GROUP, STRIP, round_up
from runtime.format.manifest import Column
from runtime.system.hardware import host_memory

HUGE_PAGE = 2**21
_SMALLEST_IN_HUGE_PAGES = 8 * HUGE_PAGE
_STRIPS_HELD = 64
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
    """Whether weights of so many bytes are read into memory. Large ones gain by it only in huge pages."""
    if environ.get("INGOT_MAP_WEIGHTS") == "1":
        return False
    return size < _SMALLEST_IN_HUGE_PAGES or (size <= _LARGEST_SHARE * host_memory() and _has_huge_pages())


class _Rows:
    """A matrix of which a step reads a few strips. Only the latest that were fetched are in memory."""

    def __init__(self, file: BuildFile, start: int, length: int, rows: int) -> None:
        self._file, self._start = file, start
        self._strips = range(round_up(rows, GROUP) // STRIP)  # As a Linear pads its outputs.
        self._strip_size = length // len(self._strips)
        self.memory = reserve(length, small_until=length)
        self._held = set[int]()

    def fetch(self, strips: set[int]) -> None:
        """Any past its end are a tenant's own."""
        if len(self._held) > _STRIPS_HELD:
            self.memory.madvise(mmap.MADV_DONTNEED)
            self._held.clear()
        if missing := {each for each in strips - self._held if each in self._strips}:
            self._file.check()
            for strip in missing:
                at = strip * self._strip_size
                self._file.read_into(memoryview(self.memory)[at : at + self._strip_size], self._start + at)
            self._file.check()
            self._held |= missing


class Parameters:
    """Those that are `looked_up` have a row for each token of the vocabulary, and a large file's are not copied."""

    def __init__(self, files: Sequence[BuildFile], is_cpu: bool, looked_up: Collection[str], vocab_size: int) -> None:
        self.index = rt.ParameterIndex()
        self._looked_up = list[_Rows]()
        self._mapped = list[BuildFile]()
        for file in files:
            with file.unchanged():
                handle = rt.FileHandle.wrap_memory(file.map())
                listing = rt.ParameterIndex()
                listing.load_from_file_handle(handle, file.path.suffix[1:])
                spans = {name: (entry.file_storage[1], entry.length) for name, entry in listing.items()}
                left_out = set[str]()
                if is_cpu and should_copy(file.size):
                    left_out = spans.keys() & looked_up if file.size >= _SMALLEST_IN_HUGE_PAGES else left_out
                    copy = _copy(file, tuple(span for name, span in spans.items() if name not in left_out))
                    handle = rt.FileHandle.wrap_memory(copy)
                else:
                    self._mapped.append(file)
            for name, (start, length) in spans.items():
                if name in left_out:
                    rows = _Rows(file, start, length, vocab_size)
                    self._looked_up.append(rows)
                    self.index.add_from_file_handle(name, rt.FileHandle.wrap_memory(rows.memory), length, offset=0)
                else:
                    self.index.add_from_file_handle(name, handle, length, offset=start)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Surround any use of the parameters. It raises if a file that they are mapped from has changed."""
        with ExitStack() as stack:
            for file in self._mapped:
                stack.enter_context(file.unchanged())
            yield

    def fetch_rows(self, table: NDArray[np.int32]) -> None:
        """Those of a step's tokens."""
        for each in self._looked_up:
            each.fetch({token // STRIP for token in table[:, Column.TOKEN].tolist()})


def _copy(file: BuildFile, spans: tuple[tuple[int, int], ...]) -> mmap.mmap:
    """Of these starts and lengths. A process's engines share it if their files have the same contents."""
    key = (file.sha256, spans)
    if (copy := _copies.get(key)) is None:
        copy = reserve(file.size, small_until=file.size if file.size < _SMALLEST_IN_HUGE_PAGES else 0)
        for start, length in spans:
            file.read_into(memoryview(copy)[start : start + length], start)
        file.check()
        _copies[key] = copy
    return copy
