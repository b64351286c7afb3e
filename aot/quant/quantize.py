"""Round-to-nearest quantization, at scales that are searched for the least squared error."""

from functools import cache

import torch
from torch import Tensor

from aot.quant.formats import (
    Format,
    QuantizedMatrix,
    ZeroKind,
    apply_scales,
    code_values,
    join_exponents,
    join_sub_scales,
    read_qparams,
)

_WEIGHTS_AT_ONCE = 2**18  # Keeps the search's temporaries in the processor's cache.
_STEPS = 1024  # The search sees a weight to this fraction of its group's largest.
_REFITS = 6


def quantize(matrix: Tensor, fmt: Format, importance: Tensor | None = None) -> QuantizedMatrix:
    """Quantize an f32 matrix `[out, in]`. `importance` weighs each input's squared error, as an imatrix does."""
    codes, scales = [], []
    for rows in _chunks(matrix):
        scales.append(search_scales(rows, fmt, importance))
        groups = rows.unflatten(1, (-1, fmt.inputs_per_scale))
        codes.append(nearest_codes(groups, read_qparams(scales[-1], fmt)[:, :, None], fmt).flatten(1))
    return QuantizedMatrix(torch.cat(codes), torch.cat(scales).flatten(1), fmt)


def search_scales(matrix: Tensor, fmt: Format, importance: Tensor | None = None) -> Tensor:
    """Return the best qparams for a matrix, as `store_qparams` gives them."""
    found = []
    for rows in _chunks(matrix):
        groups = rows.reshape(-1, fmt.inputs_per_scale)
        weights = None if importance is None else importance.view(-1, fmt.inputs_per_scale).repeat(len(rows), 1)
        if fmt.zero:
            found.append(_fit_affine(groups, fmt, torch.ones(fmt.inputs_per_scale) if weights is None else weights))
        else:
            found.append(_search_levels(groups, fmt.levels, weights) if fmt.levels else groups.abs().amax(1) / 127)
    return store_qparams(torch.cat(found).view(len(matrix), -1, fmt.num_qparams), fmt)


def store_qparams(qparams: Tensor, fmt: Format) -> Tensor:
    """Round what `read_qparams` would give to the stored form: f16 `[out, scale groups, fmt.rows_per_scale]`."""
    if not fmt.sub_block:
        return qparams.half()
    if fmt.has_exponents:
        return join_exponents((qparams[..., 0].abs().log2().round() + 127).clamp(0, 254).int())[..., None]
    blocks = qparams.unflatten(1, (-1, fmt.groups_per_scale * fmt.spans))
    most = 2 ** (fmt.sub_scale_bits - (not fmt.zero)) - 1
    units = (blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / most).half()
    sub_scales = _divide(blocks, units.float()).round().clamp(0 if fmt.zero else -most, most)
    return join_sub_scales(units[:, :, 0], sub_scales, fmt)


def nearest_codes(weights: Tensor, qparams: Tensor, fmt: Format) -> Tensor:
    """Return the code nearest to each weight. The last axis of `qparams` has the scale, and then any zero."""
    scale, zero = qparams[..., 0], qparams[..., -1]
    values = _divide(weights - zero if fmt.zero == ZeroKind.OFFSET else weights, scale)
    values = values + zero if fmt.zero == ZeroKind.POINT else values
    if not fmt.is_uniform:
        return _look_up(_code_table(fmt.levels), values)
    lowest = fmt.values[0]
    return (values.round_().clamp_(lowest, fmt.values[-1]) - (lowest if fmt.levels else 0)).to(fmt.dtype)


class ColumnQuantizer:
    """Quantizes one column after another for GPTQ, in as few torch calls as can be: each costs more than its sums."""

    def __init__(self, scales: Tensor, fmt: Format) -> None:
        qparams = scales.float().contiguous()  # [scale groups, out, fmt.num_qparams]
        offsets = apply_scales(torch.zeros(()), qparams, fmt)
        steps = qparams[..., 0].contiguous()
        slopes = _divide(torch.tensor(2.0), steps)
        self._groups = list(zip(256 - offsets * slopes, slopes, offsets, steps, strict=True))
        self._codes = _code_table(fmt.levels) if fmt.levels else (_code_table(fmt.values).short() - 128).char()
        self._values = code_values(self._codes, fmt)

    def round(self, column: Tensor, scale_group: int, codes: Tensor) -> Tensor:
        """Write the column's codes to `codes`, and return the weights that they stand for."""
        start, slope, offset, step = self._groups[scale_group]
        bins = torch.addcmul(start, column, slope).clamp_(0, 511).int()
        torch.index_select(self._codes, 0, bins, out=codes)
        return torch.addcmul(offset, self._values.index_select(0, bins), step)


def _chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return torch.split(matrix, max(1, _WEIGHTS_AT_ONCE // matrix.shape[1]))


def _divide(values: Tensor, scales: Tensor) -> Tensor:
    return values / torch.where(scales == 0, 1.0, scales)


@cache
def _code_table(levels: tuple[int, ...]) -> Tensor:
    """Return the nearest code for each half-unit from -128 up. Whole levels put every boundary on a half-unit."""
    return ((torch.arange(-256, 256)[:, None] + 0.5) / 2 - torch.tensor(levels)).abs().argmin(1).to(torch.uint8)


def _look_up(table: Tensor, values: Tensor) -> Tensor:
    bins = (values * 2).add_(256).clamp_(0, 511).int()
    return table.index_select(0, bins.reshape(-1)).view(values.shape)


@cache
def _candidate_table(levels: tuple[int, ...]) -> Tensor:
    """Tabulate `weight * level`, then `level ** 2`, for each candidate scale, by a weight's share of its group's peak.

    Summing a group's rows rates all candidates at once, which is several times quicker than rounding it for each.
    """
    reach = min(16 / len(levels), 3)  # The fewer the levels, the further from an end the largest weight may belong.
    ends = [levels[0] * factor**reach for factor in (0.82, 0.88, 0.94, 0.97, 1, 1.03, 1.06, 1.12)]
    ends += [levels[-1] * factor**reach for factor in (0.88, 0.94, 1, 1.06)]
    shares = torch.linspace(-1, 1, 2 * _STEPS + 1)[:, None]
    values = torch.tensor(levels).float()[_look_up(_code_table(levels), shares * torch.tensor(ends)).int()]
    return torch.cat([values * shares, values.square()], 1)


def _search_levels(groups: Tensor, levels: tuple[int, ...], weights: Tensor | None) -> Tensor:
    """Map each group's largest weight near either end of the levels, fit a scale to each try, and return the best."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    largest = torch.where(high > -low, high, low)
    rows = _divide(groups, largest).mul_(_STEPS).add_(_STEPS + 0.5).int()
    sums = torch.nn.functional.embedding_bag(rows, _candidate_table(levels), mode="sum", per_sample_weights=weights)
    overlaps, energies = sums.chunk(2, 1)
    fitted = _divide(overlaps, energies)
    return fitted.gather(1, (fitted * overlaps).argmax(1, keepdim=True)) * largest


def _fit_affine(groups: Tensor, fmt: Format, weights: Tensor) -> Tensor:
    """Return each group's scale and zero: start from its range, then round and refit by least squares in turn."""
    weights = weights / weights.sum(-1, keepdim=True)

    def mean(values: Tensor) -> Tensor:
        return (values * weights).sum(1, keepdim=True)

    centre = mean(groups)
    low = groups.amin(1, keepdim=True).clamp(max=0)  # The range includes 0, so that a zero point fits f16.
    scale = (groups.amax(1, keepdim=True).clamp(min=0) - low) / (len(fmt.values) - 1)
    best = qparams = _qparams(scale, low - fmt.values[0] * scale, fmt)
    least_error = torch.full_like(centre, torch.inf)
    for _ in range(_REFITS):
        qparams = qparams.half().float()
        values = code_values(nearest_codes(groups, qparams.nan_to_num(), fmt), fmt)
        error = mean((apply_scales(values, qparams, fmt) - groups).square())
        best = torch.where((error < least_error)[..., None], qparams, best)
        least_error = error.fmin(least_error)
        middle = mean(values)
        spread = values - middle
        scale = _divide(mean(spread * groups), mean(spread.square()))
        qparams = _qparams(scale, centre - middle * scale, fmt)
    return best


def _qparams(scale: Tensor, offset: Tensor, fmt: Format) -> Tensor:
    return torch.stack([scale, offset if fmt.zero == ZeroKind.OFFSET else -_divide(offset, scale)], -1)
