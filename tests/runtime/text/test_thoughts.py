"""Splitting a thought from its answer, and the settings for it."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import IngotError, Thinking
from runtime.text.thoughts import FORMATS, Phase, ThoughtParser

texts = st.lists(st.sampled_from([*"a é\n<[", "</th", "<|end", "[/", "<think"]), max_size=6).map("".join)
spaces = st.sampled_from(["", "\n", " \n\n"])


def parse(form, phase, text, cuts):
    parser, ends = ThoughtParser(form, phase), sorted({0, *(each % (len(text) + 1) for each in cuts), len(text)})
    parts = [parser.push(text[start:end]) for start, end in pairwise(ends)] + [parser.push("", last=True)]
    return tuple(map("".join, zip(*parts, strict=True)))


@given(st.sampled_from(FORMATS), st.booleans(), texts, texts, spaces, st.lists(st.integers(0, 999)))
def test_a_reply_comes_apart_the_same_however_it_is_cut(form, is_open, thought, answer, space, cuts):
    thought, answer, header = f"({thought})", f"({answer}", "".join(form.answer_headers[:1])
    text = f"{space}{'' if is_open else form.opening}{space}{thought}{space}{form.closing}{space}{header}{answer}"
    assert parse(form, Phase.THOUGHT if is_open else Phase.START, text, cuts) == (thought, answer)


@given(st.sampled_from(FORMATS[:3]), texts, st.lists(st.integers(0, 999)))
def test_a_reply_that_opens_no_thought_is_left_as_it_is(form, text, cuts):
    for whole in (text, f"{text}a{form.opening}b{form.closing}"):
        assert parse(form, Phase.START, whole, cuts) == ("", whole)


@pytest.mark.parametrize(
    ("asked", "defaults", "expected"),
    [
        ({}, {"enabled": False}, (False, 0)),
        ({"effort": "high"}, {"enabled": False}, (False, 0)),
        ({"enabled": True}, {"effort": "none"}, (True, None)),
        ({"enabled": True}, {"budget": 0}, (True, None)),
        ({"enabled": True}, {"budget": 9}, (True, 9)),
        ({"budget": 3}, {"budget": 9}, (None, 3)),
        ({"effort": "none"}, {"enabled": True, "budget": 9}, (False, 0)),
    ],
)
def test_a_request_overrides_the_servers_defaults(asked, defaults, expected):
    thinking = Thinking(**asked).with_defaults(Thinking(**defaults))
    assert (thinking.is_on, thinking.max_tokens) == expected


@pytest.mark.parametrize("setting", [{"enabled": "no"}, {"effort": "utmost"}, {"budget": -1}, {"budget": 1.5}])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(IngotError, match="must be"):
        Thinking(**setting)
