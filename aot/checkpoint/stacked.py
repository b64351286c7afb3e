"""A float Mixtral in any layout of transformers, under the names of the published checkpoints.

Version 5 calls the block `mlp`, and may stack its experts: `gate_up_proj` is `[experts, gate rows then up rows, in]`,
and `down_proj` `[experts, out, in]`.
"""

import re
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from aot.checkpoint.reader import Checkpoint
from runtime.format.layout import MOE_BLOCK, MOST_EXPERTS

STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


class StackedCheckpoint(Checkpoint):
    def __init__(self, files: dict[Path, list[str]]) -> None:
        super().__init__(files)
        self._places: dict[str, tuple[str, tuple[int, slice] | None]] = {}  # A stored tensor, and any part of it.
        for stored in [name for name in self if re.search(rf"\.(mlp|{MOE_BLOCK})\.", name)]:
            stem, _, last = (name := stored.replace(".mlp.", f".{MOE_BLOCK}.")).rpartition(".")
            if last not in STACKS or len(shape := self._shape(stored)) != 3:
                self._places[name] = stored, None
                continue
            rows = shape[1] // len(STACKS[last])
            for expert in range(shape[0] if rows * shape[2] and shape[0] <= MOST_EXPERTS else 0):
                for at, part in enumerate(STACKS[last]):
                    self._places[f"{stem}.{expert}.{part}.weight"] = stored, (expert, slice(at * rows, (at + 1) * rows))
        for name, (stored, _) in self._places.items():
            self._files[name] = self._files[stored]
            self._unread.discard(stored)
            self._unread.add(name)

    def _shape(self, name: str) -> list[int]:
        if (path := self._files[name]).suffix != ".safetensors":
            return list(self._unpickle(path)[name].shape)
        with safe_open(path, "pt") as file:
            return list(file.get_slice(name).get_shape())

    def _load(self, name: str) -> Tensor:
        stored, part = self._places.get(name, (name, None))
        if not part or self._files[stored].suffix != ".safetensors":
            return super()._load(stored)[part or ...]
        with safe_open(self._files[stored], "pt") as file:
            tensor: Tensor = file.get_slice(stored)[part]
        return tensor
