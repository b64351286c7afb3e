"""A build's compiled EAGLE head.

Its cache has the same slots as the model's. A slot's entry is made from that slot's token and the model's state at
the slot before, so it depends on nothing later, and sharing or evicting slots needs no more work here.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime.executor.device import Device
from runtime.executor.module import Module
from runtime.executor.step import States
from runtime.format.batch import Batch, Run
from runtime.format.manifest import DRAFT_ENTRY, DRAFT_FILES, Column, Manifest
from runtime.scheduler.limits import PREFILL_CHUNK, SINKS
from runtime.system.files import read_json

_SHORTEST_REACH = 64  # Room for the sinks and the deepest path.
_LEFT_TO_BATCH = 16  # A longer backlog is read in calls of its own.

Floats = NDArray[np.float32]


class Head:
    def __init__(self, folder: Path, manifest: Manifest, device: Device, states: States) -> None:
        assert manifest.draft
        shape, self._device, self._states = manifest.draft.shape, device, states
        module, weights, vocabulary = (folder / each for each in DRAFT_FILES)
        self._module = Module(
            module,
            [weights],
            manifest.files,
            manifest.draft.parameters,
            shape,
            manifest.precision,
            device,
            len(states.rows),
        )
        self._vocab_size, self.tokens = manifest.shape.vocab_size, np.array(read_json(vocabulary)["tokens"])
        self._reach = max(shape.sliding_window or 0, _SHORTEST_REACH)

    def catch_up(self, run: Run, tokens: Sequence[int]) -> tuple[Run, Floats]:
        """Gives the head's own run up to the root, and the states that it reads.

        `run` is the model's, of the root alone, and `tokens` is the whole text. The first slot has no state before it.
        """
        slots, sinks = np.array(run.slots), run.sinks if run.evicted else 0
        own_sinks = min(max(run.sinks, SINKS) - 1, self._reach // 2) if run.sinks or not run.evicted else 0

        def part(start: int, stop: int) -> tuple[Run, Floats]:
            gap = run.evicted if start >= sinks else 0
            own = Run(tokens[start + gap : stop + gap], run.slots[1:stop], 0, own_sinks, gap)
            return own, self._states.rows[slots[start - 1 : stop - 1]]

        self._states.is_drafted[slots[-1]] = False
        start = 1 + int(self._states.is_drafted[slots[1:]].argmin())
        while start < sinks or len(slots) - start > _LEFT_TO_BATCH:
            stop = min(start + PREFILL_CHUNK, sinks if start < sinks else len(slots) - 1)
            self.read([part(start, stop)])
            start = stop
        own, states = part(start, len(slots))
        return replace(own, wanted=1), states

    def read(self, parts: Sequence[tuple[Run, Floats]]) -> tuple[Floats, Floats]:
        """Gives logits over `tokens`, and estimated states. Each row of a run comes with the state before it."""
        runs, states = zip(*parts, strict=True)
        batch, device = Batch.causal(runs, self._reach), self._device
        batch.table[batch.table[:, Column.TOKEN] >= self._vocab_size, Column.TOKEN] = 0  # A tenant's own tokens.
        batch.check([self._vocab_size] * len(batch.table), self._module.capacity)
        outputs = self._module.call(
            DRAFT_ENTRY, batch, [device.not_empty(batch.wanted)], [np.concatenate(states)], (0, 1)
        )
        logits, estimates = (each[: len(batch.wanted)] for each in outputs)
        for run in runs:
            self._states.is_drafted[run.slots[len(run.slots) - len(run.tokens) :]] = True
        return logits[:, : len(self.tokens)], estimates

    def likeliest(self, logits: Floats, count: int) -> list[tuple[int, float]]:
        """Tokens and their probabilities, the likeliest first. If the head has overflowed there are none."""
        if not np.isfinite(peak := logits.max()):
            return []
        weights, count = np.exp(logits - peak), min(count, len(logits))
        best = np.argpartition(logits, -count)[-count:]
        best = best[np.argsort(-logits[best])]
        return list(zip(self.tokens[best].tolist(), (weights[best] / weights.sum()).tolist(), strict=True))
