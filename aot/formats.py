"""Weight formats, and the one memory layout that every target reads.

A matrix `[out, in]` is cut into blocks of 16 rows (a strip) by 32 inputs (a group). Inside a block the rows are
interleaved, so a vector lane belongs to one row and a matmul never needs a horizontal sum.

    format    weight                                      scales
    int4      uint8 [strips, groups, 4, 16, 4]            f16 [strips, groups, 16]
    int8      int8  [strips, groups, 8, 16, 4]            f16 [strips, groups, 16]
    f16, f32  float [strips, groups, 32, 16, 1]           none

In int8, `weight[s, g, j, r, i]` is input `4j + i` of row `r`. In int4 that byte holds input `8j + i` in its low
nibble and `8j + 4 + i` in its high one. A weight's value is `levels[code] * scale`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.layout import GROUP, STRIP


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    levels: tuple[int, ...] = ()  # The rising int8 values that a 4-bit code indexes.

    @property
    def quantized(self) -> bool:
        return not self.dtype.is_floating_point

    @property
    def block_shape(self) -> tuple[int, int, int]:
        if not self.quantized:
            return GROUP, STRIP, 1
        return (4 if self.levels else 8), STRIP, 4


# Denser near zero, as weights are. Staying within +-32 lets AVX2 sum eight products in 16 bits (kernels/isa.py).
INT4 = Format("int4", torch.uint8, (-32, -26, -21, -17, -13, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29))
INT8 = Format("int8", torch.int8)
F16 = Format("f16", torch.float16)
F32 = Format("f32", torch.float32)
FORMATS = {each.name: each for each in (INT4, INT8, F16, F32)}


def pack(codes: Tensor, scales: Tensor | None, form: Format) -> tuple[Tensor, Tensor | None]:
    """Lay out codes (or floats) `[out, in]` and scales `[out, in / 32]` as the kernels read them."""
    strips, groups = codes.shape[0] // STRIP, codes.shape[1] // GROUP
    codes = codes.to(form.dtype)
    if form.levels:
        halves = codes.reshape(-1, 2, 4)
        codes = halves[:, 0] | halves[:, 1] << 4
    words, _, width = form.block_shape
    weight = codes.reshape(strips, STRIP, groups, words, width).permute(0, 2, 3, 1, 4).contiguous()
    if scales is not None:
        scales = scales.half().reshape(strips, STRIP, groups).transpose(1, 2).contiguous()
    return weight, scales


def unpack(weight: Tensor, scales: Tensor | None, form: Format) -> tuple[Tensor, Tensor | None]:
    """What `pack` was given."""
    strips, groups = weight.shape[:2]
    codes = weight.permute(0, 3, 1, 2, 4)
    if form.levels:  # Four bytes at a time, as words: torch copies single bytes slowly.
        words = weight.view(torch.int32).permute(0, 3, 1, 2, 4).contiguous()
        codes = torch.cat([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], -1).view(torch.uint8)
    rows = strips * STRIP
    return codes.reshape(rows, groups * GROUP), None if scales is None else scales.transpose(1, 2).reshape(rows, groups)


def values_of(codes: Tensor, form: Format) -> Tensor:
    """As f32, before scaling."""
    if not form.levels:
        return codes.float()
    return torch.tensor(form.levels, dtype=torch.float32).index_select(0, codes.flatten().int()).view(codes.shape)


def dequantize(weight: Tensor, scales: Tensor | None, form: Format) -> Tensor:
    """The f32 matrix `[out, in]` that packed tensors stand for."""
    codes, scales = unpack(weight, scales, form)
    values = values_of(codes, form)
    return values if scales is None else (values.unflatten(1, (-1, GROUP)) * scales.float()[..., None]).flatten(1)
