"""GPTQ: rounds a matrix an input at a time, and has the inputs that are left make up for each one's error."""

import torch
from torch import Tensor

from aot.quant.formats import Format, QuantizedMatrix
from aot.quant.matrices import padded
from aot.quant.quantize import ColumnQuantizer, search_scales
from runtime.format.layout import GROUP, round_up

_DAMPING = 0.3  # Of the scaled inputs' mean energy. With less, the codes fit the calibration text too closely,
_PRIOR_TOKENS = 250  # and a short text needs more: as if it had so many tokens of noise.
_BLOCK = 128  # Inputs that take in all earlier errors with one product.


class Hessian:
    """The Hessian of a Linear's squared output error on `inputs`, `[tokens, in]`: damped, padded and factored.

    It is that of the stored matrix, which reads the inputs times any `input_scales`.
    """

    def __init__(self, inputs: Tensor, input_scales: Tensor | None = None) -> None:
        width = round_up(inputs.shape[1], GROUP)
        matrix = (inputs.T @ inputs).div_(len(inputs))
        matrix = padded(matrix, width, width) if width > len(matrix) else matrix
        self._input_scales = scales = torch.ones(width) if input_scales is None else input_scales
        energies = matrix.mul_(scales).mul_(scales[:, None]).diagonal()
        energies += energies.mean() * max(_DAMPING, _PRIOR_TOKENS / len(inputs)) + 1e-20
        self.rising = energies.argsort()
        matrix = matrix[self.rising[:, None], self.rising]
        self.factor = torch.linalg.cholesky(matrix)

    @property
    def costs(self) -> Tensor:
        """The cost of a squared rounding error in each input, once those after it have made up for what they can."""
        return self.factor.diagonal().square()[self.rising.argsort()]

    def fit(self, products: Tensor) -> Tensor:
        """Return the stored matrix that best gives some outputs, from their mean products with inputs, `[in, out]`."""
        products = padded(products, len(self.factor), products.shape[1]).mul_(self._input_scales[:, None])[self.rising]
        halfway = torch.linalg.solve_triangular(self.factor, products, upper=False)
        return torch.linalg.solve_triangular(self.factor.T, halfway, upper=True)[self.rising.argsort()].T


def round_matrix(matrix: Tensor, hessian: Hessian, fmt: Format) -> QuantizedMatrix:
    """Round by GPTQ with act-order. Scales are fixed first, so the inputs can still be stored in their own order."""
    costs, order, factor = hessian.costs, hessian.rising.tolist(), hessian.factor
    scales = search_scales(matrix, fmt, costs / costs.mean())
    rounder = ColumnQuantizer(scales.transpose(0, 1), fmt)
    errors = matrix.T[hessian.rising]  # A row holds an input's weights until they are rounded.
    codes = torch.empty(errors.shape, dtype=fmt.dtype)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        block = errors[start:end]
        shares = factor[start:, start:end].T / factor.diagonal()[start:end, None]
        targets = torch.addmm(block, shares[:, len(block) :], errors[end:])
        for at in reversed(range(len(block))):
            column = targets[at].addmv_(block[at + 1 :].T, shares[at, at + 1 : len(block)])
            index = order[start + at]
            block[at].sub_(rounder.round(column, index // (fmt.groups_per_scale * GROUP), codes[index]))
    return QuantizedMatrix(codes.T, scales.flatten(1), fmt)
