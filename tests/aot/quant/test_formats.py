"""The packers and the rounding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aot.quant.formats import (
    FORMATS,
    INT4,
    NATIVE_FORMATS,
    QuantizedMatrix,
    ZeroKind,
    common_format,
    dequantize,
    join_exponents,
    pack,
    read_qparams,
)
from aot.quant.quantize import quantize
from runtime.format.layout import BLOCK_ROWS, GROUP

seeds, sizes = st.integers(0, 2**31), st.integers(1, 4)
QUANTIZED = [each for each in FORMATS.values() if each.quantized]
PLAIN = [each for each in QUANTIZED if not each.sub_block]


def levels_of(codes, fmt):
    return torch.tensor(fmt.levels)[codes.long()].float() if fmt.levels else codes.float()


def rounded(matrix, fmt):
    return dequantize(*pack(*quantize(matrix, fmt)), fmt)


def random_coded(fmt, strips, runs):
    shape = (strips * BLOCK_ROWS, runs * fmt.groups_per_scale * GROUP)
    codes = torch.randint(*((0, 2**fmt.bits) if fmt.levels else (-128, 128)), shape)
    scales = torch.randn(len(codes), runs, fmt.num_qparams).half()
    if fmt.has_exponents:
        scales = join_exponents(torch.randint(100, 140, (len(codes), 2 * runs)))
    elif fmt.sub_block:  # Any bits, which as f16 are often NaN.
        sub_scales = torch.randint(-(2**15), 2**15, (len(codes), runs, fmt.groups_per_scale), dtype=torch.int16)
        scales = torch.cat([(scales / 256).view(torch.int16), sub_scales], 2).view(torch.half)
    return QuantizedMatrix(codes, scales.flatten(1) if fmt.quantized else None, fmt)


def weights_of(levels, scales, fmt):
    """`levels` may have further axes."""
    runs = read_qparams(scales, fmt).repeat_interleave(fmt.inputs_per_scale, 1)
    scale, zero = (runs[..., i].view(*runs.shape[:2], *[1] * (levels.ndim - 2)) for i in (0, -1))
    return {
        ZeroKind.NONE: levels * scale,
        ZeroKind.POINT: (levels - zero) * scale,
        ZeroKind.OFFSET: levels * scale + zero,
    }[fmt.zero]


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
@settings(max_examples=8)
@given(sizes, sizes, seeds)
def test_packing_loses_nothing_and_wastes_nothing(fmt, strips, runs, seed):
    torch.manual_seed(seed)
    codes, scales, _ = coded = random_coded(fmt, strips, runs)
    expected = weights_of(levels_of(codes, fmt), scales, fmt) if fmt.quantized else codes.float()
    assert torch.equal(dequantize(*(packed := pack(*coded)), fmt), expected)
    assert 8 * sum(each.nbytes for each in packed if each is not None) == fmt.bits_per_weight * codes.numel()


@given(st.sampled_from(PLAIN), st.sampled_from(PLAIN), seeds)
def test_a_format_that_holds_two_others_changes_no_weight(first, second, seed):
    torch.manual_seed(seed)
    common = common_format([first, second])
    assert (common is None) == ({first.zero, second.zero} == {ZeroKind.POINT, ZeroKind.OFFSET})
    for coded in (random_coded(each, 1, 2) for each in (first, second) if common):
        assert torch.equal(dequantize(*pack(*coded.to_format(common)), common), coded.dequantize())


@pytest.mark.parametrize("bits", [4, 5])
def test_a_super_block_is_widened_with_only_its_qparams_rounded(bits):
    coded = random_coded(FORMATS[f"int{bits}_k"], 1, 2)
    common = common_format([coded.fmt, FORMATS["int4_offset32"]])
    assert common.name == f"int{bits}_offset32"
    error = coded.to_format(common).dequantize() - coded.dequantize()
    assert error.abs().max() < 2**-10 * coded.dequantize().abs().max()
    assert common_format([coded.fmt, FORMATS["int6_k"]]) is None


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_rounding_to_a_k_format_is_as_good_as_to_whole_groups(bits):
    matrix = torch.randn(64, 512, generator=torch.manual_seed(0))
    ours, plain = (rounded(matrix, FORMATS[name]) - matrix for name in (f"int{bits}_k", f"int{bits}"))
    assert ours.norm() < 1.1 * plain.norm()


@given(st.integers(0, 31), st.integers(0, 63))
def test_int4_layout_is_as_documented(row, column):
    codes = torch.zeros(32, 64)
    codes[row, column] = 9
    weight, _ = pack(codes, None, INT4)
    place = [row // 16, column // 32, column % 32 // 8, row % 16, column % 4]
    assert weight.nonzero().tolist() == [place]
    assert weight[*place] == (9 if column % 8 < 4 else 9 << 4)


@given(st.sampled_from(QUANTIZED), st.floats(-2, 3), seeds)
def test_each_weight_gets_its_nearest_level(fmt, magnitude, seed):
    torch.manual_seed(seed)
    matrix = torch.randn(BLOCK_ROWS, GROUP * fmt.groups_per_scale) ** 3 * 10 ** min(magnitude, 3 if fmt.bits > 3 else 2)
    coded = quantize(matrix, fmt)
    best = (weights_of(torch.tensor(fmt.values).view(1, 1, -1), coded.scales, fmt) - matrix[..., None]).abs().amin(-1)
    unit = read_qparams(coded.scales, fmt)[:, 0] if fmt.has_exponents else coded.scales[:, :1]
    assert ((coded.dequantize() - matrix).abs() <= best + 1e-4 * unit.abs()).all()


@pytest.mark.parametrize(
    "fmt", [*NATIVE_FORMATS[:4], *(FORMATS[f"int{bits}_zero128"] for bits in (1, 2, 3, 4))], ids=lambda each: each.name
)
def test_normal_weights_are_rounded_as_well_as_one_table_for_all_could(fmt):
    """The least squared errors of Max (1960), with uneven levels and with even ones."""
    torch.manual_seed(0)
    matrix, bounds = (
        torch.randn(256, 256),
        (0.3634, 0.1188, 0.0374, 0.0115) if fmt.zero else (0.3634, 0.1175, 0.0345, 0.0095),
    )
    assert (rounded(matrix, fmt) - matrix).square().mean() < bounds[fmt.bits - 1]


def test_int4_beats_even_levels():
    """Q4_0's rule, at the same size: the largest weight of a group becomes -8."""
    torch.manual_seed(0)
    matrix = torch.randn(1024, GROUP)
    step = matrix.gather(1, matrix.abs().argmax(1, keepdim=True)) / -8
    even = (matrix / step).round().clamp(-8, 7) * step
    assert (rounded(matrix, INT4) - matrix).square().sum() < 0.85 * (even - matrix).square().sum()


@pytest.mark.parametrize(
    "fmt", [*NATIVE_FORMATS[1:], FORMATS["int2_zero32"], FORMATS["int8_offset32"]], ids=lambda each: each.name
)
@pytest.mark.parametrize("value", [0.0, 1e-30, -0.5, 65504.0])
def test_constant_groups(fmt, value):
    matrix = torch.full((BLOCK_ROWS, GROUP), value)
    torch.testing.assert_close(rounded(matrix, fmt), matrix, rtol=1e-3, atol=1e-20)
