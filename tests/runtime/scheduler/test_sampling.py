"""Sampling against transformers' logits processors."""

import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from runtime import IngotError, Sampling
from runtime.scheduler.sampling import Sampler, SamplingParams, reject_outside_nucleus


def probabilities(sampler, logits):
    weights, _, nucleus, tokens = sampler.weights(logits)
    kept = weights * [reject_outside_nucleus(weights, token, nucleus) is None for token in range(len(weights))]
    return np.bincount(np.arange(len(logits)) if tokens is None else tokens, kept, len(logits)) / kept.sum()


@given(
    seed=st.integers(0, 2**31),
    temperature=st.floats(0.1, 2),
    top_k=st.integers(0, 300),
    top_p=st.just(1.0) | st.floats(0, 0.99),
    min_p=st.just(0.0) | st.floats(0, 0.9),
    repetition_penalty=st.floats(0.5, 2),
)
def test_same_distribution_as_transformers(seed, **settings):
    logits, prompt = np.random.default_rng(seed).normal(0, 3, 200).astype(np.float32), [*range(0, 200, 3), 3]
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"]),
        transformers.TemperatureLogitsWarper(settings["temperature"]),
        transformers.TopKLogitsWarper(settings["top_k"] or 200),
        transformers.TopPLogitsWarper(settings["top_p"]),
        transformers.MinPLogitsWarper(settings["min_p"]),
    ]
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([prompt]), torch.tensor(logits)[None])
    actual = probabilities(Sampler(SamplingParams(**settings), prompt), logits)
    np.testing.assert_allclose(actual, scores.softmax(-1)[0], atol=1e-4)


@pytest.mark.parametrize("top_k", [1, 64, 1024])
def test_top_k_in_a_large_vocabulary(top_k):
    """The best tokens lie in one share of it, and in the part that is left over."""
    logits = np.random.default_rng(top_k).normal(0, 3, 262_208).astype(np.float32)
    logits[[5, 1029, 2053, 262_207]] = 14, 15, 14.5, 15.5
    processors = [transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(0.95)]
    expected = transformers.LogitsProcessorList(processors)(None, torch.tensor(logits)[None]).softmax(-1)[0]
    sampler = Sampler(SamplingParams(1, top_k, 0.95, seed=0), [])
    np.testing.assert_allclose(probabilities(sampler, logits), expected, atol=1e-6)
    assert expected[[sampler.sample(logits) for _ in range(200)]].all()


@pytest.mark.parametrize("top_p", [1, 0.9, 0.3, 0])
def test_samples_follow_the_distribution(top_p):
    """Some likely tokens share a column, and one is in the part left over. The rest hold a third of the weight."""
    logits, sampler = (
        np.random.default_rng(0).normal(-1, 1, 2100).astype(np.float32),
        Sampler(SamplingParams(temperature=1, top_p=top_p, seed=0), []),
    )
    logits[[0, 255, 1024, 1279, 2099]] = 6, 5.5, 6.2, 5, 6.1
    expected = transformers.TopPLogitsWarper(top_p)(None, torch.tensor(logits)[None]).softmax(-1)[0].numpy()
    counts = np.bincount([sampler.sample(logits) for _ in range(20_000)], minlength=2100)
    assert not counts[expected == 0].any()
    np.testing.assert_allclose(counts.cumsum() / 20_000, expected.cumsum(), atol=0.02)


def test_looking_ahead_at_the_noise_tells_the_samples_and_changes_none():
    logits = np.random.default_rng(0).normal(0, 2, (50, 1000)).astype(np.float32)
    seer, blind = (Sampler(SamplingParams(temperature=0.7, top_p=1, seed=5), []) for _ in range(2))
    foreseen = [(row + seer.noise(ahead).of(np.arange(1000))).argmax() for ahead, row in enumerate(logits)]
    assert foreseen == [*map(seer.sample, logits)] == [*map(blind.sample, logits)]


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
    ],
)
def test_openai_penalties_count_only_the_reply(penalty, expected):
    sampler = Sampler(SamplingParams(temperature=0, **penalty), prompt=[0, 0, 0])
    assert [sampler.sample(np.array([3, 2, 0], np.float32)) for _ in expected] == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", "hot"),
        ("top_k", 1.5),
        ("top_p", 1.1),
        ("top_p", "0.5"),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("seed", -1),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(IngotError, match=f"^{name} is .*, but must be"):
        Sampling(**{name: value})
