"""A reply being generated: its text as a stream, why it ended, and how long it took."""

import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing

from runtime.reader import Progress
from runtime.text import Detokenizer, StopFilter


class Reply:
    """Iterate over it for pieces of text. The attributes describe what has been generated so far."""

    def __init__(
        self,
        calls: Generator[Progress, None, None],
        prompt_tokens: int,
        notice: str | None,
        limit: int,
        stop_tokens: Collection[int],
        stop: Sequence[str],
        detokenizer: Detokenizer | None,
    ) -> None:
        self.text = ""
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None  # "stop" or "length" once it has ended by itself.
        self.prompt_tokens = prompt_tokens
        self.notice = notice  # What was dropped from a prompt that is longer than the window.
        self.progress: Progress | None = None
        self.steps = 0  # Calls of the model after the prompt.
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self._calls, self._limit, self._stop_tokens = calls, limit, stop_tokens
        self._stop, self._detokenizer = StopFilter(stop), detokenizer

    @property
    def evicted_tokens(self) -> int:
        return self.progress.evicted if self.progress else 0

    @property
    def spoken_tokens(self) -> list[int] | None:
        """The tokens of `text`, or None if it ends in the middle of them."""
        if self._stop.has_cut:
            return None
        return self.token_ids[:-1] if self.finish_reason == "stop" else self.token_ids

    def __iter__(self) -> Iterator[str]:
        """Leaving the loop early ends the reply."""
        with closing(self.pieces()) as pieces:
            yield from filter(None, pieces)

    def pieces(self) -> Generator[str, None, None]:
        """One for each call of the model, even if it gave no text, and an empty one before the first."""
        with closing(self):
            began = time.perf_counter()
            for progress in self._calls:
                self.progress = progress
                piece = "" if progress.token is None else self._accept(progress.token)
                if len(self.token_ids) <= 1:
                    self.prefill_seconds += time.perf_counter() - began
                else:
                    self.decode_seconds += time.perf_counter() - began
                    self.steps += 1
                if self.finish_reason:
                    self.close()
                yield piece
                began = time.perf_counter()  # The reader's time is not ours.

    def finish(self) -> "Reply":
        """Generate the rest without streaming."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Stop generating, and give the cache slots back."""
        self._calls.close()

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
