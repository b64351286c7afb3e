"""A Linear over stacked experts, whose rows `aot/kernels/tiling.py` describes."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from aot.kernels.lowering import Emit, Input, Lowering, Ref
from aot.kernels.matmul import MatmulSpec
from aot.ops.custom_op import Args, Op
from aot.ops.linear import join_pairs, packed_matmul
from aot.quant.formats import FORMATS, Format
from aot.quant.parts import leading
from runtime.format.layout import BLOCK_ROWS, GROUP
from runtime.format.stages import Activation


def rows_by_expert(starts: Tensor) -> Iterator[tuple[int, slice]]:
    return ((expert, slice(start, end)) for expert, (start, end) in enumerate(pairwise(starts.tolist())) if start < end)


def expert_count(starts: Ref | None) -> int:
    return starts.shape[0] - 1 if starts else 0


def directory(formats: Sequence[Format], groups: int) -> tuple[str, Tensor]:
    """Return the op's `formats` and `directory`, for experts in these formats."""
    names = sorted({each.name for each in formats})
    sizes = torch.tensor([[each.block_shape[0], each.scale_rows(groups)] for each in formats], device="cpu")
    numbers = torch.tensor([[names.index(each.name)] for each in formats], device="cpu")
    return " ".join(names), torch.cat([numbers, sizes.cumsum(0) - sizes], 1).int()


class _ExpertLinear(Op):
    """Multiplies each row of `x` by its expert's matrix. Any bias and activation follow.

    `weight`, `scales` and `bias` are flat, with one expert's after another's. `directory` has, for each: its format's
    index in `formats`, and the totals over earlier experts of a block's vectors and of a row block's rows of scales.
    The formats must be ones that `aot.quant.formats` lets experts mix.
    """

    signature = (
        "expert_linear(Tensor x, Tensor experts, Tensor starts, Tensor directory, Tensor weight, Tensor? scales,"
        " Tensor? bias, int row_blocks, str activation, str formats) -> Tensor"
    )

    def reference(self, args: Args) -> Tensor:
        row_blocks, groups = args.row_blocks, args.x.shape[1] // GROUP
        y = torch.zeros(len(args.x), row_blocks * BLOCK_ROWS)
        for expert, rows in rows_by_expert(args.starts):
            number, vectors, scale_rows = args.directory[expert].tolist()
            fmt = FORMATS[args.formats.split()[number]]
            weight = args.weight[vectors * row_blocks * groups * math.prod(fmt.block_shape[1:]) :]
            weight = leading(weight, row_blocks, groups, *fmt.block_shape)
            scales = None
            if fmt.quantized:
                scales = args.scales[scale_rows * row_blocks * BLOCK_ROWS :]
                scales = leading(scales, row_blocks, fmt.scale_rows(groups), BLOCK_ROWS)
            y[rows] = packed_matmul(args.x[rows], weight, scales, fmt)
            if args.bias is not None:
                y[rows] += args.bias.view(-1, y.shape[1])[expert]
        return join_pairs(args.activation, y)

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        formats = tuple(FORMATS[each] for each in args.formats.split())
        sizes = (args.x.rows(), args.row_blocks, args.x.shape[1] // GROUP)
        spec = MatmulSpec(formats[0], *sizes, bool(args.bias), activation=Activation(args.activation))
        spec = spec._replace(experts=args.directory.shape[0], formats=formats)
        operands = [args.weight, args.scales, args.bias, args.experts, args.starts, args.directory]
        return lowering.linear(emit, spec, Input(args.x), operands)


expert_linear = _ExpertLinear.define()
