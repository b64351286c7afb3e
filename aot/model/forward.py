"""The forward pass of a layer, written once. What each stage does is up to a set of primitives.

There are three sets: the compiled ops (`decoder.py`), plain torch with gradients (`reference.py`), and GPTQ's, which
run each stage over all passages and round its matrix on the way (`aot/methods/gptq/layers.py`).
"""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from runtime.format.stages import AttentionStage, LinearStage, MoeStage, Stage


class Primitives(Protocol):
    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `activation(norm(x) @ W.T + bias) + residual`, with those parts that the stage has."""

    def attention(self, stage: AttentionStage, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return attention's output and the residual, without any tokens that no later stage needs."""

    def moe(self, stage: MoeStage, residual: Tensor) -> Tensor:
        """Return `residual + experts(norm(residual))`."""


def run_layer(stages: Iterable[Stage], primitives: Primitives, residual: Tensor) -> Tensor:
    """Take the residual stream through one layer's stages."""
    x = residual
    for stage in stages:
        match stage:
            case LinearStage(adds_residual=False):
                x = primitives.linear(stage, x)
            case LinearStage():
                x = residual = primitives.linear(stage, x, residual)
            case AttentionStage():
                x, residual = primitives.attention(stage, x, residual)
            case MoeStage():
                x = residual = primitives.moe(stage, residual)
    return residual
