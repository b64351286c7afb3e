"""Runs calibration passages through one layer, and stops before each Linear with all of its inputs.

Only one Linear's inputs and matrix are in memory at a time. A stream is the passages as one version of the model sees
them. The first is the float model's, and the last goes on with the matrices that the caller gives back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from aot.calibration.passages import check_inputs
from aot.model.forward import run_layer
from aot.model.reference import ReferenceModel
from aot.quant.matrices import check_finite, join_rows, split_rows
from runtime.format.spec import ModelSpec
from runtime.format.stages import AttentionStage, DeltaNetStage, LinearStage, MoeStage, NormStage, PerLayerInputStage
from runtime.system.errors import IngotError


class LinearInputs(NamedTuple):
    name: str
    matrix: Tensor
    inputs: Tensor  # [streams, tokens, in]
    residual: Tensor | None  # What its outputs are added to, likewise.


Requantize = Callable[[LinearInputs], Tensor]  # Gives the matrix that the last stream goes on with.
ExpertsHook = Callable[[MoeStage, Tensor], None]  # Gets the last stream's residuals before any expert is rounded.


def check_layers_stand_alone(spec: ModelSpec, name: str) -> None:
    """Refuse a model whose layers read more than the residual stream, which is all that goes from one to the next."""
    if spec.layer_tables or spec.sharing_layers:
        raise IngotError(
            f"{name} has layers that share keys or have embeddings of their own, which GPTQ cannot calibrate."
            " Use --calibration builtin."
        )


def through_layer(
    model: ReferenceModel, index: int, states: Tensor, requantize: Requantize, before_experts: ExpertsHook | None = None
) -> None:
    """Update `states`, `[streams, passages, tokens, hidden]`, in place."""
    run_layer(model.spec.stages[index], _Streams(model, requantize, before_experts), states)


@dataclass
class _Streams:
    """The forward pass's primitives on whole streams. They work a passage at a time, which keeps temporaries small."""

    model: ReferenceModel
    requantize: Requantize
    before_experts: ExpertsHook | None

    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.model.norm(stage.norm, x)
        models = self._models(stage, x.flatten(1, 2), None if residual is None else residual.flatten(1, 2))
        y = torch.zeros(*x.shape[:3], stage.out_features) if residual is None else residual
        for stream, model in enumerate(models):
            for passage, inputs in enumerate(x[stream]):
                y[stream, passage] += model.project(stage, inputs)
        return y

    def attention(self, stage: AttentionStage, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        y = torch.empty(*qkv.shape[:3], stage.spec.num_heads * stage.spec.head_dim)
        for output, passage in zip(y.flatten(0, 1), qkv.flatten(0, 1), strict=True):
            output[None] = self.model.attention(stage, passage[None], residual)[0]
        return y, residual

    def delta_net(self, stage: DeltaNetStage, projected: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        y = torch.empty(*projected.shape[:3], stage.spec.value_width)
        for output, passage in zip(y.flatten(0, 1), projected.flatten(0, 1), strict=True):
            output[None] = self.model.delta_net(stage, passage[None], residual)[0]
        return y, residual

    def moe(self, stage: MoeStage, residual: Tensor) -> Tensor:
        """Round each expert on the tokens that the last stream sends it, each scaled by its routing weight."""
        states = residual.flatten(1, 2)
        x = self.model.experts_input(stage, states)
        if self.before_experts:
            self.before_experts(stage, self._inputs(stage.router, states).inputs[-1])
        routed = self.model.tokens_by_expert(stage, *self.model.route(stage, states[-1]))
        unused = torch.zeros(1, dtype=torch.long), torch.zeros(1, 1)  # With no input to go by, it is rounded plainly.
        sums = states if stage.adds_residual else torch.zeros_like(states)
        for stream in range(len(states) - 1):
            sums[stream] += self.model.experts(stage, states[stream])
        for expert, linears in enumerate(stage.experts):
            tokens, weights = routed.get(expert, unused)
            emphasis = weights / weights.square().mean().sqrt().clamp(min=1e-30)
            y = x[:, tokens]
            for linear in linears:
                streams = zip(self._models(linear, y * emphasis), y, strict=True)
                y = torch.stack([model.project(linear, inputs) for model, inputs in streams])
                del streams
            sums[-1].index_add_(0, tokens, y[-1] * weights)
        if stage.shared:
            shared = reduce(lambda y, linear: self.linear(linear, y), stage.shared, x.view_as(residual))
            sums += self.model.shared_weight(stage, x) * shared.flatten(1, 2)
        return sums.view_as(residual)

    def add_norm(self, stage: NormStage, x: Tensor, addend: Tensor | None) -> Tensor:
        y = self.model.add_norm(stage, x, addend)
        return y if addend is None else addend.copy_(y)

    def per_layer_input(self, stage: PerLayerInputStage, gate: Tensor) -> Tensor:
        raise AssertionError("`check_layers_stand_alone` refuses such a model.")

    def _models(self, stage: LinearStage, inputs: Tensor, residual: Tensor | None = None) -> list[ReferenceModel]:
        """Hand a Linear to `requantize`, and return each stream's model."""
        linear = self._inputs(stage, inputs, residual)
        names = [f"{name}.weight" for name in stage.projections]
        matrices = [linear.matrix, self.requantize(linear)][-len(inputs) :]
        parts = (split_rows(each, list(stage.projections.values()), stage.is_gated) for each in matrices)
        return [self.model.replacing(dict(zip(names, each, strict=True))) for each in parts]

    def _inputs(self, stage: LinearStage, inputs: Tensor, residual: Tensor | None = None) -> LinearInputs:
        matrix = join_rows([self.model.tensors[f"{name}.weight"] for name in stage.projections], stage.is_gated).float()
        check_finite(stage.name, matrix)
        check_inputs(stage.name, inputs)
        return LinearInputs(stage.name, matrix, inputs, residual)
