"""Sorts a reply's text into content and tool calls as it comes. A grammar has already made the calls well formed."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from runtime.server.call_format import CallFormat
from runtime.text.detokenizer import safe_length
from runtime.text.quoting import any_of


class Part(NamedTuple):
    kind: str  # "content", "name", which starts a call, or "arguments".
    text: str


class CallParser:
    def __init__(self, form: CallFormat, names: Collection[str], must_call: bool) -> None:
        self._tag, self._heads = form.tag, form.heads(names)
        leads = any_of(filter(None, [form.opening, form.between])).pattern
        self._head = re.compile(f"(?:{leads})({any_of(names).pattern}){re.escape(form.middle)}(?=\\{{)")
        self._held, self._is_calling, self._is_plain = "", must_call, False
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def push(self, piece: str, last: bool) -> Iterator[Part]:
        self._held += piece
        if not self._is_calling and (content := self._content(last)):
            yield Part("content", content)
        while self._is_calling and self._held:
            if not self._depth:
                if not (head := self._head.search(self._held)):
                    break
                self._take(head.end())
                yield Part("name", head[1])
            yield Part("arguments", self._take(self._arguments_length()))

    def _content(self, last: bool) -> str:
        """Holds back whatever may turn out to start a call, and the white space before that."""
        text, tag = self._held, self._tag
        if tag:
            self._is_calling = tag in text
            end = text.index(tag) if self._is_calling else safe_length(text, [tag])
            safe = len(text[:end].rstrip())
        else:
            start = text.lstrip(" \n")
            self._is_calling = not self._is_plain and start.startswith(tuple(self._heads))
            self._is_plain |= not (self._is_calling or any(head.startswith(start) for head in self._heads))
            safe = len(text) if self._is_plain else 0
        return self._take(len(text) if last and not self._is_calling else safe)

    def _arguments_length(self) -> int:
        """How much of the held text belongs to the JSON object that is being read."""
        for length, character in enumerate(self._held, 1):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = character == "\\" and not self._is_escaped
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return length
        return len(self._held)

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
