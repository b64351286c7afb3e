"""Takes passages through one layer, and stops before each Linear with all of its inputs.

Only one Linear's inputs and matrix are in memory at a time. A stream is the passages as one version of the model sees
them. The first is the float model's, and the last goes on with the matrices that the visitor gives.
"""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import torch
from torch import Tensor

from aot.architectures.config import ModelConfig
from aot.model.reference import Network, Tensors
from aot.ops.linear import swiglu
from aot.quant.matrices import check_finite, join_rows, split_rows
from runtime.format.layout import ROUTER, Projections, projections
from runtime.system.errors import IngotError


class Stop(NamedTuple):
    name: str  # Of the Linear.
    matrix: Tensor
    inputs: Tensor  # [streams, tokens, in]
    residual: Tensor | None  # What its outputs are added to, likewise.


def through_layer(
    config: ModelConfig,
    tensors: Tensors,
    number: int,
    states: Tensor,
    visit: Callable[[Stop], Tensor],
    before_experts: Callable[[Tensor], None] | None = None,
) -> None:
    """Updates `states`, `[streams, passages, tokens, hidden]`. `before_experts` gets the last stream's inputs."""
    layer, plain, inputs = f"model.layers.{number}", Network(config, tensors), states

    def for_each(networks: list[Network], work: Callable[[Network, Tensor], Tensor], out: Tensor | None) -> Tensor:
        """Of `inputs`, a passage at a time, which keeps attention's and the gate's temporaries small."""
        made = out
        for stream, network in enumerate(networks):
            for passage, x in enumerate(inputs[stream]):
                y = work(network, x[None])[0]
                made = torch.zeros(*states.shape[:3], y.shape[-1]) if made is None else made
                made[stream, passage] += y
        assert made is not None
        return made

    def run(kind: str, linear: Projections) -> Tensor:
        parts, networks = [f"{layer}.{part}" for part in linear.rows], []
        stop = _stop(plain, number, kind, inputs.flatten(1, 2), None if linear.norm else states.flatten(1, 2))
        for each in [stop.matrix, visit(stop)][-len(states) :]:
            split = split_rows(each, list(linear.rows.values()), linear.is_gated)
            own = {f"{part}.weight": rows for part, rows in zip(parts, split, strict=True)}
            networks.append(Network(config, ChainMap(own, tensors)))  # type: ignore[arg-type]
        if not linear.norm:
            return for_each(networks, lambda network, x: network.linear(parts[0], x), states)
        block, work = parts[0].rpartition(".")[0], Network.gated if linear.is_gated else Network.attended
        return for_each(networks, lambda network, x: work(network, block, x), None)

    for kind, linear in projections(asdict(config)).items():
        if linear.norm:
            inputs = plain.norm(f"{layer}.{linear.norm}.weight", states)
        if kind == ROUTER:
            if before_experts:
                before_experts(_stop(plain, number, kind, inputs.flatten(1, 2)).inputs[-1])
            return _through_experts(plain, number, states.flatten(1, 2), inputs.flatten(1, 2), visit)
        inputs = run(kind, linear)


def _stop(network: Network, number: int, kind: str, inputs: Tensor, residual: Tensor | None = None) -> Stop:
    name, linear = f"layers.{number}.{kind}", projections(asdict(network.config))[kind]
    parts = [network.tensors[f"model.layers.{number}.{part}.weight"] for part in linear.rows]
    check_finite(name, matrix := join_rows(parts, linear.is_gated).float())
    if not torch.stack(inputs.aminmax()).isfinite().all():
        raise IngotError(f"The inputs of {name} are not finite. Download the checkpoint again.")
    return Stop(name, matrix, inputs, residual)


def _through_experts(network: Network, number: int, states: Tensor, x: Tensor, visit: Callable[[Stop], Tensor]) -> None:
    """An expert stops with the tokens that the last stream sends it, each scaled by how much it weighs for them."""
    shares = network.shares(*network.route(number, x[-1]))
    unused = torch.zeros(1, dtype=torch.long), torch.zeros(1, 1)  # With no input to go by, it is rounded plainly.
    for stream in range(len(states) - 1):
        states[stream] += network.mixture(number, x[stream, None])[0]
    for expert in range(network.config.num_local_experts):
        tokens, weights = shares.get(expert, unused)
        y, emphasis = x[:, tokens], weights / weights.square().mean().sqrt().clamp(min=1e-30)
        for kind, finish in {"gate_up_proj": swiglu, "down_proj": lambda y: y}.items():
            stop = _stop(network, number, f"{kind}.{expert}", y * emphasis)
            matrices = [stop.matrix, visit(stop)][-len(states) :]
            y = torch.stack([finish(own @ matrix.T) for own, matrix in zip(y, matrices, strict=True)])
            del stop, matrices
        states[-1].index_add_(0, tokens, y[-1] * weights)
