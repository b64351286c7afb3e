"""Finds thresholds as SCAP does, in one f32 pass with one matrix in memory at a time, and searches within a KL."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aot.calibration.passages import Passage, check_inputs, compare_states, padded_tokens
from aot.methods.sparse.targets import SparsityTarget, Targets, format_targets, scale_targets
from aot.methods.sparse.thresholds import Rules, ThresholdRule, pruned_inputs
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter, say
from runtime.format.sparsity import Sparsity, kind_of
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

_KDE_SAMPLES = (100_000, 200_000, 300_000)
_KDE_GRID = 2000
_KDE_REACH = 8  # Bandwidths, past which a sample adds nothing that f32 could tell.
_ERROR_ROWS = 1024  # That are multiplied at once.
_LEVELS = 100  # The search tries the highest of the sparsities in hundredths,
_MAX_LEVEL = 95  # up to this.
_TOKENS_AT_ONCE = 512
_DEFAULT_POWER = 4  # KL grows about as this power of the sparsity.


def find_rule(inputs: Tensor, weight: Tensor, target: SparsityTarget) -> ThresholdRule:
    """Find a rule for `inputs`, `[tokens, width]`. Of `kde`'s modes, the one that changes the output least is kept."""
    entries = inputs.numpy().ravel()
    if target.method == "kde":
        modes = [_kde_peak(entries[:: max(1, len(entries) // count)]) for count in _KDE_SAMPLES]
    else:
        modes = [float(np.quantile(entries, np.float64(0.5), method="lower")) if target.method == "median" else 0.0]
    rules = [ThresholdRule(mode, _threshold(entries, mode, target.sparsity)) for mode in dict.fromkeys(modes)]
    return min(rules, key=lambda each: _squared_error(inputs, weight, each)) if len(rules) > 1 else rules[0]


def is_pruned(x: Tensor, rule: ThresholdRule) -> Tensor:
    return (x - rule.mode).abs_() <= rule.threshold


def _threshold(entries: NDArray[np.float32], mode: float, sparsity: float) -> float:
    distances = entries - np.float32(mode)
    return float(np.float32(np.quantile(np.abs(distances, out=distances), np.float64(sparsity), overwrite_input=True)))


def _kde_peak(samples: NDArray[np.float32]) -> float:
    """Return the peak of a Gaussian density estimate on a grid. A sample is added only to the points it reaches."""
    low, high = float(samples.min()), float(samples.max())
    if low == high:
        return low
    step = (high - low) / (_KDE_GRID - 1)
    places = (samples.astype(np.float64) - low) / step
    bandwidth = 0.5 * places.std(ddof=1) * len(places) ** -0.2
    reach = int(_KDE_REACH * bandwidth) + 1
    nearest = places.round().astype(np.int64)
    density = np.zeros(_KDE_GRID + 2 * reach)
    for offset in range(-reach, reach + 1):
        heights = np.exp(-0.5 * np.square((nearest - places + offset) / bandwidth))
        density += np.bincount(nearest + (offset + reach), heights, len(density))
    return float(np.float32(low + step * density[reach:-reach].argmax()))


def _squared_error(inputs: Tensor, weight: Tensor, rule: ThresholdRule) -> float:
    lost = (torch.where(is_pruned(x, rule), x - rule.mode, 0) for x in inputs.split(_ERROR_ROWS))
    return sum(float((each @ weight.T).square().sum()) for each in lost)


class SparsityResult(NamedTuple):
    targets: Targets
    rules: Rules
    reached: Sparsity  # On the evaluated passages, after their prompts. So are the next two.
    kl: float  # The mean for a token, from the dense model, in nats.
    agreement: float  # The share of tokens after which the two models' top token is the same.


@torch.no_grad()
def calibrate(
    spec: ModelSpec, tensors: Tensors, passages: Sequence[Passage], evaluated: Sequence[Passage], targets: Targets
) -> SparsityResult:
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
        kl, agreement = compare_states(model, evaluated, model.hidden_states(tokens)[first:])
    count = sum(len(each.tokens) - each.prompt_length for each in evaluated)
    return SparsityResult(targets, rules, Sparsity.of_counts(pruned, count, pruned_inputs(rules, spec)), kl, agreement)


def search_within_kl(budget: float, targets: Targets, attempt: Callable[[Targets], SparsityResult]) -> SparsityResult:
    """Return the result of the highest targets in these proportions whose KL is within the budget.

    Each try narrows the levels that are left. It is aimed by the power law through the last two, so few are needed.
    """
    low, high = 0, _MAX_LEVEL + 1
    aim = max(each.sparsity for each in targets.values()) * _LEVELS
    best, previous = None, None
    while high - low > 1:
        level = min(max(round(aim), low + 1), high - 1)
        result = attempt(scale_targets(targets, level / _LEVELS))
        say(f"{format_targets(result.targets)} gives a KL of {result.kl:.3g}")
        if result.kl <= budget:
            low, best = level, result
        else:
            high = level
        x, y = math.log(level), math.log(max(result.kl, 1e-12))
        power = max((y - previous[1]) / (x - previous[0]), 1) if previous else _DEFAULT_POWER
        aim = math.exp(min(x + (math.log(budget) - y) / power, math.log(_LEVELS)))
        previous = x, y
    if not best:
        raise IngotError(f"Even {format_targets(result.targets)} gives a KL of {result.kl:.3g}. Raise --max-kl.")
    return best
