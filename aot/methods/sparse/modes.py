"""Finds one projection's rule from its inputs, as SCAP does."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aot.methods.sparse.targets import Target
from aot.methods.sparse.thresholds import Rule

_KDE_SAMPLES = (100_000, 200_000, 300_000)
_KDE_GRID = 2000
_KDE_REACH = 8  # Bandwidths, past which a sample adds nothing that f32 could tell.
_ERROR_ROWS = 1024  # That are multiplied at once.


def find_rule(inputs: Tensor, weight: Tensor, target: Target) -> Rule:
    """Find a rule for `inputs`, `[tokens, width]`. Of `kde`'s modes, the one that changes the output least is kept."""
    entries = inputs.numpy().ravel()
    if target.method == "kde":
        modes = [_kde_peak(entries[:: max(1, len(entries) // count)]) for count in _KDE_SAMPLES]
    else:
        modes = [float(np.quantile(entries, np.float64(0.5), method="lower")) if target.method == "median" else 0.0]
    rules = [Rule(mode, _threshold(entries, mode, target.sparsity)) for mode in dict.fromkeys(modes)]
    return min(rules, key=lambda each: _squared_error(inputs, weight, each)) if len(rules) > 1 else rules[0]


def is_pruned(x: Tensor, rule: Rule) -> Tensor:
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


def _squared_error(inputs: Tensor, weight: Tensor, rule: Rule) -> float:
    lost = (torch.where(is_pruned(x, rule), x - rule.mode, 0) for x in inputs.split(_ERROR_ROWS))
    return sum(float((each @ weight.T).square().sum()) for each in lost)
