"""The ops that feed the layers: the tokens' embeddings, their RoPE angles, and gathers of rows and of columns."""

import math

import torch
from torch import Tensor

from aot.kernels import inputs as kernels
from aot.kernels.dispatch import Function, Kernel
from aot.ops.custom_op import ELEMENTS, Args, PortableOp
from aot.ops.experts import expert_count
from aot.quant.formats import FORMATS, dequantize
from runtime.format.layout import BLOCK_ROWS
from runtime.format.manifest import LONG_TEXT, Column


def embedding_rows(tokens: Tensor, weight: Tensor, scales: Tensor | None, fmt: str) -> Tensor:
    blocks = tokens // BLOCK_ROWS
    rows = dequantize(weight[blocks], None if scales is None else scales[blocks], FORMATS[fmt])
    return rows[torch.arange(len(tokens)) * BLOCK_ROWS + tokens % BLOCK_ROWS]


def for_each_row(vectors: Tensor, x: Tensor, experts: Tensor | None) -> Tensor:
    """Return a number for each of `x`: from the one vector, or from the vector of each row's expert."""
    stacked = vectors.view(-1, x.shape[1])
    return stacked.expand_as(x) if experts is None else stacked[experts.clamp(max=len(stacked) - 1)]


class _Embed(PortableOp):
    signature = (
        "embed(Tensor metadata, Tensor weight, Tensor? scales, Tensor? input_scales, str fmt, float factor) -> Tensor"
    )

    def reference(self, args: Args) -> Tensor:
        rows = embedding_rows(args.metadata[:, Column.TOKEN], args.weight, args.scales, args.fmt)
        return (rows if args.input_scales is None else rows * args.input_scales) * args.factor

    def write(self, args: Args, kernel: Kernel) -> Function:
        sizes = args.metadata.rows(), args.weight.shape[:2]
        return kernels.embed(kernel, FORMATS[args.fmt], *sizes, args.factor, scaled=bool(args.input_scales))


class _Rotations(PortableOp):
    """Returns RoPE's cosines then sines, for each token's position and for its rank: f32 `[T, 2, rotated width]`.

    `turns` counts 2^-32 of a turn per position, so i32 overflow drops whole turns and far positions stay exact.
    It has one row, or with LongRoPE a second, for positions that have LONG_TEXT added.
    """

    signature = "rotations(Tensor metadata, Tensor turns, float factor) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        rank = args.metadata[:, Column.LENGTH] + args.metadata[:, Column.TAIL_LENGTH] - 1
        position, turns = args.metadata[:, Column.POSITION], args.turns
        if len(turns) > 1:
            position, turns = position % LONG_TEXT, turns[position // LONG_TEXT, None]
        angles = (torch.stack([position, rank], 1)[..., None] * turns).float() * (math.tau / 2**32)
        return torch.cat([angles.cos(), angles.sin()], -1) * args.factor

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.rotations(kernel, args.metadata.rows(), args.turns.shape[0], args.turns.shape[1], args.factor)


class _GatherRows(PortableOp):
    signature = "gather_rows(Tensor x, Tensor indices) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        return args.x[args.indices.long()]

    def write(self, args: Args, kernel: Kernel) -> Function:
        sizes = args.x.rows(), args.indices.rows("wanted"), args.x.shape[1]
        return kernels.gather_rows(kernel, ELEMENTS[args.x.dtype], *sizes)


class _Reorder(PortableOp):
    """Returns `x[:, order]`. For stacked experts, `order` has one expert's after another's."""

    signature = "reorder(Tensor x, Tensor order, Tensor? experts, Tensor? starts) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        return args.x.gather(1, for_each_row(args.order.long(), args.x, args.experts))

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.reorder(kernel, args.x.rows(), args.x.shape[1], expert_count(args.starts))


class _ScaleInputs(PortableOp):
    """Multiplies each row by its expert's input scales. `input_scales` has one expert's after another's."""

    signature = "scale_inputs(Tensor x, Tensor input_scales, Tensor experts, Tensor starts) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        return args.x * for_each_row(args.input_scales, args.x, args.experts)

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.scale_inputs(kernel, args.x.rows(), args.x.shape[1], expert_count(args.starts))


embed = _Embed.define()
rotations = _Rotations.define()
gather_rows = _GatherRows.define()
reorder = _Reorder.define()
scale_inputs = _ScaleInputs.define()
