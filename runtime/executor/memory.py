"""Host memory in huge pages, which a CPU streams through about a quarter faster than through small ones."""

import ctypes
import mmap
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from os import environ
from pathlib import Path
from weakref import WeakValueDictionary

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from runtime.executor.build_file import BuildFile
from runtime.format.layout import BLOCK_ROWS, GROUP, PER_LAYER_TABLE, round_up
from runtime.format.manifest import Column
from runtime.system import pages
from runtime.system.hardware import host_memory

HUGE_PAGE = 2**21
_MIN_FOR_HUGE_PAGES = 8 * HUGE_PAGE
_RESIDENT_BLOCKS = 64  # Of an embedding's rows.
_DRAFT_RESIDENT_BLOCKS = 512  # A draft's call is so short that reading a block again would be a tenth of it.
_MAX_COPIED_SHARE = 0.3  # Of the machine's memory. Larger weights stay mapped, so that the system can page them.

_copies = WeakValueDictionary[object, mmap.mmap]()


def reserve(size: int, small_until: int = 0) -> mmap.mmap:
    """Map memory, in huge pages after its first `small_until` bytes."""
    memory = pages.anonymous(size)
    pages.prefer_huge(memory, small_until)
    return memory


def _has_huge_pages() -> bool:
    with suppress(OSError):
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return False


def should_copy(size: int) -> bool:
    """Return whether to copy weights of `size` bytes instead of mapping them. Large ones gain only in huge pages."""
    if environ.get("INGOT_MAP_WEIGHTS") == "1":
        return False
    return size < _MIN_FOR_HUGE_PAGES or (size <= _MAX_COPIED_SHARE * host_memory() and _has_huge_pages())


def lookup_only_parameters(names: Collection[str]) -> list[str]:
    """Return the parameters of which a step reads only its tokens' rows: embeddings that are not the head too."""
    tables = (PER_LAYER_TABLE, "embed_tokens") if "lm_head.weight" in names else (PER_LAYER_TABLE,)
    endings = tuple(f"{table}.{part}" for table in tables for part in ("weight", "scales"))
    return [name for name in names if name.endswith(endings)]


class _LazyEmbedding:
    """An embedding that is loaded a block of rows at a time, as steps need them. Only recent blocks stay in memory."""

    def __init__(self, file: BuildFile, start: int, length: int, rows: int, most: int = _RESIDENT_BLOCKS) -> None:
        self._file, self._start, self._most = file, start, most
        self._blocks = range(round_up(rows, GROUP) // BLOCK_ROWS)  # As a Linear pads its outputs.
        self._block_size = length // len(self._blocks)
        self.memory = reserve(length, small_until=length)
        self._resident = set[int]()

    def load(self, blocks: set[int]) -> None:
        if len(self._resident) > self._most:
            pages.discard(self.memory)
            self._resident.clear()
        if missing := {each for each in blocks - self._resident if each in self._blocks}:  # Others are a tenant's.
            self._file.check()
            for block in missing:
                at = block * self._block_size
                self._file.read_into(memoryview(self.memory)[at : at + self._block_size], self._start + at)
            self._file.check()
            self._resident |= missing


class Parameters:
    """The weights of these `names`, as an IREE parameter index. A large file's `lookup_only` ones are loaded lazily."""

    def __init__(
        self,
        files: Sequence[BuildFile],
        names: Collection[str],
        is_cpu: bool,
        lookup_only: list[str],
        vocab_size: int,
        is_draft: bool = False,
    ) -> None:
        self.index, most = rt.ParameterIndex(), _DRAFT_RESIDENT_BLOCKS if is_draft else _RESIDENT_BLOCKS
        self._embeddings: list[_LazyEmbedding] = []
        self._mapped: list[BuildFile] = []
        self._memories: list[mmap.mmap] = []  # IREE only borrows them.
        for file in files:
            with file.unchanged():
                memory, listing = file.map(), rt.ParameterIndex()
                listing.load_from_file_handle(rt.FileHandle.wrap_memory(memory), file.path.suffix[1:])
                spans = {
                    name: (entry.file_storage[1], entry.length) for name, entry in listing.items() if name in names
                }
                lazy = set[str]()
                if is_cpu and should_copy(sum(length for _, length in spans.values())):
                    lazy = spans.keys() & lookup_only if file.size >= _MIN_FOR_HUGE_PAGES else lazy
                    memory = _copy(file, tuple(span for name, span in spans.items() if name not in lazy))
                else:
                    self._mapped.append(file)
            handle = self._lend(memory)
            for name, (start, length) in spans.items():
                if name in lazy:
                    rows = _LazyEmbedding(file, start, length, vocab_size, most)
                    self._embeddings.append(rows)
                    self.index.add_from_file_handle(name, self._lend(rows.memory), length, offset=0)
                else:
                    self.index.add_from_file_handle(name, handle, length, offset=start)

    def _lend(self, memory: mmap.mmap) -> rt.FileHandle:
        """Return a handle that does not own `memory`, which lasts as long as these parameters do.

        An IREE worker may drop a handle's last reference just after a step, and then frees what it wraps without the
        GIL, which crashes Python. So the handle wraps a small pointer object that is never freed.
        """
        self._memories.append(memory)
        pointer = (ctypes.c_char * len(memory)).from_address(np.frombuffer(memory, np.uint8).ctypes.data)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pointer))
        return rt.FileHandle.wrap_memory(pointer)

    def unchanged(self) -> AbstractContextManager[object]:
        """Surround any use of the parameters. It raises if a file that they are mapped from has changed."""
        return _all_unchanged(self._mapped) if self._mapped else nullcontext()

    def load_embeddings(self, token_metadata: NDArray[np.int32]) -> None:
        for each in self._embeddings:
            each.load({token // BLOCK_ROWS for token in token_metadata[:, Column.TOKEN].tolist()})


@contextmanager
def _all_unchanged(files: Sequence[BuildFile]) -> Iterator[None]:
    with ExitStack() as stack:
        for file in files:
            stack.enter_context(file.unchanged())
        yield


def _copy(file: BuildFile, spans: tuple[tuple[int, int], ...]) -> mmap.mmap:
    """Copy these (start, length) spans of a file. Engines whose files have the same contents share one copy."""
    key = (file.sha256, spans)
    if (copy := _copies.get(key)) is None:
        copy = reserve(file.size, small_until=file.size if file.size < _MIN_FOR_HUGE_PAGES else 0)
        for start, length in spans:
            file.read_into(memoryview(copy)[start : start + length], start)
        file.check()
        _copies[key] = copy
    return copy
