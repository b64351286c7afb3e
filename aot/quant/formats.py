"""Weight formats, and the one memory layout that every target reads.

A matrix `[out, in]` is cut into blocks of 16 rows (a row block) by 32 inputs (a group). Inside a block the rows are
interleaved, so a vector lane belongs to one row and a matmul never needs a horizontal sum.

    bits      weight                                      scales
    1 to 6    uint8 [row blocks, groups, bits, 16, 4]     f16 [row blocks, scale groups, 16]
    8         int8  [row blocks, groups, 8, 16, 4]        f16 [row blocks, scale groups, 16]
    f16, f32  float [row blocks, groups, 32, 16, 1]       none

Four neighbouring inputs are a word. Input `4j + i` of row `r` is in the bytes `weight[b, g, :, r, i]`, at the bits that
`Format.bit_fields[j]` gives. A weight's value is `levels[code] * scale`. A scale group is one or more groups that share
their qparams: a scale and, in some formats, a zero. `scales` is then twice as long, with each zero after its scale.

The `_k` formats hold llama.cpp's K types. Their scale group is a super-block of 256 inputs, in which each sub-block of
16 or 32 multiplies the qparams by small integers, its sub-scales. After a super-block's qparams, `scales` has 16 bits
for each of its groups. From the lowest bit, equal fields hold each sub-block's sub-scales. They are signed if the
format has no zero.

`mxfp4` has only a power of two for each group: a byte, as in an f32's exponent. Two groups share 16 bits of `scales`,
the first in the high byte.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.format.layout import BLOCK_ROWS, GROUP

WORDS = GROUP // 4


class ZeroKind(StrEnum):
    """How a format shifts its levels. Checkpoints have both kinds, and f16 cannot turn one into the other exactly."""

    NONE = ""
    POINT = "zero"  # (level - zero) * scale
    OFFSET = "offset"  # level * scale + zero


class BitField(NamedTuple):
    """Where some of a code's bits are stored in a block."""

    vector: int
    start: int  # The lowest bit's position in the byte.
    size: int
    at: int  # Its position in the code.


@dataclass(unsafe_hash=True)
class Format:
    """A way to store weights: the width of a code, the values that codes stand for, and how those are scaled."""

    name: str
    bits: int
    levels: tuple[int, ...] = ()  # The rising int8 values that a code of under 8 bits indexes.
    zero: ZeroKind = ZeroKind.NONE
    groups_per_scale: int = 1
    sub_block: int = 0  # Its inputs, if the format has sub-scales.
    has_exponents: bool = False  # Whether those are powers of two, with no qparams above them.

    def __post_init__(self) -> None:
        self.quantized = self.bits <= 8
        self.dtype = {8: torch.int8, 16: torch.float16, 32: torch.float32}.get(self.bits, torch.uint8)
        self.block_shape = (self.bits, BLOCK_ROWS, 4) if self.quantized else (GROUP, BLOCK_ROWS, 1)
        self.inputs_per_scale = self.sub_block or self.groups_per_scale * GROUP  # GPTQ's `group_size`.
        self.spans = max(
            GROUP // self.inputs_per_scale, 1
        )  # A span is those of a group's inputs that are scaled alike.
        self.num_qparams = 2 if self.zero else 1
        self.sub_scale_bits = 16 // (self.spans * self.num_qparams) if self.sub_block else 0
        self.has_sub_scale_rows = bool(self.sub_block) and not self.has_exponents
        self.rows_per_scale = self.num_qparams + self.groups_per_scale * self.has_sub_scale_rows  # Of `scales`.
        scale_bits = 16 * self.rows_per_scale / (self.groups_per_scale * GROUP)
        self.bits_per_weight = self.bits + (scale_bits if self.quantized else 0.0)
        self.values = self.levels or tuple(range(-128, 128))  # All that a code can stand for.
        self.is_uniform = self.values[-1] - self.values[0] == len(self.values) - 1  # Then a level is code + lowest.

    @cached_property
    def bit_fields(self) -> list[list[BitField]]:
        """Where each word's codes are. 3-bit codes lie in nibbles, and the spare bits of six words make two more."""
        if self.bits == 3:
            whole = [[BitField(j // 2, j % 2 * 4, 3, 0)] for j in range(6)]
            return whole + [[BitField(bit, start, 1, bit) for bit in range(3)] for start in (3, 7)]
        planes = [(0, 4), (4, self.bits - 4)] if self.bits in (5, 6) else [(0, self.bits)]
        return [[BitField(at + j * size // 8, j * size % 8, size, at) for at, size in planes] for j in range(WORDS)]

    def scale_rows(self, groups: int) -> int:
        """Return how many numbers a matrix row of so many groups has in `scales`."""
        return groups // self.groups_per_scale * self.rows_per_scale

    def can_represent(self, other: "Format") -> bool:
        """Whether this format can store the other's weights exactly, but for rounding sub-blocks' qparams to f16."""
        if self.sub_block:
            return self == other
        shares_scales = other.inputs_per_scale % self.inputs_per_scale == 0
        return shares_scales and other.zero in (self.zero, ZeroKind.NONE) and set(other.values) <= set(self.values)


def _uniform(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2**bits) // 2, 2**bits // 2))


# Levels are denser near zero, as weights are, and lean to one side, since a scale's sign can turn them round.
# The smaller they are, the more products AVX2 can sum in 16 bits (kernels/cpu/isa.py).
INT4 = Format("int4", 4, (-32, -26, -21, -17, -13, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29))
INT8, F16, F32 = Format("int8", 8), Format("f16", 16), Format("f32", 32)
NATIVE_FORMATS = (
    Format("int1", 1, (-1, 1)),
    Format("int2", 2, (-7, -2, 1, 5)),
    Format("int3", 3, (-16, -11, -7, -3, 0, 3, 7, 12)),
    INT4,
    Format("int5", 5, _uniform(5)),
    Format("int6", 6, _uniform(6)),
    INT8,
)
_LLAMA_CPP = (  # Its Q4_0, its IQ4_NL, and its K types.
    Format("int4_even", 4, _uniform(4)),
    Format("int4_wide", 4, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    Format("int2_k", 2, tuple(range(4)), ZeroKind.OFFSET, 8, 16),
    Format("int3_k", 3, _uniform(3), ZeroKind.NONE, 8, 16),
    Format("int4_k", 4, tuple(range(16)), ZeroKind.OFFSET, 8, 32),
    Format("int5_k", 5, tuple(range(32)), ZeroKind.OFFSET, 8, 32),
    Format("int6_k", 6, _uniform(6), ZeroKind.NONE, 8, 16),
)
_ASYMMETRIC = [
    Format(f"int{bits}_{zero}{groups * GROUP}", bits, tuple(range(2**bits)) if bits < 8 else (), zero, groups)
    for bits in (1, 2, 3, 4, 5, 6, 8)
    for zero, groups in [(ZeroKind.POINT, 1), (ZeroKind.POINT, 2), (ZeroKind.POINT, 4), (ZeroKind.OFFSET, 1)]
]
_FP4_LEVELS = (-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12)  # Twice those of the float type E2M1.
MXFP4 = Format("mxfp4", 4, _FP4_LEVELS, ZeroKind.NONE, 2, GROUP, has_exponents=True)
FP4 = Format("fp4", 4, _FP4_LEVELS)  # The same with f16 scales, as a sparse Linear's panels need.
FORMATS = {each.name: each for each in (*NATIVE_FORMATS, *_LLAMA_CPP, *_ASYMMETRIC, MXFP4, FP4, F16, F32)}


def common_format(formats: Collection[Format], choices: Collection[Format] = FORMATS.values()) -> Format | None:
    """Return the smallest quantized format that can represent all of `formats`, if there is one."""
    fitting = (each for each in choices if each.quantized and all(map(each.can_represent, formats)))
    return min(fitting, key=lambda each: each.bits_per_weight, default=None)


def can_mix_in_stack(fmt: Format) -> bool:
    """Whether stacked experts may mix this format with its like: on every ISA, those read activations rounded alike."""
    return fmt.zero == ZeroKind.POINT and bool(fmt.levels)


def formats_for_stack(formats: Sequence[Format]) -> list[Format]:
    """Return the formats in which stacked experts store weights of these formats."""
    if len(set(formats)) == 1 or all(map(can_mix_in_stack, formats)):
        return list(formats)
    return [common_format(formats) or INT8] * len(formats)


class QuantizedMatrix(NamedTuple):
    """A matrix's codes and qparams, before they are packed."""

    codes: Tensor  # [out, in]. In a float format, the weights themselves.
    scales: Tensor | None  # [out, fmt.scale_rows(groups)]
    fmt: Format

    def rows(self, which: slice | Tensor) -> "QuantizedMatrix":
        return QuantizedMatrix(self.codes[which], None if self.scales is None else self.scales[which], self.fmt)

    def dequantize(self) -> Tensor:
        values = code_values(self.codes, self.fmt)
        if self.scales is None:
            return values
        qparams = read_qparams(self.scales, self.fmt)[:, :, None]
        return apply_scales(values.unflatten(1, (-1, self.fmt.inputs_per_scale)), qparams, self.fmt).flatten(1)

    def to_format(self, fmt: Format) -> "QuantizedMatrix":
        """Return the same weights in a format that can represent this one."""
        if fmt == self.fmt or self.scales is None:
            return self
        values = code_values(self.codes, self.fmt)
        codes = torch.bucketize(values, torch.tensor(fmt.levels), out_int32=True) if fmt.levels else values
        qparams = read_qparams(self.scales, self.fmt).half()
        qparams = torch.nn.functional.pad(qparams, (0, fmt.num_qparams - self.fmt.num_qparams))
        qparams = qparams.repeat_interleave(self.fmt.inputs_per_scale // fmt.inputs_per_scale, 1)
        return QuantizedMatrix(codes.to(fmt.dtype), qparams.flatten(1), fmt)


def read_qparams(scales: Tensor, fmt: Format) -> Tensor:
    """Return the scale and any zero of each `fmt.inputs_per_scale` inputs, in f32: `[out, those, fmt.num_qparams]`."""
    stored = scales.reshape(len(scales), -1, fmt.rows_per_scale)
    if not fmt.sub_block:
        return stored.float()
    if fmt.has_exponents:
        words = stored.view(torch.int16).int()
        return ((torch.cat([words >> 8, words], 2) & 255) << 23).view(torch.float32).view(len(scales), -1, 1)
    size, words = fmt.sub_scale_bits, stored[..., fmt.num_qparams :].view(torch.int16).int()
    fields = words[..., None] << torch.arange(32 - size, 15, -size, dtype=torch.int32) >> 32 - size
    sub_scales = (fields & 2**size - 1 if fmt.zero else fields).reshape(*stored.shape[:2], -1, fmt.num_qparams)
    return (stored[:, :, None, : fmt.num_qparams].float() * sub_scales).flatten(1, 2)


def join_sub_scales(qparams: Tensor, sub_scales: Tensor, fmt: Format) -> Tensor:
    """Return super-blocks as they are stored, from f16 `[..., num_qparams]` and integers `[..., sub-blocks, same]`."""
    size = fmt.sub_scale_bits
    fields = sub_scales.int().reshape(*qparams.shape[:-1], fmt.groups_per_scale, -1) & 2**size - 1
    words = (fields << torch.arange(0, 16, size)).sum(-1).short()
    return torch.cat([qparams.view(torch.int16), words], -1).view(torch.float16)


def join_exponents(exponents: Tensor) -> Tensor:
    """Return `mxfp4`'s scales, from each group's exponent `[out, groups]`."""
    return (exponents[:, 0::2].int() << 8 | exponents[:, 1::2]).short().view(torch.float16)


def apply_scales(values: Tensor, qparams: Tensor, fmt: Format) -> Tensor:
    """Turn levels into weights. The last axis of `qparams` has the scale, and then any zero."""
    scale, zero = qparams[..., 0], qparams[..., -1]
    if fmt.zero == ZeroKind.POINT:
        return (values - zero) * scale
    return values * scale + zero if fmt.zero else values * scale


def code_values(codes: Tensor, fmt: Format) -> Tensor:
    """Return the level that each code stands for, in f32."""
    if not fmt.levels:
        return codes.float()
    return torch.tensor(fmt.levels, dtype=torch.float32).index_select(0, codes.flatten().int()).view(codes.shape)


def low_bits_mask(count: int) -> int:
    """Return the mask for the `count` low bits of each of a word's four bytes."""
    return (2**count - 1) * 0x01010101


def pack(codes: Tensor, scales: Tensor | None, fmt: Format) -> tuple[Tensor, Tensor | None]:
    """Lay out a `QuantizedMatrix` as the kernels read it."""
    row_blocks, groups = codes.shape[0] // BLOCK_ROWS, codes.shape[1] // GROUP
    blocks = codes.to(fmt.dtype).reshape(row_blocks, BLOCK_ROWS, groups, -1, fmt.block_shape[2])
    weight = words = blocks.permute(0, 2, 3, 1, 4).contiguous()
    if fmt.levels:
        weight = torch.zeros(row_blocks, groups, *fmt.block_shape, dtype=fmt.dtype)
        for j, fields in enumerate(fmt.bit_fields):
            for vector, start, size, at in fields:
                weight[:, :, vector] |= (words[:, :, j] >> at & 2**size - 1) << start
    if scales is None:
        return weight, None
    return weight, scales.half().reshape(row_blocks, BLOCK_ROWS, -1).transpose(1, 2).contiguous()


def unpack(weight: Tensor, scales: Tensor | None, fmt: Format) -> QuantizedMatrix:
    """Undo `pack`."""
    if fmt.levels:
        stored = weight.view(torch.int32)[..., 0]  # Whole words: torch copies single bytes slowly.
        words = []
        for fields in fmt.bit_fields:
            bits = [(stored[:, :, vector] >> start & low_bits_mask(size)) << at for vector, start, size, at in fields]
            words.append(sum(bits[1:], bits[0]))
        codes = torch.stack(words, 2).permute(0, 3, 1, 2).contiguous().view(torch.uint8)
    else:
        codes = weight.permute(0, 3, 1, 2, 4)
    codes = codes.reshape(len(weight) * BLOCK_ROWS, -1)
    return QuantizedMatrix(codes, None if scales is None else scales.transpose(1, 2).reshape(len(codes), -1), fmt)


def dequantize(weight: Tensor, scales: Tensor | None, fmt: Format) -> Tensor:
    """Return the f32 matrix `[out, in]` that packed tensors stand for."""
    return unpack(weight, scales, fmt).dequantize()
