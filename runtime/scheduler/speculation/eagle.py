"""A build's compiled EAGLE draft head.

Its KV cache has the same slots as the model's. A slot's entry is made from that slot's token and the model's hidden
state at the slot before, so it depends on nothing later, and sharing or evicting slots needs no more work here.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from runtime.executor.device import Device
from runtime.executor.module import CompiledModule
from runtime.executor.step import HiddenStates
from runtime.format.batch import Batch, Chunk
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import DRAFT_ENTRY, DRAFT_FILES, Column, Manifest
from runtime.scheduler.limits import PREFILL_CHUNK, SINKS
from runtime.scheduler.sampling import Floats
from runtime.system.files import read_json

_MIN_WINDOW = 64  # Room for the sinks and the deepest path.
_MAX_BATCHED_BACKLOG = 16  # Tokens. A head that has missed more prefills them in calls of their own.

HeadInput = tuple[Chunk, Floats]  # A chunk, and for each of its tokens the hidden state of the one before.


class EagleHead:
    def __init__(self, folder: Path, manifest: Manifest, device: Device, states: HiddenStates) -> None:
        assert manifest.draft
        code, weights, vocabulary = (folder / each for each in DRAFT_FILES)
        self._module = CompiledModule(code, [weights], manifest, device, len(states.rows), is_draft=True)
        self._states = states
        self._vocab_size = manifest.shape.vocab_size
        self.token_ids = np.array(read_json(vocabulary)["tokens"])  # The model's id for each of the head's logits.
        self._window = max(manifest.draft.shape.sliding_window or 0, _MIN_WINDOW)

    def catch_up(self, root: Chunk, tokens: Sequence[int]) -> HeadInput:
        """Prefill what the head's cache lacks of `tokens`, and return the last chunk, which ends at the tree's root.

        `root` is the model's own decode chunk. The head skips the first slot, which has no hidden state before it.
        """
        slots = np.array(root.slots)
        sinks = root.sinks if root.evicted else 0
        head_sinks = min(max(root.sinks, SINKS) - 1, self._window // 2) if root.sinks or not root.evicted else 0

        def head_input(start: int, stop: int) -> HeadInput:
            evicted = root.evicted if start >= sinks else 0
            chunk = Chunk(tokens[start + evicted : stop + evicted], root.slots[1:stop], 0, head_sinks, evicted)
            return chunk, self._states.rows[slots[start - 1 : stop - 1]]

        self._states.in_head_cache[slots[-1]] = False
        start = 1 + int(self._states.in_head_cache[slots[1:]].argmin())
        while start < sinks or len(slots) - start > _MAX_BATCHED_BACKLOG:
            stop = min(start + PREFILL_CHUNK, sinks if start < sinks else len(slots) - 1)
            self.forward([head_input(start, stop)])
            start = stop
        chunk, states = head_input(start, len(slots))
        return replace(chunk, num_logits=1), states

    def forward(self, inputs: Sequence[HeadInput]) -> tuple[Floats, Floats]:
        """Return logits over the head's vocabulary, and its estimates of the model's hidden states."""
        chunks, states = zip(*inputs, strict=True)
        batch = Batch.causal((replace(each, is_long=False) for each in chunks), self._window)
        tokens = batch.metadata[:, Column.TOKEN]
        tokens[tokens >= self._vocab_size] = 0  # A tenant's added tokens.
        batch.check([self._vocab_size] * len(batch.metadata), self._module.capacity)
        output_rows = self._module.device.not_empty(batch.logit_rows)
        shapes = [(len(output_rows), width) for width in (round_up(len(self.token_ids), GROUP), states[0].shape[1])]
        after = [np.concatenate(states)]
        logits, estimates = self._module.call(DRAFT_ENTRY, batch, [output_rows], after, shapes, (0, 1))
        for chunk in chunks:
            self._states.in_head_cache[chunk.slots[len(chunk.slots) - len(chunk.tokens) :]] = True
        return logits[: len(batch.logit_rows), : len(self.token_ids)], estimates[: len(batch.logit_rows)]

    def top_tokens(self, logits: Floats, count: int) -> list[tuple[int, float]]:
        """Return the top tokens and their probabilities, in order. If the head has overflowed there are none."""
        peak = logits.max()
        if not np.isfinite(peak):
            return []
        weights = np.exp(logits - peak)
        count = min(count, len(logits))
        top = np.argpartition(logits, -count)[-count:]
        top = top[np.argsort(-logits[top])]
        return list(zip(self.token_ids[top].tolist(), (weights[top] / weights.sum()).tolist(), strict=True))
