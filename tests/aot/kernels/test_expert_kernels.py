"""Each lowering of routing and of stacked experts against its torch reference."""

import pytest
import torch

from aot.kernels.cpu.activations import record_words
from aot.kernels.cpu.isa import ISAS
from aot.ops import experts, inputs, routing
from aot.quant.formats import FORMATS, can_mix_in_stack, formats_for_stack, pack
from runtime.format.layout import BLOCK_ROWS, GROUP
from runtime.format.sparsity import MAY_SKIP, STATS_WIDTH
from tests.aot.kernels.test_kernels import input_scales
from tests.support.targets import Compiled, targets_except

EXPERT_FORMATS = [FORMATS[f"int{each}"] for each in ("3_zero128", "1_zero64", "3_zero128", "1_zero64", "1_zero64")]
COUNT, TOP_K, ROW_BLOCKS, GROUPS, UNUSED = len(EXPERT_FORMATS), 3, 2, 4, 3
NAMES, DIRECTORY = experts.directory(EXPERT_FORMATS, GROUPS)


def mixture(lowering, x, logits, stats, tenants, residual, rule, places, weight, scales, gains):
    choices, weights = routing.select_experts(logits, None, x, rule, stats, COUNT, TOP_K, 1, lowering)
    routes = routing.Routes(*routing.sort_by_expert(choices, COUNT, lowering))
    rows = inputs.gather_rows(x, routes.sources, lowering)
    rows = inputs.scale_inputs(rows, gains, routes.experts, routes.starts, lowering)
    stacked = (places, weight, scales, None, ROW_BLOCKS)
    y = experts.expert_linear(rows, routes.experts, routes.starts, *stacked, "", NAMES, lowering)
    row_stats = inputs.gather_rows(stats, routes.sources, lowering)
    return [
        routing.combine(residual, y, routes.places, weights, lowering),
        routing.merge_stats(stats, row_stats, routes.places, choices, COUNT, lowering),
        routing.delta_indices(tenants, routes.sources, routes.experts, COUNT, lowering),
        choices,
        *routes,
    ]


def operands(tokens):
    """Int8 holds `x` exactly. Most tokens choose the first expert, and none another, whose scales are NaN."""
    torch.manual_seed(0)
    parts = []
    for expert, fmt in enumerate(EXPERT_FORMATS):
        scales = torch.rand(ROW_BLOCKS * BLOCK_ROWS, fmt.scale_rows(GROUPS)) * (torch.nan if expert == UNUSED else 1)
        parts.append(pack(torch.randint(2**fmt.bits, (ROW_BLOCKS * BLOCK_ROWS, GROUPS * GROUP)), scales, fmt))
    x = torch.randint(-127, 128, (tokens, GROUPS, GROUP)).float()
    x[..., 0] = 127
    logits, stats = torch.randn(tokens, GROUP).round(decimals=1), torch.randint(2, (tokens, STATS_WIDTH)).float()
    logits[:, 0], logits[:, UNUSED], logits[:, COUNT:], stats[0, MAY_SKIP], x[0, :, 1:9] = 1, -9, 9, 1, 0
    logits[0, :3] = torch.tensor([-5, 3, 3])
    per_token = [x.flatten(1) / 128, logits, stats, torch.randint(3, (tokens,)).int(), torch.randn(tokens, 32)]
    held = [torch.cat([each.flatten() for each in tensors]) for tensors in zip(*parts, strict=True)]
    return [*per_token, torch.tensor([0.52, 66]), DIRECTORY, *held, input_scales(COUNT * GROUPS)]


@pytest.mark.parametrize("name", targets_except("armv8.0", "x86-64-v4", "emulated-vnni"))
def test_against_the_reference(name, tmp_path):
    compiled = Compiled(mixture, operands, ["tokens"] * 5, name, tmp_path)
    for tokens in (1, 13, 143):
        tensors = operands(tokens)
        outputs, expected = compiled.run(tensors), mixture("generic", *tensors)
        torch.testing.assert_close(outputs, expected, rtol=2e-5, atol=2e-5)
        assert expected[3][0].tolist() == [1, 2, COUNT], "a tie goes to the first, and the third is skipped"
    assert expected[-2].diff().max() > 128, "an expert has several workgroups' worth"
    if compiled.target.backend == "cpu":
        for token in (0, 1, 142):
            alone = compiled.run([each[token : token + 1] for each in tensors[:5]] + tensors[5:])
            assert torch.equal(alone[0][0], outputs[0][token])

    tensors[1][:, :2] = torch.nan
    y, _, _, choices, *_ = compiled.run(tensors)
    assert y.isnan().all()
    assert 0 <= choices.min() <= choices.max() <= COUNT


def test_formats_that_experts_mix_read_the_same_activations():
    mixing = list(filter(can_mix_in_stack, FORMATS.values()))
    assert formats_for_stack(mixing) == mixing
    for isa in ISAS.values():
        layouts = {(dot.correction_words, record_words(dot), dot.tokens_at_once) for dot in map(isa.dot, mixing)}
        assert layouts == {(0, 10, isa.dot(mixing[0]).tokens_at_once)}
    assert {each.name for each in formats_for_stack([FORMATS["int4_even"], FORMATS["int5"]])} == {"int5"}
