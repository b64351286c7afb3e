"""A model's tensors under the checkpoint's names, for `Network`. Each is read when asked for, and not kept."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

import torch
from torch import Tensor

from aot.architectures.config import ModelConfig
from aot.checkpoint.reader import Checkpoint
from aot.model.decoder import Model
from aot.model.weights import random_pieces
from aot.quant.formats import dequantize
from runtime.format.layout import EMBEDDING, FINAL_NORM, HEAD, layer_tensors, projections


class _Lazy(Mapping[str, Tensor]):
    def __init__(self, config: ModelConfig) -> None:
        (matrices, vectors), table = layer_tensors(asdict(config)), (config.vocab_size, config.hidden_size)
        self._config = config
        self._shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in matrices.items()}
        self._shapes |= {name: (size,) for name, size in vectors.items()}
        self._shapes |= {FINAL_NORM: (config.hidden_size,), EMBEDDING: table, HEAD: table}

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class Stored(_Lazy):
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint) -> None:
        super().__init__(config)
        self._checkpoint = checkpoint

    def __getitem__(self, name: str) -> Tensor:
        if name in (EMBEDDING, HEAD):
            return self._checkpoint.table(name, self._config)
        return self._checkpoint.read(name, *self._shapes[name])


class Random(_Lazy):
    """Those that an export with --random-weights and this quantization holds."""

    def __init__(self, config: ModelConfig, quantization: str) -> None:
        super().__init__(config)
        with torch.device("meta"):
            self._linears = Model(config, "int4" if quantization == "auto" else quantization, "f16", "").named_linears
        self._last: dict[str, Tensor] = {}  # A Linear's projections are asked for one after another.
        whole, head = slice(config.vocab_size), "embed_tokens" if config.tie_word_embeddings else "lm_head"
        self._places = {EMBEDDING: ("embed_tokens", whole), HEAD: (head, whole)}
        for number in range(config.num_hidden_layers):
            for linear, each in projections(asdict(config)).items():
                start = 0
                for at, (part, rows) in enumerate(each.rows.items()):
                    place = slice(at, 2 * rows, 2) if each.is_gated else slice(start, start := start + rows)
                    self._places[f"model.layers.{number}.{part}.weight"] = f"layers.{number}.{linear}", place

    def __getitem__(self, name: str) -> Tensor:
        if len(shape := self._shapes[name]) == 1:
            return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
        whole, rows = self._places[name]
        if whole not in self._last:
            self._last.clear()
            linear = self._linears[whole]
            self._last[whole] = torch.cat([dequantize(*each, linear.form) for each in random_pieces(whole, linear)])
        return self._last[whole][rows, : shape[1]].contiguous()
