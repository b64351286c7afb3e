"""The KV cache's bookkeeping. A slot is a block of one token, and only the host knows which token is in which."""

import heapq
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

import numpy as np

from runtime.system.advice import option
from runtime.system.errors import IngotError

SHARED_BLOCK = 32  # Tokens. Within a scope, a prompt that only starts like another shares a multiple of this.


class SlotPool:
    """A reference-counting allocator. It picks the lowest free slot, which keeps sequences contiguous."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._ref_counts: list[int] = []  # One for each slot that was ever allocated. The others take no memory.
        self._freed: list[int] = []  # A heap of exactly the slots whose count is 0.
        self.sequences = WeakSet["CachedSequence"]()  # All that may hold any.

    @property
    def num_used(self) -> int:
        return len(self._ref_counts) - len(self._freed)

    @property
    def num_free(self) -> int:
        return self.capacity - self.num_used

    @property
    def full_error(self) -> IngotError:
        return IngotError(f"The cache's {self.capacity} slots are in use. Raise {option('cache_slots')}.")

    def is_used(self, slot: int) -> bool:
        return bool(self._ref_counts[slot])

    def allocate(self, count: int) -> list[int]:
        if count > self.num_free:
            raise self.full_error
        reused = [heapq.heappop(self._freed) for _ in range(min(count, len(self._freed)))]
        fresh = range(len(self._ref_counts), len(self._ref_counts) + count - len(reused))
        self._ref_counts += [1] * len(fresh)
        self.share(reused)
        return [*reused, *fresh]

    def share(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._ref_counts[slot] += 1

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._ref_counts[slot] -= 1
            if not self._ref_counts[slot]:
                heapq.heappush(self._freed, slot)


@dataclass(eq=False)
class CachedSequence:
    """Computed tokens and their block table. The sinks and the latest tokens have slots; any between are evicted."""

    _pool: SlotPool
    sinks: int = 0  # It may be changed only while nothing is evicted.
    has_owner: bool = True  # Whether it outlasts a request, as a conversation's does.
    tenant: int = 0  # The key of the weights that computed it. Its slots mean nothing to any others.
    scope: str | None = None  # The clients that may share it. None is the program's own, which keeps no secrets.
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    slots: "array[int]" = field(default_factory=lambda: array("i"))
    boundaries: set[int] = field(default_factory=set)  # Lengths at which a prompt or a reply ended, in a scope.
    resume_points: tuple[int, ...] = ()  # Lengths from which a later prompt is likely to go on in another way.
    is_long: bool = False  # Whether its keys have LongRoPE's long frequencies.

    @property
    def evicted(self) -> int:
        return len(self.tokens) - len(self.slots)

    def extend(self, tokens: Sequence[int]) -> None:
        self.slots.extend(self._pool.allocate(len(tokens)))
        self.tokens.extend(tokens)

    def append_computed(self, token: int, slot: int) -> None:
        """Append a token whose key and value are already in `slot`, as an accepted draft token's are."""
        self._pool.share([slot])
        self.slots.append(slot)
        self.tokens.append(token)

    def evict(self, keep: int) -> None:
        """Drop the oldest tokens that are not sinks, until `keep` are left."""
        self._release(slice(self.sinks, self.sinks + max(0, len(self.slots) - keep)))

    def truncate(self, length: int) -> None:
        self._release(slice(self._num_prefix_slots(length), None))
        del self.tokens[length:]

    def may_share(self, other: "CachedSequence") -> bool:
        return (self.tenant, self.scope, self.is_long) == (other.tenant, other.scope, other.is_long)

    def mark_boundary(self, length: int) -> None:
        if self.scope is not None:
            self.boundaries.add(length)

    def shareable_length(self, matched: int) -> int:
        """Return how many tokens another prompt may share, when its first `matched` are this sequence's.

        A client sees how much of its prompt was cached. If that were exact, it could guess another client's text a
        token at a time. So a scope shares only whole blocks, whole prompts and whole replies.
        """
        if self.scope is None:
            return matched
        return max([matched - matched % SHARED_BLOCK, *(end for end in self.boundaries if end <= matched)])

    def reusable_length(self, tokens: Sequence[int], sinks: int, min_recent: int) -> int:
        """Return how long a prefix of `tokens` is cached, if going back to it must leave `min_recent` recent tokens."""
        common = common_prefix_length(self.tokens, tokens)
        is_enough = common == len(self.tokens) or common - self.evicted - sinks >= min_recent
        return common if not self.evicted or (sinks == self.sinks and is_enough) else min(common, sinks, self.sinks)

    def fork_from(self, source: "CachedSequence", length: int) -> None:
        """Replace the contents with the first `length` tokens of `source`, sharing their slots."""
        assert self.may_share(source)
        if source is not self:
            self.truncate(0)
            self.sinks = source.sinks
            self.tokens, self.slots = source.tokens[:length], source.prefix_slots(length)
            self.boundaries = {end for end in source.boundaries if end <= length}
            self._pool.share(self.slots)
        self.truncate(length)

    def prefix_slots(self, length: int) -> "array[int]":
        return self.slots[: self._num_prefix_slots(length)]

    def recent_slots(self, length: int, count: int) -> "array[int]":
        """Return the slots of up to `count` tokens just before this length. They do not reach across an eviction."""
        end = self._num_prefix_slots(min(length, len(self.tokens)))
        first = self.sinks if self.evicted and length > self.sinks else 0
        return self.slots[max(first, end - count) : end]

    def _num_prefix_slots(self, length: int) -> int:
        return max(min(length, self.sinks), length - self.evicted)

    def _release(self, span: slice) -> None:
        dropped = self.slots[span]
        del self.slots[span]
        self._pool.release(dropped)


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length
