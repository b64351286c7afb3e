"""The packers and the rounding."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aot.formats import FORMATS, INT4, INT8, dequantize, pack
from aot.quantize import quantize
from runtime.layout import GROUP, STRIP

seeds, sizes = st.integers(0, 2**31), st.integers(1, 4)


def levels_of(codes, form):
    return torch.tensor(form.levels)[codes.long()].float() if form.levels else codes.float()


def rounded(matrix, form):
    return dequantize(*pack(*quantize(matrix, form), form), form)


@given(st.sampled_from(list(FORMATS.values())), sizes, sizes, seeds)
def test_packing_loses_nothing(form, strips, groups, seed):
    torch.manual_seed(seed)
    codes = torch.randint(*((0, 16) if form.levels else (-127, 128)), (strips * STRIP, groups * GROUP))
    scales = torch.randn(strips * STRIP, groups).half() if form.quantized else None
    expected = levels_of(codes, form) * (scales.float().repeat_interleave(GROUP, 1) if form.quantized else 1)
    assert torch.equal(dequantize(*pack(codes, scales, form), form), expected)


@given(st.integers(0, 31), st.integers(0, 63))
def test_int4_layout_is_as_documented(row, column):
    codes = torch.zeros(32, 64)
    codes[row, column] = 9
    weight, _ = pack(codes, None, INT4)
    place = [row // 16, column // 32, column % 32 // 8, row % 16, column % 4]
    assert weight.nonzero().tolist() == [place]
    assert weight[*place] == (9 if column % 8 < 4 else 9 << 4)


@given(st.sampled_from([INT4, INT8]), st.floats(-2, 3), seeds)
def test_each_weight_gets_its_nearest_level(form, magnitude, seed):
    torch.manual_seed(seed)
    matrix = torch.randn(STRIP, GROUP) ** 3 * 10**magnitude
    codes, scales = quantize(matrix, form)
    choices = torch.tensor(form.levels or range(-127, 128)) * scales.float()[..., None]
    best = (choices - matrix[..., None]).abs().amin(-1)
    assert ((levels_of(codes, form) * scales - matrix).abs() <= best + 1e-4 * scales.abs()).all()


def test_int4_beats_even_levels():
    """Q4_0's rule, at the same size: the largest weight of a group becomes -8."""
    torch.manual_seed(0)
    matrix = torch.randn(1024, GROUP)
    step = matrix.gather(1, matrix.abs().argmax(1, keepdim=True)) / -8
    even = (matrix / step).round().clamp(-8, 7) * step
    assert (rounded(matrix, INT4) - matrix).square().sum() < 0.85 * (even - matrix).square().sum()


@pytest.mark.parametrize("form", [INT4, INT8])
@pytest.mark.parametrize("value", [0.0, 1e-30, -0.5, 65504.0])
def test_constant_groups(form, value):
    matrix = torch.full((STRIP, GROUP), value)
    torch.testing.assert_close(rounded(matrix, form), matrix, rtol=1e-3, atol=1e-20)
