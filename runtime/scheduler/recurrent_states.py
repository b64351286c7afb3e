"""A hybrid's recurrent states, which cannot be rewound, and the snapshots that stand in for that.

Sequences, drafts and the prefix cache know only slots. Here a slot may be lent a row of the pool, for the state after
its token. A step never overwrites the state that it starts from, so sequences share states as they share slots, a
failed step spoils none, and accepting a draft token accepts its state. A text can go on only from a slot that has one.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from runtime.format.batch import Batch, Chunk
from runtime.scheduler.kv_cache import CachedSequence, SlotPool
from runtime.scheduler.request import Request

SNAPSHOT_INTERVAL = 256  # Tokens.
_NEAR = 32  # A message's end gets no snapshot if another is within so many tokens.
_USUAL, _TEXT_END, _RESUME_POINT = 1, 2, 4  # How likely a later prompt is to go on from a snapshot, in proportion.


@dataclass(eq=False)
class _State:
    length: int  # Of the text that it has read.
    earlier: "_State | None"  # One of the same text, to go back to without it.
    weight: int  # 0 unless it is a snapshot.
    used_at: int  # As a count of all the prompts' tokens that had been read.
    row: int | None = None
    is_dropped: bool = False

    def last_snapshot(self) -> "_State | None":
        """Return itself if it is a snapshot, and else the nearest one before it."""
        state: _State | None = self
        while state and (state.is_dropped or not state.weight):
            state = state.earlier
        return state


class RecurrentStates:
    def __init__(self, capacity: int, slots: SlotPool, message_ends: Collection[int]) -> None:
        """`message_ends` are the tokens that end a chat's messages."""
        self.pool, self._slots, self._message_ends = SlotPool(capacity), slots, list(message_ends)
        self.max_snapshots = capacity // 2
        self._by_slot: dict[int, _State] = {}
        self._rows: dict[int, int] = {}  # The same, for the step that is running.
        self._tokens = 0

    def usable_length(self, sequence: CachedSequence, length: int) -> int:
        """Return the longest prefix, up to `length`, from which the sequence can go on."""
        found = np.flatnonzero(np.isin(sequence.prefix_slots(length), list(self._by_slot)))
        count = int(found[-1]) + 1 if len(found) else 0
        return count + sequence.evicted if count > sequence.sinks else count

    def can_go_on(self, sequence: CachedSequence) -> bool:
        return not sequence.slots or sequence.slots[-1] in self._by_slot

    def begin(self, request: Request) -> None:
        """Keep the state that a request starts from as a snapshot, and plan one for the end of each of its messages."""
        sequence, done = request.sequence, len(request.sequence.tokens)
        if sequence.slots:
            state = self._by_slot[sequence.slots[-1]]
            state.weight, state.used_at = max(state.weight, _TEXT_END), self._tokens
        ends = done + 1 + np.flatnonzero(np.isin(request.tokens[done:], self._message_ends))
        shared = map(sequence.shareable_length, ends.tolist())
        request.message_ends = {end for end in shared if not any(0 < x - end < _NEAR for x in request.resume_points)}

    def assign(self, chunks: Mapping[Request, Chunk], running: Iterable[Request]) -> None:
        """Lend a row to each chunk's last token, to each draft token and to new snapshots. Old ones make room."""
        needed = {each.sequence.slots[-1] for each in running if each.sequence.slots}
        for request, chunk in chunks.items():
            needed.update(chunk.slots[-len(chunk.tokens) - 1 : -len(chunk.tokens)], chunk.slots[-1:])
            last = self._add_chunk(request, chunk)
            for _, path in chunk.draft_tokens:
                self._drop(path[-1])
                self._by_slot[path[-1]] = _State(last.length + len(path), last, 0, self._tokens)
                needed.add(path[-1])
        self._make_room(needed)
        for state in self._by_slot.values():
            state.row = self.pool.allocate(1)[0] if state.row is None else state.row
        self._rows = {slot: each.row for slot, each in self._by_slot.items() if each.row is not None}

    def add_to(self, batch: Batch) -> Batch:
        return batch.with_states(self._rows)

    def _add_chunk(self, request: Request, chunk: Chunk) -> _State:
        """Add a chunk's snapshots, and the state at its end. Return that one."""
        first = len(chunk.slots) - len(chunk.tokens)
        snapshot = self._by_slot[chunk.slots[first - 1]].last_snapshot() if first else None
        self._tokens += len(chunk.tokens) - chunk.generated  # Or a long thought would age its prompt's snapshots.
        for length, slot in enumerate(chunk.slots[first:], first + chunk.evicted + 1):
            gap = length - (snapshot.length if snapshot else 0)
            is_due = gap >= (_NEAR if length in request.message_ends else SNAPSHOT_INTERVAL)
            weight = _RESUME_POINT if length in request.resume_points else _USUAL * is_due
            self._drop(slot)
            if weight or slot == chunk.slots[-1]:
                self._by_slot[slot] = _State(length, snapshot, weight, self._tokens)
                snapshot = self._by_slot[slot].last_snapshot()
        return self._by_slot[chunk.slots[-1]]

    def _make_room(self, needed: set[int]) -> None:
        """Drop the states that no text can go on from, and then as many snapshots as must go."""
        ends, spare = {each.slots[-1] for each in self._slots.sequences if each.slots}, []
        for slot in self._by_slot.keys() - needed:
            state = self._by_slot[slot]
            state.weight = max(state.weight, _TEXT_END * (slot in ends))
            if state.weight and self._slots.is_used(slot):
                spare.append(slot)
            else:
                self._drop(slot)
        while len(spare) > min(self.max_snapshots, self.pool.capacity - len(needed)):
            spare.remove(least := min(spare, key=self._worth))
            self._drop(least)

    def _worth(self, slot: int) -> float:
        """Return the tokens that a snapshot saves, discounted by its age. So they thin out towards a text's start, and
        an idle text's last one outlasts its others.
        """
        state = self._by_slot[slot]
        state.earlier = state.earlier and state.earlier.last_snapshot()
        saved = state.length - (state.earlier.length if state.earlier else 0)
        return state.weight * saved / (self._tokens - state.used_at + SNAPSHOT_INTERVAL)

    def _drop(self, slot: int) -> None:
        if state := self._by_slot.pop(slot, None):
            state.is_dropped, state.earlier = True, state.earlier and state.earlier.last_snapshot()
            self.pool.release([] if state.row is None else [state.row])
