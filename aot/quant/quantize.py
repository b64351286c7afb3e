"""Rounds a matrix to the nearest levels of a format, at scales that are searched for the least squared error."""

from functools import cache

import torch
from torch import Tensor

from aot.quant.formats import Coded, Format, Zero, scaled, values_of
from runtime.format.layout import GROUP

_WEIGHTS_AT_ONCE = 2**18  # Keeps the search's temporaries in the processor's cache.
_STEPS = 1024  # The search sees a weight to this fraction of its group's largest.
_REFITS = 6


def quantize(matrix: Tensor, form: Format, importance: Tensor | None = None) -> Coded:
    """f32 `[out, in]`. `importance` weighs each input's squared error."""
    codes, scales = [], []
    for rows in matrix.split(_rows_at_once(matrix)):
        scales.append(numbers := search_scales(rows, form, importance))
        runs = rows.unflatten(1, (numbers.shape[1], -1))
        codes.append(nearest(runs, numbers.float()[:, :, None], form).flatten(1))
    return Coded(torch.cat(codes), torch.cat(scales).flatten(1), form)


def search_scales(matrix: Tensor, form: Format, importance: Tensor | None = None) -> Tensor:
    """f16 `[out, runs, form.numbers]`."""
    found, size = [], form.span * GROUP
    for rows in matrix.split(_rows_at_once(matrix)):
        runs = rows.reshape(-1, size)
        weights = None if importance is None else importance.view(-1, size).repeat(len(rows), 1)
        if form.zero:
            found.append(_fit_line(runs, form, torch.ones(size) if weights is None else weights))
        else:
            found.append(_try_table(runs, form.levels, weights) if form.levels else runs.abs().amax(1) / 127)
    return torch.cat(found).half().view(len(matrix), -1, form.numbers)


def nearest(weights: Tensor, numbers: Tensor, form: Format) -> Tensor:
    """The codes. `numbers` is as `scaled` takes it."""
    scale, zero = numbers[..., 0], numbers[..., -1]
    values = _divide(weights - zero if form.zero == Zero.OFFSET else weights, scale)
    values = values + zero if form.zero == Zero.POINT else values
    if not form.is_even:
        return _pick(_nearest(form.levels), values)
    lowest = form.values[0]
    return (values.round_().clamp_(lowest, form.values[-1]) - (lowest if form.levels else 0)).to(form.dtype)


class Rounder:
    """`nearest` for one column after another, in as few calls as can be: each costs more than its arithmetic."""

    def __init__(self, scales: Tensor, form: Format) -> None:
        """`[runs, out, form.numbers]`."""
        numbers, picks = scales.float().contiguous(), _nearest(form.values)
        offsets, steps = scaled(torch.zeros(()), numbers, form), numbers[..., 0].contiguous()
        slopes = _divide(torch.tensor(2.0), steps)
        self._runs = list(zip(256 - offsets * slopes, slopes, offsets, steps, strict=True))
        self._codes = picks if form.levels else (picks.short() - 128).to(form.dtype)
        self._values = values_of(self._codes, form)

    def round(self, column: Tensor, run: int, codes: Tensor) -> Tensor:
        """Fills `codes`, and gives the weights that they stand for."""
        start, slope, offset, step = self._runs[run]
        bins = torch.addcmul(start, column, slope).clamp_(0, 511).int()
        torch.index_select(self._codes, 0, bins, out=codes)
        return torch.addcmul(offset, self._values.index_select(0, bins), step)


def _rows_at_once(matrix: Tensor) -> int:
    return max(1, _WEIGHTS_AT_ONCE // matrix.shape[1])


def _divide(values: Tensor, scales: Tensor) -> Tensor:
    return values / torch.where(scales == 0, 1.0, scales)


@cache
def _nearest(levels: tuple[int, ...]) -> Tensor:
    """The nearest code for each half-unit from -128 up. Whole levels put every boundary on a half-unit."""
    return ((torch.arange(-256, 256)[:, None] + 0.5) / 2 - torch.tensor(levels)).abs().argmin(1).to(torch.uint8)


def _pick(table: Tensor, values: Tensor) -> Tensor:
    bins = (values * 2).add_(256).clamp_(0, 511).int()
    return table.index_select(0, bins.reshape(-1)).view(values.shape)


@cache
def _tries(levels: tuple[int, ...]) -> Tensor:
    """A row for each weight, as a share of its group's largest: for every try, weight times level, then level squared.

    Summing a group's rows rates all tries at once, which is several times quicker than rounding it for each.
    """
    reach = min(16 / len(levels), 3)  # The fewer the levels, the further from an end the largest weight may belong.
    ends = [levels[0] * stretch**reach for stretch in (0.82, 0.88, 0.94, 0.97, 1, 1.03, 1.06, 1.12)]
    ends += [levels[-1] * stretch**reach for stretch in (0.88, 0.94, 1, 1.06)]
    shares = torch.linspace(-1, 1, 2 * _STEPS + 1)[:, None]
    rounded = torch.tensor(levels).float()[_pick(_nearest(levels), shares * torch.tensor(ends)).int()]
    return torch.cat([rounded * shares, rounded.square()], 1)


def _try_table(groups: Tensor, levels: tuple[int, ...], weights: Tensor | None) -> Tensor:
    """Try the group's largest weight near either end of the table, fit a scale to each try, and keep the best."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    largest = torch.where(high > -low, high, low)
    rows = _divide(groups, largest).mul_(_STEPS).add_(_STEPS + 0.5).int()
    sums = torch.nn.functional.embedding_bag(rows, _tries(levels), mode="sum", per_sample_weights=weights)
    overlaps, energies = sums.chunk(2, 1)
    fitted = _divide(overlaps, energies)
    return fitted.gather(1, (fitted * overlaps).argmax(1, keepdim=True)) * largest


def _fit_line(runs: Tensor, form: Format, weights: Tensor) -> Tensor:
    """From the run's range, round and fit a line through the codes in turn. The range holds 0, so a zero fits f16."""
    weights, lowest, steps = weights / weights.sum(-1, keepdim=True), form.values[0], len(form.values) - 1

    def mean(values: Tensor) -> Tensor:
        return (values * weights).sum(1, keepdim=True)

    def numbers(scale: Tensor, offset: Tensor) -> Tensor:
        return torch.stack([scale, offset if form.zero == Zero.OFFSET else -_divide(offset, scale)], -1)

    centre, low, high = mean(runs), runs.amin(1, keepdim=True).clamp(max=0), runs.amax(1, keepdim=True).clamp(min=0)
    scale = (high - low) / steps
    best, least = (tried := numbers(scale, low - lowest * scale)), torch.full_like(centre, torch.inf)
    for _ in range(_REFITS):
        tried = tried.half().float()
        values = values_of(nearest(runs, tried.nan_to_num(), form), form)
        error = mean((scaled(values, tried, form) - runs).square())
        best, least = torch.where((error < least)[..., None], tried, best), error.fmin(least)
        spread = values - (middle := mean(values))
        scale = _divide(mean(spread * runs), mean(spread.square()))
        tried = numbers(scale, centre - middle * scale)
    return best
