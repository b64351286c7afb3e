"""CPU attention over scattered cache slots, with RoPE and the cache write.

Each token walks what it reads in order of rank, a block at a time, with a running softmax. So its cost is what it
reads, and its result does not depend on the slots' numbers, on other tokens, or on where its tail begins.
"""

import math
from collections.abc import Sequence
from functools import cache

from aot.kernels.cpu.isa import Isa
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.heads import NEVER, Heads, Operands, Reading
from aot.kernels.vectors import Buffer, Index, Value, largest_divisor, total

BLOCK = 64
TOKENS_PER_WORKGROUP = 8


@cache
def write(isa: Isa, heads: Heads, tokens: Dim, precision: str) -> Function:
    """`(qkv, rotations, table, gains if any, cache) -> cache`, with rotated keys and values written in place."""
    layer = _Layer(isa, heads, tokens, precision, writes=True)
    head, first, last = layer.kernel.workgroup(heads.keys, tokens, 8 * TOKENS_PER_WORKGROUP)
    with layer.kernel.loop(first, last) as token:
        layer.write(token.index, head)
    return layer.kernel.finish("write_cache")


@cache
def attend(isa: Isa, heads: Heads, tokens: Dim, precision: str) -> Function:
    """`(qkv, rotations, table, gains if any, cache, read_slots) -> mixed`.

    For one token it also does `write`'s job, saving a barrier, and returns `(cache, mixed)`.
    """
    return _Attention(isa, heads, tokens, precision).kernel.finish("attend")


class _Layer(Operands):
    def __init__(self, isa: Isa, heads: Heads, tokens: Dim, precision: str, writes: bool) -> None:
        super().__init__(Kernel(), heads, tokens, precision, writes)
        self.isa = isa

    def rotate(self, token: Value, head: Value, rotation: Index) -> Value:
        """Head number `head` of qkv, turned to the token's position (rotation 0) or its rank (1)."""
        dim = self.heads.dim
        x = self.qkv.load(self.head_start(token, head), dim)
        if self.gains:
            x = (
                x
                * (x * x).sum().inverse_rms(dim, self.heads.norm_epsilon)
                * self.gains.load(self.gains_start(token, head), dim)
            )
        (a, b), (cos, sin) = x.split(2), self.rotations.load((token * 2 + rotation) * dim, dim).split(2)
        return a.fma(cos, b * sin * -1).join(b.fma(cos, a * sin))

    def write(self, token: Value, head: Value) -> None:
        heads, at = self.heads, self.new_key_start(token, head)
        value = self.qkv.load(self.head_start(token, head + heads.queries + heads.keys), heads.dim)
        self.cache.store(at, self.rotate(token, head + heads.queries, 0).to(self.cache.element))
        self.cache.store(at + self.key_to_value, value.to(self.cache.element))


class _Attention(_Layer):
    def __init__(self, isa: Isa, heads: Heads, tokens: Dim, precision: str) -> None:
        super().__init__(isa, heads, tokens, precision, writes=tokens == 1)
        kernel, sharing = self.kernel, heads.queries // heads.keys
        self.read_slots = kernel.input("i32", "slots_read")
        self.mixed = kernel.output("f32", tokens, heads.out_width)
        self.lanes = math.gcd(isa.lanes, heads.dim)
        self.team = largest_divisor(sharing, 4)  # Query heads that share each load of a key or value.
        self.queries = kernel.scratch("f32", 2, self.team, heads.dim)
        self.key_rows = kernel.scratch("i32", BLOCK)  # A stack buffer of `index` crashes IREE 3.14.
        self.scores = kernel.scratch("f32", self.team, BLOCK)
        self.sums = kernel.scratch("f32", self.team, heads.dim)

        team, first, last = kernel.workgroup(heads.queries // self.team, tokens, TOKENS_PER_WORKGROUP)
        first_query = team * self.team
        with kernel.loop(first, last) as token:
            if tokens == 1:  # Teams that share a key head write the same bytes, so their race is harmless.
                self.write(token.index, first_query // sharing)
            self._attend(token.index, first_query, first_query // sharing)

    def _attend(self, token: Value, first_query: Value, key_head: Value) -> None:
        kernel, dim, team = self.kernel, self.heads.dim, range(self.team)
        reading = Reading(self, token)
        count, sinks = reading.count, reading.sinks
        with kernel.loop(0, sinks.min(1) + 1) as rotation, kernel.loop(0, self.team) as head:
            query = self.rotate(token, first_query + head.index, rotation.index) * dim**-0.5
            self.queries.store((rotation.index * self.team + head.index) * dim, query)
        _fill(self.sums, self.team * dim, 0, self.lanes)

        initial = [kernel.constant(number, "f32") for number in (NEVER, 0) for _ in team]
        with kernel.loop(0, count, BLOCK, initial) as block:
            size = (count - block.index).min(BLOCK)
            with kernel.loop(0, (size + (self.lanes - 1)) // self.lanes * self.lanes) as key:
                rank = (block.index + key.index).min(count - 1)  # A part-filled vector repeats the last key.
                slot = self.read_slots.load(reading.place(rank))
                self.key_rows.store(key.index, self.key_row(slot, key_head.to("i32")))
            _fill(self.scores, self.team * BLOCK, NEVER, self.lanes)
            block_sinks = (sinks - block.index).min(size)
            with kernel.loop(0, block_sinks.max(0).min(1) + 1) as rotation:  # Sinks are scored again, by rank.
                self._score(rotation.index, rotation.index.below(1).select(size, block_sinks))
            peaks, weights, decays = block.carried[: self.team], block.carried[self.team :], []
            for h in team:
                scores = self.scores.load(h * BLOCK, BLOCK)
                peak = peaks[h].max(scores.largest())
                decays.append((peaks[h] - peak).apply("math.exp"))
                scores = (scores - peak).apply("math.exp")
                self.scores.store(h * BLOCK, scores)
                peaks[h], weights[h] = peak, weights[h].fma(decays[h], scores.sum())
            self._mix(size, decays)
            block.carried = peaks + weights

        row, used = token * self.heads.out_width, self.heads.queries * dim
        for h, weight in enumerate(block.carried[self.team :]):
            self.mixed.store(row + (first_query + h) * dim, self.sums.load(h * dim, dim) * (weight.like(1) / weight))
        if self.heads.out_width > used:
            self.mixed.store(row + used, kernel.constant(0, "f32", self.heads.out_width - used))

    def _key_offset(self, key: Value) -> Value:
        return self.key_rows.load(key).to("index") * self.heads.dim

    def _score(self, rotation: Value, size: Value) -> None:
        """Overwrite the block's first `size` scores, a vector of keys at a time."""
        kernel, lanes = self.kernel, self.lanes
        with kernel.loop(0, size, lanes) as keys:
            wanted = kernel.table(range(lanes), "i32").below((size - keys.index).to("i32"))
            for h, scores in enumerate(self._products(rotation, keys.index, lanes)):
                at = keys.index + h * BLOCK
                self.scores.store(at, wanted.select(scores, self.scores.load(at, lanes)))

    def _products(self, rotation: Value, first_key: Value, keys: int) -> list[Value]:
        """For each head, a vector with `lanes / keys` partial sums per key. Halving shares the horizontal adds."""
        dim, lanes = self.heads.dim, self.lanes
        if keys > 1:
            halves = [self._products(rotation, first_key + i, keys // 2) for i in (0, keys // 2)]
            return [total(low.join(high).deinterleave()) for low, high in zip(*halves, strict=True)]
        at, sums = self._key_offset(first_key), [self.kernel.constant(0, "f32", lanes)] * self.team
        for d in range(0, dim, lanes):
            key = self.cache.load(at + d, lanes).to("f32")
            queries = [self.queries.load((rotation * self.team + h) * dim + d, lanes) for h in range(self.team)]
            sums = [key.fma(query, each) for query, each in zip(queries, sums, strict=True)]
        return sums

    def _mix(self, size: Value, decays: Sequence[Value]) -> None:
        """Add the block's weighted values to the running sums, as many columns at a time as the registers hold."""
        kernel, dim, team = self.kernel, self.heads.dim, range(self.team)
        width = self.lanes * largest_divisor(dim // self.lanes, (self.isa.registers - 4) // self.team)
        with kernel.loop(0, dim, width) as column:
            sums = [self.sums.load(column.index + h * dim, width) * decays[h] for h in team]
            with kernel.loop(0, size, carry=sums) as key:
                value = self.cache.load(self._key_offset(key.index) + self.key_to_value + column.index, width).to("f32")
                key.carried = [value.fma(self.scores.load(key.index + h * BLOCK), key.carried[h]) for h in team]
            for h in team:
                self.sums.store(column.index + h * dim, key.carried[h])


def _fill(buffer: Buffer, length: int, number: float, lanes: int) -> None:
    with buffer.code.loop(0, length, lanes) as loop:
        buffer.store(loop.index, buffer.code.constant(number, "f32", lanes))
