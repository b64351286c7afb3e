"""What the matmul kernels of every backend share, and the decoding of packed codes that the embedding needs too."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from aot.kernels.delta_buffer import Matrix
from aot.kernels.dispatch import Dim, Kernel
from aot.kernels.vectors import Buffer, Value, total
from aot.quant.formats import BitField, Format, ZeroKind, low_bits_mask
from runtime.format.layout import BLOCK_ROWS, head_blocks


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
    gated: bool = False  # Rows alternate between gate and up, and SwiGLU makes one output of each pair.
    delta: bool = False  # Each token's tenant adds to the product, and may have a bias of its own.
    base: bool = True  # If not, there is only the delta: the base's product is in the residual.
    tenant_head: bool = False  # Each token is multiplied by its tenant's head, if that has one.
    experts: int = 0  # If not 0, the weight stacks so many matrices,
    formats: tuple[Format, ...] = ()  # each in one of these formats. `fmt` is the first.

    @property
    def out_row_blocks(self) -> int:
        return head_blocks(self.row_blocks) if self.tenant_head else self.row_blocks

    def declare_matrix(self, kernel: Kernel, lanes: int = 0) -> Matrix:
        """Declare the weight and any scales. With `lanes`, they are loaded as vectors, and codes as i32."""
        shape: tuple[Dim, ...] = ("items",) if self.experts else (self.row_blocks, self.groups, *self.fmt.block_shape)
        if not self.fmt.quantized:
            return kernel.input(self.fmt.name, *shape, unit=(self.fmt.name, lanes)), None
        weight = kernel.input("i8", *shape, unit=("i32", lanes) if lanes else None)
        shape = ("numbers",) if self.experts else (self.row_blocks, self.fmt.scale_rows(self.groups), BLOCK_ROWS)
        return weight, kernel.input("f16", *shape, unit=("f16", lanes))

    def declare_epilogue(self, kernel: Kernel) -> tuple[Buffer | None, Buffer | None, Buffer]:
        """Declare the bias, the residual and the result."""
        rows = self.out_row_blocks * BLOCK_ROWS
        bias = kernel.input("f32", rows) if self.bias else None
        residual = kernel.input("f32", self.tokens, rows) if self.residual else None
        return bias, residual, kernel.output("f32", self.tokens, rows // 2 if self.gated else rows)


def swiglu(gate: Value, up: Value) -> Value:
    return gate / (gate.code.exp(gate * -1) + 1) * up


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


def weights_of(levels: Value, numbers: Sequence[Value], fmt: Format) -> Value:
    """Dequantize f32 levels. `numbers` is their scale and any zero."""
    if fmt.zero == ZeroKind.POINT:
        return (levels - numbers[1]) * numbers[0]
    return levels.fma(*numbers) if fmt.zero else levels * numbers[0]
