"""Finds each layer's rule for skipping experts, and what the rules cost. One matrix is in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aot.architectures.config import ModelConfig
from aot.calibration.evaluation import Passage, compare, padded_tokens
from aot.methods.experts.pruning import LARGEST, PROTECTED_TOKENS, Rule
from aot.model.reference import Network, Tensors
from aot.progress import counter, stopwatch
from runtime.system.errors import IngotError


@dataclass(frozen=True)
class Outcome:
    rules: list[Rule]
    skipped: float  # The share of all the experts that the judged passages chose. The next two are as for thresholds.
    kl: float
    agreement: float


class _Pruned(Network):
    """Rows of tokens for which `may_skip`, flattened, is true go by the rules."""

    def __init__(self, config: ModelConfig, tensors: Tensors, rules: Sequence[Rule], may_skip: Tensor) -> None:
        super().__init__(config, tensors)
        self._rules, self._may_skip, self.skipped = rules, may_skip, 0

    def route(self, number: int, x: Tensor) -> tuple[Tensor, Tensor]:
        (chances, choices), (ratio, magnitude) = super().route(number, x), self._rules[number]
        is_skipped = (chances < ratio * chances[:, :1]) & (self._may_skip & (x.abs().sum(1) < magnitude))[:, None]
        self.skipped += int(is_skipped.sum())
        return chances.masked_fill(is_skipped, 0), choices


@torch.no_grad()
def calibrate(
    config: ModelConfig,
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

    class Observed(Network):
        def mixture(self, number: int, x: Tensor) -> Tensor:
            own = x.flatten(0, 1)[sample]
            if not own.isfinite().all():
                raise IngotError(f"The inputs of layer {number} are not finite. Download the checkpoint again.")
            chances, y = self.route(number, own)[0], super().mixture(number, x)
            magnitude = float(own.abs().sum(1).quantile(1 - protected)) if protected else LARGEST
            rules.append(Rule(float((chances[:, 1:] / chances[:, :1]).quantile(share)), magnitude))
            if layers < config.num_hidden_layers:
                pruned = _Pruned(config, tensors, rules, torch.tensor(True)).mixture(number, own[None])
                exact = y.flatten(0, 1)[sample]
                losses.append(float((pruned - exact).norm() / exact.norm()))
            progress.update()
            return y

    with counter("Calibrating", config.num_hidden_layers, unit="layer") as progress:
        Observed(config, tensors).states(tokens)
    for number in sorted(range(len(losses)), key=losses.__getitem__)[layers:]:
        rules[number] = Rule(0)
    return _judged(config, tensors, rules, judged)


def _past_sinks(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1]) >= PROTECTED_TOKENS


def _judged(config: ModelConfig, tensors: Tensors, rules: list[Rule], judged: Sequence[Passage]) -> Outcome:
    """One batch holds the passages twice: pruned, and whole."""
    tokens, is_real = padded_tokens(judged)
    may_skip = torch.cat([is_real & _past_sinks(tokens), torch.zeros_like(is_real)]).flatten()
    network = _Pruned(config, tensors, rules, may_skip)
    with stopwatch("Judging"):
        kl, agreement = compare(tensors, judged, *network.states(tokens.repeat(2, 1)).chunk(2))
    choices = int(is_real.sum()) * config.num_hidden_layers * config.num_experts_per_tok
    return Outcome(rules, network.skipped / choices, kl, agreement)
