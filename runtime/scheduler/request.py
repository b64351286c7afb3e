"""Requests: tokens to compute into a cached sequence, and what to do with their logits."""

from array import array
from collections import deque
from collections.abc import Callable, Collection, Container, Sequence
from typing import NamedTuple

import numpy as np

from runtime.format.batch import Chunk
from runtime.format.sparsity import STATS_WIDTH
from runtime.scheduler.kv_cache import CachedSequence
from runtime.scheduler.logprobs import Logprob, LogprobList, compute_logprob
from runtime.scheduler.sampling import Floats, Sampler
from runtime.scheduler.speculation.ngram import NgramProposer
from runtime.scheduler.speculation.settings import Speculation
from runtime.system.advice import option
from runtime.system.errors import IngotError
from runtime.text.thoughts import Phase

MAX_PENDING_OUTPUTS = 8  # A request pauses once its reader is so many tokens behind, and may then be preempted.


class Prompt(NamedTuple):
    tokens: list[int]
    sinks: int
    turn_start: int = 0  # The tokens before this are a conversation's earlier turns.
    phase: Phase = Phase.ANSWER  # In which the reply starts.
    thought_marks: int = 0  # So many of its last tokens open a thought, or close it too. Later turns may lack them.
    is_continued: bool = False  # Whether the reply's text joins on to the prompt's.


class RequestOutput(NamedTuple):
    """A request's state after a step, with the token that it sampled."""

    token: int | None  # None if it sampled none.
    prefilled: int  # Prompt tokens computed so far, not counting cache hits.
    uncomputed: int
    sinks: int
    held: int  # Tokens in the KV cache, sinks included.
    evicted: int  # These came straight after the sinks.
    is_waiting: bool = False  # For room in the cache.
    logprob: Logprob | None = None
    is_drafted: bool = False  # Whether the token is an accepted draft token, so that the same step gave the next too.


class Request:
    """Tokens for the scheduler to compute. Only it changes them, but any thread may set `is_finished` to abort."""

    joins_prefix_cache = True  # When it finishes. If not, its sequence keeps its slots until the owner frees it.

    def __init__(self, prompt: Prompt, sequence: CachedSequence, logits_from: int, reuse_prefix: bool) -> None:
        self.tokens = array("i", prompt.tokens)
        self.prompt_length = len(self.tokens)  # Any later tokens count as generated, even when they are recomputed.
        self.sequence = sequence  # Those of `tokens` that have been computed.
        self.sinks = prompt.sinks
        self.reuse_prefix = reuse_prefix
        self.sparsity_stats = np.zeros(STATS_WIDTH)  # Summed over the tokens that gave logits.
        self.progress: RequestOutput | None = None
        self.cached_tokens: int | None = None  # The prefix cache's hit when it was first admitted.
        self.longest_match = 0  # The hit that it would have had, if windowed or recurrent layers kept everything.
        self.resume_points = set[int]()  # Lengths at which a later prompt is likely to need a hybrid's state,
        self.message_ends = set[int]()  # and at which an edit may.
        self.error: Exception | None = None
        self.is_running = self.is_finished = False
        self.group: object = None  # The same for requests that were submitted together, such as `n` choices.
        self.awaited_prefix: tuple[Request, int] | None = None  # It waits for that request to prefill so many tokens.
        self._turn_start, self._thought_marks = prompt.turn_start, prompt.thought_marks
        self._logits_from = logits_from  # The next position whose logits it needs.
        self._skip_to = 0  # If not 0, the tokens from the sinks up to here are too old to prefill.
        self._prefilled = 0

    @property
    def is_paused(self) -> bool:
        return False

    @property
    def max_cache_hit(self) -> int:
        """The longest prefix that may come from the cache, which holds no logits."""
        return min(self._logits_from, len(self.tokens) - 1)

    @property
    def num_uncomputed(self) -> int:
        """The most tokens that the next chunk can have."""
        return (self.sinks if self._skip_to else len(self.tokens)) - len(self.sequence.tokens)

    def min_recent(self, recent: int) -> int:
        """Return how many recent tokens its sequence must still hold after going back, as a retry does.

        A prompt on its own needs a whole window, so reuse changes no result. A conversation goes on with half of
        one, provided that this covers the turn.
        """
        return min(max(recent // 2, len(self.tokens) - self._turn_start), recent - 1)

    def start(self, recent: int, usable_length: Callable[[CachedSequence, int], int]) -> None:
        """Mark it as running, from the prefix in its sequence. A conversation prefills at most a window of history."""
        self.is_running = True
        self.sequence.sinks = self.sinks
        for length in range(self.prompt_length - self._thought_marks, self.prompt_length + 1):
            self.sequence.mark_boundary(length)
        self.sequence.resume_points = self.longest_match, self.prompt_length
        self.resume_points |= {
            self.longest_match,
            self.prompt_length - max(self._thought_marks, 1),
            self.prompt_length - 1,
        }
        self._skip_to = 0
        first_needed = min(self._turn_start, len(self.tokens) - recent)
        if first_needed > max(self.sinks, len(self.sequence.tokens) + 1):  # A reply's last token is never computed.
            self.sequence.truncate(usable_length(self.sequence, min(self.sinks, len(self.sequence.tokens))))
            self._skip_to = first_needed
        if self.cached_tokens is None:
            self.cached_tokens = len(self.sequence.tokens)
        self.skip_old_history()
        self.update_progress()

    def skip_old_history(self) -> None:
        if self._skip_to and len(self.sequence.tokens) == self.sinks:
            self.sequence.tokens.extend(self.tokens[self.sinks : self._skip_to])  # With no slots, they are evicted.
            self._skip_to = 0

    def next_chunk(self, count: int) -> Chunk:
        """Allocate slots for the next `count` tokens, and return them as the model's input."""
        cached = self.sequence
        end = len(cached.tokens) + count
        tokens = self.tokens[end - count : end]
        cached.extend(tokens)
        num_logits, generated = (min(count, max(0, end - start)) for start in (self._logits_from, self.prompt_length))
        state = cached.sinks, cached.evicted, cached.tenant
        return Chunk(tokens, cached.slots[:], num_logits, *state, (), generated, cached.is_long)

    def process_logits(self, chunk: Chunk, logits: Floats, draft_tokens: Container[int] = ()) -> None:
        """Take the logits that a chunk asked for. The model has also computed `draft_tokens` for the next position."""
        self._logits_from += chunk.num_logits

    def update_progress(self) -> RequestOutput:
        held = len(self.sequence.slots)
        uncomputed = len(self.tokens) - len(self.sequence.tokens) - max(0, self._skip_to - self.sinks)
        cache = min(self.sequence.sinks, held), held, self.sequence.evicted
        self.progress = RequestOutput(None, self._prefilled, uncomputed, *cache, is_waiting=not self.is_running)
        return self.progress

    def fail(self, error: Exception) -> None:
        if isinstance(error, MemoryError):
            error = IngotError(f"The machine ran out of memory in a step. Free some, or lower {option('cache_slots')}.")
        self.error = error
        self.is_finished = True


class PrefillRequest(Request):
    """A request that appends tokens to a sequence and keeps their last `num_logits` logits, without sampling."""

    joins_prefix_cache = False

    def __init__(self, sequence: CachedSequence, tokens: Collection[int], num_logits: int, generated: int) -> None:
        super().__init__(Prompt([], sequence.sinks), sequence, len(sequence.tokens) + len(tokens) - num_logits, False)
        self.tokens = sequence.tokens + array("i", tokens)
        self.prompt_length = len(self.tokens) - generated
        self.logits: list[Floats] = []

    def process_logits(self, chunk: Chunk, logits: Floats, draft_tokens: Container[int] = ()) -> None:
        super().process_logits(chunk, logits)
        self.logits.append(logits)
        if not self.num_uncomputed:
            self.is_finished = True


class PoolingRequest(Request):
    """A request that prefills a text, and makes one vector of the hidden states in its slots."""

    def __init__(self, tokens: list[int], sequence: CachedSequence, pool: Callable[[Sequence[int]], Floats]) -> None:
        super().__init__(Prompt(tokens, 0), sequence, len(tokens), reuse_prefix=True)
        self._pool = pool
        self.vector: Floats | None = None

    def process_logits(self, chunk: Chunk, logits: Floats, draft_tokens: Container[int] = ()) -> None:
        if not self.num_uncomputed:
            self.vector = self._pool(chunk.slots)
            self.is_finished = True


class GenerationParams(NamedTuple):
    max_tokens: int
    reuse_prefix: bool
    logprobs: int | None  # If not None, each token comes with its logprob and this many top logprobs.
    prompt_logprobs: bool
    speculation: Speculation


class GenerationRequest(Request):
    """A request that prefills a prompt and then decodes, until a stop token or `max_tokens`."""

    def __init__(
        self, prompt: Prompt, sequence: CachedSequence, sampler: Sampler, stop: Container[int], params: GenerationParams
    ) -> None:
        super().__init__(prompt, sequence, 0 if params.prompt_logprobs else len(prompt.tokens) - 1, params.reuse_prefix)
        self.sampler, self.stop_tokens, self.params = sampler, stop, params
        self.outputs = deque[RequestOutput]()  # One for each sampled token that the reader has not taken yet.
        self.prompt_logprobs = LogprobList()  # From the prompt's second token on.
        self.ngram_proposer = NgramProposer()

    @property
    def is_paused(self) -> bool:
        return len(self.outputs) >= MAX_PENDING_OUTPUTS

    @property
    def tokens_left(self) -> int:
        return self.params.max_tokens - len(self.tokens) + self.prompt_length

    def is_decoding(self, chunk: Chunk) -> bool:
        return len(chunk.tokens) == chunk.num_logits == 1 and len(self.tokens) > self.prompt_length

    def process_logits(self, chunk: Chunk, logits: Floats, draft_tokens: Container[int] = ()) -> None:
        first_predicted = self._logits_from + 1
        super().process_logits(chunk, logits)
        if len(self.tokens) == self.prompt_length:
            self._prefilled += len(chunk.tokens)
        progress = self.update_progress()
        for position, row in enumerate(logits, first_predicted):
            if position < len(self.tokens):
                self.prompt_logprobs.append(compute_logprob(row, self.tokens[position], self.params.logprobs or 0))
                continue
            token = self.sampler.sample(row)
            logprob = None if self.params.logprobs is None else compute_logprob(row, token, self.params.logprobs)
            self.outputs.append(progress._replace(token=token, logprob=logprob, is_drafted=token in draft_tokens))
            self.tokens.append(token)
            if token in self.stop_tokens or not self.tokens_left:
                self.is_finished = True
