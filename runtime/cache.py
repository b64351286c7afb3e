"""The KV cache's bookkeeping. The device holds numbered slots; which token is in which is known only here."""

import heapq
from array import array
from collections.abc import Iterable, Sequence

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
    """Tokens that the model has read, and the slot of each."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool = pool
        self.tokens: list[int] = []
        self.slots = array("i")

    def extend(self, tokens: Sequence[int]) -> None:
        self.slots.extend(self._pool.take(len(tokens)))
        self.tokens += tokens

    def truncate(self, length: int) -> None:
        self._pool.release(self.slots[length:])
        del self.tokens[length:], self.slots[length:]

    def fork(self, tokens: Sequence[int]) -> "CachedSequence":
        """A new sequence that shares the slots of the start it has in common with `tokens`."""
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        common = next((i for i, (ours, theirs) in pairs if ours != theirs), min(len(self.tokens), len(tokens)))
        fork = CachedSequence(self._pool)
        fork.tokens, fork.slots = self.tokens[:common], self.slots[:common]
        self._pool.share(fork.slots)
        return fork
