"""Adds a block of weights' product to a tile of tokens' sums. Every CPU matmul rounds as these do.

`inputs` numbers each token's group in `x`. `sums` has a register for each run of rows, for one token after another.
"""

from collections.abc import Sequence
from itertools import product

from aot.kernels.cpu.activations import record_words
from aot.kernels.cpu.isa import Dot, Record, Values, Weights
from aot.kernels.dispatch import Kernel
from aot.kernels.matmul import span_qparams
from aot.kernels.vectors import Buffer, Value, largest_divisor
from aot.quant.formats import WORDS, ZeroKind
from runtime.format.layout import BLOCK_ROWS, GROUP

Buffers = Sequence[Buffer]


def add_quantized(
    kernel: Kernel,
    dot: Dot,
    weights: Sequence[Weights],
    scales: Buffers,
    group: Value,
    rows: Values,
    x: Buffer,
    inputs: Values,
    sums: Values,
) -> list[Value]:
    """Add a quantized block, from each run of rows' unpacked vectors. `scales` start at its `scale_rows`."""
    lanes, added, words = sums[0].lanes, list(sums), WORDS // dot.fmt.spans
    size = largest_divisor(len(inputs), dot.tokens_at_once)
    for first, span in product(range(0, len(inputs), size), range(dot.fmt.spans)):
        records = [record(dot, x, number, lanes) for number in inputs[first : first + size]]
        exact = iter(dot.sums(weights, records, range(span * words, (span + 1) * words)))
        stored = ([each.load(row, lanes) for each in scales] for row in rows)
        loaded = [span_qparams(kernel, dot.fmt, each, group, span) for each in stored]
        for token, own in enumerate(records, first):
            factors = load_factors(dot, own, span)
            for at, numbers in enumerate(loaded, token * len(rows)):
                added[at] = dot.pin(add_scaled(dot, next(exact), numbers, factors, added[at]))
    return added


def record(dot: Dot, x: Buffer, number: Value, lanes: int) -> Record:
    def load(j: int, count: int = 0) -> Value:
        words = x.load(number * record_words(dot) + j, count)
        return words if count else words.splat(lanes)

    return load


def load_factors(dot: Dot, token: Record, span: int = 0) -> list[Value]:
    """Load the activations' factors for the weights' scales, and for any zeros of this span."""
    return [token(j).view("f32") for j in (WORDS, record_words(dot) - dot.fmt.spans + span)[: dot.fmt.num_qparams]]


def add_scaled(dot: Dot, exact: Value, numbers: Values, factors: Values, sums: Value) -> Value:
    """Scale a group's integer sums, and add them to `sums`."""
    whole = exact.to("f32")
    if dot.fmt.zero == ZeroKind.POINT:
        whole = numbers[1].fma(factors[1], whole)
    elif dot.fmt.zero:
        sums = numbers[1].fma(factors[1], sums)
    return whole.fma(numbers[0] * factors[0], sums)


def add_float(weight: Buffer, rows: Values, x: Buffer, inputs: Values, sums: Values) -> list[Value]:
    """Add the float block at which `weight` starts. Summing each group apart rounds less than one sum over a row."""
    with x.code.loop(0, GROUP, 4, [sums[0].like(0)] * len(sums)) as loop:
        for j in (loop.index + i for i in range(4)):
            columns = [weight.load(j * BLOCK_ROWS + row, sums[0].lanes).to("f32") for row in rows]
            terms = product([x.load(number * GROUP + j) for number in inputs], columns)
            loop.carried = [column.fma(value, part) for (value, column), part in zip(terms, loop.carried, strict=True)]
    return [whole + part for whole, part in zip(sums, loop.carried, strict=True)]
