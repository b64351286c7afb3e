"""The model's compiled step."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.metadata import version
from math import inf
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime.executor.delta_buffers import Arenas
from runtime.executor.device import Device
from runtime.executor.module import REBUILD, Argument, Module
from runtime.format.batch import Batch
from runtime.format.known_answer import KnownAnswer
from runtime.format.layout import GROUP, arena_count, round_up
from runtime.format.manifest import MODULE_FILE, RULES_FILE, WEIGHTS_FILES, Column, Manifest
from runtime.format.sparsity import Skipping
from runtime.system.errors import IngotError
from runtime.system.receipts import remembered


@lru_cache
def _first(count: int) -> NDArray[np.int32]:
    return np.arange(count, dtype=np.int32)


class States:
    """On the host, what the model's last norm gave for each slot's token. It is what a draft head reads."""

    def __init__(self, slots: int, width: int) -> None:
        self.rows = np.zeros((slots, round_up(width, GROUP)), np.float32)  # Takes memory only as it is written.
        self.is_drafted = np.zeros(slots, np.bool_)  # Whether the head's own cache holds the slot's token.


class Step:
    """Not safe for two threads at once. The manifest must have been verified; the known answer is checked here."""

    def __init__(self, folder: Path, manifest: Manifest, device: Device, capacity: int) -> None:
        self.folder, self._manifest, self._device = folder, manifest, device
        self.states: States | None = None
        self.thresholds = manifest.thresholds
        self.skipping: Skipping | None = None  # The known answer has every expert.
        self.tally: NDArray[np.float32] | None = None  # If the build prunes, that of the last call's wanted rows.
        self.weights = [
            folder / each for each in (WEIGHTS_FILES[manifest.external_weights], RULES_FILE) if each in manifest.files
        ]
        files = (folder / MODULE_FILE, self.weights, manifest.files)
        self._module = Module(*files, manifest.parameters, manifest.shape, manifest.precision, device, capacity)
        self.arenas = Arenas(
            device, arena_count(manifest.base.config) if manifest.base else 0, manifest.shape.vocab_size
        )
        hardware = device.hardware
        remembered(self._check_answer, manifest.checksum, hardware.name, hardware.details, version("iree-base-runtime"))
        self.skipping = manifest.skipping

    def keep_states(self) -> States:
        """Of every token that is read from now on."""
        self.states = self.states or States(self._module.capacity, self._manifest.shape.hidden_size)
        return self.states

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        """Write the batch's tokens to the cache, and give logits `[wanted rows, the largest vocabulary among them]`."""
        seats = [self.arenas.seat(each) for each in batch.owners]
        numbers, vocab_sizes = zip(*seats, strict=True) if seats else ((), ())
        batch.check(vocab_sizes, self._module.capacity)
        logits = self._invoke(batch, numbers)[: len(batch.wanted), : max(vocab_sizes)]
        if logits.size and not -inf < logits.min() <= logits.max() < inf:
            overflow = "f16 may have overflowed: export with --precision f32."
            advice = overflow if self._manifest.precision == "f16" else REBUILD
            raise IngotError(f"The model's output is not finite. {advice}")
        return logits

    def arguments(self, batch: Batch, tenants: Sequence[int]) -> tuple[str, list[Argument], list[Argument]]:
        """The entry point, and what it takes before the caches and after them. `tenants` has each row's number."""
        wanted = self._device.not_empty(batch.wanted)
        finished, wanted = (_first(len(batch.table)), wanted) if self.states else (wanted, _first(len(wanted)))
        after = list[Argument]()
        if arenas := self.arenas.current:  # Another thread may replace them, so the copy keeps them for the call.
            owners = np.array(tenants, np.int32)
            after = [owners, owners[finished], owners[finished][wanted], *arenas]
        if self._manifest.has_tally:
            after.append(batch.tally(self.skipping))
        return "run_forward" if len(batch.table) == len(wanted) == 1 else "run_initialize", [finished, wanted], after

    def _invoke(self, batch: Batch, tenants: Sequence[int]) -> NDArray[np.float32]:
        entry, before, after = self.arguments(batch, tenants)
        has_tally = self._manifest.has_tally
        results = [0] + [1] * bool(self.states) + [2] * has_tally
        logits, *others = self._module.call(entry, batch, before, after, results)
        if self.states:
            written = batch.table[:, Column.WRITE_SLOT]
            self.states.rows[written], self.states.is_drafted[written] = others[0], False
        if has_tally:
            self.tally = others[-1][batch.wanted] if self.states else others[-1][: len(batch.wanted)]
        return logits

    def _check_answer(self) -> str:
        answer, manifest = KnownAnswer.load(self.folder), self._manifest
        failure = f"{self.folder}, built for {manifest.target}, fails its known answer on {self._device.hardware.name}."
        try:
            error = answer.error(self, manifest.shape.sliding_window, allowed := answer.tolerance_for(manifest))
        except IngotError as fault:
            raise IngotError(f"{failure} {fault}") from fault
        if error > allowed:
            raise IngotError(f"{failure} Its logits are off by {error:.3g}, where {allowed:.3g} is allowed. {REBUILD}")
        return "passed"
