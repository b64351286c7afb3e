"""Builds with thresholds: against SCAP's own files and transformers, and beside every other feature."""

import json
import re

import numpy as np
import pytest

from aot.architectures.registry import read_spec
from aot.methods.sparse.thresholds import ThresholdsFile
from runtime import Engine, IngotError, LanguageModel
from runtime.scheduler.speculation.settings import OFF
from runtime.system.hardware import DRIVERS
from tests.conftest import EXACT, GREEDY, export, export_error, generate_ids, need_device, random_tokens, shared
from tests.runtime.scheduler.test_speculation import SAMPLED, WAYS, answer, begin, outcomes
from tests.support import tiny, tuning
from tests.support.drafting import oracle_drafts, save_head
from tests.support.exporters import home_of
from tests.support.marks import with_slow
from tests.support.pruning import pruned_logits, save_thresholds
from ui.chat import status

USUAL = {"mlp.gate_proj": (0, 0.4), "mlp.up_proj": (0, 0.4), "mlp.down_proj": (0, 0.2)}
UP = "model.layers.0.mlp.up_proj"


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def thresholds(tmp_path_factory):
    return save_thresholds(tmp_path_factory.mktemp("thresholds") / "usual.json", USUAL)


@pytest.fixture(scope="module")
def build(checkpoint, thresholds, tmp_path_factory):
    return export(
        checkpoint("llama"), "--thresholds", thresholds, "--draft", save_head(tmp_path_factory.mktemp("head"))
    )


@pytest.mark.parametrize("backend", with_slow(DRIVERS, "vulkan"))
@pytest.mark.parametrize("name", ["zero", "centered"])
def test_the_originals_files(name, backend):
    need_device(backend)
    folder = shared("fixtures/scap")
    expected, file = np.load(folder / "expected.npz"), folder / name / "calibrated_thresholds.json"
    engine = Engine(export(folder / "base", *EXACT, "--thresholds", file, "--backend", backend))
    prompt, greedy, steps = expected["input_ids"].tolist(), expected[f"{name}_greedy"].tolist(), f"{name}_step_logits"

    close(engine.logits(prompt), expected["dense_logits"])
    close(engine.logits(prompt, generated=len(prompt)), expected[f"{name}_all_sparse_logits"])
    close(engine.logits(prompt + greedy[:-1], generated=len(greedy) - 1)[-len(greedy) :], expected[steps])
    sequence = engine.scheduler.new_sequence()
    rows = [engine.scheduler.prefill(sequence, prompt, 1)]
    rows += [engine.scheduler.prefill(sequence, [token], 1, generated=1) for token in greedy[:-1]]
    close(np.concatenate(rows), expected[steps])
    assert generate_ids(engine, prompt, count=len(greedy)) == greedy != expected["dense_greedy"].tolist()


@pytest.mark.parametrize(("model", "config"), [("Llama-2-7b-hf", "Llama-2-7b"), ("Mistral-7B-v0.1", "Mistral-7B-v0.1")])
def test_intels_published_files_fit_their_models(model, config):
    file = ThresholdsFile.read(shared(f"fixtures/scap/published/{model}"))
    file.check(config := read_spec(shared(f"data/configs/{config}")), model)
    assert (len(file.rules), len(file.by_linear(config))) == (96, 64)


@pytest.mark.parametrize("backend", with_slow(DRIVERS, "vulkan"))
def test_every_kind_of_projection_with_odd_widths_biases_and_a_tenant(backend, tmp_path):
    need_device(backend)
    model = tiny.random_model("odd", attention_bias=True, num_hidden_layers=1)
    rules = {"self_attn.q_proj": (0.1, 0.3), "self_attn.v_proj": (0, 0.5), "self_attn.o_proj": (-0.05, 0.2)}
    rules |= {"mlp.gate_proj": (0.2, 0.3), "mlp.up_proj": (0, 0.6), "mlp.down_proj": (0.01, 0.1)}
    base, file = tiny.save(model, tmp_path / "base"), save_thresholds(tmp_path / "all.json", rules, layers=[0])
    finetune = tuning.tuned(model, 1)
    deltas = {"tuned": tuning.save_delta(base, finetune, tmp_path / "delta")}
    engine = Engine(export(base, *EXACT, "--thresholds", file, "--tenants=1", "--backend", backend), deltas=deltas)
    for tenant, weights in [(None, None), ("tuned", tuning.compressed(model, finetune))]:
        prompt = random_tokens(7)
        reply = engine.generate(prompt, GREEDY, max_tokens=12, ignore_eos=True, tenant=tenant).finish()
        expected, shares = pruned_logits(model, file, tokens := prompt + reply.token_ids[:-1], len(prompt), weights)
        close(engine.logits(tokens, tenant=tenant, generated=11), expected)
        assert reply.token_ids == expected[-12:].argmax(1).tolist()
        assert reply.sparsity.kinds == pytest.approx(shares)
        sizes = {"q": 50 * 50, "v": 10 * 50, "o": 50 * 50, "gate": 77 * 50, "up": 77 * 50, "down": 50 * 77}
        assert reply.sparsity.overall == pytest.approx(
            np.average([shares[each] for each in sizes], weights=[*sizes.values()])
        )


def test_a_prompt_is_dense_even_of_one_token(build, llama_build):
    sparse, dense = Engine(build), Engine(llama_build)
    for prompt in ([7], random_tokens(40)):
        np.testing.assert_array_equal(sparse.logits(prompt), dense.logits(prompt))
        assert abs(sparse.logits(prompt, generated=1) - dense.logits(prompt))[-1].max() > 0.01
        assert sparse.generate(prompt, max_tokens=1).finish().sparsity is None
    assert dense.generate([7], max_tokens=5).finish().sparsity is None
    with pytest.raises(IngotError, match="from 0 to 1"):
        sparse.logits([7], generated=2)


@pytest.mark.parametrize("window", [None, 16])
def test_speculation_changes_no_bit(build, monkeypatch, window):
    engine = Engine(build, window=window)
    oracle_drafts(monkeypatch, answer(engine, sampling=SAMPLED), wrong=(15, 22))
    expected = outcomes(plain := begin(engine, OFF, sampling=SAMPLED))
    replies = [begin(engine, way, sampling=SAMPLED) for way in WAYS]
    assert outcomes(*replies) == expected * len(WAYS)
    assert engine.scheduler.accepted_drafts > 30
    assert [each.sparsity for each in replies] == [plain.sparsity] * len(WAYS)


def test_sharing_steps_with_prompts_and_being_preempted_change_no_bit(build):
    prompts = [random_tokens(3 + 9 * seed, seed) for seed in range(6)]
    alone, crowded = Engine(build), Engine(build, cache_slots=100)
    expected = [outcomes(begin(alone, OFF, each, SAMPLED, 40))[0] for each in prompts]
    assert outcomes(*(begin(crowded, OFF, each, SAMPLED, 40) for each in prompts)) == expected
    assert crowded.scheduler.preemptions


def test_sharks_run_forward_is_sparse(build):
    model, prompt = LanguageModel(str(build)), random_tokens(9)
    tokens = [model.session.run_initialize(prompt)]
    for _ in range(19):
        tokens.append(model.session.run_forward(tokens[-1]))
    assert [each.item() for each in tokens] == generate_ids(Engine(build), prompt)


def test_the_front_ends_report_the_sparsity(build, llama_build):
    sizes = ("--prompt-tokens=8", "--new-tokens=8")
    reached = json.loads(tuning.ingot("bench", build, *sizes, "--json"))["sparsity"]
    assert list(reached["kinds"]) == ["gate", "up", "down"]
    assert 0.2 < reached["overall"] < 0.6
    assert f"sparsity reached: {reached['overall']:.1%} (gate " in tuning.ingot("bench", build, *sizes)
    assert "sparsity" not in tuning.ingot("bench", llama_build, *sizes, "--json")
    reply = Engine(build).generate([7], max_tokens=9, ignore_eos=True).finish()
    assert f"sparsity {reply.sparsity.overall:.0%}" in status.speed(reply)


def test_other_thresholds_need_no_new_weights_or_module(build, checkpoint, thresholds, tmp_path, monkeypatch):
    for stage in ("write_weights", "trace", "compile_module"):
        monkeypatch.setattr(home_of(stage), stage, lambda *_, stage=stage: pytest.fail(f"{stage} ran"))
    file = save_thresholds(tmp_path / "calibrated_thresholds.json", dict.fromkeys(USUAL, (0, -0.0)))
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1).replace("\n", "\r\n\r\n"), encoding="utf-8-sig")
    engine, tokens = Engine(export(checkpoint("llama"), "--thresholds", tmp_path)), random_tokens(9)
    np.testing.assert_array_equal(engine.logits(tokens, generated=9), engine.logits(tokens))

    tuning.ingot("generate", build, "Hi", "--max-tokens=1", "--thresholds", thresholds)
    assert "There is no file" in export_error(checkpoint("llama"), "--thresholds", tmp_path / "missing.json")
    assert "was not built with the thresholds" in tuning.ingot_error("generate", build, "Hi", "--thresholds", file)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('{"model.layers.2.mlp.up_proj": {"mode": 0, "threshold": 1}}', "names 'model.layers.2.mlp.up_proj', which"),
        ('{"lm_head": {"mode": 0, "threshold": 1}}', "names 'lm_head', which"),
        *(
            (f'{{"{UP}": {{"mode": 0, "threshold": {value}}}}}', f"'{UP}'].threshold is")
            for value in ("-0.1", "NaN", "Infinity", "1e999", "1e39", '"0.1"', "true", "null", "1" + "0" * 400)
        ),
        (f'{{"{UP}": {{"mode": NaN, "threshold": 1}}}}', f"'{UP}'].mode is nan"),
        (f'{{"{UP}": {{"mode": 0}}}}', f"'{UP}'].threshold is missing"),
        (f'{{"{UP}": 0.5}}', f"'{UP}'] is 0.5, but must be an object"),
        (f'{{"{UP}": {{"mode": 0, "threshold": 1, "hook_type": "post_hook"}}}}', "only inputs"),
        (f'{{"{UP}": {{"mode": 0, "threshold": 1, "module_name": "x"}}}}', "of another layer"),
        (f'{{"{UP}": {{}}, "{UP}": {{}}}}', f"'{UP}' twice"),
        ('{"format_version": 2, "layers": []}', "Upgrade Ingot"),
        *((each, "at least one layer") for each in ("{}", "[1]", '{"format_version": 1}')),
        *((each, "not valid JSON") for each in ("", '{"a":', "[" * 100_000)),
        ("1" * 5000, "thousands of digits"),
    ],
    ids=lambda each: re.sub(r"\W+", "-", each[-40:]),
)
def test_a_bad_file_is_refused_by_name(checkpoint, tmp_path, text, advice):
    (file := tmp_path / "bad.json").write_text(text)
    message = export_error(checkpoint("llama"), "--thresholds", file)
    assert advice in message
    assert str(file) in message


def test_int4_with_a_tenant_reads_a_prompt_as_the_dense_build_does(one_layer, tmp_path):
    model, base = one_layer
    deltas = {"tuned": tuning.save_delta(base, tuning.tuned(model, 1), tmp_path / "delta")}
    file, tokens = save_thresholds(tmp_path / "one.json", USUAL, layers=[0]), random_tokens(12)
    sparse, dense = (Engine(export(base, "--tenants=1", *each), deltas=deltas) for each in (["--thresholds", file], []))
    pruned, expected = sparse.logits(tokens, tenant="tuned", generated=4), dense.logits(tokens, tenant="tuned")
    close(pruned[:8], expected[:8])
    assert abs(pruned[8:] - expected[8:]).max() > 0.01
