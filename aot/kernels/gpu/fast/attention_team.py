"""A team of threads that attends for a few queries. Each thread holds some columns of every row, in registers.

The team reads a key or a value as one run of 16-byte loads, which serves all of its queries, and adds up each score
by shuffles. Scores are in units of `ln 2`, for `exp2`. In int8 a load has 8 bytes, so a team is as in f16.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from typing import NamedTuple

from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.workgroup import QUAD, THREADS
from aot.kernels.heads import MASKED, AttentionOperands, AttentionSpec, packed_word, to_int8, unpacked_word
from aot.kernels.vectors import LOG2_E, Buffer, Value, joined, largest_divisor, total, vector_of
from runtime.format.manifest import Column

Row = list[Value]  # A thread's columns of a query, a key or a value, in f32 quads.
Places = list[tuple[Buffer, Value]]

_MAX_COLUMNS = 64  # Of all its queries, that a thread holds. It has as many sums.
_USUAL_QUERIES = 4
_WIDE_HEAD = 256
_SHARED_BYTES = 30 * 1024


class TeamShape(NamedTuple):
    size: int  # In threads.
    loads: int  # That a thread needs for a row of the cache,
    quads: int  # and the quads in each.
    heads: int  # Its queries are of so many heads, which share their keys,
    tokens: int  # for so many tokens.
    keys: int  # That it loads at once.
    teams: int  # In a workgroup.

    @property
    def queries(self) -> int:
        return self.heads * self.tokens


def team_shape(isa: GpuIsa, spec: AttentionSpec, has_tiles: bool) -> TeamShape | None:
    """Return how teams attend, or None if the heads' width does not divide among their threads."""
    dim, group, per_load = spec.heads.dim, spec.heads.queries // spec.heads.keys, 4 if spec.cache_type == "f32" else 8
    size = math.gcd(dim // per_load, isa.subgroup)
    if dim % (2 * QUAD) or spec.heads.rotated % (2 * QUAD) or (columns := dim // size) > _MAX_COLUMNS:
        return None
    if columns > _MAX_COLUMNS // 2 and dim > _WIDE_HEAD:  # A driver takes many minutes to compile that.
        return None
    room = _MAX_COLUMNS // columns
    heads = largest_divisor(group, min(room, _USUAL_QUERIES))
    heads = group if heads == 1 and group <= min(room, 2 * _USUAL_QUERIES) else heads
    tokens = max(min(room, _USUAL_QUERIES) // heads, 1) if has_tiles else 1
    teams = THREADS // size
    while teams * heads * tokens * (dim + 2) * 4 > _SHARED_BYTES:
        teams //= 2
    keys = max(min(32 // columns, 4 if heads <= _USUAL_QUERIES else 2), 1)  # As many as the registers hold.
    return TeamShape(size, columns // per_load, per_load // QUAD, heads, tokens, keys, teams)


class Softmax(NamedTuple):
    """An online softmax over the keys that one query has seen."""

    peak: Value
    weight: Value
    sums: Row


class Team:
    """Declares attention's first operands. Every thread of a subgroup must reach `query`, `new_rows` and `score`."""

    def __init__(self, kernel: SubgroupKernel, spec: AttentionSpec, shape: TeamShape, writes: bool) -> None:
        self._kernel, self._shape, self._heads, self._cache_type = kernel, shape, spec.heads, spec.cache_type
        self.operands = AttentionOperands(kernel, spec, writes, unit=("i32", 2 if spec.is_int8 else QUAD), lanes=QUAD)
        self.number, self.lane = kernel.thread // shape.size, kernel.thread % shape.size
        self._loads = [self.lane + i * shape.size for i in range(shape.loads)]
        self.quads = [each * shape.quads + i for each in self._loads for i in range(shape.quads)]  # Its own, of a row.

    def _head(self, token: Value, head: Value) -> Row:
        start = self.operands.head_start(token, head) // QUAD
        return [self.operands.qkv.load(start + each) for each in self.quads]

    def _rotated(self, token: Value, head: Value, rotation: Value) -> Row:
        """Return a head of qkv after any norm, rotated to the token's position (rotation 0) or to its rank (1)."""
        operands, dim, half = self.operands, self._heads.dim, self._heads.rotated // (2 * QUAD)
        partners = [(each + half) % (2 * half) for each in self.quads]
        own, start = self._head(token, head), operands.head_start(token, head) // QUAD
        others = [operands.qkv.load(start + each) for each in partners]
        if operands.norm_weight:
            factor = self.score(own, own).inverse_rms(dim, self._heads.norm_epsilon)
            weight = operands.norm_weight.after(operands.norm_start(token, head) // QUAD)
            own = [each * factor * weight.load(at) for each, at in zip(own, self.quads, strict=True)]
            others = [each * factor * weight.load(at) for each, at in zip(others, partners, strict=True)]
        angles, row = operands.rotations.after((token * 2 + rotation) * (2 * half)), []
        for at, a, b in zip(self.quads, own, others, strict=True):
            sign = at.below(half).select(self._kernel.constant(-1, "f32"), 1)
            turned = a.fma(angles.load(at % half), b * angles.load(at % half + half) * sign)
            row.append(at.below(2 * half).select(turned, a) if self._heads.unrotated else turned)
        if operands.smoothing:
            factors = operands.smoothing.after(head * (dim // QUAD))
            return [each * factors.load(at) for each, at in zip(row, self.quads, strict=True)]
        return row

    def query(self, token: Value, head: Value, is_for_sinks: Value) -> Row:
        row = self._rotated(token, head, is_for_sinks.select(self._kernel.index(1), 0))
        scale = self.operands.query_scale(token, LOG2_E)
        return [each * scale for each in row]

    def new_rows(self, token: Value, head: Value) -> tuple[list[Value], list[Value]]:
        """Return a token's key and value for one key head, as the cache stores them."""
        key = self._rotated(token, head + self._heads.queries, self._kernel.index(0))
        value = self._head(token, head + self._heads.first_value)
        if self._heads.value_norm:
            factor = self.score(value, value).inverse_rms(self._heads.dim, self._heads.norm_epsilon)
            value = [each * factor for each in value]
        return self._packed(key), self._packed(value)

    def write(self, token: Value, head: Value, key: list[Value], value: list[Value]) -> None:
        key_places, value_places = self.places(self.operands.field(token, Column.WRITE_SLOT).to("i32"), head)
        for (buffer, at), each in zip(key_places + value_places, key + value, strict=True):
            with self._kernel.when(self.lane.equals(0)) if buffer is self.operands.scales else nullcontext():
                buffer.store(at, each)

    def score(self, query: Row, key: Row) -> Value:
        pairs = [pair for a, b in zip(query, key, strict=True) for pair in zip(a.scalars(), b.scalars(), strict=True)]
        part = reduce(lambda before, pair: pair[0].fma(pair[1], before), pairs[1:], pairs[0][0] * pairs[0][1])
        return self._kernel.team_sum(part, self._shape.size)

    def places(self, slot: Value, head: Value) -> tuple[Places, Places]:
        """Return where this thread's parts of a slot's key and of its value are in the cache, and then any scale."""
        operands, per_row = self.operands, self._shape.size * self._shape.loads
        row = operands.key_row(slot, head.to("i32"))
        start = operands.row_start(row, per_row).to("index")
        keys = [(operands.cache, start + each) for each in self._loads]
        values = [(cache, at + operands.key_to_value(per_row)) for cache, at in keys]
        if scales := operands.scales:
            keys.append((scales, operands.scale_place(row, False)))
            values.append((scales, operands.scale_place(row, True)))
        return keys, values

    def unpacked(self, stored: Sequence[Value]) -> Row:
        if self.operands.scales:
            return [unpacked_word(word, stored[-1]) for each in stored[:-1] for word in each.scalars()]
        halves = (quad for each in stored for quad in (each.split(2) if self._shape.quads == 2 else [each]))
        return [each.view(self._cache_type).to("f32") for each in halves]

    def _packed(self, row: Row) -> list[Value]:
        count = self._shape.quads
        if not self.operands.scales:
            words = [each.to(self._cache_type).view("i32") for each in row]
            return [joined(words[at : at + count]) for at in range(0, len(words), count)]
        own = reduce(Value.max, (number.apply("math.absf") for each in row for number in each.scalars()))
        peak = self._kernel.across_team(own, self._shape.size, Value.max)
        codes, scales = zip(*(to_int8(each, peak) for each in row), strict=True)
        words = [packed_word(each.scalars()) for each in codes]
        return [*(vector_of(words[at : at + count]) for at in range(0, len(words), count)), scales[0]]

    def empty(self) -> Softmax:
        zero = self._kernel.constant(0, "f32")
        return Softmax(zero.like(MASKED), zero, [zero.splat(QUAD)] * len(self.quads))

    def add(self, softmaxes: list[Softmax], scores: list[list[Value]], values: list[list[Value]]) -> list[Softmax]:
        """Add keys, given each query's scores and the stored values. One value at a time is unpacked, for all queries.

        What masked keys leave in an empty softmax decays to nothing when a real score comes.
        """
        added, shares = [], []
        for softmax, own in zip(softmaxes, scores, strict=True):
            peak = reduce(Value.max, own, softmax.peak)
            decay, *each = (self._kernel.isa.exp2(score - peak) for score in (softmax.peak, *own))
            added.append(Softmax(peak, softmax.weight.fma(decay, total(each)), [x * decay for x in softmax.sums]))
            shares.append(each)
        for key, stored in enumerate(values):
            value = self.unpacked(stored)
            for (_, _, sums), each in zip(added, shares, strict=True):
                sums[:] = [quad.fma(each[key], before) for quad, before in zip(value, sums, strict=True)]
        return added


def flattened(softmaxes: Sequence[Softmax]) -> list[Value]:
    """Return the values that a loop carries."""
    return [value for each in softmaxes for value in (each.peak, each.weight, *each.sums)]


def restored(values: Sequence[Value], count: int) -> list[Softmax]:
    size = len(values) // count
    return [Softmax(values[at], values[at + 1], list(values[at + 2 : at + size])) for at in range(0, len(values), size)]
