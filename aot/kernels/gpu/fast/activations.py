"""Rounds a Linear's input to int8 in groups of 32, as the CPU does, after any RMSNorm.

A row becomes words of int8 values, and qparams: each group's f32 scale, followed in a format with zeros by the sum of
the group's rounded inputs. RMSNorm's factor is the same for a whole row, so it is left for the product's sums.
"""

from functools import cache, reduce

from aot.kernels.dispatch import Dim, Function
from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.fast.weights import EACH_BYTE, is_interleaved
from aot.kernels.gpu.workgroup import PIECES, QUAD
from aot.kernels.vectors import ROUNDER, ROUNDER_BITS, Buffer, Value, total, vector_of
from aot.quant.formats import WORDS, Format
from runtime.format.layout import GROUP

NormSettings = tuple[float, int]  # RMSNorm's epsilon, and the width without padding.
FLOAT_QUADS = ("f32", QUAD)
WIDE_THREADS = 256
_ROUNDS_AT_ONCE = 4  # Their loads overlap.


@cache
def quantize(
    isa: GpuIsa, fmt: Format, tokens: Dim, groups: int, norm: NormSettings | None, threads: int = WIDE_THREADS
) -> Function:
    """`(x, any norm weight) -> words, qparams, and with a norm its factors`, with a workgroup for each token."""
    kernel, width = SubgroupKernel(isa, threads), groups * GROUP
    x = kernel.input("f32", tokens, width, unit=FLOAT_QUADS)
    weight = kernel.input("f32", width, unit=FLOAT_QUADS) if norm else None
    words = kernel.output("i32", tokens, groups * WORDS, unit=("i32", 2))
    qparams = kernel.output("f32", tokens, groups * fmt.num_qparams)
    token = kernel.workgroup_per_row(tokens)
    out = words.after(token * (groups * PIECES)), qparams.after(token * (groups * fmt.num_qparams))
    squares = round_row(kernel, fmt, groups, x.after(token * (width // QUAD)), weight, *out)
    if norm:
        factors, factor = kernel.output("f32", tokens), kernel.workgroup_sum(squares).inverse_rms(norm[1], norm[0])
        with kernel.spread(1):
            factors.store(token, factor)
    return kernel.finish("quantize")


def in_order(isa: GpuIsa, fmt: Format, quads: list[Value]) -> list[Value]:
    """Return a piece's eight inputs in the order of the format's levels."""
    low, high = (each.scalars() for each in quads)
    return [each for pair in zip(low, high, strict=True) for each in pair] if is_interleaved(isa, fmt) else low + high


def round_row(
    kernel: SubgroupKernel, fmt: Format, groups: int, x: Buffer, weight: Buffer | None, words: Buffer, qparams: Buffer
) -> Value:
    """Store `x * weight`, rounded. Return this thread's part of the sum of the squares of `x`.

    A thread takes a piece at a time, and a team of four a group. All run the same rounds, for the shuffles' sake.
    """
    rounds = -(-groups // kernel.slices)
    batches = -(-rounds // _ROUNDS_AT_ONCE)
    at_once = -(-rounds // batches)
    step, zero = at_once * kernel.slices, kernel.constant(0, "f32")
    with kernel.loop(0, batches * step, step, [zero]) as batch:
        wanted = [batch.index + i * kernel.slices + kernel.thread // PIECES for i in range(at_once)]
        pieces = [group.min(groups - 1) * PIECES + kernel.thread % PIECES for group in wanted]
        loaded = [[[each.load(at * 2 + half) for half in (0, 1)] for each in (x, weight) if each] for at in pieces]
        for group, piece, (quads, *weights) in zip(wanted, pieces, loaded, strict=True):
            is_inside, values = group.below(groups), [each for quad in quads for each in quad.scalars()]
            squares = reduce(lambda before, each: each.fma(each, before), values, batch.carried[0])
            batch.carried = [is_inside.select(squares, batch.carried[0])]
            if weights:
                quads = [a * b for a, b in zip(quads, weights[0], strict=True)]
            rounded, numbers = _round_piece(kernel, fmt, in_order(kernel.isa, fmt, quads))
            with kernel.when(is_inside):
                words.store(piece, rounded)
                for i, number in enumerate(numbers):  # The team's threads store the same.
                    qparams.store(group * fmt.num_qparams + i, number)
    return batch.carried[0]


def _round_piece(kernel: SubgroupKernel, fmt: Format, values: list[Value]) -> tuple[Value, list[Value]]:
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
    if not fmt.zero:
        return vector_of(words), [scale]
    ones = words[0].like(EACH_BYTE)
    piece_sum = kernel.isa.dot_all(words, [ones, ones], ones.like(0))
    return vector_of(words), [scale, kernel.team_sum(piece_sum, PIECES).to("f32") * scale]
