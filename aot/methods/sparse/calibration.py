"""Calibrates in one f32 pass, with one matrix in memory at a time, and finds the most sparsity within a budget."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aot.calibration.evaluation import Passage, compare, padded_tokens
from aot.methods.sparse.modes import find_rule, is_pruned
from aot.methods.sparse.targets import Targets, scaled, spelled
from aot.methods.sparse.thresholds import Rules, extent
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter, say
from runtime.format.sparsity import Sparsity, kind_of
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

_LEVELS = 100  # The search tries the highest of the sparsities in hundredths,
_HIGHEST_LEVEL = 95  # up to this.
_TOKENS_AT_ONCE = 512
_USUAL_POWER = 4  # KL grows about as this power of the sparsity.


@dataclass(frozen=True)
class Outcome:
    targets: Targets
    rules: Rules
    reached: Sparsity  # On the judged passages, after their prompts. So are the next two.
    kl: float  # The mean for a token, from the dense model, in nats.
    agreement: float  # The share of tokens after which the two models' likeliest is the same.


@torch.no_grad()
def calibrate(
    spec: ModelSpec, tensors: Tensors, passages: Sequence[Passage], judged: Sequence[Passage], targets: Targets
) -> Outcome:
    """Each projection is pruned as soon as it has its rule, so later ones are calibrated on what they will see.

    One batch holds `passages`, pruned everywhere, and `judged` twice: pruned as a reply is, and dense.
    """
    (tokens, is_real), first = padded_tokens([*passages, *judged, *judged]), len(passages)
    starts = torch.tensor([0] * first + [each.prompt_length for each in judged] + [tokens.shape[1]] * len(judged))
    is_sparse, is_sampled = torch.arange(tokens.shape[1]) >= starts[:, None], torch.arange(len(tokens))[:, None] < first
    marks = torch.stack([is_real, is_real & is_sparse, is_real & is_sampled]).flatten(1)
    rules, pruned = Rules(), Counter[str]()

    def product(name: str, x: Tensor) -> Tensor:
        """An expert that no passage reaches gets no rule."""
        weight, kind, flat = tensors[f"{name}.weight"].float(), kind_of(name), x.flatten(0, -2)
        real, sparse, sampled = marks if network.routed is None else marks[:, network.routed]
        if not torch.stack(x.aminmax()).isfinite().all():
            raise IngotError(f"The inputs of {name} are not finite. Download the checkpoint again.")
        if kind in targets and sampled.any():
            rules[name] = find_rule(flat[sampled], weight, targets[kind])
        y = torch.zeros(len(flat), len(weight))
        for rows in real.nonzero()[:, 0].split(_TOKENS_AT_ONCE):
            inputs = flat[rows]
            if rule := rules.get(name):
                inputs.masked_fill_(mask := is_pruned(inputs, rule) & sparse[rows, None], rule.mode)
                pruned[kind] += int(mask[~sampled[rows]].sum())
            y[rows] = inputs @ weight.T
        progress.update()
        return y.unflatten(0, x.shape[:-1])

    network = ReferenceModel(spec, tensors, product)
    with counter("Calibrating", len(spec.projection_shapes)) as progress:
        kl, agreement = compare(tensors, judged, *network.hidden_states(tokens)[first:].chunk(2))
    count = sum(len(each.tokens) - each.prompt_length for each in judged)
    return Outcome(targets, rules, Sparsity.of_counts(pruned, count, extent(rules, spec)), kl, agreement)


def within(budget: float, targets: Targets, attempt: Callable[[Targets], Outcome]) -> Outcome:
    """The highest targets in these proportions whose KL is no more than the budget.

    Each try narrows the levels that are left. It is aimed by the power law through the last two, so few are needed.
    """
    low, high, best = 0, _HIGHEST_LEVEL + 1, None
    aim, tries = max(each.sparsity for each in targets.values()) * _LEVELS, list[tuple[float, float]]()
    while high - low > 1:
        level = min(max(round(aim), low + 1), high - 1)
        outcome = attempt(scaled(targets, level / _LEVELS))
        say(f"{spelled(outcome.targets)} gives a KL of {outcome.kl:.3g}")
        low, high, best = (level, high, outcome) if outcome.kl <= budget else (low, level, best)
        tries.append((math.log(level), math.log(max(outcome.kl, 1e-12))))
        (x, y), (last_x, last_y) = tries[-1], tries[max(0, len(tries) - 2)]
        power = max((y - last_y) / (x - last_x), 1) if x != last_x else _USUAL_POWER
        aim = math.exp(min(x + (math.log(budget) - y) / power, math.log(_LEVELS)))
    if not best:
        raise IngotError(f"Even {spelled(outcome.targets)} gives a KL of {outcome.kl:.3g}. Raise --max-kl.")
    return best
