"""Which LoRA adapters are taken, and for which base. The engine's test_tenants.py compares their logits with PEFT's."""

import dataclasses
import json
import shutil
from copy import deepcopy
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import save_file

from aot.methods.delta import __main__ as converter
from aot.methods.delta.adapter import check_plain_lora, read_adapter
from runtime import Engine, IngotError
from runtime.format import delta_source
from runtime.format.manifest import Manifest
from tests.conftest import export, random_tokens
from tests.support import tiny, tuning
from tests.support.tuning import ingot, ingot_error

MODULE = "model.layers.0.self_attn.v_proj"
COMMIT = "0123456789" * 4


@pytest.fixture(scope="module")
def build(checkpoint):
    return export(checkpoint("llama"), "--tenants=3")


@pytest.fixture(autouse=True)
def _convert_in_this_process(monkeypatch):
    """A child would import torch again for each adapter."""

    def run_builder(module, options, *_):
        monkeypatch.setattr("sys.argv", [module, *options])
        converter.main()

    monkeypatch.setattr(delta_source, "run_builder", run_builder)


def save_adapter(folder, base=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base and str(base), **settings}))
    tensors = {"A": torch.ones(2, 64), "B": torch.ones(32, 2)}
    named = {f"base_model.model.{MODULE}.lora_{part}.weight": each for part, each in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        *({"init_lora_weights": each} for each in ("astra", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")),
        {"init_lora_weights": "yet to be invented"},
        {"use_what_is_yet_to_be_invented": True},
        {"use_dora": True},
        {"kasa_config": {}},
        {"arrow_config": {"top_k": 3}},
        {"peft_type": "IA3"},
        {"lora_alpha": "x"},
    ],
    ids=str,
)
def test_an_adapter_that_is_not_plain_lora_is_refused(checkpoint, tmp_path, settings):
    save_adapter(tmp_path, **settings)
    refusal = ingot_error("delta", "import", tmp_path, "--base", checkpoint("llama"), "-o", tmp_path / "out")
    assert f": {next(iter(settings))} " in refusal


def test_each_variant_of_the_installed_peft_is_refused_and_its_defaults_are_not(tmp_path):
    peft.LoraConfig().save_pretrained(tmp_path)
    usual = json.loads((path := tmp_path / "adapter_config.json").read_text())
    check_plain_lora(usual, path)
    variants = [each.name for each in dataclasses.fields(peft.LoraConfig) if each.metadata.get("is_lora_variant")]
    assert "use_dora" in variants
    for name in [*variants, "use_qalora", "lora_bias", "layer_replication", "trainable_token_indices"]:
        with pytest.raises(IngotError, match=name):
            check_plain_lora(usual | {name: [1]}, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        *({"init_lora_weights": each} for each in (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")),
        {"fan_in_fan_out": True, "lora_dropout": 0.5},
    ],
    ids=str,
)
def test_each_start_that_is_allowed_adds_to_the_base_what_peft_does(tmp_path, settings):
    base, tokens = tiny.random_model("llama"), random_tokens(9)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["v_proj"], layers_to_transform=[0], **settings)
    model = peft.get_peft_model(deepcopy(base), config).eval()
    for each in model.parameters():
        if each.requires_grad:
            each.data += torch.randn_like(each) * 0.1
    model.save_pretrained(tmp_path)
    tensors, _ = read_adapter(tmp_path / "adapter_config.json", pytest.fail)
    base.get_parameter(f"{MODULE}.weight").data += (tensors[f"{MODULE}.A"] @ tensors[f"{MODULE}.B"]).T
    torch.testing.assert_close(tiny.logits(base, tokens), tiny.logits(model, tokens), rtol=0, atol=1e-4)


def test_an_adapter_needs_more_than_a_folders_name_unless_the_user_vouches(checkpoint, build, tmp_path):
    base, engine = checkpoint("llama"), Engine(build)
    namesake = tiny.save(tuning.tuned(tiny.random_model("llama"), 1), tmp_path / "other" / base.name)
    with pytest.raises(IngotError, match="not for other weights"):
        engine.add_tenant("a", save_adapter(tmp_path / "lora", namesake))
    for named in (tmp_path / "gone" / base.name, f"owner/{base.name}", base.name, "owner/other", None):
        with pytest.raises(IngotError, match="ingot delta import PATH --base MODEL"):
            engine.add_tenant("a", save_adapter(tmp_path / "lora", named))
    assert engine.tenants == []

    save_adapter(tmp_path / "lora", tmp_path / "gone" / base.name)
    assert "--base" in ingot_error("delta", "import", tmp_path / "lora", "-o", tmp_path / "out")
    ingot("delta", "import", tmp_path / "lora", "--base", base, "-o", tmp_path / "out")
    engine.add_tenant("vouched", tmp_path / "out")
    engine.add_tenant("named", save_adapter(tmp_path / "lora", shutil.copytree(base, tmp_path / "copy")))
    assert (engine.logits([5], tenant="vouched") == engine.logits([5], tenant="named")).all()
    assert (engine.logits([5], tenant="vouched") != engine.logits([5])).any()


def test_a_relative_name_counts_only_in_the_adapters_own_project(checkpoint, build, tmp_path, monkeypatch):
    shutil.copytree(checkpoint("llama"), tmp_path / "here/models/base")
    monkeypatch.chdir(tmp_path / "here")
    engine, foreign = Engine(build), save_adapter(tmp_path / "elsewhere/lora", "models/base")
    engine.add_tenant("a", save_adapter(tmp_path / "here/lora", "models/base"))
    ingot("delta", "import", "lora")
    with pytest.raises(IngotError, match="was trained on models/base"):
        engine.add_tenant("b", foreign)
    assert "--base" in ingot_error("delta", "import", foreign, "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("named", "revision", "fits"),
    [
        ("Owner/model", None, True),
        ("owner/Model", "main", True),
        ("owner/Model", COMMIT, True),
        ("owner/Model", "step-1000", False),
        ("owner/Model-Instruct", None, False),
        ("another/Model", None, False),
        ("/gone/Model", None, False),
    ],
)
def test_on_the_hub_the_whole_id_must_match(build, tmp_path, named, revision, fits):
    local = Manifest.load(build)
    on_hub = replace(local, base=replace(local.base, name="owner/Model"), revision=COMMIT)
    opening = delta_source.DeltaSource(save_adapter(tmp_path, named, revision=revision)).opened(build, on_hub)
    if fits:
        with opening as delta:
            assert f"{MODULE}.A" in delta.shapes
    else:
        with pytest.raises(IngotError, match=f"trained on {named}"), opening:
            pass
