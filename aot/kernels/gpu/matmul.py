"""The GPU matmul, for every weight format. Weights are decoded in registers and activations stay f32.

A workgroup makes one strip of 16 outputs for a tile of tokens. A thread takes 4 rows by 8 inputs at a time, which in
int4 is one 16-byte load, and neighbouring threads take neighbouring bytes. Its sums meet the others' in shared memory.
"""

from functools import cache

from aot.formats import GROUP, STRIP, Format
from aot.kernels.dispatch import Dim, Function
from aot.kernels.fusion import Fusion, swiglu
from aot.kernels.gpu.workgroup import QUAD, THREADS, GpuKernel
from aot.kernels.vectors import Value

TILE = 8  # Tokens that share one decoding of the weights. Their partial sums fill the shared memory.
PIECE = 8  # Inputs.
QUADS = STRIP // QUAD
SLICES = THREADS // QUADS  # Threads that share a row's inputs.


@cache
def matmul(form: Format, tokens: Dim, strips: int, groups: int, fusion: Fusion) -> Function:
    """`(x, weight, then any of scales, bias and addend) -> y`."""
    return _Matmul(form, tokens, strips, groups, fusion).kernel.finish(f"matmul_{form.name}")


class _Matmul:
    def __init__(self, form: Format, tokens: Dim, strips: int, groups: int, fusion: Fusion) -> None:
        self.kernel = kernel = GpuKernel()
        self.form, self.rows, self.pieces = form, strips * STRIP, groups * GROUP // PIECE
        self.x = kernel.input("f32", tokens, groups * GROUP, unit=("f32", QUAD))
        if form.quantized:
            self.weight = kernel.input("i8", strips, groups, *form.block_shape, unit=("i32", QUAD))
            self.scales = kernel.input("f16", strips, groups, STRIP, unit=("f16", QUAD))
        else:
            self.weight = kernel.input(form.name, strips, groups, *form.block_shape, unit=(form.name, QUAD))
        self.bias, self.addend, self.y = fusion.operands(kernel, tokens, self.rows)
        tile = 1 if tokens == 1 else TILE
        self.shared = kernel.shared("f32", tile * SLICES * STRIP)  # First int4's levels, then the partial sums.
        self.strip, self.first, last = kernel.workgroup(strips, tokens, tile)

        self._share_levels()
        # A part-filled tile repeats its last token.
        self._share_sums(self._multiply([(self.first + i).min(last - 1) for i in range(tile)]))
        step = 2 if fusion.gated else 1
        with kernel.spread((last - self.first) * (STRIP // step)) as output:
            token, row = output.index * step // STRIP, output.index * step % STRIP
            value = swiglu(self._sum(token, row), self._sum(token, row + 1)) if fusion.gated else self._sum(token, row)
            self.y.store(self._place(token, row) // step, value)

    def _share_levels(self) -> None:
        if self.form.levels:
            with self.kernel.spread(1):
                for code, level in enumerate(self.form.levels):
                    self.shared.store(code, self.kernel.constant(level, "f32"))
            self.kernel.barrier()

    def _multiply(self, tokens: list[Value]) -> list[Value]:
        """This thread's part of four rows' sums, for each token."""
        kernel = self.kernel
        zeros = [kernel.constant(0, "f32", QUAD)] * len(tokens)
        with kernel.loop(kernel.thread // QUADS, self.pieces, SLICES, zeros) as piece:
            columns = self._columns(self.strip * self.pieces + piece.index, kernel.thread % QUADS)
            for i, token in enumerate(tokens):
                quads = [self.x.load((token * self.pieces + piece.index) * 2 + half) for half in (0, 1)]
                for column, value in zip(columns, (x.lane(j) for x in quads for j in range(QUAD)), strict=True):
                    piece.carried[i] = column.fma(value, piece.carried[i])
        return piece.carried

    def _columns(self, piece: Value, quad: Value) -> list[Value]:
        """The weights of four rows, as an f32 vector for each of a piece's inputs."""
        loads = self.form.block_shape[0] * PIECE // GROUP
        stored = [self.weight.load((piece * loads + i) * QUADS + quad) for i in range(loads)]
        if not self.form.quantized:
            return [each.to("f32") for each in stored]
        scales = self.scales.load(piece // (GROUP // PIECE) * QUADS + quad).to("f32")
        if self.form.levels:
            codes = [stored[0] >> 8 * byte + 4 * nibble & 15 for nibble in (0, 1) for byte in range(4)]
            return [self.shared.gather(each) * scales for each in codes]
        raised = [words.apply("arith.shli", 24 - 8 * byte) for words in stored for byte in range(4)]
        return [each.apply("arith.shrsi", 24).to("f32") * scales for each in raised]

    def _share_sums(self, sums: list[Value]) -> None:
        if self.form.levels:
            self.kernel.barrier()  # Until here, another thread may still need the levels.
        for token, quad in enumerate(sums):
            for row in range(QUAD):
                self.shared.store(self.kernel.thread * QUAD + (token * SLICES * STRIP + row), quad.lane(row))
        self.kernel.barrier()

    def _place(self, token: Value, row: Value) -> Value:
        return (self.first + token) * self.rows + self.strip * STRIP + row

    def _sum(self, token: Value, row: Value) -> Value:
        value = self.shared.total(token * (SLICES * STRIP) + row, SLICES, STRIP)
        if self.bias:
            value += self.bias.load(self.strip * STRIP + row)
        return value + self.addend.load(self._place(token, row)) if self.addend else value
