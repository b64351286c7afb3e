"""The kernels of Gated DeltaNet that CPUs and GPUs share, and the frame of each one's delta rule.

A layer takes three dispatches: the convolution, the delta rule, and a gated norm. The first two go through a run's
tokens in order, and keep their parts of the recurrent state in the rows that `Transition` names. A token's work is the
same wherever its run starts, so no result depends on how a text is chunked.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.matmul import times_sigmoid
from aot.kernels.vectors import Buffer, Index, Loop, Value
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import Transition
from runtime.format.stages import DeltaNet

L2_EPSILON = 1e-6  # In the norm of queries and keys.
_CHANNELS_AT_ONCE = 128


class DeltaNetSpec(NamedTuple):
    net: DeltaNet
    tokens: Dim
    vector_rows: Dim  # Of each of the layer's vectors: one, or one for each token.
    epsilon: float

    @property
    def in_width(self) -> int:
        return round_up(sum(self.net.projections.values()), GROUP)

    @property
    def mixed_width(self) -> int:
        return round_up(self.net.channels, GROUP)

    @property
    def out_width(self) -> int:
        return round_up(self.net.value_width, GROUP)

    @property
    def columns(self) -> int:
        """A head's matrix is stored in blocks of so many columns, each `[key_dim, columns]`."""
        return math.gcd(GROUP, self.net.value_dim)


class StatePool:
    """Declares `transitions, pool`, which are a kernel's last inputs. The pool is its first result too."""

    def __init__(self, kernel: Kernel, spec: DeltaNetSpec) -> None:
        self._kernel, self._size = kernel, spec.net.state_size
        self._transitions = kernel.input("i32", spec.tokens, len(Transition))
        self._pool = kernel.in_place("f32", "state_rows", self._size)

    def field(self, token: Value, column: Transition) -> Value:
        return self._transitions.load(token * len(Transition) + column)

    def row(self, number: Value) -> Buffer:
        return self._pool.after(number.to("index") * self._size)

    @contextmanager
    def run(self, first: Value, start: Value, offsets: range, lanes: int = 0) -> Iterator[Loop]:
        """Loop over the run that starts at this token, if one does. It carries these places of the state."""
        kernel, zero = self._kernel, self._kernel.constant(0, "f32", lanes)
        end = first + self.field(first, Transition.RUN_LENGTH).to("index")
        with kernel.loop(first, end, carry=[zero] * len(offsets)) as token:
            with kernel.when(self.field(token.index, Transition.LOADS).is_not_zero(), token.carried) as loaded:
                source = self.field(token.index, Transition.SOURCE)
                row = self.row(source.max(0)).after(start)
                loaded.carried = [source.below(0).select(zero, row.load(at, lanes)) for at in offsets]
            token.carried = loaded.carried
            yield token
            with kernel.when(self.field(token.index, Transition.STORES).is_not_zero()):
                row = self.row(self.field(token.index, Transition.TARGET)).after(start)
                for at, value in zip(offsets, token.carried, strict=True):
                    row.store(at, value)


def convolve(kernel: Kernel, spec: DeltaNetSpec) -> Function:
    """`(projected, taps, transitions, pool) -> pool, mixed`, which is SiLU of the convolution."""
    net, lanes = spec.net, kernel.lanes_for(spec.net.channels)
    projected = kernel.vectors(spec.tokens, spec.in_width)
    taps = kernel.vectors(spec.vector_rows, round_up(net.conv_size * net.channels, GROUP))
    pool, mixed = StatePool(kernel, spec), kernel.output("f32", spec.tokens, spec.mixed_width)
    share, first, _ = kernel.workgroup(-(-net.channels // _CHANNELS_AT_ONCE), spec.tokens)
    start, history = share * _CHANNELS_AT_ONCE, range(0, (net.conv_size - 1) * net.channels, net.channels)
    with kernel.spread((start.like(net.channels) - start).min(_CHANNELS_AT_ONCE) // (lanes or 1)) as each:
        channel = start + each.index * (lanes or 1)
        with pool.run(first, channel + net.matrices_size, history, lanes) as token:
            inputs = [*token.carried, projected(token.index).load(channel, lanes)]
            value = inputs[0].like(0)
            for tap, number in enumerate(inputs):
                value = number.fma(taps(token.index).load(channel + tap * net.channels, lanes), value)
            mixed.store(token.index * spec.mixed_width + channel, times_sigmoid(value, value))
            token.carried = inputs[1:]
    return kernel.finish("convolve")


class RuleOperands:
    """Declares the delta rule's `(mixed, projected, A_log, dt_bias, transitions, pool) -> pool, out`."""

    def __init__(self, kernel: Kernel, spec: DeltaNetSpec) -> None:
        self._kernel, self._spec, self._net = kernel, spec, spec.net
        self.mixed = kernel.input("f32", spec.tokens, spec.mixed_width)
        self._projected = kernel.vectors(spec.tokens, spec.in_width)
        width = round_up(spec.net.value_heads, GROUP)
        self._log_rates, self._biases = (kernel.vectors(spec.vector_rows, width) for _ in range(2))
        self.pool, self.out = StatePool(kernel, spec), kernel.output("f32", spec.tokens, spec.out_width)

    def starts(self, token: Value, column: Value) -> tuple[Value, Value, Value]:
        """Return where the query, the key and the value for a column of the output are in `mixed`."""
        net, row = self._net, token * self._spec.mixed_width
        query = row + column // (net.value_width // net.key_heads) * net.key_dim
        return query, query + net.key_width, row + column + 2 * net.key_width

    def gates(self, token: Value, column: Value) -> tuple[Value, Value]:
        """Return the factor by which the column's head decays, and the share of its error that it corrects."""
        net, exp, head = self._net, self._kernel.exp, column // self._net.value_dim
        gates = self._projected(token).after(head + (net.channels + net.value_width))
        step = _softplus(gates.load(net.value_heads) + self._biases(token).load(head), exp)
        decay = exp(exp(self._log_rates(token).load(head)) * step * -1)
        return decay, times_sigmoid(decay.like(1), gates.load(0))

    @staticmethod
    def correction(value: Value, recalled: Value, key_squares: Value, decay: Value, rate: Value) -> Value:
        """Return what the decayed matrix gains for each unit of the key. `recalled` is the key times the old one."""
        shrink = key_squares.inverse_rms(1, L2_EPSILON)
        return recalled.fma(decay * shrink * -1, value) * (rate * shrink)

    def store(self, token: Value, column: Index, product: Value, query_squares: Value) -> None:
        """Store the query's product with the new matrix."""
        factor = query_squares.inverse_rms(1, L2_EPSILON) * self._net.key_dim**-0.5
        self.out.store(token * self._spec.out_width + column, product * factor)


def _softplus(x: Value, exp: Callable[[Value], Value]) -> Value:
    small = exp(x.apply("math.absf") * -1)
    series = small * small.fma(small.fma(small.like(1 / 3), small.like(-0.5)), small.like(1))
    return x.max(0) + small.below(0.02).select(series, (small + 1).apply("math.log"))  # Near 1, a log is rough.


def gated_norm(kernel: Kernel, spec: DeltaNetSpec) -> Function:
    """`(out, projected, weight) -> norm(out) * silu(gates)`, where each head has its own RMSNorm."""
    net, dim, lanes = spec.net, spec.net.value_dim, kernel.lanes_for(spec.net.value_dim)
    x, projected = (kernel.vectors(spec.tokens, width) for width in (spec.out_width, spec.in_width))
    weight, y = (
        kernel.vectors(spec.vector_rows, round_up(dim, GROUP)),
        kernel.output("f32", spec.tokens, spec.out_width),
    )
    head, token, _ = kernel.workgroup(net.value_heads, spec.tokens)
    own, row = x(token).after(head * dim), y.after(token * spec.out_width)
    factor = kernel.reduce(own, dim, lambda value, before: value.fma(value, before)).inverse_rms(dim, spec.epsilon)
    with kernel.spread(dim // (lanes or 1)) as each:
        column = each.index * (lanes or 1)
        gate = projected(token).load(head * dim + column + net.channels, lanes)
        normed = own.load(column, lanes) * factor * weight(token).load(column, lanes)
        row.store(head * dim + column, normed * times_sigmoid(gate, gate))
    with kernel.spread(spec.out_width - net.value_width) as each:
        row.store(each.index + net.value_width, factor.like(0))
    return kernel.finish("gated_norm")
