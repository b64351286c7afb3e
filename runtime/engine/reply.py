"""A reply being generated: its text as a stream, why it ended, and how long it took."""

import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from runtime.format.sparsity import Sparsity
from runtime.scheduler.request import GenerationRequest, RequestOutput
from runtime.scheduler.scheduler import Scheduler
from runtime.text.detokenizer import Detokenizer, StopFilter
from runtime.text.thoughts import Phase, ThoughtParser

if TYPE_CHECKING:
    from runtime.engine.calls import CallCollector


class Reply:
    """A request's output. Iterate over it for pieces of its answer. The attributes describe what has come so far."""

    def __init__(
        self,
        scheduler: Scheduler,
        request: GenerationRequest,
        notice: str | None,
        stop: Sequence[str],
        detokenizer: Detokenizer | None,
        thoughts: ThoughtParser | None = None,
        marks: Collection[int] = (),
    ) -> None:
        """`marks` are the special tokens that the detokenizer spells only so that `thoughts` can find them."""
        self.text = self.reasoning_content = ""
        self.answer_start = 0  # The tokens before this are the thought and its marks.
        self.token_ids: list[int] = []
        self.drafted: list[bool] = []  # For each token, whether it was an accepted draft token.
        self.drafted_spans: list[tuple[int, int]] = []  # Where in `text` those are.
        self.finish_reason: str | None = None  # "stop", "length" or "tool_calls" once it has ended by itself.
        self.prompt_tokens = request.prompt_length
        self.notice = notice  # What was dropped from a prompt that is longer than the window.
        self.progress: RequestOutput | None = None
        self.prefill_seconds = self.decode_seconds = 0.0
        self.request = request
        self.tool_calls: list[dict[str, Any]] = []
        self.collector: CallCollector | None = None  # With one, calls go to `tool_calls` and not to `text`.
        self._scheduler, self._detokenizer = scheduler, detokenizer
        self._thoughts, self._marks = thoughts, marks
        self._stop = StopFilter(stop)
        self._is_submitted = self._is_closed = False

    @property
    def steps(self) -> int:
        """The number of decode steps."""
        return max(len(self.token_ids) - 1, 0) - sum(self.drafted[:-1])

    @property
    def sparsity(self) -> Sparsity | None:
        """What the build's thresholds have pruned, once a generated token has been computed."""
        return Sparsity.of(self.request.sparsity_stats.tolist(), self._scheduler.model.manifest.thresholds)

    @property
    def experts_skipped(self) -> float | None:
        """In a build that prunes experts, the share of them that the reply's steps did not run."""
        skipping = self._scheduler.model.manifest.skipping
        return skipping.share(self.request.sparsity_stats.tolist()) if skipping else None

    @property
    def cached_tokens(self) -> int:
        return self.request.cached_tokens or 0

    @property
    def evicted_tokens(self) -> int:
        return self.progress.evicted if self.progress else 0

    @property
    def reasoning_tokens(self) -> int:
        return self._thoughts.thought_tokens if self._thoughts else 0

    @property
    def is_thinking(self) -> bool:
        return bool(self._thoughts and self._thoughts.phase is Phase.THOUGHT)

    @property
    def stop_string(self) -> str | None:
        """The one that ended it."""
        return self._stop.matched

    @property
    def text_tokens(self) -> list[int] | None:
        """The tokens of `text` and any thought, or None if the text ends in the middle of them."""
        if self._stop.has_cut:
            return None
        return self.token_ids[:-1] if self.finish_reason == "stop" else self.token_ids

    def __iter__(self) -> Iterator[str]:
        """Yield pieces of text. Leaving the loop early ends the reply."""
        with closing(self.pieces()) as pieces:
            yield from filter(None, pieces)

    def pieces(self) -> Generator[str, None, None]:
        """Submit the request and step. Yield "" at once, then a piece for each token, or step without a token."""
        with closing(self):
            if not (self._is_submitted or self._is_closed):
                self._is_submitted = True
                self._scheduler.submit([self.request])
                self.progress = self.request.progress
                yield ""
            while not self._is_closed:
                began = time.perf_counter()
                is_decoding = bool(self.token_ids)
                if not self.has_output:
                    self._scheduler.step()
                piece = self.next_piece()
                if is_decoding:
                    self.decode_seconds += time.perf_counter() - began
                elif not (self.progress and self.progress.is_waiting):
                    self.prefill_seconds += time.perf_counter() - began
                yield piece

    @property
    def has_output(self) -> bool:
        """Whether `next_piece` has a token to take, or an error to raise."""
        return not self._is_closed and bool(self.request.outputs or self.request.error)

    def next_piece(self) -> str:
        """Take the next token that has been sampled, if there is one, and return what it adds to the answer."""
        if not self.request.outputs:
            if self.request.error:
                self.close()
                raise self.request.error
            self.progress = self.request.progress
            return ""
        self.progress = self.request.outputs.popleft()
        assert self.progress.token is not None
        self.drafted.append(self.progress.is_drafted)
        return self._append(self.progress.token)

    def finish(self) -> "Reply":
        """Generate the rest without streaming."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Stop generating, and free the cache slots. It takes no lock, since the garbage collector calls it."""
        self._is_closed = self.request.is_finished = True

    def _append(self, token: int) -> str:
        self.token_ids.append(token)
        is_stop = token in self.request.stop_tokens
        is_last = is_stop or len(self.token_ids) == self.request.params.max_tokens
        piece = ""
        if self._detokenizer:
            piece = "" if is_stop else self._detokenizer.push(token)
            piece += self._detokenizer.flush() if is_last else ""
            piece = self._stop.push(self._without_thought(piece, is_last), is_last)
        if is_last or self._stop.matched:
            self.finish_reason = "stop" if is_stop or self._stop.matched else "length"
            self.close()
        if self.collector:
            piece = self.collector.content_of(piece, bool(self.finish_reason))
            if is_stop and (calls := self.collector.calls()):  # Those that were cut off are not ready to be made.
                self.tool_calls, self.finish_reason = calls, "tool_calls"
        if piece and self.drafted[-1]:
            self.drafted_spans.append((len(self.text), len(self.text) + len(piece)))
        self.text += piece
        return piece

    def _without_thought(self, piece: str, is_last: bool) -> str:
        if not (self._thoughts and self._detokenizer) or self._thoughts.is_past_marks:
            return piece
        thought, answer = self._thoughts.push(piece, is_last)
        self.reasoning_content += thought
        if self._thoughts.is_past_marks:
            self._detokenizer.hide(self._marks)
        if self._thoughts.has_marks:
            self.answer_start = len(self.token_ids) - bool(answer)
        return answer
