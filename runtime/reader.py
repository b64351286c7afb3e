"""Reads tokens into the cache, evicting as it goes, and holds the one loop that generates tokens."""

import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.batch import Batch, Run
from runtime.cache import CachedSequence, SlotPool
from runtime.limits import PREFILL_CHUNK, Limits
from runtime.sampling import Sampler
from runtime.step import Step


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    sinks: int
    start: int = 0  # What comes before is a conversation's earlier turns.


class Progress(NamedTuple):
    """A reply's state after a call of the model."""

    token: int | None  # None until the prompt has been read.
    read: int  # Of the prompt, not counting what was in the cache.
    unread: int
    sinks: int
    held: int  # In the cache, sinks included.
    evicted: int  # These came straight after the sinks.


class Reader:
    """Threads may share one. They take turns, a call of the model at a time."""

    def __init__(self, step: Step, limits: Limits) -> None:
        self._step, self._limits = step, limits
        self._pool, self._lock = SlotPool(limits.capacity), threading.RLock()
        self._idle: dict[CachedSequence, None] = {}  # Oldest first. They lose their slots when another needs them.
        self._previous = self.new_sequence()  # The last prompt's and reply's, in case the next prompt continues them.

    def new_sequence(self) -> CachedSequence:
        return CachedSequence(self._pool, self._limits.sinks())

    def clear(self, sequence: CachedSequence) -> None:
        with self._lock:
            self._idle.pop(sequence, None)
            sequence.truncate(0)

    def evict(self, sequence: CachedSequence, keep: int) -> None:
        with self._lock:
            sequence.evict(keep)

    def read(self, sequence: CachedSequence, tokens: Sequence[int], wanted: int) -> NDArray[np.float32]:
        """Append tokens to a sequence, and give the logits of the last `wanted`."""
        logits = []
        for start in range(0, len(tokens), PREFILL_CHUNK):
            chunk = tokens[start : start + PREFILL_CHUNK]
            rows = min(len(chunk), max(0, wanted - (len(tokens) - start - len(chunk))))
            with self._lock:
                logits.append(self._read_chunk(sequence, chunk, rows))
        return np.concatenate(logits)

    def draw(
        self, lease: AbstractContextManager[CachedSequence], prompt: Prompt, sampler: Sampler
    ) -> Generator[Progress, None, None]:
        """Tokens without end, until closed. `lease` gives a sequence that holds a start of the prompt."""
        with lease as sequence:
            read, unread = 0, prompt.tokens[len(sequence.tokens) :]

            def progress(token: int | None) -> Progress:
                held = len(sequence.slots)
                return Progress(token, read, len(unread) - read, min(sequence.sinks, held), held, sequence.evicted)

            while read < len(unread):
                yield progress(None)
                chunk = unread[read : read + PREFILL_CHUNK]
                read += len(chunk)
                logits = self.read(sequence, chunk, wanted=int(read == len(unread)))
            while True:
                token = sampler.draw(logits[0])
                yield progress(token)
                logits = self.read(sequence, [token], wanted=1)

    @contextmanager
    def borrow(self, prompt: Prompt, reuse: bool) -> Iterator[CachedSequence]:
        """For a prompt on its own. It reuses only what gives the same result as reading all of it."""
        with self._lock:
            needed = self._limits.recent(prompt.sinks) - 1
            length = self._previous.reusable(prompt.tokens[:-1], prompt.sinks, needed) if reuse else 0
            sequence = self._previous.fork(length)
            sequence.sinks = prompt.sinks
            self.clear(self._previous)
        try:
            yield sequence
        finally:
            with self._lock:
                self.clear(self._previous)
                self._previous, self._idle[sequence] = sequence, None

    @contextmanager
    def resume(self, sequence: CachedSequence, prompt: Prompt) -> Iterator[CachedSequence]:
        """For a conversation, which never reads more of its history than one window.

        Going back, as a retry does, cannot undo evictions. Half a window is then enough to go on with, provided that
        it covers the turn. With less, or once the slots have been taken, the last window is read afresh.
        """
        tokens, sinks, recent = prompt.tokens, prompt.sinks, self._limits.recent(prompt.sinks)
        with self._lock:
            self._idle.pop(sequence, None)
            needed = min(max(recent // 2, len(tokens) - prompt.start), recent - 1)
            sequence.truncate(sequence.reusable(tokens[:-1], sinks, needed))
            sequence.sinks = sinks
        try:
            first_seen = min(prompt.start, len(tokens) - recent)
            if first_seen > max(sinks, len(sequence.tokens) + 1):  # A reply's last token is always still unread.
                with self._lock:
                    sequence.truncate(sinks)
                if missing := tokens[len(sequence.tokens) : sinks]:
                    self.read(sequence, missing, wanted=0)
                sequence.skip(tokens[sinks:first_seen])
            yield sequence
        finally:
            with self._lock:
                self._idle[sequence] = None

    def _read_chunk(self, sequence: CachedSequence, chunk: Sequence[int], wanted: int) -> NDArray[np.float32]:
        window, length = self._limits.window, len(sequence.tokens)
        self._idle.pop(sequence, None)
        if window:
            sequence.evict(window - 1)
        while len(chunk) > self._pool.free and self._idle:
            self.clear(next(iter(self._idle)))
        try:
            sequence.extend(chunk)
            run = Run(chunk, sequence.slots, wanted, sequence.sinks, sequence.evicted)
            logits = self._step(Batch.causal([run], self._limits.reach))
        except BaseException:  # Ctrl-C too: a slot that may not have been written must never be reused.
            sequence.truncate(length)
            raise
        if window:
            sequence.evict(window)
        return logits
