"""Gated DeltaNet for one layer, from the output of its first Linear to the input of its last."""

import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from aot.kernels import delta_net as kernels
from aot.kernels.lowering import Emit, Lowering, Ref
from aot.ops.custom_op import Args, Op
from runtime.format.manifest import EMPTY_STATE
from runtime.format.stages import DeltaNet

_CHUNK = 64  # Tokens whose corrections torch solves for at once.


class State(NamedTuple):
    matrices: Tensor  # [batch, value_heads, key_dim, value_dim]
    history: Tensor  # [batch, conv_size - 1, channels]


def delta_net(
    projected: Tensor,
    vectors: Sequence[Tensor | None],
    transitions: Tensor | None,
    pool: Tensor,
    net: DeltaNet,
    epsilon: float,
    lowering: str,
) -> tuple[Tensor, Tensor]:
    """Return the updated pool of recurrent states, and the output. Widths are padded.

    `vectors` are those of `DeltaNetStage`, each with one row or one for each token. The pool is f32
    `[rows, net.state_size]`, and `runtime.format.manifest` describes the transitions.
    """
    return _delta_net(projected, *vectors, transitions, pool, json.dumps(astuple(net)), epsilon, lowering)


def advance(
    net: DeltaNet, projected: Tensor, vectors: Sequence[Tensor], epsilon: float, state: State | None = None
) -> tuple[Tensor, State]:
    """Return the output for `[batch, tokens, width]` in plain torch, and the state after it. Nothing is padded."""
    taps, log_rates, biases, norm_weight = vectors
    channels, gates, rates, steps = projected.split([*net.projections.values()], -1)
    count, shapes = (
        projected.shape[1],
        [(net.value_heads, net.key_dim, net.value_dim), (net.conv_size - 1, net.channels)],
    )
    matrices, history = state or (torch.zeros(len(projected), *each) for each in shapes)
    inputs = torch.cat([history, channels], 1)
    mixed = torch.stack([inputs[:, at : at + count] * tap for at, tap in enumerate(taps.chunk(net.conv_size))]).sum(0)
    queries, keys, values = functional.silu(mixed).split([net.key_width, net.key_width, net.value_width], -1)
    by_token = [
        _unit_heads(net, queries) * net.key_dim**-0.5,
        _unit_heads(net, keys),
        values.unflatten(-1, (-1, net.value_dim)),
        rates.sigmoid()[..., None],
        -(log_rates.exp() * functional.softplus(steps + biases))[..., None],
    ]
    outputs = []
    for chunk in zip(*(each.transpose(1, 2).split(_CHUNK, 2) for each in by_token), strict=True):
        output, matrices = _delta_rule(matrices, *chunk)
        outputs.append(output)
    normed = functional.rms_norm(torch.cat(outputs, 2).transpose(1, 2), [net.value_dim], norm_weight, epsilon)
    return normed.flatten(2) * functional.silu(gates), State(matrices, inputs[:, count:].clone())


def _unit_heads(net: DeltaNet, x: Tensor) -> Tensor:
    """Return each value head's query or key, with a length of 1."""
    heads = x.unflatten(-1, (-1, net.key_dim)).repeat_interleave(net.value_heads // net.key_heads, -2)
    return heads * (heads.square().sum(-1, keepdim=True) + kernels.L2_EPSILON).rsqrt()


def _delta_rule(
    matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """Take `[batch, heads, tokens, width]` at once. A token's correction is linear in those of the tokens before it."""
    sums = log_decays.double().cumsum(2)
    since_start, between = sums.exp().float(), (sums - sums.mT).clamp(max=0).exp().tril().float()
    errors = rates * (values - since_start * (keys @ matrices))
    overlaps = rates * between * (keys @ keys.mT)
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    output = since_start * (queries @ matrices) + (between * (queries @ keys.mT)) @ corrections
    return output, since_start[:, :, -1:] * matrices + (keys.mT * between[:, :, -1:]) @ corrections


class _DeltaNet(Op):
    signature = (
        "delta_net(Tensor projected, Tensor taps, Tensor log_rates, Tensor biases, Tensor norm_weight,"
        " Tensor transitions, Tensor pool, str net, float epsilon) -> (Tensor, Tensor)"
    )

    def reference(self, args: Args) -> tuple[Tensor, Tensor]:
        net, pool = DeltaNet(*json.loads(args.net)), args.pool.clone()
        spec = kernels.DeltaNetSpec(net, 1, 1, args.epsilon)
        sizes = net.conv_size * net.channels, net.value_heads, net.value_heads, net.value_dim
        vectors = [*zip((args.taps, args.log_rates, args.biases, args.norm_weight), sizes, strict=True)]
        used, out = (
            net.matrices_size + (net.conv_size - 1) * net.channels,
            torch.zeros(len(args.projected), spec.out_width),
        )
        for token, (source, target, *_) in enumerate(args.transitions.tolist()):
            blocks, history = pool[source, :used].tensor_split([net.matrices_size])
            matrices = blocks.view(1, net.value_heads, -1, net.key_dim, spec.columns).transpose(2, 3).flatten(3)
            state = None if source == EMPTY_STATE else State(matrices, history.view(1, -1, net.channels))
            projected = args.projected[None, token, None, : sum(net.projections.values())]
            own = [each[token % len(each), :size] for each, size in vectors]
            out[token, : net.value_width], state = advance(net, projected, own, args.epsilon, state)
            blocks = state.matrices.unflatten(3, (-1, spec.columns)).transpose(2, 3)
            pool[target, :used] = torch.cat([blocks.flatten(), state.history.flatten()])
        return pool, out

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        x, transitions = args.projected, args.transitions
        spec = kernels.DeltaNetSpec(DeltaNet(*json.loads(args.net)), x.rows(), args.taps.rows(), args.epsilon)
        pool, mixed = emit(kernels.convolve(lowering.new_kernel(), spec), x, args.taps, transitions, args.pool)
        pool, out = emit(lowering.delta_rule(spec), mixed, x, args.log_rates, args.biases, transitions, pool)
        return [pool, *emit(kernels.gated_norm(lowering.new_kernel(), spec), out, x, args.norm_weight)]


_delta_net = _DeltaNet.define()
