"""The small kernels around a layer's experts, for CPUs and GPUs alike. `runs.py` describes the rows that they sort."""

from functools import cache, reduce
from operator import and_

from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.gpu.workgroup import THREADS, GpuKernel
from aot.kernels.vectors import Buffer, Value, total
from runtime.format.layout import GROUP, round_up
from runtime.format.sparsity import MAY_SKIP, SKIPPED, TALLY_WIDTH


@cache
def choose(kind: type[Kernel], tokens: Dim, count: int, chosen: int, width: int | None) -> Function:
    """`(logits, then x, rule and tally if x has a width) -> choices, weights`. A skipped choice is `count`."""
    kernel, padded = kind(), round_up(count, GROUP)
    logits, (_, token, _) = kernel.input("f32", tokens, padded), kernel.workgroup(1, tokens)
    least = _least_share(kernel, tokens, token, width) if width else None
    choices, weights = kernel.output("i32", tokens, chosen), kernel.output("f32", tokens, chosen)
    with kernel.spread(1):
        experts, own = list[Value](), logits.after(token * padded)
        for _ in range(chosen):
            experts.append(_best(own, count, experts))
        shares = [(own.load(each) - own.load(experts[0])).apply("math.exp") for each in experts]
        for rank in range(1, chosen if least else 0):
            assert least
            is_skipped = shares[rank].below(least)
            experts[rank] = is_skipped.select(kernel.index(count), experts[rank])
            shares[rank] = is_skipped.select(least.like(0), shares[rank])
        for rank, (expert, share) in enumerate(zip(experts, shares, strict=True)):
            choices.store(token * chosen + rank, expert.to("i32"))
            weights.store(token * chosen + rank, share / total(shares))
    return kernel.finish("choose")


def _best(logits: Buffer, count: int, taken: list[Value]) -> Value:
    """The first of the largest that is not taken. Even if they are NaN, it is an expert."""
    code = logits.code
    with code.loop(0, count, carry=[code.index(count), code.constant(0, "f32")]) as each:
        (best, largest), value = each.carried, logits.load(each.index)
        is_free = [(each.index - other).is_not_zero() for other in taken]
        is_better = reduce(and_, is_free, best.equals(count) | largest.below(value))
        each.carried = [is_better.select(each.index, best), is_better.select(value, largest)]
    return each.carried[0]


def _least_share(kernel: Kernel, tokens: Dim, token: Value, width: int) -> Value:
    """Of the first expert's weight, that another needs. It is 0 for a protected token."""
    x, rule = kernel.input("f32", tokens, width).after(token * width), kernel.input("f32", 2)
    may_skip = kernel.input("f32", tokens, TALLY_WIDTH).load(token * TALLY_WIDTH + MAY_SKIP).is_not_zero()
    start, step, lanes = (kernel.thread, THREADS, 0) if isinstance(kernel, GpuKernel) else (0, GROUP, GROUP)
    with kernel.loop(start, width, step, [kernel.constant(0, "f32", lanes)]) as each:
        each.carried = [each.carried[0] + x.load(each.index, lanes).apply("math.absf")]
    size = kernel.sum(each.carried[0]) if isinstance(kernel, GpuKernel) else each.carried[0].sum()
    return (may_skip & size.below(rule.load(1))).select(rule.load(0), 0)


@cache
def sort(kind: type[Kernel], tokens: Dim, count: int, chosen: int) -> Function:
    """`(choices) -> each row's token, experts, starts, each choice's row`."""
    kernel = kind()
    choices, rows = kernel.input("i32", tokens, chosen), kernel.times(tokens, chosen)
    sources, experts, starts = (kernel.output("i32", each) for each in (rows, rows, count + 1))
    places = kernel.output("i32", tokens, chosen)
    with kernel.spread(count + 1) as each:
        expert = each.index.to("i32")
        with kernel.loop(0, kernel.size(rows), carry=[expert.like(0)]) as before:
            before.carried = [before.carried[0] + choices.load(before.index).below(expert).select(expert.like(1), 0)]
        starts.store(each.index, before.carried[0])
        with kernel.loop(0, kernel.size(rows), carry=before.carried) as choice:
            (row,), is_own = choice.carried, choices.load(choice.index).equals(expert)
            with kernel.when(is_own):
                sources.store(row.to("index"), (choice.index // chosen).to("i32"))
                experts.store(row.to("index"), expert)
                places.store(choice.index, row)
            choice.carried = [is_own.select(row + 1, row)]
    return kernel.finish("sort")


@cache
def owners(kind: type[Kernel], tokens: Dim, rows: Dim, count: int) -> Function:
    """`(tenants, sources, experts) -> each row's number in the directory of a bank's arena`."""
    kernel = kind()
    tenants, sources, experts = (kernel.input("i32", each) for each in (tokens, rows, rows))
    numbers = kernel.output("i32", rows)
    with kernel.spread(kernel.size(rows)) as row:
        tenant, expert = tenants.load(sources.load(row.index).to("index")), experts.load(row.index)
        has_own = tenant.is_not_zero() & expert.below(count)
        numbers.store(row.index, has_own.select((tenant - 1) * count + expert + 1, 0))
    return kernel.finish("owners")


@cache
def combine(kind: type[Kernel], tokens: Dim, rows: Dim, chosen: int, width: int) -> Function:
    """`(addend, y, places, weights) -> addend plus each token's rows, weighted`. A skipped row may hold anything."""
    kernel, lanes = kind(), GROUP if kind is Kernel else 0
    addend, y = kernel.input("f32", tokens, width), kernel.input("f32", rows, width)
    places, weights = kernel.input("i32", tokens, chosen), kernel.input("f32", tokens, chosen)
    out, (_, token, _) = kernel.output("f32", tokens, width), kernel.workgroup(1, tokens)
    own = [(places.load(token * chosen + i).to("index"), weights.load(token * chosen + i)) for i in range(chosen)]
    with kernel.spread(width // (lanes or 1)) as each:
        column = each.index * (lanes or 1)
        terms = [weight.is_not_zero().select(y.load(row * width + column, lanes) * weight, 0) for row, weight in own]
        out.store(token * width + column, addend.load(token * width + column, lanes) + total(terms))
    return kernel.finish("combine")


@cache
def count_up(kind: type[Kernel], tokens: Dim, rows: Dim, count: int, chosen: int) -> Function:
    """`(tally, each row's, places, choices) -> tally`, with what the token's rows added, and its skipped experts."""
    kernel = kind()
    tally, counted = kernel.input("f32", tokens, TALLY_WIDTH), kernel.input("f32", rows, TALLY_WIDTH)
    places, choices = kernel.input("i32", tokens, chosen), kernel.input("i32", tokens, chosen)
    out, (_, token, _) = kernel.output("f32", tokens, TALLY_WIDTH), kernel.workgroup(1, tokens)
    with kernel.spread(TALLY_WIDTH) as column:
        value = before = tally.load(at := token * TALLY_WIDTH + column.index)
        for choice in (token * chosen + i for i in range(chosen)):
            added = counted.load(places.load(choice).to("index") * TALLY_WIDTH + column.index) - before
            skipped = column.index.equals(SKIPPED).select(before.like(1), 0)
            value += choices.load(choice).below(count).select(added, skipped)
        out.store(at, value)
    return kernel.finish("count_up")
