"""Calibrates experts, a matrix at a time: the statistics that choose their bits, and the rules that skip them."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from aot.calibration.passages import Passage, check_inputs, compare_states, padded_tokens
from aot.methods.experts.allocation import WIDTHS, ExpertStatistics
from aot.methods.experts.pruning import ANY_MAGNITUDE, PROTECTED_TOKENS, SkipRule
from aot.model.decoder import Plan
from aot.model.linears import Storage
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter, stopwatch
from aot.quant.formats import FORMATS, Format
from aot.quant.matrices import check_finite, fake_quantize
from runtime.format.layout import GROUP, round_up
from runtime.format.spec import ModelSpec
from runtime.format.stages import MoeStage
from runtime.system.errors import IngotError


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


def measure_experts(model: ReferenceModel, stage: MoeStage, residual: Tensor) -> ExpertStatistics:
    """Measure a layer's experts on the residual stream, `[tokens, hidden]`. One expert is in memory at a time."""
    count, x = stage.spec.num_experts, model.experts_input(stage, residual)
    probabilities, choices = model.route(stage, residual)
    losses = torch.zeros(count, len(WIDTHS))
    for expert, (tokens, weights) in model.tokens_by_expert(stage, probabilities, choices).items():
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
    return fake_quantize(matrix, expert_format(bits, matrix.shape[1]))


def _magnitudes(model: ReferenceModel, stage: MoeStage, residual: Tensor) -> Tensor:
    return model.norm(stage.router.norm, residual).abs().sum(1)


class PruningResult(NamedTuple):
    rules: list[SkipRule]
    skipped: float  # The share of all the experts that the evaluated passages chose.
    kl: float  # The mean for a token, from the model that skips none, in nats.
    agreement: float  # The share of tokens after which the two models' top token is the same.


class _PrunedModel(ReferenceModel):
    """A model that skips experts by the rules, for the flattened tokens where `may_skip` is true."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, rules: Sequence[SkipRule], may_skip: Tensor) -> None:
        super().__init__(spec, tensors)
        self._rules, self._may_skip = rules, may_skip
        self.skipped = 0

    def route(self, stage: MoeStage, residual: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, choices = super().route(stage, residual)
        ratio, magnitude = self._rules[self.spec.moe_layers.index(stage.layer)]
        may_skip = self._may_skip & (_magnitudes(self, stage, residual) < magnitude)
        is_skipped = (probabilities < ratio * probabilities[:, :1]) & may_skip[:, None]
        self.skipped += int(is_skipped.sum())
        return probabilities.masked_fill(is_skipped, 0), choices


@torch.no_grad()
def calibrate(
    spec: ModelSpec,
    tensors: Tensors,
    passages: Sequence[Passage],
    evaluated: Sequence[Passage],
    share: float,
    protected: float,
    layers: int,
) -> PruningResult:
    """Find rules for the `layers` whose outputs they change least, and evaluate them.

    A layer's ratio is the `share` quantile of its tokens', and its magnitude leaves the `protected` share above it.
    """
    tokens, is_real = padded_tokens(passages)
    rules, losses = list[SkipRule](), list[float]()
    sample = _prunable(is_real).flatten().nonzero()[:, 0]
    if not len(sample):
        raise IngotError(f"No passage has more than {PROTECTED_TOKENS} tokens. Give --calibration longer ones.")

    class ObservedModel(ReferenceModel):
        def experts(self, stage: MoeStage, residual: Tensor) -> Tensor:
            inputs = residual[sample]
            check_inputs(f"layer {stage.layer}", inputs)
            probabilities = self.route(stage, inputs)[0]
            magnitude = float(_magnitudes(self, stage, inputs).quantile(1 - protected)) if protected else ANY_MAGNITUDE
            rules.append(SkipRule(float((probabilities[:, 1:] / probabilities[:, :1]).quantile(share)), magnitude))
            y = super().experts(stage, residual)
            if layers < len(spec.moe_layers):
                pruned = _PrunedModel(spec, tensors, rules, torch.tensor(True)).experts(stage, inputs)
                losses.append(float((pruned - y[sample]).norm() / y[sample].norm()))
            progress.update()
            return y

    with counter("Calibrating", len(spec.moe_layers), unit="layer") as progress:
        ObservedModel(spec, tensors).hidden_states(tokens)
    for number in sorted(range(len(losses)), key=losses.__getitem__)[layers:]:
        rules[number] = SkipRule(0)

    tokens, is_real = padded_tokens(evaluated)  # One batch holds these twice: pruned, and not.
    model = _PrunedModel(spec, tensors, rules, torch.cat([_prunable(is_real), torch.zeros_like(is_real)]).flatten())
    with stopwatch("Evaluating"):
        kl, agreement = compare_states(model, evaluated, model.hidden_states(tokens.repeat(2, 1)))
    return PruningResult(rules, model.skipped / (int(is_real.sum()) * spec.experts_per_token), kl, agreement)


def _prunable(is_real: Tensor) -> Tensor:
    return is_real & (torch.arange(is_real.shape[1]) >= PROTECTED_TOKENS)
