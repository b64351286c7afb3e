"""Turns tokens into text as they come. The pieces join to exactly what decoding them all at once gives."""

import re
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


class Detokenizer:
    """Decodes new tokens together with the last ones shown, since a token's spacing depends on what precedes it."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), spelled: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._special = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
        self._hidden = self._special - set(spelled)  # Other special tokens give no text.
        # Of the context, only one whole token is needed: enough to keep a continuation's leading space.
        self._shown = [token for token in context[-64:] if self._visible(token) and self._complete([token])][-1:]
        self._held: list[int] = []
        self._withheld = 0  # How many characters at the end of `_shown` have not been given out.

    def hide(self, tokens: Collection[int]) -> None:
        """Stop spelling those of these tokens that are special."""
        self._hidden |= self._special.intersection(tokens)

    def push(self, token: int) -> str:
        if not self._visible(token):
            return ""
        self._held.append(token)
        if self._complete(self._held):
            return self.flush()
        if len(self._held) < 2 * _LONGEST_CHARACTER or self._is_byte(token):
            return ""
        # The text keeps ending in broken UTF-8. Only its last character can still change, so give out the rest.
        text = self.flush()
        self._shown = self._shown[-_LONGEST_CHARACTER:]
        self._withheld = 1
        return text[:-1]

    def flush(self) -> str:
        before = self._tokenizer.decode(self._shown, skip_special_tokens=False)
        after = self._tokenizer.decode(self._shown + self._held, skip_special_tokens=False)
        text = after[len(before) - self._withheld :]
        self._shown, self._held = self._held, []
        self._withheld = 0
        return text

    def _visible(self, token: int) -> bool:
        return token not in self._hidden and self._tokenizer.id_to_token(token) is not None

    def _complete(self, tokens: list[int]) -> bool:
        """Return whether their text is final. SentencePiece decodes a run of byte tokens as one, once it has ended."""
        return not self._is_byte(tokens[-1]) and not self._tokenizer.decode(tokens).endswith("\ufffd")

    def _is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))


def safe_length(text: str, marks: Sequence[str]) -> int:
    """Return the length of `text` without any suffix that might turn out to be the start of a mark."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), len(text))


class StopFilter:
    """Passes text on up to the first stop string, holding back whatever might turn out to be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    @property
    def has_cut(self) -> bool:
        """Whether some of the text that came in has not been passed on."""
        return bool(self.matched or self._held)

    def push(self, piece: str, last: bool = False) -> str:
        if self.matched:
            return ""
        text = self._held + piece
        # The match that ends first wins, as it would if the text came a character at a time.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            _, start, self.matched = min(matches)
            return text[:start]
        safe = len(text) if last else safe_length(text, self._stops)
        self._held = text[safe:]
        return text[:safe]
