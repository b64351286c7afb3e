"""Tokenizes in bounded memory. A long text goes a piece at a time: all at once, it takes over 100 times its size."""

import re
from contextlib import suppress
from itertools import islice

from tokenizers import Tokenizer

from runtime.system.errors import IngotError

PIECE = 2**15  # Characters, as are the others.
LONGEST_WORD = 2**18  # No text without a break in it is tokenized in parts, so this bounds the memory.
_CONTEXT = 512  # On each side of a cut.
_STRIDE, _TRIES = 4096, 8  # So many cuts are tried in each span of this length.
_BREAK = re.compile(r"(?<=\w)\W|(?<=\S)[\s<\[]")  # Where a word or a run of marks ends.


def encode(tokenizer: Tokenizer, text: str, add_special: bool = False) -> list[int]:
    """Return the ids that `Tokenizer.encode` would. Other threads may run meanwhile."""
    tokens: list[int] = []
    start = 0
    while len(text) - start > 2 * PIECE and (end := _next_cut(tokenizer, text, start)):
        tokens += _after_context(tokenizer, text, start, end)
        start = end
    if not start:
        return _ids(tokenizer, text, add_special)
    tokens += _after_context(tokenizer, text, start, len(text))
    if add_special:
        sample = tokenizer.encode("a")  # Tokens that the tokenizer put around the text belong to no sequence.
        text_at = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        tokens[:0] = sample.ids[: text_at[0]]
        tokens += sample.ids[text_at[-1] + 1 :]
    return tokens


def without_word_cache(tokenizer: Tokenizer) -> Tokenizer:
    """Turn off the word cache. In tokenizers 0.23 it keeps about 5 MB in each thread, even after the tokenizer."""
    with suppress(AttributeError):  # Not every kind of model has such a cache.
        tokenizer.model._resize_cache(0)
    return tokenizer


def bos_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the token that the tokenizer puts before a plain text, if it has one."""
    return encode(tokenizer, "", add_special=True)[:1]


def _ids(tokenizer: Tokenizer, text: str, add_special: bool = False) -> list[int]:
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids


def _after_context(tokenizer: Tokenizer, text: str, start: int, end: int) -> list[int]:
    """Tokenize a piece behind what precedes it, since a tokenizer treats the start of a text differently."""
    first = max(start - _CONTEXT, 0)
    return _ids(tokenizer, text[first:end])[len(_ids(tokenizer, text[first:start])) :]


def _next_cut(tokenizer: Tokenizer, text: str, start: int) -> int | None:
    """Find a break at which the tokens before do not depend on the text after. None if the rest must stay whole."""
    last = start + PIECE + LONGEST_WORD
    for origin in range(start + PIECE, min(last, len(text)), _STRIDE):
        for found in islice(_BREAK.finditer(text, origin, origin + _STRIDE), _TRIES):
            cut = found.start()
            before = _ids(tokenizer, text[cut - _CONTEXT : cut])
            if _ids(tokenizer, text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut
    if len(text) > last:
        raise IngotError(
            f"The text has over {LONGEST_WORD:,} characters in a row with no break between words, which would take too"
            " much memory to tokenize. Break them into lines."
        )
    return None
