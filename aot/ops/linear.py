"""A Linear on packed weights, with the work before and after it that the kernels fuse, and RMSNorm."""

import torch
from torch import Tensor

from aot.kernels.lowering import Emit, Input, Lowering, NormRef, Ref
from aot.kernels.matmul import MatmulSpec
from aot.ops.custom_op import Args, Op
from aot.quant.formats import Format, dequantize
from aot.quant.parts import Part, Parts, parse, spell, views
from runtime.format.layout import GROUP
from runtime.format.stages import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

Norm = tuple[Tensor, float, int]  # RMSNorm's weight, its epsilon, and the width without padding.

_BLOCKS_AT_ONCE = 1024  # The reference holds about so much of a matrix as floats.


def linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    fmt: Format | Parts,
    lowering: str,
    norm: Norm | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = Activation.NONE,
    input_scales: Tensor | None = None,
) -> Tensor:
    """Return `(norm(x) * input_scales) @ W.T + bias + residual`, in f32.

    With an `activation`, rows alternate gate and up, and it joins them.
    """
    parts = (Part(fmt, 0, weight.shape[0]),) if isinstance(fmt, Format) else fmt
    norm_weight, epsilon, width = norm or (None, 0.0, 0)
    tensors = (x, weight, scales, norm_weight, input_scales, bias, residual)
    return _packed_linear(*tensors, epsilon, width, activation.value, spell(parts), lowering)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, width: int) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) / width + epsilon) * weight


def packed_matmul(x: Tensor, weight: Tensor, scales: Tensor | None, fmt: Format) -> Tensor:
    """Return `x @ W.T` in torch. Unlike the CPU's kernels, it does not round activations."""
    step = max(1, _BLOCKS_AT_ONCE // weight.shape[1])
    parts = [slice(at, at + step) for at in range(0, len(weight), step)]
    matrices = (dequantize(weight[each], None if scales is None else scales[each], fmt) for each in parts)
    return torch.cat([x @ each.T for each in matrices], 1)


def base_product(x: Tensor, args: Args) -> Tensor:
    """Return the product with an op's `weight, scales, input_scales, parts`."""
    x = x if args.input_scales is None else x * args.input_scales
    matrices = views(args.weight, args.scales, parse(args.parts), x.shape[1] // GROUP)
    return torch.cat([packed_matmul(x, *each) for each in matrices], 1)


def matmul_spec(args: Args) -> MatmulSpec:
    """Return the spec of an op's `x, weight, input_scales, bias, residual, activation, parts`."""
    parts = parse(args.parts)
    sizes = (args.x.rows(), parts[-1].end, args.x.shape[1] // GROUP)
    spec = MatmulSpec(parts[0].fmt, *sizes, bool(args.bias), bool(args.residual), Activation(args.activation))
    return spec._replace(split=parts if args.weight and len(parts) > 1 else (), scaled=bool(args.input_scales))


def activate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    if activation == Activation.GEGLU:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    if activation == Activation.CLAMPED_SWIGLU:
        gate = gate.clamp(max=SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    return torch.nn.functional.silu(gate) * up


def join_pairs(activation: str, y: Tensor) -> Tensor:
    """Apply any activation to outputs that alternate between gate and up."""
    return activate(activation, y[:, 0::2], y[:, 1::2]) if activation else y


def add_present(*terms: Tensor | None) -> Tensor:
    first, *others = (each for each in terms if each is not None)
    return sum(others, first)


class _PackedLinear(Op):
    signature = (
        "packed_linear(Tensor x, Tensor weight, Tensor? scales, Tensor? norm_weight, Tensor? input_scales,"
        " Tensor? bias, Tensor? residual, float epsilon, int width, str activation, str parts) -> Tensor"
    )

    def reference(self, args: Args) -> Tensor:
        x = args.x if args.norm_weight is None else rms_norm(args.x, args.norm_weight, args.epsilon, args.width)
        y = add_present(args.bias, args.residual, base_product(x, args))
        return join_pairs(args.activation, y)

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        norm = NormRef(args.norm_weight, args.epsilon, args.width) if args.norm_weight else None
        operands = [args.weight, args.scales, args.bias, args.residual]
        return lowering.linear(emit, matmul_spec(args), Input(args.x, norm, args.input_scales), operands)


class _RmsNorm(Op):
    signature = "rms_norm(Tensor x, Tensor weight, float epsilon, int width) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        return rms_norm(args.x, args.weight, args.epsilon, args.width)

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        return lowering.rms_norm(emit, args.x, NormRef(args.weight, args.epsilon, args.width))


_packed_linear = _PackedLinear.define()
normalized = _RmsNorm.define()
