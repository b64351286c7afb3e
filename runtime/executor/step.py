"""The model's compiled step: one forward pass over a batch, which writes the KV cache and returns logits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.executor.delta_buffers import DeltaBuffers
from runtime.executor.device import Device
from runtime.executor.module import REBUILD, CompiledModule, Values
from runtime.format.batch import Batch
from runtime.format.known_answer import KnownAnswer
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import (
    DECODE_ENTRY,
    FEW_TOKENS,
    GENERAL_ENTRY,
    PREFILL_ENTRY,
    RULES_FILE,
    SMOOTHING_FILE,
    WEIGHTS_FILES,
    Column,
    Manifest,
)
from runtime.format.sparsity import Skipping
from runtime.format.split import (
    DELTAS,
    LOGIT_ROWS,
    LOGITS,
    METADATA,
    READ_SLOTS,
    STATE_ROWS,
    STATES,
    STATS,
    TAP,
    TENANTS,
    TRANSITIONS,
    WINDOWED,
    Segment,
    segment_entry,
)
from runtime.system.errors import IngotError, TooLarge
from runtime.system.receipts import cached_check


@lru_cache
def _arange(count: int) -> NDArray[np.int32]:
    return np.arange(count, dtype=np.int32)


class Call(NamedTuple):
    entry_point: str
    values: Values


def not_empty(rows: NDArray[np.int32], is_cpu: bool) -> NDArray[np.int32]:
    """Return these row indices, or for a GPU `[0]` if there are none: its driver refuses empty buffers and grids."""
    return rows if is_cpu or len(rows) else np.zeros(1, np.int32)


class Step:
    """The model runner, for one thread at a time. It takes a verified manifest, and checks the known answer."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        devices: Sequence[Device],
        capacity: int,
        window_capacity: int | None = None,
        recurrent_states: int = 2,
    ) -> None:
        """`devices` has that of each shard."""
        self.folder, self.manifest, self.devices = folder, manifest, devices
        self.sparsity_stats: NDArray[np.float32] | None = None  # If the build prunes: for each row of the last logits.
        weight_files = WEIGHTS_FILES[manifest.external_weights], RULES_FILE, SMOOTHING_FILE
        self.weights = [folder / each for each in weight_files if each in manifest.files]
        self._modules = [
            CompiledModule(folder, self.weights, manifest, *each, capacity, window_capacity, recurrent_states)
            for each in zip(manifest.shards, devices, strict=True)
        ]
        self._capacity, self._window_capacity = self._modules[0].capacity, self._modules[0].window_capacity
        self._recurrent_states, self._is_cpu = recurrent_states, not manifest.uses_gpu
        self._calls = {each: [*self._calls_of(each)] for each in (GENERAL_ENTRY, DECODE_ENTRY, PREFILL_ENTRY)}
        readers = {name: devices[each.shard] for each in manifest.segments for name in each.inputs}
        self._delta_names = [*map(DELTAS.format, range(len(manifest.base.spec.delta_buffers) if manifest.base else 0))]
        self.delta_buffers = DeltaBuffers([readers[each] for each in self._delta_names], manifest.shape.vocab_size)
        self.states: NDArray[np.float32] | None = None  # By slot: the last norm's output, if it is kept,
        self.tapped: NDArray[np.float32] | None = None  # and the inputs of the manifest's `taps`, side by side.
        self.in_draft_cache = np.zeros(self._capacity, np.bool_)  # Whether a draft has computed a slot's token.
        self._skipping: Skipping | None = None  # The known answer was made with no expert skipped.
        facts = (fact for each in devices for fact in (each.hardware.name, each.hardware.details))
        cached_check(self._check_answer, manifest.checksum, *facts, version("iree-base-runtime"))
        self._skipping = manifest.skipping
        if manifest.taps:
            self.tapped = self._for_each_slot(len(manifest.taps) * manifest.shape.hidden_size)

    def _calls_of(self, entry_point: str) -> Iterator[tuple[CompiledModule, str, Segment]]:
        """Only a fast GPU's shard has other kernels for a long chunk."""
        for number, each in enumerate(self.manifest.segments):
            is_missing = entry_point == PREFILL_ENTRY and not self.manifest.shards[each.shard].gpu_features
            name = GENERAL_ENTRY if is_missing else entry_point
            yield self._modules[each.shard], segment_entry(name, number) if self.manifest.split else name, each

    def keep_states(self) -> NDArray[np.float32]:
        """Keep the hidden state of every token that is computed from now on, for a draft head or for pooling."""
        if self.states is None:
            self.states = self._for_each_slot(self.manifest.shape.hidden_size)
        return self.states

    def _for_each_slot(self, width: int) -> NDArray[np.float32]:
        return np.zeros((self._capacity, round_up(width, GROUP)), np.float32)  # It takes memory when written.

    @property
    def _keeps_every_row(self) -> bool:
        return self.states is not None or self.tapped is not None

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        """Write the batch's tokens to the cache, and return logits `[rows asked for, largest vocabulary of any]`."""
        entries = [self.delta_buffers.entry(each) for each in batch.owners]
        tenant_indices, vocab_sizes = zip(*entries, strict=True) if entries else ((), ())
        batch.check(vocab_sizes, self._capacity)
        if batch.windowed or self._window_capacity < self._capacity:
            (batch.windowed or batch).check(vocab_sizes, self._window_capacity)
        if self.manifest.shape.recurrent_sizes:
            batch.check_transitions(self._recurrent_states)
        logits = self._invoke(batch, tenant_indices)[: len(batch.logit_rows), : max(vocab_sizes)]
        if logits.size and not -inf < logits.min() <= logits.max() < inf:
            overflow = "f16 may have overflowed: export with --precision f32."
            advice = overflow if self.manifest.precision == "f16" else REBUILD
            raise IngotError(f"The model's output is not finite. {advice}")
        return logits

    def arguments(self, batch: Batch, tenant_indices: Sequence[int]) -> Call:
        rows = not_empty(batch.logit_rows, self._is_cpu)
        # The tokens that need a hidden state, and which of those need logits.
        every_row = self._keeps_every_row
        state_rows, logit_rows = (_arange(len(batch.metadata)), rows) if every_row else (rows, _arange(len(rows)))
        shape, windowed = self.manifest.shape, batch.windowed or batch
        read = windowed if shape.sliding_window and not shape.has_mixed_windows else batch
        values: Values = {METADATA: read.metadata, READ_SLOTS: read.read_slots, TRANSITIONS: batch.transitions}
        values[STATE_ROWS], values[LOGIT_ROWS] = state_rows, logit_rows
        if buffers := self.delta_buffers.current:  # Another thread may replace them, so `values` keeps them alive.
            tenants = np.array(tenant_indices, np.int32)
            values |= zip(TENANTS, [tenants, tenants[state_rows], tenants[state_rows][logit_rows]], strict=True)
            values |= zip(self._delta_names, buffers, strict=True)
        if self.manifest.has_stats:
            values[STATS] = batch.initial_stats(self._skipping)
        if shape.has_mixed_windows:  # The windowed layers' slots follow the others', in one list.
            values[WINDOWED] = metadata = windowed.metadata.copy()
            metadata[:, [Column.START, Column.TAIL_START]] += len(batch.read_slots)
            values[READ_SLOTS] = np.concatenate([batch.read_slots, windowed.read_slots])
        # Its kernels add in another order. Were drafts or other replies to choose them, they would change a reply.
        if batch.longest_chunk > FEW_TOKENS:
            return Call(PREFILL_ENTRY, values)
        return Call(DECODE_ENTRY if len(batch.metadata) == len(logit_rows) == 1 else GENERAL_ENTRY, values)

    def _invoke(self, batch: Batch, tenant_indices: Sequence[int]) -> NDArray[np.float32]:
        entry_point, values = self.arguments(batch, tenant_indices)
        unwanted = (STATES,) if self.states is None else ()
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(module.stepping(values))
            for module, name, segment in self._calls[entry_point]:
                module.call(name, segment, values, unwanted)
        written = batch.metadata[:, Column.WRITE_SLOT]
        if self.manifest.draft:
            self.in_draft_cache[written] = False
        if self.states is not None:
            self.states[written] = values[STATES]
        if self.manifest.has_stats:
            stats = values[STATS]
            self.sparsity_stats = stats[batch.logit_rows if self._keeps_every_row else _arange(len(batch.logit_rows))]
        if self.tapped is not None:
            taps = (values[TAP.format(at)] for at in range(len(self.manifest.taps)))
            joined = np.hstack([each[:, : self.manifest.shape.hidden_size] for each in taps])
            self.tapped[written, : joined.shape[1]] = joined
        return values[LOGITS]

    def _check_answer(self) -> str:
        answer, manifest = KnownAnswer.load(self.folder), self.manifest
        targets = " and ".join(each.target for each in manifest.shards)
        names = " and ".join(each.hardware.name for each in self.devices)
        failure = f"{self.folder}, built for {targets}, fails its known answer on {names}."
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
