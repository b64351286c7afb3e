"""The tenants' deltas on the device: for each Linear, one int32 buffer with a directory and every tenant's arrays."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.executor.delta_packing import Record
from runtime.executor.device import Device, Words
from runtime.format.layout import GROUP, Field, round_up
from runtime.system.errors import IREE_ERRORS, IngotError, first_line

BASE = 0  # The base model's tenant key, and its index in a directory.
_ALIGNMENT = 16  # Words in a cache line, on which each array starts.
_COUNT_FIELDS = (Field.RANK, Field.HEAD_BLOCKS)  # The others are offsets.


class PackedDelta(NamedTuple):
    """A tenant's part of one delta buffer."""

    words: Words
    fields: dict[Field, int]  # Offsets count from the start of the part.

    @staticmethod
    def of(record: Record) -> "PackedDelta":
        arrays = {id(each): each.reshape(-1).view(np.int32) for each in record.values() if not isinstance(each, int)}
        starts = np.cumsum([0, *(round_up(len(each), _ALIGNMENT) for each in arrays.values())]).tolist()
        offsets = dict(zip(arrays, starts, strict=False))
        words = np.zeros(starts[-1], np.int32)
        for key, array in arrays.items():
            words[offsets[key] : offsets[key] + len(array)] = array
        fields = {name: each if isinstance(each, int) else offsets[id(each)] for name, each in record.items()}
        return PackedDelta(words, fields)


def directory(parts: Mapping[int, PackedDelta]) -> NDArray[np.int32]:
    """Return the header that these parts follow in order, with a row for each key. It is padded for idle lanes."""
    start = round_up((max(parts, default=BASE) + 1) * len(Field), GROUP)
    words = np.zeros(start, np.int32)
    for row, part in parts.items():
        for field, value in part.fields.items():
            words[row * len(Field) + field] = value if field in _COUNT_FIELDS else start + value
        start += len(part.words)
    return words


class _TenantEntry(NamedTuple):
    tenant_index: int
    vocab_size: int


class DeltaBuffers:
    """The buffers, which are made afresh for each change. Tenants go by keys, which unlike indices are never reused.

    Steps may run during an `update`: a tenant's index and arrays are the same in an old buffer and a new one.
    """

    def __init__(self, devices: Sequence[Device], vocab_size: int) -> None:
        """`devices` has that of each buffer."""
        self._devices = devices
        self._entries = {BASE: _TenantEntry(BASE, vocab_size)}
        self._parts: list[dict[int, list[PackedDelta]]] = [{} for _ in devices]  # By tenant index, and expert.
        self.current = [each.concatenate([directory({})])[0] for each in devices]

    def entry(self, key: int) -> _TenantEntry:
        if entry := self._entries.get(key):
            return entry
        raise IngotError("The tenant has been removed or replaced. Ask again.")

    def drop(self, key: int) -> None:
        """Forget a tenant that no step is using. Its memory is freed by the next `update`."""
        del self._entries[key]

    def update(self, added: Mapping[int, tuple[int, Iterator[list[Record]]]]) -> None:
        """Rebuild the buffers, with each added key's vocabulary size and records. For one thread at a time."""
        kept = {each.tenant_index for each in self._entries.values()}
        indices = dict(zip(added, (each for each in count() if each not in kept), strict=False))
        for linear, old in enumerate(self._parts):
            parts = {index: part for index, part in old.items() if index in kept}
            parts |= {indices[key]: [*map(PackedDelta.of, next(records))] for key, (_, records) in added.items()}
            self._rebuild(linear, parts)
        self._entries.update({key: _TenantEntry(indices[key], vocab_size) for key, (vocab_size, _) in added.items()})

    def _rebuild(self, linear: int, tenants: dict[int, list[PackedDelta]]) -> None:
        rows = {(at - 1) * len(parts) + row: each for at, parts in tenants.items() for row, each in enumerate(parts, 1)}
        size = 4 * sum(len(each.words) for each in rows.values())
        device = self._devices[linear]
        max_size = device.max_buffer
        if size >= max_size - 2**20:
            raise IngotError(
                f"The tenants' arrays for one matrix come to {size / 1e9:.1f} GB, and a step on this device can address"
                f" {max_size / 1e9:.1f} GB. Load fewer tenants."
            )
        try:
            buffer, (_, *placed) = device.concatenate([directory(rows), *(each.words for each in rows.values())])
        except (*IREE_ERRORS, OSError) as error:
            message = f"{device.hardware.name} has no room for the tenants ({first_line(error)}). Load fewer."
            raise IngotError(message) from error
        self.current[linear] = buffer
        moved = (PackedDelta(words, each.fields) for each, words in zip(rows.values(), placed, strict=True))
        self._parts[linear] = {index: [next(moved) for _ in parts] for index, parts in tenants.items()}
