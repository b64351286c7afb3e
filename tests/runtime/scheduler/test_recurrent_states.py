"""A hybrid's state cannot be rewound. Snapshots keep reuse cheap, and no lack of them changes a reply."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import Engine, Sampling, Speculation
from runtime.engine.conversation import Conversation
from runtime.executor.step import Step
from runtime.format.batch import Batch, Chunk, DraftToken
from runtime.format.manifest import Transition
from runtime.scheduler import cache_sizes, recurrent_states
from runtime.scheduler.request import Prompt
from runtime.scheduler.speculation.settings import OFF
from runtime.system.errors import IngotError
from tests.conftest import EXACT, GREEDY, export, generate_ids, random_tokens
from tests.support import tiny
from tests.support.drafting import save_head
from tests.support.staggering import REQUESTS, SCRIPTS, Staggered

END = 2  # The token that ends a message.


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    model = tiny.random_model("qwen3_5_text", max_position_embeddings=16384)
    return model, tiny.save(model, tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def build(hybrid):
    return export(hybrid[1], *EXACT)


def read(engine, tokens, scope=None, **fields):
    """How many of a prompt's tokens were computed, and the reply."""
    options = dict(max_tokens=12, ignore_eos=True, speculation=OFF, scope=scope)
    reply = engine.reply(engine.registry.base, Prompt(tokens, engine.limits.sinks(), **fields), GREEDY, **options)
    return len(tokens) - reply.finish().cached_tokens, reply.token_ids


def test_transitions():
    tree = [DraftToken(0, path) for path in ([20], [21], [20, 22])]
    chunks = [Chunk([0] * 4, range(4), 1), Chunk([0], [8, 9, 10], 1, sinks=1, evicted=7, draft_tokens=tree)]
    table = Batch.causal(chunks, 8).with_states({1: 5, 3: 6, 9: 0, 10: 1, 20: 2, 21: 3, 22: 4}).transitions
    assert dict(zip(Transition, table.T.tolist(), strict=True)) == {
        Transition.SOURCE: [-1, 5, 5, 6, 0, 1, 1, 2],
        Transition.TARGET: [5, 5, 6, 6, 1, 2, 3, 4],
        Transition.LOADS: [1, 0, 0, 0, 1, 0, 1, 1],
        Transition.STORES: [0, 1, 0, 1, 1, 1, 1, 1],
        Transition.RUN_LENGTH: [4, 0, 0, 0, 4, 0, 0, 0],
    }


def test_a_row_outside_the_pool_never_reaches_the_kernels(build):
    engine, batch = Engine(build), Batch.causal([Chunk([5], [0], 1)])
    for bad in (batch, batch.with_states({0: engine.limits.recurrent_states}), batch.with_states({0: -1})):
        with pytest.raises(ValueError, match="transition"):
            engine.step(bad)


def test_logits_are_the_same_to_the_bit_however_a_text_is_chunked(hybrid, build):
    engine, tokens = Engine(build), random_tokens(600)
    whole, sequence, scheduler = engine.logits(tokens), engine.scheduler.new_sequence(), engine.scheduler
    pieces = [scheduler.prefill(sequence, each.tolist(), len(each)) for each in np.split(tokens, [1, 2, 5, 6, 77, 599])]
    assert np.array_equal(np.concatenate(pieces), whole)
    np.testing.assert_allclose(whole, tiny.logits(hybrid[0], tokens), rtol=0, atol=1e-4)


@pytest.mark.parametrize("running", [7, 64])
def test_what_follows_8000_tokens_reads_little(build, monkeypatch, running):
    """With room for 7 requests there are 10 snapshots, as on a GPU of 8 GB."""
    monkeypatch.setattr(cache_sizes, "MAX_RUNNING", running)
    engine, history, more = Engine(build), random_tokens(8000), random_tokens(50, 1)
    count, reply = read(engine, history)
    assert count == 8000
    assert read(engine, history) == (1, reply)
    assert read(engine, history + reply + more)[0] == 51
    assert read(engine, history + more)[0] == 51
    count, edited = read(engine, history[:-50] + more)
    assert count < 400
    assert edited == generate_ids(Engine(build), history[:-50] + more, count=12)
    assert engine.scheduler.recurrent.pool.num_used <= 3 * running // 2 + 2


def test_an_edit_reads_from_its_message_and_a_dropped_thought_from_its_marks(build):
    engine, messages = Engine(build), [[*random_tokens(100, seed), END] for seed in range(7)]
    prompt = [token for each in messages for token in each] + [7, 8, 9, 10]
    read(engine, prompt, thought_marks=2)
    assert read(engine, prompt[:-2] + random_tokens(30, 9))[0] == 30
    for kept in (6, 3, 1):
        edited = prompt[: 101 * kept + 20] + random_tokens(10, kept)
        assert read(engine, edited) == (30, generate_ids(Engine(build), edited, count=12))


def test_a_long_thought_does_not_crowd_out_its_prompts_snapshot(build, monkeypatch):
    monkeypatch.setattr(cache_sizes, "MAX_RUNNING", 4)
    monkeypatch.setattr(recurrent_states, "SNAPSHOT_INTERVAL", 16)
    engine, prompt = Engine(build), random_tokens(400)
    question = Prompt(prompt, 0, thought_marks=2)
    engine.reply(engine.registry.base, question, GREEDY, max_tokens=1000, ignore_eos=True).finish()
    assert read(engine, prompt[:-2] + random_tokens(30, 9))[0] == 30


def test_a_servers_client_finds_a_snapshot_at_the_last_whole_block_of_a_message(build):
    engine, prompt = Engine(build), [token for seed in range(4) for token in (*random_tokens(100, seed), END)]
    read(engine, prompt, "a")
    assert read(engine, prompt[:205] + random_tokens(10, 9), "a")[0] == 215 - 192
    assert [read(engine, prompt, scope)[0] for scope in "ab"] == [1, 404]


def test_a_shared_document_is_cached_exactly_from_its_third_use(build):
    engine, document = Engine(build), random_tokens(200)
    assert [read(engine, document + random_tokens(40, seed))[0] for seed in (1, 2, 3)] == [240, 240, 40]


def test_choices_prefill_their_prompt_once(build, calls):
    engine, prompt = Engine(build), random_tokens(300)
    calls.clear()
    replies = [engine.generate(prompt, Sampling(seed=seed), max_tokens=3, ignore_eos=True) for seed in range(4)]
    list(zip(*(each.pieces() for each in replies), strict=False))
    assert sum(calls) < 320


def test_an_idle_chat_outlasts_another_long_prompt(build, monkeypatch):
    monkeypatch.setattr(cache_sizes, "MAX_RUNNING", 4)
    engine, prompt = Engine(build), random_tokens(2000)
    read(engine, prompt)
    read(engine, random_tokens(6000, 1))
    assert read(engine, prompt + random_tokens(50, 2))[0] == 51


def test_a_conversation_reads_only_its_turns_within_the_window_and_beyond(build):
    chat = Conversation(Engine(build, window=200))
    for turn in range(12):
        reply = chat.say(f"Message {turn}", GREEDY, max_tokens=10, ignore_eos=True).finish()
        assert reply.prompt_tokens - reply.cached_tokens < 50
        again = chat.say(f"Message {turn}", GREEDY, turn=turn, max_tokens=10, ignore_eos=True).finish()
        assert again.prompt_tokens - again.cached_tokens == 1
        assert reply.evicted_tokens or again.token_ids == reply.token_ids
    assert reply.evicted_tokens > 100
    reopened = Conversation(Engine(build, window=200), turns=chat.turns)
    assert len(reopened.say("More", GREEDY, max_tokens=10, ignore_eos=True).finish().token_ids) == 10


def test_a_step_that_fails_after_it_has_run_spoils_no_state(build, monkeypatch):
    engine, prompts, call = Engine(build, speculation=OFF), [random_tokens(9, seed) for seed in (1, 2)], Step.__call__
    expected = [generate_ids(Engine(build), each) for each in prompts]

    def failing(step, batch):
        logits = call(step, batch)
        if len(logits) > 1:
            raise IngotError("It overflowed.")
        return logits

    monkeypatch.setattr(Step, "__call__", failing)
    replies = [engine.generate(each, GREEDY, max_tokens=20, ignore_eos=True) for each in prompts]
    list(zip(*(each.pieces() for each in replies), strict=False))
    assert [each.finish().token_ids for each in replies] == expected


def test_a_draft_heads_tree_changes_no_token(hybrid, build, tmp_path):
    engine = Engine(export(hybrid[1], *EXACT, "--draft", save_head(tmp_path)))
    options = dict(max_tokens=30, ignore_eos=True, speculation=Speculation(method="eagle", total_token=60, top_k=32))
    reply = engine.generate([5, 6], Sampling(seed=1), **options).finish()
    assert reply.token_ids == generate_ids(Engine(build), [5, 6], Sampling(seed=1), 30)
    assert engine.scheduler.accepted_drafts


@pytest.fixture(scope="module")
def staggered(build):
    return Staggered(build)


@settings(max_examples=100)
@given(st.sampled_from([None, 8, 40]), st.sampled_from([1, 2, 4]), st.sampled_from([110, 1000]), REQUESTS, SCRIPTS)
def test_no_lack_of_states_or_slots_changes_a_token(build, staggered, window, running, slots, asked, script):
    expected = staggered.expected(asked, window)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_sizes, "MAX_RUNNING", running)
        patch.setattr(recurrent_states, "SNAPSHOT_INTERVAL", 7)
        engine = Engine(build, window=window, cache_slots=slots, speculation=Speculation(total_token=4))
        staggered.check(engine, patch, expected, script)
