"""The model's compiled step."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime.answer import KnownAnswer
from runtime.batch import Batch
from runtime.device import Device
from runtime.errors import IngotError
from runtime.layout import GROUP, arena_count, round_up
from runtime.manifest import MODULE_FILE, RULES_FILE, WEIGHTS_FILES, Column, Manifest
from runtime.module import REBUILD, Module
from runtime.receipts import remembered
from runtime.sparsity import Skipping
from runtime.tenants.arenas import BASE, Arenas


class States:
    """On the host, what the model's last norm gave for each slot's token. It is what a draft head reads."""

    def __init__(self, slots: int, width: int) -> None:
        self.rows = np.zeros((slots, round_up(width, GROUP)), np.float32)  # Takes memory only as it is written.
        self.is_drafted = np.zeros(slots, np.bool_)  # Whether the head's own cache holds the slot's token.


class Step:
    """Not safe for two threads at once. The manifest must have been verified; the known answer is checked here."""

    def __init__(self, folder: Path, manifest: Manifest, device: Device, capacity: int) -> None:
        self._folder, self._manifest, self._device = folder, manifest, device
        self.states: States | None = None
        self.thresholds = manifest.thresholds
        self.skipping: Skipping | None = None  # The known answer has every expert.
        self.tally: NDArray[np.float32] | None = None  # If the build prunes, that of the last call's wanted rows.
        weights = [
            folder / each for each in (WEIGHTS_FILES[manifest.external_weights], RULES_FILE) if each in manifest.files
        ]
        files = (folder / MODULE_FILE, weights)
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
        seats = [self.arenas.seat(each) for each in batch.tenants] or [self.arenas.seat(BASE)] * len(batch.table)
        numbers, vocab_sizes = np.array(seats, np.int32).reshape(-1, 2).T.copy()
        batch.check(vocab_sizes, self._module.capacity)
        with self._module.stepping():
            logits = self._invoke(batch, numbers)[: len(batch.wanted), : vocab_sizes.max()]
        if not np.isfinite(logits).all():
            overflow = "f16 may have overflowed: export with --precision f32."
            advice = overflow if self._manifest.precision == "f16" else REBUILD
            raise IngotError(f"The model's output is not finite. {advice}")
        return logits

    def _invoke(self, batch: Batch, tenants: NDArray[np.int32]) -> NDArray[np.float32]:
        device, wanted = self._device, self._device.not_empty(batch.wanted)
        if self.states:
            rows = (np.arange(len(batch.table), dtype=np.int32), wanted)
        else:
            rows = (wanted, np.arange(len(wanted), dtype=np.int32))
        arenas = list(self.arenas.current)  # Held until the call ends, as another thread may replace them.
        owners = map(device.upload_usual, (tenants, tenants[rows[0]], tenants[wanted]) if arenas else ())
        indices = [device.upload(batch.table), device.upload(batch.read_slots), *map(device.upload_usual, rows)]
        entry = "run_forward" if len(batch.table) == len(wanted) == 1 else "run_initialize"
        flags = [device.upload_usual(batch.tally(self.skipping))] if RULES_FILE in self._manifest.files else []
        logits, states, *tally = self._module.call(entry, indices, [*owners, *(each.view for each in arenas), *flags])
        if tally:
            self.tally = device.download(*tally)[rows[1][: len(batch.wanted)]]
        if self.states:
            written = batch.table[:, Column.WRITE_SLOT]
            self.states.rows[written], self.states.is_drafted[written] = device.download(states), False
        return device.download(logits)

    def _check_answer(self) -> str:
        answer, manifest = KnownAnswer.load(self._folder), self._manifest
        failure = (
            f"{self._folder}, built for {manifest.target}, fails its known answer on {self._device.hardware.name}."
        )
        try:
            error = answer.error(self, manifest.shape.sliding_window, allowed := answer.tolerance_for(manifest))
        except IngotError as fault:
            raise IngotError(f"{failure} {fault}") from fault
        if error > allowed:
            raise IngotError(f"{failure} Its logits are off by {error:.3g}, where {allowed:.3g} is allowed. {REBUILD}")
        return "passed"
