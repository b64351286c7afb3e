"""One of a request's `n` choices, which turns the engine's tokens into events."""

from abc import ABC, abstractmethod

from runtime.engine.reply import Reply
from runtime.scheduler.logprobs import ScoreList
from runtime.server.model import ServedModel
from runtime.server.protocol import Event, Finished, GenerationRequest, Logprobs, Usage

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
    def __init__(self, model: ServedModel, request: GenerationRequest, reply: Reply, is_first: bool) -> None:
        self.reply, self._model, self._is_first = reply, model, is_first
        self.token_bytes = _TOKEN_BYTES + logprob_bytes(request.logprobs)
        # A vocabulary takes a moment to make, which must not be spent between two steps.
        self._vocabulary = None if request.logprobs is None else model.vocabulary
        self._held = ScoreList()  # Of the tokens whose text is held back.
        self._ready = ScoreList()

    def next_events(self, index: int, stream: bool) -> list[Event]:
        """Take the reply's next token, and return the events that are then due for the choice at `index`."""
        text = self.reply.next_piece()
        logprobs = None
        if self._vocabulary:
            self._add_logprob(text)
        if not (stream or self.reply.finish_reason):
            return []
        if self._vocabulary and self._ready:
            logprobs = Logprobs(self._ready, self._vocabulary.bytes_of)
            self._ready = ScoreList()
        events = self._deltas(index, text if stream else self.reply.text, logprobs, stream)
        if self.reply.finish_reason:
            events.append(Finished(index, self._finish_reason(), self.usage()))
        return events

    def usage(self) -> Usage:
        reply = self.reply
        if not self._is_first:
            return Usage(len(reply.token_ids))
        evicted = reply.evicted_tokens if self._model.engine.window else None
        return Usage(len(reply.token_ids), reply.prompt_tokens, reply.cached_tokens, evicted)

    @abstractmethod
    def _deltas(self, index: int, text: str, logprobs: Logprobs | None, stream: bool) -> list[Event]:
        """Return the events for the text of one token if it is streamed, and otherwise of the whole reply."""

    def _finish_reason(self) -> str:
        return str(self.reply.finish_reason)

    def _add_logprob(self, text: str) -> None:
        """Release logprobs with their tokens' text. A stop token or stop string has no text, and so no logprob."""
        reply = self.reply
        score = reply.progress and reply.progress.score
        if score and score.token not in reply.request.stop_tokens:
            self._held.append(score)
        if text or (reply.finish_reason and reply.spoken_tokens is not None):
            self._ready.extend(self._held)
            self._held = ScoreList()
