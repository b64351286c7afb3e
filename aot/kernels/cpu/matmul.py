"""The CPU matmul, for every weight format and instruction set.

A token's arithmetic is the same whatever tile it falls in, so its result does not depend on what shares the call.
"""

import math
from collections.abc import Sequence
from functools import cache

from aot.formats import GROUP, STRIP, Format
from aot.kernels.cpu.activations import record_words
from aot.kernels.cpu.isa import WORDS, Isa, Record
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.fusion import Fusion, swiglu
from aot.kernels.vectors import Value

Values = Sequence[Value]

TOKENS_PER_WORKGROUP = 64
BYTES_PER_WORKGROUP = 128 * 1024  # At least, so that a small matrix is not cut finer than the scheduler is worth.
MOST_WORKGROUPS = 64
CACHE_LINE = 64
PREFETCH_BYTES = 4096  # A page ahead, since hardware prefetchers stop at page boundaries.


@cache
def matmul(isa: Isa, form: Format, tokens: Dim, strips: int, groups: int, fusion: Fusion) -> Function:
    """`(prepared x, weight, then any of scales, bias and addend) -> y`."""
    return _Matmul(isa, form, tokens, strips, groups, fusion).kernel.finish(f"matmul_{form.name}")


class _Matmul:
    def __init__(self, isa: Isa, form: Format, tokens: Dim, strips: int, groups: int, fusion: Fusion) -> None:
        self.kernel = kernel = Kernel()
        self.isa, self.form, self.dot = isa, form, isa.dot(form)
        self.rows, self.groups, self.gated = strips * STRIP, groups, fusion.gated
        if form.quantized:
            self.x = kernel.input("i32", tokens, groups, record_words(self.dot))
            self.weight = kernel.input("i8", strips, groups, *form.block_shape)
            self.scales = kernel.input("f16", strips, groups, STRIP)
        else:
            self.x = kernel.input("f32", tokens, groups * GROUP)
            self.weight = kernel.input(form.name, strips, groups, *form.block_shape)
        self.bias, self.addend, self.y = fusion.operands(kernel, tokens, self.rows)

        size = strips * groups * math.prod(form.block_shape) * form.dtype.itemsize
        shares = min(strips, MOST_WORKGROUPS, 2 ** max(1, (size // BYTES_PER_WORKGROUP).bit_length() - 1))
        share, first, last = kernel.workgroup(shares, tokens, TOKENS_PER_WORKGROUP)
        with kernel.loop(share * strips // shares, (share + 1) * strips // shares) as strip:
            tile = 1 if tokens == 1 else isa.tile
            while tile:  # Whole tiles first, then what is left in ever smaller ones.
                stop = last - (last - first) % tile
                with kernel.loop(first, stop, tile) as token:
                    self._strip(strip.index, [token.index + i for i in range(tile)])
                first, tile = stop, tile // 2

    def _strip(self, strip: Value, tokens: Sequence[Value]) -> None:
        """One token takes all 16 rows at once, to read memory in order. So do teams; others take a register's worth."""
        kernel, lanes = self.kernel, self.isa.lanes
        span = STRIP if len(tokens) == 1 or (self.form.quantized and self.dot.team > 1) else lanes
        add_block = self._add_quantized_block if self.form.quantized else self._add_float_block
        with kernel.loop(0, STRIP, span) as row:
            rows, zero = [row.index + i for i in range(0, span, lanes)], kernel.constant(0, "f32", lanes)
            with kernel.loop(0, self.groups, carry=[zero] * len(rows) * len(tokens)) as group:
                block = strip * self.groups + group.index
                inputs = [token * self.groups + group.index for token in tokens]
                self._prefetch(block)
                group.carried = add_block(block, rows, inputs, group.carried)
            self._store(_join(group.carried), tokens, strip * STRIP + row.index)

    def _prefetch(self, block: Value) -> None:
        size, itemsize = math.prod(self.form.block_shape), self.form.dtype.itemsize
        ahead = block + PREFETCH_BYTES // (size * itemsize)
        for offset in range(0, size, CACHE_LINE // itemsize):
            self.weight.prefetch(ahead * size + offset)
        if self.form.quantized:
            self.scales.prefetch(ahead * STRIP)

    def _add_quantized_block(self, block: Value, rows: Values, inputs: Values, sums: Values) -> list[Value]:
        """`sums` has one for each of `rows`, for one token after another."""
        lanes, vectors, dot = self.isa.lanes, self.form.block_shape[0], self.dot

        def unpacked(row: Value) -> list[Value]:
            packed = [self.weight.load(((block * vectors + j) * STRIP + row) * 4, lanes * 4) for j in range(vectors)]
            return [each for vector in packed for each in dot.unpack(vector)]

        def record(number: Value) -> Record:
            return lambda j: self.x.load(number * record_words(dot) + j).splat(lanes)

        weights, added = [unpacked(row) for row in rows], list[Value]()
        for first in range(0, len(inputs), dot.team):
            team = [record(number) for number in inputs[first : first + dot.team]]
            exact = iter(dot.sums(weights, team))
            scales = [self.scales.load(block * STRIP + row, lanes).to("f32") for row in rows]
            for token in team:
                factor = token(WORDS).view("f32")
                for scale in scales:
                    added.append(dot.pin(next(exact).to("f32").fma(scale * factor, sums[len(added)])))
        return added

    def _add_float_block(self, block: Value, rows: Values, inputs: Values, sums: Values) -> list[Value]:
        """Each group is summed apart, which rounds less than one running sum over a whole row."""
        added = list(sums)
        for at, row in enumerate(rows):
            with self.kernel.loop(0, GROUP, 4, [sums[0].like(0)] * len(inputs)) as loop:
                for j in (loop.index + i for i in range(4)):
                    weight = self.weight.load((block * GROUP + j) * STRIP + row, self.isa.lanes).to("f32")
                    pairs = zip(inputs, loop.carried, strict=True)
                    loop.carried = [weight.fma(self.x.load(number * GROUP + j), part) for number, part in pairs]
            mine = slice(at, None, len(rows))
            added[mine] = [whole + part for whole, part in zip(sums[mine], loop.carried, strict=True)]
        return added

    def _store(self, sums: Value, tokens: Sequence[Value], row: Value) -> None:
        """`sums` holds the same run of rows for one token after another."""
        places = [token * self.rows + row for token in tokens]
        if self.bias:
            sums = sums + _join([self.bias.load(row, sums.lanes // len(tokens))] * len(tokens))
        if self.addend:
            sums = sums + _join([self.addend.load(at, sums.lanes // len(tokens)) for at in places])
        if self.gated:
            sums, places = swiglu(*sums.deinterleave()), [at // 2 for at in places]
        for at, values in zip(places, sums.split(len(tokens)), strict=True):
            self.y.store(at, values)


def _join(vectors: Sequence[Value]) -> Value:
    half = len(vectors) // 2
    return _join(vectors[:half]).join(_join(vectors[half:])) if half else vectors[0]
