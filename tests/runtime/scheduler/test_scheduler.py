"""Requests that share an engine."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import Engine, IngotError, Sampling
from runtime.executor.step import Step
from runtime.format.manifest import Column, Manifest
from runtime.scheduler import cache_sizes
from runtime.system.hardware import DRIVERS
from tests.conftest import EXACT, GREEDY, export, generate_ids, need_device, random_tokens
from tests.support.tiny import continuation


def begin(engine, prompt, count=20, sampling=GREEDY):
    """A reply that the scheduler knows of, and the generator that takes it a step further."""
    reply = engine.generate(prompt, sampling, max_tokens=count, ignore_eos=True)
    next(pieces := reply.pieces())
    return reply, pieces


def cached(engine, prompt):
    return engine.generate(prompt, GREEDY, max_tokens=1).finish().cached_tokens


@pytest.fixture(scope="module")
def alone(llama_build):
    engines = cache(lambda window: Engine(llama_build, window=window))

    def tokens(prompt, count=20, sampling=GREEDY, window=None):
        reply = engines(window).generate(prompt, sampling, max_tokens=count, ignore_eos=True, reuse_prefix=False)
        return reply.finish().token_ids

    return tokens


@pytest.mark.parametrize("cache_slots", [None, 100])
def test_threads_share_steps_and_get_what_each_gets_alone(llama_build, alone, cache_slots):
    engine, gate = Engine(llama_build, cache_slots=cache_slots), threading.Barrier(16)
    prompts = [[9] * 20 + random_tokens(1 + seed, seed) for seed in range(16)]

    def reply_to(prompt):
        reply, pieces = begin(engine, prompt, 60)
        gate.wait()
        list(pieces)
        return reply.token_ids

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(reply_to, prompts)) == [alone(prompt, 60) for prompt in prompts]
    assert engine.scheduler.preemptions if cache_slots else engine.scheduler.steps < 16 * 60 / 2
    assert engine.scheduler.stats()[:3] == (0, 0, 0)


@pytest.mark.parametrize("backend", DRIVERS)
def test_a_batch_that_grows_and_shrinks_gives_transformers_tokens(one_layer, backend):
    need_device(backend)
    engine, prompts = (
        Engine(export(one_layer[1], *EXACT, "--backend", backend)),
        [random_tokens(n) for n in (3, 9, 300)],
    )
    begun = [begin(engine, prompt, 6) for prompt in prompts]
    for (reply, pieces), prompt in zip(begun, prompts, strict=True):
        list(pieces)
        assert reply.token_ids == continuation(one_layer[0], prompt, 6, 512)


def test_a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt(llama_build, calls):
    engine = Engine(llama_build)
    running, pieces = begin(engine, [5], 100)
    next(pieces)
    (long, _long), (short, short_pieces) = begin(engine, random_tokens(500)), begin(engine, random_tokens(10, 1))
    calls.clear()
    for _ in range(5):
        next(pieces)
    assert len(running.token_ids) == 6
    assert calls == [33, 34, 34, 34, 34]
    next(short_pieces)
    assert (len(short.token_ids), long.request.progress.prefilled) == (1, 22 + 4 * 32)


def submit_choices(engine, prompt, count, max_tokens):
    """Replies of one request, as the server hands them in."""
    options = {"max_tokens": max_tokens, "ignore_eos": True}
    replies = [engine.generate(prompt, Sampling(temperature=1, seed=each), **options) for each in range(count)]
    engine.scheduler.submit([each.request for each in replies])
    return replies


def step_and_read(engine, replies):
    engine.scheduler.step(expects_more=True)
    for reply in replies:
        while reply.has_output:
            reply.next_piece()


@pytest.mark.parametrize("cache_slots", [40_000, 200], ids=["a full batch", "a full cache"])
def test_many_choices_do_not_hold_up_another_request(llama_build, alone, calls, cache_slots):
    engine = Engine(llama_build, cache_slots=cache_slots)
    crowd = submit_choices(engine, random_tokens(5), 64, 150) + submit_choices(engine, random_tokens(5, 1), 64, 150)
    for _ in range(10):
        step_and_read(engine, crowd)
    (single,) = submit_choices(engine, prompt := random_tokens(10, 2), 1, 3)
    for _ in range(3):
        step_and_read(engine, [*crowd, single])
    assert single.token_ids == alone(prompt, 3, Sampling(temperature=1, seed=0))
    first, second = (sum(len(each.token_ids) for each in half) for half in (crowd[:64], crowd[64:]))
    assert second > first / 2


def test_choices_in_a_window_prefill_their_long_prompt_once(llama_build, alone, calls):
    engine, prompt = Engine(llama_build, window=64), random_tokens(3000)
    replies = submit_choices(engine, prompt, 64, 40)
    while not all(each.finish_reason for each in replies):
        step_and_read(engine, replies)
    assert sum(calls) < 3000 + 2 * 64 * 40
    assert replies[-1].token_ids == alone(prompt, 40, Sampling(temperature=1, seed=63), 64)
    assert engine.scheduler.stats()[:3] == (0, 0, 0)


def test_a_prefix_is_prefilled_once_for_prompts_that_come_together(llama_build, alone, calls):
    engine, prompts = Engine(llama_build), [random_tokens(300) + [3 + each] * 5 for each in range(4)]
    begun = [begin(engine, prompt, 3) for prompt in prompts]
    for _, pieces in begun:
        list(pieces)
    assert sum(calls) == 300 + 4 * (5 + 2)
    assert [reply.cached_tokens for reply, _ in begun] == [0, 300, 300, 300]
    assert [reply.token_ids for reply, _ in begun] == [alone(prompt, 3) for prompt in prompts]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(llama_build):
    engine = Engine(llama_build, cache_slots=320)
    first, second, third, fourth = (random_tokens(100, seed) for seed in range(4))
    assert [cached(engine, each) for each in (first, second, third, first)] == [0, 0, 0, 99]
    cached(engine, fourth[:60])
    assert [cached(engine, each) for each in (second[:61], first)] == [60, 99]


def test_the_prefix_cache_keeps_to_a_share_of_memory_that_one_prompt_may_exceed(llama_build, monkeypatch):
    monkeypatch.setattr(cache_sizes, "host_memory", lambda: 4 * 100 * Manifest.load(llama_build).slot_bytes)
    engine = Engine(llama_build)
    for seed in range(10):
        cached(engine, random_tokens(40, seed))
        assert engine.scheduler.stats().slots_cached <= 100
    assert [cached(engine, random_tokens(500)) for _ in range(2)] == [0, 499]


def test_a_reply_that_nobody_reads_is_preempted_and_goes_on_later(llama_build, alone):
    engine, prompts = Engine(llama_build, cache_slots=64), [random_tokens(40, seed) for seed in range(2)]
    left, pieces = begin(engine, prompts[0])
    next(pieces)
    assert generate_ids(engine, prompts[1]) == alone(prompts[1])
    list(pieces)
    assert (left.token_ids, engine.scheduler.preemptions) == (alone(prompts[0]), 1)


def test_an_error_ends_only_the_request_that_caused_it(llama_build, alone, monkeypatch):
    def overflowing(step, batch, call=Step.__call__):
        if 1 in batch.metadata[:, Column.TOKEN]:
            raise IngotError("The model's output is not finite.")
        return call(step, batch)

    engine, expected = Engine(llama_build), alone([5, 6])
    monkeypatch.setattr(Step, "__call__", overflowing)
    (good, good_pieces), (_, bad_pieces) = begin(engine, [5, 6]), begin(engine, [5, 1, 7])
    with pytest.raises(IngotError, match="not finite"):
        list(bad_pieces)
    list(good_pieces)
    assert good.token_ids == expected
    monkeypatch.undo()
    assert cached(engine, [5, 1, 7]) == 1


def test_slots_that_will_never_be_freed_are_an_error_and_no_wait(llama_build):
    engine = Engine(llama_build, cache_slots=64)
    engine.scheduler.prefill(engine.scheduler.new_sequence(), random_tokens(60), num_logits=0)
    with pytest.raises(IngotError, match="64 slots are in use"):
        generate_ids(engine, [1] * 10)


def test_logits_are_the_same_beside_a_reply(llama_build):
    engine, tokens = Engine(llama_build), random_tokens(100)
    expected = engine.logits(tokens)
    _reply, _pieces = begin(engine, tokens)
    np.testing.assert_array_equal(engine.logits(tokens), expected)


requests = st.tuples(st.integers(0, 1), st.integers(1, 40), st.integers(0, 5), st.integers(1, 24))
moves = st.tuples(st.integers(0, 5), st.integers(0, 12))


@settings(max_examples=60)
@given(st.sampled_from([None, 24]), st.lists(requests, min_size=2, max_size=6), st.lists(moves, max_size=25))
def test_no_order_of_joining_pausing_and_leaving_changes_a_token(llama_build, alone, window, asked, script):
    """In a cache with room for about one of them. A move of no steps closes its reply."""
    engine = Engine(llama_build, cache_slots=window or 70, window=window)
    prompts = [random_tokens(shared, family) + random_tokens(own, 9 + shared) for family, shared, own, _ in asked]
    settings = [(count, Sampling(temperature=1, seed=count)) for *_, count in asked]
    begun, closed = cache(lambda number: begin(engine, prompts[number], *settings[number])), set()
    for number, steps in script:
        reply, pieces = begun(number := number % len(asked))
        for _ in range(steps):
            next(pieces, None)
        if not steps:
            reply.close(), closed.add(number)
    for number, prompt in enumerate(prompts):
        reply, pieces = begun(number)
        list(pieces)
        expected = alone(prompt, *settings[number], window)
        assert reply.token_ids == (expected[: len(reply.token_ids)] if number in closed else expected)
    assert engine.scheduler.stats()[:3] == (0, 0, 0)
    assert len(generate_ids(engine, [1] * 70, count=1)) == 1  # Every slot can be had again.
