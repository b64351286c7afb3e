"""The portable GPU matmul, for every weight format. Weights are decoded in registers and activations stay f32.

A workgroup makes 16 outputs, a row block, for a tile of tokens. A thread takes 4 rows by 8 inputs at a time, which in
int4 is one 16-byte load, and neighbouring threads take neighbouring bytes. Its sums meet the others' in shared memory.
"""

from copy import copy
from functools import cache
from typing import Self

from aot.kernels.delta_buffer import DeltaBufferView, Matrix
from aot.kernels.dispatch import Function
from aot.kernels.gpu.delta import GpuDelta
from aot.kernels.gpu.workgroup import PIECE, PIECES, QUAD, QUADS, GpuKernel
from aot.kernels.matmul import MatmulSpec, activate, read_word, scale_rows, span_qparams, weights_of
from aot.kernels.tiling import RowTiling, is_single_token
from aot.kernels.vectors import Buffer, Value
from aot.quant.formats import Format
from runtime.format.layout import BLOCK_ROWS, GROUP, Field

TILE = 8  # Tokens that share one decoding of the weights. Their partial sums fill the shared memory.


@cache
def matmul(spec: MatmulSpec) -> Function:
    """`(x, any input scales, the operands that `MatmulSpec` lists) -> y`."""
    return GpuMatmul(GpuKernel(), spec).finish()


def tile_size(spec: MatmulSpec) -> int:
    return 1 if is_single_token(spec.tokens, spec.experts) or spec.tenant_head else TILE


class GpuMatmul:
    """Declares a matmul's operands. A subclass may take other activations, and multiply them in another way."""

    def __init__(self, kernel: GpuKernel, spec: MatmulSpec) -> None:
        self.kernel, self.spec, self.fmt = kernel, spec, spec.fmt
        self.rows, self.pieces = spec.out_row_blocks * BLOCK_ROWS, spec.groups * PIECES
        self.declare_activations()
        if spec.base:
            self.weight, self.scales = spec.declare_matrix(kernel, QUAD)
        self.bias, self.residual, self.y = spec.declare_epilogue(kernel)
        self.delta = GpuDelta(kernel, spec.tokens, self.pieces) if spec.delta else None
        tile, self._per_token = tile_size(spec), kernel.partials * BLOCK_ROWS
        self.shared = kernel.shared("f32", tile * self._per_token)  # First any levels, then the partial sums.
        self.tiling = RowTiling(kernel, spec.tokens, spec.experts)
        self.row_block, self.first, self.last = self.tiling.workgroup(spec.out_row_blocks, tile)
        self.bias = self.bias and self.tiling.expert_slice(self.bias, self.rows)
        self.tile = [(self.first + i).min(self.last - 1) for i in range(tile)]  # If part-filled, it repeats its last.
        self.start = 0  # The row block at which `weight` starts.
        self.zeros = [kernel.constant(0, "f32", QUAD)] * tile

    def declare_activations(self) -> None:
        kernel, width = self.kernel, self.spec.groups * GROUP
        self.x = kernel.input("f32", self.spec.tokens, width, unit=("f32", QUAD))
        self.input_scales = kernel.input("f32", width, unit=("f32", QUAD)) if self.spec.scaled else None

    def finish(self) -> Function:
        kernel, spec = self.kernel, self.spec
        if spec.experts:
            steps = (spec.row_blocks * spec.groups * QUADS, spec.row_blocks * QUADS)
            for matrix, fmt in self.tiling.matrices(spec.formats, (self.weight, self.scales), *steps):
                self.store(self.with_matrix(matrix, fmt).multiply())
            return kernel.finish("bank_matmul")
        if spec.tenant_head:
            base, sums = (self.weight, self.scales), self.zeros
            for count, head in DeltaBufferView.beside(kernel, spec.tokens, base).heads(
                self.first, base, spec.row_blocks
            ):
                with kernel.when(self.row_block.below(count), sums) as chosen:
                    chosen.carried = self.with_matrix(head, spec.fmt).multiply()
                sums = chosen.carried
            self.store(sums)
            return kernel.finish(f"own_head_{spec.fmt.name}")
        self.store(self._multiply_part() if spec.split else self.multiply() if spec.base else self.skip_base())
        return kernel.finish(f"matmul_{spec.label}")

    def _multiply_part(self) -> list[Value]:
        """Multiply in the format of the part that this workgroup's row block is in."""
        sums = self.zeros
        for part, matrix in self.spec.part_matrices((self.weight, self.scales)):
            is_inside = (self.row_block - part.start).is_within(self.kernel.index(part.end - part.start))
            with self.kernel.when(is_inside, sums) as chosen:
                chosen.carried = self.with_matrix(matrix, part.fmt, part.start).multiply()
            sums = chosen.carried
        return sums

    def store(self, sums: list[Value]) -> None:
        self._share_sums(sums)
        activation = self.spec.activation
        step = 2 if activation else 1
        with self.kernel.spread((self.last - self.first) * (BLOCK_ROWS // step)) as output:
            token, row = output.index * step // BLOCK_ROWS, output.index * step % BLOCK_ROWS
            value = self._sum(token, row)
            value = activate(activation, value, self._sum(token, row + 1)) if activation else value
            self.y.store(self._place(token, row) // step, value)

    def with_matrix(self, matrix: Matrix, fmt: Format, start: int = 0) -> Self:
        other = copy(self)
        other.weight, other.scales = matrix
        other.fmt, other.start = fmt, start
        return other

    def multiply(self) -> list[Value]:
        """Return, for each token, this thread's part of four rows' sums. Every thread must reach it."""
        kernel, tokens = self.kernel, self.tile
        kernel.share_table(self.shared, self.fmt)
        with kernel.loop(kernel.thread // QUADS, self.pieces, kernel.slices, self.zeros) as piece:
            columns = self._columns((self.row_block - self.start) * self.pieces + piece.index, kernel.thread % QUADS)
            if self.input_scales:
                factors = [each for half in (0, 1) for each in self.input_scales.load(piece.index * 2 + half).scalars()]
                columns = [column * factor for column, factor in zip(columns, factors, strict=True)]
            for i, token in enumerate(tokens):
                quads = [self.x.load((token * self.pieces + piece.index) * 2 + half) for half in (0, 1)]
                for column, value in zip(columns, (x.lane(j) for x in quads for j in range(QUAD)), strict=True):
                    piece.carried[i] = column.fma(value, piece.carried[i])
        if not self.fmt.is_uniform:
            kernel.barrier()  # Until here, another thread may still need the levels.
        return piece.carried

    def skip_base(self) -> list[Value]:
        """Stand in for `multiply` where there is only a delta."""
        return self.zeros

    def sum_signed(self, token: Value, signs: Buffer, has_signs: Value) -> Value:
        kernel, one = self.kernel, self.kernel.constant(1, "f32", QUAD)
        with kernel.loop(kernel.thread // QUADS, has_signs * self.pieces, kernel.slices, [one.like(0)]) as piece:
            rows = signs.load(piece.index * QUADS).splat(QUAD) >> kernel.table(range(0, 32, 8), "i32")
            quads = [self.x.load((token * self.pieces + piece.index) * 2 + half) for half in (0, 1)]
            for bit in range(PIECE):
                sign = (rows & 1 << bit).below(1).select(one.like(-1), one)
                piece.carried = [sign.fma(quads[bit // QUAD].lane(bit % QUAD), piece.carried[0])]
        return piece.carried[0]

    def product(self, token: Value, row: Value) -> Value:
        """Add up the threads' parts of one of the tile's sums."""
        return self.shared.total(token * self._per_token + row, self.kernel.partials, BLOCK_ROWS)

    def _columns(self, piece: Value, quad: Value) -> list[Value]:
        """Return the weights of four rows, as an f32 vector for each of a piece's inputs."""
        fmt, block = self.fmt, piece // PIECES
        if fmt.levels:
            # A thread always has the same piece of a group, so the compiler finds the places once, before the loop.
            number = self.kernel.thread // QUADS % PIECES
            vectors = self.weight.after(block * fmt.bits * QUADS + quad)
            words = [read_word(fmt.bit_fields[i::2], number, lambda at: vectors.load(at * QUADS)) for i in (0, 1)]
            codes = [each >> 8 * byte & 255 for each in words for byte in range(4)]
            levels = [self.kernel.levels(self.shared, fmt, each) for each in codes]
        else:
            loads = fmt.block_shape[0] // PIECES
            stored = [self.weight.load((piece * loads + i) * QUADS + quad) for i in range(loads)]
            if fmt.quantized:
                stored = [(each << 24 - 8 * byte).apply("arith.shrsi", 24) for each in stored for byte in range(4)]
            levels = [each.to("f32") for each in stored]
        if not self.scales:
            return levels
        stored = [self.scales.load(each * QUADS + quad) for each in scale_rows(fmt, block)]
        numbers = span_qparams(self.kernel, fmt, stored, block, piece % PIECES // (PIECES // fmt.spans))
        return [weights_of(each, numbers, fmt) for each in levels]

    def _share_sums(self, sums: list[Value]) -> None:
        kernel = self.kernel
        for token, quad in enumerate(sums):
            kernel.share(self.shared.after(kernel.index(token * self._per_token)), quad)
        if self.delta:
            with kernel.loop(self.first, self.last) as each:
                shared = self.shared.after((each.index - self.first) * self._per_token)
                kernel.share(shared, self.delta.multiply(each.index, self.row_block, self.sum_signed), adds=True)
        kernel.barrier()

    def _place(self, token: Value, row: Value) -> Value:
        return (self.first + token) * self.rows + self.row_block * BLOCK_ROWS + row

    def _sum(self, token: Value, row: Value) -> Value:
        value = self.product(token, row)
        if self.bias and self.delta:
            deltas = self.delta.deltas
            value += deltas.load(self.first + token, Field.BIAS, self.bias, self.row_block * BLOCK_ROWS + row)
        elif self.bias:
            value += self.bias.load(self.row_block * BLOCK_ROWS + row)
        return value + self.residual.load(self._place(token, row)) if self.residual else value
