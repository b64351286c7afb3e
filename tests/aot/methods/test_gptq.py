"""Calibrated weights, a budget of bits, and `ingot perplexity`."""

import json
import random
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aot import catalog
from aot.checkpoint.source_model import SourceModel
from aot.methods.awq.statistics import find_scalings
from aot.methods.gptq import calibration, text
from aot.methods.gptq.allocation import BitBudget, solve
from aot.methods.gptq.layers import through_layer
from aot.methods.gptq.rounding import Hessian, round_matrix
from aot.methods.gptq.sensitivity import sensitivities
from aot.methods.saving import ResumeState
from aot.model.decoder import Model
from aot.model.reference import ReferenceModel
from aot.model.tensors import CheckpointTensors
from aot.quant.formats import FORMATS, NATIVE_FORMATS, apply_scales, code_values
from aot.quant.matrices import fake_quantize
from aot.quant.quantize import nearest_codes, quantize
from runtime import Engine
from runtime.format.layout import EMBEDDING
from runtime.format.manifest import Manifest
from tests.conftest import export, export_error
from tests.support import tiny
from tests.support.tuning import ingot, ingot_error

WORDS = " ".join(tiny.CORPUS).split()


def save_text(path, seed, words=2500):
    path.write_text(" ".join(random.Random(seed).choices(WORDS, k=words)), encoding="utf-8")
    return path


@pytest.fixture(autouse=True)
def _little_text(monkeypatch):
    monkeypatch.setattr(text, "LENGTH", 128)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """To calibrate on, and held out."""
    return [save_text(tmp_path_factory.mktemp("text") / "words.txt", seed) for seed in (0, 1)]


def score(build, reference, file):
    return json.loads(ingot("perplexity", build, file, "--reference", reference, "--context=128", "--json"))


def correlated(width):
    torch.manual_seed(0)
    return torch.randn(4000, 24) @ torch.randn(24, width) + torch.randn(4000, width) * torch.rand(width)


@pytest.mark.parametrize("name", ["int2", "int4", "int3_zero128", "int4_offset32", "int8"])
def test_rounding_is_the_papers(name):
    """Its update, with an inverse that is worked out afresh for each input."""
    hessian, matrix, fmt = Hessian(inputs := correlated(256)), torch.randn(16, 256), FORMATS[name]
    coded, factor, order = round_matrix(matrix, hessian, fmt), hessian.factor.double(), hessian.rising
    left, numbers = matrix[:, order].double(), coded.scales.float().view(16, -1, fmt.num_qparams)
    for at in reversed(range(256)):
        own, inverse = (
            numbers[:, order[at] // (32 * fmt.groups_per_scale)],
            (factor @ factor.T)[: at + 1, : at + 1].inverse(),
        )
        rounded = apply_scales(code_values(nearest_codes(left[:, at].float(), own, fmt), fmt), own, fmt)
        left[:, : at + 1] -= (left[:, at] - rounded)[:, None] / inverse[at, at] * inverse[at]
    is_same = torch.isclose(coded.dequantize()[:, order], left.float(), atol=1e-5)
    assert is_same.all(1).sum() >= 15  # One weight on a boundary changes all that follow it in its row.
    ours, plain = ((inputs @ (each.dequantize() - matrix).T).square().sum() for each in (coded, quantize(matrix, fmt)))
    assert ours < plain / 2


choices = st.lists(st.tuples(st.integers(0, 99), st.integers(1, 40)), min_size=1, max_size=3)


@given(st.lists(choices, min_size=1, max_size=5), st.integers(0, 99))
def test_the_allocation_is_the_best_of_all(items, spare):
    losses, sizes = ([[each[i] for each in item] for item in items] for i in (0, 1))
    budget = sum(map(min, sizes)) + spare
    loss, size = np.sum([item[at] for item, at in zip(items, solve(losses, sizes, budget), strict=True)], 0)
    assert size <= budget
    assert loss == min(each[0] for picks in product(*items) if (each := np.sum(picks, 0))[1] <= budget)


@pytest.mark.parametrize("name", [each for each in tiny.CONFIGS if each != "gemma4_text"])
def test_the_float_stream_is_the_model(checkpoint, name):
    model, tokens = SourceModel(str(checkpoint(name))), torch.arange(40).view(2, 20)
    reference = ReferenceModel(model.spec, CheckpointTensors(model.spec, model.checkpoint))
    theirs = tiny.random_model(name)
    states = reference.embed(tokens).repeat(2, 1, 1, 1)
    through_layer(reference, 0, states, lambda linear: linear.matrix / 2)
    with torch.no_grad():
        expected = theirs(tokens, output_hidden_states=True).hidden_states[1]
    expected /= getattr(theirs.config, "residual_multiplier", 1)  # As we hold Granite's residual stream.
    torch.testing.assert_close(states[0], expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(states[1], expected, atol=0.1)


@torch.no_grad()
def test_sensitivity_predicts_the_kl(checkpoint, tmp_path):
    """Of one matrix that is rounded plainly. Random tokens' inputs are hardly correlated, so GPTQ would gain little."""
    opened, tokens = SourceModel(str(checkpoint("llama"))), torch.randint(400, (8, 128), generator=torch.manual_seed(0))
    budget = BitBudget(lambda plan: Model(opened.spec, "mixed", "f16", "", plan=plan), 6, pins_tables=False)
    tensors = dict(CheckpointTensors(opened.spec, opened.checkpoint))
    scalings = find_scalings(opened.spec, tensors, tokens)
    losses = sensitivities(opened.spec, tensors, tokens, budget.choices, scalings, ResumeState(tmp_path))
    expected, fmt = tiny.random_model("llama")(tokens).logits.log_softmax(-1), FORMATS["int5"]
    for name, stored in [
        ("embed_tokens", EMBEDDING),
        ("layers.0.down_proj", "model.layers.0.mlp.down_proj.weight"),
        ("layers.1.o_proj", "model.layers.1.self_attn.o_proj.weight"),
        ("model.layers.1.self_attn.v_proj", "model.layers.1.self_attn.v_proj.weight"),
        ("lm_head", "lm_head.weight"),
    ]:
        scaling = scalings.get("layers.1.qkv_proj" if "v_proj" in name else name)
        network = ReferenceModel(opened.spec, tensors | {stored: fake_quantize(tensors[stored], fmt, scaling)})
        kl = (
            (expected.exp() * (expected - network.logits(network.hidden_states(tokens)).log_softmax(-1))).sum(-1).mean()
        )
        assert 0.4 < losses[name][budget.choices[name].index(fmt)] / kl < 1.5, name


def test_perplexity_is_transformers(checkpoint, llama_build, texts):
    found, tokenizer = score(llama_build, checkpoint("llama"), texts[1]), tiny.byte_level_tokenizer()
    chunks, engine = (
        torch.tensor(tokenizer.encode(texts[1].read_text("utf-8")).ids[:1024]).view(8, 128),
        Engine(llama_build),
    )
    chunks[:, 0] = 1
    model, labels = tiny.random_model("llama"), chunks.masked_fill(torch.arange(128) <= 64, -100)
    with torch.no_grad():
        theirs = model(chunks, labels=labels)
    ours = torch.from_numpy(np.stack([engine.logits(each) for each in chunks.tolist()]))
    assert found["tokens"] == 8 * 63
    assert found["float_perplexity"] == pytest.approx(theirs.loss.exp().item(), rel=1e-4)
    assert found["perplexity"] == pytest.approx(model.loss_function(ours, labels, 400).exp().item(), rel=1e-4)
    p, q = (torch.distributions.Categorical(logits=each[:, 64:-1]) for each in (theirs.logits, ours))
    assert found["kl"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3)
    assert found["top_1_agreement"] == pytest.approx((p.mode == q.mode).float().mean().item(), abs=0.003)
    assert f"mean KL                {found['kl']:.3g}" in ingot(
        "perplexity", checkpoint("llama"), texts[1], "--context=128"
    )


@pytest.mark.parametrize("name", ["llama", "odd"])
def test_calibration_lowers_the_kl_and_needs_no_other_module(checkpoint, texts, name):
    plain, calibrated = export(checkpoint(name)), export(checkpoint(name), "--calibration", texts[0])
    before, after = (score(each, checkpoint(name), texts[1]) for each in (plain, calibrated))
    assert after["kl"] < 0.7 * before["kl"]
    assert after["bits_per_weight"] == before["bits_per_weight"]
    assert (plain / "model.vmfb").samefile(calibrated / "model.vmfb")
    assert "calibrated int4" in after["build"]


def test_the_builtin_text_joins_a_files(checkpoint, tmp_path, monkeypatch):
    read, find = [], calibration.find_scalings
    monkeypatch.setattr(calibration, "find_scalings", lambda *given: read.append(given[2]) or find(*given))
    export(checkpoint("llama"), "--calibration", save_text(tmp_path / "words.txt", 2))
    assert "sourdough" in tiny.byte_level_tokenizer().decode(read[0][0].tolist())


def test_a_row_calibrates_on_the_models_own_text(checkpoint, llama_build, monkeypatch, capsys):
    row = catalog.Row(str(checkpoint("llama")), calibration="auto")
    monkeypatch.setattr(catalog, "read_rows", lambda: {"tiny": row})
    folder = export("tiny")
    assert Manifest.load(folder).calibration == "auto"
    assert "Writing calibration text" in capsys.readouterr().err
    assert (Engine(folder).logits([5, 6]) != Engine(llama_build).logits([5, 6])).any()
    assert (export("tiny", "--calibration=builtin") / "weights.irpa").samefile(llama_build / "weights.irpa")
    monkeypatch.setattr(calibration, "through_layer", lambda *_: pytest.fail("It was calibrated again."))
    assert export("tiny", "--external-weights=safetensors") != folder


def test_a_budget_is_kept_and_a_stopped_calibration_goes_on(checkpoint, texts, tmp_path, monkeypatch, capsys):
    options, done = ("--bits=6", "--calibration", texts[0]), []
    whole = export(checkpoint("llama"), *options)
    manifest, found = Manifest.load(whole), score(whole, checkpoint("llama"), texts[1])
    count = sum(each.numel() for each in tiny.random_model("llama").parameters() if each.ndim == 2)
    assert 5.8 < 8 * sum(manifest.parameters.values()) / count <= 6
    assert len(set(manifest.formats.values())) > 1
    usual = score(
        export(checkpoint("llama"), "--quantization=int4", "--calibration", texts[0]), checkpoint("llama"), texts[1]
    )
    assert found["bits_per_weight"] < usual["bits_per_weight"]
    assert found["kl"] < usual["kl"]

    def stopping(model, number, *others):
        done.append(number)
        if done == [0, 1]:
            raise KeyboardInterrupt
        through_layer(model, number, *others)

    monkeypatch.setattr(calibration, "through_layer", stopping)
    monkeypatch.setattr("aot.build.pipeline.trace", lambda _, path, __: path.touch())
    monkeypatch.setattr("aot.build.parts.compile_module", lambda _, path, __: path.touch())
    with pytest.raises(SystemExit):
        export(checkpoint("llama"), *options, "--artifacts", tmp_path)
    resumed = export(checkpoint("llama"), *options, "--artifacts", tmp_path)
    assert done == [0, 1, 1]
    assert "1 of 2 layers were done before" in capsys.readouterr().err
    assert (resumed / "weights.irpa").read_bytes() == (whole / "weights.irpa").read_bytes()


def test_a_budget_leaves_a_tenants_tables_and_sparse_linears_formats_that_they_have(checkpoint):
    model = partial(Model, SourceModel(str(checkpoint("llama"))).spec, "mixed", "f16", "", ["layers.0.down_proj"])
    choices = {name: [each.name for each in formats] for name, formats in BitBudget(model, 8, True).choices.items()}
    assert (choices["lm_head"], choices["layers.0.down_proj"]) == (["int8"], ["int4", "int8"])
    assert choices["layers.1.down_proj"] == [each.name for each in NATIVE_FORMATS]


def test_refusals(checkpoint, llama_build, texts, tmp_path):
    folder, short = checkpoint("llama"), save_text(tmp_path / "short.txt", 0, 20)
    assert "There is no file" in export_error(folder, "--calibration", tmp_path / "absent.txt")
    assert "Give at least 512" in export_error(folder, "--calibration", short)
    assert "nothing to calibrate" in export_error(folder, "--calibration=auto", "--quantization=none")
    assert "nothing to calibrate" in export_error(folder, "--calibration=auto", "--random-weights")
    assert "Leave it or --quantization out" in export_error(folder, "--bits=5", "--quantization=int4")
    assert "needs at least 2.95" in export_error(folder, "--bits=2")
    assert "built with calibration builtin" in ingot_error("generate", llama_build, "Hi", "--calibration", texts[0])
    assert "built with bits None" in ingot_error("generate", llama_build, "Hi", "--bits=4")
    assert "--reference" in ingot_error("perplexity", llama_build, texts[1])
    assert "401 tokens" in ingot_error("perplexity", llama_build, texts[1], "--reference", checkpoint("odd"))
    assert "a smaller --context" in ingot_error("perplexity", folder, short)
    assert "There is no file" in ingot_error("perplexity", folder, tmp_path)
