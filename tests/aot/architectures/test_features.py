"""The recent families with each feature. `integration/test_pairs.py` takes two of them through every pair."""

import json
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch

from aot.architectures.registry import FAMILIES, parse_spec
from aot.catalog import read_rows
from aot.checkpoint.tokenizer import read_tokenizer
from aot.model.mix import default_mix
from aot.model.reference import ReferenceModel
from benchmarks.published import PUBLISHED
from runtime import Engine, IngotError
from runtime.format.manifest import Manifest
from tests.aot.architectures.test_families import TOKENS, assert_matches
from tests.conftest import EXACT, export, export_error, need_device
from tests.support import layouts, mixing, pruning, tiny, tuning
from tests.support.rounding import as_built, built_tensors

RECENT = ["gemma4_text", "gpt_oss", "gemma4_moe", "qwen2_moe", "qwen3_moe", "gemma3_text", "ministral3", "phi4_mini"]
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]


def usually(*names, of=RECENT + HYBRIDS):
    """Each case compiles a module, so the others are slow."""
    return [pytest.param(name, marks=[] if name in names else [pytest.mark.slow]) for name in of]


@pytest.mark.parametrize("name", usually("gpt_oss", "gemma3_text", "qwen3_5_text"))
def test_vulkan_matches_transformers(checkpoint, name):
    need_device("vulkan")
    build = export(checkpoint(name), *EXACT, "--backend=vulkan")
    assert Manifest.load(build).target != "portable", "the fast kernels must pass their known answer"
    assert_matches(Engine(build).logits(TOKENS), tiny.random_model(name))


@pytest.mark.parametrize("name", usually("gemma4_moe", of=[each for each in RECENT[:6] + HYBRIDS if each != "gpt_oss"]))
def test_the_default_build_computes_with_its_rounded_weights(checkpoint, name):
    """What is left is the rounding of activations."""
    engine = Engine(export(checkpoint(name)))
    rounded, logits = ReferenceModel(*built_tensors(checkpoint(name), engine.manifest)), engine.logits(TOKENS)
    expected = rounded.logits(rounded.hidden_states(torch.tensor([TOKENS])))[0].numpy()
    error, loss = (
        np.median(np.abs(logits - each)) for each in (expected, tiny.logits(tiny.random_model(name), TOKENS))
    )
    assert error < loss / 4 < 0.1


@pytest.mark.parametrize("backend", ["cpu", pytest.param("vulkan", marks=pytest.mark.slow)])
def test_gemmas_activations_may_overflow_f16(tmp_path, backend):
    """Gemma 3's residual stream reaches 800,000, and the inputs of its down projections pass f16's range too."""
    need_device(backend)
    model, peaks = tiny.random_model("gemma3_text"), []
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data *= 3e4
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight.data = (norm.weight.data + 1) * 1e5
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max()))
        layer.register_forward_hook(lambda *call: peaks.append(call[2].abs().max()))
    tiny.logits(model, TOKENS)
    assert min(peaks) > 2 * torch.finfo(torch.float16).max
    engine = Engine(export(tiny.save(model, tmp_path), "--backend", backend))
    assert engine.manifest.precision == "f16"
    expected = tiny.logits(as_built(tmp_path, engine.manifest), TOKENS)
    assert np.linalg.norm(engine.logits(TOKENS) - expected) < 0.1 * np.linalg.norm(expected)


@pytest.fixture
def with_tenants(checkpoint):
    return lambda name: Engine(export(checkpoint(name), *EXACT, "--tenants=1"))


@pytest.mark.parametrize("name", usually("gemma4_text", "gpt_oss", "gemma3_text", "qwen3_moe", "qwen3_5_text"))
def test_a_one_bit_tenant(checkpoint, with_tenants, tmp_path, name):
    """Each matrix moves by one amount, up or down, which is just what a delta holds. All else moves freely."""
    base, engine = tiny.random_model(name), with_tenants(name)
    finetune = deepcopy(base)
    for key, each in finetune.state_dict().items():
        is_matrix = each.ndim > 1 and "embed" not in key and "lm_head" not in key and "bias" not in key
        each += torch.randn_like(each).sign() * 0.03 if is_matrix else torch.randn_like(each) * 0.05
    engine.add_tenant("a", tuning.save_delta(checkpoint(name), finetune, tmp_path / "a"))
    assert_matches(engine.logits(TOKENS, tenant="a"), finetune)
    assert_matches(engine.logits(TOKENS), base)


@pytest.mark.parametrize("name", usually("gemma4_text", "gpt_oss", "gemma3_text", "qwen3_moe", "qwen3_next"))
def test_lora_on_every_matrix(checkpoint, with_tenants, tmp_path, name):
    base, engine = tiny.random_model(name), with_tenants(name)
    linears = [key for key, each in base.named_modules() if isinstance(each, torch.nn.Linear) and key != "lm_head"]
    stacks = [key for key, each in base.named_parameters() if each.ndim == 3 and "conv1d" not in key]
    settings = dict(target_modules=linears, target_parameters=stacks or None, init_lora_weights=False)
    base.name_or_path = str(checkpoint(name))
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=1, **settings))
    adapted.save_pretrained(tmp_path)
    engine.add_tenant("a", tmp_path)
    assert_matches(engine.logits(TOKENS, tenant="a"), adapted)


def test_lora_on_a_multimodal_model(checkpoint, with_tenants, tmp_path):
    base, engine = layouts.multimodal("gemma3_text").eval(), with_tenants("gemma3_text")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    tuning.ingot("delta", "import", tmp_path / "lora", "--base", checkpoint("gemma3_text"), "-o", tmp_path / "a")
    engine.add_tenant("a", tmp_path / "a")
    assert_matches(engine.logits(TOKENS, tenant="a"), adapted)


@pytest.mark.parametrize(
    "name", usually("gpt_oss", of=["gpt_oss", "gemma4_text", "gemma4_moe", "qwen2_moe", "qwen3_5_text"])
)
def test_thresholds_prune_as_they_were_calibrated(checkpoint, tmp_path, name):
    """With the thresholds at 0, the sparse kernels give the dense model."""
    (text := tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS) * 200)
    path = tmp_path / "thresholds.json"
    tuning.ingot("calibrate", checkpoint(name), "-o", path, "--calibration", text)
    engine = Engine(export(checkpoint(name), *EXACT, "--thresholds", path))
    reply = engine.generate(TOKENS, max_tokens=20, ignore_eos=True).finish()
    assert 0.2 < reply.sparsity.overall < 0.7
    path.write_text(json.dumps({key: {"mode": 0, "threshold": 0} for key in json.loads(path.read_text())}))
    engine = Engine(export(checkpoint(name), *EXACT, "--thresholds", path))
    assert_matches(engine.logits(TOKENS, generated=30), tiny.random_model(name))


@pytest.mark.parametrize("name", usually("qwen3_moe", of=["qwen3_moe", "gpt_oss", "gemma4_moe", "qwen2_moe"]))
def test_widths_for_each_expert_are_measured(checkpoint, tmp_path, name):
    (text := tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS) * 40)
    build = export(checkpoint(name), "--expert-bits=2.5", "--calibration", text)
    widths = json.loads((build / "expert_bits.json").read_text())["bits"]
    assert [np.mean(each) for each in widths] == [2.5, 2.5]
    errors = np.abs(Engine(build).logits(TOKENS) - tiny.reference_logits(checkpoint(name), TOKENS))
    assert np.median(errors) < 0.4


@pytest.mark.slow
def test_gptq_lowers_a_hybrids_error_on_its_text(checkpoint, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS) * 40)
    folder = checkpoint("qwen3_5_text")
    tokens = read_tokenizer(folder).encode(text.read_text()).ids[:200]
    usual, calibrated = (
        np.abs(Engine(export(folder, *options)).logits(tokens) - tiny.reference_logits(folder, tokens)).mean()
        for options in ((), ("--calibration", text))
    )
    assert calibrated < usual


def test_experts_are_pruned_in_the_layers_that_have_them(checkpoint, tmp_path):
    path = mixing.save_pruning(tmp_path / "pruning.json", {"ratio": 0.3}, {"ratio": 0.6})
    model, masks = mixing.skipping(tiny.random_model("qwen3_moe"), path)
    assert_matches(Engine(export(checkpoint("qwen3_moe"), *EXACT, "--prune-experts", path)).logits(TOKENS), model)
    assert all(each.any() for each in masks)


def test_what_cannot_work_is_refused(checkpoint, tmp_path):
    assert "--calibration builtin" in export_error(checkpoint("gemma4_text"), "--calibration=auto")
    path = pruning.save_thresholds(tmp_path / "thresholds.json", {"per_layer_input_gate": (0, 0.1)})
    assert "never pruned" in export_error(checkpoint("gemma4_text"), "--thresholds", path)


def test_an_unknown_architecture_is_told_all_that_are_known():
    with pytest.raises(IngotError) as refusal:
        parse_spec({"model_type": "qwen9"}, "it")
    assert {*FAMILIES, "gemma3", "gemma4", "mistral3"} <= {
        *str(refusal.value).removesuffix(".").replace(",", "").split()
    }


def test_with_many_experts_the_mix_reads_no_more_than_q4_k_m():
    """The room that Q4_K_M gives to experts would make all of attention int8, which every token reads."""
    spec = parse_spec(PUBLISHED["qwen3_30b_a3b"] | {"num_hidden_layers": 8}, "it")
    assert default_mix(spec)["layers.3.o_proj"].formats[0].bits < 8


def test_every_published_shape_has_a_short_name():
    assert {*PUBLISHED} <= {*read_rows()}
