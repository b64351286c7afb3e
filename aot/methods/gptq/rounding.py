"""GPTQ: rounds a matrix an input at a time, and has the inputs that are left make up for each one's error."""

import torch
from torch import Tensor

from aot.quant.formats import Coded, Format
from aot.quant.matrices import padded
from aot.quant.quantize import Rounder, search_scales
from runtime.format.layout import GROUP, round_up

_DAMPING = 0.03  # Of the inputs' mean energy. With less, the codes fit the calibration text too closely,
_PRIOR_TOKENS = 250  # and a short text needs more: as if it had so many tokens of noise.
_BLOCK = 128  # Inputs that take in all earlier errors with one product.


class Hessian:
    """Of a Linear's squared output error: its inputs' mean products, damped and factored. Its width is padded."""

    def __init__(self, inputs: Tensor) -> None:
        """`[tokens, in]`."""
        width, matrix = round_up(inputs.shape[1], GROUP), (inputs.T @ inputs).div_(len(inputs))
        matrix = padded(matrix, width, width) if width > len(matrix) else matrix
        energies = matrix.diagonal()
        energies += energies.mean() * max(_DAMPING, _PRIOR_TOKENS / len(inputs)) + 1e-20
        self.rising = energies.argsort()
        matrix = matrix[self.rising[:, None], self.rising]
        self.factor = torch.linalg.cholesky(matrix)

    @property
    def costs(self) -> Tensor:
        """Of a squared rounding error in each input, once those after it have made up for what they can."""
        return self.factor.diagonal().square()[self.rising.argsort()]

    def fit(self, products: Tensor) -> Tensor:
        """The matrix that best gives some outputs, from their mean products with the inputs, `[in, out]`."""
        products = padded(products, len(self.factor), products.shape[1])[self.rising]
        halfway = torch.linalg.solve_triangular(self.factor, products, upper=False)
        return torch.linalg.solve_triangular(self.factor.T, halfway, upper=True)[self.rising.argsort()].T


def round_matrix(matrix: Tensor, hessian: Hessian, form: Format) -> Coded:
    """Scales are fixed first. So the inputs can be taken from the largest down, and still be stored in their order."""
    costs, order, factor = hessian.costs, hessian.rising.tolist(), hessian.factor
    scales = search_scales(matrix, form, costs / costs.mean())
    rounder, pivots = Rounder(scales.transpose(0, 1), form), factor.diagonal()
    errors = matrix.T[hessian.rising]  # A row holds an input's weights until they are rounded.
    codes = torch.empty(errors.shape, dtype=form.dtype)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        shares, own = factor[start:, start:end].T / pivots[start:end, None], errors[start:end]
        wanted = torch.addmm(own, shares[:, len(own) :], errors[end:])
        for at in reversed(range(len(own))):
            column = wanted[at].addmv_(own[at + 1 :].T, shares[at, at + 1 : len(own)])
            place = order[start + at]
            own[at].sub_(rounder.round(column, place // (form.span * GROUP), codes[place]))
    return Coded(codes.T, scales.flatten(1), form)
