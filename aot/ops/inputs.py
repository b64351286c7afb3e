"""What feeds the layers: the tokens' embeddings, their RoPE angles, and the choice of rows and of columns."""

import math
from itertools import chain
from typing import Any

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.kernels import inputs as kernels
from aot.kernels.dispatch import Kernel
from aot.kernels.gpu.workgroup import GpuKernel
from aot.ops.glue import LIBRARY, bound, call, expert_count, returns, specialize, token_count
from aot.quant.formats import FORMATS, dequantize
from aot.targets import GPU
from runtime.format.layout import GROUP, STRIP
from runtime.format.manifest import Column


def kernel_kind(selection: Any) -> type[Kernel]:
    return GpuKernel if selection.arg_descs[-1].v == GPU else Kernel


def rows_of(tokens: Tensor, weight: Tensor, scales: Tensor | None, form: str) -> Tensor:
    strips = dequantize(weight[tokens // STRIP], None if scales is None else scales[tokens // STRIP], FORMATS[form])
    return strips[torch.arange(len(tokens)) * STRIP + tokens % STRIP]


class _Embed(CustomOp):
    """Gives f32 `[T, width]`."""

    signature = "embed(Tensor table, Tensor weight, Tensor? scales, str form, str lowering) -> (Tensor)"

    def select(self, selection: Any) -> None:
        table, weight = selection.arg_tensor(0), selection.arg_tensor(1)
        specialize(table, weight, selection.arg_optional_tensor(2))
        selection.attr_str(3), selection.attr_str(4)
        returns(selection, torch.float32, table.t.shape[0], weight.t.shape[1] * GROUP)

    def eager_execute(self, table: Tensor, weight: Tensor, scales: Tensor | None, form: str, _: str) -> Tensor:
        return rows_of(table[:, Column.TOKEN], weight, scales, form)

    def generate(self, selection: Any, builder: Any) -> None:
        table, weight, _, form, _ = selection.arg_descs
        function = kernels.embed(kernel_kind(selection), FORMATS[form.v], token_count(table.t), *weight.t.shape[:2])
        builder.yield_results(*call(builder, function, *chain(*bound(selection, builder, 3))))


class _Rotations(CustomOp):
    """Gives f32 `[T, 2, head_dim]`: cosines then sines, for each token's position and for its rank.

    `turns` counts 2^-32 of a turn per position, so i32 overflow drops whole turns and far positions stay exact.
    """

    signature = "rotations(Tensor table, Tensor turns, str lowering) -> (Tensor)"

    def select(self, selection: Any) -> None:
        specialize(table := selection.arg_tensor(0), turns := selection.arg_tensor(1))
        selection.attr_str(2)
        returns(selection, torch.float32, table.t.shape[0], 2, 2 * turns.t.shape[0])

    def eager_execute(self, table: Tensor, turns: Tensor, _: str) -> Tensor:
        rank = table[:, Column.LENGTH] + table[:, Column.TAIL_LENGTH] - 1
        angles = (torch.stack([table[:, Column.POSITION], rank], 1)[..., None] * turns).float() * (math.tau / 2**32)
        return torch.cat([angles.cos(), angles.sin()], -1)

    def generate(self, selection: Any, builder: Any) -> None:
        table, turns, _ = selection.arg_descs
        function = kernels.rotations(kernel_kind(selection), token_count(table.t), len(turns.t))
        builder.yield_results(*call(builder, function, *builder.arg_bindings[:2]))


class _Pick(CustomOp):
    signature = "pick(Tensor x, Tensor wanted, str lowering) -> (Tensor)"

    def select(self, selection: Any) -> None:
        specialize(x := selection.arg_tensor(0), wanted := selection.arg_tensor(1))
        selection.attr_str(2)
        returns(selection, torch.float32, wanted.t.shape[0], x.t.shape[1])

    def eager_execute(self, x: Tensor, wanted: Tensor, _: str) -> Tensor:
        return x[wanted.long()]

    def generate(self, selection: Any, builder: Any) -> None:
        x, wanted = (each.t for each in selection.arg_descs[:2])
        function = kernels.pick(kernel_kind(selection), token_count(x), token_count(wanted, "wanted"), x.shape[1])
        builder.yield_results(*call(builder, function, *builder.arg_bindings[:2]))


class _Reorder(CustomOp):
    """In a bank, `order` has one expert's after another's."""

    signature = "reorder(Tensor x, Tensor order, Tensor? experts, Tensor? starts, str lowering) -> (Tensor)"

    def select(self, selection: Any) -> None:
        specialize(x := selection.arg_tensor(0), selection.arg_tensor(1), *map(selection.arg_optional_tensor, (2, 3)))
        selection.attr_str(4)
        returns(selection, torch.float32, *x.t.shape)

    def eager_execute(self, x: Tensor, order: Tensor, experts: Tensor | None, *_: Any) -> Tensor:
        orders = order.long().view(-1, x.shape[1])
        return x[:, orders[0]] if experts is None else x.gather(1, orders[experts.clamp(max=len(orders) - 1)])

    def generate(self, selection: Any, builder: Any) -> None:
        x = selection.arg_descs[0].t
        function = kernels.reorder(
            kernel_kind(selection), token_count(x), x.shape[1], expert_count(selection.arg_descs[3])
        )
        builder.yield_results(*call(builder, function, *chain(*bound(selection, builder, 4))))


embed, rotations, pick, reorder = (
    CustomOp.register(each, library=LIBRARY) for each in (_Embed, _Rotations, _Pick, _Reorder)
)
