"""Reads checkpoints with a byte for each weight, in FP8 or int8, as floats. They are then rounded like any others.

A matrix has one scale, or one for each row, group of inputs or block. Activations' scales are left unused.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aot.architectures.packings import weight_settings
from aot.checkpoint.names import Rename, usual_name
from aot.checkpoint.reader import FLOAT_TYPES
from aot.checkpoint.stacked import StackedCheckpoint
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile

_BYTE_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_SCALES = ("_scale_inv", "_scale")  # Despite its name, the first multiplies too.
UNUSED_SCALES = ("activation_scale", ".input_scale", ".input_zero_point", ".k_scale", ".v_scale", ".kv_scale")


class Fp8Checkpoint(StackedCheckpoint):
    def __init__(
        self, files: dict[Path, list[str]], spec: ModelSpec, settings: dict[str, Any], rename: Rename = usual_name
    ) -> None:
        super().__init__(files, spec, rename)
        self._block = _block_size(settings)
        self._scales = {
            name: name + each for name in self for each in _SCALES if name.endswith(".weight") and name + each in self
        }
        self.mark_read(*self._scales.values(), *(name for name in self if name.endswith(UNUSED_SCALES)))
        self.mark_read(*(f"{name}_zero_point" for name in self._scales))

    def read_raw(self, name: str) -> Tensor:
        stored = super().read_raw(name)
        if name not in self._scales:
            return stored
        scales = self.read_raw(self._scales[name])
        if stored.dtype not in _BYTE_TYPES or stored.ndim != 2 or scales.dtype not in FLOAT_TYPES:
            raise self._misfit(name)
        weights = stored.float()
        if f"{name}_zero_point" in self:
            weights -= self._spread(name, self.read_raw(f"{name}_zero_point"), *weights.shape)
        return weights.mul_(self._spread(name, scales, *weights.shape))

    def _spread(self, name: str, numbers: Tensor, rows: int, inputs: int) -> Tensor:
        """Return each weight's number."""
        numbers, block = numbers.float() if numbers.ndim == 2 else numbers.float().reshape(-1, 1), self._block
        if block and numbers.shape == (-(-rows // block[0]), -(-inputs // block[1])):
            return numbers[torch.arange(rows) // block[0]][:, torch.arange(inputs) // block[1]]
        if len(numbers) not in (1, rows) or not numbers.numel() or inputs % numbers.shape[1]:
            raise self._misfit(name)
        return numbers if numbers.shape[1] == 1 else numbers.repeat_interleave(inputs // numbers.shape[1], 1)

    def _misfit(self, name: str) -> BadFile:
        return BadFile(
            f"{name} in {self._files[name]} does not fit its scales. Download it again, or use float weights."
        )


def _block_size(settings: dict[str, Any]) -> tuple[int, int] | None:
    """Return the rows and the inputs that share a scale, if the settings have blocks."""
    for each in [settings.get("weight_block_size"), *(own.get("block_structure") for own in weight_settings(settings))]:
        match each:
            case [int(rows), int(inputs)] if 0 < rows < 2**31 and 0 < inputs < 2**31:
                return rows, inputs
    return None
