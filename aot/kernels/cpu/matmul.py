"""The CPU matmul, for every weight format and instruction set.

A token's arithmetic is the same whatever tile it falls in, so its result does not depend on what shares the call.
"""

import math
from collections.abc import Callable
from copy import copy
from functools import cache

from aot.kernels.arena import Arena
from aot.kernels.cpu import blocks
from aot.kernels.cpu.activations import record_words
from aot.kernels.cpu.blocks import Values
from aot.kernels.cpu.delta import BLOCK, STRIPS, Delta
from aot.kernels.cpu.isa import CACHE_LINE, Isa
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.fusion import Fusion, swiglu
from aot.kernels.runs import Runs, held_shapes
from aot.kernels.vectors import Buffer, Value, joined
from aot.quant.formats import Format
from runtime.format.layout import GROUP, STRIP, Field, head_strips

Store = Callable[[Value, Values, Value], None]  # Takes what `_Matmul.store` does.

TOKENS_PER_WORKGROUP = 64
BYTES_PER_WORKGROUP = 16 * 1024  # At least, so that a small matrix is not cut finer than the scheduler is worth.
MOST_WORKGROUPS = 512  # A worker takes eight at a time, unless that would leave another without any.
SMALLEST_WITH_ODD_TILES = 128 * 1024
STRIPS_AT_ONCE = 4
PREFETCH_BYTES = 4096  # Hardware prefetchers stop at every 4 KB.


@cache
def matmul(isa: Isa, form: Format, tokens: Dim, strips: int, groups: int, fusion: Fusion) -> Function:
    """`(prepared x, weight, then any of scales, bias, addend and a delta's operands) -> y`."""
    matmul = _Matmul(isa, form, tokens, strips, groups, fusion, strips)
    if matmul.delta and not fusion.base:
        with (
            matmul.kernel.loop(*matmul.strips, STRIPS) as strip,
            matmul.kernel.loop(matmul.first, matmul.last) as token,
        ):
            sums = matmul.delta.add(matmul.kernel.constant(0, "f32", STRIPS * STRIP), token.index, strip.index)
            matmul.store(sums, [token.index], strip.index * STRIP)
    elif matmul.delta:
        _multiply_with_deltas(matmul, matmul.delta)
    else:
        with matmul.kernel.loop(*matmul.strips) as strip:
            matmul.multiply_all(strip.index, matmul.store)
    return matmul.kernel.finish(f"matmul_{form.name}_{strips * STRIP}x{groups * GROUP}")


def _multiply_with_deltas(matmul: "_Matmul", delta: Delta) -> None:
    """The base's product is bound by arithmetic and the signs' by memory, so the first prefetches for the second.

    A token then takes several strips in a row, while its tables are in the nearest cache.
    """
    kernel, (start, end), rows = matmul.kernel, matmul.strips, STRIPS_AT_ONCE * STRIP
    base = kernel.scratch("f32", TOKENS_PER_WORKGROUP, rows)

    def place(token: Value, row: Value) -> Value:
        return (token - matmul.first) * rows + row % rows

    def keep(sums: Value, tokens: Values, row: Value) -> None:
        for token, each in zip(tokens, sums.split(len(tokens)), strict=True):
            base.store(place(token, row), each)

    with kernel.loop(start, end, STRIPS_AT_ONCE) as first:
        strips = first.index, (first.index + STRIPS_AT_ONCE).min(end)
        with kernel.loop(*strips) as strip:
            matmul.multiply_all(strip.index, keep)
        with kernel.loop(matmul.first, matmul.last) as token, kernel.loop(*strips, STRIPS) as strip:
            sums = base.load(place(token.index, row := strip.index * STRIP), STRIPS * STRIP)
            matmul.store(delta.add(sums, token.index, strip.index), [token.index], row)


@cache
def own_head(isa: Isa, form: Format, tokens: Dim, strips: int, groups: int) -> Function:
    """`(prepared x, weight, scales if any, tenants, arena) -> logits`, each token's from its tenant's head.

    Tokens of one tenant find its strip in the processor's cache, so each head is read from memory once.
    """
    matmul = _Matmul(isa, form, tokens, strips, groups, Fusion(False, False, False), head_strips(strips))
    kernel, base = matmul.kernel, (matmul.weight, matmul.scales)
    arena = Arena.beside(kernel, tokens, *base)
    with kernel.loop(*matmul.strips) as strip, kernel.loop(matmul.first, matmul.last) as token:
        matmul.y.store(token.index * matmul.rows + strip.index * STRIP, kernel.constant(0, "f32", STRIP))
        for count, weight, scales in arena.heads(token.index, base, strips):
            with kernel.loop(strip.index, (strip.index + 1).min(count)):
                matmul.reading(weight, scales).multiply(strip.index, [token.index], matmul.store)
    return kernel.finish(f"own_head_{form.name}")


@cache
def bank_matmul(
    isa: Isa, forms: tuple[Format, ...], experts: int, rows: Dim, strips: int, groups: int, gated: bool
) -> Function:
    """`(prepared x, weight, scales if any, experts, starts, places) -> y`, as `aot/ops/experts.py` describes them."""
    matmul = _Matmul(isa, forms[0], rows, strips, groups, Fusion(False, False, gated), strips, experts)
    places, steps = (
        matmul.kernel.input("i32", experts, 3),
        (strips * groups * math.prod(forms[0].block_shape[1:]), strips * STRIP),
    )
    for held in matmul.runs.matrices(forms, (matmul.weight, matmul.scales), places, steps):
        with matmul.kernel.loop(*matmul.strips) as strip:
            matmul.reading(*held).multiply_all(strip.index, matmul.store)
    return matmul.kernel.finish("bank_matmul")


class _Matmul:
    scales: Buffer | None = None

    def __init__(
        self,
        isa: Isa,
        form: Format,
        tokens: Dim,
        strips: int,
        groups: int,
        fusion: Fusion,
        out_strips: int,
        experts: int = 0,
    ) -> None:
        self.kernel = kernel = Kernel()
        self.isa, self.form, self.dot = isa, form, isa.dot(form)
        self.rows, self.groups, self.gated = out_strips * STRIP, groups, fusion.gated
        weight_shape, scales_shape = held_shapes(form, strips, groups, experts)
        if not fusion.base:
            self.x = kernel.input("f32", tokens, groups * GROUP)
        elif form.quantized:
            self.x = kernel.input("i32", tokens, groups, record_words(self.dot))
            self.weight, self.scales = kernel.input("i8", *weight_shape), kernel.input("f16", *scales_shape)
        else:
            self.x = kernel.input("f32", tokens, groups * GROUP)
            self.weight = kernel.input(form.name, *weight_shape)
        self.bias, self.addend, self.y = fusion.operands(kernel, tokens, self.rows)
        self.delta = Delta(kernel, isa, form, tokens, groups) if fusion.delta else None
        self.runs = Runs(kernel, tokens, experts)

        size = strips * groups * math.prod(form.block_shape) * form.dtype.itemsize
        self.tiles = [1] if self.runs.is_single else [isa.tile >> shift for shift in range(isa.tile.bit_length())]
        if not self.runs.is_single and form.quantized and self.dot.odd_tiles and size >= SMALLEST_WITH_ODD_TILES:
            # Each tile takes time to compile, so a build gets only those that it needs most. Six is for tenants.
            self.tiles = sorted([*self.tiles, *([6] if fusion.delta else self.dot.odd_tiles)], reverse=True)
        shares = min(strips, MOST_WORKGROUPS, 2 ** max(1, (size // BYTES_PER_WORKGROUP).bit_length() - 1))
        share, self.first, self.last = self.runs.workgroup(shares, TOKENS_PER_WORKGROUP)
        unit = STRIPS if fusion.delta else 1
        start, end = (each * (out_strips // unit) // shares * unit for each in (share, share + 1))
        self.strips = start, end

    def reading(self, weight: Buffer, scales: Buffer | None, form: Format | None = None) -> "_Matmul":
        """The same, on another matrix."""
        other = copy(self)
        other.weight, other.scales, other.form = weight, scales, form or self.form
        other.dot = self.isa.dot(other.form)
        return other

    def multiply_all(self, strip: Value, store: Store) -> None:
        """Whole tiles of tokens first, then what is left in ever smaller ones."""
        first = self.first
        for tile in self.tiles:
            stop = self.last - (self.last - first) % tile
            with self.kernel.loop(first, stop, tile) as token:
                self.multiply(strip, [token.index + i for i in range(tile)], store)
            first = stop

    def multiply(self, strip: Value, tokens: Values, store: Store) -> None:
        """One token takes all 16 rows at once, to read memory in order. So do teams; others take a register's worth."""
        kernel, lanes = self.kernel, self.isa.lanes
        span = STRIP if len(tokens) == 1 or (self.form.quantized and self.dot.team > 1) else lanes
        all_signs = [self.delta.signs(token, strip) for token in tokens] if self.delta else []
        with kernel.loop(0, STRIP, span) as row:
            rows, zero = [row.index + i for i in range(0, span, lanes)], kernel.constant(0, "f32", lanes)
            with kernel.loop(0, self.groups, carry=[zero] * len(rows) * len(tokens)) as group:
                block = strip * self.groups + group.index
                inputs = [token * self.groups + group.index for token in tokens]
                self._prefetch(block)
                for signs in all_signs:
                    signs.prefetch(group.index * BLOCK)
                group.carried = self._add_block(block, rows, inputs, group.carried)
            store(joined(group.carried), tokens, strip * STRIP + row.index)

    def _prefetch(self, block: Value) -> None:
        size, itemsize = math.prod(self.form.block_shape), self.form.dtype.itemsize
        ahead = block + PREFETCH_BYTES // (size * itemsize)
        for offset in range(0, size, CACHE_LINE // itemsize):
            self.weight.prefetch(ahead * size + offset, 2)
        if self.scales:
            self.scales.prefetch(ahead // self.form.span * (self.form.numbers * STRIP), 2)

    def _add_block(self, block: Value, rows: Values, inputs: Values, sums: Values) -> list[Value]:
        lanes, vectors, scales = self.isa.lanes, self.form.block_shape[0], self.scales
        if not scales:
            return blocks.add_float(self.weight.after(block * (GROUP * STRIP)), rows, self.x, inputs, sums)

        def unpacked(row: Value) -> list[Value]:
            packed = [self.weight.load(((block * vectors + j) * STRIP + row) * 4, lanes * 4) for j in range(vectors)]
            return self.dot.unpack(packed)

        weights, first = [unpacked(row) for row in rows], block // self.form.span * self.form.numbers
        numbers = [scales.after((first + i) * STRIP) for i in range(self.form.numbers)]
        return blocks.add_quantized(self.dot, weights, numbers, rows, self.x, inputs, sums)

    def store(self, sums: Value, tokens: Values, row: Value) -> None:
        """`sums` holds the same run of rows for one token after another."""
        places, count, delta = [token * self.rows + row for token in tokens], sums.lanes // len(tokens), self.delta
        if self.bias and delta:
            sums = sums + joined([delta.arena.load(token, Field.BIAS, self.bias, row, count) for token in tokens])
        elif self.bias:
            sums = sums + joined([self.bias.load(row, count)] * len(tokens))
        if self.addend:
            sums = sums + joined([self.addend.load(at, count) for at in places])
        if self.gated:
            sums, places = swiglu(*sums.deinterleave()), [at // 2 for at in places]
        for at, values in zip(places, sums.split(len(tokens)), strict=True):
            self.y.store(at, values)
