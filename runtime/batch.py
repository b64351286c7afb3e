"""One call's worth of tokens as plain arrays, and the checks that keep a bad index away from the kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runtime.manifest import Column


@dataclass(frozen=True)
class Run:
    """Consecutive new tokens of one sequence."""

    tokens: Sequence[int]
    slots: Sequence[int]  # All that the sequence holds, ending with those of the new tokens.
    wanted: int  # How many of the last tokens need logits.
    sinks: int = 0
    evicted: int = 0  # How many tokens after the sinks have no slot any more.
    tenant: int = 0  # Its key.


@dataclass(frozen=True)
class Batch:
    table: NDArray[np.int32]  # [T, len(Column)]
    read_slots: NDArray[np.int32]  # [S]
    wanted: NDArray[np.int32]  # [R], rows of the table.
    tenants: Sequence[int] = ()  # The key of each row's. If empty, all are the base's.

    @staticmethod
    def causal(runs: Iterable[Run], window: int | None = None) -> "Batch":
        """Each token reads its own sequence up to itself, or `window` tokens of that: the sinks and the last ones."""
        rows: list[tuple[int, ...]] = []
        wanted: list[int] = []
        tenants: list[int] = []
        lists: list[Sequence[int]] = []
        start = 0
        for run in runs:
            for place, token in enumerate(run.tokens, len(run.slots) - len(run.tokens)):
                position, count, end = place + run.evicted, min(place + 1, window or place + 1), start + place + 1
                if run.sinks and count <= position:  # There is a gap after the sinks.
                    recent = count - run.sinks
                    reads = (start, run.sinks, end - recent, recent, run.sinks)
                else:
                    reads = (end - count, count, 0, 0, 0)
                rows.append((token, position, run.slots[place], *reads))
            wanted += range(len(rows) - run.wanted, len(rows))
            tenants += [run.tenant] * len(run.tokens)
            lists.append(run.slots)
            start += len(run.slots)
        slots = np.concatenate(lists, dtype=np.int32)
        return Batch(np.array(rows, np.int32), slots, np.array(wanted, np.int32), tenants if any(tenants) else ())

    def check(self, vocab_sizes: NDArray[np.int32], capacity: int) -> None:
        """The compiled step checks nothing: a wrong index corrupts memory or kills the process.

        `vocab_sizes` has that of each row's tenant.
        """
        table, slots, wanted = arrays = self.table, self.read_slots, self.wanted
        if any(each.dtype != np.int32 or not each.flags.c_contiguous for each in arrays):
            raise ValueError("A batch's arrays must be contiguous int32.")
        if table.shape[1:] != (len(Column),) or (slots.ndim, wanted.ndim) != (1, 1) or not (table.size and slots.size):
            raise ValueError("A batch's arrays have the wrong shape.")
        if len(vocab_sizes) != len(table):
            raise ValueError("A batch needs a tenant for each token.")
        if min(table.min(), slots.min(), wanted.min(initial=0)) < 0:
            raise ValueError("A batch holds a negative index.")
        token, _, write, start, length, tail_start, tail_length, sinks = table.T.astype(np.int64)
        for name, broken in {
            "token": (token >= vocab_sizes).any(),
            "slot": max(write.max(), slots.max()) >= capacity,
            "stretch": np.maximum(start + length, tail_start + tail_length).max() > len(slots) or not length.all(),
            "count of sinks": (sinks > length).any(),
            "wanted row": wanted.max(initial=0) >= len(table),
        }.items():
            if broken:
                raise ValueError(f"A batch holds a {name} that is out of range.")
