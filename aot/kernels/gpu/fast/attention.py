"""Attention by the teams of `attention_team.py`, in two arrangements that share their loop over the keys.

*Split*, for one token or a few: each token's keys are dealt out by rank to several workgroups and to their teams, and
`merge` joins the workgroups' softmaxes. One more workgroup attends to just the token's own key, so in a step of one
token it can write that to the cache too. A draft token adds in the order of a decoded one, and gets the same bits.

*Tiled*, for a prompt: a workgroup takes a run of one sequence's tokens, and its teams read the same keys for different
ones. If the run is too short to occupy them, they divide its keys too.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import NamedTuple

from aot.kernels.dispatch import Function
from aot.kernels.gpu.fast.attention_team import Softmax, Team, TeamShape, flattened, restored
from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.workgroup import QUAD
from aot.kernels.heads import MASKED, AttentionSpec, SinkLogits, VisibleSlots
from aot.kernels.vectors import Buffer, Index, Value, total, vector_of
from runtime.format.manifest import Column

Span = tuple[Value, Value]  # The first, and the one after the last: of ranks, or of places in `read_slots`.

_PARTS = 3  # Of what a token reads: its sinks, the rest of its first span, and its tail.
_NOWHERE = 2**31 - 1


@cache
def write(isa: GpuIsa, spec: AttentionSpec, shape: TeamShape) -> Function:
    """`(inputs, cache) -> cache`, with a team for each key head of each token."""
    kernel = SubgroupKernel(isa, shape.teams * shape.size)
    team = Team(kernel, spec, shape, writes=True)
    column, token, _ = kernel.workgroup(-(-spec.heads.keys // shape.teams), spec.tokens)
    head = column * shape.teams + team.number
    stored = team.new_rows(token, head.min(spec.heads.keys - 1))
    with kernel.when(head.below(spec.heads.keys)):
        team.write(token, head, *stored)
    return kernel.finish("write_cache")


def key_splits(spec: AttentionSpec, shape: TeamShape) -> int:
    """Return how many workgroups share a token's keys: enough for a few hundred in all, at the usual shapes."""
    return 16 if spec.heads.queries // shape.heads >= 16 else 32


@cache
def split(isa: GpuIsa, spec: AttentionSpec, shape: TeamShape) -> Function:
    """`(inputs, cache, read_slots) -> the cache if written, stats, sums`.

    `stats` has each query's peak score and total weight in each workgroup. Where that is 0, sums are not written.
    """
    heads, splits = spec.heads, key_splits(spec, shape)
    attention, count = _Attention(isa, spec, shape, writes=spec.tokens == 1 and heads.writes), splits + 1
    kernel, team = attention.kernel, attention.team
    stats = kernel.output("f32", spec.tokens, heads.queries, count, 2, unit=("f32", 2))
    sums = kernel.output("f32", spec.tokens, heads.queries, count, heads.dim, unit=("f32", QUAD))
    column, token, _ = kernel.workgroup(heads.queries // shape.heads * count, spec.tokens)
    number, first_head = column % count, column // count * shape.heads
    visible, skipped = VisibleSlots(team.operands, token), number * (shape.teams * shape.keys)
    own = visible.count - int(heads.writes)  # A layer that has no keys finds the token's own in the cache too.
    sinks = visible.sinks.min(own)
    is_own = number.equals(splits if heads.writes else count)
    has_keys = skipped.below(sinks.max(own - sinks)) & number.below(splits)
    first = (token * heads.queries + first_head) * count + number

    with kernel.when(has_keys | is_own):
        with kernel.when(has_keys, flattened([team.empty()] * shape.queries)) as state:
            reading = _Reading([(skipped, sinks), (sinks + skipped, own)], team.number, shape.teams, splits)
            state.carried = attention.attend([token], first_head, reading, visible.to("i32").place)
        if heads.writes:
            with kernel.when(is_own, state.carried) as state:
                state.carried = attention.attend_to_itself(token, first_head, own.below(visible.sinks))
        attention.share(state.carried)
        with kernel.spread(shape.heads * heads.dim // QUAD) as each:
            head, quad = each.index // (heads.dim // QUAD), each.index % (heads.dim // QUAD)
            peak, weight, (value,) = attention.merged(head, quad, 0, shape.teams)
            sums.store((first + head * count) * (heads.dim // QUAD) + quad, value)
            with kernel.when(quad.equals(0)):
                stats.store(first + head * count, vector_of([peak, weight]))
    with kernel.spread((has_keys | is_own).select(kernel.index(0), shape.heads)) as each:
        stats.store(first + each.index * count, kernel.table([MASKED, 0], "f32"))
    return kernel.finish("attend")


@cache
def merge(isa: GpuIsa, spec: AttentionSpec, shape: TeamShape) -> Function:
    """`(stats, sums, any sink logits) -> out`, with a workgroup for each head of each token. No load waits."""
    kernel, heads, count = SubgroupKernel(isa), spec.heads, key_splits(spec, shape) + 1
    stats = kernel.input("f32", spec.tokens, heads.queries, count, 2, unit=("f32", 2))
    sums = kernel.input("f32", spec.tokens, heads.queries, count, heads.dim)
    sink_logits, out = SinkLogits(kernel, spec, isa.exp2), kernel.output("f32", spec.tokens, heads.out_width)
    head, token, _ = kernel.workgroup(heads.queries, spec.tokens)
    first = (token * heads.queries + head) * count
    with kernel.spread(heads.dim) as column:
        peaks, weights = zip(*(stats.load(first + i).scalars() for i in range(count)), strict=True)
        values = [sums.load(first * heads.dim + column.index + i * heads.dim) for i in range(count)]
        values = [weight.is_not_zero().select(each, 0) for weight, each in zip(weights, values, strict=True)]
        top = reduce(Value.max, peaks)
        decays = [isa.exp2(each - top) for each in peaks]
        value, weight = (total([a * b for a, b in zip(each, decays, strict=True)]) for each in (values, weights))
        weight = sink_logits.added(weight, top, [token], head)
        out.store(token * heads.out_width + head * heads.dim + column.index, value / weight)
    _pad(kernel, spec, out, token, 1, head)
    return kernel.finish("merge")


@cache
def tiled(isa: GpuIsa, spec: AttentionSpec, shape: TeamShape) -> Function:
    """`(inputs, cache, read_slots, any sink logits) -> out`.

    The grid has a row for every token, but only the first of a run does any work.
    """
    attention, heads = _Attention(isa, spec, shape, writes=False), spec.heads
    kernel, team, quads = attention.kernel, attention.team, heads.dim // QUAD
    sink_logits = SinkLogits(kernel, spec, isa.exp2)
    out = kernel.output("f32", spec.tokens, heads.out_width, unit=("f32", QUAD))
    column, token, _ = kernel.workgroup(heads.queries // shape.heads, spec.tokens)
    first_head, most = column * shape.heads, shape.teams * shape.tokens
    with kernel.when((token % most).equals(0) | attention.starts_run(token)):
        count, hulls = attention.run(token, (token + most - token % most).min(kernel.size(spec.tokens)))
        sharers = kernel.index(shape.teams) // ((count + (shape.tokens - 1)) // shape.tokens)
        tokens = [token + (team.number // sharers * shape.tokens + i).min(count - 1) for i in range(shape.tokens)]
        spans = [[(low.to("i32"), high.to("i32")) for low, high in attention.spans(each)] for each in tokens]
        reading = _Reading(hulls, team.number % sharers, sharers, visible=spans)
        attention.share(attention.attend(tokens, first_head, reading))
        with kernel.spread(count * (shape.heads * quads)) as each:
            place, head, quad = (
                each.index // (shape.heads * quads),
                each.index // quads % shape.heads,
                each.index % quads,
            )
            query = place % shape.tokens * shape.heads + head
            peak, weight, (value,) = attention.merged(query, quad, place // shape.tokens * sharers, sharers)
            weight = sink_logits.added(weight, peak, [token + place], first_head + head)
            out.store((token + place) * (heads.out_width // QUAD) + (first_head + head) * quads + quad, value / weight)
        _pad(kernel, spec, out, token, count, column)
    return kernel.finish("attend_tiles")


def _pad(kernel: SubgroupKernel, spec: AttentionSpec, out: Buffer, token: Value, count: Index, column: Value) -> None:
    """Have the grid's first column zero what follows the last head, for `count` tokens."""
    heads, lanes = spec.heads, out.lanes or 1
    if padding := (heads.out_width - heads.queries * heads.dim) // lanes:
        with kernel.spread(column.equals(0).select(kernel.index(count * padding), 0)) as each:
            end = (token + each.index // padding + 1) * (heads.out_width // lanes)
            out.store(end - padding + each.index % padding, kernel.constant(0, "f32", out.lanes))


class _Reading(NamedTuple):
    """Which keys a team reads: its turns in every `skip`th block of each part, in which `sharers` teams take turns."""

    parts: list[Span]  # The sinks come first.
    turn: Value
    sharers: Index
    skip: int = 1
    visible: list[list[Span]] | None = None  # What each token sees of each part, if not all.


class _Attention:
    def __init__(self, isa: GpuIsa, spec: AttentionSpec, shape: TeamShape, writes: bool) -> None:
        self.kernel = kernel = SubgroupKernel(isa, shape.teams * shape.size)
        self.team, self._shape, self._heads = Team(kernel, spec, shape, writes), shape, spec.heads
        self._writes, self._field = writes, self.team.operands.field
        self._read_slots = kernel.input("i32", "slots_read")
        self._stats = kernel.shared("f32", shape.teams * shape.queries, 2)
        self._sums = kernel.shared("f32", shape.teams * shape.queries * spec.heads.dim // QUAD, QUAD)

    def spans(self, token: Value) -> list[Span]:
        """Return the places of each part of what a token reads."""
        columns = (Column.START, Column.LENGTH, Column.TAIL_START, Column.TAIL_LENGTH, Column.SINKS)
        start, length, tail, tail_length, sinks = (self._field(token, each) for each in columns)
        return [(start, start + sinks), (start + sinks, start + length), (tail, tail + tail_length)]

    def starts_run(self, token: Value) -> Value:
        """Whether the token's first span begins outside the last token's, as another sequence's does."""
        before = token.max(1) - 1
        start, last_start = self._field(token, Column.START), self._field(before, Column.START)
        return start.below(last_start) | (last_start + self._field(before, Column.LENGTH)).below(start + 1)

    def run(self, first: Value, limit: Value) -> tuple[Value, list[Span]]:
        """Return the length of the run that starts at this token, and for each part a span that covers all of its."""
        kernel = self.kernel
        with kernel.loop(first, limit, carry=[first, *[kernel.index(_NOWHERE), kernel.index(0)] * _PARTS]) as each:
            end, *bounds = each.carried
            is_new = self.starts_run(each.index) & first.below(each.index)
            is_in = is_new.select(limit, each.index).equals(end)
            each.carried = [is_in.select(end + 1, end)]
            for (start, stop), low, high in zip(self.spans(each.index), bounds[::2], bounds[1::2], strict=True):
                counts = is_in & start.below(stop)
                each.carried += [counts.select(low.min(start), low), counts.select(high.max(stop), high)]
        end, *bounds = each.carried
        return end - first, list(zip(bounds[::2], bounds[1::2], strict=True))

    def attend(
        self, tokens: list[Value], first_head: Value, reading: _Reading, place: Callable[[Value], Value] = lambda at: at
    ) -> list[Value]:
        """Return the team's softmaxes, flattened. `place` finds one of the reading's keys in `read_slots`."""
        kernel, team, shape, (parts, turn, sharers, skip, visible) = self.kernel, self.team, self._shape, reading
        key_head, step = first_head // (self._heads.queries // self._heads.keys), sharers * (shape.keys * skip)

        def slot(key: Value) -> Value:
            return self._read_slots.load(place(key.min(last)).to("index"))

        with kernel.loop(0, len(parts), carry=flattened([team.empty()] * shape.queries)) as part:
            start, end = _part(parts, part.index)
            with kernel.when(start.below(end), part.carried) as state:
                # In 32 bits, which an index is not, these take half the registers and instructions.
                offsets, last = [(turn + sharers * i).to("i32") for i in range(shape.keys)], end.to("i32") - 1
                slots = [slot(start.to("i32") + each) for each in offsets]
                # Adding what is always 0 keeps the queries' addresses out of the registers until they are needed.
                rows = [each + start.min(0) for each in tokens]
                for_sinks = part.index.equals(0)
                queries = [team.query(each, first_head + i, for_sinks) for each in rows for i in range(shape.heads)]
                spans = [_part(each, part.index) for each in visible] if visible else [(start, end)]
                seen = [(low.to("i32"), (high - low).to("i32")) for low, high in spans]
                with kernel.loop(start, end, step, state.carried + slots) as block:
                    keys = [block.index.to("i32") + each for each in offsets]
                    masks = [[(each - low).is_within(length) for each in keys] for low, length in seen]
                    softmaxes, slots = block.carried[: -shape.keys], block.carried[-shape.keys :]
                    ahead = [slot(each + kernel.index(step).to("i32")) for each in keys]
                    block.carried = self._add_keys(softmaxes, queries, masks, slots, key_head) + ahead
                state.carried = block.carried[: -shape.keys]
            part.carried = state.carried
        return part.carried

    def _add_keys(
        self, state: list[Value], queries: list[list[Value]], masks: list[list[Value]], slots: list[Value], head: Value
    ) -> list[Value]:
        team, scores = self.team, [list[Value]() for _ in queries]
        stored = [[[buffer.load(at) for buffer, at in row] for row in team.places(slot, head)] for slot in slots]
        for number, (key, _) in enumerate(stored):
            row = team.unpacked(key)
            for at, query in enumerate(queries):
                scores[at].append(masks[at // self._shape.heads][number].select(team.score(query, row), MASKED))
        return flattened(team.add(restored(state, len(queries)), scores, [value for _, value in stored]))

    def attend_to_itself(self, token: Value, first_head: Value, is_sink: Value) -> list[Value]:
        """Return softmaxes over the token's own key alone, which count for the first team only."""
        team, group, is_first = self.team, self._heads.queries // self._heads.keys, self.team.number.equals(0)
        key, value = team.new_rows(token, first_head // group)
        if self._writes:
            with self.kernel.when(is_first & (first_head % group).equals(0)):
                team.write(token, first_head // group, key, value)
        queries = [team.query(token, first_head + i, is_sink) for i in range(self._shape.heads)]
        scores = [is_first.select(team.score(each, team.unpacked(key)), MASKED) for each in queries]
        return flattened([Softmax(each, each.like(1), team.unpacked(value)) for each in scores])

    def share(self, state: list[Value]) -> None:
        """Put the team's softmaxes in shared memory. Every thread must reach it."""
        team, count = self.team, self._shape.queries
        for query, (peak, weight, sums) in enumerate(restored(state, count)):
            with self.kernel.when(team.lane.equals(0)):
                self._stats.store(team.number * count + query, vector_of([peak, weight]))
            for at, quad in zip(team.quads, sums, strict=True):
                self._sums.store((team.number * count + query) * (self._heads.dim // QUAD) + at, quad)
        self.kernel.barrier()

    def merged(self, query: Value, quad: Value, first_team: Index, teams: Index) -> Softmax:
        """Join some teams' softmaxes for one of their queries. Of the sums, return one quad."""
        kernel, count, (peak, weight, sums) = self.kernel, self._shape.queries, self.team.empty()
        first = query + first_team * count
        with kernel.loop(0, teams, carry=[peak]) as each:
            each.carried = [each.carried[0].max(self._stats.load(first + each.index * count).lane(0))]
        (peak,) = each.carried
        with kernel.loop(0, teams, carry=[weight, sums[0]]) as each:
            at = first + each.index * count
            own_peak, own_weight = self._stats.load(at).scalars()
            terms = zip((own_weight, self._sums.load(at * (self._heads.dim // QUAD) + quad)), each.carried, strict=True)
            decay = kernel.isa.exp2(own_peak - peak)
            each.carried = [term.fma(decay, before) for term, before in terms]
        return Softmax(peak, each.carried[0], each.carried[1:])


def _part(spans: list[Span], number: Value) -> Span:
    start, end = spans[0]
    for at, (low, high) in enumerate(spans[1:], 1):
        start, end = number.equals(at).select(low, start), number.equals(at).select(high, end)
    return start, end
