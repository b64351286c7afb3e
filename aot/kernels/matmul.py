"""What the matmul kernels of every backend share, and the decoding of packed codes that the embedding needs too."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from aot.kernels.delta_buffer import Matrix
from aot.kernels.dispatch import Dim, Kernel
from aot.kernels.vectors import BITS, Buffer, Index, Value, total
from aot.quant.formats import BitField, Format, ZeroKind, low_bits_mask
from aot.quant.parts import Part, Parts, offsets
from runtime.format.layout import BLOCK_ROWS, GROUP, head_blocks
from runtime.format.stages import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

NormSettings = tuple[float, int]  # RMSNorm's epsilon, and the width without padding.


class MatmulSpec(NamedTuple):
    """A matmul's sizes, and what is fused into it.

    After `x`, its operands are `weight, any scales`. Then come any of `bias, residual`; then for a delta or a tenant's
    head `tenants, deltas`; or for stacked experts the routes and the directory of `aot/ops/experts.py`.
    """

    fmt: Format
    tokens: Dim
    row_blocks: int
    groups: int
    bias: bool = False
    residual: bool = False
    activation: Activation = Activation.NONE  # With one, rows alternate between gate and up, and it joins each pair.
    delta: bool = False  # Each token's tenant adds to the product, and may have a bias of its own.
    base: bool = True  # If not, there is only the delta: the base's product is in the residual.
    tenant_head: bool = False  # Each token is multiplied by its tenant's head, if that has one.
    experts: int = 0  # If not 0, the weight stacks so many matrices,
    formats: tuple[Format, ...] = ()  # each in one of these formats. `fmt` is the first.
    split: Parts = ()  # The parts, if there are several. `fmt` is the first's.
    scaled: bool = False  # The base reads each input times its input scale. A delta reads it as it is.

    @property
    def parts(self) -> Parts:
        return self.split or (Part(self.fmt, 0, self.row_blocks),)

    @property
    def input_formats(self) -> tuple[Format, ...]:
        """The formats that the input must be prepared for. Stacked experts all read it alike."""
        return tuple(dict.fromkeys(each.fmt for each in self.parts))

    @property
    def label(self) -> str:
        """The formats and the size, for a kernel's name."""
        formats = "_".join(each.fmt.name for each in self.parts)
        return f"{formats}_{self.row_blocks * BLOCK_ROWS}x{self.groups * GROUP}"

    @property
    def out_row_blocks(self) -> int:
        return head_blocks(self.row_blocks) if self.tenant_head else self.row_blocks

    def declare_matrix(self, kernel: Kernel, lanes: int = 0) -> Matrix:
        """Declare the weight and any scales. With `lanes`, they are loaded as vectors, and codes as i32."""
        shapes: Sequence[tuple[Dim, ...]] = self.parts[0].shapes(self.groups)
        if self.experts or self.split:
            shapes = [
                (each,) for each in (("items", "numbers") if self.experts else offsets(self.split, self.groups)[-1])
            ]
        if not self.fmt.quantized:
            return kernel.input(self.fmt.name, *shapes[0], unit=(self.fmt.name, lanes)), None
        weight = kernel.input("i8", *shapes[0], unit=("i32", lanes) if lanes else None)
        return weight, kernel.input("f16", *shapes[1], unit=("f16", lanes))

    def part_matrices(self, matrix: Matrix) -> Iterator[tuple[Part, Matrix]]:
        """Yield each part with its own matrix, whose row blocks count from the part's first."""
        weight, scales = matrix
        for part, (at, scales_at) in zip(self.parts, offsets(self.parts, self.groups), strict=False):
            yield part, (_after_bytes(weight, at), scales and _after_bytes(scales, 2 * scales_at))

    def declare_epilogue(self, kernel: Kernel) -> tuple[Buffer | None, Buffer | None, Buffer]:
        """Declare the bias, the residual and the result. Stacked experts have a bias each."""
        rows = self.out_row_blocks * BLOCK_ROWS
        bias = kernel.input("f32", (self.experts or 1) * rows) if self.bias else None
        residual = kernel.input("f32", self.tokens, rows) if self.residual else None
        return bias, residual, kernel.output("f32", self.tokens, rows // 2 if self.activation else rows)


def _after_bytes(buffer: Buffer, count: int) -> Buffer:
    return buffer.after(buffer.code.index(8 * count // (BITS[buffer.element] * (buffer.lanes or 1))))


def times_sigmoid(x: Value, argument: Value) -> Value:
    return x / (x.code.exp(argument * -1) + 1)


def activate(activation: Activation, gate: Value, up: Value) -> Value:
    """Join a gate and an up projection. NaN in either gives NaN."""
    if activation == Activation.GEGLU:  # (1 + tanh(x)) / 2 is sigmoid(2x).
        return times_sigmoid(gate, gate * (gate * gate * 0.044715 + 1) * math.sqrt(8 / math.pi)) * up
    if activation == Activation.CLAMPED_SWIGLU:
        limit = gate.like(SWIGLU_LIMIT)
        gate, up = (limit.below(each).select(limit, each) for each in (gate, up.max(-SWIGLU_LIMIT)))
        return times_sigmoid(gate, gate * SWIGLU_ALPHA) * (up + 1)
    return times_sigmoid(gate, gate) * up


def choose(number: Value, choices: Sequence[int]) -> Value:
    """Return `choices[number]`, by arithmetic or by selects."""
    step = choices[1] - choices[0]
    if all(each == choices[0] + at * step for at, each in enumerate(choices)):
        return number * step + choices[0]
    chosen = number.like(choices[-1])
    for at in reversed(range(len(choices) - 1)):
        chosen = number.below(at + 1).select(number.like(choices[at]), chosen)
    return chosen


def read_word(words: Sequence[Sequence[BitField]], number: Value, load: Callable[[Value], Value]) -> Value:
    """Return the codes of a word known only at run time, a byte each. `load` gives i32 from a block's vector."""
    parts = []
    small = number.to("i32")
    for places in zip_longest(*words, fillvalue=BitField(0, 0, 0, 0)):
        vectors, starts, counts, ats = zip(*places, strict=True)
        bits = load(choose(number, vectors)) >> choose(small, starts) & choose(small, [*map(low_bits_mask, counts)])
        parts.append(bits << choose(small, ats))
    return total(parts)


def scale_rows(fmt: Format, block: Value) -> list[Value]:
    """Return the rows of `scales`, of BLOCK_ROWS numbers each, that hold a block's qparams and then any sub-scales."""
    first = block // fmt.groups_per_scale * fmt.rows_per_scale
    rows = [first + i for i in range(fmt.num_qparams)]
    return [*rows, first + block % fmt.groups_per_scale + fmt.num_qparams] if fmt.has_sub_scale_rows else rows


def span_qparams(kernel: Kernel, fmt: Format, stored: Sequence[Value], group: Value, span: Index) -> list[Value]:
    """Return the f32 scale and any zero of one span of a group, from some lanes of each of its `scale_rows`."""
    if fmt.has_exponents:
        return [((kernel.bits_on_top(stored[0]) << (group % 2).to("i32") * 8) >> 1 & 0x7F800000).view("f32")]
    qparams = [each.to("f32") for each in stored[: fmt.num_qparams]]
    if not fmt.sub_block:
        return qparams
    size, words = fmt.sub_scale_bits, kernel.bits_on_top(stored[-1])
    before = (span if isinstance(span, int) else span.to("i32")) * -(size * fmt.num_qparams)
    on_top = (words << before + (16 - size * (i + 1)) for i in range(fmt.num_qparams))
    sub_scales = (each.apply("arith.shrui" if fmt.zero else "arith.shrsi", 32 - size) for each in on_top)
    return [whole * each.to("f32") for whole, each in zip(qparams, sub_scales, strict=True)]


def weights_of(levels: Value, numbers: Sequence[Value], fmt: Format) -> Value:
    """Dequantize f32 levels. `numbers` is their scale and any zero."""
    if fmt.zero == ZeroKind.POINT:
        return (levels - numbers[1]) * numbers[0]
    return levels.fma(*numbers) if fmt.zero else levels * numbers[0]
