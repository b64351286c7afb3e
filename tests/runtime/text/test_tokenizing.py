"""A long text is tokenized in pieces, to the ids that it has as a whole."""

import random

import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers

from runtime import IngotError
from runtime.text import tokenizing
from tests.support import tiny

PARTS = [*"ab c.\n\té🦙鬱1", "  ", "\n\n", "\r\n", "The quick", " brown fox", "</s>", "<s>", "'s", " " * 70, "=" * 40]
IN_THREES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # As Llama 3's.


def texts(count, length):
    for seed in range(count):
        rng = random.Random(seed)
        yield "".join(rng.choices(rng.sample(PARTS, rng.randint(3, len(PARTS))), k=length))


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(tokenizing, "PIECE", 600)


def assert_as_whole(tokenizer):
    for number, text in enumerate(texts(20, 3000)):
        add_special = number % 2 == 0
        assert tokenizing.encode(tokenizer, text, add_special) == tokenizer.encode(text, None, False, add_special).ids


@pytest.mark.parametrize("kind", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def test_pieces_give_the_ids_of_the_whole(short_pieces, kind):
    assert_as_whole(kind())


@pytest.mark.download
@pytest.mark.parametrize("rule", [None, IN_THREES], ids=["its own word rule", "digits in threes"])
def test_a_published_tokenizer(short_pieces, rule):
    tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    if rule:
        steps = [pre_tokenizers.Split(Regex(rule), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert_as_whole(tokenizer)


def test_a_text_with_no_break_is_taken_whole_up_to_a_limit():
    tokenizer = tiny.byte_level_tokenizer()
    assert tokenizing.encode(tokenizer, text := "x" * 200_000) == tokenizer.encode(text, add_special_tokens=False).ids
    with pytest.raises(IngotError, match="Break them into lines"):
        tokenizing.encode(tokenizer, "x" * 300_000)
