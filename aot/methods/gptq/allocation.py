"""Spends a budget of bits where it lowers the error most."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from aot.methods.gptq.survey import relative_errors
from aot.model.decoder import Model, Plan
from aot.model.linears import Storage, Table
from aot.quant.formats import FORMATS, INT8, OWN, Format, mixes_in_bank
from runtime.system.errors import IngotError

Losses = Mapping[str, Sequence[float]]  # For each Linear, one for each of its choices.

_CHOICES = (*OWN, *(FORMATS[f"int{bits}_zero128"] for bits in (1, 2, 3, 4)))
_EXPERT_CHOICES = tuple(filter(mixes_in_bank, FORMATS.values()))
_FEWEST_TABLE_BITS = 4  # Calibration text says nothing of the rare tokens.
_MOST_STEPS = 200_000


class Budget:
    def __init__(self, new_model: Callable[[Plan], Model], bits: float, pins_tables: bool) -> None:
        """`bits` is per weight and in all, as `Model.bits_per_weight` counts. Pinned tables are int8."""
        usual = new_model({})
        linears = {name: each for name, each in usual.matrices.items() if each.form.quantized}  # Not routers.
        experts = {name for name in linears if name.rpartition(".")[2].isdecimal()}
        self.choices: dict[str, list[Format]] = {name: [] for name in linears}
        self._sizes: dict[str, list[int]] = {name: [] for name in linears}
        for form in dict.fromkeys((*_CHOICES, *(_EXPERT_CHOICES if experts else ()))):
            for name, linear in new_model(dict.fromkeys(self.choices, Storage(form.name))).matrices.items():
                suits_table = form == INT8 or (not pins_tables and form in OWN and form.bits >= _FEWEST_TABLE_BITS)
                fits = linear.stored_form == form and not linear.blocks[1] % form.span
                if (
                    fits
                    and form in (_EXPERT_CHOICES if name in experts else _CHOICES)
                    and (suits_table or not isinstance(linear, Table))
                ):
                    self.choices[name].append(form)
                    self._sizes[name].append(sum(each.nbytes for each in linear.buffers()))
        weights = sum(each.weight_count for each in usual.matrices.values())
        others = sum(usual.sizes.values()) - sum(
            each.nbytes for linear in linears.values() for each in linear.buffers()
        )
        self._bytes = int(bits * weights / 8) - others
        if (least := sum(map(min, self._sizes.values()))) > self._bytes:
            fewest = math.ceil(800 * (least + others) / weights) / 100
            raise IngotError(f"--bits is {bits:g}, but this build needs at least {fewest:g}. Give that or more.")

    def spend(self, losses: Losses) -> Plan:
        picks = solve([losses[name] for name in self.choices], list(self._sizes.values()), self._bytes)
        return {name: Storage(forms[at].name) for (name, forms), at in zip(self.choices.items(), picks, strict=True)}


def solve(losses: Sequence[Sequence[float]], sizes: Sequence[Sequence[int]], budget: int) -> list[int]:
    """A choice for each item, with the least loss in all whose sizes fit the budget. The smallest ones must fit it.

    It is exact if the sizes' differences are multiples of one step, of which the budget has up to _MOST_STEPS.
    Otherwise they are rounded up to such steps.
    """
    extras = [np.array(each) - min(each) for each in sizes]
    best, spare = [int(np.argmin(each)) for each in losses], budget - sum(map(min, sizes))
    if sum(each[at] for each, at in zip(extras, best, strict=True)) <= spare:
        return best
    step = max(math.gcd(*np.concatenate(extras).tolist()), -(-spare // _MOST_STEPS), 1)
    steps, least, picks = [-(-each // step) for each in extras], np.zeros(spare // step + 1), []
    for own_losses, own_steps in zip(losses, steps, strict=True):  # `least[n]` is the least loss within n steps.
        totals = np.full((len(own_steps), len(least)), np.inf)
        for total, loss, count in zip(totals, own_losses, own_steps, strict=True):
            total[count:] = least[: max(len(least) - count, 0)] + loss
        least = totals.min(0)
        picks.append(totals.argmin(0).astype(np.uint8))
    left, chosen = len(least) - 1, []
    for pick, own_steps in zip(reversed(picks), reversed(steps), strict=True):
        chosen.append(int(pick[left]))
        left -= own_steps[chosen[-1]]
    return chosen[::-1]


def even_losses(budget: Budget, model: Model) -> Losses:
    """Without calibration, every weight counts alike, and is taken to be normally distributed."""
    sample = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    forms, linears = list(dict.fromkeys(chain(*budget.choices.values()))), model.matrices
    errors = dict(zip(forms, relative_errors(sample, forms).tolist(), strict=True))
    return {name: [errors[form] * linears[name].weight_count for form in own] for name, own in budget.choices.items()}
