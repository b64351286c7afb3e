"""The CPU kernels that ready a Linear's input: any RMSNorm, pruning and input scales, and then any int8 rounding.

Each group of 32 rounded activations is a record of i32 words: eight of int8 values, the f32 scale, whatever
corrections the instruction set asks for, and, if the weights have zeros, an f32 for each span that multiplies its zero.
"""

from functools import cache, partial

from aot.kernels.cpu.isa import Dot, Isa
from aot.kernels.delta_buffer import DeltaBufferView
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.sparse import PruneRule, SparseSpec
from aot.kernels.tiling import RowTiling
from aot.kernels.vectors import ROUNDER, ROUNDER_BITS, Buffer, Value
from aot.quant.formats import WORDS, Format, ZeroKind
from runtime.format.layout import GROUP, Field
from runtime.format.sparsity import STATS_WIDTH

ROWS_PER_WORKGROUP = 2


def record_words(dot: Dot) -> int:
    return WORDS + 1 + dot.correction_words + (dot.fmt.spans if dot.fmt.zero else 0)


@cache
def prepare(
    isa: Isa,
    formats: tuple[Format, ...],
    tokens: Dim,
    groups: int,
    norm: tuple[float, int] | None,
    scaled: bool,
    tenants: bool,
) -> Function:
    """`(x, then any of norm_weight, input scales, tenants and deltas) -> records for each format`, or floats.

    `norm` is epsilon and the unpadded width.
    """
    kernel, width = Kernel(), groups * GROUP
    x = kernel.input("f32", tokens, width)
    norm_weight = kernel.input("f32", width) if norm else None
    input_scales = kernel.input("f32", width) if scaled else None
    deltas = DeltaBufferView(kernel, tokens, ("f32", 0)) if tenants else None
    outputs = [(kernel.output(*prepared_type(dot, tokens, groups)), dot) for dot in map(isa.dot, formats)]
    _, first, last = kernel.workgroup(1, tokens, ROWS_PER_WORKGROUP)
    with kernel.loop(first, last) as token:
        factor = _inverse_rms(x, token.index * width, width, *norm) if norm else None
        with kernel.loop(0, groups) as group:
            number = token.index * groups + group.index
            values = x.load(number * GROUP, GROUP)
            if factor and norm_weight:
                load = partial(deltas.load, token.index, Field.NORM_WEIGHT, norm_weight) if deltas else norm_weight.load
                values = values * factor * load(group.index * GROUP, GROUP)
            values = values * input_scales.load(group.index * GROUP, GROUP) if input_scales else values
            for out, dot in outputs:
                _store_group(out, number, values, dot)
    return kernel.finish("prepare")


@cache
def prune(isa: Isa, spec: SparseSpec) -> Function:
    """`(x, rules, stats, then any of norm weight, input scales and routes) -> prepared x for each part, stats`."""
    kernel, panels, dot = Kernel(), spec.panels, isa.dot(spec.panels.fmt)
    width, parts = panels.width, len(panels.parts)
    x, rules, stats, norm_weight, input_scales = spec.declare_inputs(kernel)
    out = kernel.output(*prepared_type(dot, spec.tokens, parts * panels.groups))
    new_stats = kernel.output("f32", spec.tokens, STATS_WIDTH)
    tiling = RowTiling(kernel, spec.tokens, spec.experts)
    token, rules = tiling.row_with(rules, parts * 2)
    input_scales = input_scales and tiling.expert_slice(input_scales, width)
    factor = None if spec.epsilon is None else _inverse_rms(x, token * width, width, spec.epsilon, spec.true_width)
    new_stats.store(token * STATS_WIDTH, stats.load(token * STATS_WIDTH, STATS_WIDTH))
    with kernel.loop(0, parts) as part:
        rule = PruneRule(rules, stats, token, part.index)
        place = token * STATS_WIDTH + part.index + spec.first_column
        with kernel.loop(0, panels.groups, carry=[kernel.constant(0, "f32", GROUP)]) as group:
            row, start = token * width, group.index * GROUP
            values = x.load(row + start, GROUP)
            if factor and norm_weight:
                values = values * factor * norm_weight.load(start, GROUP)
            kept, pruned = rule.apply(values)
            kept = kept * input_scales.load(start, GROUP) if input_scales else kept
            _store_group(out, (token * parts + part.index) * panels.groups + group.index, kept, dot)
            is_input = (kernel.table(range(GROUP), "i32") + start.to("i32")).below(spec.true_width)
            group.carried = [group.carried[0] + is_input.select(pruned, 0)]
        new_stats.store(place, stats.load(place) + group.carried[0].sum())
    return kernel.finish("prune")


def prepared_type(dot: Dot, tokens: Dim, groups: int) -> tuple[str, *tuple[Dim, ...]]:
    """Return the element and the shape of the activations that `dot` multiplies."""
    return ("i32", tokens, groups, record_words(dot)) if dot.fmt.quantized else ("f32", tokens, groups * GROUP)


def _inverse_rms(x: Buffer, start: Value, width: int, epsilon: float, true_width: int) -> Value:
    with x.code.loop(start, start + width, GROUP, [x.code.constant(0, "f32", GROUP)]) as loop:
        values = x.load(loop.index, GROUP)
        loop.carried = [values.fma(values, loop.carried[0])]
    return loop.carried[0].sum().inverse_rms(true_width, epsilon)


def round_to_i32(values: Value) -> Value:
    return (values + ROUNDER).view("i32") - ROUNDER_BITS


def _store_group(out: Buffer, number: Value, values: Value, dot: Dot) -> None:
    if out.element == "f32":
        out.store(number * GROUP, values)
        return
    at = number * record_words(dot)
    # Compared as integers, NaN is the largest magnitude, so it reaches the scale and then the logits.
    peak = (values.view("i32") & 0x7FFFFFFF).largest().view("f32").max(1e-30)
    rounded = round_to_i32(values * (peak.like(127) / peak))
    out.store(at, rounded.to("i8").view("i32"))
    scale = peak * (1 / 127)
    words = [scale.view("i32"), *dot.corrections(rounded)]
    if dot.fmt.zero:
        factor = -1 if dot.fmt.zero == ZeroKind.POINT else scale
        words += [(each.sum().to("f32") * factor).view("i32") for each in rounded.split(dot.fmt.spans)]
    for i, word in enumerate(words):
        out.store(at + WORDS + i, word)
