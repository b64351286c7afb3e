"""Adds a block of weights' product to a tile of tokens' sums. Every CPU matmul rounds as these do.

`inputs` numbers each token's group in `x`. `sums` has a register for each run of rows, for one token after another.
"""

from collections.abc import Sequence
from itertools import product

from aot.kernels.cpu.activations import record_words
from aot.kernels.cpu.isa import WORDS, Dot, Record, Weights
from aot.kernels.vectors import Buffer, Value, largest_divisor
from runtime.layout import GROUP, STRIP

Values = Sequence[Value]


def add_quantized(
    dot: Dot, weights: Sequence[Weights], scales: Buffer, rows: Values, x: Buffer, inputs: Values, sums: Values
) -> list[Value]:
    """`weights` has each run of rows' unpacked vectors, and `scales` starts at the block's."""
    lanes = sums[0].lanes

    def record(number: Value) -> Record:
        return lambda j: x.load(number * record_words(dot) + j).splat(lanes)

    added, size = list[Value](), largest_divisor(len(inputs), dot.team)
    for first in range(0, len(inputs), size):
        team = [record(number) for number in inputs[first : first + size]]
        exact, loaded = iter(dot.sums(weights, team)), [scales.load(row, lanes).to("f32") for row in rows]
        for token in team:
            factor = token(WORDS).view("f32")
            for scale in loaded:
                added.append(dot.pin(add_scaled(next(exact), scale, factor, sums[len(added)])))
    return added


def add_scaled(exact: Value, scale: Value, factor: Value, sums: Value) -> Value:
    """A group's integer sums, by the weights' scale and the activations'."""
    return exact.to("f32").fma(scale.to("f32") * factor, sums)


def add_float(weight: Buffer, rows: Values, x: Buffer, inputs: Values, sums: Values) -> list[Value]:
    """`weight` starts at the block. Each group is summed apart, which rounds less than one sum over a whole row."""
    with x.code.loop(0, GROUP, 4, [sums[0].like(0)] * len(sums)) as loop:
        for j in (loop.index + i for i in range(4)):
            columns = [weight.load(j * STRIP + row, sums[0].lanes).to("f32") for row in rows]
            terms = product([x.load(number * GROUP + j) for number in inputs], columns)
            loop.carried = [column.fma(value, part) for (value, column), part in zip(terms, loop.carried, strict=True)]
    return [whole + part for whole, part in zip(sums, loop.carried, strict=True)]
