"""`--kv-cache int8`. `kernels/test_long_context_kernels.py` has its kernels, and `test_smollm.py` its KL."""

import numpy as np
import pytest
import torch

from runtime import Engine, Sampling, Speculation
from runtime.format.manifest import Manifest
from runtime.scheduler.speculation.settings import OFF
from tests.aot.architectures.test_features import usually
from tests.conftest import EXACT, export, export_error, need_device, random_tokens
from tests.support import tiny, tuning
from tests.support.drafting import oracle_drafts

INT8 = (*EXACT, "--kv-cache=int8")
TOKENS = random_tokens(70)
BACKENDS = ["cpu", "vulkan"]


def error(engine, model):
    expected = tiny.logits(model, TOKENS)
    return np.median(np.abs(engine.logits(TOKENS) - expected)) / expected.std()


@pytest.mark.parametrize("name", usually("llama", of=[each for each in tiny.CONFIGS if each != "odd"]))
def test_it_is_near_transformers(checkpoint, name):
    assert 1e-4 < error(Engine(export(checkpoint(name), *INT8)), tiny.random_model(name)) < 0.02


@pytest.mark.parametrize("backend", BACKENDS)
def test_channels_of_keys_that_are_far_larger_cost_nothing(checkpoint, tmp_path, backend):
    """Queries shrink by as much, so the model is the same."""
    need_device(backend)
    model, factors = tiny.random_model("llama"), torch.ones(16, 1)
    factors[[3, 11]], factors[[6, 14]] = 100, 30
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.data *= factors.repeat(2, 1)
        layer.self_attn.q_proj.weight.data /= factors.repeat(4, 1)
    plain, skewed = (
        export(each, *INT8, "--backend", backend) for each in (checkpoint("llama"), tiny.save(model, tmp_path))
    )
    assert Manifest.load(skewed).target != "portable", "the fast kernels must pass their known answer"
    assert error(Engine(skewed), model) < 1.2 * error(Engine(plain), model) < 0.02


@pytest.mark.parametrize("backend", BACKENDS)
def test_reuse_and_speculation_change_no_token_behind_a_window(checkpoint, monkeypatch, backend):
    need_device(backend)
    engine, prompt = Engine(export(checkpoint("llama"), *INT8, "--backend", backend), window=32), TOKENS[:20]

    def reply(count=40, **options):
        return engine.generate(prompt, Sampling(seed=0), max_tokens=count, ignore_eos=True, **options).finish()

    plain = reply(speculation=OFF)
    reply(1)
    oracle_drafts(monkeypatch, prompt + plain.token_ids, wrong=[25, 40])
    fast = reply(speculation=Speculation(total_token=5))
    assert fast.token_ids == plain.token_ids
    assert (fast.cached_tokens, fast.evicted_tokens > 20, fast.steps < 20) == (19, True, True)


def test_it_shares_the_weights_and_takes_about_half_the_room(checkpoint):
    usual, small = (export(checkpoint("llama"), *EXACT, f"--kv-cache={each}") for each in ("auto", "int8"))
    assert (usual / "weights.irpa").samefile(small / "weights.irpa")
    assert Manifest.load(small).slot_bytes == 2 * 2 * 2 * (16 + 4)
    assert "int8 cache" in Manifest.load(small).label
    assert "built with kv_cache f32" in tuning.ingot_error("generate", usual, "Hi", "--kv-cache=int8")


def test_heads_that_are_no_whole_words_are_refused(checkpoint):
    assert "Leave --kv-cache out" in export_error(checkpoint("odd"), "--kv-cache=int8")
