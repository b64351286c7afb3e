"""What tells one base model from another, so that a delta is never put on the wrong one."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from aot.architectures.config import ModelConfig, read_config
from aot.catalog import find_row
from aot.checkpoint.reader import Checkpoint
from aot.checkpoint.source import Source
from runtime.format.builds import is_build
from runtime.format.delta_check import sample_places
from runtime.format.layout import EMBEDDING, FINAL_NORM, HEAD, layer_tensors
from runtime.format.manifest import Base
from runtime.system.errors import IngotError

_HASHED = 4096  # Of each matrix's weights. Tuning moves nearly all of them, and reading them all takes minutes.
_AT_ONCE = 2**22  # Weights of a table that are rounded together.


class Opened:
    """A MODEL's checkpoint. Its weights are fetched only once they are needed."""

    def __init__(self, model: str) -> None:
        if is_build(model):
            raise IngotError(f"{model} is a build, whose weights are packed. Name the model that it was built from.")
        self.row = find_row(model)
        self._source = Source.open(self.row.hf_model_name)
        self.folder, self.config = self._source.folder, read_config(self._source.folder, self._source.name)
        self.is_quantized = bool(self._source.quantized_as)
        self.outline = Base(self.row.model, settings(self.config), None, None)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self._source.checkpoint()

    @cached_property
    def base(self) -> Base:
        return replace(self.outline, **marks(self.checkpoint, self.config))


def settings(config: ModelConfig) -> dict[str, Any]:
    """As JSON holds them. Powers may differ in their last bit between machines."""
    return asdict(config) | {"rope_frequencies": [float(f"{each:.7g}") for each in config.rope_frequencies]}


def sample(embedding: Tensor, config: dict[str, Any]) -> list[float]:
    return [float(f"{each:.3g}") for each in embedding[sample_places(config, len(embedding))].flatten().tolist()]


def marks(checkpoint: Checkpoint | None, config: ModelConfig) -> dict[str, Any]:
    """Return the fingerprints and the `sample` of a `Base`. Deltas store the former, so neither method may change."""
    if checkpoint is None:
        return {"fingerprint": None, "sample": None}
    matrices, vectors = layer_tensors(asdict(config))
    embedding = checkpoint.table(EMBEDDING, config)

    def starts() -> Iterator[Tensor]:
        yield embedding.flatten()[:_HASHED]
        for name, shape in matrices.items():
            yield checkpoint.read(f"{name}.weight", *shape).flatten()[:_HASHED]

    def tables() -> Iterator[Tensor]:  # These are hashed whole, since tuning may move only a few tokens' rows.
        yield from embedding.flatten().split(_AT_ONCE)
        yield from checkpoint.table(HEAD, config).flatten().split(_AT_ONCE)
        for name, size in (vectors | {FINAL_NORM: config.hidden_size}).items():
            yield checkpoint.read(name, size)

    return {
        "fingerprint": _digest(starts()),
        "tables_fingerprint": _digest(tables()),
        "sample": sample(embedding, asdict(config)),
    }


def _digest(weights: Iterable[Tensor]) -> str:
    """Hash the weights, rounded both ways so that a copy in another float type is the same model."""
    digest = hashlib.sha256()
    for each in weights:
        digest.update(each.bfloat16().half().numpy().tobytes())
    return digest.hexdigest()
