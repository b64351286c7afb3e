"""Measures how much each of a layer's experts is used, and what rounding each would cost."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor

from aot.methods.experts.allocation import WIDTHS, ExpertStatistics
from aot.model.decoder import Plan
from aot.model.linears import Storage
from aot.model.reference import ReferenceModel, tokens_by_expert
from aot.quant.formats import FORMATS, Format
from aot.quant.matrices import check_finite, rounded
from runtime.format.layout import GROUP, round_up
from runtime.format.spec import ModelSpec
from runtime.format.stages import MoeStage


def expert_format(bits: int, inputs: int) -> Format:
    """Return MC-MoE's format: a scale and a zero point for each 128 inputs, or fewer if the width needs that."""
    return FORMATS[f"int{bits}_zero{gcd(round_up(inputs, GROUP), 4 * GROUP)}"]


def layer_plan(spec: ModelSpec, index: int, widths: Sequence[int]) -> Plan:
    """Return the formats of one layer's experts, given the bits of each."""
    (moe,) = (stage for stage in spec.stages[index] if isinstance(stage, MoeStage))
    return {
        stage.name: Storage(expert_format(bits, stage.in_features).name)
        for stack in zip(*moe.experts, strict=True)
        for stage, bits in zip(stack, widths, strict=True)
    }


def gather(model: ReferenceModel, stage: MoeStage, x: Tensor) -> ExpertStatistics:
    """Measure a layer's experts on their normed input, `[tokens, hidden]`. One expert is in memory at a time."""
    count = stage.spec.num_experts
    probabilities, choices = model.route(stage, x)
    losses = torch.zeros(count, len(WIDTHS))
    for expert, (tokens, weights) in tokens_by_expert(probabilities, choices).items():
        names = [f"{name}.weight" for linear in stage.experts[expert] for name in linear.projections]
        exact = model.expert(stage, expert, x[tokens])
        for at, bits in enumerate(WIDTHS):
            quantized = model.replacing({name: _rounded(name, model.tensors[name].float(), bits) for name in names})
            losses[expert, at] = ((quantized.expert(stage, expert, x[tokens]) - exact) * weights).norm()
    frequencies = choices.flatten().bincount(minlength=count)
    weight_sums = choices.flatten().bincount(probabilities.flatten(), count)
    return ExpertStatistics(frequencies.tolist(), weight_sums.tolist(), losses.tolist())


def _rounded(name: str, matrix: Tensor, bits: int) -> Tensor:
    check_finite(name, matrix)
    return rounded(matrix, expert_format(bits, matrix.shape[1]))
