"""Compiled builds against transformers in f32 on the same files."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from runtime import Engine, IngotError, Sampling
from tests.conftest import EXACT, export, need_device, random_tokens, shared
from tests.support import tiny


def assert_matches(folder, length=40, *options):
    tokens = random_tokens(length)
    actual, expected = Engine(export(folder, *EXACT, *options)).logits(tokens), tiny.reference_logits(folder, tokens)
    assert actual.dtype == np.float32
    assert expected.std() > 0.5, "logits this flat would match anything"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", tiny.CONFIGS)
@pytest.mark.parametrize("length", [1, 2, 65, 300])
def test_logits(checkpoint, name, length):
    assert_matches(checkpoint(name), length)


@pytest.mark.parametrize("name", [each for each in tiny.CONFIGS if each != "phi4_mini"])  # See test_window_slots.py.
def test_greedy_decoding(checkpoint, name):
    prompt, engine = random_tokens(5), Engine(export(checkpoint(name), *EXACT))
    new = engine.generate(prompt, Sampling(temperature=0), max_tokens=80, ignore_eos=True).finish().token_ids
    assert new == tiny.reference_logits(checkpoint(name), prompt + new[:-1])[4:].argmax(1).tolist()
    assert len(new) == 80


@pytest.mark.parametrize(
    "change",
    [
        dict(use_sliding_window=True, sliding_window=8, max_window_layers=0),
        dict(use_sliding_window=True, sliding_window=8, max_window_layers=2),
        dict(use_sliding_window=True, sliding_window=8, max_window_layers=1),
        dict(use_sliding_window=False, sliding_window=8, max_window_layers=0),
    ],
)
def test_qwen_windows(checkpoint, tmp_path, change):
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "copy")
    tiny.edit_json(folder / "config.json", drop=["layer_types"], **change)
    assert_matches(folder)


def test_a_tied_checkpoint_has_no_head(checkpoint):
    assert "lm_head.weight" not in load_file(checkpoint("mistral") / "model.safetensors")
    assert_matches(checkpoint("mistral"))


def test_a_head_that_differs_wins_over_the_config(llama_copy, capsys):
    tiny.edit_json(llama_copy / "config.json", tie_word_embeddings=True)
    assert_matches(llama_copy)
    assert "lm_head differs" in capsys.readouterr().err


@pytest.mark.parametrize("drop", [[], ["sliding_window"]], ids=["null", "absent"])
def test_mistral_without_a_window(checkpoint, tmp_path, drop):
    folder = shutil.copytree(checkpoint("mistral"), tmp_path / "copy")
    tiny.edit_json(folder / "config.json", drop=drop, sliding_window=None)
    assert_matches(folder)


_LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_theta=500000.0),
        dict(rope_parameters=dict(rope_type="default", rope_theta=500000.0)),
        dict(rope_theta=500000.0, rope_scaling=dict(type="linear", factor=4.0)),
        dict(rope_theta=500000.0, rope_scaling=dict(rope_type="llama3", **_LLAMA3)),
        dict(rope_parameters=dict(rope_type="llama3", rope_theta=500000.0, **_LLAMA3)),
        dict(rope_scaling=dict(type="yarn", factor=4.0, attention_factor=1.0)),
        dict(rope_scaling=dict(type="yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, beta_fast=8, truncate=False)),
        dict(rope_parameters=dict(rope_type="proportional", rope_theta=1e4, partial_rotary_factor=0.5, factor=2.0)),
    ],
)
def test_rope_spellings(llama_copy, rope):
    tiny.edit_json(llama_copy / "config.json", drop=["rope_parameters"])
    tiny.edit_json(llama_copy / "config.json", **rope)
    assert_matches(llama_copy, 301)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_shards_of_half_precision(tmp_path, dtype):
    tiny.save(tiny.random_model("llama").to(dtype), tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) >= 3
    assert_matches(tmp_path)


def test_pickled_weights(llama_copy):
    torch.save(load_file(llama_copy / "model.safetensors"), llama_copy / "pytorch_model.bin")
    (llama_copy / "model.safetensors").unlink()
    (llama_copy / "training_args.bin").write_bytes(b"not weights")
    assert_matches(llama_copy)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_shards(llama_copy, zipped):
    tiny.reshard(llama_copy, "bin", _use_new_zipfile_serialization=zipped)
    assert_matches(llama_copy)


def test_checkpoint_from_an_older_transformers():
    folder = shared("fixtures/scap/base")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("a b  c 🦙").input_ids
    engine = Engine(export(folder, *EXACT))
    np.testing.assert_allclose(engine.logits(tokens), tiny.reference_logits(folder, tokens), rtol=0, atol=1e-4)
    assert engine.generate("a b  c 🦙").prompt_tokens == len(tokens)


@pytest.mark.parametrize(
    ("name", "quantization", "most"),
    [("llama", "none", 0.003), ("llama", "int8", 0.05), ("llama", "int4", 0.35), ("odd", "int4", 0.35)],
)
def test_smaller_formats_stay_near(checkpoint, name, quantization, most):
    """Random weights amplify rounding. This catches a misplaced weight; test_smollm.py measures quality."""
    tokens = random_tokens(40)
    actual = Engine(export(checkpoint(name), "--quantization", quantization)).logits(tokens)
    expected = tiny.reference_logits(checkpoint(name), tokens)
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < most


@pytest.mark.parametrize(("quantization", "backend"), [("int4", "cpu"), ("none", "cpu"), ("int4", "vulkan")])
def test_f16_overflow_is_an_error(llama_copy, quantization, backend):
    need_device(backend)
    weights = load_file(llama_copy / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= 5e4
    save_file(weights, llama_copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(IngotError, match="--precision f32"):
        Engine(export(llama_copy, "--quantization", quantization, "--backend", backend)).logits(random_tokens(10))
    assert_matches(llama_copy, 10)
