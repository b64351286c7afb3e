"""A long text is tokenized in pieces, to the ids that it has as a whole."""

import random

import pytest
from tokenizers import Tokenizer

from runtime import IngotError, tokenizing
from tests import tiny

PARTS = [*"ab c.\n\té🦙鬱1", "  ", "\n\n", "\r\n", "The quick", " brown fox", "</s>", "<s>", "'s", " " * 70, "=" * 40]


def texts(count, length):
    for seed in range(count):
        draw = random.Random(seed)
        yield "".join(draw.choices(draw.sample(PARTS, draw.randint(3, len(PARTS))), k=length))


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
def test_a_published_tokenizer(short_pieces):
    assert_as_whole(Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))


def test_a_text_with_no_break_is_taken_whole_up_to_a_limit():
    tokenizer = tiny.byte_level_tokenizer()
    assert tokenizing.encode(tokenizer, text := "x" * 200_000) == tokenizer.encode(text, add_special_tokens=False).ids
    with pytest.raises(IngotError, match="Break them into lines"):
        tokenizing.encode(tokenizer, "x" * 300_000)
