"""One call's worth of tokens as plain arrays, and the checks that keep a bad index away from the kernels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.format.manifest import EMPTY_STATE, LONG_TEXT, Column, Transition
from runtime.format.sparsity import IS_SPARSE, MAY_SKIP, STATS_WIDTH, Skipping


class DraftToken(NamedTuple):
    """A draft token, which might follow a sequence directly or after other draft tokens."""

    token: int
    path: Sequence[int]  # The slots of the draft tokens before it, and then its own.


@dataclass(frozen=True)
class Chunk:
    """Consecutive new tokens of one sequence, and then any draft tokens, which all need logits."""

    tokens: Sequence[int]
    slots: Sequence[int]  # All that the sequence holds, ending with those of the new tokens.
    num_logits: int  # How many of the last tokens need logits.
    sinks: int = 0
    evicted: int = 0  # How many tokens after the sinks have no slot any more.
    tenant: int = 0  # Its key.
    draft_tokens: Sequence[DraftToken] = ()
    generated: int = 0  # How many of the last tokens the model wrote itself. Thresholds prune those, and drafts.
    is_long: bool = False  # Whether its sequence takes LongRoPE's long frequencies.


class _ReadSlots:
    """Gathers a batch's `read_slots`, and gives each token's spans of them. `start` is where a chunk's slots begin."""

    def __init__(self, window: int | None) -> None:
        self.lists: list[Sequence[int]] = []
        self._window, self._length = window, 0
        self._joined: dict[tuple[int, int], int] = {}  # Where a sequence's sinks and recent slots lie as one span.

    def add(self, slots: Sequence[int]) -> int:
        self.lists.append(slots)
        self._length += len(slots)
        return self._length - len(slots)

    def of_token(self, chunk: Chunk, start: int, place: int) -> tuple[int, ...]:
        (sinks, recent), end = self._seen(chunk, place), start + place + 1
        return (start, sinks, end - recent, recent, sinks) if sinks else (end - recent, recent, 0, 0, 0)

    def of_draft_token(self, chunk: Chunk, start: int, path: Sequence[int]) -> tuple[int, ...]:
        """Return what it would see as the sequence's own token. Its path is its tail, so the rest must be one span."""
        sinks, recent = self._seen(chunk, len(chunk.slots) + len(path) - 1)
        kept = recent - len(path)
        if sinks and (start, kept) not in self._joined:
            self._joined[start, kept] = self.add(chunk.slots[:sinks])
            self.add(chunk.slots[len(chunk.slots) - kept :])
        first = self._joined[start, kept] if sinks else start + len(chunk.slots) - kept
        return first, sinks + kept, self.add(path), len(path), sinks

    def _seen(self, chunk: Chunk, place: int) -> tuple[int, int]:
        """Return how many sinks and recent tokens it sees. Sinks count apart only once there is a gap after them."""
        count = min(place + 1, self._window or place + 1)
        sinks = chunk.sinks if count <= place + chunk.evicted else 0
        return sinks, count - sinks


@dataclass(frozen=True)
class Batch:
    """The inputs of one step: each token's metadata, the slots that they attend to, and which need logits."""

    metadata: NDArray[np.int32]  # [T, len(Column)]
    read_slots: NDArray[np.int32]  # [S]
    logit_rows: NDArray[np.int32]  # [R], the rows that need logits.
    tenants: Sequence[int] = ()  # The key of each row's. If empty, all are the base's.
    generated: Sequence[int] = ()  # The rows that thresholds may prune.
    longest_chunk: int = 0  # The most new tokens of any one sequence, without its drafts.
    windowed: "Batch | None" = None  # What the layers with a sliding window write and read, if that differs.
    transitions: NDArray[np.int32] | None = None  # [T, len(Transition)], for a hybrid.

    @property
    def owners(self) -> Sequence[int]:
        """The key of each row's tenant."""
        return self.tenants or [0] * len(self.metadata)

    def initial_stats(self, skipping: Skipping | None) -> NDArray[np.float32]:
        """Return the sparsity stats that go into the step: the flags, and counts of 0."""
        stats = np.zeros((len(self.metadata), STATS_WIDTH), np.float32)
        stats[list(self.generated), IS_SPARSE] = 1
        if skipping:
            stats[:, MAY_SKIP] = self.metadata[:, Column.POSITION] % LONG_TEXT >= skipping.protected_tokens
        return stats

    @staticmethod
    def causal(chunks: Iterable[Chunk], window: int | None = None) -> "Batch":
        """Make a batch in which a token sees its sequence up to itself, or `window` tokens: the sinks and the last."""
        rows: list[tuple[int, ...]] = []
        logit_rows: list[int] = []
        tenants: list[int] = []
        generated: list[int] = []
        reads, longest = _ReadSlots(window), 0
        for chunk in chunks:
            longest = max(longest, len(chunk.tokens))
            start, offset = reads.add(chunk.slots), chunk.evicted + LONG_TEXT * chunk.is_long
            for place, token in enumerate(chunk.tokens, len(chunk.slots) - len(chunk.tokens)):
                rows.append((token, place + offset, chunk.slots[place], *reads.of_token(chunk, start, place)))
            for token, path in chunk.draft_tokens:
                position = len(chunk.slots) + len(path) - 1 + offset
                rows.append((token, position, path[-1], *reads.of_draft_token(chunk, start, path)))
            logit_rows += range(len(rows) - chunk.num_logits - len(chunk.draft_tokens), len(rows))
            generated += range(len(rows) - chunk.generated - len(chunk.draft_tokens), len(rows))
            tenants += [chunk.tenant] * (len(rows) - len(tenants))
        slots = np.concatenate(reads.lists, dtype=np.int32)
        metadata, tenants = np.array(rows, np.int32), tenants if any(tenants) else []
        return Batch(metadata, slots, np.array(logit_rows, np.int32), tenants, generated, longest)

    def with_window(self, window: int | None, own_slots: NDArray[np.int32] | None = None) -> "Batch":
        """Add what the windowed layers see: the last of each token's recent tokens, and no sinks.

        `own_slots` has their slot for each of the batch's. Without it, they use the same numbers.
        """
        if not window:
            return self
        rows = []
        for *token, start, length, tail_start, tail_length, sinks in self.metadata.tolist():
            in_tail = min(tail_length, window)
            in_first = min(length - sinks, window - in_tail)
            tail = (tail_start + tail_length - in_tail, in_tail) if in_tail else (0, 0)
            spans = (start + length - in_first, in_first, *tail) if in_first else (*tail, 0, 0)
            rows.append((*token, *spans, 0))
        metadata, slots = np.array(rows, np.int32), self.read_slots
        if own_slots is not None:
            metadata[:, Column.WRITE_SLOT] = own_slots[metadata[:, Column.WRITE_SLOT]]
            slots = own_slots[slots].clip(0)  # Those that have none lie outside every span.
        return replace(self, windowed=Batch(metadata, slots, self.logit_rows))

    def with_states(self, rows: Mapping[int, int]) -> "Batch":
        """Add a hybrid's transitions. `rows` has, by slot, the row for the recurrent state after that slot's token.

        It must have the slots that chunks go on from, those that they end in, and those of draft tokens.
        """
        written, before = self.metadata[:, Column.WRITE_SLOT].tolist(), self._previous_slots()
        loads = [True, *(slot != last for slot, last in zip(before[1:], written, strict=False))]
        stores = [is_last or slot in rows for slot, is_last in zip(written, [*loads[1:], True], strict=True)]
        targets, target = {}, 0
        for slot, is_stored in zip(reversed(written), reversed(stores), strict=True):
            targets[slot] = target = rows[slot] if is_stored else target
        sources = [EMPTY_STATE if each is None else targets[each] if each in targets else rows[each] for each in before]
        starts = [row for row, slot in enumerate(before) if slot not in targets]
        lengths = np.zeros(len(written), np.int32)
        lengths[starts] = np.diff([*starts, len(written)])
        columns = [sources, [targets[each] for each in written], loads, stores, lengths]
        return replace(self, transitions=np.array(columns, np.int32).T.copy())

    def _previous_slots(self) -> list[int | None]:
        """Return the slot of the token before each one, which is the last but one that it reads."""
        found = []
        for *_, start, length, tail_start, tail_length, _ in self.metadata.tolist():
            place = tail_start + tail_length - 2 if tail_length > 1 else start + length + tail_length - 2
            found.append(int(self.read_slots[place]) if length + tail_length > 1 else None)
        return found

    def check_transitions(self, capacity: int) -> None:
        """Do as `check`, for a hybrid with so many rows of recurrent states."""
        table = self.transitions
        if table is None or table.dtype != np.int32 or table.shape != (len(self.metadata), len(Transition)):
            raise ValueError("A hybrid's batch needs a transition for each token.")
        for row, (source, target, _, _, length) in enumerate(table.tolist()):
            if not (EMPTY_STATE <= source < capacity and 0 <= target < capacity and 0 <= length <= len(table) - row):
                raise _out_of_range("transition")

    def check(self, vocab_sizes: Sequence[int], capacity: int) -> None:
        """Refuse a bad index, which would corrupt memory or kill the process: the compiled step checks nothing.

        `vocab_sizes` has that of each row's tenant. Most batches are a row or two, for which NumPy is the slower way.
        """
        metadata, slots, logit_rows = arrays = self.metadata, self.read_slots, self.logit_rows
        if any(each.dtype != np.int32 or not each.flags.c_contiguous for each in arrays):
            raise ValueError("A batch's arrays must be contiguous int32.")
        if (
            metadata.shape[1:] != (len(Column),)
            or (slots.ndim, logit_rows.ndim) != (1, 1)
            or not (metadata.size and slots.size)
        ):
            raise ValueError("A batch's arrays have the wrong shape.")
        if len(vocab_sizes) != len(metadata):
            raise ValueError("A batch needs a tenant for each token.")
        if slots.view(np.uint32).max() >= capacity:  # Seen so, a negative one is huge.
            raise _out_of_range("slot")
        if not all(0 <= each < len(metadata) for each in logit_rows.tolist()):
            raise _out_of_range("logit row")
        for row, vocab_size in zip(metadata.tolist(), vocab_sizes, strict=True):
            token, _, write, start, length, tail_start, tail_length, sinks = row
            if min(row) < 0 or write >= capacity:
                raise _out_of_range("number")
            if token >= vocab_size:
                raise _out_of_range("token")
            if not length or sinks > length or max(start + length, tail_start + tail_length) > len(slots):
                raise _out_of_range("span")


def _out_of_range(name: str) -> ValueError:
    return ValueError(f"A batch holds a {name} that is out of range.")
