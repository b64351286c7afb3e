"""Reads GPTQ and AWQ checkpoints, whose projections are codes in i32 words, with scales and zero points.

Their own libraries read these only into GPU kernels, so the words are taken apart here.

    method  qweight                   qzeros                      a word holds
    GPTQ    [in * bits / 32, out]     [groups, out * bits / 32]   a stream of bits, lowest first
    AWQ     [in, out / 8]             [groups, out / 8]           eight rows: the even ones, then the odd ones
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aot.architectures.packings import method_of
from aot.checkpoint.fp8 import UNUSED_SCALES
from aot.checkpoint.names import Rename, usual_name
from aot.checkpoint.reader import FLOAT_TYPES, QuantInfo
from aot.checkpoint.stacked import StackedCheckpoint
from aot.quant.formats import FORMATS, Format, QuantizedMatrix
from runtime.format.layout import GROUP
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's rows.


class GptqAwqCheckpoint(StackedCheckpoint):
    """A GPTQ or AWQ checkpoint. Each packed projection has a `weight`, as in a float checkpoint."""

    parts: tuple[str, ...] = ("qweight", "qzeros", "scales", "g_idx")
    label = "GPTQ"

    def __init__(
        self, files: dict[Path, list[str]], spec: ModelSpec, settings: dict[str, Any], rename: Rename = usual_name
    ) -> None:
        super().__init__(files, spec, rename)
        self.mark_read(*(name for name in self if name.endswith(UNUSED_SCALES)))
        self._is_awq = method_of(settings) == "awq"
        is_v2 = str(settings.get("checkpoint_format")).lower() == "gptq_v2"
        self._zero_offset = 0 if self._is_awq or is_v2 else 1  # GPTQ's first format stores each zero point less one.
        stems = [name.removesuffix(self.parts[0]) for name in self if name.endswith(self.parts[0])]
        self._stems = {f"{stem}weight": stem for stem in stems}
        for name, stem in self._stems.items():
            self._add_derived(name, *(stem + part for part in self.parts))
            bias = f"{stem}bias"  # AutoGPTQ gave every Linear one.
            if bias in self._stored and not self._load_stored(bias).any():
                self.mark_read(bias)

    def _quant_info(self, name: str) -> QuantInfo | None:
        if name not in self._stems:
            return None
        bits, g_idx, *_ = self._checked(name)
        sizes = g_idx.bincount()
        group_size = math.gcd(4 * GROUP, *sizes.tolist())
        fmt = FORMATS.get(f"int{bits}_zero{group_size}")
        order = tuple(g_idx.argsort(stable=True).tolist()) if fmt and (g_idx.diff() < 0).any() else None
        bits_per_weight = bits + (16 + bits) * len(sizes) / len(g_idx)
        return QuantInfo(f"{bits}-bit {'AWQ' if self._is_awq else self.label}", bits_per_weight, fmt, order)

    def _load(self, name: str) -> Tensor:
        if name not in self._stems:
            return super()._load(name)
        codes, zeros, scales, g_idx = self._unpacked(name)
        return (codes - zeros.float()[:, g_idx]) * scales.float()[:, g_idx]

    def _load_quantized(self, name: str, fmt: Format) -> QuantizedMatrix:
        codes, zeros, scales, g_idx = self._unpacked(name)
        g_idx, order = g_idx.sort(stable=True)
        groups = g_idx[:: fmt.inputs_per_scale]
        qparams = torch.stack([scales.half()[:, groups], zeros.half()[:, groups] + fmt.values[0]], 2).flatten(1)
        return QuantizedMatrix((codes[:, order].short() + fmt.values[0]).to(fmt.dtype), qparams, fmt)

    def _unpacked(self, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return codes `[out, in]`, zeros and scales `[out, groups]`, and each input's group."""
        bits, g_idx, qweight, qzeros, scales = self._checked(name)
        if self._is_awq:
            return _awq_codes(qweight).T, _awq_codes(qzeros).T, scales.T, g_idx
        return (
            unpack_words(qweight.T, bits),
            (unpack_words(qzeros, bits).T + self._zero_offset) & 2**bits - 1,
            scales.T,
            g_idx,
        )

    def _checked(self, name: str) -> tuple[int, Tensor, Tensor, Tensor, Tensor]:
        """Return the bits, `g_idx` and the other parts. The shapes tell the bits, also where projections differ."""
        *names, listed = (self._stems[name] + part for part in self.parts)
        qweight, qzeros, scales = map(self.read_raw, names)
        are_words = qweight.dtype == qzeros.dtype == torch.int32 and scales.dtype in FLOAT_TYPES
        if are_words and all(each.ndim == 2 and each.numel() for each in (qweight, qzeros, scales)):
            groups, rows = scales.shape
            bits = 32 * qzeros.shape[1] // rows
            inputs = len(qweight) if self._is_awq else 32 * len(qweight) // (bits or 1)
            expected = (inputs, rows / 8) if self._is_awq else (inputs * bits / 32, rows)
            g_idx = self.read_raw(listed).long() if listed in self else torch.arange(inputs) // -(-inputs // groups)
            if (
                bits in ((4,) if self._is_awq else (2, 3, 4, 8))
                and (qweight.shape, qzeros.shape, g_idx.shape) == (expected, (groups, rows * bits / 32), (inputs,))
                and 0 <= g_idx.min() <= g_idx.max() < groups
            ):
                return bits, g_idx, qweight, qzeros, scales
        raise self._misfit(name)

    def _misfit(self, name: str) -> BadFile:
        return BadFile(
            f"The tensors of {self._stems[name][:-1]} in {self._files[name]} do not fit one another."
            " Download it again, or use the model's float weights."
        )


def _awq_codes(words: Tensor) -> Tensor:
    return unpack_words(words, 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Cut each row's stream of bits into uint8 codes."""
    packed = words.contiguous().view(torch.uint8)
    if bits == 3:
        packed = packed.unflatten(1, (-1, 3)).int()
        packed = packed[..., 0] | packed[..., 1] << 8 | packed[..., 2] << 16
    starts = range(0, 24 if bits == 3 else 8, bits)
    return torch.stack([(packed >> start & 2**bits - 1).to(torch.uint8) for start in starts], 2).flatten(1)
