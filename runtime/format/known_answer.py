"""A build's known answer. Code for the wrong target can give wrong numbers with no error, and this is what notices."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime.format.batch import Batch, Chunk
from runtime.format.manifest import ANSWER_FILE, Manifest


@dataclass(frozen=True)
class KnownAnswer:
    tokens: list[int]
    columns: list[int]  # A sample of the vocabulary.
    logits: list[list[float]]  # The reference's, `[tokens, columns]`.
    tolerance: float  # On the root mean square of the difference.
    int8_tolerance: float  # For kernels that round their activations: the CPU's, on quantized weights.
    # Rounding can send a token to another expert, and then right kernels are far off. So a model with experts has
    # other tokens and logits to try, and one match is enough.
    spares: list[tuple[list[int], list[list[float]]]] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        (folder / ANSWER_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "KnownAnswer":
        return cls(**json.loads((folder / ANSWER_FILE).read_bytes()))

    def tolerance_for(self, manifest: Manifest) -> float:
        return self.int8_tolerance if manifest.backend == "cpu" and manifest.quantization != "none" else self.tolerance

    def error(self, step: Callable[[Batch], NDArray[np.float32]], window: int | None, allowed: float = 0) -> float:
        """Return the worse error of the two entry points, from a prefill of all but the last token and its decode."""
        least = np.inf
        for tokens, expected in [(self.tokens, self.logits), *self.spares]:
            count, errors = len(tokens), []
            for start, stop in [(0, count - 1), (count - 1, count)]:
                logits = step(Batch.causal([Chunk(tokens[start:stop], range(stop), stop - start)], window))
                errors.append(root_mean_square(logits[:, self.columns] - expected[start:stop]))
            if (least := min(least, max(errors))) <= allowed:
                break
        return least


def root_mean_square(values: NDArray[np.floating]) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
