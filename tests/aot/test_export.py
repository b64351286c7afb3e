"""`python -m aot.export`: its rows and its refusals."""

import os
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from runtime import Engine
from runtime.format.manifest import Manifest
from tests.conftest import export, export_error, run
from tests.support import tiny


def test_an_installation_without_torch_says_so(llama_copy):
    script = "import sys; sys.modules.update(torch=None); from aot.export import main; main()"
    assert run([sys.executable, "-c", script, "--model", llama_copy]).stderr.startswith("error: this needs torch")


@pytest.fixture
def add_row(llama_copy, user_map):
    return lambda fields: user_map.write_text(f"mine: {{hf_model_name: '{llama_copy}', {fields}}}")


def test_a_rows_settings_reach_the_build(add_row):
    add_row("stop_token: [7, 9], max_tokens: 100, system_prompt: Be brief.")
    manifest = Manifest.load(export("mine"))
    assert (manifest.text.stop_tokens, manifest.text.system_prompt, manifest.max_tokens) == (
        [2, 7, 9],
        "Be brief.",
        100,
    )


def test_a_rows_flags_reach_the_compiler(add_row):
    add_row("compile_flags: [--no-such-flag]")
    assert "--no-such-flag" in export_error("mine")


def test_random_weights_need_only_a_config(checkpoint, tmp_path):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    engine = Engine(export(tmp_path, "--random-weights"))
    assert "RANDOM WEIGHTS" in engine.manifest.label
    assert engine.logits([1, 2]).std() > 0.1


@pytest.mark.parametrize(
    ("model", "cause"),
    [("llama2_7", "Did you mean llama2_7b"), ("./nowhere", "no folder"), ("", "Unknown model"), (__file__, "a file")],
)
def test_unknown_models(model, cause):
    assert cause in export_error(model)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_and_truncated_files_are_named(llama_copy, name):
    os.truncate(llama_copy / name, 200)
    assert name in export_error(llama_copy)
    (llama_copy / name).unlink()
    assert f"has no {name}" in export_error(llama_copy)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda shard, _: shard.unlink(),
        lambda shard, _: os.truncate(shard, shard.stat().st_size - 1),
        lambda shard, other: shutil.copy(other, shard),
        lambda shard, _: shard.write_text("version https://git-lfs.example/spec/v1"),
    ],
    ids=["missing", "truncated", "swapped", "foreign"],
)
@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_a_bad_shard_is_named(llama_copy, kind, spoil):
    first, second, _ = tiny.reshard(llama_copy, kind)
    spoil(second, first)
    assert second.name in export_error(llama_copy)


def test_a_sentencepiece_file_alone_is_refused_before_any_work(llama_copy, tmp_path):
    for path in llama_copy.glob("tokenizer*"):
        path.unlink()
    (llama_copy / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    assert "has no tokenizer.json" in export_error(llama_copy, "--artifacts", tmp_path / "cache")
    assert not (tmp_path / "cache/weights").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"intermediate_size": 128}, "mlp.gate_proj.weight"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_a_config_that_does_not_fit_the_weights(llama_copy, change, cause):
    tiny.edit_json(llama_copy / "config.json", **change)
    assert cause in export_error(llama_copy)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("lm_head.weight", torch.full((400, 64), torch.nan), "lm_head are not finite"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "q_proj.bias"),
    ],
)
def test_weights_that_would_give_wrong_text(llama_copy, name, tensor, cause):
    save_file(load_file(llama_copy / "model.safetensors") | {name: tensor}, llama_copy / "model.safetensors")
    assert cause in export_error(llama_copy)


def test_a_pickle_is_never_run(llama_copy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (llama_copy / "model.safetensors").unlink()
    torch.save({"lm_head.weight": MakesAFolder()}, llama_copy / "pytorch_model.bin")
    assert "more than plain tensors" in export_error(llama_copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "damage",
    [{"eos_token": {"id": 2}}, {"bos_token": 1}, {"chat_template": [{"template": ""}]}, {"chat_template": [1]}],
)
def test_damaged_tokenizer_settings_are_named(llama_copy, damage):
    tiny.edit_json(llama_copy / "tokenizer_config.json", **damage)
    assert f"damaged {next(iter(damage))}" in export_error(llama_copy)
