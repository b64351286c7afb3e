"""`python -m aot.export`: its cache, its rows and its refusals."""

import os
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from aot import build, catalog
from runtime import Engine
from runtime.manifest import Manifest
from tests import tiny
from tests.conftest import EXACT, export, export_error, run


def forbid(monkeypatch, *stages):
    for stage in stages:
        monkeypatch.setattr(build, stage, lambda *_, stage=stage: pytest.fail(f"{stage} ran again"))


def test_a_second_export_does_not_even_load_the_toolchain(checkpoint, llama_build):
    script = "import sys; sys.modules.update(torch=None, numpy=None, iree=None); from aot.export import main; main()"
    result = run([sys.executable, "-c", script, "--model", checkpoint("llama"), "--backend", "cpu"])
    assert result.stdout == f"{llama_build}\n"
    assert result.stderr.startswith("Using the cached build")


def test_an_installation_without_torch_says_so(llama_copy):
    script = "import sys; sys.modules.update(torch=None); from aot.export import main; main()"
    assert run([sys.executable, "-c", script, "--model", llama_copy]).stderr.startswith("error: this needs torch")


def test_new_weights_of_a_known_shape_compile_nothing(llama_build, llama_copy, monkeypatch):
    forbid(monkeypatch, "trace", "compile_module")
    before = Engine(export(llama_copy)).logits([5, 6])
    tiny.random_model("llama", seed=1).save_pretrained(llama_copy)
    assert (before == Engine(llama_build).logits([5, 6])).all()
    assert (before != Engine(export(llama_copy)).logits([5, 6])).all()


def test_another_target_reuses_the_weights(checkpoint, llama_build, monkeypatch):
    forbid(monkeypatch, "write_weights")
    other = "x86-64-v4-vnni" if Manifest.load(llama_build).machine == "aarch64" else "aarch64"
    folder = export(checkpoint("llama"), "--target", other)
    assert Manifest.load(folder).target == other
    assert (folder / "model.vmfb").read_bytes() != (llama_build / "model.vmfb").read_bytes()


def test_options_are_part_of_the_key(checkpoint):
    options = [(), ("--quantization=int8",), ("--quantization=none",), EXACT, ("--random-weights",)]
    assert len({export(checkpoint("llama"), *each) for each in options}) == len(options)


def test_a_damaged_build_is_made_again(llama_build, llama_copy):
    folder = export(llama_copy)
    os.truncate(folder / "weights.irpa", 100)
    assert export(llama_copy) == folder
    assert (Engine(folder).logits([5]) == Engine(llama_build).logits([5])).all()


def test_an_interrupted_export_leaves_nothing(llama_copy, tmp_path, monkeypatch):
    def interrupt(_, __, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(build, "write_weights", interrupt)
    with pytest.raises(SystemExit, match="130"):
        export(llama_copy, "--artifacts", tmp_path / "cache")
    assert [path.name for path in (tmp_path / "cache").rglob("*")] == ["weights"]


@pytest.fixture
def add_row(llama_copy, tmp_path, monkeypatch):
    def add(fields):
        (tmp_path / "map.yaml").write_text(f"mine: {{hf_model_name: '{llama_copy}', {fields}}}")
        rows = catalog.read_rows(tmp_path / "map.yaml")
        monkeypatch.setattr(catalog, "read_rows", lambda: rows)

    return add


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
    [("llama2_7", "one of: smollm2_135m"), ("./nowhere", "Unknown model"), ("", "Unknown model"), (__file__, "a file")],
)
def test_unknown_models(model, cause):
    assert cause in export_error(model)


@pytest.mark.parametrize(("option", "way_out"), [("--target=z80", "x86-64-v3"), ("--backend=cuda", "--backend cpu")])
def test_unknown_devices(checkpoint, option, way_out):
    assert way_out in export_error(checkpoint("llama"), option)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_and_truncated_files_are_named(llama_copy, name):
    os.truncate(llama_copy / name, 200)
    assert name in export_error(llama_copy)
    (llama_copy / name).unlink()
    assert f"has no {name}" in export_error(llama_copy)


def test_a_missing_shard_is_named(tmp_path):
    shard = min(tiny.save(tiny.random_model("llama"), tmp_path, max_shard_size="200KB").glob("*.safetensors"))
    shard.unlink()
    assert shard.name in export_error(tmp_path)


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
