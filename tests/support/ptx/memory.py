"""The kinds of memory that a kernel reaches, each with its checks.

Each has `load(threads, addresses, size)` and `store(threads, addresses, values)`. A value is `size` opaque bytes.
"""

import ctypes
from bisect import bisect_right
from functools import cache

import numpy as np

from tests.support.ptx import KernelError

WINDOWS = {"global": 0, "shared": 1 << 60, "local": 2 << 60}  # Where each kind starts among generic addresses.
_FIRST_ADDRESS = 4096  # NumPy refuses an array at address 0.
_NOBODY, _SEVERAL = -1, -2


@cache
def _address_space(size):
    """Return all of this process's addresses as one array, in which only checked elements may be touched."""
    return np.frombuffer((ctypes.c_char * 2**56).from_address(_FIRST_ADDRESS), f"V{size}")


def _check_alignment(addresses, size):
    if np.bitwise_or.reduce(addresses) & size - 1:
        raise KernelError(f"misaligned access of {size} bytes at {addresses[addresses % size != 0][0]:#x}")


def _in_units(addresses, size):
    return addresses >> size.bit_length() - 1


class GlobalMemory:
    def __init__(self, allocations):
        """`allocations` has a start and a size for each."""
        starts, sizes = np.array(sorted([(0, 0), *allocations]), np.int64).T
        self._starts, self._ends = starts.tolist(), np.maximum.accumulate(starts + sizes)

    def load(self, threads, addresses, size):
        return _address_space(size)[self._indices(threads, addresses, size)]

    def store(self, threads, addresses, values):
        _address_space(values.itemsize)[self._indices(threads, addresses, values.itemsize)] = values

    def _indices(self, threads, addresses, size):
        _check_alignment(addresses, size)
        lowest, highest = int(addresses.min()), int(addresses.max())
        if lowest < 0 or highest + size > self._ends[bisect_right(self._starts, lowest) - 1]:  # Not all in one.
            ends = self._ends[np.searchsorted(self._starts, addresses, "right") - 1]
            if (is_outside := (addresses < 0) | (addresses > ends - size)).any():
                first = is_outside.argmax()
                where = f"{addresses[first]:#x}, {addresses[first] - ends[first]} bytes after the end of one"
                raise KernelError(f"{threads.describe(first)} is outside every allocation, at {where}")
        return _in_units(addresses - _FIRST_ADDRESS, size)


class _Rows:
    """Memory with a row of `size` bytes for each owner. It starts as 0xFF, which is a NaN in every float type."""

    def __init__(self, name, owners, size):
        self._name, self._size, self._stride = name, size, -(-size // 16) * 16
        self._bytes = np.full(owners * self._stride, 0xFF, np.uint8)

    def _places(self, threads, owners, addresses, size):
        _check_alignment(addresses, size)
        if addresses.view(np.uint64).max() > self._size - size:  # Seen so, a negative one is huge.
            first = ((addresses < 0) | (addresses > self._size - size)).argmax()
            where = f"the {self._size} bytes of {self._name} memory, at {addresses[first]}"
            raise KernelError(f"{threads.describe(first)} is outside {where}")
        return owners * self._stride + addresses

    def _get(self, places, size):
        return self._bytes.view(f"V{size}").take(_in_units(places, size))

    def _put(self, places, values):
        self._bytes.view(values.dtype)[_in_units(places, values.itemsize)] = values


class LocalMemory(_Rows):
    def __init__(self, num_threads, size):
        super().__init__("local", num_threads, size)

    def load(self, threads, addresses, size):
        return self._get(self._places(threads, threads.indices, addresses, size), size)

    def store(self, threads, addresses, values):
        self._put(self._places(threads, threads.indices, addresses, values.itemsize), values)


class SharedMemory(_Rows):
    """Also finds races, by noting which thread has read and which has written each cell since the last barrier.

    A `cell` is as large as the kernel's smallest access, so that neighbouring bytes may belong to different threads.
    """

    def __init__(self, num_blocks, size, cell):
        super().__init__("shared", num_blocks, size)
        self._cell, self._cell_type = cell, np.dtype(f"u{cell}")
        self._users = np.full((2, num_blocks, self._stride // cell), _NOBODY, np.int16)
        self._readers, self._writers = self._users.reshape(2, -1)
        self._is_written = np.zeros(num_blocks, bool)  # Since the block's last barrier.

    def synchronize(self, threads):
        blocks = np.flatnonzero(np.bincount(threads.blocks))
        self._users[:, blocks], self._is_written[blocks] = _NOBODY, False

    def load(self, threads, addresses, size):
        places = self._places(threads, threads.blocks, addresses, size)
        cells, own = self._cells(threads, places, size)
        if self._is_written.any():
            self._refuse(threads, cells, _is_other(self._writers.take(cells), own), "reads what another thread wrote")
        _note(self._readers, cells, own)
        return self._get(places, size)

    def store(self, threads, addresses, values):
        places = self._places(threads, threads.blocks, addresses, values.itemsize)
        cells, own = self._cells(threads, places, values.itemsize)
        contents, new = self._bytes.view(self._cell_type), values.view(self._cell_type).reshape(len(places), -1).T
        self._refuse(threads, cells, _is_other(self._readers.take(cells), own), "writes what another thread read")
        differs = _is_other(self._writers.take(cells), own) & (contents.take(cells) != new)
        self._put(places, values)
        differs |= contents.take(cells) != new  # Two threads of this very instruction.
        self._refuse(threads, cells, differs, "writes where another thread wrote a different value")
        _note(self._writers, cells, own)
        self._is_written[threads.blocks] = True

    def _cells(self, threads, places, size):
        """Return the cells that are touched, `[cells of an access, threads]`, and each thread's number in its block."""
        return _in_units(places, self._cell) + np.arange(size // self._cell)[:, None], threads.numbers

    def _refuse(self, threads, cells, is_race, what):
        if is_race.any():
            part, first = np.argwhere(is_race)[0]
            where = f"at byte {cells[part, first] * self._cell % self._stride} of shared memory"
            raise KernelError(f"race: {threads.describe(first)} {what} {where}, with no barrier between")


def _is_other(users, own):
    return (users != _NOBODY) & (users != own)


def _note(users, cells, own):
    before = users.take(cells)
    if (before == _SEVERAL).all():
        return
    users[cells] = own
    users[cells[_is_other(before, own) | (users.take(cells) != own)]] = _SEVERAL


class GenericMemory:
    """Passes an access on to the kind of memory that its first address is in."""

    def load(self, threads, addresses, size):
        memory, start = self._choose(threads, addresses)
        return memory.load(threads, addresses - start, size)

    def store(self, threads, addresses, values):
        memory, start = self._choose(threads, addresses)
        memory.store(threads, addresses - start, values)

    def _choose(self, threads, addresses):
        space = next((name for name, start in WINDOWS.items() if addresses[0] >> 60 == start >> 60), "global")
        return threads.memories[space], WINDOWS[space]
