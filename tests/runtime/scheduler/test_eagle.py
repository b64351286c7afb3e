"""EAGLE heads against the original's files and results."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

from aot.catalog import find_draft, find_row
from aot.methods.draft.head import WEIGHTS_FILE, HeadMetadata
from aot.targets import GPU_BACKENDS
from runtime import EaModel, Engine, IngotError, Speculation
from runtime.format.batch import Chunk
from runtime.scheduler.speculation.speculator import Speculator
from runtime.system.hardware import DRIVERS
from tests.aot.model.test_backends import MARKS
from tests.conftest import EXACT, GREEDY, export, export_error, need_device, random_tokens, shared
from tests.support import tiny
from tests.support.drafting import save_head
from tests.support.tuning import ingot, ingot_error

SIZES = {"default": dict(total_token=59, depth=5, top_k=10), "small": dict(total_token=12, depth=3, top_k=4)}


@pytest.fixture(scope="module")
def originals():
    return shared("fixtures/eagle")


@pytest.fixture(scope="module")
def expected(originals):
    return np.load(originals / "expected.npz")


def engine_of(originals, backend="cpu"):
    need_device(backend)
    return Engine(export(originals / "target", "--draft", originals / "draft", *EXACT, "--backend", backend))


@pytest.mark.parametrize("backend", DRIVERS)
def test_the_originals_states_and_logits(originals, expected, backend):
    engine, count = engine_of(originals, backend), len(expected["input_ids"])
    engine.logits(expected["input_ids"])
    states = engine.step.states[:count]
    np.testing.assert_allclose(states, expected["target_hidden"], rtol=0, atol=1e-4)
    chunk = Chunk(expected["draft_input_ids"].tolist(), range(count), count)
    logits, estimates = engine.scheduler.speculator.drafter.forward([(chunk, states)])
    np.testing.assert_allclose(estimates, expected["draft_hidden"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(logits, expected["draft_logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("backend", DRIVERS)
def test_the_originals_first_tree_and_rounds(originals, expected, monkeypatch, backend, size):
    trees, observe = [], Speculator.observe
    monkeypatch.setattr(
        Speculator, "observe", lambda self, drafts: (trees.extend(drafts.values()), observe(self, drafts))
    )
    rounds, speculation = expected[f"{size}_round_lengths"].tolist(), Speculation(method="eagle", **SIZES[size])
    reply = engine_of(originals, backend).generate(
        expected["input_ids"], GREEDY, max_tokens=sum(rounds) + 8, ignore_eos=True, speculation=speculation
    )
    tokens = reply.finish().token_ids
    assert tokens[: len(expected["greedy"])] == expected["greedy"].tolist()[: len(tokens)]
    assert np.diff([each.start for each in trees]).tolist()[: len(rounds)] == rounds

    first = trees[0].tree
    nodes = [first.root, *(each for each in first.nodes if each in first.rows)]
    assert [each.token for each in nodes] == expected[f"{size}_tree_tokens"].tolist()
    assert [each.depth for each in nodes] == expected[f"{size}_tree_depth"].tolist()
    mask = [[row.path[: len(column.path)] == column.path for column in nodes] for row in nodes]
    assert mask == expected[f"{size}_tree_mask"].astype(bool).tolist()
    leaves = {
        tuple(np.flatnonzero(row)) for row, node in zip(mask, nodes, strict=True) if not first.scheduled_children(node)
    }
    assert leaves == {tuple(each[each >= 0]) for each in expected[f"{size}_tree_paths"]}


def test_the_originals_interface(originals, expected):
    model = EaModel.from_pretrained(
        base_model_path=originals / "target",
        ea_model_path=originals / "draft",
        **SIZES["small"],
        quantization="none",
        precision="f32",
        torch_dtype=torch.float16,
        device_map="auto",
    ).eval()
    prompt, rounds = torch.tensor(expected["input_ids"])[None], [*expected["small_round_lengths"], 1]
    whole = [*expected["input_ids"], *expected["greedy"][: sum(rounds)]]
    ids, count, last_round = model.eagenerate(prompt, max_new_tokens=sum(rounds), log=True)
    assert (ids.dtype, ids.tolist(), count, last_round) == (torch.int64, [whole], sum(rounds), len(rounds) - 1)
    lengths = [each.shape[1] for each in model.ea_generate(prompt, max_new_tokens=sum(rounds))]
    assert np.diff([prompt.shape[1], *lengths]).tolist() == rounds
    assert model.naivegenerate(prompt.numpy(), max_length=len(whole)).tolist() == [whole]
    assert [each[0, -1] for each in model.naive_generate(prompt, max_new_tokens=3)] == expected["greedy"][:3].tolist()
    assert torch.equal(*(each(prompt, 0.8, 0.9, 20.0, 15, seed=3) for each in (model.eagenerate, model.naivegenerate)))
    theirs = transformers.AutoTokenizer.from_pretrained(originals / "target")
    assert model.tokenizer(["a cat"]).input_ids == theirs(["a cat"]).input_ids
    assert model.tokenizer.decode(ids[0], True) == theirs.decode(ids[0], skip_special_tokens=True)
    with pytest.raises(IngotError, match="no option load_in_4bit"):
        EaModel.from_pretrained(originals / "target", originals / "draft", load_in_4bit=True)


def test_the_command(originals, expected):
    prompt = [",".join(map(str, expected["input_ids"])), "--token-ids", "--temperature=0", "--ignore-eos", "--json"]
    build, rounds = (
        export(originals / "target", "--draft", originals / "draft", *EXACT),
        expected["default_round_lengths"],
    )
    for flags, steps in [(["--speculate=off"], sum(rounds)), (["--speculate=eagle", "--total-token=59"], len(rounds))]:
        result = json.loads(ingot("generate", build, *prompt, f"--max-tokens={sum(rounds) + 1}", *flags))
        assert (result["token_ids"][:-1], result["steps"]) == (expected["greedy"][: sum(rounds)].tolist(), steps)
    assert "built with draft draft" in ingot_error("generate", build, "hi", "--draft=owner/other")
    assert "names no draft head" in ingot_error("generate", originals / "target", "hi", "--speculate=eagle")
    assert "total_token is 0" in ingot_error("generate", "nothing/built", "hi", "--total-token=0")


def test_a_head_of_two_layers_with_other_biases_against_transformers(checkpoint, tmp_path):
    """Its widths need padding too, and it drafts only some tokens."""
    target, tokens, vocabulary = tiny.random_model("odd"), random_tokens(12), [400, 7, 30]
    heads = dict(num_attention_heads=5, rope_theta=500.0, rms_norm_eps=1e-3)
    folder = save_head(tmp_path, hidden=50, vocab_size=401, layers=2, bias=False, qkv_bias=True, **heads)
    HeadMetadata(vocabulary).save(folder)
    engine, tensors = Engine(export(checkpoint("odd"), "--draft", folder, *EXACT)), torch.load(folder / WEIGHTS_FILE)
    layers = transformers.Qwen2Model(
        transformers.Qwen2Config(
            hidden_size=50, intermediate_size=72, num_hidden_layers=2, num_key_value_heads=5, vocab_size=1, **heads
        )
    )
    layers.layers[0].input_layernorm = layers.norm = torch.nn.Identity()
    assert layers.load_state_dict(tensors, strict=False) == (["embed_tokens.weight"], ["fc.weight"])
    with torch.no_grad():
        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        joined = torch.cat([target.model.embed_tokens(torch.tensor([tokens[1:]])), states], -1)
        expected = target.lm_head(layers(inputs_embeds=joined @ tensors["fc.weight"].float().T).last_hidden_state)[0]
    engine.logits(tokens[:-1])
    head = engine.scheduler.speculator.drafter
    logits, _ = head.forward([(Chunk(tokens[1:], range(11), 11), engine.step.states[:11])])
    np.testing.assert_allclose(logits, expected[:, vocabulary], rtol=0, atol=1e-4)
    assert head.top_tokens(logits[-1], 10, 5, None)[0][0] == vocabulary[expected[-1, vocabulary].argmax()]


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_head_compiles_for_each_gpu_and_leaves_the_model_alone(checkpoint, tmp_path, backend):
    plain = export(checkpoint("llama"), "--backend", backend)
    folder = export(checkpoint("llama"), "--backend", backend, "--draft", save_head(tmp_path))
    assert MARKS[backend] in (folder / "draft.vmfb").read_bytes()
    assert all((folder / name).samefile(plain / name) for name in ("model.vmfb", "weights.irpa"))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", dict(hidden_size=128), "has hidden_size 128, but the model has 64"),
        ("config.json", dict(vocab_size=32000), "has vocab_size 32000, but the model has 400"),
        ("config.json", dict(speculators_model_type="medusa"), "of the kind 'medusa'"),
        ("config.json", dict(bias=False), "Set bias to true"),
        ("config.json", dict(intermediate_size=64), "Does config.json belong"),
        ("ingot.json", dict(format_version=2), "draft format 2.*Upgrade"),
        ("ingot.json", dict(vocabulary=[1, 400]), "distinct ids below 400"),
        ("ingot.json", dict(vocabulary=[]), "distinct ids below 400"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(checkpoint, tmp_path, file, change, cause):
    HeadMetadata().save(save_head(tmp_path))
    tiny.edit_json(tmp_path / file, **change)
    assert re.search(cause, export_error(checkpoint("llama"), "--draft", tmp_path))


def test_what_is_no_head_is_refused(checkpoint, tmp_path):
    model = checkpoint("llama")
    assert "no config.json" in export_error(model, "--draft", tmp_path)
    assert "no draft 'nothing'" in export_error(model, "--draft=nothing")
    (save_head(tmp_path) / WEIGHTS_FILE).write_bytes(b"cut short")
    assert "damaged" in export_error(model, "--draft", tmp_path)


def test_another_models_head_gets_a_warning_and_a_changed_one_a_new_build(checkpoint, tmp_path, capsys):
    first = export(checkpoint("llama"), "--draft", save_head(tmp_path))
    tensors = torch.load(tmp_path / WEIGHTS_FILE) | {"embed_tokens.weight": torch.randn(400, 64)}
    torch.save(tensors, tmp_path / WEIGHTS_FILE)
    assert "warning" not in capsys.readouterr().err
    assert export(checkpoint("llama"), "--draft", tmp_path) != first
    assert "another model's embedding" in capsys.readouterr().err


def test_a_row_names_its_published_head():
    assert find_draft("auto", find_row("meta-llama/Llama-2-7b-chat-hf")) == "yuhuili/EAGLE-llama2-chat-7B"
    assert find_draft("auto", find_row("smollm2_1.7b")) == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert find_row("TinyPixel/small-llama2").draft is None
