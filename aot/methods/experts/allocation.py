"""Chooses the bit widths of one layer's experts, optimally for a budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from runtime.system.errors import IngotError

WIDTHS = (1, 2, 3)
_FREQUENCY_POWER, _WEIGHT_POWER = 1, 1.5  # Those of MC-MoE's published allocations.
_ONE_BIT_FACTOR = 2  # Measured: a 1-bit expert adds more KL than its squared error tells. Any of 2 to 4 serves.


class ExpertStatistics(NamedTuple):
    """Measurements of one layer, with an entry for each expert."""

    frequency: Sequence[float]  # How often it is chosen,
    weight: Sequence[float]  # and the sum of the router's probabilities for it at those times.
    loss: Sequence[Sequence[float]]  # For each of WIDTHS, the norm of what rounding it alone changes in the output.


class ExpertBudget(NamedTuple):
    bits: int  # Of one layer's experts together.
    rule: str

    def spend(self, statistics: ExpertStatistics) -> list[int]:
        return RULES[self.rule](statistics, self.bits)


def layer_budget(mean_bits: float, experts: int, rule: str) -> ExpertBudget:
    budget = math.floor(mean_bits * experts + 1e-9)
    if RULES[rule] is _mcmoe_rule and budget < experts + 3:
        fewest = math.ceil(100 * (experts + 3) / experts) / 100
        raise IngotError(f"For {experts} experts, MC-MoE's rule needs --expert-bits {fewest:g}. Give that or more.")
    return ExpertBudget(budget, rule)


def _mcmoe_rule(statistics: ExpertStatistics, budget: int) -> list[int]:
    """Choose widths as MC-MoE does, which keeps at least one expert at 3 bits and one at 2."""
    frequencies, weights, losses = statistics
    counts, sums = sum(frequencies) or 1, sum(weights) or 1
    costs = [
        [(frequency / counts) ** _FREQUENCY_POWER * (weight / sums) ** _WEIGHT_POWER * each for each in loss]
        for frequency, weight, loss in zip(frequencies, weights, losses, strict=True)
    ]
    return cheapest(costs, budget, frozenset({2, 3}))


def _error_rule(statistics: ExpertStatistics, budget: int) -> list[int]:
    """Minimize the layer's squared output error. A loss already grows with its expert's frequency and weight."""
    return cheapest([[_ONE_BIT_FACTOR * one**2, two**2, three**2] for one, two, three in statistics.loss], budget)


RULES = {"error": _error_rule, "mcmoe": _mcmoe_rule}


def cheapest(costs: Sequence[Sequence[float]], budget: int, needed: frozenset[int] = frozenset()) -> list[int]:
    """Return the widths of least total cost, among those that fit the budget and include each `needed` width."""
    best: dict[tuple[int, frozenset[int]], tuple[float, list[int]]] = {(0, needed): (0, [])}
    for expert_costs in costs:  # The best so far is kept for each number of bits spent and set of widths lacking.
        before, best = best, {}
        for (spent, lacking), (total, widths) in before.items():
            for bits, cost in zip(WIDTHS, expert_costs, strict=True):
                key = spent + bits, lacking - {bits}
                found = total + cost, [*widths, bits]
                best[key] = min(found, best.get(key, found))
    return min(found for (spent, lacking), found in best.items() if spent <= budget and not lacking)[1]


def evenly(layer: int, experts: int, budget: int) -> list[int]:
    """Spread the budget without statistics. The experts that get a bit more change from layer to layer."""
    return [(budget + (expert + layer) % experts) // experts for expert in range(experts)]
