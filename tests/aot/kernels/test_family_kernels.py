"""Each lowering of what only some families need, against its torch reference."""

import pytest
import torch

from aot.kernels.heads import Heads
from aot.ops import blocks, experts, routing
from aot.ops.attention import attention
from aot.ops.inputs import gather_rows
from aot.ops.linear import linear
from aot.quant.formats import MXFP4
from runtime.format.layout import BLOCK_ROWS, GROUP
from runtime.format.manifest import Column
from runtime.format.stages import Activation
from tests.aot.kernels.test_kernels import ROWS, activations, attention_inputs, random_weights
from tests.support.targets import Compiled, targets_except

TARGETS = targets_except(slow=["x86-64-v3", "aarch64-i8mm", "emulated-vnni"])
GROUPS, COUNT, WIDTH = 6, 3, 96
NAMES, DIRECTORY = experts.directory([MXFP4] * COUNT, GROUPS)
WRITER = Heads(
    4, 2, 32, 1e-6, unrotated=8, query_growth=0.3, original_context=50, value_norm=True, keys_are_values=True
)
READER = Heads(4, 2, 32, 1e-6, per_token_norm=True, unrotated=8, writes=False)


def feed_forward(lowering, x, logits, rows, own, weight, scales, bias, vector, places, *packed):
    choices, weights = routing.select_experts(logits, own, None, None, None, COUNT, 2, 0, lowering)
    routes = routing.Routes(*routing.sort_by_expert(choices, COUNT, lowering))
    stacked = routes.experts, routes.starts, places, weight, scales, bias, ROWS // BLOCK_ROWS
    y = experts.expert_linear(gather_rows(x, routes.sources, lowering), *stacked, "clamped_swiglu", NAMES, lowering)
    return [
        routing.combine(None, y, routes.places, weights, lowering),
        linear(x, *packed, MXFP4, lowering, activation=Activation.GEGLU),
        blocks.add_norm(rows, vector, rows, None, 1e-6, WIDTH - 3, lowering),
        blocks.add_norm(rows, rows, None, logits, 1e-6, WIDTH, lowering),
        blocks.per_layer_input(rows, rows, rows, vector, 1e-6, WIDTH, lowering),
        blocks.add_gated(rows, rows, logits, COUNT, lowering),
        blocks.soft_cap(rows, 2.5, lowering),
    ]


def feed_forward_inputs(tokens):
    x, matrices = activations(tokens, GROUPS) * 8, [random_weights(MXFP4, GROUPS) for _ in range(COUNT + 1)]
    per_token = [x, torch.randn(tokens, GROUP), torch.randn(tokens, WIDTH) * 3, torch.rand(tokens, GROUP)]
    stacked = [torch.cat([each.flatten() for each in tensors]) for tensors in zip(*matrices[1:], strict=True)]
    return [*per_token, *stacked, torch.randn(COUNT * ROWS), torch.randn(1, WIDTH), DIRECTORY, *matrices[0]]


@pytest.mark.parametrize("name", TARGETS)
def test_activations_routing_and_norms(name, tmp_path):
    compiled = Compiled(feed_forward, feed_forward_inputs, ["tokens"] * 4, name, tmp_path, verify=False)
    for tensors in map(feed_forward_inputs, (1, 11, 37)):
        torch.testing.assert_close(compiled.run(tensors), feed_forward("generic", *tensors), rtol=1e-4, atol=1e-4)


def attend(lowering, metadata, qkv, queries, rotations, own_norms, own_sinks, read_slots, cache, norms, sinks):
    cache, first = attention(qkv, rotations, metadata, norms, cache, read_slots, WRITER, lowering, sinks)
    _, second = attention(queries, rotations, metadata, own_norms, cache, read_slots, READER, lowering, own_sinks)
    return [cache, first, second]


def attend_inputs(tokens):
    metadata, read_slots, norms, qkv, _, cache = attention_inputs([(WRITER, torch.float32)], tokens)
    metadata[:, Column.POSITION] = torch.arange(tokens) * 9 + 70
    angles = torch.rand(tokens, 2, WRITER.rotated // 2) * 6
    per_token = [metadata, qkv, torch.randn(tokens, READER.in_width), torch.cat([angles.cos(), angles.sin()], -1)]
    per_token += [torch.rand(tokens, READER.dim) + 0.5, torch.randn(tokens, GROUP) + 4]
    return [*per_token, read_slots, cache, norms, torch.randn(1, GROUP) + 4]


@pytest.mark.parametrize("name", TARGETS)
def test_sink_logits_partial_rope_and_shared_keys(name, tmp_path):
    compiled = Compiled(attend, attend_inputs, [*["tokens"] * 6, "slots", "rows"], name, tmp_path, verify=False)
    for tensors in map(attend_inputs, (1, 15, 37)):
        outputs = compiled.run(tensors)
        torch.testing.assert_close(outputs, attend("generic", *tensors), rtol=2e-4, atol=2e-4)
    if compiled.target.backend == "cpu":  # The first tokens went in a tile.
        alone = compiled.run([*(each[3:5] for each in tensors[:6]), tensors[6], outputs[0], *tensors[8:]])
        assert all(torch.equal(one, many[3:5]) for one, many in zip(alone[1:], outputs[1:], strict=True))
