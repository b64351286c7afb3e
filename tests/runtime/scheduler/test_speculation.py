"""Whatever is drafted, a reply has the tokens and the logits of plain decoding."""

from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np
import pytest

from runtime import Engine, IngotError, Sampling, Speculation
from runtime.engine.conversation import Conversation
from runtime.executor.step import Step
from runtime.format.manifest import Column
from runtime.scheduler.request import Prompt
from runtime.scheduler.speculation.drafter import Drafter
from runtime.scheduler.speculation.settings import OFF
from runtime.scheduler.speculation.speculator import Speculator
from runtime.system.hardware import DRIVERS
from tests.conftest import EXACT, GREEDY, PARROT_TEXT, export, need_device, random_tokens
from tests.support import tiny, tuning
from tests.support.drafting import oracle_drafts, save_head

CHAIN = Speculation(method="ngram", total_token=5)
WIDE = Speculation(method="eagle", total_token=70, depth=1, top_k=32)  # So wide that a random head is sometimes right.
WAYS = [CHAIN, WIDE, Speculation(total_token=12, depth=3, top_k=4), Speculation()]
SAMPLED = Sampling(temperature=0.9, top_p=0.9, top_k=50, repetition_penalty=1.2, frequency_penalty=0.3, seed=7)
PROMPT = random_tokens(9)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return save_head(tmp_path_factory.mktemp("bad_head"))


@pytest.fixture(scope="module")
def build(checkpoint, head):
    return export(checkpoint("llama"), "--draft", head)


def begin(engine, speculation, prompt=PROMPT, sampling=GREEDY, count=30, tenant=None, **options):
    prompt, options = Prompt(prompt, engine.limits.sinks()), {"ignore_eos": True, "logprobs": 2} | options
    return engine.reply(
        engine.registry.find(tenant), prompt, sampling, max_tokens=count, speculation=speculation, **options
    )


def outcomes(*replies):
    """Of replies that run together: each token, with its logprobs and what the cache held."""
    seen = [[] for _ in replies]
    for pieces in zip_longest(*(each.pieces() for each in replies)):
        for piece, reply, held in zip(pieces, replies, seen, strict=True):
            if piece is not None and len(reply.token_ids) > len(held):
                held.append((reply.progress.logprob, reply.progress.held, reply.progress.evicted))
    return [(held, reply.text, reply.finish_reason) for held, reply in zip(seen, replies, strict=True)]


def answer(engine, prompt=PROMPT, sampling=GREEDY, count=30, **options):
    return prompt + begin(engine, OFF, prompt, sampling, count, **options).finish().token_ids


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("options", [EXACT, ()], ids=["f32", "int4"])
def test_every_length_cap_with_good_and_bad_proposers(checkpoint, head, monkeypatch, options, sampling):
    engine = Engine(export(checkpoint("llama"), "--draft", head, *options))
    plain = Engine(export(checkpoint("llama"), *options))
    text = answer(plain, sampling=sampling)
    for cap in range(1, 13):
        expected = outcomes(begin(plain, OFF, sampling=sampling, count=cap))
        for wrong in [(), (12, 13, 17), range(100)]:
            oracle_drafts(monkeypatch, text, wrong=wrong)
            for way in WAYS:
                if way is WIDE and wrong:  # It has no n-grams, so it would do the same again.
                    continue
                before = engine.scheduler.steps
                assert outcomes(reply := begin(engine, way, sampling=sampling, count=cap)) == expected
                assert reply.steps == engine.scheduler.steps - before - 1
                if way is CHAIN and len(wrong) != 3:
                    assert reply.steps == (cap - 1 if wrong else -(-(cap - 1) // 5))
    assert engine.scheduler.stats().slots_in_use == 0


@pytest.mark.parametrize("backend", DRIVERS)
def test_a_tree_gives_plain_decodings_bits_on_each_backend(checkpoint, head, monkeypatch, backend):
    need_device(backend)
    engine = Engine(export(checkpoint("llama"), "--draft", head, "--backend", backend), window=16)
    oracle_drafts(monkeypatch, answer(engine, sampling=SAMPLED), wrong=(15, 22))
    expected = outcomes(begin(engine, OFF, sampling=SAMPLED))
    assert outcomes(*(begin(engine, way, sampling=SAMPLED) for way in WAYS)) == expected * len(WAYS)
    assert engine.scheduler.accepted_drafts > 30


def test_a_stop_token_or_string_inside_a_draft(parrot_build, monkeypatch):
    engine, long = Engine(parrot_build), Speculation(method="ngram", total_token=40)
    prompt = engine.prompts.text("a:")
    oracle_drafts(monkeypatch, answer(engine, prompt, count=40))
    for options, text in [({}, PARROT_TEXT), ({"stop": "<END>"}, "abc")]:
        reply, plain = (begin(engine, way, prompt, count=40, ignore_eos=False, **options) for way in (long, OFF))
        assert outcomes(reply) == outcomes(plain)
        assert (reply.text, reply.finish_reason, reply.steps, reply.token_ids) == (text, "stop", 1, plain.token_ids)
        assert "".join(reply.text[start:stop] for start, stop in reply.drafted_spans) == text[2:]
    assert engine.scheduler.stats().slots_in_use == 0


@pytest.mark.parametrize("window", [8, 11, 24])
def test_after_evictions(build, monkeypatch, window):
    engine = Engine(build, window=window)
    for prompt in (PROMPT[:2], random_tokens(40, seed=1)):
        oracle_drafts(monkeypatch, answer(engine, prompt, count=60), wrong=(9, 30, 31, 50, 77))
        expected = outcomes(begin(engine, OFF, prompt, count=60))
        for way in [*WAYS, Speculation(method="ngram", total_token=30)]:
            assert outcomes(reply := begin(engine, way, prompt, count=60, reuse_prefix=False)) == expected
        assert reply.steps < 25


def test_with_a_models_own_sliding_window(checkpoint, monkeypatch):
    engine = Engine(export(checkpoint("mistral"), *EXACT))
    oracle_drafts(monkeypatch, answer(engine), wrong=(20,))
    reply = begin(engine, Speculation(method="ngram", total_token=20))
    assert outcomes(reply) == outcomes(begin(engine, OFF))
    assert reply.steps < 8


def test_a_chat_goes_on_alike(build):
    def turns(way):
        chat = Conversation(Engine(build, window=48, speculation=way))
        return [chat.say(each, SAMPLED, max_tokens=25).finish().token_ids for each in ("hi", "a b", "fox", "dog")]

    assert turns(WIDE) == turns(Speculation()) == turns(OFF)


@pytest.mark.parametrize("slots", [None, 45, 100])
def test_in_a_batch_and_in_a_cache_that_is_too_small(build, monkeypatch, slots):
    engine, prompts = Engine(build, cache_slots=slots), [PROMPT + random_tokens(n, seed=n) for n in range(5)]
    expected = [outcomes(begin(engine, OFF, each, SAMPLED))[0] for each in prompts]
    oracle_drafts(monkeypatch, *(answer(engine, each, SAMPLED) for each in prompts), wrong=(18, 25))
    replies = [begin(engine, way, each, SAMPLED) for way, each in zip([*WAYS, OFF], prompts, strict=True)]
    assert outcomes(*replies) == expected
    assert engine.scheduler.accepted_drafts
    assert engine.scheduler.stats().slots_in_use == 0


def test_tenants_share_the_head(checkpoint, head, tmp_path, monkeypatch):
    folder, finetune = checkpoint("llama"), tuning.tuned(tiny.random_model("llama"), seed=1, added_tokens=21)
    build = export(folder, "--tenants=3", "--draft", head)
    engine = Engine(build, deltas={"own": tuning.save_delta(folder, finetune, tmp_path / "delta")})
    prompts = {"own": [*PROMPT, 420], None: PROMPT}
    expected = [outcomes(begin(engine, OFF, prompt, tenant=name))[0] for name, prompt in prompts.items()]
    oracle_drafts(monkeypatch, *(answer(engine, prompt, tenant=name) for name, prompt in prompts.items()), wrong=(20,))
    for way in WAYS:
        assert outcomes(*(begin(engine, way, prompt, tenant=name) for name, prompt in prompts.items())) == expected
    assert engine.scheduler.accepted_drafts > 60


def test_the_heads_cache_is_right_however_its_slots_came_to_be(build, monkeypatch):
    """Its logits after a prefix that was decoded plainly, or speculatively, or shared, are those after a fresh one."""
    seen, top_tokens = [], Drafter.top_tokens
    monkeypatch.setattr(
        Drafter, "top_tokens", lambda self, row, *more: seen.append(row) or top_tokens(self, row, *more)
    )

    def first_logits(engine, prompt):
        seen.clear()
        assert begin(engine, WIDE, prompt, count=3).finish().steps
        return seen[0].tolist()

    prompt = random_tokens(300)
    text = answer(Engine(build), prompt)
    expected = first_logits(Engine(build), text)
    oracle_drafts(monkeypatch, text, wrong=(310,))
    for way in [OFF, *WAYS]:
        engine = Engine(build, cache_slots=420)
        begin(engine, WIDE, random_tokens(340, seed=2)).finish()  # Leaves entries in slots that are used again.
        begin(engine, way, prompt).finish()
        assert first_logits(engine, text) == expected


def test_a_chat_that_is_closed_during_a_step_spoils_no_draft(build, monkeypatch):
    """Its chunk is still in the batch, so no draft token may get the slot that it writes."""
    engine, propose, call = Engine(build), Speculator.propose, Step.__call__
    expected, chat = outcomes(begin(engine, OFF)), Conversation(engine)
    other, wide = chat.say("hi", ignore_eos=True, speculation=OFF).pieces(), replace(WIDE, total_token=200)
    list(islice(other, 3))

    def closing(speculator, chunks, lookahead):
        if len(chunks) == 2 and all(len(each.tokens) == 1 for each in chunks.values()):
            chat.close()
        return propose(speculator, chunks, lookahead)

    def checked(step, batch):
        if len(set(batch.metadata[:, Column.WRITE_SLOT])) < len(batch.metadata):
            pytest.fail("A slot is written twice.")  # The scheduler would catch an assertion, and try again.
        return call(step, batch)

    monkeypatch.setattr(Speculator, "propose", closing)
    monkeypatch.setattr(Step, "__call__", checked)
    assert outcomes(begin(engine, wide)) == expected
    assert not chat.sequence.slots


def test_an_error_in_a_draft_token_is_not_the_replys(build, monkeypatch):
    engine, call = Engine(build), Step.__call__
    expected = outcomes(begin(engine, OFF))

    def overflowing(step, batch):
        if len(batch.logit_rows) > 1:
            raise IngotError("not finite")
        return call(step, batch)

    monkeypatch.setattr(Step, "__call__", overflowing)
    assert outcomes(begin(engine, WIDE)) == expected


def test_a_head_that_overflows_drafts_nothing(build, monkeypatch):
    engine, forward = Engine(build), Drafter.forward
    monkeypatch.setattr(Drafter, "forward", lambda *given: [np.full_like(each, np.nan) for each in forward(*given)])
    assert outcomes(reply := begin(engine, WIDE)) == outcomes(begin(engine, OFF))
    assert reply.steps == 29


def test_aborting_in_a_round_frees_its_slots(build, monkeypatch):
    engine = Engine(build)
    oracle_drafts(monkeypatch, text := answer(engine))
    list(islice(pieces := begin(engine, CHAIN).pieces(), 4))
    pieces.close()
    assert engine.scheduler.stats()[:3] == (0, 0, 0)
    assert answer(engine) == text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(method="medusa"), "one of auto, off, ngram, eagle"),
        (dict(total_token=0), "from 1 to 256, or -1"),
        (dict(total_token=2.5), "whole number"),
        (dict(depth=17), "from 0 to 16"),
        (dict(top_k=0), "from 1 to 32"),
        (dict(method="eagle"), "no draft head.*--draft"),
    ],
)
def test_bad_settings_are_refused(llama_build, settings, cause):
    with pytest.raises(IngotError, match=cause):
        Engine(llama_build, speculation=Speculation(**settings))
