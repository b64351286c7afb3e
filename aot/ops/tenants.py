"""The ops of a build with tenants. Each token takes from a Linear's arena what its tenant has in place of the base's.

`tenants` is i32 `[T]`, each token's number in the arena's directory. `runtime/format/layout.py` describes an arena.
"""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.kernels import inputs as input_kernels
from aot.kernels.cpu import activations
from aot.kernels.cpu import delta as cpu_delta
from aot.kernels.cpu import matmul as cpu
from aot.kernels.cpu.isa import ISAS
from aot.kernels.fusion import Fusion
from aot.kernels.gpu import delta as gpu_delta
from aot.kernels.gpu import matmul as gpu
from aot.kernels.gpu.norm import normalize
from aot.ops.glue import LIBRARY, bound, call, returns, specialize, token_count
from aot.ops.inputs import kernel_kind, rows_of
from aot.ops.linear import product, rms_norm, swiglu
from aot.quant.formats import F32, FORMATS, Format
from aot.targets import GPU
from runtime.format.layout import GROUP, STRIP, Field, head_strips
from runtime.format.manifest import Column


class _Own(NamedTuple):
    """One tenant's arrays, for the references."""

    arena: Tensor
    number: int

    def field(self, field: Field) -> int:
        return int(self.arena[self.number * len(Field) + field])

    def array(self, field: Field, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.arena[self.field(field) :].view(dtype)[: math.prod(shape)].view(shape)

    def vector(self, field: Field, base: Tensor) -> Tensor:
        return self.array(field, *base.shape) if self.field(field) else base

    def matrix(self, field: Field, strips: int, weight: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
        def like(base: Tensor, field: Field) -> Tensor:
            return self.array(field, strips, *base.shape[1:], dtype=base.dtype)

        if not self.field(field):
            return weight, scales
        return like(weight, field), None if scales is None else like(scales, Field[f"{field.name}_SCALES"])

    def delta(self, x: Tensor, strips: int) -> Tensor:
        rank, width = self.field(Field.RANK), x.shape[1]
        down = self.array(Field.DOWN, rank // STRIP, width, STRIP).transpose(0, 1).flatten(1)
        y = x @ down @ self.array(Field.UP, strips, rank, STRIP).transpose(0, 1).flatten(1)
        if self.field(Field.SIGNS):
            packed = self.array(Field.SIGNS, strips, width // 8, 1, STRIP, dtype=torch.uint8)
            signs = (packed >> torch.arange(8, dtype=torch.uint8)[:, None] & 1).flatten(1, 2) * 2.0 - 1
            y += (x @ signs).transpose(0, 1).flatten(1) * self.array(Field.SIGN_SCALES, strips * STRIP)
        return y


def _by_tenant(x: Tensor, tenants: Tensor, arena: Tensor, work: Callable[[Tensor, _Own], Tensor]) -> Tensor:
    order = tenants.argsort(stable=True)
    parts = [work(x[tenants == number], _Own(arena, number)) for number in tenants.unique().tolist()]
    return torch.cat(parts)[order.argsort()]


def _select_tensors(selection: Any, required: int, optional: int) -> list[Tensor]:
    """Every op here takes its own tensors, then optional ones, then `tenants` and `arena`."""
    first = [selection.arg_tensor(i) for i in range(required)]
    middle = [selection.arg_optional_tensor(required + i) for i in range(optional)]
    specialize(*first, *middle, selection.arg_tensor(required + optional))
    selection.arg_tensor(required + optional + 1)
    return [each.t for each in first]


class _DeltaLinear(CustomOp):
    """`x @ (W + scales * signs + (DOWN @ UP).T).T + bias + addend`, and then SwiGLU if `gated`.

    Without a weight, the addend holds the product with W already.
    """

    signature = (
        "delta_linear(Tensor x, Tensor? weight, Tensor? scales, Tensor? bias, Tensor? addend, Tensor tenants,"
        " Tensor arena, int gated, str form, str lowering) -> (Tensor)"
    )

    def select(self, selection: Any) -> None:
        (x,) = _select_tensors(selection, 1, 4)
        selection.attr_str(8), selection.attr_str(9)
        returns(selection, torch.float32, x.shape[0], self._strips(selection) * STRIP // (1 + selection.attr_int(7).v))

    @staticmethod
    def _strips(selection: Any) -> int:
        weight, addend = selection.arg_descs[1], selection.arg_descs[4]
        return len(weight.t) if hasattr(weight, "t") else int(addend.t.shape[1]) // STRIP

    def eager_execute(self, *arguments: Any) -> Tensor:
        x, weight, scales, bias, addend, tenants, arena, gated, form, _ = arguments
        y = (0 if weight is None else product(x, weight, scales, form)) + (0 if addend is None else addend)
        assert isinstance(y, Tensor)

        def added(x: Tensor, own: _Own) -> Tensor:
            return own.delta(x, y.shape[1] // STRIP) + (0 if bias is None else own.vector(Field.BIAS, bias))

        whole = y + _by_tenant(x, tenants, arena, added)
        return swiglu(whole) if gated else whole

    def generate(self, selection: Any, builder: Any) -> None:
        gated, name, lowering = (each.v for each in selection.arg_descs[7:])
        (x,), weight, scales, bias, addend, (tenants,), (arena,) = bound(selection, builder, 7)
        given = selection.arg_descs[0].t
        tokens, strips, groups = token_count(given), self._strips(selection), given.shape[1] // GROUP
        form, fusion = FORMATS[name], Fusion(bool(bias), bool(addend), bool(gated), delta=True, base=bool(weight))
        if lowering == GPU:
            prepare = gpu_delta.prepare(tokens, groups * GROUP)
            function = gpu.matmul(form, tokens, strips, groups, fusion)
        else:
            prepare = cpu_delta.prepare(form, tokens, groups)
            function = cpu.matmul(ISAS[lowering], form, tokens, strips, groups, fusion)
        delta = [tenants, arena, *call(builder, prepare, x, tenants, arena)]
        x = _rounded(builder, x, form, tokens, groups, lowering) if weight else x
        builder.yield_results(*call(builder, function, x, *weight, *scales, *bias, *addend, *delta))


def _rounded(builder: Any, x: Any, form: Format, tokens: int | str, groups: int, lowering: str) -> Any:
    if lowering == GPU or not form.quantized:
        return x
    return call(builder, activations.prepare(ISAS[lowering], form, tokens, groups, None), x)[0]


class _OwnHead(CustomOp):
    signature = (
        "own_head(Tensor x, Tensor weight, Tensor? scales, Tensor tenants, Tensor arena, str form, str lowering)"
        " -> (Tensor)"
    )

    def select(self, selection: Any) -> None:
        x, weight = _select_tensors(selection, 2, 1)
        selection.attr_str(5), selection.attr_str(6)
        returns(selection, torch.float32, x.shape[0], head_strips(len(weight)) * STRIP)

    def eager_execute(self, *arguments: Any) -> Tensor:
        x, weight, scales, tenants, arena, form, _ = arguments

        def logits(x: Tensor, own: _Own) -> Tensor:
            y = product(x, *own.matrix(Field.HEAD, own.field(Field.HEAD_STRIPS), weight, scales), form)
            return torch.nn.functional.pad(y, (0, head_strips(len(weight)) * STRIP - y.shape[1]))

        return _by_tenant(x, tenants, arena, logits)

    def generate(self, selection: Any, builder: Any) -> None:
        x, weight, *_, name, lowering = selection.arg_descs
        form, tokens, (strips, groups) = FORMATS[name.v], token_count(x.t), weight.t.shape[:2]
        shape, (first, *others) = (form, tokens, strips, groups), chain(*bound(selection, builder, 5))
        function = gpu.own_head(*shape) if lowering.v == GPU else cpu.own_head(ISAS[lowering.v], *shape)
        builder.yield_results(
            *call(builder, function, _rounded(builder, first, form, tokens, groups, lowering.v), *others)
        )


class _OwnEmbed(CustomOp):
    signature = (
        "own_embed(Tensor table, Tensor weight, Tensor? scales, Tensor tenants, Tensor arena, str form, str lowering)"
        " -> (Tensor)"
    )

    def select(self, selection: Any) -> None:
        table, weight = _select_tensors(selection, 2, 1)
        selection.attr_str(5), selection.attr_str(6)
        returns(selection, torch.float32, table.shape[0], weight.shape[1] * GROUP)

    def eager_execute(self, *arguments: Any) -> Tensor:
        table, weight, scales, tenants, arena, form, _ = arguments

        def rows(tokens: Tensor, own: _Own) -> Tensor:
            return rows_of(tokens, *own.matrix(Field.EMBEDDING, int(tokens.max()) // STRIP + 1, weight, scales), form)

        return _by_tenant(table[:, Column.TOKEN], tenants, arena, rows)

    def generate(self, selection: Any, builder: Any) -> None:
        table, weight, *_, form, _ = selection.arg_descs
        kind, tokens, (strips, groups) = kernel_kind(selection), token_count(table.t), weight.t.shape[:2]
        function = input_kernels.embed(kind, FORMATS[form.v], tokens, strips, groups, has_tenants=True)
        builder.yield_results(*call(builder, function, *chain(*bound(selection, builder, 5))))


class _OwnNorm(CustomOp):
    signature = (
        "own_norm(Tensor x, Tensor gains, Tensor tenants, Tensor arena, float epsilon, int width, str lowering)"
        " -> (Tensor)"
    )

    def select(self, selection: Any) -> None:
        x, _ = _select_tensors(selection, 2, 0)
        selection.attr_float(4), selection.attr_int(5), selection.attr_str(6)
        returns(selection, torch.float32, *x.shape)

    def eager_execute(self, *arguments: Any) -> Tensor:
        x, gains, tenants, arena, epsilon, width, _ = arguments
        return _by_tenant(x, tenants, arena, lambda x, own: rms_norm(x, own.vector(Field.GAINS, gains), epsilon, width))

    def generate(self, selection: Any, builder: Any) -> None:
        x, (epsilon, width, lowering) = selection.arg_descs[0].t, (each.v for each in selection.arg_descs[4:])
        if lowering == GPU:
            function = normalize(token_count(x), x.shape[1], epsilon, width, has_tenants=True)
        else:
            shape = (token_count(x), x.shape[1] // GROUP, (epsilon, width))
            function = activations.prepare(ISAS[lowering], F32, *shape, has_tenants=True)
        builder.yield_results(*call(builder, function, *builder.arg_bindings[:4]))


class _OwnHeadGains(CustomOp):
    """Gives f32 `[T, 2, head_dim]`, for attention's query and key norms."""

    signature = "own_head_gains(Tensor gains, Tensor tenants, Tensor arena, str lowering) -> (Tensor)"

    def select(self, selection: Any) -> None:
        (gains,) = _select_tensors(selection, 1, 0)
        selection.attr_str(3)
        returns(selection, torch.float32, selection.arg_descs[1].t.shape[0], *gains.shape)

    def eager_execute(self, gains: Tensor, tenants: Tensor, arena: Tensor, _: str) -> Tensor:
        return torch.stack([_Own(arena, each).vector(Field.HEAD_GAINS, gains) for each in tenants.tolist()])

    def generate(self, selection: Any, builder: Any) -> None:
        gains, tenants = (each.t for each in selection.arg_descs[:2])
        function = input_kernels.own_head_gains(kernel_kind(selection), token_count(tenants), gains.shape[1])
        builder.yield_results(*call(builder, function, *builder.arg_bindings[:3]))


delta_linear, own_head, own_embed, own_norm, own_head_gains = (
    CustomOp.register(each, library=LIBRARY) for each in (_DeltaLinear, _OwnHead, _OwnEmbed, _OwnNorm, _OwnHeadGains)
)
