"""Splits an answer's text into content and tool calls, as it comes."""

import re
from collections.abc import Iterator, Mapping

from runtime.constraints.arguments.syntax import Arguments
from runtime.constraints.call_formats import CallFormat
from runtime.constraints.schemas import Schema
from runtime.text.detokenizer import safe_length
from runtime.text.quoting import any_of


class CallParser:
    """Reads the calls of the functions that have these `schemas`. A grammar has already made them well formed."""

    def __init__(self, call_format: CallFormat, schemas: Mapping[str, Schema], required: bool) -> None:
        self._syntax, self._schemas, self._tags = call_format.syntax, schemas, call_format.tags
        self._any_tag = any_of(self._tags)
        self._starts = [_squeezed(each) for name in schemas for each in call_format.starts(name)]
        self._head = re.compile(call_format.head_pattern(f"({any_of(schemas).pattern})") + "(?=[{<])")
        self._held = ""
        self._is_calling = required
        self._arguments: Arguments | None = None  # Of the call that is being read.

    def push(self, piece: str, last: bool) -> Iterator[tuple[str, str]]:
        """Yield pairs of a kind and its text. The kind is "content", "name", which starts a call, or "arguments"."""
        self._held += piece
        if not self._is_calling and (content := self._content(last)):
            yield "content", content
        while self._is_calling and self._held:
            if not self._arguments or self._arguments.is_complete:
                if not (head := self._head.search(self._held)):
                    return
                self._take(head.end())
                self._arguments = self._syntax(self._schemas[head[1]])
                yield "name", head[1]
            pieces = []
            while not self._arguments.is_complete:
                text, length = self._arguments.read(self._held)
                if not self._take(length):
                    break
                pieces.append(text)
            if any(pieces):
                yield "arguments", "".join(pieces)
            if not self._arguments.is_complete:
                return

    def _content(self, last: bool) -> str:
        """Take the content so far. Hold back whatever may turn out to start a call, and the white space before that."""
        text = self._held
        if self._starts:
            start = _squeezed(text)
            self._starts = [each for each in self._starts if each.startswith(start) or start.startswith(each)]
            self._is_calling = bool(self._head.search(text)) and start.startswith(tuple(self._starts))
            if self._starts and (self._is_calling or not last):
                return ""
        found = self._any_tag.search(text)
        self._is_calling = bool(found)
        if last and not found:
            return self._take(len(text))
        safe = text[: found.start() if found else safe_length(text, self._tags)]
        return self._take(len(safe.rstrip() if self._tags else safe))

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken


def _squeezed(text: str) -> str:
    return "".join(text.split())
