"""The ops that finish a block's output, row by row. A weight has one row, or one for each token."""

from torch import Tensor

from aot.kernels import blocks as kernels
from aot.kernels.dispatch import Function, Kernel
from aot.ops.custom_op import Args, PortableOp
from aot.ops.linear import activate, add_present, rms_norm
from runtime.format.stages import Activation


class _AddNorm(PortableOp):
    """Returns `(addend + norm(x)) * scale`. Of a row of `scale`, only the first number counts."""

    signature = "add_norm(Tensor x, Tensor weight, Tensor? addend, Tensor? scale, float epsilon, int width) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        y = add_present(args.addend, rms_norm(args.x, args.weight, args.epsilon, args.width))
        return y if args.scale is None else y * args.scale[:, :1]

    def write(self, args: Args, kernel: Kernel) -> Function:
        sizes = args.x.rows(), args.weight.rows(), args.x.shape[1]
        return kernels.add_norm(kernel, *sizes, (args.epsilon, args.width), bool(args.addend), bool(args.scale))


class _PerLayerInput(PortableOp):
    signature = (
        "per_layer_input(Tensor gate, Tensor looked_up, Tensor projected, Tensor weight, float epsilon, int width)"
        " -> Tensor"
    )

    def reference(self, args: Args) -> Tensor:
        own = args.looked_up + rms_norm(args.projected, args.weight, args.epsilon, args.width)
        return activate(Activation.GEGLU, args.gate, own * 0.5**0.5)

    def write(self, args: Args, kernel: Kernel) -> Function:
        sizes = args.gate.rows(), args.weight.rows(), args.gate.shape[1]
        return kernels.per_layer_input(kernel, *sizes, (args.epsilon, args.width))


class _AddGated(PortableOp):
    signature = "add_gated(Tensor residual, Tensor x, Tensor logits, int column) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        return args.residual + args.x * args.logits[:, args.column, None].sigmoid()

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.add_gated(kernel, args.x.rows(), args.x.shape[1], args.logits.shape[1], args.column)


class _SoftCap(PortableOp):
    signature = "soft_cap(Tensor x, float cap) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        return ((args.x / args.cap).tanh() * args.cap).where(args.x.isfinite(), args.x)

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.soft_cap(kernel, args.x.rows(), args.x.shape[1], args.cap)


add_norm = _AddNorm.define()
per_layer_input = _PerLayerInput.define()
add_gated = _AddGated.define()
soft_cap = _SoftCap.define()
