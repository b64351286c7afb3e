"""A model's tensors under the checkpoint's names, for `ReferenceModel`. Each is read when asked for, and not kept."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from aot.checkpoint.reader import Checkpoint
from aot.model.decoder import USUAL, Model
from aot.model.mix import default_mix
from aot.model.weights import random_pieces
from aot.quant.formats import dequantize
from runtime.format.layout import EMBEDDING, HEAD
from runtime.format.spec import ModelSpec


class _LazyTensors(Mapping[str, Tensor]):
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._shapes = spec, spec.tensor_shapes

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class CheckpointTensors(_LazyTensors):
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint) -> None:
        super().__init__(spec)
        self._checkpoint = checkpoint

    def __getitem__(self, name: str) -> Tensor:
        if name in (EMBEDDING, HEAD):
            return self._checkpoint.table(name, self._spec)
        return self._checkpoint.read(name, *self._shapes[name])


class RandomTensors(_LazyTensors):
    """The tensors that an export with --random-weights and this quantization holds."""

    def __init__(self, spec: ModelSpec, quantization: str) -> None:
        super().__init__(spec)
        quantization, plan = ("int4", default_mix(spec)) if quantization == "auto" else (quantization, USUAL)
        with torch.device("meta"):
            self._linears = Model(spec, quantization, "f16", "", plan=plan).matrices
        self._last: dict[str, Tensor] = {}  # A Linear's projections are asked for one after another.
        head = "embed_tokens" if spec.tie_word_embeddings else "lm_head"
        self._places = {EMBEDDING: ("embed_tokens", slice(spec.vocab_size)), HEAD: (head, slice(spec.vocab_size))}
        self._places |= {f"model.{name}.weight": (name, slice(spec.vocab_size)) for name in spec.layer_tables}
        for name, stage in spec.matrices.items():
            start = 0
            for part, (projection, rows) in enumerate(stage.projections.items()):
                place = slice(part, 2 * rows, 2) if stage.is_gated else slice(start, start + rows)
                self._places[f"{projection}.weight"] = name, place
                start += rows

    def __getitem__(self, name: str) -> Tensor:
        shape = self._shapes[name]
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
        matrix, rows = self._places[name]
        if matrix not in self._last:
            self._last.clear()
            self._last[matrix] = torch.cat([dequantize(*each) for each in random_pieces(matrix, self._linears[matrix])])
        return self._last[matrix][rows, : shape[1]].contiguous()
