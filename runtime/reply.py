"""A reply being generated: its text as a stream, why it ended, and how long it took."""

import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing

from runtime.text import Detokenizer, StopFilter


class Reply:
    """Iterate over it for pieces of text. The attributes describe what has been generated so far."""

    def __init__(
        self,
        tokens: Generator[int, None, None],
        prompt_tokens: int,
        limit: int,
        stop_tokens: Collection[int],
        stop: Sequence[str],
        detokenizer: Detokenizer | None,
    ) -> None:
        self.text = ""
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None  # "stop" or "length" once it has ended by itself.
        self.prompt_tokens = prompt_tokens
        self.steps = 0  # Calls of the model after the prompt.
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self._tokens, self._limit, self._stop_tokens = tokens, limit, stop_tokens
        self._stop, self._detokenizer = StopFilter(stop), detokenizer

    def __iter__(self) -> Iterator[str]:
        """Leaving the loop early ends the reply."""
        with closing(self):
            began = time.perf_counter()
            for token in self._tokens:
                piece = self._accept(token)
                if len(self.token_ids) == 1:
                    self.prefill_seconds = time.perf_counter() - began
                else:
                    self.decode_seconds += time.perf_counter() - began
                    self.steps += 1
                if self.finish_reason:
                    self.close()
                if piece:
                    yield piece
                began = time.perf_counter()  # The reader's time is not ours.

    def finish(self) -> "Reply":
        """Generate the rest without streaming."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Stop generating, and give the cache slots back."""
        self._tokens.close()

    def _accept(self, token: int) -> str:
        self.token_ids.append(token)
        is_stop = token in self._stop_tokens
        last, piece = is_stop or len(self.token_ids) == self._limit, ""
        if self._detokenizer:
            piece = "" if is_stop else self._detokenizer.push(token)
            piece = self._stop.push(piece + self._detokenizer.flush() if last else piece, last)
        if last or self._stop.stopped:
            self.finish_reason = "stop" if is_stop or self._stop.stopped else "length"
        self.text += piece
        return piece
