"""GPU attention over scattered cache slots, with a workgroup for each head of each token.

It reads keys and values where they lie in the cache, so a token costs what it reads and nothing is gathered or masked.
For a block of slots, each thread first scores one key. Then groups of threads take turns over the values, a thread for
each few columns, and each group keeps its own online softmax. The groups' results are merged at the end.
"""

import math
from functools import cache

from aot.kernels.dispatch import Function
from aot.kernels.gpu.workgroup import QUAD, THREADS, GpuKernel
from aot.kernels.heads import (
    MASKED,
    AttentionOperands,
    AttentionSpec,
    SinkLogits,
    VisibleSlots,
    packed_word,
    to_int8,
    unpacked_word,
)
from aot.kernels.vectors import LOG2_E, Buffer, Index, Value


@cache
def write(spec: AttentionSpec) -> Function:
    """`(inputs, cache) -> cache`, with rotated keys and values written in place."""
    kernel, heads = GpuKernel(), spec.heads
    operands = AttentionOperands(kernel, spec, writes=True)
    head, token, _ = kernel.workgroup(heads.keys, spec.tokens)
    row, value = operands.new_key_row(token, head), operands.head_start(token, head + heads.first_value)
    if spec.is_int8:
        out, to_value = kernel.shared("f32", 2 * heads.dim), heads.dim
    else:
        out, to_value = operands.cache.after(row * heads.dim), operands.key_to_value(heads.dim)
    _rotate(operands, token, head + heads.queries, 0, out, 0)
    with kernel.spread(heads.dim) as column:
        number = operands.qkv.load(value + column.index)
        number = number * _inverse_rms(operands, value) if heads.value_norm else number
        out.store(column.index + to_value, number.to(out.element))
    if spec.is_int8:
        kernel.barrier()
        for is_value in (False, True):
            _write_int8(operands, out.after(kernel.index(is_value * heads.dim)), row, is_value)
    return kernel.finish("write_cache")


def _write_int8(operands: AttentionOperands, numbers: Buffer, row: Value, is_value: bool) -> None:
    kernel, words = operands.kernel, operands.heads.dim // QUAD
    assert operands.scales
    with kernel.spread(words) as word:
        with kernel.loop(0, operands.heads.dim, carry=[kernel.constant(0, "f32")]) as peak:
            peak.carried = [peak.carried[0].max(numbers.load(peak.index).apply("math.absf"))]
        codes, scales = zip(
            *(to_int8(numbers.load(word.index * QUAD + i), *peak.carried) for i in range(QUAD)), strict=True
        )
        start = operands.row_start(row, words) + is_value * operands.key_to_value(words)
        operands.cache.store(start + word.index, packed_word(codes))
        with kernel.when(word.index.equals(0)):
            operands.scales.store(operands.scale_place(row, is_value), scales[0])


@cache
def attend(spec: AttentionSpec) -> Function:
    """`(inputs, cache, read_slots, any sink logits) -> out`."""
    return _GpuAttention(spec).kernel.finish("attend")


def _inverse_rms(operands: AttentionOperands, start: Value) -> Value:
    kernel, heads = operands.kernel, operands.heads
    with kernel.loop(start, start + heads.dim, carry=[kernel.constant(0, "f32")]) as squares:
        value = operands.qkv.load(squares.index)
        squares.carried = [value.fma(value, squares.carried[0])]
    return squares.carried[0].inverse_rms(heads.dim, heads.norm_epsilon)


def _rotate(operands: AttentionOperands, token: Value, head: Value, rotation: int, out: Buffer, at: Index) -> None:
    """Store head number `head` of qkv, rotated to the token's position (rotation 0) or its rank (1)."""
    kernel, dim, half = operands.kernel, operands.heads.dim, operands.heads.rotated // 2
    start, angles = operands.head_start(token, head), operands.rotations.after((token * 2 + rotation) * (2 * half))
    with kernel.spread(dim // 2) as pair:
        is_turned = pair.index.below(half)  # The other pairs are of the numbers that follow, and keep their values.
        columns = [is_turned.select(pair.index + a, pair.index + b) for a, b in [(0, half), (half, dim // 2)]]
        a, b = (operands.qkv.load(start + each) for each in columns)
        if operands.norm_weight:
            factor = _inverse_rms(operands, start)
            norm_weight = [operands.norm_weight.load(operands.norm_start(token, head) + each) for each in columns]
            a, b = a * factor * norm_weight[0], b * factor * norm_weight[1]
        cos, sin = (is_turned.select(angles.load(pair.index % half + i * half), 1 - i) for i in (0, 1))
        for column, value in zip(columns, (a * cos - b * sin, b * cos + a * sin), strict=True):
            value = value * operands.smoothing.load(head * dim + column) if operands.smoothing else value
            out.store(column + at, value.to(out.element))


class _GpuAttention:
    def __init__(self, spec: AttentionSpec) -> None:
        heads, tokens = spec.heads, spec.tokens
        self.kernel = kernel = GpuKernel()
        self.heads, self.lanes = heads, math.gcd(QUAD, heads.dim)
        self.group_size = heads.dim // self.lanes  # Threads in a group, and vectors in a row of the cache.
        self.groups = THREADS // self.group_size
        unit = None if spec.is_int8 else (spec.cache_type, self.lanes)
        self.operands = AttentionOperands(kernel, spec, writes=False, unit=unit)
        self.read_slots = kernel.input("i32", "slots_read")
        self.sink_logits = SinkLogits(kernel, spec, lambda power: kernel.exp(power * (1 / LOG2_E)))
        self.out = kernel.output("f32", tokens, heads.out_width)
        self.queries = kernel.shared("f32", 2 * heads.dim)
        self.scores, self.key_rows = kernel.shared("f32", THREADS), kernel.shared("i32", THREADS)
        self.head, self.token, _ = kernel.workgroup(heads.queries, tokens)

        for rotation in (0, 1):
            _rotate(self.operands, self.token, self.head, rotation, self.queries, rotation * heads.dim)
        visible = VisibleSlots(self.operands, self.token)
        zero = kernel.constant(0, "f32")
        with kernel.loop(0, visible.count, THREADS, [zero.like(MASKED), zero, zero.splat(self.lanes)]) as block:
            size = (visible.count - block.index).min(THREADS)
            kernel.barrier()
            with kernel.spread(size) as key:
                self._score(visible, block.index + key.index)
            kernel.barrier()
            block.carried = self._add_values(size, block.carried)
        self._merge(*block.carried)

    def _load(self, row: Value, is_value: bool, part: Value) -> Value:
        """Return one thread's columns of a key, or of its value."""
        operands, size = self.operands, self.group_size
        stored = operands.cache.load(
            operands.row_start(row.to("index"), size) + part + is_value * operands.key_to_value(size)
        )
        if not operands.scales:
            return stored.to("f32")
        return unpacked_word(stored, operands.scales.load(operands.scale_place(row, is_value)))

    def _score(self, visible: VisibleSlots, rank: Value) -> None:
        kernel, heads = self.kernel, self.heads
        slot = self.read_slots.load(visible.place(rank))
        row = self.operands.key_row(slot, (self.head // (heads.queries // heads.keys)).to("i32"))
        query = rank.below(visible.sinks).select(kernel.index(heads.dim), 0)
        with kernel.loop(0, self.group_size, carry=[kernel.constant(0, "f32")]) as part:
            key = self._load(row, False, part.index)
            for i in range(self.lanes):
                part.carried = [key.lane(i).fma(self.queries.load(query + part.index * self.lanes + i), *part.carried)]
        self.scores.store(kernel.thread, part.carried[0] * self.operands.query_scale(self.token))
        self.key_rows.store(kernel.thread, row)

    def _add_values(self, size: Value, state: list[Value]) -> list[Value]:
        """Add this group's share of the block to its peak score, its total weight and its weighted values."""
        thread = self.kernel.thread
        with self.kernel.loop(thread // self.group_size, size, self.groups, state) as key:
            peak, weight, sums = key.carried
            score = self.scores.load(key.index)
            value = self._load(self.key_rows.load(key.index), True, thread % self.group_size)
            top = peak.max(score)
            decay, share = ((each - top).apply("math.exp") for each in (peak, score))
            key.carried = [top, weight.fma(decay, share), value.fma(share, sums * decay)]
        return key.carried

    def _merge(self, peak: Value, weight: Value, sums: Value) -> None:
        """Merge the groups' softmaxes. Threads past the last whole group repeated another's work, and are left out."""
        kernel, heads = self.kernel, self.heads
        peaks, weights, values = (kernel.shared("f32", THREADS * each) for each in (1, 1, self.lanes))
        peaks.store(kernel.thread, peak)
        weights.store(kernel.thread, weight)
        for i in range(self.lanes):
            values.store(kernel.thread * self.lanes + i, sums.lane(i))
        kernel.barrier()
        row, used = self.token * heads.out_width, heads.queries * heads.dim
        with kernel.spread(heads.dim) as column:
            with kernel.loop(0, self.groups, carry=[peak.like(MASKED)]) as group:
                group.carried = [group.carried[0].max(peaks.load(group.index * self.group_size))]
            top = group.carried[0]
            with kernel.loop(0, self.groups, carry=[top.like(0)] * 2) as group:
                decay = (peaks.load(group.index * self.group_size) - top).apply("math.exp")
                value = values.load(group.index * heads.dim + column.index)
                terms = zip((value, weights.load(group.index * self.group_size)), group.carried, strict=True)
                group.carried = [term.fma(decay, before) for term, before in terms]
            total = self.sink_logits.added(group.carried[1], top * LOG2_E, [self.token], self.head)
            self.out.store(row + self.head * heads.dim + column.index, group.carried[0] / total)
        if heads.out_width > used:
            with kernel.spread(heads.out_width - used) as column:
                self.out.store(row + used + column.index, peak.like(0))
