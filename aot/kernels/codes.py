"""Reads packed codes where the word is known only at run time: on a GPU, and in the embedding."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from aot.kernels.vectors import Value, total
from aot.quant.formats import Format, Place, Zero, in_each_byte


def choose(number: Value, choices: Sequence[int]) -> Value:
    """`choices[number]`."""
    step = choices[1] - choices[0]
    if all(each == choices[0] + at * step for at, each in enumerate(choices)):
        return number * step + choices[0]
    chosen = number.like(choices[-1])
    for at in reversed(range(len(choices) - 1)):
        chosen = number.below(at + 1).select(number.like(choices[at]), chosen)
    return chosen


def read_word(words: Sequence[Sequence[Place]], number: Value, load: Callable[[Value], Value]) -> Value:
    """The codes of `words[number]`, a byte each. `load` gives i32 from a block's vector."""
    parts, small = [], number.to("i32")
    for places in zip_longest(*words, fillvalue=Place(0, 0, 0, 0)):
        vectors, starts, counts, ats = zip(*places, strict=True)
        bits = load(choose(number, vectors)) >> choose(small, starts) & choose(small, [*map(in_each_byte, counts)])
        parts.append(bits << choose(small, ats))
    return total(parts)


def weights_of(levels: Value, numbers: Sequence[Value], form: Format) -> Value:
    """From f32 levels, and their scale and any zero."""
    if form.zero == Zero.POINT:
        return (levels - numbers[1]) * numbers[0]
    return levels.fma(*numbers) if form.zero else levels * numbers[0]
