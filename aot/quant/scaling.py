"""Input scales, as in AWQ (Lin and others, 2023): a matrix's columns are rescaled before they are rounded.

A Linear stores `round(W / s)` and multiplies its input by `s`, so only the rounding error changes. Where an input is
usually large, `s` is small: its column then takes more of each group's levels, and its error shrinks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from aot.quant.formats import Format, QuantizedMatrix
from aot.quant.quantize import quantize
from runtime.format.layout import GROUP, round_up

_STRENGTH = 0.35  # The power of an input's size by which its column grows. At 0.5 it crowds its neighbours too much.
_FLOOR = 0.01  # Of the median, and added to every energy: an input that the text left idle may not always be so.
_LIMIT = 32  # On a scale and on its inverse, which keeps the stored weights' scales within f16.


class Scaling(NamedTuple):
    """How one matrix is to be rounded. Both are f32, with a number for each input, padded to whole groups."""

    input_scales: Tensor
    importance: Tensor  # The mean square of each input once it is scaled, which is the cost of an error in its column.

    @classmethod
    def of(cls, energies: Tensor, column_energies: Tensor) -> "Scaling":
        """Return the scaling for inputs of these mean squares, and columns of those. Only their proportions matter."""
        energies, column_energies = (_relative(each) for each in (energies, column_energies))
        logs = (column_energies / energies).log() * (_STRENGTH / 2)
        scales = (logs - logs.mean()).exp().clamp(1 / _LIMIT, _LIMIT).float()
        gap = (0, round_up(len(scales), GROUP) - len(scales))
        return cls(
            *(torch.nn.functional.pad(each, gap, value=1) for each in (scales, energies.float() * scales.square()))
        )

    def dequantize(self, coded: QuantizedMatrix) -> Tensor:
        """Return the matrix that stored codes stand for."""
        return coded.dequantize() * self.input_scales

    def quantize(self, matrix: Tensor, fmt: Format) -> QuantizedMatrix:
        """Return the codes to store for a padded f32 matrix."""
        return quantize(matrix / self.input_scales, fmt, self.importance)


def _relative(energies: Tensor) -> Tensor:
    """Return energies over a typical one. The mean would not do, as one input can have nearly all of it."""
    return energies / energies.quantile(0.5).clamp(min=1e-12 * float(energies.max()) + 1e-30) + _FLOOR
