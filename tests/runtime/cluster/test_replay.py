"""A stream that moves to another replica gives each event once. No test here starts Ray."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import Sampling
from runtime.cluster.replay import Diverged, Replay, with_seeds
from runtime.server.protocol import CompletionRequest, Finished, RequestGroup, Started, TextDelta, Usage


def stream(order, texts=("abc", "de")):
    """The events of two choices, interleaved in this order."""
    left = [
        [*(TextDelta(at, each, False) for each in text), Finished(at, "stop", Usage(len(text)))]
        for at, text in enumerate(texts)
    ]
    return [Started("model", "fp"), *(left[each].pop(0) for each in order if left[each])]


ORDERS = st.permutations([0] * 4 + [1] * 3)


@given(st.lists(st.tuples(ORDERS, st.integers(0, 8)), max_size=3), ORDERS)
def test_each_event_comes_once_and_in_order(lost, last):
    replay, sent = Replay(), []
    for order, count in [*lost, (last, None)]:
        replay.restart()
        sent += replay.new(stream(order)[:count])
    assert sorted(sent[1:], key=lambda each: each.choice) == stream(sorted(last))[1:]


@pytest.mark.parametrize("other", ["xbc", "abx", "a"])
def test_another_text_is_never_joined_to_the_first(other):
    replay = Replay()
    list(replay.new(stream([0, 0, 0])))
    replay.restart()
    with pytest.raises(Diverged):
        next(replay.new(stream([0] * 4, [other])))


def test_a_request_keeps_its_own_seed_and_else_gets_a_fresh_one():
    requests = [CompletionRequest(model="m", prompt="", sampling=Sampling(seed=each)) for each in (0, None, None)]
    seeds = [each.sampling.seed for each in with_seeds(RequestGroup(requests, "", True)).requests]
    assert seeds[0] == 0
    assert len({*seeds} - {None}) == 3
