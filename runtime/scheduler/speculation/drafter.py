"""A build's compiled draft: a small model, or a head that also reads the model's hidden states.

Its KV cache has the same slots as the model's. A slot's entry is made from that slot's token and, in a head, the
model's hidden state at the slot before. It depends on nothing later, so sharing or evicting slots needs no work here.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.executor.module import CompiledModule, Values
from runtime.executor.step import Step, not_empty
from runtime.format.batch import Batch, Chunk
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import DECODE_ENTRY, DRAFT_ENTRY, DRAFT_FILES, Column
from runtime.format.split import DRAFT_INPUT, LOGIT_ROWS, LOGITS, METADATA, READ_SLOTS, STATES, draft_step
from runtime.scheduler.limits import PREFILL_CHUNK, SINKS
from runtime.scheduler.sampling import Floats, Noise
from runtime.system.files import read_json

_MIN_WINDOW = 64  # Room for the sinks and the deepest path.
_MAX_BATCHED_BACKLOG = 16  # Tokens. A draft that has missed more prefills them in calls of their own.
_NUCLEUS_WIDTH = 4.5  # In nats below the top token. Top-p and min-p seldom leave any that is less probable.

DraftInput = tuple[Chunk, Floats]  # A chunk, and for each of its tokens the hidden state of the one before.


class Drafter:
    def __init__(self, model: Step) -> None:
        manifest, self._in_cache = model.manifest, model.in_draft_cache
        assert manifest.draft
        code, weights, vocabulary = (model.folder / each for each in DRAFT_FILES)
        caches, at = [*range(len(manifest.draft.shape.caches))], manifest.placement.draft_shard
        shard = replace(manifest.shards[at], module=code.name, parameters=manifest.draft.parameters, caches=caches)
        where = model.folder, [weights], manifest, shard, model.devices[at]
        self._module = CompiledModule(*where, len(self._in_cache), is_draft=True)
        self.is_head, shape = manifest.draft.is_head, manifest.draft.shape
        self.window = max(shape.sliding_window or 0, _MIN_WINDOW)
        self.token_ids = np.array(read_json(vocabulary)["tokens"])  # The model's id for each of the draft's logits.
        self._vocab_size, self._width = shape.vocab_size, round_up(shape.hidden_size, GROUP) * self.is_head
        self._has_taps = model.tapped is not None
        if model.tapped is not None:
            self._states = model.tapped
        else:
            self._states = model.keep_states() if self.is_head else np.zeros((len(self._in_cache), 0), np.float32)
        widths = [self._width] * self.is_head + [self._states.shape[1]] * self._has_taps
        self._state_names = [*map(DRAFT_INPUT.format, range(len(widths)))]
        self._segment = draft_step(len(caches), round_up(len(self.token_ids), GROUP), widths)

    def catch_up(self, root: Chunk, tokens: Sequence[int]) -> DraftInput:
        """Prefill what the draft's cache lacks of its window, and return the last chunk, which ends at the tree's root.

        `root` is the model's own decode chunk. A head skips the first slot, which has no hidden state before it.
        """
        first, count = int(self.is_head), len(root.slots)
        sinks_end = root.sinks if root.evicted else min(max(root.sinks, SINKS), count)
        sinks = min(max(sinks_end - first, 0), self.window // 2)
        recent = max(first + sinks, count - self.window + sinks, root.sinks if root.evicted else 0)
        gap, all_slots = recent - first - sinks + root.evicted, np.asarray(root.slots)
        slots: Any = np.concatenate([all_slots[first : first + sinks], all_slots[recent:]])
        before = np.concatenate([all_slots[:sinks], all_slots[recent - 1 : -1]]) if first else slots

        def draft_input(start: int, stop: int) -> DraftInput:
            skipped = gap if start >= sinks else 0
            chunk = Chunk(tokens[first + start + skipped : first + stop + skipped], slots[:stop], 0, sinks, skipped)
            return chunk, self._states[before[start:stop]]

        self._in_cache[slots[-1]] = False
        start = int(self._in_cache[slots].argmin())
        while (gap and start < sinks) or len(slots) - start > _MAX_BATCHED_BACKLOG:
            stop = min(start + PREFILL_CHUNK, sinks if gap and start < sinks else len(slots) - 1)
            self.forward([draft_input(start, stop)])
            start = stop
        chunk, states = draft_input(start, len(slots))
        return replace(chunk, num_logits=1), states

    def forward(self, inputs: Sequence[DraftInput]) -> tuple[Floats, Floats]:
        """Return logits over the draft's vocabulary, and the states that a head goes on from. A model's are empty."""
        chunks, states = zip(*inputs, strict=True)
        batch = Batch.causal(chunks, self.window)
        tokens, count = batch.metadata[:, Column.TOKEN], len(batch.logit_rows)
        tokens[tokens >= self._vocab_size] = 0  # Those that only the model or a tenant has.
        batch.check([self._vocab_size] * len(tokens), self._module.capacity)
        rows = not_empty(batch.logit_rows, self._module.device.is_cpu)
        values: Values = {METADATA: batch.metadata, READ_SLOTS: batch.read_slots, LOGIT_ROWS: rows}
        values |= zip(self._state_names, self._state_arguments(chunks, states), strict=True)
        entry = DECODE_ENTRY if len(tokens) == count == 1 and not self.is_head else DRAFT_ENTRY
        with self._module.stepping(values):
            self._module.call(entry, self._segment, values)
        for chunk in chunks:
            self._in_cache[chunk.slots[len(chunk.slots) - len(chunk.tokens) :]] = True
        logits = values[LOGITS]
        return logits[:count, : len(self.token_ids)], values.get(STATES, logits[:, :0])[:count]

    def _state_arguments(self, chunks: Sequence[Chunk], states: Sequence[Floats]) -> list[Floats]:
        """EAGLE-3 takes its own states apart from the model's, which are wider. A token has 0 for one kind."""
        if not self._has_taps:
            return [np.concatenate(states)] if self.is_head else []
        own, tapped = [], []
        for chunk, given in zip(chunks, states, strict=True):
            own.append(given if chunk.draft_tokens else np.zeros((len(given), self._width), np.float32))
            tapped.append(np.zeros((len(given), self._states.shape[1]), np.float32) if chunk.draft_tokens else given)
        return [np.concatenate(own), np.concatenate(tapped)]

    def keep(self, slots: list[int]) -> None:
        """Note that the model has now written these slots with the very tokens that the draft had in them."""
        self._in_cache[slots] = True

    def top_tokens(self, logits: Floats, count: int, spread: float, noise: Noise | None) -> list[tuple[int, float]]:
        """Return up to `count` tokens, likeliest first, with their probabilities. None is `spread` nats below the top.

        With the `noise` that the model's sample will have, those are the chances of being that sample. A draft that has
        overflowed gives no token.
        """
        peak = logits.max()
        if not math.isfinite(peak):
            return []
        width = _NUCLEUS_WIDTH * noise.temperature if noise else 0
        near = (logits >= peak - (spread + width)).nonzero()[0]
        tokens, scores = self.token_ids[near], logits[near] - peak
        if noise:
            scores += np.minimum(noise.of(tokens), width)
        weights = np.exp(scores - scores.max())
        top = scores.argpartition(-count)[-count:] if len(near) > count else np.arange(len(near))
        top = top[scores[top].argsort()[::-1]]
        return list(zip(tokens[top].tolist(), (weights[top] / weights.sum()).tolist(), strict=True))
