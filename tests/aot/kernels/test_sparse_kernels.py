"""Each lowering of the sparse Linear against its torch reference, and the layout that it reads."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aot.ops.sparse import sparse_linear
from aot.quant import panels as layout
from aot.quant.formats import F16, FORMATS, INT4, dequantize, pack, unpack
from aot.quant.panels import Panels, panel_format
from runtime.format.layout import GROUP
from runtime.format.sparsity import IS_SPARSE, STATS_WIDTH
from tests.aot.kernels.test_kernels import input_scales
from tests.support.targets import Compiled, targets_except

GROUPS, ROWS, PADDING = 11, 704, 7
IN_A_ROW, PAIRED, ACTIVATED = (0, ""), (1, ""), (1, "swiglu")
# It gives these small matrices several panels and splits, as real ones have.
small_panels = patch.multiple(layout, _MAX_LINES={4: 4, 8: 6, 16: 6}, _MIN_GROUPS_PER_SPLIT=5)
with small_panels:
    CASES = [
        (Panels(INT4, (ROWS, ROWS), GROUPS), ACTIVATED),
        (Panels(FORMATS["int8_offset32"], (ROWS - 30, 10, 20), GROUPS), IN_A_ROW),
        (Panels(F16, (ROWS // 2, ROWS // 2), GROUPS), PAIRED),
    ]


def random_parts(panels):
    """Each part's codes and scales. Its first rows make the largest sums."""
    low, high = (0, 15) if panels.fmt.levels else (-127, 127)
    codes = [torch.randint(low, high + 1, (rows, panels.width)) for rows in panels.parts]
    for each in codes:
        each[0], each[1:2] = low, high
    if not panels.fmt.quantized:
        return [(each / 900).to(panels.fmt.dtype) for each in codes], None
    scales = [(torch.randn(rows, panels.scale_rows) / 900).half() for rows in panels.parts]
    return [each.to(panels.fmt.dtype) for each in codes], scales


def packed(panels, codes, scales):
    weights, scales = zip(*panels.pack(codes, scales), strict=True)
    return torch.cat(weights), None if scales[0] is None else torch.cat([each.flatten() for each in scales])


def linears(lowering, x, stats, residual, norm_weight, bias, gains, *operands):
    operands, outputs = iter(operands), []
    for (panels, joining), column in zip(CASES, (5, 1, 6), strict=True):
        rules, weight, constants = (next(operands) for _ in range(3))
        scales = next(operands) if panels.fmt.quantized else None
        extras = {IN_A_ROW: (None, None, bias, residual), ACTIVATED: (norm_weight, gains, None, None)}
        tensors = (x, rules, stats, weight, constants, scales, *extras.get(joining, [None] * 4), None, None)
        shape = (panels.width - PADDING, column, " ".join(map(str, panels.parts)), *joining, panels.fmt.name)
        y, stats = sparse_linear(*tensors, 1e-5, *shape, lowering)
        outputs.append(y)
    return [*outputs, stats]


def inputs(tokens, poisoned=False):
    """Int8 holds `x` exactly, and so only floats have modes. The first token keeps 0, 1, 5 and up to 32 of a group."""
    torch.manual_seed(tokens)
    x = torch.randint(-127, 128, (tokens, GROUPS, GROUP)).float()
    x[..., 0], x[0, 0], x[0, 1], x[0, 2], x[0, 3, 1:], x[0, 4, 5:], x[0, 5, 9] = 127, 127, -127, 1, 2, -3, 32
    x[0, 2, 0] = 0
    x = x.flatten(1) / 128
    stats = torch.randint(9, (tokens, STATS_WIDTH)).float()
    stats[:, IS_SPARSE] = (torch.arange(tokens) % 3 != 1).float()
    tensors = [x, stats, torch.randn(tokens, ROWS), (torch.rand(GROUPS) + 0.5).repeat_interleave(GROUP)]
    tensors += [torch.randn(ROWS), input_scales(GROUPS)]
    rules = [[[0, 0.3], [0, 0.6]], [[0, 0.25], [0, -1], [0, 0]], [[0.1, 0.25], [-0.2, 0.5]]]
    for (panels, _), own in zip(CASES, rules, strict=True):
        codes, scales = random_parts(panels)
        if poisoned and not scales:
            for part, (mode, threshold) in zip(codes, own, strict=True):
                part[:, ((x[0] - mode).abs() <= threshold) & (torch.arange(panels.width) > 0)] = torch.nan
        weight, scales = packed(panels, codes, scales)
        tensors += [each for each in (torch.tensor(own), weight, torch.randn(panels.rows), scales) if each is not None]
    return tensors


@pytest.mark.parametrize("name", targets_except("armv8.0"))  # Its lowering is x86-64's.
@small_panels
def test_against_the_reference(name, tmp_path):
    assert [(len(each.panels), each.num_splits) for each, _ in CASES] == [(4, 2)] * 3
    compiled = Compiled(linears, inputs, ["tokens"] * 3, name, tmp_path)
    for tokens in (1, 5, 71):  # The last adds its splits up as it goes.
        tensors = inputs(tokens)
        outputs = compiled.run(tensors)
        torch.testing.assert_close(outputs, linears("generic", *tensors), rtol=2e-5, atol=2e-5)
    if compiled.target.backend == "cpu":  # Skipping inputs gives the bits that multiplying by their zeros does.
        for token in (0, 1, 68):
            alone = compiled.run([each[token : token + 1] for each in tensors[:3]] + tensors[3:])
            assert all(torch.equal(one[0], many[token]) for one, many in zip(alone, outputs, strict=True))

    unread = compiled.run(inputs(1, poisoned=True))[2]
    assert linears("generic", *inputs(1, poisoned=True))[2].isnan().all()
    torch.testing.assert_close(unread, linears("generic", *inputs(1))[2], rtol=2e-5, atol=2e-5)


@given(
    st.sampled_from([each for each in FORMATS.values() if not each.sub_block and panel_format(each) == each]),
    st.lists(st.integers(1, 130), min_size=1, max_size=3),
    st.integers(1, 3),
)
def test_panels_hold_what_the_dense_layout_does(fmt, row_blocks, groups):
    panels = Panels(fmt, tuple(16 * each for each in row_blocks), groups)
    codes, scales = random_parts(panels)
    weight, packed_scales = packed(panels, codes, scales)
    assert len(weight) == panels.items
    matrix = torch.cat([each for _, each in panels.matrices(weight, packed_scales)], 1).T
    for part, (start, rows) in enumerate(zip(panels.starts, panels.parts, strict=False)):
        dense = pack(codes[part], scales and scales[part], fmt)
        assert torch.equal(unpack(*dense, fmt)[0], codes[part])
        assert torch.equal(matrix[start : start + rows], dequantize(*dense, fmt))
        assert not matrix[start + rows : panels.starts[part + 1]].any()
