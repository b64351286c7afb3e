"""What the compiled step promises to the features built on it."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from runtime.executor.device import open_devices
from runtime.executor.step import Step
from runtime.format.batch import Batch, Chunk
from runtime.format.manifest import Column, Manifest
from tests.conftest import EXACT, export, random_tokens
from tests.support import tiny


def open_step(build, capacity=512):
    manifest = Manifest.load(build)
    return Step(build, manifest, open_devices(manifest), capacity)


def prefill(step, tokens, slots):
    return step(Batch.causal([Chunk(tokens, slots, len(tokens))]))


@pytest.fixture(params=[(), EXACT], ids=["int4", "f32"])
def step(request, checkpoint):
    return open_step(export(checkpoint("llama"), *request.param))


@pytest.mark.parametrize("chunk", [1, 3, 5, 6, 7, 27, 64])
def test_chunking_changes_no_bit(step, chunk):
    """There are more blocks of keys than attention has parts, and only the larger chunks fill its tiles."""
    tokens = random_tokens(340)
    whole = prefill(step, tokens, range(340))
    slots = range(170, 510)
    parts = [prefill(step, tokens[at : at + chunk], slots[: at + chunk]) for at in range(0, 340, chunk)]
    np.testing.assert_array_equal(np.concatenate(parts), whole)


def test_batching_and_scattered_slots_change_no_bit(step):
    sequences = [random_tokens(length, seed=length) for length in (70, 1, 13)]
    alone = [prefill(step, tokens, range(len(tokens))) for tokens in sequences]
    places = np.split(np.random.default_rng(0).permutation(512)[:84], [70, 71])
    together = step(Batch.causal(Chunk(each, slots, len(each)) for each, slots in zip(sequences, places, strict=True)))
    np.testing.assert_array_equal(together, np.concatenate(alone))


def test_a_tree_gives_each_path_its_own_logits(step):
    prompt, (root, left, right, leaf) = random_tokens(62), random_tokens(4, seed=1)
    by_right = prefill(step, [*prompt, root, right, leaf], range(65))
    by_left = prefill(step, [*prompt, root, left], range(64))
    paths = {root: [100], left: [100, 101], right: [100, 102], leaf: [100, 102, 103]}
    slots, table = list(range(62)), []
    for token, path in paths.items():
        table.append([token, 61 + len(path), path[-1], 0, 62, len(slots), len(path), 0])
        slots += path
    tree = step(Batch(*(np.array(each, np.int32) for each in (table, slots, range(4)))))
    np.testing.assert_array_equal(tree, [by_left[62], by_left[63], by_right[63], by_right[64]])


@pytest.mark.parametrize("evicted", [10, 100_000_000])
def test_sinks_and_recent_tokens_are_seen_by_rank(one_layer, one_layer_build, evicted):
    """With one layer a key does not depend on what preceded it, so eviction must equal never having seen."""
    folder, tokens, step = one_layer[1], random_tokens(90), open_step(one_layer_build)
    prefill(step, tokens[:4], range(4))
    batch = Batch.causal([Chunk(tokens[4:], range(90), 86, sinks=4, evicted=evicted)])
    np.testing.assert_allclose(step(batch), tiny.reference_logits(folder, tokens)[4:], rtol=0, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")
def test_a_step_touches_only_the_slots_it_uses(llama_build):
    """A copy of this 1 GB cache, even a temporary one, would raise the peak of memory in use."""

    def peak_megabytes():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, step = peak_megabytes(), open_step(llama_build, 2**22)
    prefill(step, random_tokens(20), range(20))
    prefill(step, [5], range(21))
    assert peak_megabytes() - before < 64


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (Column.TOKEN, 400),
        (Column.TOKEN, -1),
        (Column.WRITE_SLOT, 512),
        (Column.START, 2**31 - 1),
        (Column.LENGTH, 0),
        (Column.LENGTH, 4),
        (Column.TAIL_LENGTH, 4),
        (Column.SINKS, 4),
    ],
)
def test_a_bad_index_never_reaches_a_kernel(llama_build, column, value):
    batch = Batch.causal([Chunk([3, 4, 5], range(3), 1)])
    batch.metadata[2, column] = value
    with pytest.raises(ValueError, match="A batch holds"):
        open_step(llama_build)(batch)


@pytest.mark.parametrize(
    "change",
    [
        {"read_slots": np.array([0, 1, 512], np.int32)},
        {"read_slots": np.arange(3, dtype=np.int64)},
        {"logit_rows": np.array([3], np.int32)},
        {"metadata": np.zeros((3, 7), np.int32)},
    ],
)
def test_a_bad_array_never_reaches_a_kernel(llama_build, change):
    with pytest.raises(ValueError, match="A batch"):
        open_step(llama_build)(replace(Batch.causal([Chunk([3, 4, 5], range(3), 1)]), **change))
