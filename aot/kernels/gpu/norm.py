"""RMSNorm on a GPU, with a workgroup for each token."""

from functools import cache, partial

from aot.kernels.arena import Arena
from aot.kernels.dispatch import Dim, Function
from aot.kernels.gpu.workgroup import THREADS, GpuKernel
from aot.kernels.vectors import Buffer, Value
from runtime.format.layout import Field


@cache
def normalize(tokens: Dim, width: int, epsilon: float, true_width: int, has_tenants: bool = False) -> Function:
    """`(x, gains, then any of tenants and arena) -> y`. `true_width` leaves out the padding."""
    kernel = GpuKernel()
    x, gains, y = kernel.input("f32", tokens, width), kernel.input("f32", width), kernel.output("f32", tokens, width)
    _, token, _ = kernel.workgroup(1, tokens)
    gain = partial(Arena(kernel, tokens, ("f32", 0)).load, token, Field.GAINS, gains) if has_tenants else gains.load
    start = token * width
    factor = inverse_rms(kernel, x.after(start), width, epsilon, true_width)
    with kernel.spread(width) as column:
        y.store(start + column.index, x.load(start + column.index) * factor * gain(column.index))
    return kernel.finish("normalize")


def inverse_rms(kernel: GpuKernel, x: Buffer, width: int, epsilon: float, true_width: int) -> Value:
    with kernel.loop(kernel.thread, width, THREADS, [kernel.constant(0, "f32")]) as column:
        value = x.load(column.index)
        column.carried = [value.fma(value, column.carried[0])]
    return kernel.sum(column.carried[0]).inverse_rms(true_width, epsilon)
