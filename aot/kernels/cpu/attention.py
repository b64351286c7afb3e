"""CPU attention over scattered cache slots, with RoPE and the cache write.

A token's cost is what it reads, and its result does not depend on the slots' numbers, on other tokens, or on where its
tail begins.
"""

import math
from collections.abc import Sequence
from functools import cache

from aot.kernels.cpu.attention_tile import Tile
from aot.kernels.cpu.cache import Layer, pad
from aot.kernels.cpu.isa import Isa
from aot.kernels.cpu.softmax import BLOCK, merging, part_count, team_size
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.heads import NEVER, Heads, Reading
from aot.kernels.vectors import Buffer, Index, Value, largest_divisor, total

_TOKENS_WRITTEN_AT_ONCE = 16
_EXTRA = 32  # After a part's sums come a vector of its weights' sums, and at the end its peak score.
_QUAD = 4  # Shuffles within so many lanes are the cheap ones.


@cache
def write(isa: Isa, heads: Heads, tokens: Dim, precision: str) -> Function:
    """`(qkv, rotations, table, gains if any, cache) -> cache`, with rotated keys and values written in place."""
    layer = Layer(isa, heads, tokens, precision, writes=True)
    head, first, last = layer.kernel.workgroup(heads.keys, tokens, _TOKENS_WRITTEN_AT_ONCE)
    with layer.kernel.loop(first, last) as token:
        layer.write(token.index, head)
    return layer.kernel.finish("write_cache")


@cache
def attend(isa: Isa, heads: Heads, tokens: Dim, precision: str) -> Function:
    """`(qkv, rotations, table, gains if any, cache, read_slots) -> mixed`.

    For one token it also does `write`'s job, saving a barrier. It returns `(cache, parts)`, which `merge` takes.
    """
    return _Attention(isa, heads, tokens, precision).kernel.finish("attend")


@cache
def merge(isa: Isa, heads: Heads) -> Function:
    """`(parts) -> mixed`, for one token."""
    kernel, count = Kernel(), part_count(heads)
    parts, mixed = (
        kernel.input("f32", heads.queries, count, heads.dim + _EXTRA),
        kernel.output("f32", 1, heads.out_width),
    )
    with kernel.loop(0, heads.queries) as head:
        _merge(isa, heads, parts.after(head.index * (count * (heads.dim + _EXTRA))), mixed, head.index)
    return kernel.finish("merge_attention")


def _merge(isa: Isa, heads: Heads, parts: Buffer, mixed: Buffer, head: Value) -> None:
    """Of one head. `mixed` starts at the token's row."""
    kernel, dim, size = parts.code, heads.dim, heads.dim + _EXTRA
    starts, lanes = range(0, part_count(heads) * size, size), math.gcd(isa.lanes, dim)
    top, factors = parts.load(size - 1), []
    for start in starts[1:]:
        top, *pair = merging(top, parts.load(start + size - 1))
        factors.append(pair)

    def merged(column: Index) -> Value:
        sums = parts.load(column, lanes)
        for start, (kept, added) in zip(starts[1:], factors, strict=True):
            sums = parts.load(column + start, lanes).fma(added, sums * kept)
        return sums

    factor = top.like(1) / merged(dim).sum()
    with kernel.loop(0, dim, lanes) as column:
        mixed.store(head * dim + column.index, merged(column.index) * factor)
    pad(mixed, heads)


class _Attention(Layer):
    """Each block prefetches its values while it scores, and then the next one's keys."""

    def __init__(self, isa: Isa, heads: Heads, tokens: Dim, precision: str) -> None:
        super().__init__(isa, heads, tokens, precision, writes=tokens == 1)
        kernel, self.team, parts, size = self.kernel, team_size(heads), part_count(heads), heads.dim + _EXTRA
        self._is_single = tokens == 1
        kernel.column_axis = 1  # A worker's next token finds the same head's keys in its cache.
        self.read_slots, self.lanes = kernel.input("i32", "slots_read"), math.gcd(isa.lanes, heads.dim)
        out = kernel.output("f32", *((heads.queries, parts, size) if tokens == 1 else (tokens, heads.out_width)))
        self.queries, self.scores = (
            kernel.scratch("f32", 2, self.team, heads.dim),
            kernel.scratch("f32", self.team, BLOCK),
        )
        self.key_rows = kernel.scratch("i32", 2, BLOCK)  # A stack buffer of `index` crashes IREE 3.14.
        state, spread = kernel.scratch("f32", self.team, parts, size), parts if tokens == 1 else 1

        column, token, _ = kernel.workgroup(heads.queries // self.team * spread, tokens)
        first_query, part = column // spread * self.team, column % spread
        self.reading, self.key_head = Reading(self, token), first_query // (heads.queries // heads.keys)
        if tokens == 1:  # Teams that share a key head write the same bytes, so their race is harmless.
            with kernel.when(((self.reading.count - 1) // BLOCK % parts).equals(part)):
                self.write(token, self.key_head)
        if tokens == 1 or not Tile.fits(isa, heads):
            self._alone(token, first_query, part, spread, state, out)
            return
        tile = Tile(self, token, tokens)
        with kernel.when(tile.is_plain & tile.first.equals(token)):
            tile.attend(first_query, self.key_head, out)
        with kernel.when(tile.is_plain.equals(0)):
            self._alone(token, first_query, part, spread, state, out)

    def _alone(self, token: Value, first_query: Value, part: Value, spread: int, state: Buffer, out: Buffer) -> None:
        """It takes every `spread`th block, from that of `part` on."""
        kernel, heads, parts, size = self.kernel, self.heads, part_count(self.heads), self.heads.dim + _EXTRA
        with kernel.loop(0, self.team * parts * size, size) as each:
            state.store(each.index, kernel.table([0.0] * (size - 1) + [NEVER], "f32"))
        with kernel.when((part * BLOCK).below(self.reading.count)):
            self._attend(token, first_query, part * BLOCK, spread * BLOCK, state)
        with kernel.loop(0, self.team) as head:
            query, own = first_query + head.index, state.after(head.index * (parts * size))
            if self._is_single:
                out.store((query * parts + part) * size, own.load(part * size, size))
            else:
                _merge(self.isa, heads, own, out.after(token * heads.out_width), query)

    def _attend(self, token: Value, first_query: Value, start: Value, stride: int, state: Buffer) -> None:
        kernel, dim, count, sinks = self.kernel, self.heads.dim, self.reading.count, self.reading.sinks
        self.find_rows(self.key_rows, self.reading, self.key_head, start)
        with kernel.loop(0, (count - start).min(BLOCK)) as key:
            self.prefetch(self.key_start(self.key_rows, key.index), dim)
        with kernel.loop(0, sinks.min(1) + 1) as rotation, kernel.loop(0, self.team) as head:
            query = self.query(token, first_query + head.index, rotation.index)
            self.queries.store((rotation.index * self.team + head.index) * dim, query)
        parts, width = part_count(self.heads), dim + _EXTRA
        with kernel.loop(start, count, stride, [kernel.index(0)]) as block:
            (half,), size = block.carried, (count - block.index).min(BLOCK)
            block.carried = [half.like(BLOCK) - half]
            rows, coming = self.key_rows.after(half), self.key_rows.after(block.carried[0])
            self.find_rows(coming, self.reading, self.key_head, block.index + stride)
            self.scores.store(0, kernel.constant(NEVER, "f32", self.team * BLOCK))
            block_sinks = (sinks - block.index).min(size)
            with kernel.loop(0, block_sinks.max(0).min(1) + 1) as rotation:  # Sinks are scored again, by rank.
                self._score(rows, rotation.index, rotation.index.below(1).select(size, block_sinks))
            own = [state.after((block.index // BLOCK % parts + h * parts) * width) for h in range(self.team)]
            decays = [self._weigh(self.scores.after(kernel.index(h * BLOCK)), each) for h, each in enumerate(own)]
            self._mix(rows, (block.index + stride).below(count).select(block.carried[0], half), size, own, decays)

    def _score(self, rows: Buffer, rotation: Value, size: Value) -> None:
        """Overwrite the block's first `size` scores, a vector of keys at a time."""
        kernel, lanes = self.kernel, self.lanes
        with kernel.loop(0, size, lanes) as keys:
            wanted = kernel.table(range(lanes), "i32").below((size - keys.index).to("i32"))
            for h, scores in enumerate(self._products(rows.after(keys.index), rotation, 0, lanes)):
                at = keys.index + h * BLOCK
                self.scores.store(at, wanted.select(scores, self.scores.load(at, lanes)))

    def _products(self, rows: Buffer, rotation: Value, first_key: int, keys: int) -> list[Value]:
        """For each head, a vector with `lanes / keys` partial sums per key. Halving shares the horizontal adds."""
        dim, lanes = self.heads.dim, self.lanes
        if keys > 1:
            halves = [self._products(rows, rotation, first_key + i, keys // 2) for i in (0, keys // 2)]
            return [_add_neighbours(low, high, keys > _QUAD) for low, high in zip(*halves, strict=True)]
        at, sums = self.key_start(rows, first_key), [self.kernel.constant(0, "f32", lanes)] * self.team
        self.prefetch(at + self.key_to_value, dim)
        for d in range(0, dim, lanes):
            key = self.cache.load(at + d, lanes).to("f32")
            queries = [self.queries.load((rotation * self.team + h) * dim + d, lanes) for h in range(self.team)]
            sums = [key.fma(query, each) for query, each in zip(queries, sums, strict=True)]
        return sums

    def _weigh(self, scores: Buffer, part: Buffer) -> Value:
        """Turns a head's scores into weights. Gives the factor by which the part's earlier sums must shrink."""
        dim, values = self.heads.dim, scores.load(0, BLOCK)
        peak = (before := part.load(dim + _EXTRA - 1)).max(values.largest())
        scores.store(0, weights := (values - peak).exp2())
        part.store(dim + _EXTRA - 1, peak)
        decay = (before - peak).exp2()
        part.store(dim, part.load(dim, self.lanes).fma(decay, total(weights.split(BLOCK // self.lanes))))
        return decay

    def _mix(self, rows: Buffer, coming: Value, size: Value, parts: Sequence[Buffer], decays: Sequence[Value]) -> None:
        """Add the block's weighted values to the running sums, as many columns at a time as the registers hold."""
        kernel, dim = self.kernel, self.heads.dim
        width = self.lanes * largest_divisor(dim // self.lanes, (self.isa.registers - 4) // self.team)
        with kernel.loop(0, dim, width) as column:
            sums = [part.load(column.index, width) * decay for part, decay in zip(parts, decays, strict=True)]
            with kernel.loop(0, size, carry=sums) as key:
                self.prefetch(self.key_start(self.key_rows, coming + key.index) + column.index, width)
                value = self.cache.load(self.key_start(rows, key.index) + self.key_to_value + column.index, width).to(
                    "f32"
                )
                weights = (self.scores.load(key.index + h * BLOCK) for h in range(self.team))
                key.carried = [value.fma(weight, each) for weight, each in zip(weights, key.carried, strict=True)]
            for part, each in zip(parts, key.carried, strict=True):
                part.store(column.index, each)


def _add_neighbours(low: Value, high: Value, in_quads: bool) -> Value:
    """Sums of neighbouring quads, `low`'s and then `high`'s. Or the same of neighbouring lanes, within each quad."""
    lanes, quad = low.lanes, min(_QUAD, low.lanes)
    if in_quads:
        picks, step = [lane // quad * 2 * quad + lane % quad for lane in range(lanes)], quad
    else:
        picks, step = (
            [lane // quad * quad + 2 * lane % quad + 2 * (lane % quad) // quad * lanes for lane in range(lanes)],
            1,
        )
    return low.shuffle(picks, high) + low.shuffle([each + step for each in picks], high)
