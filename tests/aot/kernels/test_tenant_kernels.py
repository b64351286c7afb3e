"""Each lowering of the ops that read an arena, against their torch references."""

import numpy as np
import pytest
import torch

from aot.kernels.cpu.isa import ISAS
from aot.ops import tenants as ops
from aot.quant.formats import F32, INT4, INT8, pack
from runtime.executor.delta_buffers import Packed, directory
from runtime.format.layout import GROUP, STRIP, Field
from runtime.format.manifest import Column
from tests.support.targets import EXTRA_ISAS, VARIANTS, Compiled

STRIPS, GROUPS, RANK, SCALE = 4, 3, 32, 0.1
ROWS, WIDTH = STRIPS * STRIP, GROUPS * GROUP


def every_op(lowering, x, tenants, table, arena, vector, gains, floats, int4, int8, scales):
    own, normed = (tenants, arena), ops.own_norm(x, gains, tenants, arena, 1e-5, WIDTH - 7, lowering)
    return [
        ops.delta_linear(x, int4, scales, None, None, *own, 0, "int4", lowering),
        ops.delta_linear(normed, floats, None, vector, None, *own, 1, "f32", lowering),
        ops.own_head(x, int8, scales, *own, "int8", lowering),
        ops.own_embed(table, int8, scales, *own, "int8", lowering),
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
        Field.SIGNS: torch.randint(256, (STRIPS, GROUPS, 4, STRIP), dtype=torch.uint8),
        Field.SIGN_SCALES: torch.randn(ROWS).sign() * SCALE,
    }
    signs[Field.SIGNS][..., 0], signs[Field.SIGNS][..., 1] = 0, 255  # With the first token, the largest sums.
    pair = {Field.RANK: RANK, Field.DOWN: torch.randn(RANK, WIDTH) / 9, Field.UP: torch.randn(ROWS, RANK) / 9}
    own = {Field.GAINS: torch.rand(WIDTH), Field.BIAS: torch.randn(ROWS), Field.HEAD_STRIPS: STRIPS + 1}
    own |= zip(
        (Field.HEAD, Field.HEAD_SCALES, Field.EMBEDDING, Field.EMBEDDING_SCALES),
        int8(ROWS + STRIP) + int8(ROWS),
        strict=True,
    )
    parts = {
        number: Packed.of({field: each if isinstance(each, int) else each.numpy() for field, each in record.items()})
        for number, record in {1: signs | own, 2: pair, 4: signs | pair}.items()
    }
    arena = torch.from_numpy(np.concatenate([directory(parts), *(each.words for each in parts.values())]))
    tenants = torch.tensor([1, 0, 4, 2] * tokens, dtype=torch.int32)[:tokens]
    table, (codes, scales) = torch.randint(ROWS, (tokens, len(Column)), dtype=torch.int32), int8(ROWS)
    floats, int4 = (
        pack(torch.randn(ROWS, WIDTH) / 9, None, F32)[0],
        pack(torch.randint(16, (ROWS, WIDTH)), None, INT4)[0],
    )
    return [x.flatten(1), tenants, table, arena, torch.randn(ROWS), torch.rand(WIDTH), floats, int4, codes, scales]


@pytest.mark.parametrize("name", [each for each in VARIANTS if each != "armv8.0"])  # Its lowering is x86-64's.
def test_against_the_reference(name, tmp_path, monkeypatch):
    for extra, isa in EXTRA_ISAS.items():
        monkeypatch.setitem(ISAS, extra, isa)
    target, dynamic = VARIANTS[name], ["tokens"] * 3 + ["words"] + [None] * 6
    flags = [*target.flags, f"--verify={int(name in ('x86-64-v3', 'vulkan'))}"]
    compiled = Compiled(lambda *tensors: every_op(target.lowering, *tensors), inputs(5), dynamic, flags, tmp_path)
    for tokens in (1, 79):
        tensors = inputs(tokens)
        (coarse, *outputs), (exact, *expected) = compiled.run(target, tensors), every_op("generic", *tensors)
        torch.testing.assert_close(outputs, expected, rtol=2e-5, atol=2e-5)

        # Beside int4 weights, a CPU rounds each of a group's eight table entries by up to half a step.
        x, has_signs = tensors[0].unflatten(1, (GROUPS, GROUP)), (tensors[1] % 3 == 1) * (target.backend == "cpu")
        steps, errors = (
            x.abs().unflatten(2, (2, 2, 8)).sum((2, 4)).amax((1, 2))[:, None].expand(-1, GROUPS)
            / 125
            * has_signs[:, None]
            * SCALE,
            (coarse - exact).abs(),
        )
        assert (errors <= 4 * steps.sum(1, keepdim=True) + 1e-5).all()
        if tokens > 1:  # The first token's inputs are all alike, and so are its errors. The others' average out.
            assert errors[1:].square().mean() <= 1.2 * steps[1:].square().sum(1).mean() * 8 / 12 + 1e-10
