"""Opens a model by name and fingerprints its weights, so that a delta is never put on the wrong base."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

from torch import Tensor

from aot.architectures.registry import read_spec
from aot.catalog import find_row
from aot.checkpoint.reader import Checkpoint
from aot.checkpoint.source import CheckpointSource
from runtime.format.builds import is_build
from runtime.format.delta_check import sample_places
from runtime.format.layout import EMBEDDING, HEAD
from runtime.format.manifest import Base
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

_HASHED_WEIGHTS = 4096  # Per matrix. Tuning moves nearly all weights, and reading them all takes minutes.
_AT_ONCE = 2**22  # Weights of a table that are rounded together.


class SourceModel:
    """The checkpoint that a MODEL argument names. Its weights are fetched only once they are needed."""

    def __init__(self, model: str) -> None:
        if is_build(model):
            raise IngotError(f"{model} is a build, whose weights are packed. Name the model that it was built from.")
        self.row = find_row(model)
        self._source = CheckpointSource.open(self.row.hf_model_name)
        self.folder = self._source.folder
        self.spec = read_spec(self.folder, self._source.name)
        self.is_quantized = bool(self._source.quantized_as)
        self.config_only_base = Base(self.row.model, self.spec.to_config(), None, None)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self._source.checkpoint()

    @cached_property
    def base(self) -> Base:
        return replace(self.config_only_base, **fingerprints(self.checkpoint, self.spec))


def embedding_sample(embedding: Tensor, base_size: int) -> list[float]:
    return [float(f"{each:.3g}") for each in embedding[sample_places(base_size, len(embedding))].flatten().tolist()]


def fingerprints(checkpoint: Checkpoint | None, spec: ModelSpec) -> dict[str, Any]:
    """Return the fingerprints and the `sample` of a `Base`. Deltas store the former, so neither method may change."""
    if checkpoint is None:
        return {"fingerprint": None, "sample": None}
    embedding = checkpoint.table(EMBEDDING, spec)
    projections = (checkpoint.read(f"{name}.weight", *shape) for name, shape in spec.projection_shapes.items())
    vectors = (checkpoint.read(name, size) for name, size in spec.vector_sizes.items())
    # The tables are hashed whole, since tuning may move only a few tokens' rows.
    tables = (part for each in (embedding, checkpoint.table(HEAD, spec)) for part in each.flatten().split(_AT_ONCE))
    return {
        "fingerprint": _digest(each.flatten()[:_HASHED_WEIGHTS] for each in chain([embedding], projections)),
        "tables_fingerprint": _digest(chain(tables, vectors)),
        "sample": embedding_sample(embedding, spec.vocab_size),
    }


def _digest(weights: Iterable[Tensor]) -> str:
    """Hash the weights, rounded both ways so that a copy in another float type is the same model."""
    digest = hashlib.sha256()
    for each in weights:
        digest.update(each.bfloat16().half().numpy().tobytes())
    return digest.hexdigest()
