"""The n-gram proposer, and the choice of how many tokens to draft. A made-up clock stands for the machine."""

import random
from itertools import islice
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import Engine, Sampling
from runtime.executor.step import Step
from runtime.scheduler import scheduler
from runtime.scheduler.speculation import speculator
from runtime.scheduler.speculation.budget import LatencyModel
from runtime.scheduler.speculation.drafter import Drafter
from runtime.scheduler.speculation.ngram import MAX_NGRAM, NgramProposer
from runtime.scheduler.speculation.settings import OFF
from tests.conftest import export, random_tokens
from tests.support.drafting import oracle_drafts, save_head

HOT = Sampling(temperature=2, top_p=1, seed=0)
PROMPT = random_tokens(1)


@given(st.lists(st.lists(st.sampled_from([0, 1, 0xD800, 150_000]), min_size=1, max_size=30), max_size=4))
def test_an_ngram_draft_follows_the_latest_of_the_longest_matches(pieces):
    proposer, text = NgramProposer(), []
    for piece in pieces:
        text += piece
        matches = [
            (length, end)
            for end in range(1, len(text))
            for length in range(1, min(end, MAX_NGRAM) + 1)
            if text[end - length : end] == text[-length:]
        ]
        length, end = max(matches, default=(0, len(text)))
        expected = list(zip((text[end:] * 5)[:5], range(length, length + 5), strict=False))
        assert list(islice(proposer.propose(text), 5)) == expected


def test_latencies_follow_the_level_and_ignore_a_stall():
    latency, noise, shape = LatencyModel(0.15), random.Random(0), {1: 1, 2: 1.1, 3: 1.7, 4: 1.5}
    for call in range(400):
        rows, level = noise.choice(list(shape)), 0.01 if call < 200 else 0.03
        latency.record(rows, level * shape[rows] * noise.uniform(0.97, 1.03) * (20 if call % 50 == 0 else 1))
    assert latency.seconds(1, 4) == pytest.approx([0.03 * each for each in shape.values()], rel=0.08)


def test_a_stall_in_a_sizes_first_timings_does_not_rule_it_out():
    latency = LatencyModel(0.15)
    for rows, seconds in [(1, 1)] * 8 + [(2, 1.1), (2, 2), (2, 2)]:
        latency.record(rows, seconds)
    assert latency.seconds(2)[0] < 1.2


@pytest.fixture(scope="module")
def build(checkpoint, tmp_path_factory):
    return export(checkpoint("llama"), "--draft", save_head(tmp_path_factory.mktemp("head")))


@pytest.fixture(scope="module")
def plain(build):
    return Engine(build).generate(PROMPT, HOT, max_tokens=400, ignore_eos=True, speculation=OFF).finish().token_ids


@pytest.fixture
def timed(build, plain, monkeypatch):
    """Returns speculation's speed over plain decoding's, and the most rows in a step, when a row costs `slope`."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    call, forward = Step.__call__, Drafter.forward
    for module in (scheduler, speculator):
        monkeypatch.setattr(module, "time", clock)

    def run(slope, has_oracle):
        engine, rows = Engine(build), []
        if has_oracle:
            oracle_drafts(monkeypatch, PROMPT + plain, wrong=range(0, 400, 40))

        def slow_call(step, batch):
            rows.append(len(batch.metadata))
            clock.now += 1 + slope * (rows[-1] - 1)
            return call(step, batch)

        def slow_forward(*given):
            clock.now += 0.1
            return forward(*given)

        monkeypatch.setattr(Step, "__call__", slow_call)
        monkeypatch.setattr(Drafter, "forward", slow_forward)
        assert engine.generate(PROMPT, HOT, max_tokens=400, ignore_eos=True).finish().token_ids == plain
        return 400 / clock.now, max(rows)

    return run


@pytest.mark.parametrize("slope", [0.02, 0.2, 1])
def test_drafting_that_does_not_pay_stops(timed, slope):
    assert timed(slope, has_oracle=False)[0] > 0.97


@pytest.mark.parametrize(("slope", "least_gain", "least_rows"), [(0.02, 8, 24), (0.2, 2.6, 8), (1, 0.95, 1)])
def test_trees_grow_as_far_as_rows_are_cheap(timed, slope, least_gain, least_rows):
    gain, rows = timed(slope, has_oracle=True)
    assert gain > least_gain
    assert rows >= least_rows
