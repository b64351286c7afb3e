"""The KV cache's bookkeeping. The device holds numbered slots; which token is in which is known only here."""

import heapq
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from runtime.system.errors import IngotError

SHARED_BLOCK = 32  # Tokens. Within a scope, a prompt that only starts like another shares a multiple of this.


class SlotPool:
    """Reference-counted slots. The lowest free one goes first, so sequences stay contiguous and memory untouched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._counts: list[int] = []  # One for each slot that was ever handed out.
        self._freed: list[int] = []  # A heap of exactly the slots whose count is 0.

    @property
    def used(self) -> int:
        return len(self._counts) - len(self._freed)

    @property
    def free(self) -> int:
        return self.capacity - self.used

    @property
    def full(self) -> IngotError:
        return IngotError(f"The cache's {self.capacity} slots are in use. Raise --cache-slots.")

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise self.full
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

    def __init__(
        self, pool: SlotPool, sinks: int = 0, has_owner: bool = True, tenant: int = 0, scope: str | None = None
    ) -> None:
        self._pool = pool
        self.tenant = tenant  # The key of the weights that read it. Its slots mean nothing to any others.
        self.scope = scope  # Of the clients that may share it. None is the program's own, which keeps no secrets.
        self.ends: set[int] = set()  # Lengths at which a prompt or a reply ended. Only a scope needs them.
        self.has_owner = has_owner  # Whether it outlasts a request, as a conversation's does.
        self.sinks = sinks  # It may be changed only while nothing is evicted.
        self.tokens, self.slots = array("i"), array("i")

    @property
    def evicted(self) -> int:
        return len(self.tokens) - len(self.slots)

    def extend(self, tokens: Sequence[int]) -> None:
        self.slots.extend(self._pool.take(len(tokens)))
        self.tokens.extend(tokens)

    def adopt(self, token: int, slot: int) -> None:
        """Append a token that has been read into a borrowed slot."""
        self._pool.share([slot])
        self.slots.append(slot)
        self.tokens.append(token)

    def skip(self, tokens: Sequence[int]) -> None:
        """Count tokens as evicted without their having been read. The sequence must hold its sinks and no more."""
        self.tokens.extend(tokens)

    def evict(self, keep: int) -> None:
        """Drop the oldest tokens that are not sinks, until `keep` are left."""
        self._drop(slice(self.sinks, self.sinks + max(0, len(self.slots) - keep)))

    def truncate(self, length: int) -> None:
        self._drop(slice(self._held_of(length), None))
        del self.tokens[length:]

    def may_share(self, other: "CachedSequence") -> bool:
        return self.tenant == other.tenant and self.scope == other.scope

    def mark_end(self, length: int) -> None:
        if self.scope is not None:
            self.ends.add(length)

    def shareable(self, matched: int) -> int:
        """Return how many tokens another prompt may share, when its first `matched` are this sequence's.

        A client sees how much of its prompt was cached. If that were exact, it could guess another client's text a
        token at a time. So a scope shares only whole blocks, whole prompts and whole replies.
        """
        if self.scope is None:
            return matched
        return max([matched - matched % SHARED_BLOCK, *(end for end in self.ends if end <= matched)])

    def reusable(self, tokens: Sequence[int], sinks: int, needed: int) -> int:
        """How much of `tokens` need not be read again, if going back must leave `needed` recent ones in the cache."""
        common = common_length(self.tokens, tokens)
        is_enough = common == len(self.tokens) or common - self.evicted - sinks >= needed
        return common if not self.evicted or (sinks == self.sinks and is_enough) else min(common, sinks, self.sinks)

    def become(self, source: "CachedSequence", length: int) -> None:
        """Hold the first `length` tokens of `source` and no others, in the same slots."""
        assert self.may_share(source)
        if source is not self:
            self.truncate(0)
            self.sinks, self.tokens, self.slots = source.sinks, source.tokens[:length], source.slots_of(length)
            self.ends = {end for end in source.ends if end <= length}
            self._pool.share(self.slots)
        self.truncate(length)

    def slots_of(self, length: int) -> "array[int]":
        """Of the first `length` tokens."""
        return self.slots[: self._held_of(length)]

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
