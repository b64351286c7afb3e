"""Streamed text must join to what decoding everything at once gives."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from runtime.text.detokenizer import Detokenizer, StopFilter
from tests.support import tiny

each_tokenizer = pytest.mark.parametrize(
    "tokenizer", [tiny.byte_level_tokenizer(), tiny.sentencepiece_tokenizer()], ids=["byte-level", "sentencepiece"]
)
texts = st.text("abc .\né🦙鬱", max_size=20)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def stream(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@each_tokenizer
@given(text=texts)
@example(text="🦙鬱")
@example(text="a b  c\n    a")
def test_no_character_is_split_and_no_space_lost(tokenizer, text):
    assert "".join(stream(tokenizer, encode(tokenizer, text))) == text


@each_tokenizer
@given(tokens=st.lists(st.integers(0, 310) | st.integers(258, 268), max_size=20))
def test_any_tokens_join_to_the_whole_decode(tokenizer, tokens):
    """Broken UTF-8, special tokens and ids past the tokenizer's end included."""
    assert "".join(stream(tokenizer, tokens)) == tokenizer.decode(tokens)


@each_tokenizer
@given(prompt=texts.filter(bool), rest=texts)
def test_a_continuation_keeps_its_leading_space(tokenizer, prompt, rest):
    context, new = encode(tokenizer, prompt), encode(tokenizer, " " + rest)
    assert prompt + "".join(stream(tokenizer, new, context)) == tokenizer.decode(context + new)


@each_tokenizer
def test_text_is_not_held_longer_than_needed(tokenizer):
    assert all(stream(tokenizer, encode(tokenizer, "a b a"))[:-1])


@given(st.lists(st.text("ab<", max_size=4)), st.lists(st.text("ab<", min_size=1, max_size=4), max_size=3))
@example(["ab", "c<E", "ND>d"], ["<END>"])
def test_stop_strings_do_not_depend_on_the_pieces(pieces, stops):
    text, stop_filter = "".join(pieces), StopFilter(stops)
    ends = (text[:end] for end in range(len(text) + 1))
    cuts = ([len(each) - len(stop) for stop in stops if each.endswith(stop)] for each in ends)
    cut = min(next(filter(None, cuts), [None]))
    assert "".join(map(stop_filter.push, pieces)) + stop_filter.push("", last=True) == text[:cut]
    assert bool(stop_filter.matched) == (cut is not None)


def test_a_false_start_is_released_at_once():
    assert list(map(StopFilter(["<END>"]).push, ["a<E", "N", "x"])) == ["a", "", "<ENx"]


@each_tokenizer
def test_a_reply_that_repeats_an_invalid_byte_takes_linear_time(tokenizer):
    class Counting:
        decoded = 0

        def __getattr__(self, name):
            return getattr(tokenizer, name)

        def decode(self, tokens, **options):
            self.decoded += len(tokens)
            return tokenizer.decode(tokens, **options)

    tokens = [encode(tokenizer, "🦙")[-1]] * 2000 + encode(tokenizer, "🦙 a")
    assert "".join(stream(counting := Counting(), tokens)) == tokenizer.decode(tokens)
    assert counting.decoded < 20 * len(tokens)
