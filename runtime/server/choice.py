"""One of a request's `n` choices or its inputs to embed, which turns what the engine computes into events."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from runtime.constraints.call_parser import CallParser
from runtime.engine.reply import Reply
from runtime.scheduler.logprobs import LogprobList
from runtime.scheduler.request import PoolingRequest, Request
from runtime.server.model import ServedModel
from runtime.server.protocol import (
    Embedding,
    Event,
    Finished,
    Logprobs,
    PromptEcho,
    ReasoningDelta,
    SamplingRequest,
    TextDelta,
    ToolCallDelta,
    Usage,
)

_CHOICE_BYTES = 32_000  # Its objects, and the events that may wait for the client.
_PROMPT_TOKEN_BYTES = 12  # Its id in the request and in the sequence, and its slot.
_TOKEN_BYTES = 200  # A generated one is also in the reply's lists and in its text.


def choice_bytes(prompt_tokens: int) -> int:
    """Estimate the memory of one choice before it has generated anything."""
    return _CHOICE_BYTES + _PROMPT_TOKEN_BYTES * prompt_tokens


def logprob_bytes(top_logprobs: int | None) -> int:
    """Return the memory that one token's packed logprobs take."""
    return 0 if top_logprobs is None else 8 * (1 + top_logprobs)


class Choice(ABC):
    scheduled: Request  # What the scheduler computes for it.
    token_bytes = 0  # The memory that each call of `next_events` adds.
    is_finished = False  # Whether it has given its last event.

    @property
    @abstractmethod
    def has_output(self) -> bool:
        """Whether `next_events` has something to take, or an error to raise."""

    @abstractmethod
    def next_events(self, index: int, stream: bool) -> list[Event]:
        """Take the next output, and return the events that are then due for the choice at `index`."""

    @abstractmethod
    def usage(self) -> Usage: ...


class EmbeddingChoice(Choice):
    scheduled: PoolingRequest

    def __init__(self, request: PoolingRequest) -> None:
        self.scheduled = request

    @property
    def has_output(self) -> bool:
        return not self.is_finished and (self.scheduled.vector is not None or bool(self.scheduled.error))

    def next_events(self, index: int, stream: bool) -> list[Event]:
        if self.scheduled.error:
            raise self.scheduled.error
        assert self.scheduled.vector is not None
        self.is_finished = True
        return [Embedding(index, self.scheduled.vector), Finished(index, "stop", self.usage())]

    def usage(self) -> Usage:
        return Usage(0, self.scheduled.prompt_length, self.scheduled.cached_tokens or 0)


@dataclass(eq=False)
class TextChoice(Choice):
    model: ServedModel
    request: SamplingRequest
    reply: Reply
    is_first: bool  # Of its request's choices.

    def __post_init__(self) -> None:
        self.token_bytes = _TOKEN_BYTES + logprob_bytes(self.request.logprobs)
        # A vocabulary takes a moment to make, which must not be spent between two steps.
        self._vocabulary = None if self.request.logprobs is None else self.model.grammars.vocabulary
        self._held = LogprobList()  # Of the tokens whose text is held back.
        self._ready = LogprobList()
        self.scheduled = self.reply.request
        self._started_at = self._first_token_at = time.monotonic()

    @property
    def has_output(self) -> bool:
        return self.reply.has_output

    def next_events(self, index: int, stream: bool) -> list[Event]:
        if not self.reply.token_ids:
            self._first_token_at = time.monotonic()
        text = self.reply.next_piece()
        if self._vocabulary:
            self._add_logprob(text)
        if not (stream or self.reply.finish_reason):
            return []
        logprobs = None
        if self._vocabulary and self._ready:
            logprobs = Logprobs(self._ready, self._vocabulary.bytes_of)
            self._ready = LogprobList()
        events = self._deltas(index, text if stream else self.reply.text, logprobs, stream)
        if self.reply.finish_reason:
            self.is_finished = True
            stops = [self.request.stop] if isinstance(self.request.stop, str) else self.request.stop
            stop_string = self.reply.stop_string if self.reply.stop_string in stops else None
            seconds = self._first_token_at - self._started_at, time.monotonic() - self._first_token_at
            events.append(Finished(index, self._finish_reason(), self.usage(), stop_string, *seconds))
        return events

    def usage(self) -> Usage:
        reply = self.reply
        if not self.is_first:
            return Usage(len(reply.token_ids), reasoning_tokens=reply.reasoning_tokens)
        evicted = reply.evicted_tokens if self.model.engine.window else None
        return Usage(len(reply.token_ids), reply.prompt_tokens, reply.cached_tokens, evicted, reply.reasoning_tokens)

    @abstractmethod
    def _deltas(self, index: int, text: str, logprobs: Logprobs | None, stream: bool) -> list[Event]:
        """Return the events for the text of one token if it is streamed, and otherwise of the whole reply."""

    def _finish_reason(self) -> str:
        return str(self.reply.finish_reason)

    def _add_logprob(self, text: str) -> None:
        """Release logprobs with their tokens' text. A thought, a stop token or a stop string has none of either."""
        reply = self.reply
        score = reply.progress and reply.progress.logprob
        if reply.answer_start == len(reply.token_ids):
            self._held = LogprobList()
        elif score and score.token not in reply.request.stop_tokens:
            self._held.append(score)
        if text or (reply.finish_reason and reply.text_tokens is not None):
            self._ready.extend(self._held)
            self._held = LogprobList()


@dataclass(eq=False)
class ChatChoice(TextChoice):
    parser: CallParser | None
    _calls = _thought_length = 0  # Given so far.

    def _deltas(self, index: int, text: str, logprobs: Logprobs | None, stream: bool) -> list[Event]:
        is_last = bool(self.reply.finish_reason)
        deltas: list[Event] = []
        for kind, piece in self.parser.push(text, is_last) if self.parser else [("content", text)]:
            if kind == "content":
                deltas.append(TextDelta(index, piece, is_last, logprobs))
            elif kind == "name":
                deltas.append(ToolCallDelta(index, self._calls, name=piece, logprobs=logprobs))
                self._calls += 1
            else:
                deltas.append(ToolCallDelta(index, self._calls - 1, arguments=piece, logprobs=logprobs))
            logprobs = None  # They go with the first delta.
        deltas = deltas or [TextDelta(index, "", is_last, logprobs)]
        thought = self.reply.reasoning_content[self._thought_length :]
        self._thought_length += len(thought)
        return [ReasoningDelta(index, thought), *deltas] if thought else deltas

    def _finish_reason(self) -> str:
        # Calls that a stop string or the limit has cut off are not ready to be made.
        is_complete = self._calls and self.reply.token_ids[-1] in self.reply.request.stop_tokens
        return "tool_calls" if is_complete else super()._finish_reason()


@dataclass(eq=False)
class CompletionChoice(TextChoice):
    """A text completion's choice. With `max_tokens` at 0, it hides the token that the engine still samples."""

    prompt: str
    echo: bool
    _has_started = False

    def usage(self) -> Usage:
        return super().usage()._replace(completion_tokens=0) if self.request.max_tokens == 0 else super().usage()

    def _finish_reason(self) -> str:
        return "length" if self.request.max_tokens == 0 else super()._finish_reason()

    def _deltas(self, index: int, text: str, logprobs: Logprobs | None, stream: bool) -> list[Event]:
        if self.request.max_tokens == 0:
            text, logprobs = "", None
        elif not self.model.prompts.tokenizer:  # It writes token ids, as `ingot generate` does.
            tokens = self.reply.token_ids[-1:] if stream else self.reply.token_ids
            text = ("," if self._has_started else "") + ",".join(map(str, tokens))
        events: list[Event] = [TextDelta(index, text, bool(self.reply.finish_reason), logprobs)]
        if not self._has_started and (self.echo or self._vocabulary):
            events.insert(0, self._prompt_echo(index))
        self._has_started = True
        return events

    def _prompt_echo(self, index: int) -> PromptEcho:
        echo = PromptEcho(index, len(self.prompt), self.prompt if self.echo else "")
        if not (self.echo and self._vocabulary):
            return echo
        request, bytes_of = self.reply.request, self._vocabulary.bytes_of
        logprobs = Logprobs(request.prompt_logprobs, bytes_of)
        return echo._replace(first_token=bytes_of(request.tokens[0]), logprobs=logprobs)
