"""Finds each layer's rule for skipping experts, and what the rules cost. One matrix is in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aot.calibration.evaluation import Passage, compare, padded_tokens
from aot.methods.experts.pruning import LARGEST, PROTECTED_TOKENS, Rule
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter, stopwatch
from runtime.format.spec import ModelSpec
from runtime.format.stages import MoeStage
from runtime.system.errors import IngotError


@dataclass(frozen=True)
class Outcome:
    rules: list[Rule]
    skipped: float  # The share of all the experts that the judged passages chose. The next two are as for thresholds.
    kl: float
    agreement: float


class _Pruned(ReferenceModel):
    """Rows of tokens for which `may_skip`, flattened, is true go by the rules."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, rules: Sequence[Rule], may_skip: Tensor) -> None:
        super().__init__(spec, tensors)
        self._rules, self._may_skip, self.skipped = rules, may_skip, 0

    def route(self, stage: MoeStage, x: Tensor) -> tuple[Tensor, Tensor]:
        (chances, choices), (ratio, magnitude) = super().route(stage, x), self._rules[stage.layer]
        is_skipped = (chances < ratio * chances[:, :1]) & (self._may_skip & (x.abs().sum(1) < magnitude))[:, None]
        self.skipped += int(is_skipped.sum())
        return chances.masked_fill(is_skipped, 0), choices


@torch.no_grad()
def calibrate(
    spec: ModelSpec,
    tensors: Tensors,
    passages: Sequence[Passage],
    judged: Sequence[Passage],
    share: float,
    protected: float,
    layers: int,
) -> Outcome:
    """A layer's ratio is the `share` quantile of its tokens', and its magnitude leaves the `protected` share above it.

    Only the `layers` whose outputs that changes least get a rule.
    """
    tokens, is_real = padded_tokens(passages)
    rules, losses, sample = list[Rule](), list[float](), (is_real & _past_sinks(tokens)).flatten().nonzero()[:, 0]
    if not len(sample):
        raise IngotError(f"No passage has more than {PROTECTED_TOKENS} tokens. Give --calibration longer ones.")

    class Observed(ReferenceModel):
        def experts(self, stage: MoeStage, x: Tensor) -> Tensor:
            own = x[sample]
            if not own.isfinite().all():
                raise IngotError(f"The inputs of layer {stage.layer} are not finite. Download the checkpoint again.")
            chances, y = self.route(stage, own)[0], super().experts(stage, x)
            magnitude = float(own.abs().sum(1).quantile(1 - protected)) if protected else LARGEST
            rules.append(Rule(float((chances[:, 1:] / chances[:, :1]).quantile(share)), magnitude))
            if layers < len(spec.layers):
                pruned = _Pruned(spec, tensors, rules, torch.tensor(True)).experts(stage, own)
                exact = y[sample]
                losses.append(float((pruned - exact).norm() / exact.norm()))
            progress.update()
            return y

    with counter("Calibrating", len(spec.layers), unit="layer") as progress:
        Observed(spec, tensors).hidden_states(tokens)
    for number in sorted(range(len(losses)), key=losses.__getitem__)[layers:]:
        rules[number] = Rule(0)
    return _judged(spec, tensors, rules, judged)


def _past_sinks(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1]) >= PROTECTED_TOKENS


def _judged(spec: ModelSpec, tensors: Tensors, rules: list[Rule], judged: Sequence[Passage]) -> Outcome:
    """One batch holds the passages twice: pruned, and whole."""
    tokens, is_real = padded_tokens(judged)
    may_skip = torch.cat([is_real & _past_sinks(tokens), torch.zeros_like(is_real)]).flatten()
    network = _Pruned(spec, tensors, rules, may_skip)
    with stopwatch("Judging"):
        kl, agreement = compare(tensors, judged, *network.hidden_states(tokens.repeat(2, 1)).chunk(2))
    choices = int(is_real.sum()) * spec.experts_per_token
    return Outcome(rules, network.skipped / choices, kl, agreement)
