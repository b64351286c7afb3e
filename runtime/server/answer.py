"""What a chat completion and a plain one have in common: choices that grow a token at a time, and usage."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.reply import Reply
from runtime.sampling import Score
from runtime.server.fields import Common
from runtime.server.model import ServedModel
from runtime.server.shapes import Usage

Json = Mapping[str, Any]


class Choice(ABC):
    def __init__(self, index: int, reply: Reply) -> None:
        self.index, self.reply = index, reply
        self._unsent: list[Score] = []

    @property
    def generated(self) -> int:
        return len(self.reply.token_ids)

    def first_parts(self) -> list[Json]:
        return []

    @abstractmethod
    def parts(self, piece: str) -> list[Json]:
        """Takes the reply's next token, and gives an entry of `choices` for each chunk that it makes."""

    @abstractmethod
    def whole(self) -> Json:
        """Its entry of `choices`, once it has ended."""

    def _scores(self, piece: str) -> list[Score]:
        """Of the tokens that this piece is the text of. A stop token or string has no text, and so no score."""
        reply = self.reply
        if (score := reply.progress and reply.progress.score) and score.token not in reply.request.stop_tokens:
            self._unsent.append(score)
        if not (piece or (reply.finish_reason and reply.spoken_tokens is not None)):
            return []
        scores, self._unsent = self._unsent, []
        return scores


class Answer:
    def __init__(self, model: ServedModel, request: Common, choices: Sequence[Choice], is_chat: bool) -> None:
        self.choices, self.is_streamed = choices, bool(request.stream)
        self._per_prompt, self._has_window = request.per_prompt, bool(model.engine.window)
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"chat.completion{'.chunk' * self.is_streamed}" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }

    @property
    def is_finished(self) -> bool:
        return all(each.reply.finish_reason for each in self.choices)

    def chunk(self, part: Json) -> Json:
        return {**self._head, "choices": [part], **({"usage": None} if self._streams_usage else {})}

    def last_chunks(self) -> list[Json]:
        return [{**self._head, "choices": [], "usage": self.usage()}] if self._streams_usage else []

    def whole(self) -> Json:
        return {**self._head, "choices": [each.whole() for each in self.choices], "usage": self.usage()}

    def usage(self) -> Usage:
        """A prompt counts once, however many choices follow it."""
        firsts = [each.reply for each in self.choices[:: self._per_prompt]]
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

    def close(self) -> None:
        for each in self.choices:
            each.reply.close()
