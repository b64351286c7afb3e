"""Runs a launch. All the threads that are at one basic block, of every block of the grid, run it together.

So the cost is that of the threads that run: those that have exited, or that wait elsewhere, cost nothing.
"""

import ctypes
from functools import cached_property
from math import prod

import numpy as np

from tests.support.ptx import KernelError, program
from tests.support.ptx.instructions import WARP
from tests.support.ptx.memory import GenericMemory, GlobalMemory, LocalMemory, SharedMemory
from tests.support.ptx.syntax import literal

MAX_THREADS = 1 << 15  # In a batch. With more, the registers in use leave the processor's cache.


def run(launch):
    """Run a `benchmarks.gpu.cuda_stand_in.Launch`, or raise `KernelError`."""
    try:
        code = program.load(launch.ptx, launch.name)
        tables = [(each.ctypes.data, len(each)) for each in code.tables]
        memory = GlobalMemory([*map(tuple, launch.allocations.tolist()), *tables])
        num_blocks, step = prod(launch.grid), MAX_THREADS // prod(launch.block)
        with np.errstate(all="ignore"):
            for first in range(0, num_blocks, step):
                _Batch(code, launch, memory, range(first, min(first + step, num_blocks))).run()
    except KernelError as error:
        raise KernelError(f"{launch.name}: {error}") from None


class _Batch:
    """Some of a launch's blocks. Their threads are indexed in order, block by block."""

    def __init__(self, code, launch, memory, blocks):
        self.block_size, self.grid, self.first_block = prod(launch.block), launch.grid, blocks.start
        self.count = len(blocks) * self.block_size
        self.memories = {
            "global": memory,
            "shared": SharedMemory(len(blocks), code.sizes["shared"] + launch.shared_bytes, code.shared_cell),
            "local": LocalMemory(self.count, code.sizes["local"]),
            "generic": GenericMemory(),
        }
        self.registers = _first_registers(code, launch, blocks)
        self._live = np.full(len(blocks), self.block_size)  # How many of each block's threads have not exited.
        self._waiting = {code.entry: np.arange(self.count)}  # The threads at the start of each basic block, in order.

    def run(self):
        while self._waiting:
            block, indices = self._take_ready()
            threads = _Threads(self, indices)
            for function, statement, dead in block.steps:
                try:
                    function(threads)
                except KernelError as error:
                    raise KernelError(f"{error}: `{statement}`") from None
                for name in dead:
                    del threads[name]
            self._send_on(block, threads)
            threads.save(block.outputs)

    def _take_ready(self):
        """Return the earliest basic block that some threads can run, and those threads."""
        blocks = sorted(self._waiting, key=lambda each: each.rank)
        for block in blocks:
            indices = self._waiting.pop(block)
            if not block.waits:
                return block, indices
            is_ready = self._is_ready(block, indices)
            self._send(block, indices[~is_ready])
            if is_ready.any():
                return block, indices[is_ready]
        stuck = [
            f"only part of a {scope} reaches `{statement}`, with {_Threads(self, self._waiting[block]).describe(0)}"
            for block in blocks
            for scope, statement in block.waits.items()
        ]
        raise KernelError(f"divergence: {'; '.join(stuck)}")

    def _is_ready(self, block, indices):
        """A barrier needs a block's threads that have not exited. A shuffle or a product needs all 32 of a warp."""
        owners, numbers = np.divmod(indices, self.block_size)
        is_ready = np.ones(len(indices), bool)
        if "warp" in block.waits:
            warps = owners * -(-self.block_size // WARP) + numbers // WARP
            is_ready = (np.bincount(warps) == WARP)[warps]
        if "block" in block.waits:
            is_ready &= (np.bincount(owners[is_ready], minlength=len(self._live)) == self._live)[owners]
        return is_ready

    def _send_on(self, block, threads):
        if not block.successors:
            self._live -= np.bincount(threads.blocks, minlength=len(self._live))
        elif not block.condition or (is_taken := block.condition(threads)).all():
            self._send(block.successors[0], threads.indices)
        elif not is_taken.any():
            self._send(block.successors[1], threads.indices)
        else:
            self._send(block.successors[0], threads.indices[is_taken])
            self._send(block.successors[1], threads.indices[~is_taken])

    def _send(self, block, indices):
        if len(indices):
            if block in self._waiting:
                indices = np.sort(np.concatenate([self._waiting[block], indices]), kind="stable")
            self._waiting[block] = indices


class _Threads(dict):
    """The threads that run a basic block together, and their registers, each fetched from the batch when first read."""

    def __init__(self, batch, indices):
        self._batch, self.memories = batch, batch.memories
        self.indices, self.count = indices, len(indices)

    @cached_property
    def blocks(self):
        """Each thread's block, counted in the batch."""
        return self.indices // self._batch.block_size

    @cached_property
    def numbers(self):
        """Each thread's number in its block."""
        return (self.indices - self.blocks * self._batch.block_size).astype(np.int16)

    def each(self, value):
        """Return a value with an element for each thread, though it may have only one for all."""
        return value if len(value) == self.count else value.repeat(self.count)

    def describe(self, index):
        z, y, x = np.unravel_index(self._batch.first_block + self.blocks[index], self._batch.grid[::-1])
        return f"thread {self.numbers[index]} of block ({x}, {y}, {z})"

    def __missing__(self, name):
        value = self._batch.registers[name]
        if len(value) > self.count:
            value = value.take(self.indices)
        self[name] = value
        return value

    def save(self, names):
        """Write these registers back to the batch."""
        registers, total = self._batch.registers, self._batch.count
        for name in names:
            value = self[name]
            if self.count == total:
                registers[name] = value.copy()  # It may be another register's array, and later ones change in place.
                continue
            if len(registers[name]) < total:
                registers[name] = registers[name].repeat(total)
            registers[name].view(value.dtype)[self.indices] = value


def _first_registers(code, launch, blocks):
    """Return the parameters, the special registers that tell a thread where it is, and all ones for the rest."""
    registers = {name: literal("-1", kind) for name, kind in code.lasting.items()}
    registers |= {
        name: np.frombuffer(ctypes.string_at(launch.parameters[index], kind.itemsize), kind)
        for index, (name, kind) in enumerate(code.parameters)
    }
    numbers = np.arange(prod(launch.block))
    in_block, in_grid = np.unravel_index(numbers, launch.block[::-1]), np.unravel_index(blocks, launch.grid[::-1])
    for index, axis in enumerate("xyz"):
        registers[f"%tid.{axis}"] = np.tile(in_block[2 - index].astype("u4"), len(blocks))
        registers[f"%ctaid.{axis}"] = in_grid[2 - index].astype("u4").repeat(len(numbers))
        registers[f"%ntid.{axis}"] = np.array([launch.block[index]], "u4")
        registers[f"%nctaid.{axis}"] = np.array([launch.grid[index]], "u4")
    registers["%laneid"] = np.tile((numbers % WARP).astype("u4"), len(blocks))
    registers["%lanemask_eq"] = np.uint32(1) << registers["%laneid"]
    registers["%lanemask_lt"] = registers["%lanemask_eq"] - 1
    return registers
