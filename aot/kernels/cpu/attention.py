"""CPU attention over scattered cache slots, with RoPE and the cache write.

Each token walks what it reads in order of rank, a block at a time, with a running softmax. So its cost is what it
reads, and its result does not depend on the slots' numbers, on other tokens, or on where its tail begins.

A model with few heads deals the blocks out to several such softmaxes, its *parts*, which are merged at the end. For one
token each part has a workgroup, so that more cores can work on a long context.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce

from aot.kernels.cpu.isa import Isa
from aot.kernels.cpu.matmul import CACHE_LINE
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.heads import NEVER, Heads, Operands, Reading
from aot.kernels.vectors import BITS, LOG2_E, Buffer, Index, Value, largest_divisor, total

BLOCK = 64
_TOKENS_WRITTEN_AT_ONCE = 16
_LARGEST_TEAM = 4  # Query heads that share each load of a key or value.
_EXTRA = 32  # After a part's sums come a vector of its weights' sums, and at the end its peak score.
_QUAD = 4  # Shuffles within so many lanes are the cheap ones.


@cache
def write(isa: Isa, heads: Heads, tokens: Dim, precision: str) -> Function:
    """`(qkv, rotations, table, gains if any, cache) -> cache`, with rotated keys and values written in place."""
    layer = _Layer(isa, heads, tokens, precision, writes=True)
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
    kernel, count = Kernel(), _part_count(heads)
    parts, mixed = (
        kernel.input("f32", heads.queries, count, heads.dim + _EXTRA),
        kernel.output("f32", 1, heads.out_width),
    )
    with kernel.loop(0, heads.queries) as head:
        _merge(isa, heads, parts.after(head.index * (count * (heads.dim + _EXTRA))), mixed, head.index)
    return kernel.finish("merge_attention")


def _team(heads: Heads) -> int:
    return largest_divisor(heads.queries // heads.keys, _LARGEST_TEAM)


def _part_count(heads: Heads) -> int:
    """Workers claim eight workgroups at a time once there are eight for each, so 16 to 31 would divide badly by two."""
    teams = heads.queries // _team(heads)
    return min(4, 15 // teams) if teams < 8 else -(-32 // teams)


def _merge(isa: Isa, heads: Heads, parts: Buffer, mixed: Buffer, head: Value) -> None:
    """Of one head. `mixed` starts at the token's row."""
    kernel, dim, size = parts.code, heads.dim, heads.dim + _EXTRA
    starts, lanes = range(0, _part_count(heads) * size, size), math.gcd(isa.lanes, dim)
    peaks = [parts.load(start + size - 1) for start in starts]
    top = reduce(Value.max, peaks)
    shares = [(peak - top).exp2() for peak in peaks]

    def merged(column: Index) -> Value:
        return total([parts.load(column + start, lanes) * share for start, share in zip(starts, shares, strict=True)])

    factor = top.like(1) / merged(dim).sum()
    with kernel.loop(0, dim, lanes) as column:
        mixed.store(head * dim + column.index, merged(column.index) * factor)
    if padding := heads.out_width - heads.queries * dim:
        mixed.store(heads.queries * dim, kernel.constant(0, "f32", padding))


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
    """Scores are in powers of two. Each block prefetches its values while it scores, and then the next one's keys."""

    def __init__(self, isa: Isa, heads: Heads, tokens: Dim, precision: str) -> None:
        super().__init__(isa, heads, tokens, precision, writes=tokens == 1)
        kernel, self.team, parts, size = self.kernel, _team(heads), _part_count(heads), heads.dim + _EXTRA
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
        with kernel.loop(0, self.team * parts * size, size) as each:
            state.store(each.index, kernel.table([0.0] * (size - 1) + [NEVER], "f32"))
        with kernel.when((part * BLOCK).below(self.reading.count)):
            self._attend(token, first_query, part * BLOCK, spread * BLOCK, state)
        with kernel.loop(0, self.team) as head:
            query, own = first_query + head.index, state.after(head.index * (parts * size))
            if tokens == 1:
                out.store((query * parts + part) * size, own.load(part * size, size))
            else:
                _merge(isa, heads, own, out.after(token * heads.out_width), query)

    def _attend(self, token: Value, first_query: Value, start: Value, stride: int, state: Buffer) -> None:
        kernel, dim, count, sinks = self.kernel, self.heads.dim, self.reading.count, self.reading.sinks
        self._find_rows(self.key_rows, start)
        with kernel.loop(0, (count - start).min(BLOCK)) as key:
            self._prefetch(self._offset(self.key_rows, key.index))
        with kernel.loop(0, sinks.min(1) + 1) as rotation, kernel.loop(0, self.team) as head:
            query = self.rotate(token, first_query + head.index, rotation.index) * (dim**-0.5 * LOG2_E)
            self.queries.store((rotation.index * self.team + head.index) * dim, query)
        parts, width = _part_count(self.heads), dim + _EXTRA
        with kernel.loop(start, count, stride, [kernel.index(0)]) as block:
            (half,), size = block.carried, (count - block.index).min(BLOCK)
            block.carried = [half.like(BLOCK) - half]
            rows, coming = self.key_rows.after(half), self.key_rows.after(block.carried[0])
            self._find_rows(coming, block.index + stride)
            self.scores.store(0, kernel.constant(NEVER, "f32", self.team * BLOCK))
            block_sinks = (sinks - block.index).min(size)
            with kernel.loop(0, block_sinks.max(0).min(1) + 1) as rotation:  # Sinks are scored again, by rank.
                self._score(rows, rotation.index, rotation.index.below(1).select(size, block_sinks))
            own = [state.after((block.index // BLOCK % parts + h * parts) * width) for h in range(self.team)]
            decays = [self._weigh(self.scores.after(kernel.index(h * BLOCK)), each) for h, each in enumerate(own)]
            self._mix(rows, (block.index + stride).below(count).select(block.carried[0], half), size, own, decays)

    def _find_rows(self, rows: Buffer, first: Value) -> None:
        """In the cache, of the block's keys. A part-filled vector, and any after it, repeat the last key."""
        kernel, reading, head = self.kernel, self.reading, self.key_head.to("i32")
        with kernel.loop(0, first.below(reading.count).select(kernel.index(BLOCK), 0), self.isa.lanes) as keys:
            start, last = first + keys.index, first + keys.index + (self.isa.lanes - 1)
            slots = self.read_slots.load(reading.place(reading.count - 1)).splat(self.isa.lanes)
            is_run = last.below(reading.stretch_end(start))
            with kernel.when(is_run, [slots]) as run:
                run.carried = [self.read_slots.load(reading.place(start), self.isa.lanes)]
            rows.store(keys.index, self.key_row(run.carried[0], head))
            with kernel.loop(0, is_run.select(kernel.index(0), (reading.count - start).min(self.isa.lanes))) as key:
                rows.store(
                    keys.index + key.index, self.key_row(self.read_slots.load(reading.place(start + key.index)), head)
                )

    def _offset(self, rows: Buffer, key: Index) -> Value:
        return rows.load(key).to("index") * self.heads.dim

    def _prefetch(self, offset: Value, count: int = 0) -> None:
        for line in range(0, count or self.heads.dim, CACHE_LINE * 8 // BITS[self.cache.element]):
            self.cache.prefetch(offset + line, 2)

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
        at, sums = self._offset(rows, first_key), [self.kernel.constant(0, "f32", lanes)] * self.team
        self._prefetch(at + self.key_to_value)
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
                self._prefetch(self._offset(self.key_rows, coming + key.index) + column.index, width)
                value = self.cache.load(self._offset(rows, key.index) + self.key_to_value + column.index, width).to(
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
