"""What tells one base model from another, so that a delta is never put on the wrong one."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from aot.architectures.registry import read_spec
from aot.catalog import find_row
from aot.checkpoint.reader import Checkpoint
from aot.checkpoint.source import Source
from runtime.format.builds import is_build
from runtime.format.delta_check import sample_places
from runtime.format.layout import EMBEDDING, HEAD
from runtime.format.manifest import Base
from runtime.format.spec import ModelSpec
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
        self.folder, self.spec = self._source.folder, read_spec(self._source.folder, self._source.name)
        self.is_quantized = bool(self._source.quantized_as)
        self.outline = Base(self.row.model, self.spec.to_config(), None, None)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self._source.checkpoint()

    @cached_property
    def base(self) -> Base:
        return replace(self.outline, **marks(self.checkpoint, self.spec))


def sample(embedding: Tensor, base_size: int) -> list[float]:
    return [float(f"{each:.3g}") for each in embedding[sample_places(base_size, len(embedding))].flatten().tolist()]


def marks(checkpoint: Checkpoint | None, spec: ModelSpec) -> dict[str, Any]:
    """Return the fingerprints and the `sample` of a `Base`. Deltas store the former, so neither method may change."""
    if checkpoint is None:
        return {"fingerprint": None, "sample": None}
    embedding = checkpoint.table(EMBEDDING, spec)

    def starts() -> Iterator[Tensor]:
        yield embedding.flatten()[:_HASHED]
        for name, shape in spec.projection_shapes.items():
            yield checkpoint.read(f"{name}.weight", *shape).flatten()[:_HASHED]

    def tables() -> Iterator[Tensor]:  # These are hashed whole, since tuning may move only a few tokens' rows.
        yield from embedding.flatten().split(_AT_ONCE)
        yield from checkpoint.table(HEAD, spec).flatten().split(_AT_ONCE)
        for name, size in spec.vector_sizes.items():
            yield checkpoint.read(name, size)

    return {
        "fingerprint": _digest(starts()),
        "tables_fingerprint": _digest(tables()),
        "sample": sample(embedding, spec.vocab_size),
    }


def _digest(weights: Iterable[Tensor]) -> str:
    """Hash the weights, rounded both ways so that a copy in another float type is the same model."""
    digest = hashlib.sha256()
    for each in weights:
        digest.update(each.bfloat16().half().numpy().tobytes())
    return digest.hexdigest()
