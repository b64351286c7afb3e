"""Escapes special tokens in messages, so that a message cannot inject one, such as the token that ends a turn.

Spellings of those tokens are swapped for stand-ins while the template is rendered. If any were, the prompt goes to a
second tokenizer, which knows the template's tokens only by secret names and so reads their usual spellings as text.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from runtime.format.manifest import TextSettings
from runtime.text.template import Message
from runtime.text.tokenizing import encode, without_word_cache


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these strings. The longest wins, as in a tokenizer."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


class SpecialTokenEscaper:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        special = {token: each for token, each in added.items() if each.special or token in settings.stop_tokens}
        # Tags such as <think> are not marked special. A model writes them itself, so its own turns keep them.
        template = settings.chat_template or ""
        tags = {token: each for token, each in added.items() if each.content[0] in "<[" and each.content in template}
        self._tokens: dict[int, AddedToken] = special | tags
        self._special, self._all = (any_of(each.content for each in some.values()) for some in (special, self._tokens))
        self._longest = 1 + max((len(each.content) for each in self._tokens.values()), default=0)
        self._mark = secrets.token_hex(8)
        self._stand_ins = {each.content: f"{self._mark}{token}x" for token, each in self._tokens.items()}

    def escape_message(self, message: Message) -> Message:
        is_reply = isinstance(message, Mapping) and message.get("role") == "assistant"
        return self.escape(message, self._special if is_reply else self._all)

    def escape(self, value: Any, spellings: re.Pattern[str] | None = None) -> Any:
        """Swap the spellings for stand-ins in every string of a JSON value."""
        if isinstance(value, str):
            return (spellings or self._all).sub(lambda found: self._stand_ins[found[0]], value)
        if isinstance(value, Mapping):
            return {self.escape(key, spellings): self.escape(each, spellings) for key, each in value.items()}
        return [self.escape(each, spellings) for each in value] if isinstance(value, list | tuple) else value

    def encode(self, rendered: str) -> list[int]:
        if self._mark not in rendered:
            return encode(self._tokenizer, rendered)
        tokenizer, swaps, tokens = self._second_tokenizer
        as_text = self._unmatched(rendered)
        text = any_of(swaps).sub(lambda found: found[0] if found.end() in as_text else swaps[found[0]], rendered)
        return [tokens.get(each, each) for each in encode(tokenizer, text)]

    def _unmatched(self, rendered: str) -> set[int]:
        """Return the end of each spelling by the template that the tokenizer reads as text, not as its token.

        A `normalized` token may match only after a space. Its secret name would then reach the model as text.
        """
        ids = {each.content: token for token, each in self._tokens.items() if each.normalized or each.single_word}
        ends = set()
        for found in self._all.finditer(rendered) if ids else ():
            if found[0] in ids:
                before = rendered[max(0, found.start() - self._longest) : found.start()]
                around = before + rendered[found.start() : found.end() + 1]
                counts = [encode(self._tokenizer, each).count(ids[found[0]]) for each in (before, around)]
                if counts[0] == counts[1]:
                    ends.add(found.end())
        return ends

    @cached_property
    def _second_tokenizer(self) -> tuple[Tokenizer, dict[str, str], dict[int, int]]:
        """The second tokenizer, the swaps to make in a rendered prompt, and the true id for each secret name's."""
        tokenizer = _reading_as_text(self._tokenizer, self._tokens)
        secret = secrets.token_hex(16)
        swaps = {stand_in: spelling for spelling, stand_in in self._stand_ins.items()}
        tokens = {}
        for token, each in self._tokens.items():
            name = swaps[each.content] = f"<{secret}{token}>"
            tokenizer.add_tokens([AddedToken(name, lstrip=each.lstrip, rstrip=each.rstrip, normalized=each.normalized)])
            tokens[encode(tokenizer, name)[-1]] = token
        return tokenizer, swaps, tokens


def _reading_as_text(tokenizer: Tokenizer, tokens: Collection[int]) -> Tokenizer:
    text = tokenizer.to_str()
    # Only this list is parsed. The vocabulary would take over 10 MB of small objects, whose pages Python may then keep.
    start = text.index("[", text.index('"added_tokens":'))
    added, end = json.JSONDecoder().raw_decode(text, start)
    marked = json.dumps([each | {"special": each["id"] in tokens} for each in added])
    copy = without_word_cache(Tokenizer.from_str(text[:start] + marked + text[end:]))
    copy.encode_special_tokens = True
    return copy
