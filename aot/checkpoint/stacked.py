"""Reads a float Mixtral in any layout of transformers, under the names of the published checkpoints.

Version 5 calls the block `mlp`, and may stack its experts: `gate_up_proj` is `[experts, gate rows then up rows, in]`,
and `down_proj` `[experts, out, in]`.
"""

import re
from pathlib import Path
from typing import Any

from aot.checkpoint.reader import Checkpoint
from runtime.format.layout import MAX_EXPERTS, MOE_BLOCK

EXPERT_STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


class StackedCheckpoint(Checkpoint):
    def __init__(self, files: dict[Path, list[str]]) -> None:
        super().__init__(files)
        views: dict[str, tuple[str, Any]] = {}
        for whole in (name for name in self if re.search(rf"\.(mlp|{MOE_BLOCK})\.", name)):
            name = whole.replace(".mlp.", f".{MOE_BLOCK}.")
            stem, _, last = name.rpartition(".")
            if last not in EXPERT_STACKS or self._load(whole).ndim != 3:
                views[name] = whole, None
                continue
            experts, rows, inputs = self._load(whole).shape
            rows //= len(EXPERT_STACKS[last])
            for expert in range(experts if rows and inputs and experts <= MAX_EXPERTS else 0):
                for at, part in enumerate(EXPERT_STACKS[last]):
                    views[f"{stem}.{expert}.{part}.weight"] = whole, (expert, slice(at * rows, (at + 1) * rows))
        for name, view in views.items():
            self._add_view(name, *view)
