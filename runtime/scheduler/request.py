"""What the scheduler works on: tokens to read into a sequence, and what to do with their logits."""

from array import array
from collections import deque
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.format.batch import Run
from runtime.format.sparsity import TALLY_WIDTH
from runtime.scheduler.kv_cache import CachedSequence
from runtime.scheduler.logprobs import Score, ScoreList, score
from runtime.scheduler.sampling import Sampler
from runtime.scheduler.speculation.ngram import Copier
from runtime.scheduler.speculation.settings import Speculation

MOST_AHEAD = 8  # Tokens drawn for a reply that nobody has come for. It then pauses, and its slots may be taken.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    sinks: int
    start: int = 0  # What comes before is a conversation's earlier turns.


class Progress(NamedTuple):
    """A request's state after a call of the model."""

    token: int | None  # None if the call drew none for it.
    read: int  # Of the prompt, not counting what was in the cache.
    unread: int
    sinks: int
    held: int  # In the cache, sinks included.
    evicted: int  # These came straight after the sinks.
    is_waiting: bool = False  # For room in the cache.
    score: Score | None = None
    is_drafted: bool = False  # Whether the token was guessed, so that the same call gave the next one too.


class Request:
    """Only the scheduler changes one, except that any thread may set `is_over` to give it up."""

    leaves_sequence_idle = True  # If not, the sequence keeps its slots until its owner clears it.

    def __init__(self, prompt: Prompt, sequence: CachedSequence, wanted_from: int, reuse: bool) -> None:
        self.tokens, self.sinks, self.sequence, self.reuse = array("i", prompt.tokens), prompt.sinks, sequence, reuse
        self.prompt_length = len(self.tokens)  # Any later tokens are generated, even when they are read again.
        self.tally = np.zeros(TALLY_WIDTH)  # The sum of its wanted tokens'.
        self.progress: Progress | None = None
        self.cached: int | None = None  # How much of the prompt was in the cache when it was first admitted.
        self.error: Exception | None = None
        self.is_running = self.is_over = False
        self.group: object = None  # The same for requests that were submitted together, such as `n` choices.
        # It waits for that request to read so many tokens, to share them.
        self.leader: tuple[Request, int] | None = None
        self._turn_start, self._wanted_from, self._gap_end, self._read = prompt.start, wanted_from, 0, 0

    @property
    def is_paused(self) -> bool:
        return False

    @property
    def most_reused(self) -> int:
        """How many of the first `tokens` need not be read if the cache has them."""
        return min(self._wanted_from, len(self.tokens) - 1)

    @property
    def unread(self) -> int:
        """How many tokens can be read in one run."""
        return (self.sinks if self._gap_end else len(self.tokens)) - len(self.sequence.tokens)

    def needed(self, recent: int) -> int:
        """How many recent tokens its sequence must still hold after going back, as a retry does.

        A prompt on its own needs a whole window, so reuse changes no result. A conversation goes on with half of
        one, provided that this covers the turn.
        """
        return min(max(recent // 2, len(self.tokens) - self._turn_start), recent - 1)

    def start(self, recent: int) -> None:
        """Its sequence holds a start of the tokens. A conversation never reads more of its history than one window."""
        self.sequence.sinks, self.is_running, self._gap_end = self.sinks, True, 0
        self.sequence.mark_end(self.prompt_length)
        first_seen = min(self._turn_start, len(self.tokens) - recent)
        if first_seen > max(self.sinks, len(self.sequence.tokens) + 1):  # A reply's last token is always still unread.
            self.sequence.truncate(self.sinks)
            self._gap_end = first_seen
        if self.cached is None:
            self.cached = len(self.sequence.tokens)
        self.cross_gap()
        self.note()

    def cross_gap(self) -> None:
        if self._gap_end and len(self.sequence.tokens) == self.sinks:
            self.sequence.skip(self.tokens[self.sinks : self._gap_end])
            self._gap_end = 0

    def next_run(self, count: int) -> Run:
        """Gives slots to the next tokens."""
        sequence, end = self.sequence, len(self.sequence.tokens) + count
        sequence.extend(tokens := self.tokens[end - count : end])
        wanted, generated = (min(count, max(0, end - start)) for start in (self._wanted_from, self.prompt_length))
        return Run(tokens, sequence.slots[:], wanted, sequence.sinks, sequence.evicted, sequence.tenant, (), generated)

    def take(self, run: Run, logits: NDArray[np.float32], guesses: Container[int] = ()) -> None:
        """The model has read a run, and these are the logits that it wanted. It has also read `guesses` after it."""
        self._wanted_from += run.wanted

    def note(self) -> Progress:
        sequence, held = self.sequence, len(self.sequence.slots)
        unread = len(self.tokens) - len(sequence.tokens) - max(0, self._gap_end - self.sinks)
        self.progress = Progress(
            None, self._read, unread, min(sequence.sinks, held), held, sequence.evicted, not self.is_running
        )
        return self.progress

    def fail(self, error: Exception) -> None:
        self.error, self.is_over = error, True


class Reading(Request):
    """Appends tokens to a sequence, and keeps the logits of the last `wanted`. The last `generated` count as such."""

    leaves_sequence_idle = False

    def __init__(self, sequence: CachedSequence, tokens: Collection[int], wanted: int, generated: int) -> None:
        super().__init__(Prompt([], sequence.sinks), sequence, len(sequence.tokens) + len(tokens) - wanted, reuse=False)
        self.tokens = sequence.tokens + array("i", tokens)
        self.prompt_length = len(self.tokens) - generated
        self.logits: list[NDArray[np.float32]] = []

    def take(self, run: Run, logits: NDArray[np.float32], guesses: Container[int] = ()) -> None:
        super().take(run, logits)
        self.logits.append(logits)
        if not self.unread:
            self.is_over = True


class Drawing(Request):
    """Draws tokens after a prompt. With `logprobs`, each comes with its score and that many of the likeliest."""

    def __init__(
        self,
        prompt: Prompt,
        sequence: CachedSequence,
        sampler: Sampler,
        *,
        limit: int,
        stop_tokens: Collection[int],
        reuse: bool,
        logprobs: int | None,
        score_prompt: bool,
        speculation: Speculation,
    ) -> None:
        super().__init__(prompt, sequence, 0 if score_prompt else len(prompt.tokens) - 1, reuse)
        self.limit, self.stop_tokens = limit, stop_tokens
        self.drawn = deque[Progress]()  # Those that nobody has come for yet.
        self.scores_prompt = score_prompt
        self.prompt_scores = ScoreList()  # From its second token on.
        self._sampler, self._logprobs = sampler, logprobs
        self.speculation, self.copier, self.temperature = speculation, Copier(), sampler.settings.temperature

    @property
    def is_paused(self) -> bool:
        return len(self.drawn) >= MOST_AHEAD

    @property
    def left(self) -> int:
        """How many more tokens it may draw."""
        return self.limit - len(self.tokens) + self.prompt_length

    def is_decoding(self, run: Run) -> bool:
        """Whether the run is just the token that it drew last."""
        return len(run.tokens) == run.wanted == 1 and len(self.tokens) > self.prompt_length

    def take(self, run: Run, logits: NDArray[np.float32], guesses: Container[int] = ()) -> None:
        first = self._wanted_from + 1
        super().take(run, logits)
        if len(self.tokens) == self.prompt_length:
            self._read += len(run.tokens)
        progress = self.note()
        for place, row in enumerate(logits, first):
            if place < len(self.tokens):
                self.prompt_scores.append(score(row, self.tokens[place], self._logprobs or 0))
            else:
                self._draw(row, progress, guesses)

    def _draw(self, logits: NDArray[np.float32], progress: Progress, guesses: Container[int]) -> None:
        token = self._sampler.draw(logits)
        scored = None if self._logprobs is None else score(logits, token, self._logprobs)
        self.drawn.append(progress._replace(token=token, score=scored, is_drafted=token in guesses))
        self.tokens.append(token)
        if token in self.stop_tokens or not self.left:
            self.is_over = True
