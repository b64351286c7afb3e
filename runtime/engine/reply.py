"""A reply being generated: its text as a stream, why it ended, and how long it took."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from runtime.format.sparsity import Sparsity
from runtime.scheduler.request import Drawing, Progress
from runtime.scheduler.scheduler import Scheduler
from runtime.text.detokenizer import Detokenizer, StopFilter


class Reply:
    """Iterate over it for pieces of text. The attributes describe what has been generated so far."""

    def __init__(
        self,
        scheduler: Scheduler,
        request: Drawing,
        notice: str | None,
        stop: Sequence[str],
        detokenizer: Detokenizer | None,
    ) -> None:
        self.text = ""
        self.token_ids: list[int] = []
        self.drafted: list[bool] = []  # Of each token, whether it was guessed ahead.
        self.drafted_spans: list[tuple[int, int]] = []  # Where in `text` those are.
        self.finish_reason: str | None = None  # "stop" or "length" once it has ended by itself.
        self.prompt_tokens = request.prompt_length
        self.notice = notice  # What was dropped from a prompt that is longer than the window.
        self.progress: Progress | None = None
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self.request = request
        self._scheduler, self._stop, self._detokenizer = scheduler, StopFilter(stop), detokenizer
        self._is_submitted = self._is_closed = False

    @property
    def steps(self) -> int:
        """Calls of the model after the prompt."""
        return max(len(self.token_ids) - 1, 0) - sum(self.drafted[:-1])

    @property
    def sparsity(self) -> Sparsity | None:
        """What the build's thresholds have pruned, once a generated token has been read."""
        return self._scheduler.sparsity(self.request)

    @property
    def experts_skipped(self) -> float | None:
        """In a build that prunes experts, the share of them that the reply's steps did not run."""
        return self._scheduler.experts_skipped(self.request)

    @property
    def cached_tokens(self) -> int:
        return self.request.cached or 0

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
        """One for each token, and for each call of the model that gave none, and an empty one before the first."""
        with closing(self):
            if not (self._is_submitted or self._is_closed):
                self._is_submitted = True
                self._scheduler.submit([self.request])
                self.progress = self.request.progress
                yield ""
            while not self._is_closed:
                began, is_first = time.perf_counter(), not self.token_ids
                if not self.has_news:
                    self._scheduler.step()
                piece = self.next_piece()
                if not is_first:
                    self.decode_seconds += time.perf_counter() - began
                elif not (self.progress and self.progress.is_waiting):
                    self.prefill_seconds += time.perf_counter() - began
                yield piece

    @property
    def has_news(self) -> bool:
        """Whether `next_piece` has a token to take, or a fault to raise."""
        return not self._is_closed and bool(self.request.drawn or self.request.error)

    def next_piece(self) -> str:
        """The text of a token that a step has already drawn, if there is one."""
        if not self.request.drawn:
            if self.request.error:
                self.close()
                raise self.request.error
            self.progress = self.request.progress
            return ""
        self.progress = self.request.drawn.popleft()
        assert self.progress.token is not None
        self.drafted.append(self.progress.is_drafted)
        return self._accept(self.progress.token)

    def finish(self) -> "Reply":
        """Generate the rest without streaming."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Stop generating, and give the cache slots back. It takes no lock, since the garbage collector calls it."""
        self._is_closed = self.request.is_over = True

    def _accept(self, token: int) -> str:
        self.token_ids.append(token)
        is_stop = token in self.request.stop_tokens
        last, piece = is_stop or len(self.token_ids) == self.request.limit, ""
        if self._detokenizer:
            piece = "" if is_stop else self._detokenizer.push(token)
            piece = self._stop.push(piece + self._detokenizer.flush() if last else piece, last)
        if last or self._stop.stopped:
            self.finish_reason = "stop" if is_stop or self._stop.stopped else "length"
            self.close()
        if piece and self.drafted[-1]:
            self.drafted_spans.append((len(self.text), len(self.text) + len(piece)))
        self.text += piece
        return piece
