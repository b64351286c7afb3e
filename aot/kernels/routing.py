"""The small kernels around a layer's experts, for CPUs and GPUs alike. `tiling.py` describes the sorted rows."""

from functools import reduce
from operator import and_
from typing import NamedTuple

from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.vectors import Buffer, Value, total
from runtime.format.layout import GROUP, round_up
from runtime.format.sparsity import MAY_SKIP, SKIPPED, STATS_WIDTH


class Routing(NamedTuple):
    experts: int
    top_k: int
    normalizes: bool  # As in `Moe`.
    logits_width: int
    scales: Dim | None  # The rows of any scales for the experts.
    width: int | None  # Of `x`, if experts may be skipped.


def select_experts(kernel: Kernel, tokens: Dim, routing: Routing) -> Function:
    """`(logits, any scales, then any x, rule and stats) -> choices, weights`. A skipped choice is `count`."""
    count, top_k, normalizes, padded, scale_rows, width = routing
    logits = kernel.input("f32", tokens, padded)
    token = kernel.workgroup_per_row(tokens)
    scales = kernel.vectors(scale_rows, round_up(count, GROUP))(token) if scale_rows else None
    threshold = _skip_threshold(kernel, tokens, token, width) if width else None
    choices, weights = kernel.output("i32", tokens, top_k), kernel.output("f32", tokens, top_k)
    with kernel.spread(1):
        row = logits.after(token * padded)
        experts: list[Value] = []
        for _ in range(top_k):
            experts.append(_argmax(row, count, experts))
        scores = [(row.load(each) - row.load(experts[0])).apply("math.exp") for each in experts]
        gains = [scales.load(each) for each in experts] if scales else []
        with kernel.loop(0, 0 if normalizes else count, carry=[scores[0].like(0)]) as whole:
            whole.carried = [whole.carried[0] + (row.load(whole.index) - row.load(experts[0])).apply("math.exp")]
        if threshold:
            for rank in range(1, top_k):
                is_skipped = scores[rank].below(threshold)
                experts[rank] = is_skipped.select(kernel.index(count), experts[rank])
                scores[rank] = is_skipped.select(threshold.like(0), scores[rank])
        for rank, (expert, score) in enumerate(zip(experts, scores, strict=True)):
            choices.store(token * top_k + rank, expert.to("i32"))
            weight = score / (total(scores) if normalizes else whole.carried[0])
            weights.store(token * top_k + rank, weight * gains[rank] if gains else weight)
    return kernel.finish("choose")


def _argmax(logits: Buffer, count: int, taken: list[Value]) -> Value:
    """Return the first largest logit's expert, of those not taken. Even if the logits are NaN, it is an expert."""
    code = logits.code
    with code.loop(0, count, carry=[code.index(count), code.constant(0, "f32")]) as each:
        best, largest = each.carried
        value = logits.load(each.index)
        is_free = [(each.index - other).is_not_zero() for other in taken]
        is_better = reduce(and_, is_free, best.equals(count) | largest.below(value))
        each.carried = [is_better.select(each.index, best), is_better.select(value, largest)]
    return each.carried[0]


def _skip_threshold(kernel: Kernel, tokens: Dim, token: Value, width: int) -> Value:
    """Return the share of the first expert's weight that another needs. It is 0 for a protected token."""
    x = kernel.input("f32", tokens, width).after(token * width)
    rule = kernel.input("f32", 2)
    may_skip = kernel.input("f32", tokens, STATS_WIDTH).load(token * STATS_WIDTH + MAY_SKIP).is_not_zero()
    size = kernel.reduce(x, width, lambda value, partial_sum: partial_sum + value.apply("math.absf"))
    return (may_skip & size.below(rule.load(1))).select(rule.load(0), 0)


def sort_by_expert(kernel: Kernel, tokens: Dim, count: int, top_k: int) -> Function:
    """`(choices) -> each row's token, experts, starts, each choice's row`."""
    choices = kernel.input("i32", tokens, top_k)
    rows = kernel.times(tokens, top_k)
    sources, experts, starts = (kernel.output("i32", each) for each in (rows, rows, count + 1))
    places = kernel.output("i32", tokens, top_k)
    with kernel.spread(count + 1) as each:
        expert = each.index.to("i32")
        with kernel.loop(0, kernel.size(rows), carry=[expert.like(0)]) as before:
            before.carried = [before.carried[0] + choices.load(before.index).below(expert).select(expert.like(1), 0)]
        starts.store(each.index, before.carried[0])
        with kernel.loop(0, kernel.size(rows), carry=before.carried) as choice:
            (row,) = choice.carried
            is_expert = choices.load(choice.index).equals(expert)
            with kernel.when(is_expert):
                sources.store(row.to("index"), (choice.index // top_k).to("i32"))
                experts.store(row.to("index"), expert)
                places.store(choice.index, row)
            choice.carried = [is_expert.select(row + 1, row)]
    return kernel.finish("sort")


def delta_indices(kernel: Kernel, tokens: Dim, rows: Dim, count: int) -> Function:
    """`(tenants, sources, experts) -> each row's entry in the directory of the experts' delta buffer`."""
    tenants, sources, experts = (kernel.input("i32", each) for each in (tokens, rows, rows))
    numbers = kernel.output("i32", rows)
    with kernel.spread(kernel.size(rows)) as row:
        tenant, expert = tenants.load(sources.load(row.index).to("index")), experts.load(row.index)
        has_delta = tenant.is_not_zero() & expert.below(count)
        numbers.store(row.index, has_delta.select((tenant - 1) * count + expert + 1, 0))
    return kernel.finish("owners")


def combine(kernel: Kernel, tokens: Dim, rows: Dim, top_k: int, width: int, has_residual: bool) -> Function:
    """`(any residual, y, places, weights) -> residual + each token's weighted rows`. Skipped rows hold anything."""
    lanes = kernel.lanes_for(width)
    residual = kernel.input("f32", tokens, width) if has_residual else None
    y = kernel.input("f32", rows, width)
    places, weights = kernel.input("i32", tokens, top_k), kernel.input("f32", tokens, top_k)
    out = kernel.output("f32", tokens, width)
    token = kernel.workgroup_per_row(tokens)
    pairs = [(places.load(token * top_k + i).to("index"), weights.load(token * top_k + i)) for i in range(top_k)]
    with kernel.spread(width // (lanes or 1)) as each:
        column = each.index * (lanes or 1)
        terms = [w.is_not_zero().select(y.load(row * width + column, lanes) * w, 0) for row, w in pairs]
        at = token * width + column
        out.store(at, residual.load(at, lanes) + total(terms) if residual else total(terms))
    return kernel.finish("combine")


def merge_stats(kernel: Kernel, tokens: Dim, rows: Dim, count: int, top_k: int) -> Function:
    """`(stats, each row's, places, choices) -> stats`, with what the token's rows added, and its skipped experts."""
    stats, row_stats = kernel.input("f32", tokens, STATS_WIDTH), kernel.input("f32", rows, STATS_WIDTH)
    places, choices = kernel.input("i32", tokens, top_k), kernel.input("i32", tokens, top_k)
    out = kernel.output("f32", tokens, STATS_WIDTH)
    token = kernel.workgroup_per_row(tokens)
    with kernel.spread(STATS_WIDTH) as column:
        at = token * STATS_WIDTH + column.index
        value = before = stats.load(at)
        for choice in (token * top_k + i for i in range(top_k)):
            added = row_stats.load(places.load(choice).to("index") * STATS_WIDTH + column.index) - before
            skipped = column.index.equals(SKIPPED).select(before.like(1), 0)
            value += choices.load(choice).below(count).select(added, skipped)
        out.store(at, value)
    return kernel.finish("count_up")
