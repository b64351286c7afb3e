"""GPU attention over scattered cache slots, with a workgroup for each head of each token.

It reads keys and values where they lie in the cache, so a token costs what it reads and nothing is gathered or masked.
For a block of slots, each thread first scores one key. Then teams of threads take turns over the values, a thread for
each few columns, and each team keeps its own running softmax. The teams' results are merged at the end.
"""

import math
from functools import cache

from aot.kernels.dispatch import Dim, Function
from aot.kernels.gpu.workgroup import QUAD, THREADS, GpuKernel
from aot.kernels.heads import NEVER, Heads, Operands, Reading
from aot.kernels.vectors import Buffer, Index, Value
from runtime.format.manifest import PAGE


@cache
def write(heads: Heads, tokens: Dim, precision: str) -> Function:
    """`(qkv, rotations, table, gains if any, cache) -> cache`, with rotated keys and values written in place."""
    kernel = GpuKernel()
    layer = Operands(kernel, heads, tokens, precision, writes=True)
    head, token, _ = kernel.workgroup(heads.keys, tokens)
    key, value = layer.new_key_start(token, head), layer.head_start(token, head + heads.queries + heads.keys)
    _rotate(kernel, layer, token, head + heads.queries, 0, layer.cache, key)
    with kernel.spread(heads.dim) as column:
        layer.cache.store(key + layer.key_to_value + column.index, layer.qkv.load(value + column.index).to(precision))
    return kernel.finish("write_cache")


@cache
def attend(heads: Heads, tokens: Dim, precision: str) -> Function:
    """`(qkv, rotations, table, gains if any, cache, read_slots) -> mixed`."""
    return _Attention(heads, tokens, precision).kernel.finish("attend")


def _rotate(
    kernel: GpuKernel, layer: Operands, token: Value, head: Value, rotation: int, out: Buffer, out_start: Index
) -> None:
    """Store head number `head` of qkv, turned to the token's position (rotation 0) or its rank (1)."""
    dim, start = layer.heads.dim, layer.head_start(token, head)
    with kernel.spread(dim // 2) as pair:
        columns = (pair.index, pair.index + dim // 2)
        a, b = (layer.qkv.load(start + each) for each in columns)
        if layer.gains:
            with kernel.loop(start, start + dim, carry=[a.like(0)]) as squares:
                value = layer.qkv.load(squares.index)
                squares.carried = [value.fma(value, squares.carried[0])]
            factor = squares.carried[0].inverse_rms(dim, layer.heads.norm_epsilon)
            gains = [layer.gains.load(layer.gains_start(token, head) + each) for each in columns]
            a, b = a * factor * gains[0], b * factor * gains[1]
        cos, sin = (layer.rotations.load((token * 2 + rotation) * dim + each) for each in columns)
        for column, value in zip(columns, (a * cos - b * sin, b * cos + a * sin), strict=True):
            out.store(column + out_start, value.to(out.element))


class _Attention:
    def __init__(self, heads: Heads, tokens: Dim, precision: str) -> None:
        self.kernel = kernel = GpuKernel()
        self.heads, self.lanes = heads, math.gcd(QUAD, heads.dim)
        self.team = heads.dim // self.lanes  # Threads in a team, and vectors in a row of the cache.
        self.teams = THREADS // self.team
        self.layer = layer = Operands(kernel, heads, tokens, precision, writes=False, cache_lanes=self.lanes)
        self.read_slots = kernel.input("i32", "slots_read")
        self.mixed = kernel.output("f32", tokens, heads.out_width)
        self.queries = kernel.shared("f32", 2 * heads.dim)
        self.scores, self.key_rows = kernel.shared("f32", THREADS), kernel.shared("i32", THREADS)
        self.head, self.token, _ = kernel.workgroup(heads.queries, tokens)

        for rotation in (0, 1):
            _rotate(kernel, layer, self.token, self.head, rotation, self.queries, rotation * heads.dim)
        reading, zero = Reading(layer, self.token), kernel.constant(0, "f32")
        with kernel.loop(0, reading.count, THREADS, [zero.like(NEVER), zero, zero.splat(self.lanes)]) as block:
            size = (reading.count - block.index).min(THREADS)
            kernel.barrier()
            with kernel.spread(size) as key:
                self._score(reading, block.index + key.index)
            kernel.barrier()
            block.carried = self._mix(size, block.carried)
        self._merge(*block.carried)

    def _score(self, reading: Reading, rank: Value) -> None:
        kernel, heads = self.kernel, self.heads
        slot = self.read_slots.load(reading.place(rank))
        row = self.layer.key_row(slot, (self.head // (heads.queries // heads.keys)).to("i32"))
        query = rank.below(reading.sinks).select(kernel.index(heads.dim), 0)
        with kernel.loop(0, self.team, carry=[kernel.constant(0, "f32")]) as part:
            key = self.layer.cache.load(row.to("index") * self.team + part.index).to("f32")
            for i in range(self.lanes):
                part.carried = [key.lane(i).fma(self.queries.load(query + part.index * self.lanes + i), *part.carried)]
        self.scores.store(kernel.thread, part.carried[0] * heads.softmax_scale)
        self.key_rows.store(kernel.thread, row)

    def _mix(self, size: Value, state: list[Value]) -> list[Value]:
        """Add this team's share of the block to its peak score, its total weight and its weighted values."""
        thread = self.kernel.thread
        with self.kernel.loop(thread // self.team, size, self.teams, state) as key:
            (peak, weight, sums), score = key.carried, self.scores.load(key.index)
            row = self.key_rows.load(key.index).to("index") + self.heads.keys * PAGE
            value, top = self.layer.cache.load(row * self.team + thread % self.team).to("f32"), peak.max(score)
            decay, share = ((each - top).apply("math.exp") for each in (peak, score))
            key.carried = [top, weight.fma(decay, share), value.fma(share, sums * decay)]
        return key.carried

    def _merge(self, peak: Value, weight: Value, sums: Value) -> None:
        """Threads past the last whole team have repeated another's work, and are left out here."""
        kernel, heads = self.kernel, self.heads
        peaks, weights, values = (kernel.shared("f32", THREADS * each) for each in (1, 1, self.lanes))
        peaks.store(kernel.thread, peak)
        weights.store(kernel.thread, weight)
        for i in range(self.lanes):
            values.store(kernel.thread * self.lanes + i, sums.lane(i))
        kernel.barrier()
        row, used = self.token * heads.out_width, heads.queries * heads.dim
        with kernel.spread(heads.dim) as column:
            with kernel.loop(0, self.teams, carry=[peak.like(NEVER)]) as team:
                team.carried = [team.carried[0].max(peaks.load(team.index * self.team))]
            top = team.carried[0]
            with kernel.loop(0, self.teams, carry=[top.like(0)] * 2) as team:
                decay = (peaks.load(team.index * self.team) - top).apply("math.exp")
                parts = (values.load(team.index * heads.dim + column.index), weights.load(team.index * self.team))
                team.carried = [part.fma(decay, before) for part, before in zip(parts, team.carried, strict=True)]
            self.mixed.store(row + self.head * heads.dim + column.index, team.carried[0] / team.carried[1])
        if heads.out_width > used:
            with kernel.spread(heads.out_width - used) as column:
                self.mixed.store(row + used + column.index, peak.like(0))
