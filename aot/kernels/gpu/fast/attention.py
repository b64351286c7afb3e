"""Attention by the teams of `attention_team.py`, in two arrangements that share their loop over the keys.

*Split*, for one token or a few: each token's keys are dealt out to several workgroups and to their teams. `merge`
then joins the workgroups' softmaxes. For exactly one token, one more workgroup writes its key and value to the cache
and attends to just those, so nothing reads what the dispatch writes.

*Tiled*, for a prompt: a workgroup takes a run of one sequence's tokens, and its teams read the same keys for different
ones. If the run is too short to occupy them, they divide its keys too.
"""

from functools import cache, reduce

from aot.kernels.dispatch import Function
from aot.kernels.gpu.fast.attention_team import Softmax, Team, TeamShape, flattened, restored
from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.workgroup import QUAD
from aot.kernels.heads import MASKED, AttentionSpec
from aot.kernels.vectors import Buffer, Index, Value, total, vector_of
from runtime.format.manifest import Column

Span = tuple[Value, Value]  # Of `read_slots`: the first place, and the one after the last.

_PARTS = 3  # Of what a token reads: its sinks, the rest of its first span, and its tail.
_NOWHERE = 2**31 - 1


def key_splits(spec: AttentionSpec, shape: TeamShape) -> int:
    """Return how many workgroups share a token's keys: enough for a few hundred in all, at the usual shapes."""
    return 16 if spec.heads.queries // shape.heads >= 16 else 32


@cache
def split(isa: GpuIsa, spec: AttentionSpec, shape: TeamShape) -> Function:
    """`(qkv, rotations, metadata, any norm weight, cache, read_slots) -> the cache if written, stats, sums`.

    `stats` has each query's peak score and total weight in each workgroup. Where that is 0, sums are not written.
    """
    heads, is_decode, splits = spec.heads, spec.tokens == 1, key_splits(spec, shape)
    attention, count = _Attention(isa, spec, shape, writes=is_decode), splits + is_decode
    kernel, team = attention.kernel, attention.team
    stats = kernel.output("f32", spec.tokens, heads.queries, count, 2, unit=("f32", 2))
    sums = kernel.output("f32", spec.tokens, heads.queries, count, heads.dim, unit=("f32", QUAD))
    column, token, _ = kernel.workgroup(heads.queries // shape.heads * count, spec.tokens)
    number, first_head = column % count, column // count * shape.heads
    spans, block = attention.spans(token, leaves_last=is_decode), shape.teams * shape.keys
    longest = reduce(Value.max, (end - start for start, end in spans))
    is_own, has_keys = number.equals(splits), (number * block).below(longest) & number.below(splits)
    first = (token * heads.queries + first_head) * count + number

    with kernel.when(has_keys | is_own):
        with kernel.when(has_keys, flattened([team.empty()] * shape.queries)) as state:
            reading = [(start + number * block, end) for start, end in spans]
            state.carried = attention.attend([token], first_head, reading, None, team.number, shape.teams, splits)
        if is_decode:
            with kernel.when(is_own, state.carried) as state:
                state.carried = attention.attend_to_itself(token, first_head)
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
    """`(stats, sums) -> out`, with a workgroup for each head of each token. No load waits for another."""
    kernel, heads, count = SubgroupKernel(isa), spec.heads, key_splits(spec, shape) + (spec.tokens == 1)
    stats = kernel.input("f32", spec.tokens, heads.queries, count, 2, unit=("f32", 2))
    sums = kernel.input("f32", spec.tokens, heads.queries, count, heads.dim)
    out = kernel.output("f32", spec.tokens, heads.out_width)
    head, token, _ = kernel.workgroup(heads.queries, spec.tokens)
    first = (token * heads.queries + head) * count
    with kernel.spread(heads.dim) as column:
        peaks, weights = zip(*(stats.load(first + i).scalars() for i in range(count)), strict=True)
        values = [sums.load(first * heads.dim + column.index + i * heads.dim) for i in range(count)]
        values = [weight.is_not_zero().select(each, 0) for weight, each in zip(weights, values, strict=True)]
        top = reduce(Value.max, peaks)
        decays = [isa.exp2(each - top) for each in peaks]
        value, weight = (total([a * b for a, b in zip(each, decays, strict=True)]) for each in (values, weights))
        out.store(token * heads.out_width + head * heads.dim + column.index, value / weight)
    _pad(kernel, spec, out, token, 1, head)
    return kernel.finish("merge")


@cache
def tiled(isa: GpuIsa, spec: AttentionSpec, shape: TeamShape) -> Function:
    """`(qkv, rotations, metadata, any norm weight, cache, read_slots) -> out`.

    The grid has a row for every token, but only the first of a run does any work.
    """
    attention, heads = _Attention(isa, spec, shape, writes=False), spec.heads
    kernel, team, quads = attention.kernel, attention.team, heads.dim // QUAD
    out = kernel.output("f32", spec.tokens, heads.out_width, unit=("f32", QUAD))
    column, token, _ = kernel.workgroup(heads.queries // shape.heads, spec.tokens)
    first_head, most = column * shape.heads, shape.teams * shape.tokens
    with kernel.when((token % most).equals(0) | attention.starts_run(token)):
        count, hulls = attention.run(token, (token + most - token % most).min(kernel.size(spec.tokens)))
        sharers = kernel.index(shape.teams) // ((count + (shape.tokens - 1)) // shape.tokens)
        tokens = [token + (team.number // sharers * shape.tokens + i).min(count - 1) for i in range(shape.tokens)]
        spans = [attention.spans(each) for each in tokens]
        attention.share(attention.attend(tokens, first_head, hulls, spans, team.number % sharers, sharers, 1))
        with kernel.spread(count * (shape.heads * quads)) as each:
            place, head, quad = (
                each.index // (shape.heads * quads),
                each.index // quads % shape.heads,
                each.index % quads,
            )
            query = place % shape.tokens * shape.heads + head
            _, weight, (value,) = attention.merged(query, quad, place // shape.tokens * sharers, sharers)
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


class _Attention:
    def __init__(self, isa: GpuIsa, spec: AttentionSpec, shape: TeamShape, writes: bool) -> None:
        self.kernel = kernel = SubgroupKernel(isa, shape.teams * shape.size)
        self.team, self._shape, self._heads = Team(kernel, spec, shape, writes), shape, spec.heads
        self._field = self.team.operands.field
        self._read_slots = kernel.input("i32", "slots_read")
        self._stats = kernel.shared("f32", shape.teams * shape.queries, 2)
        self._sums = kernel.shared("f32", shape.teams * shape.queries * spec.heads.dim // QUAD, QUAD)

    def spans(self, token: Value, leaves_last: bool = False) -> list[Span]:
        """Return each part of what a token reads. The last key of all is its own."""
        columns = (Column.START, Column.LENGTH, Column.TAIL_START, Column.TAIL_LENGTH, Column.SINKS)
        start, length, tail, tail_length, sinks = (self._field(token, each) for each in columns)
        if leaves_last:
            length, tail_length = tail_length.equals(0).select(length - 1, length), tail_length.max(1) - 1
            sinks = sinks.min(length)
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
        self,
        tokens: list[Value],
        first_head: Value,
        reading: list[Span],
        visible: list[list[Span]] | None,
        turn: Value,
        sharers: Index,
        skip: int,
    ) -> list[Value]:
        """Return the team's softmaxes, flattened, over its turns at every `skip`th block of the `reading` spans.

        `sharers` teams take turns in a block. If `visible` is given, it has the spans that each token sees.
        """
        kernel, team, shape = self.kernel, self.team, self._shape
        key_head, step = first_head // (self._heads.queries // self._heads.keys), sharers * (shape.keys * skip)
        with kernel.loop(0, _PARTS, carry=flattened([team.empty()] * shape.queries)) as part:
            start, end = _part(reading, part.index)
            with kernel.when(start.below(end), part.carried) as state:
                # In 32 bits, which an index is not, places take half the registers and instructions.
                offsets, last = [(turn + sharers * i).to("i32") for i in range(shape.keys)], end.to("i32") - 1
                slots = [self._slot(start.to("i32") + each, last) for each in offsets]
                rotation = part.index.equals(0).select(kernel.index(1), 0)
                queries = [team.query(each, first_head + i, rotation) for each in tokens for i in range(shape.heads)]
                spans = [_part(each, part.index) for each in visible] if visible else [(start, end)]
                seen = [(low.to("i32"), (high - low).to("i32")) for low, high in spans]
                with kernel.loop(start, end, step, state.carried + slots) as block:
                    places = [block.index.to("i32") + each for each in offsets]
                    masks = [[(at - low).is_within(length) for at in places] for low, length in seen]
                    softmaxes, slots = block.carried[: -shape.keys], block.carried[-shape.keys :]
                    ahead = [self._slot(at + kernel.index(step).to("i32"), last) for at in places]
                    block.carried = self._add_keys(softmaxes, queries, masks, slots, key_head) + ahead
                state.carried = block.carried[: -shape.keys]
            part.carried = state.carried
        return part.carried

    def _slot(self, place: Value, last: Value) -> Value:
        return self._read_slots.load(place.min(last).to("index"))

    def _add_keys(
        self, state: list[Value], queries: list[list[Value]], masks: list[list[Value]], slots: list[Value], head: Value
    ) -> list[Value]:
        team, cache, softmaxes = self.team, self.team.operands.cache, []
        stored = [[[cache.load(at) for at in row] for row in team.places(slot, head)] for slot in slots]
        keys, values = ([team.unpacked(each) for each in rows] for rows in zip(*stored, strict=True))
        for number, (query, softmax) in enumerate(zip(queries, restored(state, len(queries)), strict=True)):
            pairs = zip(masks[number // self._shape.heads], keys, strict=True)
            scores = [is_seen.select(team.score(query, key), MASKED) for is_seen, key in pairs]
            softmaxes.append(team.add(softmax, scores, values))
        return flattened(softmaxes)

    def attend_to_itself(self, token: Value, first_head: Value) -> list[Value]:
        """Write the token's key and value. Return softmaxes over them alone, which count for the first team only."""
        kernel, team, heads, group = self.kernel, self.team, self._heads, self._heads.queries // self._heads.keys
        key_head, is_first = first_head // group, team.number.equals(0)
        key = team.packed(team.rotated(token, key_head + heads.queries, kernel.index(0)))
        value = team.packed(team.head(token, key_head + (heads.queries + heads.keys)))
        with kernel.when(is_first & (first_head % group).equals(0)):
            key_places, value_places = team.places(self._field(token, Column.WRITE_SLOT).to("i32"), key_head)
            for at, each in zip(key_places + value_places, key + value, strict=True):
                team.operands.cache.store(at, each)
        # Were it one of its own sinks, it would see itself from its rank.
        _, rest, tail = self.spans(token)
        rotation = (rest[0].equals(rest[1]) & tail[0].equals(tail[1])).select(kernel.index(1), 0)
        queries = [team.query(token, first_head + i, rotation) for i in range(self._shape.heads)]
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
    start, end = (number.equals(0).select(a, number.equals(1).select(b, c)) for a, b, c in zip(*spans, strict=True))
    return start, end
