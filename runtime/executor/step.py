"""The model's compiled step: one forward pass over a batch, which writes the KV cache and returns logits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.executor.delta_buffers import DeltaBuffers
from runtime.executor.device import Device
from runtime.executor.module import REBUILD, Argument, CompiledModule
from runtime.format.batch import Batch
from runtime.format.known_answer import KnownAnswer
from runtime.format.layout import EXTRA_TOKENS, GROUP, round_up
from runtime.format.manifest import (
    DECODE_ENTRY,
    FEW_TOKENS,
    MODULE_FILE,
    PREFILL_ENTRY,
    RULES_FILE,
    SMOOTHING_FILE,
    WEIGHTS_FILES,
    Column,
    Manifest,
)
from runtime.format.sparsity import STATS_WIDTH, Skipping
from runtime.system.errors import IngotError, TooLarge
from runtime.system.receipts import cached_check


@lru_cache
def _arange(count: int) -> NDArray[np.int32]:
    return np.arange(count, dtype=np.int32)


class Call(NamedTuple):
    """An entry point, and its arguments: the batch's first two arrays, and others before the caches and after them."""

    entry_point: str
    batch: Batch
    before: list[Argument]
    after: list[Argument]


class Step:
    """The model runner, for one thread at a time. It takes a verified manifest, and checks the known answer."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        device: Device,
        capacity: int,
        window_capacity: int | None = None,
        recurrent_states: int = 2,
    ) -> None:
        self.folder, self.manifest, self._device = folder, manifest, device
        self.sparsity_stats: NDArray[np.float32] | None = None  # If the build prunes: for each row of the last logits.
        weight_files = WEIGHTS_FILES[manifest.external_weights], RULES_FILE, SMOOTHING_FILE
        self.weights = [folder / each for each in weight_files if each in manifest.files]
        sizes = capacity, window_capacity, recurrent_states
        self._module = CompiledModule(folder / MODULE_FILE, self.weights, manifest, device, *sizes)
        num_buffers = len(manifest.base.spec.delta_buffers) if manifest.base else 0
        self.delta_buffers = DeltaBuffers(device, num_buffers, manifest.shape.vocab_size)
        self._logits_width = round_up(manifest.shape.vocab_size, GROUP) + EXTRA_TOKENS * bool(manifest.base)
        self._states_width = round_up(manifest.shape.hidden_size, GROUP)
        self.states: NDArray[np.float32] | None = None  # By slot: the last norm's output, if it is kept,
        self.tapped: NDArray[np.float32] | None = None  # and the inputs of the manifest's `taps`, side by side.
        self.in_draft_cache = np.zeros(self._module.capacity, np.bool_)  # Whether a draft has computed a slot's token.
        self._skipping: Skipping | None = None  # The known answer was made with no expert skipped.
        facts = manifest.checksum, device.hardware.name, device.hardware.details, version("iree-base-runtime")
        cached_check(self._check_answer, *facts)
        self._skipping = manifest.skipping
        if manifest.taps:
            self.tapped = self._for_each_slot(len(manifest.taps) * manifest.shape.hidden_size)

    def keep_states(self) -> NDArray[np.float32]:
        """Keep the hidden state of every token that is computed from now on, for a draft head or for pooling."""
        if self.states is None:
            self.states = self._for_each_slot(self.manifest.shape.hidden_size)
        return self.states

    def _for_each_slot(self, width: int) -> NDArray[np.float32]:
        return np.zeros((self._module.capacity, round_up(width, GROUP)), np.float32)  # It takes memory when written.

    @property
    def _keeps_every_row(self) -> bool:
        return self.states is not None or self.tapped is not None

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        """Write the batch's tokens to the cache, and return logits `[rows asked for, largest vocabulary of any]`."""
        entries = [self.delta_buffers.entry(each) for each in batch.owners]
        tenant_indices, vocab_sizes = zip(*entries, strict=True) if entries else ((), ())
        batch.check(vocab_sizes, self._module.capacity)
        if batch.windowed or self._module.window_capacity < self._module.capacity:
            (batch.windowed or batch).check(vocab_sizes, self._module.window_capacity)
        if self.manifest.shape.recurrent_sizes:
            batch.check_transitions(self._module.recurrent_states)
        logits = self._invoke(batch, tenant_indices)[: len(batch.logit_rows), : max(vocab_sizes)]
        if logits.size and not -inf < logits.min() <= logits.max() < inf:
            overflow = "f16 may have overflowed: export with --precision f32."
            advice = overflow if self.manifest.precision == "f16" else REBUILD
            raise IngotError(f"The model's output is not finite. {advice}")
        return logits

    def arguments(self, batch: Batch, tenant_indices: Sequence[int]) -> Call:
        rows = self._device.not_empty(batch.logit_rows)
        # The tokens that need a hidden state, and which of those need logits.
        every_row = self._keeps_every_row
        state_rows, logit_rows = (_arange(len(batch.metadata)), rows) if every_row else (rows, _arange(len(rows)))
        after: list[Argument] = []
        if buffers := self.delta_buffers.current:  # Another thread may replace them, so `after` keeps them alive.
            tenants = np.array(tenant_indices, np.int32)
            after = [tenants, tenants[state_rows], tenants[state_rows][logit_rows], *buffers]
        if self.manifest.has_stats:
            after.append(batch.initial_stats(self._skipping))
        entry_point = DECODE_ENTRY if len(batch.metadata) == len(logit_rows) == 1 else "run_initialize"
        # Its kernels add in another order. Were drafts or other replies to choose them, they would change a reply.
        if self.manifest.gpu_features and batch.longest_chunk > FEW_TOKENS:
            entry_point = PREFILL_ENTRY
        shape, windowed = self.manifest.shape, batch.windowed or batch
        if shape.has_mixed_windows:  # The windowed layers' slots follow the others', in one list.
            metadata = windowed.metadata.copy()
            metadata[:, [Column.START, Column.TAIL_START]] += len(batch.read_slots)
            after.append(metadata)
            batch = replace(batch, read_slots=np.concatenate([batch.read_slots, windowed.read_slots]))
        elif shape.sliding_window:
            batch = windowed
        if batch.transitions is not None:
            after.append(batch.transitions)
        return Call(entry_point, batch, [state_rows, logit_rows], after)

    def _invoke(self, batch: Batch, tenant_indices: Sequence[int]) -> NDArray[np.float32]:
        call = self.arguments(batch, tenant_indices)
        has_stats, (finished, wanted) = self.manifest.has_stats, map(len, call.before)
        shapes = [(wanted, self._logits_width), (finished, self._states_width), *[(finished, STATS_WIDTH)] * has_stats]
        shapes += [shapes[1]] * len(self.manifest.taps)
        needed = [each for each in range(len(shapes)) if each != 1 or self.states is not None]
        logits, *others = self._module.call(*call, shapes, needed)
        written = batch.metadata[:, Column.WRITE_SLOT]
        if self.manifest.draft:
            self.in_draft_cache[written] = False
        if self.states is not None:
            self.states[written] = others.pop(0)
        if has_stats:
            stats = others.pop(0)
            self.sparsity_stats = stats[batch.logit_rows] if self._keeps_every_row else stats[: len(batch.logit_rows)]
        if self.tapped is not None:
            joined = np.hstack([each[:, : self.manifest.shape.hidden_size] for each in others])
            self.tapped[written, : joined.shape[1]] = joined
        return logits

    def _check_answer(self) -> str:
        answer, manifest = KnownAnswer.load(self.folder), self.manifest
        failure = f"{self.folder}, built for {manifest.target}, fails its known answer on {self._device.hardware.name}."
        try:
            allowed = answer.tolerance_for(manifest)
            error = answer.error(self, manifest, allowed)
        except TooLarge:
            raise
        except IngotError as cause:
            raise IngotError(f"{failure} {cause}") from cause
        if error > allowed:
            raise IngotError(f"{failure} Its logits are off by {error:.3g}, where {allowed:.3g} is allowed. {REBUILD}")
        return "passed"
