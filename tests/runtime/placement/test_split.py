"""A model over several devices gives transformers' logits, wherever it is cut. Lavapipe stands beside the CPU."""

import json

import numpy as np
import pytest

from aot.build import pipeline
from runtime import Engine, IngotError
from runtime.format.builds import check_options
from runtime.format.manifest import Manifest
from tests.conftest import EXACT, export, export_error, generate_ids, need_device, random_tokens
from tests.support import tiny

TOKENS = random_tokens(40)  # More than a fast GPU's kernels for few tokens take.
QUICK = [
    ("llama", "vulkan,cpu", "--layers=1,1"),
    ("gemma4_moe", "vulkan", "--experts=cpu"),
]
SLOW = [
    ("llama", "cpu,vulkan", "--layers=1,1"),
    ("llama", "vulkan,vulkan", "--layers=1,1"),
    ("mistral", "vulkan,cpu", "--layers=1,1"),
    ("mixtral", "vulkan", "--experts=cpu"),
    ("qwen2_moe", "vulkan", "--experts=cpu:1"),
    ("qwen3_moe", "vulkan,cpu,vulkan", "--layers=1,1,1 --experts=cpu"),
    ("gemma3_text", "vulkan,cpu", "--layers=1,2"),
    ("gemma3_text", "vulkan,cpu", "--layers=2,1 --target=portable"),
    ("gemma4_moe", "vulkan", "--experts=cpu --target=portable"),
    ("gpt_oss", "vulkan", "--experts=cpu"),
    ("qwen3_5_moe_text", "vulkan,cpu", "--layers=1,1 --experts=cpu"),
    ("qwen3_5_text", "cpu,vulkan", "--layers=2,1"),
    *(("smollm3", "cpu,vulkan", f"--layers={first},{4 - first}") for first in (1, 2, 3)),
]


def device_for(backend):
    need_device("vulkan" if "vulkan" in backend else "cpu")
    return backend.replace("vulkan", "vulkan://0")


def assert_matches(engine, model):
    expected = tiny.logits(model, TOKENS)
    np.testing.assert_allclose(engine.logits(TOKENS), expected, atol=1e-4)
    sequence = engine.scheduler.new_sequence(0)
    engine.scheduler.prefill(sequence, TOKENS[:30], 0)
    rows = [
        engine.scheduler.prefill(sequence, TOKENS[start:stop], 1)[0] for start, stop in [(30, 38), (38, 39), (39, 40)]
    ]
    np.testing.assert_allclose(rows, expected[-3:], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "backend", "options"), [*QUICK, *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_logits_match_transformers(checkpoint, name, backend, options):
    device = device_for(backend)
    folder = export(checkpoint(name), *EXACT, f"--backend={backend}", *options.split())
    assert_matches(Engine(folder, device=device), tiny.random_model(name))


@pytest.mark.slow
def test_layers_that_read_each_tokens_embedding_and_earlier_keys(tmp_path):
    model = tiny.random_model(
        "gemma4_text", num_hidden_layers=6, layer_types=["sliding_attention", "full_attention"] * 3
    )
    folder = export(tiny.save(model, tmp_path), *EXACT, "--backend=vulkan,cpu", "--layers=2,4")
    assert_matches(Engine(folder, device=device_for("vulkan,cpu")), model)


def test_each_device_holds_only_its_own_and_only_hidden_states_cross(checkpoint):
    device = device_for("vulkan,cpu")
    folder = export(checkpoint("llama"), *EXACT, "--backend=vulkan,cpu", "--layers=1,1")
    engine = Engine(folder, device=device)
    gpu, cpu = (manifest := engine.manifest).shards
    assert gpu.parameters.keys() & cpu.parameters.keys() == {"rope_turns"}
    assert gpu.parameters | cpu.parameters == manifest.parameters
    assert {name.split(".")[1] for name in gpu.parameters if name != "rope_turns"} == {"0"}
    assert (gpu.caches, cpu.caches) == ([0], [1])
    assert [[result.name for result in each.results] for each in manifest.segments[:-1]] == [["residual"]] * 2
    assert engine.device_bytes.keys() == {"vulkan://0", "cpu"}
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 2
    with pytest.raises(IngotError, match="A build for vulkan,cpu cannot run on 'cpu'"):
        Engine(folder, device="cpu")
    check_options(folder, {"backend": "vulkan,cpu", "layers": "1,1"})
    with pytest.raises(IngotError, match="built with backend vulkan,cpu"):
        check_options(folder, {"backend": "vulkan"})


def test_a_split_quantizes_nothing_and_on_a_cpu_changes_no_bit(checkpoint, llama_build, monkeypatch):
    monkeypatch.setattr(pipeline, "write_weights", None)
    folder = export(checkpoint("llama"), "--backend=cpu,cpu", "--layers=1,1")
    assert (folder / "weights.irpa").samefile(llama_build / "weights.irpa")
    assert len(Manifest.load(folder).segments) == 2
    split, whole = Engine(folder), Engine(llama_build)
    np.testing.assert_array_equal(split.logits(TOKENS), whole.logits(TOKENS))
    assert generate_ids(split, TOKENS) == generate_ids(whole, TOKENS)


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("llama", "--backend=vulkan,cpu", "--layers needs a number for each"),
        ("llama", "--layers=1,1", "--layers needs a number for each"),
        ("llama", "--backend=cpu,cpu --layers=2,1", "has 2 layers"),
        ("llama", "--layers=3", "has 2 layers"),
        ("llama", "--experts=cpu", "has no experts"),
        ("llama", "--backend=cpu,cpu --layers=1,1 --target=sm_80", "more than cpu,cpu can use"),
        ("gemma4_text", "--backend=cpu,cpu --layers=2,2", "last 4 layers"),
    ],
)
def test_a_split_that_cannot_be_is_refused(checkpoint, name, options, advice):
    assert advice in export_error(checkpoint(name), *options.split())
