"""Each lowering of Gated DeltaNet, of gated attention and of the int8 cache, against its torch reference."""

from dataclasses import replace

import pytest
import torch

from aot.kernels.delta_net import DeltaNetSpec
from aot.kernels.heads import Heads
from aot.ops.attention import attention, read_rows, write_rows
from aot.ops.delta_net import delta_net
from runtime.format.batch import Batch, Chunk, DraftToken
from runtime.format.layout import GROUP, round_up
from runtime.format.stages import DeltaNet
from tests.aot.kernels.test_family_kernels import TARGETS
from tests.aot.kernels.test_kernels import attention_inputs
from tests.support.targets import Compiled

NETS = DeltaNet(2, 4, 16, 64, 4), DeltaNet(1, 3, 5, 6, 2)  # No width of the second is a multiple of anything.
HEADS = Heads(4, 2, 32, 1e-6, unrotated=24, has_gates=True)
ROWS = 8


def recur(lowering, transitions, *tensors):
    first, second, *own, taps, rates, biases, weight, first_pool, second_pool = tensors
    return [
        *delta_net(first, [taps, rates, biases, weight], transitions, first_pool, NETS[0], 1e-6, lowering),
        *delta_net(second, own, transitions, second_pool, NETS[1], 1e-6, lowering),
    ]


def transitions_of(count):
    """A new text with a snapshot inside, and one that goes on from row 0 and has a tree of draft tokens."""
    tree = [DraftToken(0, path) for path in ([110], [111], [110, 112])] if count > 4 else []
    new = count - 1 - len(tree)
    chunks = [Chunk([0] * new, range(new), 0)] * bool(new) + [Chunk([0], [100, 101], 1, draft_tokens=tree)]
    rows = {100: 0, 101: 1, 110: 2, 111: 3, 112: 4, new // 2: 5, new - 1: 6}
    return torch.from_numpy(Batch.causal(chunks).with_states(rows).transitions)


def recur_inputs(count):
    def vectors(net, rows):
        taps = torch.randn(rows, round_up(net.conv_size * net.channels, GROUP))
        return [
            taps,
            *(torch.randn(rows, GROUP) * 2 - 2 for _ in "ab"),
            torch.rand(rows, round_up(net.value_dim, GROUP)),
        ]

    torch.manual_seed(count)
    projected = [torch.randn(count, DeltaNetSpec(each, 1, 1, 0).in_width) for each in NETS]
    pools = [torch.randn(ROWS, each.state_size) for each in NETS]
    for pool in pools:
        pool[6, :30] = torch.nan if count > 1 else 0  # A row that is written may hold anything.
    return [transitions_of(count), *projected, *vectors(NETS[1], count), *vectors(NETS[0], 1), *pools]


@pytest.mark.parametrize("name", TARGETS)
def test_gated_delta_net(name, tmp_path):
    dynamic = [*["tokens"] * 7, *[None] * 4, "rows", "rows"]
    compiled = Compiled(recur, recur_inputs, dynamic, name, tmp_path, verify=False)
    for tensors in map(recur_inputs, (1, 37)):
        torch.testing.assert_close(compiled.run(tensors), recur("generic", *tensors), rtol=2e-4, atol=2e-5)


def attend(lowering, metadata, qkv, rotations, read_slots, cache, norms, smoothing):
    return [*attention(qkv, rotations, metadata, norms, cache, read_slots, HEADS, lowering, None, smoothing)]


def attend_inputs(count):
    metadata, read_slots, norms, _, _, floats = attention_inputs(
        [(replace(HEADS, has_gates=False), torch.float32)], count
    )
    cache = torch.zeros(len(floats), HEADS.dim // 4 + 1, dtype=torch.int32)
    write_rows(cache, torch.arange(len(cache)), floats)
    angles = torch.rand(count, 2, HEADS.rotated // 2) * 6
    per_token = [metadata, torch.randn(count, HEADS.in_width), torch.cat([angles.cos(), angles.sin()], -1)]
    return [*per_token, read_slots, cache, norms, torch.rand((HEADS.queries + HEADS.keys) * HEADS.dim) + 0.5]


@pytest.mark.parametrize("name", TARGETS)
def test_gated_attention_on_an_int8_cache(name, tmp_path):
    compiled = Compiled(attend, attend_inputs, [*["tokens"] * 3, "slots", "rows"], name, tmp_path, verify=False)
    for tensors in map(attend_inputs, (1, 15, 37)):
        (cache, out), (expected_cache, expected) = compiled.run(tensors), attend("generic", *tensors)
        ours, theirs = (read_rows(each, torch.arange(len(each))) for each in (cache, expected_cache))
        assert ((ours - theirs).abs() > 1e-5).sum() <= 1  # A number at a tie may be rounded either way.
        torch.testing.assert_close(out, expected, rtol=2e-4, atol=2e-4 + (ours - theirs).abs().max())
    if compiled.target.backend == "cpu":  # The first tokens went in a tile.
        _, alone = compiled.run([*(each[3:5] for each in tensors[:3]), tensors[3], cache, *tensors[5:]])
        assert torch.equal(alone, out[3:5])
