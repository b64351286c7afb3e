"""CPU attention over scattered cache slots, with RoPE and the cache write.

A token's cost is what it reads, and its result does not depend on the slots' numbers, on other tokens, or on where its
tail begins.
"""

import math
from functools import cache

from aot.kernels.cpu.attention_tile import QueryTile
from aot.kernels.cpu.isa import Isa
from aot.kernels.cpu.kv_cache import BLOCK, KvCache, head_group_size, merge_factors, partition_count, zero_padding
from aot.kernels.dispatch import Function, Kernel
from aot.kernels.heads import MASKED, AttentionSpec, Heads, SinkLogits, VisibleSlots
from aot.kernels.vectors import Buffer, Index, Value, largest_divisor, total

_TOKENS_WRITTEN_AT_ONCE = 16
_EXTRA = 32  # After a partition's sums come a vector of its weights' sums, and at the end its peak score.
_QUAD = 4  # Shuffles within so many lanes are the cheap ones.


@cache
def write(isa: Isa, spec: AttentionSpec) -> Function:
    """`(inputs, cache) -> cache`, with rotated keys and values written in place."""
    kv = KvCache(isa, spec, writes=True)
    head, first, last = kv.kernel.workgroup(spec.heads.keys, spec.tokens, _TOKENS_WRITTEN_AT_ONCE)
    with kv.kernel.loop(first, last) as token:
        kv.write(token.index, head)
    return kv.kernel.finish("write_cache")


@cache
def attend(isa: Isa, spec: AttentionSpec) -> Function:
    """`(inputs, cache, read_slots, any sink logits) -> out`.

    For one token it also does `write`'s job, saving a barrier. It then returns the cache if it wrote, and partitions
    for `merge`, which takes the sink logits instead.
    """
    return _CpuAttention(isa, spec).kernel.finish("attend")


@cache
def merge(isa: Isa, spec: AttentionSpec) -> Function:
    """`(partitions, any sink logits) -> out`, for one token."""
    kernel, heads, count = Kernel(), spec.heads, partition_count(spec.heads)
    parts = kernel.input("f32", heads.queries, count, heads.dim + _EXTRA)
    sinks, out = SinkLogits(kernel, spec), kernel.output("f32", 1, heads.out_width)
    with kernel.loop(0, heads.queries) as head:
        own = parts.after(head.index * (count * (heads.dim + _EXTRA)))
        _merge(isa, heads, own, sinks, out, kernel.index(0), head.index)
    return kernel.finish("merge_attention")


def _merge(isa: Isa, heads: Heads, parts: Buffer, sinks: SinkLogits, out: Buffer, token: Value, head: Value) -> None:
    """Merge the partitions of one of a token's heads into `out`."""
    out = out.after(token * heads.out_width)
    kernel, dim, size = parts.code, heads.dim, heads.dim + _EXTRA
    starts = range(0, partition_count(heads) * size, size)
    lanes = math.gcd(isa.lanes, dim)
    top, factors = parts.load(size - 1), []
    for start in starts[1:]:
        top, *pair = merge_factors(top, parts.load(start + size - 1))
        factors.append(pair)

    def merged(column: Index) -> Value:
        sums = parts.load(column, lanes)
        for start, (kept, added) in zip(starts[1:], factors, strict=True):
            sums = parts.load(column + start, lanes).fma(added, sums * kept)
        return sums

    weight = merged(dim).sum().splat(_QUAD)  # As a vector, it is rounded as a tile's are.
    factor = top.like(1) / sinks.added(weight, top.splat(_QUAD), [token] * _QUAD, head).lane(0)
    with kernel.loop(0, dim, lanes) as column:
        out.store(head * dim + column.index, merged(column.index) * factor)
    zero_padding(out, heads)


class _CpuAttention(KvCache):
    """The attention kernel. Each block prefetches its values while it scores, and then the next one's keys."""

    def __init__(self, isa: Isa, spec: AttentionSpec) -> None:
        heads, tokens = spec.heads, spec.tokens
        super().__init__(isa, spec, writes=tokens == 1 and heads.writes)
        kernel, parts, size = self.kernel, partition_count(heads), heads.dim + _EXTRA
        self.group = head_group_size(heads)
        self.lanes = math.gcd(isa.lanes, heads.dim)
        self._is_decode = tokens == 1
        kernel.column_axis = 1  # A worker's next token finds the same head's keys in its cache.
        self.read_slots = kernel.input("i32", "slots_read")
        self.sink_logits = SinkLogits(kernel, spec._replace(sink_logits=None) if tokens == 1 else spec)
        out = kernel.output("f32", *((heads.queries, parts, size) if tokens == 1 else (tokens, heads.out_width)))
        self.queries = kernel.scratch("f32", 2, self.group, heads.dim)
        self.scores = kernel.scratch("f32", self.group, BLOCK)
        self.key_rows = kernel.scratch("i32", 2, BLOCK)  # A stack buffer of `index` crashes IREE 3.14.
        state = kernel.scratch("f32", self.group, parts, size)

        spread = parts if tokens == 1 else 1  # The workgroups that share a token's keys.
        column, token, _ = kernel.workgroup(heads.queries // self.group * spread, tokens)
        first_query, part = column // spread * self.group, column % spread
        self.visible = VisibleSlots(self, token)
        self.key_head = first_query // (heads.queries // heads.keys)
        if tokens == 1 and heads.writes:  # Head groups that share a key head write the same bytes: a harmless race.
            with kernel.when(((self.visible.count - 1) // BLOCK % parts).equals(part)):
                self.write(token, self.key_head)
        if tokens == 1 or not QueryTile.fits(isa, heads):
            self._attend_one(token, first_query, part, spread, state, out)
            return
        tile = QueryTile(self, token, tokens, self.sink_logits)
        with kernel.when(tile.is_causal & tile.first.equals(token)):
            tile.attend(first_query, self.key_head, out)
        with kernel.when(tile.is_causal.equals(0)):
            self._attend_one(token, first_query, part, spread, state, out)

    def _attend_one(self, token: Value, query: Value, part: Value, spread: int, state: Buffer, out: Buffer) -> None:
        """Attend for one token's heads from `query` on, over every `spread`th block from that of `part` on."""
        kernel, heads, parts, size = self.kernel, self.heads, partition_count(self.heads), self.heads.dim + _EXTRA
        with kernel.loop(0, self.group * parts * size, size) as each:
            state.store(each.index, kernel.table([0.0] * (size - 1) + [MASKED], "f32"))
        with kernel.when((part * BLOCK).below(self.visible.count)):
            self._walk_blocks(token, query, part * BLOCK, spread * BLOCK, state)
        with kernel.loop(0, self.group) as head:
            number = query + head.index
            head_state = state.after(head.index * (parts * size))
            if self._is_decode:
                out.store((number * parts + part) * size, head_state.load(part * size, size))
            else:
                _merge(self.isa, heads, head_state, self.sink_logits, out, token, number)

    def _walk_blocks(self, token: Value, first_query: Value, start: Value, stride: int, state: Buffer) -> None:
        kernel, dim, count, sinks = self.kernel, self.heads.dim, self.visible.count, self.visible.sinks
        self.find_rows(self.key_rows, self.visible, self.key_head, start)
        with kernel.loop(0, (count - start).min(BLOCK)) as key:
            self.prefetch(self.key_rows.load(key.index), False, 0, dim)
        with kernel.loop(0, sinks.min(1) + 1) as rotation, kernel.loop(0, self.group) as head:
            query = self.query(token, first_query + head.index, rotation.index)
            self.queries.store((rotation.index * self.group + head.index) * dim, query)
        parts, width = partition_count(self.heads), dim + _EXTRA
        with kernel.loop(start, count, stride, [kernel.index(0)]) as block:
            (half,) = block.carried  # Of `key_rows`. The other half gets the next block's.
            size = (count - block.index).min(BLOCK)
            block.carried = [half.like(BLOCK) - half]
            rows, coming = self.key_rows.after(half), self.key_rows.after(block.carried[0])
            self.find_rows(coming, self.visible, self.key_head, block.index + stride)
            self.scores.store(0, kernel.constant(MASKED, "f32", self.group * BLOCK))
            block_sinks = (sinks - block.index).min(size)
            with kernel.loop(0, block_sinks.max(0).min(1) + 1) as rotation:  # Sinks are scored again, by rank.
                self._score(rows, rotation.index, rotation.index.below(1).select(size, block_sinks))
            states = [state.after((block.index // BLOCK % parts + h * parts) * width) for h in range(self.group)]
            decays = [self._softmax(self.scores.after(kernel.index(h * BLOCK)), each) for h, each in enumerate(states)]
            next_half = (block.index + stride).below(count).select(block.carried[0], half)
            self._add_values(rows, next_half, size, states, decays)

    def _score(self, rows: Buffer, rotation: Value, size: Value) -> None:
        """Overwrite the block's first `size` scores, a vector of keys at a time."""
        kernel, lanes = self.kernel, self.lanes
        with kernel.loop(0, size, lanes) as keys:
            wanted = kernel.table(range(lanes), "i32").below((size - keys.index).to("i32"))
            for h, scores in enumerate(self._products(rows.after(keys.index), rotation, 0, lanes)):
                at = keys.index + h * BLOCK
                self.scores.store(at, wanted.select(scores, self.scores.load(at, lanes)))

    def _products(self, rows: Buffer, rotation: Value, first_key: int, keys: int) -> list[Value]:
        """Return for each head a vector of `lanes / keys` partial sums per key. Halving shares the horizontal adds."""
        dim, lanes = self.heads.dim, self.lanes
        if keys > 1:
            halves = [self._products(rows, rotation, first_key + i, keys // 2) for i in (0, keys // 2)]
            return [_add_neighbours(low, high, keys > _QUAD) for low, high in zip(*halves, strict=True)]
        row = rows.load(first_key)
        sums = [self.kernel.constant(0, "f32", lanes)] * self.group
        self.prefetch(row, True, 0, dim)
        for d in range(0, dim, lanes):
            key = self.load(row, False, d, lanes)
            queries = [self.queries.load((rotation * self.group + h) * dim + d, lanes) for h in range(self.group)]
            sums = [key.fma(query, each) for query, each in zip(queries, sums, strict=True)]
        return sums

    def _softmax(self, scores: Buffer, part: Buffer) -> Value:
        """Turn a head's scores into weights. Return the factor by which the partition's earlier sums must shrink."""
        dim, values = self.heads.dim, scores.load(0, BLOCK)
        before = part.load(dim + _EXTRA - 1)
        peak = before.max(values.largest())
        weights = (values - peak).exp2()
        scores.store(0, weights)
        part.store(dim + _EXTRA - 1, peak)
        decay = (before - peak).exp2()
        part.store(dim, part.load(dim, self.lanes).fma(decay, total(weights.split(BLOCK // self.lanes))))
        return decay

    def _add_values(self, rows: Buffer, coming: Value, size: Value, parts: list[Buffer], decays: list[Value]) -> None:
        """Add the block's weighted values to the running sums, as many columns at a time as the registers hold."""
        kernel, dim = self.kernel, self.heads.dim
        width = self.lanes * largest_divisor(dim // self.lanes, (self.isa.registers - 4) // self.group)
        with kernel.loop(0, dim, width) as column:
            sums = [part.load(column.index, width) * decay for part, decay in zip(parts, decays, strict=True)]
            with kernel.loop(0, size, carry=sums) as key:
                self.prefetch(self.key_rows.load(coming + key.index), False, column.index, width)
                value = self.load(rows.load(key.index), True, column.index, width)
                weights = (self.scores.load(key.index + h * BLOCK) for h in range(self.group))
                key.carried = [value.fma(weight, each) for weight, each in zip(weights, key.carried, strict=True)]
            for part, each in zip(parts, key.carried, strict=True):
                part.store(column.index, each)


def _add_neighbours(low: Value, high: Value, in_quads: bool) -> Value:
    """Add neighbouring quads, `low`'s and then `high`'s. Or do the same with neighbouring lanes, within each quad."""
    lanes, quad = low.lanes, min(_QUAD, low.lanes)
    step = quad if in_quads else 1
    if in_quads:
        picks = [lane // quad * 2 * quad + lane % quad for lane in range(lanes)]
    else:
        picks = [lane // quad * quad + 2 * lane % quad + 2 * (lane % quad) // quad * lanes for lane in range(lanes)]
    return low.shuffle(picks, high) + low.shuffle([each + step for each in picks], high)
