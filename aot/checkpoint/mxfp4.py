"""Reads MXFP4, in which gpt-oss's experts are published: 4-bit floats, and a power of two for each 32 of them.

In safetensors a matrix is `blocks`, u8 `[out, groups, 16]` with each byte's low half first, and `scales`.
"""

from pathlib import Path

import torch
from torch import Tensor

from aot.checkpoint.reader import QuantInfo
from aot.checkpoint.stacked import StackedCheckpoint
from aot.quant.formats import FP4, MXFP4, Format, QuantizedMatrix, join_exponents
from runtime.format.layout import GROUP
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile


def mxfp4_info(groups: int) -> QuantInfo:
    return QuantInfo("MXFP4", MXFP4.bits_per_weight, FP4 if groups % MXFP4.groups_per_scale else MXFP4)


def mxfp4_matrix(nibbles: Tensor, exponents: Tensor, fmt: Format) -> QuantizedMatrix:
    """Return the matrix of these 4-bit floats `[out, in]`, and biased exponents `[out, groups]`."""
    codes = nibbles ^ 8 ^ (nibbles >> 3) * 7  # A sign and a size become a place among rising levels.
    halved = (exponents.int() - 1).clamp(min=0)  # Our levels are twice the floats.
    scales = join_exponents(halved) if fmt == MXFP4 else (halved << 23).view(torch.float32).half()
    return QuantizedMatrix(codes, scales, fmt)


class Mxfp4Checkpoint(StackedCheckpoint):
    def __init__(self, files: dict[Path, list[str]], spec: ModelSpec) -> None:
        super().__init__(files, spec)
        self._packed = {name.removesuffix("_blocks") for name in self if name.endswith(".weight_blocks")}
        for name in self._packed:
            self._add_derived(name, f"{name}_blocks", f"{name}_scales")

    def _quant_info(self, name: str) -> QuantInfo | None:
        return mxfp4_info(self._checked(name)[1].shape[1]) if name in self._packed else None

    def _load(self, name: str) -> Tensor:
        if not (info := self._quant_info(name)):
            return super()._load(name)
        assert info.fmt
        return self._load_quantized(name, info.fmt).dequantize()

    def _load_quantized(self, name: str, fmt: Format) -> QuantizedMatrix:
        blocks, exponents = self._checked(name)
        return mxfp4_matrix(torch.stack([blocks & 15, blocks >> 4], -1).flatten(1), exponents, fmt)

    def _checked(self, name: str) -> tuple[Tensor, Tensor]:
        blocks, exponents = self.read_raw(f"{name}_blocks"), self.read_raw(f"{name}_scales")
        are_bytes = blocks.dtype == exponents.dtype == torch.uint8 and exponents.ndim == 2
        if not (are_bytes and blocks.shape == (*exponents.shape, GROUP // 2) and blocks.numel()):
            raise BadFile(f"The blocks and scales of {name} in {self._files[name]} do not fit. Download it again.")
        return blocks, exponents
