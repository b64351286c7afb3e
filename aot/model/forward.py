"""The forward pass of a layer, written once. What each stage does is up to a set of primitives.

There are three sets: the compiled ops (`step.py`), plain torch with gradients (`reference.py`), and GPTQ's, which
run each stage over all passages and round its matrix on the way (`aot/methods/gptq/layers.py`).
"""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from runtime.format.stages import (
    Addend,
    AttentionStage,
    DeltaNetStage,
    LinearStage,
    MoeStage,
    NormStage,
    PerLayerInputStage,
    Stage,
)


class Primitives(Protocol):
    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `activation(norm(x) @ W.T + bias) + residual`, with those parts that the stage has."""

    def attention(self, stage: AttentionStage, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return attention's output and the residual, without any tokens that no later stage needs."""

    def delta_net(self, stage: DeltaNetStage, projected: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Do as `attention`, with Gated DeltaNet."""

    def moe(self, stage: MoeStage, residual: Tensor) -> Tensor:
        """Return `experts(norm(residual))`, plus the residual if the stage adds it."""

    def add_norm(self, stage: NormStage, x: Tensor, addend: Tensor | None) -> Tensor:
        """Return `(addend + norm(x)) * scale`, with those parts that the stage has."""

    def per_layer_input(self, stage: PerLayerInputStage, gate: Tensor) -> Tensor:
        """Return `gelu(gate)` times the layer's own embedding of each token."""


def run_layer(stages: Iterable[Stage], primitives: Primitives, residual: Tensor) -> Tensor:
    """Take the residual stream through one layer's stages."""
    return run_stages(stages, primitives, residual, residual)[1]


def run_stages(
    stages: Iterable[Stage], primitives: Primitives, x: Tensor, residual: Tensor, branch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run some of a layer's stages, from the last one's output `x`. Return their own, and the residual stream."""
    for stage in stages:
        match stage:
            case LinearStage(adds_residual=False):
                x = primitives.linear(stage, x)
            case LinearStage():
                x = residual = primitives.linear(stage, x, residual)
            case AttentionStage():
                x, residual = primitives.attention(stage, x, residual)
            case DeltaNetStage():
                x, residual = primitives.delta_net(stage, x, residual)
            case MoeStage(adds_residual=False):
                branch, x = x, primitives.moe(stage, residual)
            case MoeStage():
                x = residual = primitives.moe(stage, residual)
            case NormStage(addend=Addend.RESIDUAL):
                x = residual = primitives.add_norm(stage, x, residual)
            case NormStage():
                x = primitives.add_norm(stage, x, branch if stage.addend == Addend.BRANCH else None)
            case PerLayerInputStage():
                x = primitives.per_layer_input(stage, x)
    return x, residual
