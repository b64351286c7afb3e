"""The tenants' arrays on the device. An arena is made afresh for each change, so it is never larger than they need."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.executor.delta_packing import Record
from runtime.executor.device import Device, Words
from runtime.format.layout import GROUP, Field, round_up
from runtime.system.errors import IREE_ERRORS, IngotError, first_line

BASE = 0  # Its key, and its number in a directory.
_LINE = 16  # Words in a cache line, on which each array starts.
_COUNTS = (Field.RANK, Field.HEAD_STRIPS)


class Packed(NamedTuple):
    """A tenant's part of one arena."""

    words: Words
    fields: dict[Field, int]  # Offsets count from the start of the part.

    @staticmethod
    def of(record: Record) -> "Packed":
        arrays = {id(each): each.reshape(-1).view(np.int32) for each in record.values() if not isinstance(each, int)}
        starts = np.cumsum([0, *(round_up(len(each), _LINE) for each in arrays.values())]).tolist()
        words, places = np.zeros(starts[-1], np.int32), dict(zip(arrays, starts, strict=False))
        for key, array in arrays.items():
            words[places[key] : places[key] + len(array)] = array
        return Packed(
            words, {name: each if isinstance(each, int) else places[id(each)] for name, each in record.items()}
        )


def directory(parts: Mapping[int, Packed]) -> NDArray[np.int32]:
    """For these parts, by their rows in it, to follow it in order. It is long enough for a kernel's idle load."""
    start = round_up((max(parts, default=BASE) + 1) * len(Field), GROUP)
    words = np.zeros(start, np.int32)
    for number, part in parts.items():
        for field, value in part.fields.items():
            words[number * len(Field) + field] = value if field in _COUNTS else start + value
        start += len(part.words)
    return words


class _Seat(NamedTuple):
    number: int
    vocab_size: int


class Arenas:
    """Tenants go by keys, which are never used again, unlike their numbers.

    Steps may run during an `update`: a tenant's number and arrays are the same in an old arena and a new one.
    """

    def __init__(self, device: Device, linears: int, vocab_size: int) -> None:
        self._device, self._seats = device, {BASE: _Seat(BASE, vocab_size)}
        self._parts: list[dict[int, list[Packed]]] = [{} for _ in range(linears)]
        self.current = [device.join([directory({})])[0] for _ in range(linears)]

    def seat(self, key: int) -> _Seat:
        if seat := self._seats.get(key):
            return seat
        raise IngotError("The tenant has been removed or replaced. Ask again.")

    def drop(self, key: int) -> None:
        """No step may be reading it. Its memory is freed by the next `update`."""
        del self._seats[key]

    def update(self, added: Mapping[int, tuple[int, Iterator[list[Record]]]]) -> None:
        """Takes each new tenant's vocabulary size and records. For one thread at a time."""
        kept = {each.number for each in self._seats.values()}
        numbers = dict(zip(added, (each for each in count() if each not in kept), strict=False))
        self._device.enter()
        for place, old in enumerate(self._parts):
            parts = {number: part for number, part in old.items() if number in kept}
            parts |= {numbers[key]: [*map(Packed.of, next(records))] for key, (_, records) in added.items()}
            self._replace(place, parts)
        self._seats.update({key: _Seat(numbers[key], vocab_size) for key, (vocab_size, _) in added.items()})

    def _replace(self, place: int, owned: dict[int, list[Packed]]) -> None:
        parts = {
            (number - 1) * len(own) + row: each for number, own in owned.items() for row, each in enumerate(own, 1)
        }
        most = 2**33 if self._device.is_cpu else 2**31  # Offsets are i32, and on a GPU those of bytes too.
        if (size := 4 * sum(len(each.words) for each in parts.values())) >= most - 2**20:
            raise IngotError(
                f"The tenants' arrays for one matrix come to {size / 1e9:.1f} GB, and a step on this device can address"
                f" {most / 1e9:.1f} GB. Load fewer tenants."
            )
        try:
            arena, (_, *placed) = self._device.join([directory(parts), *(each.words for each in parts.values())])
        except (*IREE_ERRORS, OSError) as error:
            message = f"{self._device.hardware.name} has no room for the tenants ({first_line(error)}). Load fewer."
            raise IngotError(message) from error
        self.current[place] = arena
        moved = (Packed(words, each.fields) for each, words in zip(parts.values(), placed, strict=True))
        self._parts[place] = {number: [next(moved) for _ in own] for number, own in owned.items()}
