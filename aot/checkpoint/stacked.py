"""Reads a model in any layout of transformers, under the names of `names.py` and with each expert on its own.

A checkpoint may stack its experts: `gate_up_proj` is `[experts, gate rows then up rows, in]`, and `down_proj`
`[experts, out, in]`. In gpt-oss gate and up alternate, and float stacks are transposed. Biases, and the parts of
quantized weights, are stacked alike.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from aot.checkpoint.names import Rename, usual_name
from aot.checkpoint.reader import Checkpoint
from runtime.format.layout import MAX_EXPERTS
from runtime.format.spec import ModelSpec
from runtime.format.stages import Activation

EXPERT_STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_STACK = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?(_\w+)?")


def alternates_rows(spec: ModelSpec) -> bool:
    """Return whether the model's stacks are in gpt-oss's layout."""
    return bool(spec.moe and spec.moe.activation == Activation.CLAMPED_SWIGLU)


def split_stacked(rows: Tensor, stack: str, alternates: bool) -> Sequence[Tensor]:
    """Return each projection's rows, out of one expert's part of a stack."""
    count = len(EXPERT_STACKS[stack])
    return [rows[at::count] for at in range(count)] if alternates else rows.tensor_split(count)


class StackedCheckpoint(Checkpoint):
    def __init__(self, files: dict[Path, list[str]], spec: ModelSpec, rename: Rename = usual_name) -> None:
        super().__init__(files, rename=rename)
        self._alternates = alternates_rows(spec)
        for found in filter(None, [_STACK.fullmatch(name) for name in self]):
            (stem, stack, suffix), whole = found.groups(), self._load_stored(found[0])
            if whole.ndim < (1 if suffix else 3) or not whole.numel() or len(whole) > MAX_EXPERTS:
                continue
            ending = "bias" if suffix == "_bias" else f"weight{suffix or ''}"
            for expert in range(len(whole)):
                for at, part in enumerate(EXPERT_STACKS[stack]):
                    cut = partial(self._part, expert, stack, at, self._alternates and not suffix)
                    self._add_view(f"{stem}.{expert}.{part}.{ending}", found[0], cut)

    def _part(self, expert: int, stack: str, at: int, is_transposed: bool, whole: Tensor) -> Tensor:
        rows = whole[expert].mT if is_transposed else whole[expert]
        if rows.numel() == 1:  # One scale for both projections.
            return rows
        return split_stacked(rows, stack, self._alternates)[at]
