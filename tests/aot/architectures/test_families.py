"""What is particular to a family. Each one's safetensors are compared with transformers in `model/test_model.py`."""

import json
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
import transformers

from aot.architectures.registry import FAMILIES, parse_spec, read_spec
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.tokenizer import read_tokenizer
from aot.methods.delta.adapter import read_adapter
from aot.model.reference import ReferenceModel
from aot.model.tensors import CheckpointTensors
from runtime import Engine, IngotError
from runtime.format.delta_check import check_settings
from runtime.format.manifest import Base
from runtime.format.spec import ModelSpec
from tests.conftest import EXACT, export, need_device, random_tokens
from tests.support import tiny, tuning
from tests.support.packing import save_gguf, save_packed

TOKENS = random_tokens(40)


def assert_matches(actual, model):
    expected = tiny.logits(model, TOKENS)
    assert expected.std() > 0.5, "logits this flat would match anything"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def torch_logits(path):
    source = CheckpointSource.open(str(path))
    spec, checkpoint = read_spec(source.folder), source.checkpoint()
    model = ReferenceModel(spec, dict(CheckpointTensors(spec, checkpoint)))
    checkpoint.check_all_read()
    return model.logits(model.hidden_states(torch.tensor([TOKENS])))[0]


def gguf_of(model, folder, kind="F32", tokenizer=None, **options):
    return save_gguf(model, tokenizer or tiny.byte_level_tokenizer(), folder / "model.gguf", lambda _: kind, **options)


@pytest.mark.parametrize("name", dict.fromkeys([*FAMILIES, *tiny.CONFIGS]))
def test_plain_torch_matches_transformers(checkpoint, name):
    assert_matches(torch_logits(checkpoint(name)), tiny.random_model(name))


def test_qwen_35s_positions_along_three_axes_are_plain_rope_for_text(tmp_path):
    rope = dict(
        rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True
    )
    model = tiny.random_model("qwen3_5_text", rope_parameters=rope)
    assert_matches(torch_logits(tiny.save(model, tmp_path)), model)


def test_plain_torch_goes_on_from_a_hybrids_state(checkpoint):
    source = CheckpointSource.open(str(checkpoint("qwen3_5_text")))
    spec = read_spec(source.folder)
    model = ReferenceModel(spec, CheckpointTensors(spec, source.checkpoint()), past={})
    pieces = [model.logits(model.hidden_states(each[None]))[0] for each in torch.tensor(TOKENS).split([2, 1, 37])]
    assert_matches(torch.cat(pieces), tiny.random_model("qwen3_5_text"))


@pytest.mark.parametrize("name", ["smollm3", "phi3", "granite"])
def test_a_gguf_file_matches_transformers(tmp_path, name):
    model = tiny.random_model(name)
    assert_matches(Engine(export(gguf_of(model, tmp_path), *EXACT)).logits(TOKENS), model)


@pytest.mark.slow
def test_granite_on_vulkan(checkpoint):
    need_device("vulkan")
    engine = Engine(export(checkpoint("granite"), *EXACT, "--backend=vulkan"))
    assert_matches(engine.logits(TOKENS), tiny.random_model("granite"))


def test_512_experts_with_10_chosen(tmp_path):
    sizes = dict(num_local_experts=512, num_experts_per_tok=10, intermediate_size=32, num_hidden_layers=1)
    model = tiny.random_model("mixtral", **sizes)
    assert_matches(Engine(export(tiny.save(model, tmp_path), *EXACT)).logits(TOKENS), model)


@pytest.mark.parametrize("name", FAMILIES)
def test_defaults_are_those_of_transformers(name):
    sizes = dict(vocab_size=16, hidden_size=64, intermediate_size=8, num_hidden_layers=8, num_attention_heads=32)
    written = transformers.AutoConfig.for_model(name, **sizes).to_dict()
    assert parse_spec(sizes | {"model_type": name}, "it") == parse_spec(written, "it")


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_the_stored_config_gives_the_spec_back(checkpoint, name):
    spec = read_spec(checkpoint(name))
    restored = ModelSpec.from_config(json.loads(json.dumps(spec.to_config())))
    assert restored.to_config() == spec.to_config()
    assert restored.tensor_shapes == spec.tensor_shapes
    for ours, theirs in zip(restored.rope_tables, spec.rope_tables, strict=True):
        np.testing.assert_allclose(np.hstack(ours), np.hstack(theirs), rtol=1e-6)


@pytest.mark.parametrize(("name", "cause"), [("smollm3", "by layer"), ("granite", "attention_scale")])
def test_a_delta_of_a_llama_of_the_same_shape_is_refused(checkpoint, name, cause):
    config = read_spec(checkpoint(name)).to_config()
    llama = {key: value for key, value in config.items() if key not in ("by_layer", "attention_scale")}
    for own, base in [(config, llama), (llama, config)]:
        with pytest.raises(IngotError, match=cause):
            check_settings("it", own, Base("base", base, None, None))


def test_a_granite_tenant_has_its_own_embedding_and_norms_scaled(checkpoint, tmp_path):
    base = tiny.random_model("granite")
    finetune = tuning.tuned(base, 1)
    engine = Engine(export(checkpoint("granite"), *EXACT, "--tenants=1"))
    engine.add_tenant("a", tuning.save_delta(checkpoint("granite"), finetune, tmp_path / "a"))
    assert_matches(engine.logits(TOKENS, tenant="a"), tuning.compressed(base, finetune))


@pytest.mark.parametrize("fmt", ["gguf", "gptq"])
def test_fused_projections_keep_their_codes(tmp_path, fmt):
    model = tiny.random_model("phi3")
    if fmt == "gguf":
        path = gguf_of(model, tmp_path, "Q8_0")
    else:
        path, model = tmp_path, save_packed(model, tmp_path, "gptq", 8, 32)
    checkpoint = CheckpointSource.open(str(path)).checkpoint()
    for fused, parts in {"self_attn.qkv": dict(q=512, k=256, v=256), "mlp.gate_up": dict(gate=96, up=96)}.items():
        whole = model.get_parameter(f"model.layers.1.{fused}_proj.weight").data
        for part, expected in zip(parts, whole.split(list(parts.values())), strict=True):
            name = f"model.layers.1.{fused.partition('.')[0]}.{part}_proj.weight"
            coded = checkpoint.read_quantized(name, checkpoint.quant_info(name).fmt, *expected.shape)
            torch.testing.assert_close(coded.dequantize(), expected, rtol=0, atol=0.004)


def test_a_fused_tensor_with_rows_to_spare_is_refused(tmp_path):
    tiny.edit_json(tiny.save(tiny.random_model("phi3"), tmp_path) / "config.json", num_key_value_heads=1)
    with pytest.raises(IngotError, match=r"v_proj.* calls for"):
        torch_logits(tmp_path)


def test_lora_on_fused_projections(tmp_path):
    base = tiny.random_model("phi3", head_dim=16)
    settings = peft.LoraConfig(r=4, target_modules=["qkv_proj", "gate_up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(deepcopy(base), settings)
    adapted.save_pretrained(tmp_path / "lora")
    pairs, _ = read_adapter(tmp_path / "lora/adapter_config.json", pytest.fail)
    source = CheckpointSource.open(str(tiny.save(base, tmp_path / "base")))
    spec = read_spec(source.folder)
    tensors = dict(CheckpointTensors(spec, source.checkpoint()))
    for name in (each.removesuffix(".A") for each in pairs if each.endswith(".A")):
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] + (pairs[f"{name}.A"] @ pairs[f"{name}.B"]).T
    model = ReferenceModel(spec, tensors)
    assert_matches(model.logits(model.hidden_states(torch.tensor([TOKENS])))[0], adapted)


def test_a_gguf_file_with_half_of_longrope_is_refused(tmp_path):
    factors = np.ones(64, np.float32)
    model = tiny.random_model("phi3")
    path = gguf_of(model, tmp_path, edit=lambda file: file.add_tensor("rope_factors_long.weight", factors))
    with pytest.raises(IngotError, match="short_factor must list 64 numbers"):
        torch_logits(path)


@pytest.mark.parametrize(("name", "strips"), [("phi3", True), ("llama", False)])
def test_phi_3_drops_the_whitespace_after_a_special_token(tmp_path, name, strips):
    path = gguf_of(tiny.random_model(name), tmp_path, tokenizer=tiny.sentencepiece_tokenizer(), rule=None)
    tokenizer = read_tokenizer(CheckpointSource.open(str(path)).folder)
    assert (tokenizer.encode("</s>\na").ids == tokenizer.encode("</s>a").ids) == strips
