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

from aot.config import ModelConfig
from aot.network import Network, Tensors
from aot.weights import check_finite, join_rows
from runtime.errors import IngotError
from runtime.layout import Projections, projections


class Stop(NamedTuple):
    name: str  # Of the Linear.
    matrix: Tensor
    inputs: Tensor  # [streams, tokens, in]
    residual: Tensor | None  # What its outputs are added to, likewise.


def through_layer(
    config: ModelConfig, tensors: Tensors, number: int, states: Tensor, visit: Callable[[Stop], Tensor]
) -> None:
    """Updates `states`, `[streams, passages, tokens, hidden]`."""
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
        name, parts = f"layers.{number}.{kind}", [f"{layer}.{part}" for part in linear.rows]
        matrix = join_rows([tensors[f"{part}.weight"] for part in parts], linear.is_gated).float()
        check_finite(name, matrix)
        if not torch.stack(inputs.aminmax()).isfinite().all():
            raise IngotError(f"The inputs of {name} are not finite. Download the checkpoint again.")
        stop = Stop(name, matrix, inputs.flatten(1, 2), None if linear.norm else states.flatten(1, 2))
        networks = []
        for each in [matrix, visit(stop)][-len(states) :]:
            split = (each[0::2], each[1::2]) if linear.is_gated else each.split(list(linear.rows.values()))
            own = {f"{part}.weight": rows for part, rows in zip(parts, split, strict=True)}
            networks.append(Network(config, ChainMap(own, tensors)))  # type: ignore[arg-type]
        if not linear.norm:
            return for_each(networks, lambda network, x: network.linear(parts[0], x), states)
        block, work = parts[0].rpartition(".")[0], Network.gated if linear.is_gated else Network.attended
        return for_each(networks, lambda network, x: work(network, block, x), None)

    for kind, linear in projections(asdict(config)).items():
        if linear.norm:
            inputs = plain.norm(f"{layer}.{linear.norm}.weight", states)
        inputs = run(kind, linear)
