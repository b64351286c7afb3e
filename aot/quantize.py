"""Rounds a matrix to codes and one f16 scale per group, without calibration."""

from functools import cache

import torch
from torch import Tensor

from aot.formats import Format
from runtime.layout import GROUP

_GROUPS_AT_ONCE = 8192  # Keeps the search's temporaries in the processor's cache.
_STEPS = 1024  # The search sees a weight to this fraction of its group's largest.


def quantize(matrix: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """f32 `[out, in]` to codes of the same shape and scales `[out, in / 32]`."""
    chunks = matrix.reshape(-1, GROUP).split(_GROUPS_AT_ONCE)
    codes, scales = zip(
        *(_to_table(each, form.levels) if form.levels else _to_int8(each) for each in chunks), strict=True
    )
    return torch.cat(codes).view_as(matrix), torch.cat(scales).view(len(matrix), -1)


def _divide(groups: Tensor, scales: Tensor) -> Tensor:
    return groups / torch.where(scales == 0, 1.0, scales.float())


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(1, keepdim=True) / 127).half()
    return _divide(groups, scales).round_().clamp_(-127, 127).to(torch.int8), scales


@cache
def _nearest(levels: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The nearest code and level for each half-unit from -128 up. Whole levels put every boundary on a half-unit."""
    table = torch.tensor(levels, dtype=torch.float32)
    codes = ((torch.arange(-256, 256)[:, None] + 0.5) / 2 - table).abs().argmin(1)
    return codes.to(torch.uint8), table[codes]


def _pick(table: Tensor, values: Tensor) -> Tensor:
    bins = (values * 2).add_(256).clamp_(0, 511).int()
    return table.index_select(0, bins.view(-1)).view_as(values)


@cache
def _tries(levels: tuple[int, ...]) -> Tensor:
    """A row for each weight, as a share of its group's largest: for every try, weight times level, then level squared.

    Summing a group's rows rates all tries at once, which is several times quicker than rounding it for each.
    """
    ends = [levels[0] * stretch for stretch in (0.82, 0.88, 0.94, 0.97, 1, 1.03, 1.06, 1.12)]
    ends += [levels[-1] * stretch for stretch in (0.88, 0.94, 1, 1.06)]
    shares = torch.linspace(-1, 1, 2 * _STEPS + 1)[:, None]
    rounded = _pick(_nearest(levels)[1], shares * torch.tensor(ends))
    return torch.cat([rounded * shares, rounded.square()], 1)


def _to_table(groups: Tensor, levels: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Try the group's largest weight near either end of the table, fit a scale to each try, and keep the best."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    largest = torch.where(high > -low, high, low)
    rows = _divide(groups, largest).mul_(_STEPS).add_(_STEPS + 0.5).int()
    overlaps, energies = torch.nn.functional.embedding_bag(rows, _tries(levels), mode="sum").chunk(2, 1)
    fitted = overlaps / energies.clamp(min=1)
    scales = (fitted.gather(1, (fitted * overlaps).argmax(1, keepdim=True)) * largest).half()
    return _pick(_nearest(levels)[0], _divide(groups, scales)), scales
