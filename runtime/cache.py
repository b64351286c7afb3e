"""The KV cache's bookkeeping. The device holds numbered slots; which token is in which is known only here."""

import heapq
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from runtime.errors import IngotError


class SlotPool:
    """Reference-counted slots. The lowest free one goes first, so sequences stay contiguous and memory untouched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._counts: list[int] = []  # One for each slot that was ever handed out.
        self._freed: list[int] = []  # A heap of exactly the slots whose count is 0.

    @property
    def free(self) -> int:
        return self.capacity - len(self._counts) + len(self._freed)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise IngotError(
                f"The cache's {self.capacity} slots are in use. Let another reply finish, or raise --cache-slots."
            )
        slots = [heapq.heappop(self._freed) for _ in range(min(count, len(self._freed)))]
        fresh = range(len(self._counts), len(self._counts) + count - len(slots))
        self._counts += [1] * len(fresh)
        self.share(slots)
        return [*slots, *fresh]

    def share(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._counts[slot] += 1

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._counts[slot] -= 1
            if not self._counts[slot]:
                heapq.heappush(self._freed, slot)


class CachedSequence:
    """Tokens that the model has read. The first `sinks` and a run of the last have slots; any between are evicted."""

    def __init__(self, pool: SlotPool, sinks: int = 0) -> None:
        self._pool = pool
        self.sinks = sinks  # It may be changed only while nothing is evicted.
        self.tokens, self.slots = array("i"), array("i")

    @property
    def evicted(self) -> int:
        return len(self.tokens) - len(self.slots)

    def extend(self, tokens: Sequence[int]) -> None:
        self.slots.extend(self._pool.take(len(tokens)))
        self.tokens.extend(tokens)

    def skip(self, tokens: Sequence[int]) -> None:
        """Count tokens as evicted without their having been read. The sequence must hold its sinks and no more."""
        self.tokens.extend(tokens)

    def evict(self, keep: int) -> None:
        """Drop the oldest tokens that are not sinks, until `keep` are left."""
        self._drop(slice(self.sinks, self.sinks + max(0, len(self.slots) - keep)))

    def truncate(self, length: int) -> None:
        self._drop(slice(self._held_of(length), None))
        del self.tokens[length:]

    def reusable(self, tokens: Sequence[int], sinks: int, needed: int) -> int:
        """How much of `tokens` need not be read again, if going back must leave `needed` recent ones in the cache."""
        common = common_length(self.tokens, tokens)
        is_enough = common == len(self.tokens) or common - self.evicted - sinks >= needed
        return common if not self.evicted or (sinks == self.sinks and is_enough) else min(common, sinks, self.sinks)

    def fork(self, length: int) -> "CachedSequence":
        """A new sequence that shares the slots of the first `length` tokens."""
        fork = CachedSequence(self._pool, self.sinks)
        fork.tokens, fork.slots = self.tokens[:length], self.slots[: self._held_of(length)]
        self._pool.share(fork.slots)
        return fork

    def _held_of(self, length: int) -> int:
        """How many of the first `length` tokens have slots."""
        return max(min(length, self.sinks), length - self.evicted)

    def _drop(self, places: slice) -> None:
        dropped = self.slots[places]
        del self.slots[places]
        self._pool.release(dropped)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of the start that the two share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length
