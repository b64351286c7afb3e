"""Recent models as they are published. Plain torch reads most of them here, since no layout changes a module."""

import json
import os
import sys
import unicodedata

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from aot.architectures.registry import read_spec
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.source_model import SourceModel
from aot.checkpoint.tokenizer import read_tokenizer
from aot.methods.draft.kinds import Kind, open_draft
from aot.methods.draft.model import MODULES
from aot.methods.draft.tensors import CHECKPOINTS
from aot.model.weights import write_weights
from aot.quant.formats import FP4, MXFP4
from runtime import Engine, IngotError
from runtime.format.manifest import Manifest
from tests.aot.architectures.test_families import TOKENS, assert_matches, torch_logits
from tests.conftest import EXACT, ROOT, export, export_error, run
from tests.support import converting, layouts, tiny

CONVERTED = ["qwen3_moe", "qwen2_moe", "gemma3_text", "gemma4_text", "gemma4_moe", "gpt_oss", "ministral3", "phi4_mini"]
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
FP8 = {"quant_method": "fp8"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


@pytest.fixture(scope="module")
def llama_cpp():
    if converting.SOURCE not in os.environ:
        pytest.skip(f"not run: set {converting.SOURCE} to llama.cpp's source folder")
    return os.environ[converting.SOURCE]


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    """transformers' models, and the files that llama.cpp's converter makes of them."""
    models = {name: tiny.random_model(name) for name in CONVERTED + HYBRIDS}
    # Gemma 3's converter writes no pattern of windows, since all published models have this one.
    models["gemma3_text"] = tiny.random_model("gemma3_text", num_hidden_layers=6, layer_types=None)
    models["qwen3_moe"] = tiny.random_model("qwen3_moe", mlp_only_layers=[])  # It converts no dense layer.
    folders = {name: tmp_path_factory.mktemp(name) for name in [*models, "mxfp4"]}
    for name, model in models.items():
        tiny.save(
            layouts.multimodal(name) if name in ("gemma4_text", "ministral3", "qwen3_5_text") else model, folders[name]
        )
        if name in HYBRIDS:
            layouts.add_further_token_layer(folders[name])
    models["mxfp4"] = layouts.save_mxfp4(models["gpt_oss"], folders["mxfp4"])
    for folder in folders.values():  # Gemma's embedding is cut to this file's size.
        tiny.edit_json(folder / "tokenizer.json", model={"vocab": dict.fromkeys(range(400), 0)}, added_tokens=[])
    result = run([sys.executable, ROOT / "tests/support/converting.py", llama_cpp, *folders.values()])
    assert result.returncode == 0, result.stderr[-2000:]
    return {name: (model, folders[name] / "model.gguf") for name, model in models.items()}


@pytest.mark.parametrize("name", [*CONVERTED, *HYBRIDS, "mxfp4"])
def test_llama_cpps_own_files_match_transformers(converted, name):
    model, path = converted[name]
    assert_matches(torch_logits(path), model)


@pytest.mark.parametrize("name", ["gemma4_text", "gemma4_moe", "gpt_oss", "qwen3_5_text"])
def test_their_builds_match_too(converted, name):
    model, path = converted[name]
    assert_matches(Engine(export(path, *EXACT)).logits(TOKENS), model)


@pytest.mark.parametrize("is_joined", [True, False])
def test_a_quantized_hybrid_keeps_its_codes_though_its_heads_are_tiled(converted, tmp_path, is_joined):
    """Earlier converters wrote each projection of a DeltaNet apart."""
    model, floats = converted["qwen3_5_text"]
    path = layouts.requantized(floats, tmp_path / "model.gguf", is_joined)
    checkpoint = SourceModel(str(path)).checkpoint
    for part in ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"):
        name = f"model.layers.0.linear_attn.{part}.weight"
        info, expected = checkpoint.quant_info(name), model.get_parameter(name).data
        coded = checkpoint.read_quantized(name, info.fmt, *expected.shape).dequantize()
        torch.testing.assert_close(coded, expected[:, info.order or slice(None)], rtol=0, atol=0.004)
        torch.testing.assert_close(checkpoint.read(name, *expected.shape), expected, rtol=0, atol=0.004)
    engine = Engine(export(path))
    assert "layers.0.out_proj.order" in engine.manifest.parameters
    assert np.median(np.abs(engine.logits(TOKENS) - torch_logits(path).numpy())) < 0.05


def test_joined_projections_of_another_size_are_refused(tmp_path):
    tiny.edit_json(tiny.save(tiny.random_model("qwen3_next"), tmp_path) / "config.json", linear_value_head_dim=16)
    with pytest.raises(IngotError, match=r"in_proj_qkvz.* calls for 192 rows"):
        torch_logits(tmp_path)


@pytest.mark.parametrize(
    ("name", "model", "ends"),
    [
        ("gemma-4", "gemma4", {"<eos>", "<turn|>", "<|tool_response>"}),
        ("qwen35", "gpt2", {"<|im_end|>", "<|endoftext|>"}),
    ],
)
def test_a_recent_tokenizer_gives_llama_cpps_ids(llama_cpp, tmp_path, name, model, ends):
    from aot.checkpoint import gguf_file, gguf_settings

    stem = f"{llama_cpp}/models/ggml-vocab-{name}.gguf"
    stops = gguf_settings._write_tokenizer(gguf_file.GgufFile(ROOT / stem), model, tmp_path)
    tokenizer, (texts, lines) = read_tokenizer(tmp_path), ((ROOT / f"{stem}.{x}").read_bytes() for x in ("inp", "out"))
    cases = list(zip(texts.decode().split("\n__ggml_vocab_test__\n"), lines.splitlines(), strict=False))
    assert len(cases) > 40
    for text, line in cases:
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # Qwen normalizes text, and llama.cpp does not.
        assert tokenizer.encode(text, add_special_tokens=False).ids == [*map(int, line.split())]
        assert tokenizer.decode([*map(int, line.split())]) == text
    assert {*map(tokenizer.id_to_token, stops)} == ends


@pytest.mark.parametrize("name", layouts.WRAPPERS)
@pytest.mark.parametrize("as_published", [True, False])
def test_of_a_multimodal_model_the_text_model_is_read(tmp_path, name, as_published):
    tiny.save(layouts.multimodal(name), tmp_path, save_original_format=as_published)
    assert any("vision" in each or "visual" in each for each in load_file(tmp_path / "model.safetensors"))
    assert_matches(torch_logits(tmp_path), tiny.random_model(name))


def test_an_export_says_so_and_needs_no_shard_of_images(tmp_path, capsys):
    tiny.save(layouts.multimodal("gemma3_text"), tmp_path, max_shard_size="20KB")
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = {*places.values()} - {file for name, file in places.items() if "language_model" in name}
    assert unneeded
    for file in unneeded:
        (tmp_path / file).unlink()
    assert_matches(Engine(export(tmp_path, *EXACT)).logits(TOKENS), tiny.random_model("gemma3_text"))
    assert "Only its text model is built" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen2_moe"])
def test_stacked_experts(tmp_path, name):
    model = tiny.random_model(name)
    tiny.save(model, tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(torch_logits(tmp_path), model)


def test_keys_that_no_layer_makes_are_left_alone(tmp_path):
    """Google's checkpoints have them, and those that transformers saved do not."""
    model = tiny.random_model("gemma4_text")
    tensors = load_file(tiny.save(model, tmp_path) / "model.safetensors")
    unused = {f"model.layers.3.self_attn.{each}.weight": torch.ones(2) for each in ("k_proj", "v_proj", "k_norm")}
    save_file(tensors | unused, tmp_path / "model.safetensors")
    assert_matches(torch_logits(tmp_path), model)


@pytest.mark.parametrize(
    ("name", "settings", "block", "dtype"),
    [
        ("qwen3_moe", FP8 | {"weight_block_size": [24, 48]}, (24, 48), torch.float8_e4m3fn),
        ("ministral3", FP8 | {"weight_block_size": None}, (None, None), torch.float8_e4m3fn),
        ("phi4_mini", COMPRESSED, (1, None), torch.float8_e4m3fn),
        ("llama", COMPRESSED | {"config_groups": {"a": {"weights": {"block_structure": [48, 48]}}}}, (48, 48), None),
        ("gemma3_text", COMPRESSED | {"format": "int-quantized"}, (1, 32), torch.int8),
    ],
)
def test_a_byte_for_each_weight(tmp_path, name, settings, block, dtype):
    model = layouts.save_bytes(tiny.random_model(name), tmp_path, settings, block, dtype or torch.float8_e5m2)
    assert_matches(torch_logits(tmp_path), model)
    assert not CheckpointSource.open(str(tmp_path)).quantized_as, "so it gets the default mix"


def test_scales_of_unknown_blocks_are_refused(tmp_path):
    layouts.save_bytes(tiny.random_model("llama"), tmp_path, FP8, (16, 16))
    with pytest.raises(IngotError, match="does not fit its scales"):
        torch_logits(tmp_path)


@pytest.mark.parametrize(
    ("name", "bits", "is_symmetric"), [("qwen3_moe", 4, True), ("gemma3_text", 4, False), ("llama", 8, True)]
)
def test_compressed_tensors_keep_their_codes(tmp_path, name, bits, is_symmetric):
    model = layouts.save_compressed(tiny.random_model(name), tmp_path, bits, 32, is_symmetric)
    assert_matches(torch_logits(tmp_path), model)
    checkpoint, key = SourceModel(str(tmp_path)).checkpoint, "model.layers.0.self_attn.o_proj.weight"
    fmt, expected = checkpoint.quant_info(key).fmt, model.get_parameter(key).data
    assert fmt.name == f"int{bits}_zero32"
    assert torch.equal(checkpoint.read_quantized(key, fmt, *expected.shape).dequantize(), expected)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"format": "nvfp4-pack-quantized"}, "format"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "num_bits"),
    ],
)
def test_other_kinds_of_compressed_tensors_are_refused(llama_copy, change, field):
    tiny.edit_json(llama_copy / "config.json", quantization_config=COMPRESSED | change)
    assert f"has {field} = " in export_error(llama_copy)


@pytest.mark.parametrize(("inner", "fmt"), [(64, MXFP4), (96, FP4)])
def test_mxfp4_is_read_exactly(tmp_path, inner, fmt):
    model = layouts.save_mxfp4(tiny.random_model("gpt_oss", intermediate_size=inner), tmp_path)
    assert_matches(torch_logits(tmp_path), model)
    checkpoint, key = SourceModel(str(tmp_path)).checkpoint, "model.layers.1.block_sparse_moe.experts.5.w2.weight"
    assert checkpoint.quant_info(key).fmt == fmt
    expected = model.model.layers[1].mlp.experts.down_proj.data[5].T
    assert torch.equal(checkpoint.read_quantized(key, fmt, 64, inner).dequantize(), expected)


def test_a_build_of_mxfp4_has_its_size(tmp_path):
    model = layouts.save_mxfp4(tiny.random_model("gpt_oss"), tmp_path)
    build, stored = export(tmp_path), load_file(tmp_path / "model.safetensors")
    manifest = Manifest.load(build)
    ours = sum(
        manifest.parameters[f"layers.0.{x}.{y}"] for x in ("gate_up_proj", "down_proj") for y in ("weight", "scales")
    )
    assert ours == sum(each.nbytes for name, each in stored.items() if ".0." in name and each.dtype == torch.uint8)
    assert (manifest.formats["layers.0.qkv_proj"], manifest.imported) == ("int8", "MXFP4")
    errors = np.abs(Engine(build).logits(TOKENS) - tiny.logits(model, TOKENS))
    assert np.median(errors) < 0.03


def test_a_gguf_files_mxfp4_gives_the_same_codes(converted):
    path, key = converted["mxfp4"][1], "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    ours, theirs = (
        SourceModel(str(each)).checkpoint.read_quantized(key, MXFP4, 64, 64) for each in (path.parent, path)
    )
    assert torch.equal(ours.codes, theirs.codes)
    assert torch.equal(ours.scales.view(torch.int16), theirs.scales.view(torch.int16))
    assert read_spec(CheckpointSource.open(str(path)).folder).moe == read_spec(path.parent).moe


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_multi_token_head_reads_alike_from_gguf(converted, name, tmp_path):
    """The converter moves it behind the model's layers, and adds 1 to its norms."""
    read = []
    (converted[name][1].parent / "tokenizer.json").unlink()  # It was only for the converter to count.
    for at, path in enumerate([converted[name][1].parent, converted[name][1]]):
        source = CheckpointSource.open(str(path))
        draft = open_draft("mtp", source, spec := read_spec(source.folder))
        model = MODULES[Kind.MTP](draft, "none", "f32", "")
        write_weights(model, CHECKPOINTS[Kind.MTP](draft, source.checkpoint(), spec), tmp_path / f"{at}.safetensors")
        read.append(load_file(tmp_path / f"{at}.safetensors"))
    torch.testing.assert_close(*read)
