"""Copies between the host's memory and a GPU's, as the first and last dispatches of a step.

The GPU reads and writes the host's memory over the bus, so each argument and result crosses just once, in whole lines.
"""

from torch import Tensor

from aot.kernels import inputs as kernels
from aot.kernels.dispatch import Function, Kernel
from aot.ops.custom_op import ELEMENTS, Args, PortableOp


class _Copy(PortableOp):
    """Returns a copy of `x`. If there is a `target`, the copy is made in its memory."""

    signature = "copy(Tensor x, Tensor? target) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        return args.x.clone()

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.copy(kernel, ELEMENTS[args.x.dtype], (args.x.rows(), *args.x.shape[1:]), bool(args.target))


copy = _Copy.define()
