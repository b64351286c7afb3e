"""Small models, EAGLE-3 heads and multi-token heads as drafts, each against a reading in transformers' own layers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

from aot.architectures.registry import read_spec
from aot.cache import names
from aot.checkpoint.source import CheckpointSource
from aot.methods.draft import kinds
from runtime import Engine, IngotError, Sampling, Speculation
from runtime.format.batch import Chunk, DraftToken
from runtime.format.builds import check_options
from runtime.format.manifest import Manifest
from runtime.scheduler.speculation.drafter import Drafter
from runtime.scheduler.speculation.settings import OFF
from tests.conftest import EXACT, GREEDY, export, export_error, need_device, random_tokens
from tests.support import tiny
from tests.support.drafting import save_head
from tests.support.layouts import add_further_token_layer
from tests.support.marks import with_slow

TOKENS = random_tokens(12)
ON_GPUS = [("original", "vulkan"), ("original", "vulkan,cpu")]
CHAIN = Speculation(method="eagle", total_token=4, depth=2, top_k=1)
TREE = Speculation(total_token=12, depth=3, top_k=4)
SAMPLED = Sampling(temperature=0.8, top_p=1, seed=3)


def reply(engine, speculation, sampling=GREEDY, prompt=TOKENS, count=41):
    return engine.generate(prompt, sampling, max_tokens=count, ignore_eos=True, speculation=speculation).finish()


def two_levels(engine):
    """The draft's logits after TOKENS, and after a draft token that follows them."""
    engine.logits(TOKENS[:-1])
    drafter = engine.scheduler.speculator.drafter
    chunk, states = drafter.catch_up(Chunk(TOKENS[-1:], range(12), 1), TOKENS)
    first, states = (each.copy() for each in drafter.forward([(chunk, states)]))
    deeper = Chunk((), chunk.slots, 0, draft_tokens=[DraftToken(7, [20])])
    return np.concatenate([first, drafter.forward([(deeper, states)])[0]])


@pytest.mark.parametrize("backend", with_slow(["cpu", "vulkan"], "vulkan"))
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, backend):
    """Even at a temperature, since it has the model's random numbers."""
    need_device(backend)
    engine = Engine(export(checkpoint("llama"), "--draft", checkpoint("llama"), *EXACT, "--backend", backend))
    for sampling in (GREEDY, Sampling(temperature=0.3, top_p=1, seed=3)):
        drafted = reply(engine, CHAIN, sampling)
        assert (drafted.token_ids, drafted.steps) == (reply(engine, OFF, sampling).token_ids, 10)


def test_a_small_model_reads_each_token_once(checkpoint, monkeypatch):
    engine = Engine(export(checkpoint("llama"), "--draft", checkpoint("llama"), *EXACT))
    read, forward = [], Drafter.forward
    monkeypatch.setattr(
        Drafter,
        "forward",
        lambda self, given: read.extend(len(x.tokens) + len(x.draft_tokens) for x, _ in given) or forward(self, given),
    )
    reply(engine, CHAIN)
    assert sum(read) == len(TOKENS) + 39


def test_a_small_model_of_another_family_with_a_pruned_head(checkpoint, monkeypatch, own_cache):
    """Its layers differ in their windows and share keys, and its logits are capped."""
    monkeypatch.setattr(kinds, "_COMMON_TOKENS", 100)
    engine = Engine(export(checkpoint("llama"), "--draft", checkpoint("gemma4_text"), *EXACT))
    with torch.no_grad():
        expected = tiny.random_model("gemma4_text")(torch.tensor([TOKENS[:8]])).logits[0, :, :100]
    logits, _ = engine.scheduler.speculator.drafter.forward([(Chunk(TOKENS[:8], range(8), 8), np.zeros((8, 0)))])
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("window", [None, 24])
def test_a_quantized_draft_changes_no_reply_and_reads_only_its_window(checkpoint, window):
    engine = Engine(export(checkpoint("llama"), "--draft", checkpoint("mistral")), window=window)
    prompt = random_tokens(200)
    for sampling in (GREEDY, SAMPLED):
        expected = reply(engine, OFF, sampling, prompt).token_ids
        assert [reply(engine, way, sampling, prompt).token_ids for way in (TREE, Speculation())] == [expected] * 2
    assert not engine.step.in_draft_cache[10:130].any() or window
    assert engine.scheduler.stats().slots_in_use == 0


def test_a_rows_draft_is_the_default_on_a_cpu(checkpoint, user_map, artifacts, tmp_path, capsys):
    model, small = checkpoint("llama"), checkpoint("mistral")
    rows = {"big": dict(hf_model_name=str(model), draft="small"), "small": dict(hf_model_name=str(small))}
    user_map.write_text(json.dumps(rows | {"orphan": dict(hf_model_name=str(model), draft=str(tmp_path))}))
    usual, without = export("big"), export("big", "--draft=none")
    assert (Manifest.load(usual).draft.row, Manifest.load(without).draft) == ("small", None)
    assert export("big", "--draft=small") == usual
    assert [names.resolve(artifacts, "big:nodraft", {})[0], names.usual_names(artifacts)[usual]] == [
        str(without),
        "big",
    ]
    check_options(usual, {"draft": "small"})
    check_options(without, {"draft": "none"})
    with pytest.raises(IngotError, match="built with draft"):
        check_options(usual, {"draft": "none"})
    assert not Manifest.load(export("big", "--random-weights")).draft
    assert not Manifest.load(export("orphan")).draft
    assert "built without its draft" in capsys.readouterr().err
    assert "no config.json" in export_error("orphan", "--draft=auto")


def test_a_small_model_that_does_not_fit_is_refused(checkpoint, llama_copy):
    assert "recurrent layers" in export_error(checkpoint("llama"), "--draft", checkpoint("qwen3_5_text"))
    tokenizer = json.loads((path := llama_copy / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {name: at if at < 3 else len(vocab) + 2 - at for name, at in vocab.items()}
    path.write_text(json.dumps(tokenizer))
    assert "does not have the vocabulary" in export_error(checkpoint("llama"), "--draft", llama_copy)


def test_an_eagle_head_of_any_depth_is_not_taken_for_a_model(checkpoint, tmp_path):
    model = CheckpointSource.open(str(checkpoint("llama")))
    draft = kinds.open_draft(str(save_head(tmp_path, layers=6)), model, read_spec(model.folder, model.name))
    assert (draft.layout.kind, len(draft.spec.layers)) == (kinds.Kind.EAGLE, 6)


class Eagle3(torch.nn.Module):
    """A head as the paper and vLLM describe it, with the published names."""

    def __init__(self, width, norm_before_residual, norm_before_fc):
        super().__init__()
        torch.manual_seed(0)
        sizes = dict(hidden_size=width, intermediate_size=72, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
        self.config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=400, rope_theta=500.0)
        self.config._attn_implementation = "sdpa"
        self.midlayer, self.norm_before_residual = LlamaDecoderLayer(self.config, 0), norm_before_residual
        for name, rows in dict(q_proj=32, k_proj=16, v_proj=16).items():
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * width, rows, bias=False))
        self.midlayer.hidden_norm, self.norm = LlamaRMSNorm(width), LlamaRMSNorm(width)
        self.input_norm = LlamaRMSNorm(3 * 64) if norm_before_fc else torch.nn.Identity()
        self.fc, self.lm_head = torch.nn.Linear(3 * 64, width, bias=False), torch.nn.Linear(width, 50, bias=False)
        self.embed_tokens = torch.nn.Embedding(400, width)
        self.register_buffer("d2t", torch.randint(7, (50,)).cumsum(0))
        for name, each in self.named_parameters():
            each.data = torch.randn_like(each) * 0.2 + ("norm" in name)

    def forward(self, tokens, x):
        layer = self.midlayer
        normed = layer.hidden_norm(x)
        joined = torch.cat([layer.input_layernorm(self.embed_tokens(torch.tensor([tokens]))), normed], -1)
        angles = LlamaRotaryEmbedding(self.config)(x, torch.arange(len(tokens))[None])
        x = (normed if self.norm_before_residual else x) + layer.self_attn(joined, angles, None)[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    model = tiny.random_model("llama", num_hidden_layers=7)
    return model, tiny.save(model, tmp_path_factory.mktemp("deep"))


def save_eagle3(folder, layout, model):
    """`original` has the model's embedding and the usual layers. The other is as unlike it as published ones are."""
    is_original = layout == "original"
    head = Eagle3(64, False, False) if is_original else Eagle3(40, True, True)
    tensors, config = dict(head.state_dict()), head.config.to_dict()
    if is_original:
        head.embed_tokens = model.model.embed_tokens
        del tensors["embed_tokens.weight"]
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(
            {name.replace("midlayer", "layers.0"): x for name, x in tensors.items()}, folder / "model.safetensors"
        )
        config = dict(speculators_model_type="eagle3", transformer_layer_config=config, target_hidden_size=64)
        config |= dict(norm_before_fc=True, eagle_aux_hidden_state_layer_ids=[2, 3, 4])
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": 50}))
    return head


@pytest.mark.parametrize(
    ("layout", "backend"),
    with_slow([("original", "cpu"), ("speculators", "cpu"), *ON_GPUS], *ON_GPUS),
)
@torch.no_grad()
def test_an_eagle3_head(deep, tmp_path, layout, backend):
    need_device(backend.partition(",")[0])
    model, folder = deep
    head = save_eagle3(tmp_path, layout, model)
    inputs = model(torch.tensor([TOKENS[:-1]]), output_hidden_states=True).hidden_states
    states = head.fc(head.input_norm(torch.cat(inputs[2:5], -1)))
    outputs = head([*TOKENS[1:], 7], torch.cat([states, head(TOKENS[1:], states)[:, -1:]], 1))
    layers = [f"--layers=3,{model.config.num_hidden_layers - 3}"] * ("," in backend)
    engine = Engine(export(folder, "--draft", tmp_path, *EXACT, "--backend", backend, *layers))
    np.testing.assert_allclose(two_levels(engine), head.lm_head(head.norm(outputs))[0, -2:], rtol=0, atol=1e-4)
    assert engine.scheduler.speculator.drafter.token_ids.tolist() == (head.d2t + torch.arange(50)).tolist()
    assert reply(engine, TREE, SAMPLED).token_ids == reply(engine, OFF, SAMPLED).token_ids


def test_sglangs_layers_are_counted_by_their_outputs(deep, tmp_path):
    save_eagle3(tmp_path, "original", deep[0])
    tiny.edit_json(tmp_path / "config.json", eagle_config=dict(eagle_aux_hidden_state_layer_ids=[1, 2, 3]))
    assert Manifest.load(export(deep[1], "--draft", tmp_path, *EXACT)).taps == [2, 3, 4]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(eagle_aux_hidden_state_layer_ids=[2, 16, 29]), "reads layers .* the model has 7"),
        (dict(draft_vocab_size=49), "d2t"),
        (dict(draft_vocab_size="many"), "draft_vocab_size"),
        (dict(target_hidden_size=4096), "hidden_size 4096, but the model has 64"),
    ],
)
def test_an_eagle3_head_that_does_not_fit_is_refused(deep, tmp_path, change, cause):
    save_eagle3(tmp_path, "original", deep[0])
    tiny.edit_json(tmp_path / "config.json", **change)
    assert re.search(cause, export_error(deep[1], "--draft", tmp_path))


@pytest.mark.parametrize("family", with_slow(["qwen3_5_text", "qwen3_next"], "qwen3_next"))
@torch.no_grad()
def test_a_multi_token_head(checkpoint, tmp_path, family):
    model, folder = tiny.random_model(family), shutil.copytree(checkpoint(family), tmp_path / "model")
    own, layer = add_further_token_layer(folder), model.model.layers[1]

    def norm(name, x):
        return torch.rms_norm(x, [64], 1 + own[f"mtp.{name}.weight"], model.config.rms_norm_eps)

    def head(tokens, states):
        embedded = model.model.embed_tokens(torch.tensor([tokens]))
        x = torch.cat([norm("pre_fc_norm_embedding", embedded), norm("pre_fc_norm_hidden", states)], -1)
        angles = model.model.rotary_emb(x, torch.arange(len(tokens))[None])
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        return norm("norm", layer(x @ own["mtp.fc.weight"].T, position_embeddings=angles, attention_mask=mask))

    states = model.model(torch.tensor([TOKENS[:-1]])).last_hidden_state
    outputs = head([*TOKENS[1:], 7], torch.cat([states, head(TOKENS[1:], states)[:, -1:]], 1))
    engine = Engine(export(folder, "--draft=auto", *EXACT))
    np.testing.assert_allclose(two_levels(engine), model.lm_head(outputs)[0, -2:], rtol=0, atol=1e-4)
    assert reply(engine, TREE, SAMPLED).token_ids == reply(engine, OFF, SAMPLED).token_ids


def test_a_multi_token_head_that_is_not_there(checkpoint):
    assert "no multi-token head" in export_error(checkpoint("llama"), "--draft=mtp")
    assert "saved without its multi-token head" in export_error(checkpoint("qwen3_5_text"), "--draft=mtp")
