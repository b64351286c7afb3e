"""SHARK-Studio's stateful entry points, on one sequence in an engine's cache."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime.engine.engine import Engine
from runtime.scheduler.kv_cache import CachedSequence
from runtime.system.errors import IngotError

_RECENT_AFTER_EVICTION = 252  # As in SHARK-Studio, whose scripts count on the room that this leaves.


class Token(np.ndarray[Any, np.dtype[np.int64]]):
    """int64 `[1, 1]`. Scripts that expect IREE's device array call `to_host` on it."""

    def to_host(self) -> NDArray[np.int64]:
        return np.asarray(self)


def token_row(token_ids: Any) -> list[int]:
    """Return the ids in a list, or in an array of NumPy, torch or IREE on any device."""
    on_host = next((getattr(token_ids, name)() for name in ("to_host", "cpu") if hasattr(token_ids, name)), token_ids)
    try:
        ids = np.atleast_2d(np.asarray(on_host))
    except (ValueError, TypeError) as error:
        raise IngotError("Give token ids as a list or an array, of shape [n] or [1, n].") from error
    if ids.shape[:-1] != (1,):
        raise IngotError(f"The token ids have shape {list(ids.shape)}, but must be [n] or [1, n].")
    return list(ids[0].tolist())


class Session:
    """A stateful sequence. The `run_` methods take token ids `[n]` or `[1, n]`, and return the greedy next token."""

    def __init__(self, engine: Engine, sequence: CachedSequence) -> None:
        self._engine, self._sequence = engine, sequence

    def run_initialize(self, token_ids: ArrayLike) -> Token:
        """Empty the cache, and prefill a prompt."""
        tokens = self._checked(token_ids, held=0)
        self._engine.scheduler.free(self._sequence)
        self._sequence.sinks = self._engine.limits.sinks()
        return self._next_token(tokens)

    def run_cached_initialize(self, token_ids: ArrayLike) -> Token:
        """Prefill more tokens after those in the cache."""
        return self._next_token(self._checked(token_ids, self.get_seq_step()))

    def run_forward(self, token_id: ArrayLike) -> Token:
        """Decode one generated token."""
        tokens = self._checked(token_id, self.get_seq_step())
        if len(tokens) != 1:
            raise IngotError(f"run_forward takes one token, not {len(tokens)}. run_cached_initialize takes several.")
        return self._next_token(tokens, generated=1)

    def get_seq_step(self) -> int:
        """Return how many tokens are in the cache."""
        return len(self._sequence.slots)

    def evict_kvcache_space(self) -> int:
        """Keep only the sinks and the last 252 tokens, and return `get_seq_step()`."""
        if not self._engine.window:
            raise IngotError("Streaming is off, so nothing can be evicted. Give streaming_llm=True.")
        self._engine.scheduler.evict(self._sequence, self._sequence.sinks + _RECENT_AFTER_EVICTION)
        return self.get_seq_step()

    def _checked(self, token_ids: ArrayLike, held: int) -> list[int]:
        tokens = self._engine.prompts.checked(token_row(token_ids))
        self._engine.limits.max_new_tokens(held + len(tokens))
        return tokens

    def _next_token(self, tokens: list[int], generated: int = 0) -> Token:
        logits = self._engine.scheduler.prefill(self._sequence, tokens, 1, generated)
        return logits.argmax(1, keepdims=True).view(Token)
