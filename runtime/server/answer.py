"""An answer is choices that grow a token at a time. Chat completions and plain ones share a way to send them."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runtime.engine.reply import Reply
from runtime.scheduler.logprobs import ScoreList
from runtime.server.errors import Refusal
from runtime.server.fields import Common
from runtime.server.lazy_json import ASCII, json_pieces
from runtime.server.model import ServedModel
from runtime.server.shapes import Usage

Json = Mapping[str, Any]  # As `json_pieces` takes it.

_CHOICE_BYTES = 32_000  # Its objects, and the parts of a stream that may wait for the client.
_PROMPT_TOKEN_BYTES = 12  # Its id in the request and in the sequence, and its slot.
_TOKEN_BYTES = 200  # A generated one is also in the reply's lists and in its text.


def choice_bytes(prompt_tokens: int) -> int:
    """Estimate the memory of one choice before it has generated anything."""
    return _CHOICE_BYTES + _PROMPT_TOKEN_BYTES * prompt_tokens


def score_bytes(top_logprobs: int | None) -> int:
    """Return what a `ScoreList` takes for each token."""
    return 0 if top_logprobs is None else 8 * (1 + top_logprobs)


class Choice(ABC):
    def __init__(self, index: int, reply: Reply) -> None:
        self.index, self.reply = index, reply

    @property
    def generated(self) -> int:
        return len(self.reply.token_ids)

    @abstractmethod
    def parts(self, piece: str) -> list[Json]:
        """Takes the reply's next token, and gives what a stream is to send of it."""


class Answer(ABC):
    """`opening`, `written` and `ending` give the text of its stream."""

    keep_alive = ":\n\n"
    token_bytes = _TOKEN_BYTES  # The memory that each generated token adds.

    def __init__(self, choices: Sequence[Choice], is_streamed: bool, per_prompt: int = 1) -> None:
        self.choices, self.is_streamed = choices, is_streamed
        # A prompt counts once, however many choices follow it.
        self.firsts = [each.reply for each in choices[::per_prompt]]

    @property
    def is_finished(self) -> bool:
        return all(each.reply.finish_reason for each in self.choices)

    def opening(self) -> str:
        return ""

    @abstractmethod
    def written(self, part: Json) -> Iterator[str]: ...

    @abstractmethod
    def ending(self, refusal: Refusal | None) -> str: ...

    def close(self) -> None:
        for each in self.choices:
            each.reply.close()


class OpenAiChoice(Choice):
    """Each of its parts is an entry of a chunk's `choices`."""

    def __init__(self, index: int, reply: Reply, is_streamed: bool) -> None:
        super().__init__(index, reply)
        self._is_streamed = is_streamed
        self._unsent = ScoreList()
        self._all_scores = ScoreList()  # Unless it is streamed.

    def first_parts(self) -> list[Json]:
        return []

    @abstractmethod
    def whole(self) -> Json:
        """Its entry of `choices`, once it has ended."""

    def _scores(self, piece: str) -> ScoreList | None:
        """Of the tokens that this piece is the text of. A stop token or string has no text, and so no score."""
        reply = self.reply
        if (score := reply.progress and reply.progress.score) and score.token not in reply.request.stop_tokens:
            self._unsent.append(score)
        if not (self._unsent and (piece or (reply.finish_reason and reply.spoken_tokens is not None))):
            return None
        scores, self._unsent = self._unsent, ScoreList()
        if not self._is_streamed:
            self._all_scores.extend(scores)
        return scores


class OpenAiAnswer(Answer):
    choices: Sequence[OpenAiChoice]

    def __init__(self, model: ServedModel, request: Common, choices: Sequence[OpenAiChoice], is_chat: bool) -> None:
        super().__init__(choices, bool(request.stream), request.per_prompt)
        self.token_bytes += score_bytes(request.top_count)
        self._has_window = bool(model.engine.window)
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"chat.completion{'.chunk' * self.is_streamed}" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }

    def opening(self) -> str:
        parts = (part for choice in self.choices for part in choice.first_parts())
        return "".join(piece for part in parts for piece in self.written(part))

    def written(self, part: Json) -> Iterator[str]:
        yield "data: "
        yield from json_pieces(
            {**self._head, "choices": [part], **({"usage": None} if self._streams_usage else {})}, ASCII
        )
        yield "\n\n"

    def ending(self, refusal: Refusal | None) -> str:
        if refusal:
            return failure_event(refusal)
        usage = _event({**self._head, "choices": [], "usage": self.usage()}) if self._streams_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def whole(self) -> Json:
        return {**self._head, "choices": (each.whole() for each in self.choices), "usage": self.usage()}

    def usage(self) -> Usage:
        firsts = self.firsts
        prompt, generated = sum(each.prompt_tokens for each in firsts), sum(each.generated for each in self.choices)
        usage: Usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }
        if self._has_window:
            usage["evicted_tokens"] = sum(each.evicted_tokens for each in firsts)
        return usage


def failure_event(refusal: Refusal) -> str:
    return _event(refusal.body)


def _event(value: object) -> str:
    return f"data: {ASCII.encode(value)}\n\n"
