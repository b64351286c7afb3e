"""Finds thresholds as SCAP does, in one f32 pass with one matrix in memory at a time, and searches within a KL."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aot.calibration.evaluation import Passage, check_inputs, compare, padded_tokens
from aot.methods.sparse.modes import find_rule, is_pruned
from aot.methods.sparse.targets import Targets, scaled, spelled
from aot.methods.sparse.thresholds import Rules, extent
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter, say
from runtime.format.sparsity import Sparsity, kind_of
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

_LEVELS = 100  # The search tries the highest of the sparsities in hundredths,
_MAX_LEVEL = 95  # up to this.
_TOKENS_AT_ONCE = 512
_DEFAULT_POWER = 4  # KL grows about as this power of the sparsity.


class Outcome(NamedTuple):
    targets: Targets
    rules: Rules
    reached: Sparsity  # On the evaluated passages, after their prompts. So are the next two.
    kl: float  # The mean for a token, from the dense model, in nats.
    agreement: float  # The share of tokens after which the two models' top token is the same.


@torch.no_grad()
def calibrate(
    spec: ModelSpec, tensors: Tensors, passages: Sequence[Passage], evaluated: Sequence[Passage], targets: Targets
) -> Outcome:
    """Find each projection's rule and apply it at once, so that later ones are calibrated on what they will see.

    One batch holds `passages`, pruned everywhere, and `evaluated` twice: pruned as a reply is, and dense.
    """
    tokens, is_real = padded_tokens([*passages, *evaluated, *evaluated])
    first = len(passages)
    starts = torch.tensor([0] * first + [each.prompt_length for each in evaluated] + [tokens.shape[1]] * len(evaluated))
    is_sparse = torch.arange(tokens.shape[1]) >= starts[:, None]
    is_sampled = torch.arange(len(tokens))[:, None] < first
    masks = torch.stack([is_real, is_real & is_sparse, is_real & is_sampled]).flatten(1)
    rules, pruned = Rules(), Counter[str]()

    def matmul(name: str, x: Tensor) -> Tensor:
        check_inputs(name, x)
        weight = tensors[f"{name}.weight"].float()
        kind = kind_of(name)
        flat = x.flatten(0, -2)
        real, sparse, sampled = masks if model.routed is None else masks[:, model.routed]
        if kind in targets and sampled.any():  # An expert that no passage reaches gets no rule.
            rules[name] = find_rule(flat[sampled], weight, targets[kind])
        y = torch.zeros(len(flat), len(weight))
        for rows in real.nonzero()[:, 0].split(_TOKENS_AT_ONCE):
            inputs = flat[rows]
            if rule := rules.get(name):
                mask = is_pruned(inputs, rule) & sparse[rows, None]
                inputs.masked_fill_(mask, rule.mode)
                pruned[kind] += int(mask[~sampled[rows]].sum())
            y[rows] = inputs @ weight.T
        progress.update()
        return y.unflatten(0, x.shape[:-1])

    model = ReferenceModel(spec, tensors, matmul)
    with counter("Calibrating", len(spec.projection_shapes)) as progress:
        kl, agreement = compare(tensors, evaluated, model.hidden_states(tokens)[first:])
    count = sum(len(each.tokens) - each.prompt_length for each in evaluated)
    return Outcome(targets, rules, Sparsity.of_counts(pruned, count, extent(rules, spec)), kl, agreement)


def within(budget: float, targets: Targets, attempt: Callable[[Targets], Outcome]) -> Outcome:
    """Return the result of the highest targets in these proportions whose KL is within the budget.

    Each try narrows the levels that are left. It is aimed by the power law through the last two, so few are needed.
    """
    low, high = 0, _MAX_LEVEL + 1
    aim = max(each.sparsity for each in targets.values()) * _LEVELS
    best, previous = None, None
    while high - low > 1:
        level = min(max(round(aim), low + 1), high - 1)
        result = attempt(scaled(targets, level / _LEVELS))
        say(f"{spelled(result.targets)} gives a KL of {result.kl:.3g}")
        if result.kl <= budget:
            low, best = level, result
        else:
            high = level
        x, y = math.log(level), math.log(max(result.kl, 1e-12))
        power = max((y - previous[1]) / (x - previous[0]), 1) if previous else _DEFAULT_POWER
        aim = math.exp(min(x + (math.log(budget) - y) / power, math.log(_LEVELS)))
        previous = x, y
    if not best:
        raise IngotError(f"Even {spelled(result.targets)} gives a KL of {result.kl:.3g}. Raise --max-kl.")
    return best
