"""Sequences that no request is using. They keep their slots, in case a prompt starts alike, until others need them."""

from collections.abc import Container, Iterable
from threading import Condition

from runtime.format.manifest import PAGE
from runtime.scheduler.kv_cache import CachedSequence, SlotPool, common_length
from runtime.scheduler.request import Request

MOST_IDLE = 256  # Each new prompt is compared with all of them.
MOST_IDLE_TOKENS = 2**22  # Evicted and shared tokens take no slot of their own, but each sequence lists them.


class IdleSequences:
    """The least recently used goes first, from its end. A prefix stays for as long as any sequence shares it."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool = pool
        self._sequences: dict[CachedSequence, None] = {}  # Oldest first.
        self.pinned: dict[CachedSequence, object] = {}  # These give way to nothing. Each has the group that needs it.

    def add(self, sequence: CachedSequence) -> None:
        self.remove(sequence)
        for other in [each for each in self._sequences if _replaces(sequence, each)]:
            sequence.ends |= other.ends
            self.clear(other)
        if sequence.slots:
            self._sequences[sequence] = None
        while len(self._sequences) > MOST_IDLE or self._has_too_many_tokens():
            self.clear(next(iter(self._sequences)))

    def unpin(self, sequence: CachedSequence) -> None:
        del self.pinned[sequence]
        self.add(sequence)

    def unpin_except(self, groups: Container[object]) -> None:
        for sequence in [each for each, group in self.pinned.items() if group not in groups]:
            self.unpin(sequence)

    def remove(self, sequence: CachedSequence) -> None:
        self._sequences.pop(sequence, None)

    def clear(self, sequence: CachedSequence) -> None:
        self.remove(sequence)
        sequence.truncate(0)

    def forget(self, tenant: int) -> None:
        for sequence in [each for each in self._sequences if each.tenant == tenant]:
            self.clear(sequence)

    def shrink(self, most_used: int) -> None:
        """Until the pool has no more than so many slots in use, or nothing is idle."""
        while (excess := self._pool.used - most_used) > 0 and self._sequences:
            oldest = next(iter(self._sequences))
            length = len(oldest.tokens) - max(excess, PAGE)  # Slots freed singly would scatter the next sequence.
            if length <= 0 or oldest.evicted:
                self.clear(oldest)
            else:
                oldest.truncate(length)

    def longest_match(
        self, request: Request, recent: int, others: Iterable[CachedSequence]
    ) -> tuple[CachedSequence | None, int]:
        """Of the idle sequences and `others`, the one that saves most reading and changes no result, and how much."""
        best, longest, tokens = None, 0, request.tokens
        for each in filter(request.sequence.may_share, (*others, *self.pinned, *reversed(self._sequences))):
            if longest >= request.most_reused:
                break
            if len(each.tokens) <= longest or each.tokens[longest] != tokens[longest]:
                continue
            shareable = min(each.shareable(common_length(each.tokens, tokens)), request.most_reused)
            length = each.reusable(tokens[:shareable], request.sinks, recent - 1)
            if each.has_owner and each.evicted:  # Its owner may have gone on with less than a window.
                length = min(length, each.sinks)
            if length > longest:
                best, longest = each, length
        return best, longest

    def _has_too_many_tokens(self) -> bool:
        """The newest stays, however long it is."""
        return len(self._sequences) > 1 and sum(len(each.tokens) for each in self._sequences) > MOST_IDLE_TOKENS


class Loan:
    """Slots for the guesses of one step. Idle sequences give way to them, but no request does."""

    def __init__(self, pool: SlotPool, idle: IdleSequences, most_used: int, lock: Condition) -> None:
        self._pool, self._idle, self._most_used, self._lock = pool, idle, most_used, lock
        self._slots: list[int] = []

    def take(self, count: int) -> list[int]:
        """Fewer, if the cache has no more."""
        if not count:
            return []
        with self._lock:
            self._idle.shrink(self._most_used - count)
            self._slots += (slots := self._pool.take(min(count, self._pool.free)))
        return slots

    def repay(self) -> None:
        with self._lock:
            self._pool.release(self._slots)
            self._slots.clear()


def _replaces(new: CachedSequence, old: CachedSequence) -> bool:
    """Whether `new` serves the prompts that `old` would."""
    is_alike = not (old.has_owner or new.has_owner) and bool(old.evicted) == bool(new.evicted)
    return is_alike and old.may_share(new) and old.tokens == new.tokens[: len(old.tokens)]
