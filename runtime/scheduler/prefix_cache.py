"""Prefix caching: sequences that no request is using keep their slots, for later prompts that start the same way."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from threading import Condition

from runtime.format.manifest import PAGE
from runtime.scheduler.kv_cache import CachedSequence, SlotPool, common_prefix_length
from runtime.scheduler.request import Request

MAX_SEQUENCES = 256  # Each new prompt is compared with all of them: prefixes match to the token, and are not hashed.
MAX_TOKENS = 2**22  # Evicted and shared tokens take no slot of their own, but each sequence lists them.


class PrefixCache:
    """An LRU cache of sequences, which are evicted from their ends. A prefix stays while any sequence shares it."""

    def __init__(self, pool: SlotPool, usable_length: Callable[[CachedSequence, int], int] = lambda _, n: n) -> None:
        """`usable_length` cuts a sequence's prefix down to one that windowed or recurrent layers can go on from."""
        self._pool, self.usable_length = pool, usable_length
        self._lru: dict[CachedSequence, None] = {}  # Oldest first.
        self.pinned: dict[CachedSequence, object] = {}  # Never evicted. Each has the group of requests that needs it.

    def add(self, sequence: CachedSequence) -> None:
        self.remove(sequence)
        for other in [each for each in self._lru if _supersedes(sequence, each)]:
            sequence.boundaries |= other.boundaries
            self.free(other)
        if sequence.slots:
            self._lru[sequence] = None
        while len(self._lru) > 1 and self._is_over_limits():  # The newest stays, however long it is.
            self.free(next(iter(self._lru)))

    def remove(self, sequence: CachedSequence) -> None:
        self._lru.pop(sequence, None)

    def free(self, sequence: CachedSequence) -> None:
        self.remove(sequence)
        sequence.truncate(0)

    def unpin(self, sequence: CachedSequence) -> None:
        del self.pinned[sequence]
        self.add(sequence)

    def unpin_except(self, groups: Container[object]) -> None:
        for sequence in [each for each, group in self.pinned.items() if group not in groups]:
            self.unpin(sequence)

    def drop_tenant(self, tenant: int) -> None:
        for sequence in [each for each in self._lru if each.tenant == tenant]:
            self.free(sequence)

    def evict_lru(self, max_used: int) -> None:
        """Evict until the pool has at most `max_used` slots in use, or nothing is left to evict."""
        while (excess := self._pool.num_used - max_used) > 0 and self._lru:
            oldest = next(iter(self._lru))
            length = len(oldest.tokens) - max(excess, PAGE)  # Slots freed singly would scatter the next sequence.
            if length <= 0 or oldest.evicted:
                self.free(oldest)
            else:
                oldest.truncate(length)

    def find_longest_hit(
        self, request: Request, recent: int, running: Iterable[CachedSequence]
    ) -> tuple[CachedSequence | None, int]:
        """Return the cached or running sequence that saves the most prefill and changes no result, and how much."""
        best, longest = None, 0
        for each in filter(request.sequence.may_share, (*running, *self.pinned, *reversed(self._lru))):
            if longest >= request.max_cache_hit:
                break
            if len(each.tokens) <= longest or each.tokens[longest] != request.tokens[longest]:
                continue
            length = each.shareable_length(common_prefix_length(each.tokens, request.tokens))
            prefix = request.tokens[: min(length, request.max_cache_hit)]
            length = each.reusable_length(prefix, request.sinks, recent - 1)
            if each.has_owner and each.evicted:  # Its owner may have gone on with less than a window.
                length = min(length, each.sinks)
            request.longest_match = max(request.longest_match, length)
            if (length := self.resumable_length(each, prefix[:length], request.sinks, recent - 1)) > longest:
                best, longest = each, length
        return best, longest

    def resumable_length(self, sequence: CachedSequence, tokens: Sequence[int], sinks: int, min_recent: int) -> int:
        """Return the longest prefix of `tokens` that is both reusable and usable."""
        length = sequence.reusable_length(tokens, sinks, min_recent)
        while (usable := self.usable_length(sequence, length)) < length:
            length = sequence.reusable_length(tokens[:usable], sinks, min_recent)
        return length

    def _is_over_limits(self) -> bool:
        return len(self._lru) > MAX_SEQUENCES or sum(len(each.tokens) for each in self._lru) > MAX_TOKENS


def _supersedes(new: CachedSequence, old: CachedSequence) -> bool:
    """Return whether `new` serves every prompt that `old` would."""
    is_same_kind = not (old.has_owner or new.has_owner) and bool(old.evicted) == bool(new.evicted)
    return is_same_kind and old.may_share(new) and old.tokens == new.tokens[: len(old.tokens)]


@dataclass
class LookaheadSlots:
    """The slots of one step's draft tokens. Cached prefixes are evicted for them, but no request is preempted."""

    _pool: SlotPool
    _prefix_cache: PrefixCache
    _max_used: int
    _lock: Condition
    _most: int
    _slots: list[int] = field(default_factory=list)

    def allocate_up_to(self, count: int) -> list[int]:
        if not count:
            return []
        with self._lock:
            self._prefix_cache.evict_lru(self._max_used - count)
            slots = self._pool.allocate(min(count, self._pool.num_free, self._most - len(self._slots)))
            self._slots += slots
        return slots

    def release(self, kept: Container[int] = ()) -> None:
        if self._slots:
            with self._lock:
                self._pool.release([each for each in self._slots if each not in kept])
                self._slots = [each for each in self._slots if each in kept]
