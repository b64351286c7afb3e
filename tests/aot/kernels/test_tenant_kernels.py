"""Each lowering of the ops that read a delta buffer, against their torch references."""

import numpy as np
import pytest
import torch

from aot.ops import tenants as ops
from aot.quant.formats import F32, INT4, INT8, pack
from runtime.executor.delta_buffers import PackedDelta, directory
from runtime.format.layout import BLOCK_ROWS, GROUP, Field
from runtime.format.manifest import Column
from tests.aot.kernels.test_kernels import input_scales
from tests.support.targets import Compiled, targets_except

ROW_BLOCKS, GROUPS, RANK, SCALE = 4, 3, 32, 0.1
ROWS, WIDTH = ROW_BLOCKS * BLOCK_ROWS, GROUPS * GROUP


def every_op(lowering, x, tenants, metadata, deltas, vector, norm_weight, floats, int4, int8, scales, gains):
    tenancy = tenants, deltas
    normed = ops.tenant_rms_norm(x, norm_weight, tenants, deltas, 1e-5, WIDTH - 7, lowering)
    return [
        ops.delta_linear(x, int4, scales, gains, None, None, *tenancy, "", f"int4:{ROW_BLOCKS}", lowering),
        ops.delta_linear(normed, floats, None, None, vector, None, *tenancy, "swiglu", f"f32:{ROW_BLOCKS}", lowering),
        ops.tenant_head(x, int8, scales, *tenancy, "int8", lowering),
        ops.tenant_embed(metadata, int8, scales, *tenancy, "int8", 1.5, lowering),
    ]


def inputs(tokens):
    """Tenant 1 has signs and all else of its own, 2 has only a pair, and 4 has both. Int8 holds `x` exactly."""
    torch.manual_seed(tokens)
    x = torch.randint(-127, 128, (tokens, GROUPS, GROUP)).float()
    x[..., 0], x[0, 0], x[0, 1], x[1:2, 2] = 127, 127, -127, 0
    x *= torch.rand(tokens, GROUPS, 1) / 127

    def int8(rows):
        return pack(torch.randint(-127, 128, (rows, WIDTH)), torch.randn(rows, GROUPS) / 300, INT8)

    signs = {
        Field.SIGNS: torch.randint(256, (ROW_BLOCKS, GROUPS, 4, BLOCK_ROWS), dtype=torch.uint8),
        Field.SIGN_SCALES: torch.randn(ROWS).sign() * SCALE,
    }
    signs[Field.SIGNS][..., 0], signs[Field.SIGNS][..., 1] = 0, 255  # With the first token, the largest sums.
    pair = {Field.RANK: RANK, Field.DOWN: torch.randn(RANK, WIDTH) / 9, Field.UP: torch.randn(ROWS, RANK) / 9}
    arrays = {Field.NORM_WEIGHT: torch.rand(WIDTH), Field.BIAS: torch.randn(ROWS), Field.HEAD_BLOCKS: ROW_BLOCKS + 1}
    arrays |= zip(
        (Field.HEAD, Field.HEAD_SCALES, Field.EMBEDDING, Field.EMBEDDING_SCALES),
        int8(ROWS + BLOCK_ROWS) + int8(ROWS),
        strict=True,
    )
    parts = {
        number: PackedDelta.of(
            {field: each if isinstance(each, int) else each.numpy() for field, each in record.items()}
        )
        for number, record in {1: signs | arrays, 2: pair, 4: signs | pair}.items()
    }
    deltas = torch.from_numpy(np.concatenate([directory(parts), *(each.words for each in parts.values())]))
    tenants = torch.tensor([1, 0, 4, 2] * tokens, dtype=torch.int32)[:tokens]
    metadata, (codes, scales) = torch.randint(ROWS, (tokens, len(Column)), dtype=torch.int32), int8(ROWS)
    floats = pack(torch.randn(ROWS, WIDTH) / 9, None, F32)[0]
    int4 = pack(torch.randint(16, (ROWS, WIDTH)), None, INT4)[0]
    weights = [floats, int4, codes, scales, input_scales(GROUPS)]
    return [x.flatten(1), tenants, metadata, deltas, torch.randn(ROWS), torch.rand(WIDTH), *weights]


@pytest.mark.parametrize("name", targets_except("armv8.0"))  # Its lowering is x86-64's.
def test_against_the_reference(name, tmp_path):
    compiled = Compiled(every_op, inputs, ["tokens"] * 3 + ["words"], name, tmp_path)
    for tokens in (1, 11, 79):
        tensors = inputs(tokens)
        (coarse, *outputs), (exact, *expected) = compiled.run(tensors), every_op("generic", *tensors)
        torch.testing.assert_close(outputs, expected, rtol=2e-5, atol=2e-5)

        # Beside int4 weights, a CPU rounds each of a group's eight table entries by up to half a step.
        has_signs = (tensors[1] % 3 == 1) * (compiled.target.backend == "cpu")
        peaks = tensors[0].abs().unflatten(1, (GROUPS, 2, 2, 8)).sum((2, 4)).amax((1, 2))
        steps = (peaks / 125 * has_signs * SCALE)[:, None].expand(-1, GROUPS)
        errors = (coarse - exact).abs()
        assert (errors <= 4 * steps.sum(1, keepdim=True) + 1e-5).all()
        if tokens > 1:  # The first token's inputs are all alike, and so are its errors. The others' average out.
            assert errors[1:].square().mean() <= 1.2 * steps[1:].square().sum(1).mean() * 8 / 12 + 1e-10
