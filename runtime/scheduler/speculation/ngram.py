"""Guesses that a text goes on as it did after the longest earlier match of its end."""

import sys
from collections.abc import Iterator, Sequence
from itertools import count, cycle

LONGEST_MATCH = 16
_REACH = 16384  # Tokens that are searched.


class Copier:
    """For one text, which only grows. Each token is held as a character, so that the search runs at C's speed."""

    def __init__(self) -> None:
        self._text, self._known = "", 0

    def guesses(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Each token, with the length of the match before it. A match that runs into the end repeats."""
        new = "".join([chr(each % sys.maxunicode) for each in tokens[max(self._known, len(tokens) - _REACH) :]])
        text = self._text = (self._text + new)[-_REACH:]
        self._known, length, end = len(tokens), 0, len(text) - 1
        while length < LONGEST_MATCH and (found := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = found + length
        following = tokens[end - len(text) :] if length else ()
        return zip(cycle(following), count(length))
