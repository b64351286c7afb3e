"""A Linear on packed weights, with the work before and after it that a CPU kernel can fuse."""

from typing import Any

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.formats import FORMATS, STRIP, Format, dequantize
from aot.kernels import activations, matmul, portable
from aot.kernels.isa import ISAS
from aot.ops.glue import LIBRARY, PORTABLE, call, returns, specialize, token_count

Norm = tuple[Tensor, float, int]  # RMSNorm's weight, its epsilon, and the width without padding.


def linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    form: Format,
    lowering: str,
    norm: Norm | None = None,
    addend: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """`norm(x) @ W.T + addend`, in f32. If `gated`, W's rows alternate gate and up, and SwiGLU halves the width."""
    if lowering != PORTABLE:
        gains, epsilon, width = norm or (None, 0.0, 0)
        return packed_linear(x, weight, scales, gains, addend, epsilon, width, int(gated), form.name, lowering)
    x = _normalize(x, norm)
    if form.quantized:
        y = packed_linear(x, weight, scales, None, None, 0.0, 0, 0, form.name, PORTABLE)
    else:
        y = (x @ dequantize(weight, None, form).T).contiguous()
    return _finish(y, addend, gated)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    gains, epsilon, width = norm
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) / width + epsilon) * gains


def _finish(y: Tensor, addend: Tensor | None, gated: bool) -> Tensor:
    y = y if addend is None else y + addend
    return torch.nn.functional.silu(y[:, 0::2]) * y[:, 1::2] if gated else y


class _PackedLinear(CustomOp):
    signature = (
        "packed_linear(Tensor x, Tensor weight, Tensor? scales, Tensor? gains, Tensor? addend,"
        " float epsilon, int width, int gated, str form, str lowering) -> (Tensor)"
    )

    def select(self, selection: Any) -> None:
        x, weight = selection.arg_tensor(0), selection.arg_tensor(1)
        specialize(x, weight, *(selection.arg_optional_tensor(i) for i in (2, 3, 4)))
        selection.attr_float(5), selection.attr_int(6), selection.attr_str(8), selection.attr_str(9)
        rows = weight.t.shape[0] * STRIP
        returns(selection, torch.float32, x.t.shape[0], rows // 2 if selection.attr_int(7).v else rows)

    def eager_execute(self, *arguments: Any) -> Tensor:
        """The reference. Unlike the CPU kernels, it does not round activations."""
        x, weight, scales, gains, addend, epsilon, width, gated, form, _ = arguments
        x = _normalize(x, None if gains is None else (gains, epsilon, width))
        return _finish(x @ dequantize(weight, scales, FORMATS[form]).T, addend, gated)

    def generate(self, selection: Any, builder: Any) -> None:
        epsilon, width, gated, name, lowering = (each.v for each in selection.arg_descs[5:])
        form, (x, weight, *given) = FORMATS[name], builder.arg_bindings
        scales, gains, addend = ([given.pop(0)] if hasattr(each, "t") else [] for each in selection.arg_descs[2:5])
        tokens, (strips, groups) = token_count(selection.arg_descs[0].t), selection.arg_descs[1].t.shape[:2]
        if lowering == PORTABLE:
            function = portable.matmul(form, tokens, strips, groups)
        else:
            if gains or form.quantized:
                norm = (epsilon, width) if gains else None
                (x,) = call(builder, activations.prepare(ISAS[lowering], form, tokens, groups, norm), x, *gains)
            function = matmul.matmul(ISAS[lowering], form, tokens, strips, groups, bool(addend), bool(gated))
        builder.yield_results(*call(builder, function, x, weight, *scales, *addend))


packed_linear = CustomOp.register(_PackedLinear, library=LIBRARY)
