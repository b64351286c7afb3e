"""Layers with a window keep few slots, and no reply can tell. LongRoPE's texts start again as they grow long."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import Engine, Speculation
from runtime.format.batch import Batch, Chunk, DraftToken
from runtime.format.manifest import Column
from runtime.scheduler import cache_sizes, limits, window_slots
from runtime.scheduler.speculation.settings import OFF
from tests.conftest import EXACT, GREEDY, export, generate_ids, random_tokens
from tests.support import tiny
from tests.support.drafting import oracle_drafts
from tests.support.staggering import REQUESTS, SCRIPTS, Staggered

WINDOW = 8


@pytest.fixture(scope="module")
def build(checkpoint):
    return export(checkpoint("gemma3_text"), *EXACT)


@pytest.fixture(scope="module", autouse=True)
def _little_to_spare():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(window_slots, "_SPARE", 4)
        patch.setattr(window_slots, "_SLACK", 2)
        yield


def read_by(batch):
    spans = batch.metadata[:, Column.START : Column.SINKS].reshape(-1, 2, 2).tolist()
    return [[slot for start, length in each for slot in batch.read_slots[start : start + length]] for each in spans]


def test_a_window_is_the_last_of_what_a_token_reads_but_for_the_sinks():
    drafts = [DraftToken(0, path) for path in ([50], [50, 51, 52, 53])]
    chunks = [Chunk([0] * 4, range(4), 1), Chunk([0], range(10, 18), 1, sinks=2, evicted=5, draft_tokens=drafts)]
    batch = Batch.causal(chunks, 8).with_window(3).windowed
    assert read_by(batch) == [[0], [0, 1], [0, 1, 2], [1, 2, 3], [15, 16, 17], [16, 17, 50], [51, 52, 53]]
    assert read_by(Batch.causal(chunks, 8).with_window(7).windowed)[4] == [*range(12, 18)]


@pytest.mark.parametrize("name", ["gemma3_text", "mistral"])
def test_a_long_reply_holds_only_its_window(checkpoint, name):
    engine = Engine(export(checkpoint(name), *EXACT))
    prompt, pool = random_tokens(5), engine.scheduler.windows.pool
    new = generate_ids(engine, prompt, count=400)
    assert new == tiny.reference_logits(checkpoint(name), prompt + new[:-1])[4:].argmax(1).tolist()
    assert max(pool.allocate(1)) < 100, "so few were ever written"


def test_a_follow_up_and_a_retry_are_cached_and_an_older_prefix_from_its_second_use(build):
    engine, prompt = Engine(build), random_tokens(200)

    def cached(tokens):
        reply = engine.generate(tokens, GREEDY, max_tokens=30, ignore_eos=True, speculation=OFF).finish()
        assert reply.token_ids == generate_ids(Engine(build), tokens, count=30)
        return reply.cached_tokens, reply.token_ids

    _, answer = cached(prompt)
    assert cached(prompt)[0] == 199
    assert cached([*prompt, *answer, 7])[0] == 229
    assert [cached(prompt[:100] + random_tokens(60, seed))[0] for seed in (1, 2)] == [0, 100]


@pytest.fixture(scope="module")
def staggered(build):
    return Staggered(build)


@settings(max_examples=50)
@given(st.sampled_from([None, 8, 10, 40]), REQUESTS, SCRIPTS)
def test_no_lack_of_window_slots_changes_a_token(build, staggered, window, asked, script):
    """They have room for two requests, so one that stands still loses its own."""
    expected = staggered.expected(asked, window)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in dict(MAX_RUNNING=2, MAX_WINDOWED_DRAFTS=3, PREFILL_CHUNK=8, CPU_MIXED_CHUNK=8).items():
            for module in (each for each in (limits, cache_sizes) if hasattr(each, name)):
                patch.setattr(module, name, value)
        patch.setattr("runtime.scheduler.scheduler.PREFILL_CHUNK", 8)
        engine = Engine(build, window=window, speculation=Speculation(total_token=4))
        assert window == WINDOW or engine.limits.window_capacity == 2 * WINDOW + 8 + 3
        staggered.check(engine, patch, expected, script)


def test_a_window_of_ours_that_is_shorter_than_the_models_applies_to_every_layer(checkpoint, tmp_path):
    folder = tiny.save(tiny.random_model("gemma3_text", sliding_window=20), tmp_path)
    wide = tiny.save(tiny.random_model("gemma3_text", sliding_window=500), tmp_path / "wide")
    first, second = (generate_ids(Engine(export(each, *EXACT), window=16), [5, 6], count=60) for each in (folder, wide))
    assert first == second


@pytest.mark.parametrize("speculates", [False, True])
def test_longrope_changes_frequencies_as_transformers_does(checkpoint, monkeypatch, speculates):
    """Past 32 tokens, every token of a text takes the long ones, so no shorter text shares its keys."""
    model, tokens = tiny.random_model("phi4_mini"), random_tokens(25)
    for _ in range(16):
        tokens.append(int(tiny.next_logits(model, tokens).argmax()))
    oracle_drafts(monkeypatch, tokens)
    engine = Engine(
        export(checkpoint("phi4_mini"), *EXACT), speculation=Speculation(total_token=6) if speculates else OFF
    )
    for length in (25, 36, 20 + 8):
        assert generate_ids(engine, tokens[:length], count=len(tokens) - length) == tokens[length:]
    for length in (32, 33):
        np.testing.assert_allclose(engine.logits(tokens[:length]), tiny.logits(model, tokens[:length]), atol=1e-4)
