"""Opens a model by name and fingerprints its weights, so that a delta is never put on the wrong base."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from aot.architectures.registry import read_spec
from aot.cache import names, store
from aot.checkpoint.reader import ROWS_READ_AT_ONCE, Checkpoint
from aot.checkpoint.source import CheckpointSource
from runtime.format.builds import is_build
from runtime.format.delta_check import sample_places
from runtime.format.layout import EMBEDDING, HEAD
from runtime.format.manifest import Base
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

_HASHED_WEIGHTS = 4096  # Per matrix. Tuning moves nearly all weights, and reading them all takes minutes.


class SourceModel:
    """The checkpoint that a MODEL argument names. Its weights are fetched only once they are needed."""

    def __init__(self, model: str) -> None:
        artifacts = store.artifacts_folder(None)
        if is_build(model := names.source(artifacts, model)):
            raise IngotError(f"{model} is a build, whose weights are packed. Name the model that it was built from.")
        self.row = names.find_row(artifacts, model)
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
    return _rounded(embedding[sample_places(base_size, len(embedding))])


def _rounded(sample: Tensor) -> list[float]:
    return [float(f"{each:.3g}") for each in sample.flatten().tolist()]


def fingerprints(checkpoint: Checkpoint | None, spec: ModelSpec) -> dict[str, Any]:
    """Return the fingerprints and the `sample` of a `Base`. Deltas store the former, so neither method may change."""
    if checkpoint is None:
        return {"fingerprint": None, "sample": None}
    shapes, size = spec.tensor_shapes, spec.vocab_size

    def read(name: str, rows: slice) -> Tensor:
        return checkpoint.read(
            checkpoint.table_name(name, spec) if name in (EMBEDDING, HEAD) else name, *shapes[name], rows=rows
        )

    matrices = [EMBEDDING, *(f"{name}.weight" for name in spec.projection_shapes)]
    starts = (
        read(name, slice(-(-_HASHED_WEIGHTS // shapes[name][1]))).flatten()[:_HASHED_WEIGHTS] for name in matrices
    )
    vectors = (checkpoint.read(name, size) for name, size in spec.vector_sizes.items())
    # The tables are hashed whole, since tuning may move only a few tokens' rows.
    whole = [EMBEDDING, HEAD, *(f"model.{each}.weight" for each in spec.layer_tables)]
    tables = (
        read(name, slice(at, at + ROWS_READ_AT_ONCE)) for name in whole for at in range(0, size, ROWS_READ_AT_ONCE)
    )
    rows, columns = sample_places(size, size)
    return {
        "fingerprint": _digest(starts),
        "tables_fingerprint": _digest(chain(tables, vectors)),
        "sample": _rounded(torch.cat([read(EMBEDDING, slice(row, row + 1))[0, columns] for row in rows])),
    }


def _digest(weights: Iterable[Tensor]) -> str:
    """Hash the weights, rounded both ways so that a copy in another float type is the same model."""
    digest = hashlib.sha256()
    for each in weights:
        digest.update(each.bfloat16().half().numpy().tobytes())
    return digest.hexdigest()
