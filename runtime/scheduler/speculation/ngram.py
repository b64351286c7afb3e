"""N-gram drafting (prompt lookup): propose what followed the longest earlier match of the sequence's end."""

import sys
from collections.abc import Iterator, Sequence
from itertools import count, cycle

MAX_NGRAM = 16
_LOOKBACK = 16384  # Tokens that are searched.


class NgramProposer:
    """A proposer for one sequence, which only grows. Tokens are held as characters, so that `str.rfind` searches."""

    def __init__(self) -> None:
        self._text = ""
        self._num_seen = 0

    def propose(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Yield draft tokens, each with the length of the match before it. A match that runs into the end repeats."""
        new = "".join([chr(each % sys.maxunicode) for each in tokens[max(self._num_seen, len(tokens) - _LOOKBACK) :]])
        text = self._text = (self._text + new)[-_LOOKBACK:]
        self._num_seen = len(tokens)
        length, end = 0, len(text) - 1
        while length < MAX_NGRAM and (found := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = found + length
        following = tokens[end - len(text) :] if length else ()
        return zip(cycle(following), count(length))
