"""The CPU kernel that readies a Linear's input: RMSNorm if there is one, then int8 rounding if weights are quantized.

Each group of 32 rounded activations is a record of i32 words: eight of int8 values, the f32 scale, and whatever
corrections the instruction set asks for.
"""

from functools import cache, partial

from aot.formats import Format
from aot.kernels.arena import Arena
from aot.kernels.cpu.isa import WORDS, Dot, Isa
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.vectors import Buffer, Index, Value
from runtime.layout import GROUP, Field

ROWS_PER_WORKGROUP = 2
ROUNDER = 1.5 * 2**23  # Adding this to a small float leaves the nearest integer in the low bits.
ROUNDER_BITS = 0x4B400000


def record_words(dot: Dot) -> int:
    return WORDS + 1 + dot.correction_words


@cache
def prepare(
    isa: Isa, form: Format, tokens: Dim, groups: int, norm: tuple[float, int] | None, has_tenants: bool = False
) -> Function:
    """`(x, then any of gains, tenants and arena) -> records`, or floats for float weights.

    `norm` is epsilon and the unpadded width.
    """
    kernel, dot, width = Kernel(), isa.dot(form), groups * GROUP
    x = kernel.input("f32", tokens, width)
    gains = kernel.input("f32", width) if norm else None
    arena = Arena(kernel, tokens, ("f32", 0)) if has_tenants else None
    if form.quantized:
        out = kernel.output("i32", tokens, groups, record_words(dot))
    else:
        out = kernel.output("f32", tokens, width)
    _, first, last = kernel.workgroup(1, tokens, ROWS_PER_WORKGROUP)
    with kernel.loop(first, last) as token:
        factor = _inverse_rms(x, token.index * width, width, *norm) if norm else None
        with kernel.loop(0, groups) as group:
            number = token.index * groups + group.index
            values = x.load(number * GROUP, GROUP)
            if factor and gains:
                load = partial(arena.load, token.index, Field.GAINS, gains) if arena else gains.load
                values = values * factor * load(group.index * GROUP, GROUP)
            if form.quantized:
                _store_record(out, number * record_words(dot), values, dot)
            else:
                out.store(number * GROUP, values)
    return kernel.finish("prepare")


def _inverse_rms(x: Buffer, start: Value, width: int, epsilon: float, true_width: int) -> Value:
    with x.code.loop(start, start + width, GROUP, [x.code.constant(0, "f32", GROUP)]) as loop:
        values = x.load(loop.index, GROUP)
        loop.carried = [values.fma(values, loop.carried[0])]
    return loop.carried[0].sum().inverse_rms(true_width, epsilon)


def nearest(values: Value) -> Value:
    """As i32."""
    return (values + ROUNDER).view("i32") - ROUNDER_BITS


def _store_record(out: Buffer, at: Index, values: Value, dot: Dot) -> None:
    # Compared as integers, NaN is the largest magnitude, so it reaches the scale and then the logits.
    peak = (values.view("i32") & 0x7FFFFFFF).largest().view("f32").max(1e-30)
    rounded = nearest(values * (peak.like(127) / peak))
    out.store(at, rounded.to("i8").view("i32"))
    for i, word in enumerate([(peak * (1 / 127)).view("i32"), *dot.corrections(rounded)]):
        out.store(at + WORDS + i, word)
