"""A build's known answer. Code for the wrong target can give wrong numbers with no error, and this is what notices."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime.format.batch import Batch, Chunk
from runtime.format.manifest import ANSWER_FILE, Column, Manifest

_PREFILL_ROWS, _PREFILL_KEYS = 65, 40  # More than a tile of a matmul, and than a block of attention.
_DECODE_KEYS = 1100  # A block for every workgroup that shares a token's keys, at the usual shapes.


@dataclass(frozen=True)
class KnownAnswer:
    tokens: list[int]
    columns: list[int]  # A sample of the vocabulary.
    logits: list[list[float]]  # The reference's, `[tokens, columns]`.
    tolerance: float  # On the root mean square of the difference.
    int8_tolerance: (
        float  # For kernels that round their activations: a CPU's or a GPU's fast ones, on quantized weights.
    )
    # Rounding can send a token to another expert, and then right kernels are far off. So a model with experts has
    # other tokens and logits to try, and one match is enough.
    spares: list[tuple[list[int], list[list[float]]]] = field(default_factory=list)
    cache_tolerance: float = 0  # What an int8 cache adds to either.

    def save(self, folder: Path) -> None:
        (folder / ANSWER_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "KnownAnswer":
        return cls(**json.loads((folder / ANSWER_FILE).read_bytes()))

    def tolerance_for(self, manifest: Manifest) -> float:
        rounds = manifest.quantization != "none" and any(each.is_cpu or each.gpu_features for each in manifest.shards)
        return (self.int8_tolerance if rounds else self.tolerance) + self.cache_tolerance * bool(manifest.kv_cache)

    def error(self, step: Callable[[Batch], NDArray[np.float32]], manifest: Manifest, allowed: float = 0) -> float:
        """Return the worst error of any entry point: in a prefill of all but the last token, and in its decode.

        A fast GPU build has more kernels, which take more tokens and keys. Those are made of copies of the same few.
        """
        least = defaultdict[object, float](lambda: np.inf)  # By check, each of which rounds in its own way.
        is_fast = any(each.gpu_features for each in manifest.shards)
        for tokens, expected in [(self.tokens, self.logits), *self.spares]:
            count, errors = len(tokens), defaultdict[object, list[float]](list)
            for start, stop in [(0, count - 1), (count - 1, count)]:
                chunk = Chunk(tokens[start:stop], range(stop), stop - start)
                batch = Batch.causal([chunk]).with_window(manifest.shape.sliding_window)
                if manifest.shape.recurrent_sizes:
                    batch = batch.with_states({count - 2: 0, count - 1: 1})
                larger = _enlarged(batch, manifest.shape.has_sink_logits) if is_fast else ()
                for number, each in enumerate([batch, *larger]):
                    copies = step(each)[:, self.columns].reshape(-1, stop - start, len(self.columns))
                    errors[(number, start) if number else "plain"] += map(
                        root_mean_square, copies - expected[start:stop]
                    )
            least.update({check: min(least[check], max(each)) for check, each in errors.items()})
            if max(least.values()) <= allowed:
                break
        return max(least.values())


def _enlarged(batch: Batch, has_sink_logits: bool) -> Iterator[Batch]:
    """Yield batches that give this one's logits, or copies of them, once it has run.

    A softmax with no sink logit is the same if every key is read several times. And a token with no gap in what it
    reads has its position for its rank, so its first keys may be called sinks, and its last a tail.
    """
    for change in (_parted, partial(_repeated, repeats_keys=not has_sink_logits)):
        yield replace(change(batch), windowed=batch.windowed and change(batch.windowed))


def _parted(batch: Batch) -> Batch:
    parted = batch.metadata.copy()
    if (parted[:, Column.START] == 0).all():
        parted[:, Column.TAIL_START] = parted[:, Column.LENGTH] = (parted[:, Column.LENGTH] + 1) // 2
        parted[:, Column.TAIL_LENGTH] = batch.metadata[:, Column.LENGTH] - parted[:, Column.LENGTH]
        parted[:, Column.SINKS] = parted[:, Column.LENGTH] // 2
    return replace(batch, metadata=parted)


def _repeated(batch: Batch, repeats_keys: bool) -> Batch:
    is_decode = len(batch.metadata) == 1
    rows, keys = (1, _DECODE_KEYS) if is_decode else (-(-_PREFILL_ROWS // len(batch.metadata)), _PREFILL_KEYS)
    metadata, repeats = np.tile(batch.metadata, (rows, 1)), -(-keys // len(batch.read_slots)) if repeats_keys else 1
    metadata[:, [Column.START, Column.LENGTH]] *= repeats
    all_rows = np.arange(len(metadata), dtype=np.int32)
    transitions = None if batch.transitions is None else np.tile(batch.transitions, (rows, 1))
    slots = batch.read_slots.repeat(repeats)
    return Batch(metadata, slots, all_rows, longest_chunk=len(metadata), transitions=transitions)


def root_mean_square(values: NDArray[np.floating]) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
