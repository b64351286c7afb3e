"""Calibrates experts, a matrix at a time: the statistics that choose their bits, and the rules that skip them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aot.calibration.evaluation import Passage, check_inputs, compare, padded_tokens
from aot.methods.experts.pruning import ANY_MAGNITUDE, PROTECTED_TOKENS, Rule
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter, stopwatch
from runtime.format.spec import ModelSpec
from runtime.format.stages import MoeStage
from runtime.system.errors import IngotError


class Outcome(NamedTuple):
    rules: list[Rule]
    skipped: float  # The share of all the experts that the evaluated passages chose.
    kl: float  # The mean for a token, from the model that skips none, in nats.
    agreement: float  # The share of tokens after which the two models' top token is the same.


class _PrunedModel(ReferenceModel):
    """A model that skips experts by the rules, for the flattened tokens where `may_skip` is true."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, rules: Sequence[Rule], may_skip: Tensor) -> None:
        super().__init__(spec, tensors)
        self._rules, self._may_skip = rules, may_skip
        self.skipped = 0

    def route(self, stage: MoeStage, x: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, choices = super().route(stage, x)
        ratio, magnitude = self._rules[stage.layer]
        may_skip = self._may_skip & (x.abs().sum(1) < magnitude)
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
) -> Outcome:
    """Find rules for the `layers` whose outputs they change least, and evaluate them.

    A layer's ratio is the `share` quantile of its tokens', and its magnitude leaves the `protected` share above it.
    """
    tokens, is_real = padded_tokens(passages)
    rules, losses = list[Rule](), list[float]()
    sample = _prunable(is_real).flatten().nonzero()[:, 0]
    if not len(sample):
        raise IngotError(f"No passage has more than {PROTECTED_TOKENS} tokens. Give --calibration longer ones.")

    class ObservedModel(ReferenceModel):
        def experts(self, stage: MoeStage, x: Tensor) -> Tensor:
            inputs = x[sample]
            check_inputs(f"layer {stage.layer}", inputs)
            probabilities = self.route(stage, inputs)[0]
            magnitude = float(inputs.abs().sum(1).quantile(1 - protected)) if protected else ANY_MAGNITUDE
            rules.append(Rule(float((probabilities[:, 1:] / probabilities[:, :1]).quantile(share)), magnitude))
            y = super().experts(stage, x)
            if layers < len(spec.layers):
                pruned = _PrunedModel(spec, tensors, rules, torch.tensor(True)).experts(stage, inputs)
                losses.append(float((pruned - y[sample]).norm() / y[sample].norm()))
            progress.update()
            return y

    with counter("Calibrating", len(spec.layers), unit="layer") as progress:
        ObservedModel(spec, tensors).hidden_states(tokens)
    for number in sorted(range(len(losses)), key=losses.__getitem__)[layers:]:
        rules[number] = Rule(0)

    tokens, is_real = padded_tokens(evaluated)  # One batch holds these twice: pruned, and not.
    model = _PrunedModel(spec, tensors, rules, torch.cat([_prunable(is_real), torch.zeros_like(is_real)]).flatten())
    with stopwatch("Evaluating"):
        kl, agreement = compare(tensors, evaluated, model.hidden_states(tokens.repeat(2, 1)))
    return Outcome(rules, model.skipped / (int(is_real.sum()) * spec.experts_per_token), kl, agreement)


def _prunable(is_real: Tensor) -> Tensor:
    return is_real & (torch.arange(is_real.shape[1]) >= PROTECTED_TOKENS)
