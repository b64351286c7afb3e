"""The small kernels that finish a block's output, row by row. One source serves CPUs and GPUs.

A weight has a row for each token in a build with tenants, and else one for all.
"""

from collections.abc import Iterator

from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.heads import Heads
from aot.kernels.matmul import NormSettings, activate, times_sigmoid
from aot.kernels.vectors import Buffer, Value
from runtime.format.layout import GROUP
from runtime.format.stages import Activation

_CAPPED_AT_ONCE = 4096


def _columns(kernel: Kernel, width: int) -> Iterator[tuple[Value, int]]:
    """Yield, for the body of a loop over a row, its column and the lanes to take from there."""
    lanes = kernel.lanes_for(width)
    with kernel.spread(width // (lanes or 1)) as each:
        yield each.index * (lanes or 1), lanes


def _inverse_rms(kernel: Kernel, x: Buffer, width: int, norm: NormSettings) -> Value:
    squares = kernel.reduce(x, width, lambda value, partial_sum: value.fma(value, partial_sum))
    return squares.inverse_rms(norm[1], norm[0])


def add_norm(
    kernel: Kernel, tokens: Dim, weights: Dim, width: int, norm: NormSettings, has_addend: bool, has_scale: bool
) -> Function:
    """`(x, weight, then any of addend and scale) -> (addend + norm(x)) * scale`."""
    token = kernel.workgroup_per_row(tokens)
    x, weight = (kernel.vectors(rows, width)(token) for rows in (tokens, weights))
    addend = kernel.vectors(tokens, width)(token) if has_addend else None
    scale = kernel.vectors(weights, GROUP)(token).load(0) if has_scale else None
    y, factor = kernel.output("f32", tokens, width), _inverse_rms(kernel, x, width, norm)
    for column, lanes in _columns(kernel, width):
        value = x.load(column, lanes) * factor * weight.load(column, lanes)
        value = value + addend.load(column, lanes) if addend else value
        y.store(token * width + column, value * scale if scale else value)
    return kernel.finish("add_norm")


def per_layer_input(kernel: Kernel, tokens: Dim, weights: Dim, width: int, norm: NormSettings) -> Function:
    """`(gate, looked up, projected, weight) -> gelu(gate) * (looked up + norm(projected)) / sqrt(2)`."""
    token = kernel.workgroup_per_row(tokens)
    gate, looked_up, projected, weight = (kernel.vectors(rows, width)(token) for rows in (*[tokens] * 3, weights))
    y, factor = kernel.output("f32", tokens, width), _inverse_rms(kernel, projected, width, norm)
    for column, lanes in _columns(kernel, width):
        own = looked_up.load(column, lanes) + projected.load(column, lanes) * factor * weight.load(column, lanes)
        y.store(token * width + column, activate(Activation.GEGLU, gate.load(column, lanes), own * 0.5**0.5))
    return kernel.finish("per_layer_input")


def add_gated(kernel: Kernel, tokens: Dim, width: int, logits_width: int, gate_column: int) -> Function:
    """`(residual, x, logits) -> residual + x * sigmoid(one of the logits)`."""
    token = kernel.workgroup_per_row(tokens)
    residual, x, logits = (kernel.vectors(tokens, each)(token) for each in (width, width, logits_width))
    y, gate = kernel.output("f32", tokens, width), logits.load(gate_column)
    for column, lanes in _columns(kernel, width):
        value = x.load(column, lanes)
        y.store(token * width + column, residual.load(column, lanes) + times_sigmoid(value, value.like(gate)))
    return kernel.finish("add_gated")


def gate_heads(kernel: Kernel, tokens: Dim, heads: Heads) -> Function:
    """`(attention's output, qkv) -> the output times the sigmoid of the gates that follow each query`."""
    x, qkv = (kernel.vectors(tokens, width) for width in (heads.out_width, heads.in_width))
    y, lanes = kernel.output("f32", tokens, heads.out_width), kernel.lanes_for(heads.dim)
    head, token, _ = kernel.workgroup(-(-heads.out_width // heads.dim), tokens)  # Any padding is 0, whatever its gate.
    start, gates = head * heads.dim, qkv(token).after((head.min(heads.queries - 1) * 2 + 1) * heads.dim)
    with kernel.spread((start.like(heads.out_width) - start).min(heads.dim) // (lanes or 1)) as each:
        column = each.index * (lanes or 1)
        gated = times_sigmoid(x(token).load(start + column, lanes), gates.load(column, lanes))
        y.store(token * heads.out_width + start + column, gated)
    return kernel.finish("gate_heads")


def soft_cap(kernel: Kernel, tokens: Dim, width: int, cap: float) -> Function:
    """`(x) -> cap * tanh(x / cap)`. What is not finite stays as it is, so that an overflow is still noticed."""
    x, y = kernel.input("f32", tokens, width), kernel.output("f32", tokens, width)
    share, token, _ = kernel.workgroup(-(-width // _CAPPED_AT_ONCE), tokens)
    lanes, start = kernel.lanes_for(width), share * _CAPPED_AT_ONCE
    with kernel.spread((start.like(width) - start).min(_CAPPED_AT_ONCE) // (lanes or 1)) as each:
        at = token * width + start + each.index * (lanes or 1)
        value = x.load(at, lanes)
        capped = times_sigmoid(value.like(2 * cap), value * (2 / cap)) - cap
        y.store(at, value.apply("math.absf").below(3e38).select(capped, value))
    return kernel.finish("soft_cap")
