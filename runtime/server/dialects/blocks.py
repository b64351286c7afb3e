"""Gathers events as several dialects render them. A reply is blocks: its thought, its text and each call."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from runtime.scheduler.sampling import Floats
from runtime.server.lazy_json import ASCII
from runtime.server.protocol import (
    Embedding,
    Event,
    Finished,
    ReasoningDelta,
    Started,
    TextDelta,
    Tokenized,
    ToolCallDelta,
    Usage,
)

Json = dict[str, Any]
Change = tuple[Literal["start", "delta", "end"], "Block", str]  # The last is a delta's text.


@dataclass
class Block:
    index: int
    kind: Literal["thought", "text", "call"]
    name: str = ""  # Of a call's function.
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """A call's, or None if it was cut off."""
        try:
            return dict(from_json(self.text))
        except ValueError:
            return None


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self.started = Started("", "")
        self.finished = Finished(0, "", Usage(0))

    def push(self, event: Event) -> Iterator[Change]:
        """Take an event, and yield what it does to the blocks."""
        match event:
            case Started():
                self.started = event
            case ReasoningDelta(text=text) | TextDelta(text=text) if text:
                kind: Any = "thought" if isinstance(event, ReasoningDelta) else "text"
                if not self.all or self.all[-1].kind != kind:
                    yield from self._start(Block(len(self.all), kind))
                yield self._add(text)
            case ToolCallDelta() if event.name:
                yield from self._start(Block(len(self.all), "call", event.name))
            case ToolCallDelta():
                yield self._add(event.arguments)
            case Finished():
                if not self.all:  # Clients count on a first block.
                    yield from self._start(Block(0, "text"))
                self.finished = event
                yield "end", self.all[-1], ""

    def push_all(self, events: list[Event]) -> None:
        for event in events:
            list(self.push(event))

    def _start(self, block: Block) -> Iterator[Change]:
        if self.all:
            yield "end", self.all[-1], ""
        self.all.append(block)
        yield "start", block, ""

    def _add(self, text: str) -> Change:
        self.all[-1].pieces.append(text)
        return "delta", self.all[-1], text


def tokenized(events: list[Event]) -> Tokenized:
    return next(each for each in events if isinstance(each, Tokenized))


def embedded(events: list[Event]) -> tuple[Started, list[Floats]]:
    """Return the first event, and the vectors in the order of their inputs."""
    vectors = {each.choice: each.vector for each in events if isinstance(each, Embedding)}
    return next(each for each in events if isinstance(each, Started)), [vectors[each] for each in sorted(vectors)]


def named_event(kind: str, **fields: Any) -> str:
    """Return a server-sent event whose data has its name as `type`."""
    return f"event: {kind}\ndata: {ASCII.encode({'type': kind, **fields})}\n\n"
