"""The CPU kernels that ready a Linear's input: any RMSNorm, any pruning, and int8 rounding if weights are quantized.

Each group of 32 rounded activations is a record of i32 words: eight of int8 values, the f32 scale, whatever
corrections the instruction set asks for, and, if the weights have zeros, the f32 that those are multiplied by.
"""

from functools import cache, partial

from aot.kernels.arena import Arena
from aot.kernels.cpu.isa import Dot, Isa
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.runs import Runs
from aot.kernels.sparse import Rule
from aot.kernels.vectors import ROUNDER, Buffer, Index, Value
from aot.quant.formats import WORDS, Format, Zero
from aot.quant.panels import Panels
from runtime.format.layout import GROUP, Field
from runtime.format.sparsity import TALLY_WIDTH

ROWS_PER_WORKGROUP = 2
ROUNDER_BITS = 0x4B400000


def record_words(dot: Dot) -> int:
    return WORDS + 1 + dot.correction_words + bool(dot.form.zero)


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
    out = _output(kernel, form, dot, tokens, groups)
    _, first, last = kernel.workgroup(1, tokens, ROWS_PER_WORKGROUP)
    with kernel.loop(first, last) as token:
        factor = _inverse_rms(x, token.index * width, width, *norm) if norm else None
        with kernel.loop(0, groups) as group:
            number = token.index * groups + group.index
            values = x.load(number * GROUP, GROUP)
            if factor and gains:
                load = partial(arena.load, token.index, Field.GAINS, gains) if arena else gains.load
                values = values * factor * load(group.index * GROUP, GROUP)
            _store(out, number, values, dot)
    return kernel.finish("prepare")


@cache
def prune(
    isa: Isa, panels: Panels, tokens: Dim, epsilon: float | None, true_width: int, first_column: int, experts: int
) -> Function:
    """`(x, rules, tally, gains if there is an epsilon, any runs) -> records or floats for each part, tally`."""
    kernel, dot, width, parts = Kernel(), isa.dot(panels.form), panels.width, len(panels.parts)
    x, rules = kernel.input("f32", tokens, width), kernel.input("f32", (experts or 1) * parts, 2)
    tally, gains = kernel.input("f32", tokens, TALLY_WIDTH), None if epsilon is None else kernel.input("f32", width)
    out, counted = (
        _output(kernel, panels.form, dot, tokens, parts * panels.groups),
        kernel.output("f32", tokens, TALLY_WIDTH),
    )
    token = (runs := Runs(kernel, tokens, experts)).row()
    rules = runs.own(rules, parts * 2)
    factor = None if epsilon is None else _inverse_rms(x, token * width, width, epsilon, true_width)
    counted.store(token * TALLY_WIDTH, tally.load(token * TALLY_WIDTH, TALLY_WIDTH))
    with kernel.loop(0, parts) as part:
        rule, place = Rule(rules, tally, token, part.index), token * TALLY_WIDTH + part.index + first_column
        with kernel.loop(0, panels.groups, carry=[kernel.constant(0, "f32", GROUP)]) as group:
            values = x.load(token * width + (start := group.index * GROUP), GROUP)
            kept, pruned = rule.apply(values * factor * gains.load(start, GROUP) if factor and gains else values)
            _store(out, (token * parts + part.index) * panels.groups + group.index, kept, dot)
            is_input = (kernel.table(range(GROUP), "i32") + start.to("i32")).below(true_width)
            group.carried = [group.carried[0] + is_input.select(pruned, 0)]
        counted.store(place, tally.load(place) + group.carried[0].sum())
    return kernel.finish("prune")


def _output(kernel: Kernel, form: Format, dot: Dot, tokens: Dim, groups: int) -> Buffer:
    if form.quantized:
        return kernel.output("i32", tokens, groups, record_words(dot))
    return kernel.output("f32", tokens, groups * GROUP)


def _store(out: Buffer, number: Value, values: Value, dot: Dot) -> None:
    if out.element == "f32":
        out.store(number * GROUP, values)
    else:
        _store_record(out, number * record_words(dot), values, dot)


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
    words = [(scale := peak * (1 / 127)).view("i32"), *dot.corrections(rounded)]
    if dot.form.zero:
        words.append((rounded.sum().to("f32") * (-1 if dot.form.zero == Zero.POINT else scale)).view("i32"))
    for i, word in enumerate(words):
        out.store(at + WORDS + i, word)
