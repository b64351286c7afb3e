"""A Mixtral's layouts, and its experts with every other feature. test_model.py has the plain one."""

import json
import shutil
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from aot.architectures.registry import read_spec
from aot.checkpoint.source import CheckpointSource
from runtime import Engine, IngotError, Speculation
from runtime.format.known_answer import KnownAnswer
from runtime.format.manifest import Manifest
from runtime.placement.builds import find_build
from tests.conftest import EXACT, GREEDY, export, export_error, generate_ids, need_device, random_tokens
from tests.support import mixing, tiny, tuning
from tests.support.drafting import oracle_drafts, save_head
from tests.support.packing import packed_tensors, save_gguf
from tests.support.pruning import save_thresholds
from tests.support.tuning import ingot, ingot_error

TOKENS, PROMPT = random_tokens(40), 15
LAYERS = ({"ratio": 0.5, "magnitude": 55}, {"ratio": 0.7})


def assert_close(actual, model, tokens=TOKENS, atol=1e-4):
    np.testing.assert_allclose(actual, tiny.logits(model, tokens), rtol=0, atol=atol)


@pytest.fixture(scope="module")
def model():
    return tiny.random_model("mixtral")


@pytest.fixture(scope="module")
def everything(checkpoint, model, tmp_path_factory):
    """The export's options, the tenants' folders, and their models. One expert has no thresholds."""
    folder, parts = tmp_path_factory.mktemp("everything"), {"w1": (0.1, 0.3), "w3": (0, 0.4), "w2": (-0.05, 0.2)}
    rules = {
        f"block_sparse_moe.experts.{expert}.{part}": (mode, threshold + expert / 50)
        for expert in range(1, 8)
        for part, (mode, threshold) in parts.items()
    }
    files = {"thresholds": save_thresholds(folder / "thresholds.json", rules)}
    files |= {
        "prune-experts": mixing.save_pruning(folder / "pruning.json", *LAYERS),
        "draft": save_head(folder / "head"),
    }
    tuning.save_delta(checkpoint("mixtral"), finetune := tuning.tuned(model, 1), folder / "signs")
    settings = peft.LoraConfig(
        r=3, lora_alpha=2, target_modules=["v_proj", "gate", "w1", "w2", "w3"], init_lora_weights=False
    )
    (adapted := peft.get_peft_model(deepcopy(model), settings)).save_pretrained(folder / "lora")
    tiny.edit_json(folder / "lora/adapter_config.json", base_model_name_or_path=str(checkpoint("mixtral")))
    models = {None: model, "signs": mixing.compressed(model, finetune), "lora": adapted.merge_and_unload()}
    return files, {name: folder / name for name in ("signs", "lora")}, models


def with_everything(checkpoint, everything, *options):
    files, deltas, _ = everything
    flags = [f"--{name}={path}" for name, path in files.items()]
    return Engine(export(checkpoint("mixtral"), "--tenants=2", *flags, *options), deltas=deltas)


@pytest.mark.parametrize("backend", ["vulkan", "cuda", "rocm", "metal"])
def test_a_gpu_matches_transformers(checkpoint, model, backend):
    need_device(backend)
    engine, prompt = Engine(export(checkpoint("mixtral"), *EXACT, "--backend", backend)), random_tokens(270)
    assert_close(engine.logits(prompt), model, prompt)
    assert generate_ids(engine, TOKENS, count=6) == tiny.continuation(model, TOKENS, 6, 512)


@pytest.mark.parametrize("layout", ["stacked", "sharded", "pickled", "renamed"])
def test_layouts(checkpoint, model, tmp_path, layout):
    published = load_file(checkpoint("mixtral") / "model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.7.w3.weight" in published
    path = tiny.save(model, tmp_path, save_original_format=False) / "model.safetensors"
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(path)
    if layout == "renamed":
        save_file({name.replace("block_sparse_moe", "mlp"): each for name, each in published.items()}, path)
    elif layout != "stacked":
        tiny.reshard(tmp_path, "bin" if layout == "pickled" else "safetensors")
    assert_close(Engine(export(tmp_path, *EXACT)).logits(TOKENS), model)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (dict(num_local_experts=7), "config.json belong"),
        (dict(num_local_experts=9), "config.json belong"),
        (dict(intermediate_size=48), "config.json belong"),
        (dict(num_local_experts=1), "2 to 512 experts"),
        (dict(num_experts_per_tok=9), "Set it to 8 or fewer"),
        (dict(model_type="mistral"), "num_local_experts = 8 is not supported"),
    ],
)
def test_a_config_that_does_not_fit(model, tmp_path, changes, said):
    tiny.edit_json(tiny.save(model, tmp_path, save_original_format=False) / "config.json", **changes)
    assert said in export_error(tmp_path, *EXACT)


def test_absent_fields_are_transformers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "copy")
    tiny.edit_json(
        folder / "config.json",
        drop=["rope_parameters", "rms_norm_eps", "num_local_experts", "num_experts_per_tok", "sliding_window"],
    )
    assert read_spec(folder) == read_spec(checkpoint("mixtral"))


def test_odd_widths_and_one_chosen_expert(tmp_path):
    odd = tiny.random_model(
        "mixtral", hidden_size=40, intermediate_size=76, num_local_experts=3, num_experts_per_tok=1, num_hidden_layers=1
    )
    engine = Engine(export(tiny.save(odd, tmp_path), *EXACT))
    assert_close(engine.logits(TOKENS), odd)
    assert generate_ids(engine, TOKENS, count=6) == tiny.continuation(odd, TOKENS, 6, 512)
    assert "no second expert" in ingot_error("experts", "calibrate", tmp_path, "-o", tmp_path)


def test_gptq_codes_with_an_order_for_each_expert(tmp_path):
    model = tiny.random_model("mixtral", num_hidden_layers=1)
    tensors, views = (
        load_file(tiny.save(model, tmp_path) / "model.safetensors"),
        dict(mixing.matrices(model.model.layers[0].mlp.experts)),
    )
    for name, matrix in views.items():
        expert, (rows, inputs) = int(name[0]), matrix.shape
        order = torch.randperm(inputs, generator=torch.manual_seed(expert)) if expert else torch.arange(inputs)
        groups, scales, zeros = (
            order // 32,
            torch.rand(rows, inputs // 32).half() / 16,
            torch.full((rows, inputs // 32), 8),
        )
        codes = torch.randint(16, matrix.shape)
        matrix.copy_((codes - 8) * scales.float()[:, groups])
        del tensors[f"{(stem := f'model.layers.0.block_sparse_moe.experts.{name}')}.weight"]
        tensors |= {
            f"{stem}.{part}": each for part, each in packed_tensors("gptq", 4, codes, zeros, scales, groups).items()
        }
    save_file(tensors, tmp_path / "model.safetensors")
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq"})
    engine = Engine(export(tmp_path, "--quantization=int8"))
    assert set(engine.manifest.formats.values()) == {"int4_zero32"}
    assert np.median(np.abs(engine.logits(TOKENS) - tiny.logits(model, TOKENS))) < 0.03


def test_a_gguf_files_codes(model, tmp_path):
    path = save_gguf(model, tiny.byte_level_tokenizer(), tmp_path / "model.gguf", lambda _: "Q8_0")
    checkpoint, name = (
        CheckpointSource.open(str(path)).checkpoint(),
        "model.layers.1.block_sparse_moe.experts.5.w3.weight",
    )
    matrix = checkpoint.read_quantized(name, checkpoint.quant_info(name).fmt, 96, 64).dequantize()
    torch.testing.assert_close(
        matrix, dict(mixing.matrices(model.model.layers[1].mlp.experts))["5.w3"], rtol=0, atol=0.003
    )


def test_one_try_of_the_known_answer_is_enough_and_none_is_not(checkpoint):
    engine = Engine(folder := export(checkpoint("mixtral"), *EXACT))
    answer = KnownAnswer.load(folder)
    (tokens, logits), *others = [(tokens, (np.array(each) * 0.8).tolist()) for tokens, each in answer.spares]

    def error(spares):
        return KnownAnswer(tokens, answer.columns, logits, 0, 0, spares).error(engine.step, engine.manifest)

    assert error([*others, answer.spares[-1]]) < 1e-4 < answer.int8_tolerance < 0.3 * np.std(answer.logits)
    assert error(others) > answer.tolerance


@pytest.mark.parametrize("backend", ["cpu", pytest.param("vulkan", marks=pytest.mark.slow)])
def test_tenants_thresholds_and_skipping_together(checkpoint, everything, backend):
    need_device(backend)
    engine, (files, _, models) = with_everything(checkpoint, everything, *EXACT, "--backend", backend), everything
    for tenant, model in models.items():
        skipping, skipped = mixing.skipping(model, files["prune-experts"])
        reference, masks = mixing.sparse(skipping, models[None], files["thresholds"], PROMPT)
        reply = engine.generate(TOKENS[:PROMPT], GREEDY, max_tokens=20, ignore_eos=True, tenant=tenant).finish()
        tokens = TOKENS[:PROMPT] + reply.token_ids[:-1]
        expected = tiny.logits(reference, tokens)
        assert reply.token_ids == expected[PROMPT - 1 :].argmax(1).tolist()
        np.testing.assert_allclose(engine.logits(tokens, tenant=tenant, generated=19), expected, rtol=0, atol=2e-4)
        assert 0.1 < reply.experts_skipped == pytest.approx(torch.stack(skipped)[:, PROMPT - 1 :].float().mean().item())
        for kind, part in {"gate": "w1", "up": "w3", "down": "w2"}.items():  # Of 19 tokens, 2 layers and 2 experts.
            share = torch.stack(masks[part]).float().mean(1).sum().item() / (19 * 2 * 2 * 7 / 8)
            assert 0.05 < reply.sparsity.kinds[kind] == pytest.approx(share, abs=1e-3)


def test_a_reply_does_not_depend_on_chunks_batches_reuse_or_drafts(checkpoint, everything, monkeypatch, capsys):
    engine = with_everything(checkpoint, everything, "--expert-bits=2.5", "--calibration=none")
    assert "thresholds widen experts" in capsys.readouterr().err
    prompt, tenants, off = random_tokens(300), [None, "signs", "lora"], Speculation(method="off")

    def reply(tenant, **options):
        return engine.generate(prompt, GREEDY, max_tokens=12, ignore_eos=True, tenant=tenant, **options)

    whole = engine.logits(prompt, tenant="signs")
    for count in (1, 2, 70):
        np.testing.assert_array_equal(engine.logits(prompt[:count], tenant="signs"), whole[:count])
    alone = [reply(each, speculation=off, reuse_prefix=False).finish().token_ids for each in tenants]
    assert len(set(map(tuple, alone))) == 3
    together = [reply(each, speculation=Speculation(method="eagle", total_token=6)) for each in tenants]
    for _ in zip(*(each.pieces() for each in together), strict=False):
        pass
    assert [each.finish().token_ids for each in together] == alone
    oracle_drafts(monkeypatch, prompt + alone[1], wrong=[305])
    drafted = reply("signs", speculation=Speculation(method="ngram", total_token=4)).finish()
    assert (drafted.token_ids, drafted.cached_tokens > 200, drafted.steps < 8) == (alone[1], True, True)


def test_calibrating_thresholds_and_skipping(checkpoint, model, everything, tmp_path):
    np.save(ids := tmp_path / "ids.npy", passages := np.array([random_tokens(100, seed) for seed in range(4)]))
    options = (checkpoint("mixtral"), "--calibration", ids, "--passages=4", "-o", tmp_path, "--json", "--force")
    report = json.loads(ingot("calibrate", *options))
    assert report["sparsity"]["kinds"] == pytest.approx({"gate": 0.35, "up": 0.35, "down": 0.55}, abs=0.04)
    assert len(json.loads((tmp_path / "calibrated_thresholds.json").read_text())) == 2 * 8 * 3

    report, seen = json.loads(ingot("experts", "calibrate", *options)), []
    observed = deepcopy(model)
    for layer in observed.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, x, y: seen.append((x[0].view(4, 100, -1), y[1].view(4, 100, 2))))
    with torch.no_grad():
        observed(torch.from_numpy(passages))
    for rule, (x, weights) in zip(
        json.loads((path := tmp_path / "expert_pruning.json").read_text())["layers"], seen, strict=True
    ):
        assert rule["ratio"] == pytest.approx(np.median(weights[:, 4:, 1] / weights[:, 4:, 0]), rel=1e-3)
        assert rule["magnitude"] == pytest.approx(np.quantile(x[:, 4:].abs().sum(2), 0.98), rel=1e-3)
    pruned, masks = mixing.skipping(model, path)
    p, q = (
        torch.distributions.Categorical(logits=torch.tensor(tiny.logits(each, passages[0].tolist())[25:]))
        for each in (model, pruned)
    )
    assert report["kl"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-2)
    assert report["experts_skipped"] == pytest.approx(torch.stack(masks).float().mean().item())

    assert "1 of 2 layers" in ingot("experts", "calibrate", *options[:-2], "--force", "--layers=1")
    assert sorted(bool(each["ratio"]) for each in json.loads(path.read_text())["layers"]) == [False, True]
    assert "Give at most that" in ingot_error("experts", "calibrate", *options, "--layers=3")


@pytest.mark.parametrize(
    ("layers", "fields", "said"),
    [
        (LAYERS[:1], {}, "has 1 layers"),
        (LAYERS, {"format_version": 2}, "upgrade Ingot"),
        (LAYERS, {"protected_tokens": -1}, "protected_tokens is -1, but must be"),
        (LAYERS, {"protect": 1}, "unknown field 'protect'"),
        ([0.4, 0.5], {}, "layers[0] is 0.4, but must be an object"),
        ([LAYERS[0], {"ratio": 40}], {}, "layers[1].ratio is 40, but must be a number from 0 to 1"),
        ([LAYERS[0], {"ratio": 0, "magnitude": float("nan")}], {}, "layers[1].magnitude is nan"),
    ],
)
def test_pruning_files_that_are_refused(checkpoint, tmp_path, layers, fields, said):
    path = mixing.save_pruning(tmp_path / "pruning.json", *layers, **fields)
    assert said in export_error(checkpoint("mixtral"), "--prune-experts", path)


def test_options_that_do_not_apply(checkpoint, everything, tmp_path):
    path, plain = everything[0]["prune-experts"], export(checkpoint("mixtral"), *EXACT)
    assert Manifest.load(plain).skipping is None
    assert "no second expert" in export_error(checkpoint("llama"), "--prune-experts", path)
    assert "ingot experts calibrate" in export_error(checkpoint("mixtral"), "--prune-experts", tmp_path)
    routed = save_thresholds(tmp_path / "routed.json", {"block_sparse_moe.gate": (0, 1)})
    assert "a router" in export_error(checkpoint("mixtral"), "--thresholds", routed)
    for option in ({"prune_experts": path}, {"expert_bits": 2}, {"expert_allocation": path}):
        with pytest.raises(IngotError, match="name the model instead"):
            find_build(str(plain), None, option)
