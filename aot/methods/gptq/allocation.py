"""Chooses each Linear's format, spending a budget of bits where it lowers the error most."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from aot.methods.gptq.sensitivity import relative_errors
from aot.model.decoder import Model, Plan
from aot.model.linears import Linear, Storage, Table
from aot.model.mix import usual_sensitivities
from aot.quant.formats import FORMATS, INT8, NATIVE_FORMATS, Format, can_mix_in_stack
from runtime.format.layout import GROUP
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

Losses = Mapping[str, Sequence[float]]  # One for each of the choices.

_CHOICES = (*NATIVE_FORMATS, *(FORMATS[f"int{bits}_zero128"] for bits in (1, 2, 3, 4)))
_EXPERT_CHOICES = tuple(filter(can_mix_in_stack, FORMATS.values()))
_MIN_TABLE_BITS = 4  # Calibration text says nothing of the rare tokens.
_MAX_STEPS = 200_000


class BitBudget:
    """The formats open to each matrix, for `bits` as `Model.bits_per_weight` counts them. Pinned tables are int8.

    Where a matrix's projections may differ in format, each has choices of its own, under its own name.
    """

    def __init__(self, new_model: Callable[[Plan], Model], bits: float, pins_tables: bool) -> None:
        default = new_model({})
        linears = {name: each for name, each in default.matrices.items() if each.fmt.quantized}  # Not routers.
        experts = {name for name in linears if name.rpartition(".")[2].isdecimal()}
        self._items = {
            name: [*default.spec.matrices[name].projections] if each.can_split else [name]
            for name, each in linears.items()
        }
        self.choices: dict[str, list[Format]] = {item: [] for item in chain(*self._items.values())}
        self._sizes: dict[str, list[int]] = {item: [] for item in self.choices}
        for fmt in dict.fromkeys((*_CHOICES, *(_EXPERT_CHOICES if experts else ()))):
            suits_table = fmt == INT8 or (not pins_tables and fmt in NATIVE_FORMATS and fmt.bits >= _MIN_TABLE_BITS)
            for name, linear in new_model(dict.fromkeys(linears, Storage(fmt.name))).matrices.items():
                fits = linear.stored_fmt == fmt and not linear.blocks[1] % fmt.groups_per_scale
                is_offered = fmt in (_EXPERT_CHOICES if name in experts else _CHOICES)
                if fits and is_offered and (suits_table or not isinstance(linear, Table)):
                    for item, size in zip(self._items[name], _sizes(linear), strict=True):
                        self.choices[item].append(fmt)
                        self._sizes[item].append(size)
        weights = sum(each.weight_count for each in default.matrices.values())
        linear_bytes = sum(each.nbytes for linear in linears.values() for each in linear.buffers())
        others = sum(default.sizes.values()) - linear_bytes
        self._bytes = int(bits * weights / 8) - others
        if (least := sum(map(min, self._sizes.values()))) > self._bytes:
            fewest = math.ceil(800 * (least + others) / weights) / 100
            raise IngotError(f"--bits is {bits:g}, but this build needs at least {fewest:g}. Give that or more.")

    def spend(self, losses: Losses) -> Plan:
        picks = solve([losses[name] for name in self.choices], list(self._sizes.values()), self._bytes)
        chosen = {item: formats[at] for (item, formats), at in zip(self.choices.items(), picks, strict=True)}
        return {name: Storage.of([chosen[each] for each in items]) for name, items in self._items.items()}


def _sizes(linear: Linear) -> list[int]:
    """Return the bytes of a matrix, or of each projection if those may differ. The last has all that is not codes."""
    row_bytes = linear.blocks[1] * GROUP * linear.fmt.bits_per_weight / 8
    firsts = [round(rows * row_bytes) for rows in linear.rows[:-1] if linear.can_split]
    return [*firsts, sum(each.nbytes for each in linear.buffers()) - sum(firsts)]


def solve(losses: Sequence[Sequence[float]], sizes: Sequence[Sequence[int]], budget: int) -> list[int]:
    """Return a choice for each item, with the least total loss within the budget. The smallest choices must fit it.

    It is exact if the sizes' differences are multiples of one step, of which the budget has up to _MAX_STEPS.
    Otherwise they are rounded up to such steps.
    """
    extras = [np.array(each) - min(each) for each in sizes]
    spare = budget - sum(map(min, sizes))
    best = [int(np.argmin(each)) for each in losses]
    if sum(each[at] for each, at in zip(extras, best, strict=True)) <= spare:
        return best
    step = max(math.gcd(*np.concatenate(extras).tolist()), -(-spare // _MAX_STEPS), 1)
    steps = [-(-each // step) for each in extras]
    least = np.zeros(spare // step + 1)  # `least[n]` is the least loss within n steps.
    picks = []
    for item_losses, item_steps in zip(losses, steps, strict=True):
        totals = np.full((len(item_steps), len(least)), np.inf)
        for total, loss, count in zip(totals, item_losses, item_steps, strict=True):
            total[count:] = least[: max(len(least) - count, 0)] + loss
        least = totals.min(0)
        picks.append(totals.argmin(0).astype(np.uint8))
    left = len(least) - 1
    for item in reversed(range(len(steps))):
        best[item] = int(picks[item][left])
        left -= steps[item][best[item]]
    return best


def usual_losses(budget: BitBudget, spec: ModelSpec) -> Losses:
    """Estimate losses without measuring them: weights are as sensitive as is usual, and normally distributed."""
    sample = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    formats = list(dict.fromkeys(chain(*budget.choices.values())))
    sensitivities = usual_sensitivities(spec)
    errors = dict(zip(formats, relative_errors(sample, formats).tolist(), strict=True))
    return {name: [errors[fmt] * sensitivities[name] for fmt in each] for name, each in budget.choices.items()}
