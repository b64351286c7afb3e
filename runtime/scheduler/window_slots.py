"""The slots of the layers that have a sliding window, which need only a sequence's last tokens.

Sequences, drafts and the prefix cache know only the usual slots. Here each of those is lent a *window slot* when its
token is written, and loses it once no reply is likely to read it. A prefix can be reused only where the whole window
before its end still has them, so no result depends on what was freed.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from runtime.format.batch import Batch, Chunk
from runtime.scheduler.kv_cache import CachedSequence, SlotPool

_NONE = -1
_SPARE = 1024  # Slots behind every window that stay all the same, the last used, so that a short text is kept whole.
_SLACK = 64  # A later prompt may part from this one so many tokens before a resume point, as templates make it do.


class WindowSlots:
    def __init__(self, window: int, capacity: int, usual: SlotPool) -> None:
        self.window, self.pool, self._usual = window, SlotPool(capacity), usual
        self._own = np.full(usual.capacity, _NONE, np.int32)  # For each usual slot.
        self._last_use = np.zeros(usual.capacity, np.int64)
        self._steps = self._sweep_at = 0

    def usable_length(self, sequence: CachedSequence, length: int) -> int:
        """Return the longest prefix, up to `length`, from which the sequence can go on."""
        if self.has_window(sequence, length):
            return length
        if sequence.evicted and length > sequence.sinks:
            return self.usable_length(sequence, sequence.sinks)
        lost = np.flatnonzero(self._own[sequence.prefix_slots(length)] == _NONE)
        # The first lost token that has a whole window before it ends a usable prefix, as the first of all does.
        return int(lost[np.diff(lost, prepend=-self.window) >= self.window][-1])

    def can_go_on(self, sequence: CachedSequence) -> bool:
        return self.has_window(sequence, len(sequence.tokens))

    def has_window(self, sequence: CachedSequence, length: int) -> bool:
        return bool((self._own[sequence.recent_slots(length, self.window - 1)] != _NONE).all())

    def assign(self, chunks: Iterable[Chunk], draft_slots: Sequence[int]) -> None:
        """Lend a slot to each token that a step writes. None that the step reads is freed for them."""
        self._steps += 1
        written = list(draft_slots)
        for chunk in chunks:
            self._last_use[chunk.slots[-(self.window - 1 + len(chunk.tokens)) :]] = self._steps
            written += chunk.slots[-len(chunk.tokens) :]
        self._last_use[written] = self._steps
        needy = [each for each in written if self._own[each] == _NONE]
        if self.pool.num_used + len(needy) > min(self._sweep_at, self.pool.capacity):
            self._sweep(len(needy))
        self._own[needy] = self.pool.allocate(len(needy))

    def add_to(self, batch: Batch) -> Batch:
        return batch.with_window(self.window, self._own)

    def _sweep(self, needed: int) -> None:
        """Free what lies behind every window. If that leaves no room, the idle sequences' windows go too."""
        is_wanted = np.zeros(len(self._own), np.bool_)
        for sequence in self._usual.sequences:
            for length in (len(sequence.tokens), *sequence.resume_points):
                is_wanted[sequence.recent_slots(length, self.window + _SLACK)] = True
        idle = np.flatnonzero((self._own != _NONE) & (self._last_use < self._steps))
        idle = idle[np.lexsort((self._last_use[idle], is_wanted[idle]))]
        count = max(np.count_nonzero(~is_wanted[idle]) - _SPARE, needed - self.pool.num_free, 0)
        self.pool.release(self._own[idle[:count]].tolist())
        self._own[idle[:count]] = _NONE
        self._sweep_at = self.pool.num_used + needed + _SPARE // 4
