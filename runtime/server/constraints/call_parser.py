"""Splits a reply's text into content and tool calls as it comes. A grammar has already made the calls well formed."""

import re
from collections.abc import Collection, Iterator

from runtime.server.constraints.call_format import CallFormat
from runtime.text.detokenizer import safe_length
from runtime.text.quoting import any_of


class CallParser:
    def __init__(self, call_format: CallFormat, names: Collection[str], required: bool) -> None:
        self._tag, self._heads = call_format.tag, call_format.heads(names)
        leads = any_of(filter(None, [call_format.opening, call_format.between])).pattern
        self._head = re.compile(f"(?:{leads})({any_of(names).pattern}){re.escape(call_format.middle)}(?=\\{{)")
        self._held = ""
        self._is_calling = required
        self._depth = 0  # Of braces, in a call's arguments.
        self._is_plain = self._in_string = self._is_escaped = False

    def push(self, piece: str, last: bool) -> Iterator[tuple[str, str]]:
        """Yield pairs of a kind and its text. The kind is "content", "name", which starts a call, or "arguments"."""
        self._held += piece
        if not self._is_calling and (content := self._content(last)):
            yield "content", content
        while self._is_calling and self._held:
            if not self._depth:
                if not (head := self._head.search(self._held)):
                    break
                self._take(head.end())
                yield "name", head[1]
            yield "arguments", self._take(self._arguments_length())

    def _content(self, last: bool) -> str:
        """Take the content so far. Hold back whatever may turn out to start a call, and the white space before that."""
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
        """Return how much of the held text belongs to the JSON object that is being read."""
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
