"""Rounds a Linear's input to int8 in groups of 32, as the CPU does, after any RMSNorm and input scales.

A row becomes words of int8 values, and qparams: each group's f32 scale, followed by the sums of its rounded inputs
that an `InputLayout` asks for. RMSNorm's factor is the same for a whole row, so it is left for the product's sums.
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import mul

from aot.kernels.dispatch import Function
from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.fast.weights import EACH_BYTE, InputLayout
from aot.kernels.gpu.workgroup import PIECES, QUAD
from aot.kernels.matmul import MatmulSpec, NormSettings
from aot.kernels.vectors import ROUNDER, ROUNDER_BITS, Buffer, Value, total, vector_of
from aot.quant.formats import WORDS
from runtime.format.layout import GROUP

FLOAT_QUADS = ("f32", QUAD)
WIDE_THREADS = 256
_ROUNDS_AT_ONCE = 4  # Their loads overlap.


@cache
def quantize(isa: GpuIsa, spec: MatmulSpec, norm: NormSettings | None, threads: int = WIDE_THREADS) -> Function:
    """`(what `declare_floats` lists) -> words, qparams, and with a norm its factors`. A workgroup takes a token."""
    kernel, layout, tokens, groups = SubgroupKernel(isa, threads), InputLayout.of(isa, spec), spec.tokens, spec.groups
    x, *gains = declare_floats(kernel, spec, norm)
    words = kernel.output("i32", tokens, groups * WORDS, unit=("i32", 2))
    qparams = kernel.output("f32", tokens, groups * layout.num_qparams)
    token = kernel.workgroup_per_row(tokens)
    out = words.after(token * (groups * PIECES)), qparams.after(token * (groups * layout.num_qparams))
    squares = round_row(kernel, layout, groups, x.after(token * (groups * GROUP // QUAD)), gains, *out)
    if norm:
        factors, factor = kernel.output("f32", tokens), kernel.workgroup_sum(squares).inverse_rms(norm[1], norm[0])
        with kernel.spread(1):
            factors.store(token, factor)
    return kernel.finish("quantize")


def declare_floats(kernel: SubgroupKernel, spec: MatmulSpec, norm: NormSettings | None) -> list[Buffer]:
    """Declare `x`, and then the gains that multiply each of its rows: any norm weight, and any input scales."""
    shapes = [(spec.tokens, spec.groups * GROUP), *[(spec.groups * GROUP,)] * (bool(norm) + spec.scaled)]
    return [kernel.input("f32", *each, unit=FLOAT_QUADS) for each in shapes]


def in_order(layout: InputLayout, quads: list[Value]) -> list[Value]:
    """Return a piece's eight inputs in the order in which they are stored."""
    low, high = (each.scalars() for each in quads)
    return [each for pair in zip(low, high, strict=True) for each in pair] if layout.is_interleaved else low + high


def round_row(
    kernel: SubgroupKernel,
    layout: InputLayout,
    groups: int,
    x: Buffer,
    gains: Sequence[Buffer],
    words: Buffer,
    qparams: Buffer,
) -> Value:
    """Store `x` times the gains, rounded. Return this thread's part of the sum of the squares of `x`.

    A thread takes a piece at a time, and a team of four a group. All run the same rounds, for the shuffles' sake.
    """
    rounds = -(-groups // kernel.slices)
    batches = -(-rounds // _ROUNDS_AT_ONCE)
    at_once = -(-rounds // batches)
    step, zero = at_once * kernel.slices, kernel.constant(0, "f32")
    with kernel.loop(0, batches * step, step, [zero]) as batch:
        wanted = [batch.index + i * kernel.slices + kernel.thread // PIECES for i in range(at_once)]
        pieces = [group.min(groups - 1) * PIECES + kernel.thread % PIECES for group in wanted]
        loaded = [[[each.load(at * 2 + half) for half in (0, 1)] for each in (x, *gains)] for at in pieces]
        for group, piece, (quads, *factors) in zip(wanted, pieces, loaded, strict=True):
            is_inside, values = group.below(groups), [each for quad in quads for each in quad.scalars()]
            squares = reduce(lambda before, each: each.fma(each, before), values, batch.carried[0])
            batch.carried = [is_inside.select(squares, batch.carried[0])]
            quads = [reduce(mul, each) for each in zip(quads, *factors, strict=True)]
            rounded, scale, input_sum = _round_piece(kernel, layout, in_order(layout, quads))
            with kernel.when(is_inside):
                words.store(piece, rounded)
                qparams.store(group * layout.num_qparams, scale)  # The team's threads store the same.
                if input_sum:
                    share = kernel.thread % PIECES // (PIECES // layout.sums)
                    qparams.store(group * layout.num_qparams + share + 1, input_sum)
    return batch.carried[0]


def _round_piece(kernel: SubgroupKernel, layout: InputLayout, values: list[Value]) -> tuple[Value, Value, Value | None]:
    """Return the piece's words, its group's scale, and any sum of the share of the group that it is in."""
    # Compared as integers, NaN is the largest magnitude, so it reaches the scale and then the logits.
    largest = reduce(Value.max, (each.view("i32") & 0x7FFFFFFF for each in values))
    peak = kernel.across_team(largest, PIECES, Value.max).view("f32").max(1e-30)
    inverse, rounder = kernel.isa.reciprocal(peak) * 127, peak.like(ROUNDER + 128)
    # Each low byte is the rounded value plus 128. Of the bits above it, a sum of shifted words keeps only a constant.
    bits = [each.fma(inverse, rounder).view("i32") for each in values]
    excess = ROUNDER_BITS * EACH_BYTE % 2**32
    sums = (total([bits[at + i] << 8 * i for i in range(4)]) for at in (0, 4))
    words = [(each - excess) ^ 128 * EACH_BYTE for each in sums]
    scale = ((peak * (1 / 127)).view("i32") & -4).view("f32")  # Two bits short, its product with ROUNDER is exact.
    if not layout.sums:
        return vector_of(words), scale, None
    ones = words[0].like(EACH_BYTE)
    piece_sum = kernel.isa.dot_all(words, [ones, ones], ones.like(0))
    return vector_of(words), scale, kernel.team_sum(piece_sum, PIECES // layout.sums).to("f32") * scale
