"""Every pair of features, and all at once, against transformers and against plain decoding on the same build."""

from copy import deepcopy
from functools import cache
from itertools import combinations, product, zip_longest

import numpy as np
import pytest
import torch
import transformers

from aot.quant.formats import INT8
from aot.quant.quantize import quantize
from runtime import Engine, Sampling, Speculation
from runtime.scheduler.request import Prompt
from runtime.scheduler.speculation.settings import OFF
from tests.conftest import EXACT, export, need_device, random_tokens
from tests.support import mixing, pruning, tiny, tuning
from tests.support.drafting import oracle_drafts, save_head
from tests.support.rounding import as_built

# A case has one of these, or else a Llama.
FAMILIES = {"mixtral": "mixtral", "windows": "gemma3_text", "experts": "qwen3_moe", "hybrid": "qwen3_5_text"}
OF_BUILDS = ("int4", "tenants", "sparsity")
FEATURES = (*OF_BUILDS, "eviction", "batching", "reuse", "speculation")
SHARED, PROMPT, NEW, WINDOW, SINKS = 18, 22, 24, 32, 4
DENSE_RULES = {"mlp.gate_proj": (0, 0.4), "mlp.up_proj": (0, 0.4), "mlp.down_proj": (0, 0.2)}
RULES = {"llama": DENSE_RULES, "gemma3_text": DENSE_RULES, "qwen3_5_text": DENSE_RULES} | {
    name: {
        f"block_sparse_moe.experts.{expert}.{part}": rule
        for expert in range(1, count)
        for part, rule in {"w1": (0.1, 0.3), "w3": (0, 0.4), "w2": (-0.05, 0.2)}.items()
    }
    for name, count in {"mixtral": 8, "qwen3_moe": 32}.items()
}


def cases():
    """Each new build takes seconds, and on lavapipe far more. The slow pairs also meet in a run with all features."""
    for backend in ("cpu", "vulkan"):
        pairs = [*combinations(FEATURES, 2), *product(FAMILIES, FEATURES)]
        for features in (*pairs, *((name, *FEATURES) for name in FAMILIES)):
            is_all = len(features) > 2
            if backend == "cpu":
                is_slow = not is_all and features[0] in FAMILIES and features[1] in OF_BUILDS
            else:
                is_slow = not (is_all and "mixtral" in features) and features[0] in (*FAMILIES, *OF_BUILDS)
            name = f"{features[0]}+all" if is_all else "+".join(features)
            marks = [pytest.mark.slow] * is_slow
            yield pytest.param(backend, features, id=f"{backend}-{name}", marks=marks)
    for name in FAMILIES:  # In f32, where a split must be exact.
        marks = [pytest.mark.slow] * (name != "mixtral")
        yield pytest.param("vulkan,cpu", (name, *FEATURES[1:]), id=f"split-{name}+all", marks=marks)
    yield pytest.param("vulkan,cpu", ("mixtral", *FEATURES), id="split-mixtral+all+int4", marks=[pytest.mark.slow])


def has_experts(features):
    return bool({*features} & {"mixtral", "experts"})


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base, what a delta leaves of a fine-tune, and the folder of their files."""

    @cache
    def make(name):
        base, folder = tiny.random_model(name), tmp_path_factory.mktemp(name)
        finetune = tuning.tuned(base, 1)
        # Rounding sends a few tokens to another expert, which here would move all later ones.
        if mixing.has_experts(base.model.layers[0]):
            for model in (base, finetune):
                model.model.layers[0].mlp.experts.down_proj.data /= 4
        for each in (table.weight for model in (base, finetune) for table in (model.model.embed_tokens, model.lm_head)):
            each.data = quantize(each.data, INT8).dequantize()
        tuning.save_delta(tiny.save(base, folder / "base"), finetune, folder / "delta")
        pruning.save_thresholds(folder / "thresholds.json", RULES[name], (0, 2) if name == "qwen3_moe" else (0, 1))
        return base, mixing.compressed(base, finetune), folder

    return make


def with_rounded_base(base, finetune, folder, manifest):
    """Both, as the default build has them. A tenant adds its delta to the rounded weights."""
    rounded, finetune = as_built(folder / "base", manifest), deepcopy(finetune)
    for name, each in finetune.named_parameters():
        each.data += rounded.get_parameter(name).data - base.get_parameter(name).data
    return rounded, finetune


def in_a_window(model):
    """A copy in which a token sees the sinks, as from its rank, and the last tokens. A window has only those.

    A hybrid's state sees every token.
    """
    model, rotary = deepcopy(model), model.model.rotary_emb
    turns = rotary.inv_freq if hasattr(rotary, "inv_freq") else rotary.full_attention_inv_freq

    def attend(module, queries, keys, values, _, scaling, sliding_window=None, **__):
        keys, values = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (keys, values))
        rows, columns = (places := torch.arange(keys.shape[2]))[:, None], places
        angles = (WINDOW - 1 - rows).clamp(max=0) * turns
        a, b, rest = queries.tensor_split([len(turns), 2 * len(turns)], -1)
        ranked = torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)
        scores = torch.where(columns < SINKS, ranked @ keys.mT, queries @ keys.mT) * scaling
        is_seen = (columns <= rows) & ((columns < SINKS) | (rows - columns < WINDOW - SINKS))
        if sliding_window:
            scores, is_seen = queries @ keys.mT * scaling, (columns <= rows) & (rows - columns < sliding_window)
        return (scores.where(is_seen, -torch.inf).softmax(-1) @ values).transpose(1, 2), None

    transformers.AttentionInterface.register("in_a_window", attend)
    model.set_attn_implementation("in_a_window")
    return model


def reference_logits(features, model, base, folder, tokens):
    model, thresholds = in_a_window(model) if "eviction" in features else model, folder / "thresholds.json"
    if "sparsity" not in features:
        return torch.tensor(tiny.logits(model, tokens))
    if has_experts(features):
        return torch.tensor(tiny.logits(mixing.sparse(model, base, thresholds, PROMPT)[0], tokens))
    return pruning.pruned_logits(base, thresholds, tokens, PROMPT, model)[0]


def errors(features, model, base, folder, text, scores):
    logits = reference_logits(features, model, base, folder, text[:-1])[PROMPT - 1 :]
    return (logits.log_softmax(1)[range(NEW), text[PROMPT:]] - torch.tensor(scores)).abs()


def open_engine(backend, features, folder):
    options = [*(() if "int4" in features else EXACT), "--backend", backend, *["--tenants=1"] * ("tenants" in features)]
    options += ["--thresholds", folder / "thresholds.json"] * ("sparsity" in features)
    options += ["--draft", save_head(folder / "head")] if len(features) > 2 else []
    if "," in backend:  # The GPU has the first layer, but for any experts.
        count = tiny.CONFIGS[FAMILIES[features[0]]].get("num_hidden_layers", 2)
        options += [f"--layers=1,{count - 1}", *["--experts=cpu"] * has_experts(features)]
    deltas = {"tuned": folder / "delta"} if "tenants" in features else None
    return Engine(export(folder / "base", *options), window=WINDOW if "eviction" in features else None, deltas=deltas)


@pytest.mark.parametrize(("backend", "features"), list(cases()))
def test_together(family, monkeypatch, backend, features):
    need_device(backend.partition(",")[0])
    base, finetune, folder = family(FAMILIES.get(features[0], "llama"))
    engine, tenants = open_engine(backend, features, folder), ["tuned" if "tenants" in features else None, None]
    if "int4" in features:
        base, finetune = with_rounded_base(base, finetune, folder, engine.manifest)
    prompts = [random_tokens(SHARED) + random_tokens(PROMPT - SHARED, seed) for seed in (1, 2)]

    def replies(speculation, reuse):
        options = dict(max_tokens=NEW, ignore_eos=True, speculation=speculation, reuse_prefix=reuse, logprobs=0)
        return [
            engine.reply(
                engine.registry.find(tenant), Prompt(prompt, engine.limits.sinks()), Sampling(seed=0), **options
            )
            for tenant, prompt in zip(tenants, prompts, strict=True)
        ]

    def read(together):
        """The log-probability of each one's tokens."""
        scores = [{} for _ in together]
        for _ in zip_longest(*(each.pieces() for each in together)):
            for reply, own in zip(together, scores, strict=True):
                if reply.progress and reply.progress.logprob:
                    own[len(reply.token_ids)] = reply.progress.logprob.logprob
        return [list(each.values()) for each in scores]

    plain = replies(OFF, reuse=False)
    plain_scores = [read([each])[0] for each in plain]
    texts = [prompt + each.token_ids for prompt, each in zip(prompts, plain, strict=True)]
    oracle_drafts(monkeypatch, *texts, wrong=[PROMPT + 3, WINDOW + 2])
    for tenant in tenants:  # Evicted texts are not shared, so the start is read once more.
        engine.generate(prompts[0][:SHARED], max_tokens=1, tenant=tenant).finish()
    tested = replies(Speculation(total_token=5) if "speculation" in features else OFF, "reuse" in features)
    steps = engine.scheduler.steps
    scores = read(tested) if "batching" in features else [read([each])[0] for each in tested]

    assert [each.token_ids for each in tested] == [each.token_ids for each in plain]
    np.testing.assert_allclose(scores, plain_scores, rtol=0, atol=0 if backend == "cpu" else 2e-3)
    for tenant, text, own in zip(tenants, texts, scores, strict=True):
        models = (finetune if tenant else base, base)
        found = errors(features, *models, folder, text, own)
        assert found.median() < 0.1 if "int4" in features else found.max() < 2e-4
        for each in {*features} & {"sparsity", "eviction"}:
            assert found.median() < errors({*features} - {each}, *models, folder, text, own).median()
    routers = [name for name in engine.manifest.parameters if ".router." in name]
    experts = len(base.model.layers[0].mlp.experts.down_proj) if routers else 0
    took_effect = {
        "int4": engine.manifest.is_mix,
        "tenants": bool(engine.tenants),
        "sparsity": all(each.sparsity and min(each.sparsity.kinds.values()) > 0.05 for each in tested),
        "mixtral": experts == 8,
        "experts": experts == 32,
        "windows": engine.limits.layer_window == 8,
        "hybrid": bool(engine.scheduler.recurrent),
        "eviction": all(each.evicted_tokens > 8 for each in tested),
        "batching": engine.scheduler.steps - steps < sum(each.steps + 1 for each in tested),
        "reuse": all(each.cached_tokens >= SHARED for each in tested),
        "speculation": all(each.steps < NEW / 2 for each in tested),
    }
    assert {name for name, did in took_effect.items() if did} == {*features}
