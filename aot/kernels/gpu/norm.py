"""RMSNorm on a GPU, with a workgroup for each token."""

from functools import partial

from aot.kernels.delta_buffer import DeltaBufferView
from aot.kernels.dispatch import Dim, Function
from aot.kernels.gpu.workgroup import GpuKernel
from aot.kernels.vectors import Buffer, Value
from runtime.format.layout import Field


def normalize(
    kernel: GpuKernel, tokens: Dim, width: int, epsilon: float, true_width: int, has_tenants: bool
) -> Function:
    """`(x, norm_weight, then any of tenants and deltas) -> y`. `true_width` leaves out the padding."""
    x, weight = kernel.input("f32", tokens, width), kernel.input("f32", width)
    y = kernel.output("f32", tokens, width)
    token = kernel.workgroup_per_row(tokens)
    deltas = DeltaBufferView(kernel, tokens, ("f32", 0)) if has_tenants else None
    load_weight = partial(deltas.load, token, Field.NORM_WEIGHT, weight) if deltas else weight.load
    start = token * width
    factor = inverse_rms(kernel, x.after(start), width, epsilon, true_width)
    with kernel.spread(width) as column:
        y.store(start + column.index, x.load(start + column.index) * factor * load_weight(column.index))
    return kernel.finish("normalize")


def inverse_rms(kernel: GpuKernel, x: Buffer, width: int, epsilon: float, true_width: int) -> Value:
    squares = kernel.reduce(x, width, lambda value, partial_sum: value.fma(value, partial_sum))
    return squares.inverse_rms(true_width, epsilon)
