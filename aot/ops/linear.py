"""A Linear on packed weights, with the work before and after it that the kernels fuse."""

from typing import Any

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.kernels.cpu import activations
from aot.kernels.cpu import matmul as cpu
from aot.kernels.cpu.isa import ISAS
from aot.kernels.fusion import Fusion
from aot.kernels.gpu import matmul as gpu
from aot.kernels.gpu.norm import normalize
from aot.ops.glue import LIBRARY, bound, call, returns, specialize, token_count
from aot.quant.formats import F32, FORMATS, Format, dequantize
from aot.targets import GPU
from runtime.format.layout import GROUP, STRIP

Norm = tuple[Tensor, float, int]  # RMSNorm's weight, its epsilon, and the width without padding.

_BLOCKS_AT_ONCE = 1024  # The reference holds about so much of a matrix as floats.


def linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    form: Format,
    lowering: str,
    norm: Norm | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """`norm(x) @ W.T + bias + addend`, in f32. If `gated`, W's rows alternate gate and up, and SwiGLU joins them."""
    gains, epsilon, width = norm or (None, 0.0, 0)
    return packed_linear(x, weight, scales, gains, bias, addend, epsilon, width, int(gated), form.name, lowering)


def rms_norm(x: Tensor, gains: Tensor, epsilon: float, width: int) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) / width + epsilon) * gains


def product(x: Tensor, weight: Tensor, scales: Tensor | None, form: str) -> Tensor:
    step = max(1, _BLOCKS_AT_ONCE // weight.shape[1])
    parts = [slice(at, at + step) for at in range(0, len(weight), step)]
    matrices = (dequantize(weight[each], None if scales is None else scales[each], FORMATS[form]) for each in parts)
    return torch.cat([x @ each.T for each in matrices], 1)


def swiglu(y: Tensor) -> Tensor:
    return torch.nn.functional.silu(y[:, 0::2]) * y[:, 1::2]


class _PackedLinear(CustomOp):
    signature = (
        "packed_linear(Tensor x, Tensor weight, Tensor? scales, Tensor? gains, Tensor? bias, Tensor? addend,"
        " float epsilon, int width, int gated, str form, str lowering) -> (Tensor)"
    )

    def select(self, selection: Any) -> None:
        x, weight = selection.arg_tensor(0), selection.arg_tensor(1)
        specialize(x, weight, *(selection.arg_optional_tensor(i) for i in range(2, 6)))
        selection.attr_float(6), selection.attr_int(7), selection.attr_str(9), selection.attr_str(10)
        rows = weight.t.shape[0] * STRIP
        returns(selection, torch.float32, x.t.shape[0], rows // 2 if selection.attr_int(8).v else rows)

    def eager_execute(self, *arguments: Any) -> Tensor:
        """The reference. Unlike the CPU kernels, it does not round activations."""
        x, weight, scales, gains, bias, addend, epsilon, width, gated, form, _ = arguments
        x = x if gains is None else rms_norm(x, gains, epsilon, width)
        y = product(x, weight, scales, form) + sum(each for each in (bias, addend) if each is not None)
        return swiglu(y) if gated else y

    def generate(self, selection: Any, builder: Any) -> None:
        epsilon, width, gated, name, lowering = (each.v for each in selection.arg_descs[6:])
        (x,), weight, scales, gains, bias, addend = bound(selection, builder, 6)
        tokens, (strips, groups) = token_count(selection.arg_descs[0].t), selection.arg_descs[1].t.shape[:2]
        form, fusion = FORMATS[name], Fusion(bool(bias), bool(addend), bool(gated))
        if lowering == GPU:
            if gains:
                (x,) = call(builder, normalize(tokens, groups * GROUP, epsilon, width), x, *gains)
            function = gpu.matmul(form, tokens, strips, groups, fusion)
        else:
            if gains or form.quantized:
                norm = (epsilon, width) if gains else None
                (x,) = call(builder, activations.prepare(ISAS[lowering], form, tokens, groups, norm), x, *gains)
            function = cpu.matmul(ISAS[lowering], form, tokens, strips, groups, fusion)
        builder.yield_results(*call(builder, function, x, *weight, *scales, *bias, *addend))


class _Normalized(CustomOp):
    """RMSNorm on its own."""

    signature = "normalized(Tensor x, Tensor gains, float epsilon, int width, str lowering) -> (Tensor)"

    def select(self, selection: Any) -> None:
        specialize(x := selection.arg_tensor(0), selection.arg_tensor(1))
        selection.attr_float(2), selection.attr_int(3), selection.attr_str(4)
        returns(selection, torch.float32, *x.t.shape)

    def eager_execute(self, x: Tensor, gains: Tensor, epsilon: float, width: int, _: str) -> Tensor:
        return rms_norm(x, gains, epsilon, width)

    def generate(self, selection: Any, builder: Any) -> None:
        x, (epsilon, width, lowering) = selection.arg_descs[0].t, (each.v for each in selection.arg_descs[2:])
        if lowering == GPU:
            function = normalize(token_count(x), x.shape[1], epsilon, width)
        else:
            function = activations.prepare(ISAS[lowering], F32, token_count(x), x.shape[1] // GROUP, (epsilon, width))
        builder.yield_results(*call(builder, function, *builder.arg_bindings[:2]))


packed_linear, normalized = (CustomOp.register(each, library=LIBRARY) for each in (_PackedLinear, _Normalized))
