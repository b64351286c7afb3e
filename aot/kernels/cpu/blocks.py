"""Adds a block of weights' product to a tile of tokens' sums. Every CPU matmul rounds as these do.

`inputs` numbers each token's group in `x`. `sums` has a register for each run of rows, for one token after another.
"""

from collections.abc import Sequence

from aot.kernels.cpu.activations import record_words
from aot.kernels.cpu.isa import WORDS, Dot, Record
from aot.kernels.vectors import Buffer, Value, largest_divisor
from runtime.layout import GROUP, STRIP

Values = Sequence[Value]


def add_quantized(
    dot: Dot, weights: Sequence[Values], scales: Buffer, rows: Values, x: Buffer, inputs: Values, sums: Values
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


def add_float(weight: Buffer, block: Value, rows: Values, x: Buffer, inputs: Values, sums: Values) -> list[Value]:
    """Each group is summed apart, which rounds less than one running sum over a whole row."""
    added = list(sums)
    for at, row in enumerate(rows):
        with x.code.loop(0, GROUP, 4, [sums[0].like(0)] * len(inputs)) as loop:
            for j in (loop.index + i for i in range(4)):
                column = weight.load((block * GROUP + j) * STRIP + row, sums[0].lanes).to("f32")
                pairs = zip(inputs, loop.carried, strict=True)
                loop.carried = [column.fma(x.load(number * GROUP + j), part) for number, part in pairs]
        mine = slice(at, None, len(rows))
        added[mine] = [whole + part for whole, part in zip(sums[mine], loop.carried, strict=True)]
    return added
