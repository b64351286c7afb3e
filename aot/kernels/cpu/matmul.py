"""The CPU matmul, for every weight format and instruction set.

A token's arithmetic is the same whatever tile it falls in, so its result does not depend on what shares the call.
"""

import math
from collections.abc import Callable
from copy import copy
from functools import cache

from aot.kernels.cpu import blocks
from aot.kernels.cpu.activations import prepared_type
from aot.kernels.cpu.delta import BLOCK, ROW_BLOCKS, CpuDelta
from aot.kernels.cpu.isa import CACHE_LINE, Isa, Values
from aot.kernels.delta_buffer import DeltaBufferView, Matrix
from aot.kernels.dispatch import Function, Kernel
from aot.kernels.matmul import MatmulSpec, activate, scale_rows
from aot.kernels.tiling import RowTiling, is_single_token
from aot.kernels.vectors import Value, joined
from aot.quant.formats import F32, Format
from runtime.format.layout import BLOCK_ROWS, GROUP, Field

Store = Callable[[Value, Values, Value], None]  # Takes what `_CpuMatmul.store` does.

TOKENS_PER_WORKGROUP = 64
BYTES_PER_WORKGROUP = 16 * 1024  # At least, so that a small matrix is not cut finer than the scheduler is worth.
MAX_WORKGROUPS = 512  # A worker takes eight at a time, unless that would leave another without any.
SMALLEST_WITH_ODD_TILES = 128 * 1024
ROW_BLOCKS_AT_ONCE = 4
PREFETCH_BYTES = 4096  # Hardware prefetchers stop at every 4 KB.


@cache
def matmul(isa: Isa, spec: MatmulSpec) -> Function:
    """`(x as prepared for each format, the operands that `MatmulSpec` lists) -> y`."""
    matmul = _CpuMatmul(isa, spec)
    kernel = matmul.kernel
    if spec.experts:
        steps = (spec.row_blocks * spec.groups * math.prod(spec.fmt.block_shape[1:]), spec.row_blocks * BLOCK_ROWS)
        for matrix, fmt in matmul.tiling.matrices(spec.formats, (matmul.weight, matmul.scales), *steps):
            with kernel.loop(*matmul.row_blocks) as row_block:
                matmul.with_matrix(matrix, fmt).multiply_all(row_block.index, matmul.store)
        return kernel.finish("bank_matmul")
    if spec.tenant_head:
        return _tenant_head(matmul, spec)
    if matmul.delta and not spec.base:
        with kernel.loop(*matmul.row_blocks, ROW_BLOCKS) as row_block, kernel.loop(matmul.first, matmul.last) as token:
            sums = matmul.delta.add(kernel.constant(0, "f32", ROW_BLOCKS * BLOCK_ROWS), token.index, row_block.index)
            matmul.store(sums, [token.index], row_block.index * BLOCK_ROWS)
    elif matmul.delta:
        _multiply_with_deltas(matmul, matmul.delta)
    else:
        matmul.multiply_parts(*matmul.row_blocks, matmul.store)
    return kernel.finish(f"matmul_{spec.label}")


def _multiply_with_deltas(matmul: "_CpuMatmul", delta: CpuDelta) -> None:
    """Multiply by the base, then add each token's delta.

    The base's product is bound by arithmetic and the signs' by memory, so the first prefetches for the second.
    A token then takes several row blocks in a row, while its tables are in the nearest cache.
    """
    kernel, rows = matmul.kernel, ROW_BLOCKS_AT_ONCE * BLOCK_ROWS
    start, end = matmul.row_blocks
    base = kernel.scratch("f32", TOKENS_PER_WORKGROUP, rows)

    def place(token: Value, row: Value) -> Value:
        return (token - matmul.first) * rows + row % rows

    def keep(sums: Value, tokens: Values, row: Value) -> None:
        for token, each in zip(tokens, sums.split(len(tokens)), strict=True):
            base.store(place(token, row), each)

    with kernel.loop(start, end, ROW_BLOCKS_AT_ONCE) as first:
        row_blocks = first.index, (first.index + ROW_BLOCKS_AT_ONCE).min(end)
        matmul.multiply_parts(*row_blocks, keep)
        with kernel.loop(matmul.first, matmul.last) as token, kernel.loop(*row_blocks, ROW_BLOCKS) as row_block:
            row = row_block.index * BLOCK_ROWS
            sums = base.load(place(token.index, row), ROW_BLOCKS * BLOCK_ROWS)
            matmul.store(delta.add(sums, token.index, row_block.index), [token.index], row)


def _tenant_head(matmul: "_CpuMatmul", spec: MatmulSpec) -> Function:
    """Multiply by each token's head. A tenant's tokens find its row block in cache, so memory is read only once."""
    kernel, base = matmul.kernel, (matmul.weight, matmul.scales)
    deltas = DeltaBufferView.beside(kernel, spec.tokens, base)
    with kernel.loop(*matmul.row_blocks) as row_block, kernel.loop(matmul.first, matmul.last) as token:
        matmul.y.store(token.index * matmul.rows + row_block.index * BLOCK_ROWS, kernel.constant(0, "f32", BLOCK_ROWS))
        for count, head in deltas.heads(token.index, base, spec.row_blocks):
            with kernel.loop(row_block.index, (row_block.index + 1).min(count)):
                matmul.with_matrix(head, spec.fmt).multiply(row_block.index, [token.index], matmul.store)
    return kernel.finish(f"own_head_{spec.fmt.name}")


class _CpuMatmul:
    """Declares a matmul's operands. A workgroup takes a range of row blocks, for tokens `first` up to `last`."""

    def __init__(self, isa: Isa, spec: MatmulSpec) -> None:
        fmt, tokens, groups = spec.fmt, spec.tokens, spec.groups
        self.kernel = kernel = Kernel()
        self.isa, self.spec, self.fmt, self.dot = isa, spec, fmt, isa.dot(fmt)
        self.rows, self.groups = spec.out_row_blocks * BLOCK_ROWS, groups
        formats = spec.input_formats if spec.base else (F32,)
        self.inputs = {each: kernel.input(*prepared_type(isa.dot(each), tokens, groups)) for each in formats}
        self.x, self.start = self.inputs[formats[0]], 0  # `start` is the row block at which `weight` starts.
        if spec.base:
            self.weight, self.scales = spec.declare_matrix(kernel)
        self.bias, self.residual, self.y = spec.declare_epilogue(kernel)
        self.delta = CpuDelta(kernel, isa, fmt, tokens, groups) if spec.delta else None
        self.tiling = RowTiling(kernel, tokens, spec.experts)

        size = spec.row_blocks * groups * math.prod(fmt.block_shape) * fmt.dtype.itemsize
        is_decode = is_single_token(tokens, spec.experts)
        self.tiles = [1] if is_decode else [isa.tile >> shift for shift in range(isa.tile.bit_length())]
        if not is_decode and fmt.quantized and self.dot.odd_tiles and size >= SMALLEST_WITH_ODD_TILES:
            # Each tile takes time to compile, so a build gets only those that it needs most. Six is for tenants.
            self.tiles = sorted([*self.tiles, *([6] if spec.delta else self.dot.odd_tiles)], reverse=True)
        shares = min(spec.row_blocks, MAX_WORKGROUPS, 2 ** max(1, (size // BYTES_PER_WORKGROUP).bit_length() - 1))
        share, self.first, self.last = self.tiling.workgroup(shares, TOKENS_PER_WORKGROUP)
        self.bias = self.bias and self.tiling.expert_slice(self.bias, self.rows)
        unit = ROW_BLOCKS if spec.delta else 1
        start, end = (each * (spec.out_row_blocks // unit) // shares * unit for each in (share, share + 1))
        self.row_blocks = start, end

    def with_matrix(self, matrix: Matrix, fmt: Format, start: int = 0) -> "_CpuMatmul":
        other = copy(self)
        other.weight, other.scales = matrix
        other.fmt, other.dot, other.x, other.start = fmt, self.isa.dot(fmt), self.inputs.get(fmt, self.x), start
        return other

    def multiply_parts(self, start: Value, end: Value, store: Store) -> None:
        """Multiply a range of row blocks, each in the format of its part."""
        for part, matrix in self.spec.part_matrices((self.weight, self.scales)):
            with self.kernel.loop(start.max(part.start), end.min(part.end)) as row_block:
                self.with_matrix(matrix, part.fmt, part.start).multiply_all(row_block.index, store)

    def multiply_all(self, row_block: Value, store: Store) -> None:
        """Multiply whole tiles of tokens first, then what is left in ever smaller ones."""
        first = self.first
        for tile in self.tiles:
            stop = self.last - (self.last - first) % tile
            with self.kernel.loop(first, stop, tile) as token:
                self.multiply(row_block, [token.index + i for i in range(tile)], store)
            first = stop

    def multiply(self, row_block: Value, tokens: Values, store: Store) -> None:
        """Multiply a tile of tokens by a row block.

        One token takes all 16 rows at once, to read memory in order. Other tiles take as many as their `Dot` asks for.
        """
        kernel, lanes = self.kernel, self.isa.lanes
        registers = self.dot.row_registers if self.fmt.quantized else 1
        span = BLOCK_ROWS if len(tokens) == 1 else min(lanes * registers, BLOCK_ROWS)
        all_signs = [self.delta.signs(token, row_block) for token in tokens] if self.delta else []
        with kernel.loop(0, BLOCK_ROWS, span) as row:
            rows = [row.index + i for i in range(0, span, lanes)]
            zero = kernel.constant(0, "f32", lanes)
            with kernel.loop(0, self.groups, carry=[zero] * len(rows) * len(tokens)) as group:
                block = (row_block - self.start) * self.groups + group.index
                inputs = [token * self.groups + group.index for token in tokens]
                self._prefetch(block)
                for signs in all_signs:
                    signs.prefetch(group.index * BLOCK)
                group.carried = self._add_block(block, rows, inputs, group.carried)
            store(joined(group.carried), tokens, row_block * BLOCK_ROWS + row.index)

    def _prefetch(self, block: Value) -> None:
        size, itemsize = math.prod(self.fmt.block_shape), self.fmt.dtype.itemsize
        ahead = block + PREFETCH_BYTES // (size * itemsize)
        for offset in range(0, size, CACHE_LINE // itemsize):
            self.weight.prefetch(ahead * size + offset, 2)
        if self.scales:
            rows = scale_rows(self.fmt, ahead)
            for row in [rows[0], rows[-1]] if self.fmt.has_sub_scale_rows else rows[:1]:
                self.scales.prefetch(row * BLOCK_ROWS, 2)

    def _add_block(self, block: Value, rows: Values, inputs: Values, sums: Values) -> list[Value]:
        lanes, vectors, scales = self.isa.lanes, self.fmt.block_shape[0], self.scales
        if not scales:
            return blocks.add_float(self.weight.after(block * (GROUP * BLOCK_ROWS)), rows, self.x, inputs, sums)
        weights = []
        for row in rows:
            starts = (((block * vectors + j) * BLOCK_ROWS + row) * 4 for j in range(vectors))
            weights.append(self.dot.unpack([self.weight.load(at, lanes * 4) for at in starts]))
        numbers = [scales.after(each * BLOCK_ROWS) for each in scale_rows(self.fmt, block)]
        return blocks.add_quantized(self.kernel, self.dot, weights, numbers, block, rows, self.x, inputs, sums)

    def store(self, sums: Value, tokens: Values, row: Value) -> None:
        """Apply the epilogue and store. `sums` holds the same run of rows for one token after another."""
        places = [token * self.rows + row for token in tokens]
        count, delta = sums.lanes // len(tokens), self.delta
        if self.bias and delta:
            sums = sums + joined([delta.deltas.load(token, Field.BIAS, self.bias, row, count) for token in tokens])
        elif self.bias:
            sums = sums + joined([self.bias.load(row, count)] * len(tokens))
        if self.residual:
            sums = sums + joined([self.residual.load(at, count) for at in places])
        if self.spec.activation:
            sums = activate(self.spec.activation, *sums.deinterleave())
            places = [at // 2 for at in places]
        for at, values in zip(places, sums.split(len(tokens)), strict=True):
            self.y.store(at, values)
