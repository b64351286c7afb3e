"""The GPU matmul, for every weight format. Weights are decoded in registers and activations stay f32.

A workgroup makes one strip of 16 outputs for a tile of tokens. A thread takes 4 rows by 8 inputs at a time, which in
int4 is one 16-byte load, and neighbouring threads take neighbouring bytes. Its sums meet the others' in shared memory.
"""

from copy import copy
from functools import cache

from aot.kernels.arena import Arena
from aot.kernels.codes import read_word, weights_of
from aot.kernels.dispatch import Dim, Function
from aot.kernels.fusion import Fusion, swiglu
from aot.kernels.gpu.delta import Delta
from aot.kernels.gpu.workgroup import PIECE, QUAD, QUADS, SLICES, GpuKernel
from aot.kernels.runs import Runs, held_shapes
from aot.kernels.vectors import Buffer, Index, Value, total
from aot.quant.formats import Format
from runtime.format.layout import GROUP, STRIP, Field, head_strips

TILE = 8  # Tokens that share one decoding of the weights. Their partial sums fill the shared memory.
_PIECES = GROUP // PIECE


@cache
def matmul(form: Format, tokens: Dim, strips: int, groups: int, fusion: Fusion) -> Function:
    """`(x, weight, then any of scales, bias, addend and a delta's operands) -> y`."""
    matmul = _Matmul(form, tokens, strips, groups, fusion, strips, 1 if tokens == 1 else TILE)
    matmul.kernel.share_table(matmul.shared, form)
    zeros = [matmul.kernel.constant(0, "f32", QUAD)] * len(matmul.tile)
    matmul.store(matmul.multiply(matmul.pieces) if fusion.base else zeros)
    return matmul.kernel.finish(f"matmul_{form.name}")


@cache
def own_head(form: Format, tokens: Dim, strips: int, groups: int) -> Function:
    """`(x, weight, scales if any, tenants, arena) -> logits`, each token's from its tenant's head."""
    matmul, parts = _Matmul(form, tokens, strips, groups, Fusion(False, False, False), head_strips(strips), 1), []
    arena, token = Arena.beside(matmul.kernel, tokens, matmul.weight, matmul.scales), matmul.first
    matmul.kernel.share_table(matmul.shared, form)
    for count, weight, scales in arena.heads(token, (matmul.weight, matmul.scales), strips):
        pieces = matmul.strip.below(count).select(token.like(matmul.pieces), 0)
        parts += matmul.reading(weight, scales).multiply(pieces)
    matmul.store([total(parts)])
    return matmul.kernel.finish(f"own_head_{form.name}")


@cache
def bank_matmul(forms: tuple[Format, ...], experts: int, rows: Dim, strips: int, groups: int, gated: bool) -> Function:
    """`(x, weight, scales if any, experts, starts, places) -> y`, as `aot/ops/experts.py` describes them."""
    fusion, tile = Fusion(False, False, gated), 1 if isinstance(rows, int) else TILE
    matmul = _Matmul(forms[0], rows, strips, groups, fusion, strips, tile, experts)
    places, steps = matmul.kernel.input("i32", experts, 3), (strips * groups * QUADS, strips * QUADS)
    for held in matmul.runs.matrices(forms, (matmul.weight, matmul.scales), places, steps):
        own = matmul.reading(*held)
        own.kernel.share_table(own.shared, own.form)
        own.store(own.multiply(own.pieces))
    return matmul.kernel.finish("bank_matmul")


class _Matmul:
    scales: Buffer | None = None

    def __init__(
        self,
        form: Format,
        tokens: Dim,
        strips: int,
        groups: int,
        fusion: Fusion,
        out_strips: int,
        tile: int,
        experts: int = 0,
    ) -> None:
        self.kernel = kernel = GpuKernel()
        self.form, self.rows, self.pieces = form, out_strips * STRIP, groups * GROUP // PIECE
        self.x = kernel.input("f32", tokens, groups * GROUP, unit=("f32", QUAD))
        weight_shape, scales_shape = held_shapes(form, strips, groups, experts)
        if fusion.base and form.quantized:
            self.weight = kernel.input("i8", *weight_shape, unit=("i32", QUAD))
            self.scales = kernel.input("f16", *scales_shape, unit=("f16", QUAD))
        elif fusion.base:
            self.weight = kernel.input(form.name, *weight_shape, unit=(form.name, QUAD))
        self.bias, self.addend, self.y = fusion.operands(kernel, tokens, self.rows)
        self.gated, self.delta = fusion.gated, Delta(kernel, tokens, self.pieces) if fusion.delta else None
        self.shared = kernel.shared("f32", tile * SLICES * STRIP)  # First any levels, then the partial sums.
        self.runs = Runs(kernel, tokens, experts)
        self.strip, self.first, self.last = self.runs.workgroup(out_strips, tile)
        self.tile = [(self.first + i).min(self.last - 1) for i in range(tile)]  # If part-filled, it repeats its last.

    def store(self, sums: list[Value]) -> None:
        self._share_sums(sums)
        step = 2 if self.gated else 1
        with self.kernel.spread((self.last - self.first) * (STRIP // step)) as output:
            token, row = output.index * step // STRIP, output.index * step % STRIP
            value = swiglu(self._sum(token, row), self._sum(token, row + 1)) if self.gated else self._sum(token, row)
            self.y.store(self._place(token, row) // step, value)

    def reading(self, weight: Buffer, scales: Buffer | None, form: Format | None = None) -> "_Matmul":
        """The same, on another matrix."""
        other = copy(self)
        other.weight, other.scales, other.form = weight, scales, form or self.form
        return other

    def multiply(self, pieces: Index) -> list[Value]:
        """This thread's part of four rows' sums over so many pieces, for each token."""
        kernel, tokens = self.kernel, self.tile
        zeros = [kernel.constant(0, "f32", QUAD)] * len(tokens)
        with kernel.loop(kernel.thread // QUADS, pieces, SLICES, zeros) as piece:
            columns = self._columns(self.strip * self.pieces + piece.index, kernel.thread % QUADS)
            for i, token in enumerate(tokens):
                quads = [self.x.load((token * self.pieces + piece.index) * 2 + half) for half in (0, 1)]
                for column, value in zip(columns, (x.lane(j) for x in quads for j in range(QUAD)), strict=True):
                    piece.carried[i] = column.fma(value, piece.carried[i])
        return piece.carried

    def _columns(self, piece: Value, quad: Value) -> list[Value]:
        """The weights of four rows, as an f32 vector for each of a piece's inputs."""
        form, block = self.form, piece // _PIECES
        if form.levels:
            # A thread always has the same piece of a group, so the compiler finds the places once, before the loop.
            number, vectors = self.kernel.thread // QUADS % _PIECES, self.weight.after(block * form.bits * QUADS + quad)
            words = [read_word(form.places[i::2], number, lambda at: vectors.load(at * QUADS)) for i in (0, 1)]
            codes = [each >> 8 * byte & 255 for each in words for byte in range(4)]
            levels = [self.kernel.levels(self.shared, form, each) for each in codes]
        else:
            loads = form.block_shape[0] // _PIECES
            stored = [self.weight.load((piece * loads + i) * QUADS + quad) for i in range(loads)]
            if form.quantized:
                stored = [(each << 24 - 8 * byte).apply("arith.shrsi", 24) for each in stored for byte in range(4)]
            levels = [each.to("f32") for each in stored]
        if not self.scales:
            return levels
        first = block // form.span * form.numbers
        numbers = [self.scales.load((first + i) * QUADS + quad).to("f32") for i in range(form.numbers)]
        return [weights_of(each, numbers, form) for each in levels]

    def _share_sums(self, sums: list[Value]) -> None:
        kernel = self.kernel
        if not self.form.is_even:
            kernel.barrier()  # Until here, another thread may still need the levels.
        for token, quad in enumerate(sums):
            kernel.share(self.shared.after(kernel.index(token * SLICES * STRIP)), quad)
        if self.delta:
            with kernel.loop(self.first, self.last) as each:
                shared = self.shared.after((each.index - self.first) * (SLICES * STRIP))
                base = shared.after(kernel.thread * QUAD).gather(kernel.table(range(QUAD), "i32"))
                kernel.share(shared, base + self.delta.multiply(self.x, each.index, self.strip))
        kernel.barrier()

    def _place(self, token: Value, row: Value) -> Value:
        return (self.first + token) * self.rows + self.strip * STRIP + row

    def _sum(self, token: Value, row: Value) -> Value:
        value = self.shared.total(token * (SLICES * STRIP) + row, SLICES, STRIP)
        if self.bias and self.delta:
            value += self.delta.arena.load(self.first + token, Field.BIAS, self.bias, self.strip * STRIP + row)
        elif self.bias:
            value += self.bias.load(self.strip * STRIP + row)
        return value + self.addend.load(self._place(token, row)) if self.addend else value
