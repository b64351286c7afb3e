"""Weight formats, and the one memory layout that every target reads.

A matrix `[out, in]` is cut into blocks of 16 rows (a strip) by 32 inputs (a group). Inside a block the rows are
interleaved, so a vector lane belongs to one row and a matmul never needs a horizontal sum.

    bits      weight                                      scales
    1 to 6    uint8 [strips, groups, bits, 16, 4]         f16 [strips, runs, 16]
    8         int8  [strips, groups, 8, 16, 4]            f16 [strips, runs, 16]
    f16, f32  float [strips, groups, 32, 16, 1]           none

Four neighbouring inputs are a word. Input `4j + i` of row `r` is in the bytes `weight[s, g, :, r, i]`, at the bits that
`Format.places[j]` gives. A weight's value is `levels[code] * scale`, and a run of one or more groups shares a scale.
In a format with zeros there are twice as many scales: each run's are followed by its zeros.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.format.layout import GROUP, STRIP

WORDS = GROUP // 4


class Zero(StrEnum):
    """Files have both kinds, and f16 cannot turn one into the other exactly."""

    NONE = ""
    POINT = "zero"  # (level - zero) * scale
    OFFSET = "offset"  # level * scale + zero


class Place(NamedTuple):
    """Some of a code's bits."""

    vector: int
    start: int  # In the byte,
    size: int
    at: int  # and in the code.


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    levels: tuple[int, ...] = ()  # The rising int8 values that a code of under 8 bits indexes.
    zero: Zero = Zero.NONE
    span: int = 1  # Groups in a run.

    @property
    def quantized(self) -> bool:
        return self.bits <= 8

    @property
    def dtype(self) -> torch.dtype:
        return {8: torch.int8, 16: torch.float16, 32: torch.float32}.get(self.bits, torch.uint8)

    @property
    def block_shape(self) -> tuple[int, int, int]:
        return (self.bits, STRIP, 4) if self.quantized else (GROUP, STRIP, 1)

    @property
    def numbers(self) -> int:
        """Of f16, for each row's run."""
        return 2 if self.zero else 1

    @property
    def bits_per_weight(self) -> float:
        return self.bits + self.quantized * 16 * self.numbers / (self.span * GROUP)

    @property
    def values(self) -> tuple[int, ...]:
        """All that a code can stand for."""
        return self.levels or tuple(range(-128, 128))

    @property
    def is_even(self) -> bool:
        """If so, a level is its code plus the lowest, and needs no table."""
        return self.values[-1] - self.values[0] == len(self.values) - 1

    @cached_property
    def places(self) -> list[list[Place]]:
        """For each word. Three bits lie in nibbles, as four do, and the spare bits of six words make the other two."""
        if self.bits == 3:
            whole = [[Place(j // 2, j % 2 * 4, 3, 0)] for j in range(6)]
            return whole + [[Place(bit, start, 1, bit) for bit in range(3)] for start in (3, 7)]
        planes = [(0, 4), (4, self.bits - 4)] if self.bits in (5, 6) else [(0, self.bits)]
        return [[Place(at + j * count // 8, j * count % 8, count, at) for at, count in planes] for j in range(WORDS)]

    def scale_rows(self, groups: int) -> int:
        """Of a strip's scales."""
        return groups // self.span * self.numbers

    def holds(self, other: "Format") -> bool:
        """Whether it can store the other's weights exactly."""
        return other.zero in (self.zero, Zero.NONE) and not other.span % self.span and {*other.values} <= {*self.values}


def _even(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2**bits) // 2, 2**bits // 2))


def _with_zeros() -> Iterator[Format]:
    for bits in (1, 2, 3, 4, 5, 6, 8):
        for zero, span in [(Zero.POINT, 1), (Zero.POINT, 2), (Zero.POINT, 4), (Zero.OFFSET, 1)]:
            yield Format(f"int{bits}_{zero}{span * GROUP}", bits, tuple(range(2**bits if bits < 8 else 0)), zero, span)


# Levels are denser near zero, as weights are, and lean to one side, since a scale's sign can turn them round.
# The smaller they are, the more products AVX2 can sum in 16 bits (kernels/cpu/isa.py).
INT4 = Format("int4", 4, (-32, -26, -21, -17, -13, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29))
INT8, F16, F32 = Format("int8", 8), Format("f16", 16), Format("f32", 32)
OWN = (
    Format("int1", 1, (-1, 1)),
    Format("int2", 2, (-7, -2, 1, 5)),
    Format("int3", 3, (-16, -11, -7, -3, 0, 3, 7, 12)),
    INT4,
    Format("int5", 5, _even(5)),
    Format("int6", 6, _even(6)),
    INT8,
)
_LLAMA_CPP = (  # The levels of its Q4_0 and of its IQ4_NL.
    Format("int4_even", 4, _even(4)),
    Format("int4_wide", 4, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
)
FORMATS = {each.name: each for each in (*OWN, *_LLAMA_CPP, *_with_zeros(), F16, F32)}


def smallest_holding(forms: Collection[Format], choices: Collection[Format] = FORMATS.values()) -> Format | None:
    fitting = (each for each in choices if each.quantized and all(map(each.holds, forms)))
    return min(fitting, key=lambda each: each.bits_per_weight, default=None)


def mixes_in_bank(form: Format) -> bool:
    """Such formats all read activations that are rounded and stored alike, on every instruction set."""
    return form.zero == Zero.POINT and bool(form.levels)


def for_bank(forms: Sequence[Format]) -> list[Format]:
    """What a bank of experts holds these in."""
    if len(set(forms)) == 1 or all(map(mixes_in_bank, forms)):
        return list(forms)
    return [smallest_holding(forms) or INT8] * len(forms)


class Coded(NamedTuple):
    """A matrix before it is packed."""

    codes: Tensor  # [out, in], or floats.
    scales: Tensor | None  # [out, form.scale_rows(groups)]
    form: Format

    def rows(self, which: slice | Tensor) -> "Coded":
        return Coded(self.codes[which], None if self.scales is None else self.scales[which], self.form)

    def matrix(self) -> Tensor:
        """As f32."""
        values = values_of(self.codes, self.form)
        if self.scales is None:
            return values
        runs = values.unflatten(1, (-1, self.form.span * GROUP))
        return scaled(runs, self.scales.float().view(len(runs), -1, 1, self.form.numbers), self.form).flatten(1)

    def held_in(self, form: Format) -> "Coded":
        """The same weights, in a format that holds this one."""
        if form == self.form or self.scales is None:
            return self
        codes, scales = values_of(self.codes, self.form), self.scales.unflatten(1, (-1, self.form.numbers))
        codes = torch.bucketize(codes, torch.tensor(form.levels), out_int32=True) if form.levels else codes
        scales = torch.nn.functional.pad(scales, (0, form.numbers - self.form.numbers))
        return Coded(codes.to(form.dtype), scales.repeat_interleave(self.form.span // form.span, 1).flatten(1), form)


def scaled(values: Tensor, numbers: Tensor, form: Format) -> Tensor:
    """`numbers` has the scale, and then any zero, on its last axis."""
    scale, zero = numbers[..., 0], numbers[..., -1]
    if form.zero == Zero.POINT:
        return (values - zero) * scale
    return values * scale + zero if form.zero else values * scale


def values_of(codes: Tensor, form: Format) -> Tensor:
    """As f32, before scaling."""
    if not form.levels:
        return codes.float()
    return torch.tensor(form.levels, dtype=torch.float32).index_select(0, codes.flatten().int()).view(codes.shape)


def in_each_byte(count: int) -> int:
    """A word's mask for so many low bits."""
    return (2**count - 1) * 0x01010101


def pack(codes: Tensor, scales: Tensor | None, form: Format) -> tuple[Tensor, Tensor | None]:
    """Lays out a `Coded` as the kernels read it."""
    strips, groups = codes.shape[0] // STRIP, codes.shape[1] // GROUP
    weight = codes.to(form.dtype).reshape(strips, STRIP, groups, -1, form.block_shape[2]).permute(0, 2, 3, 1, 4)
    weight = weight.contiguous()
    if form.levels:
        words, weight = weight, torch.zeros(strips, groups, *form.block_shape, dtype=form.dtype)
        for j, places in enumerate(form.places):
            for vector, start, count, at in places:
                weight[:, :, vector] |= (words[:, :, j] >> at & 2**count - 1) << start
    return weight, None if scales is None else scales.half().reshape(strips, STRIP, -1).transpose(1, 2).contiguous()


def unpack(weight: Tensor, scales: Tensor | None, form: Format) -> Coded:
    """What `pack` was given."""
    codes, rows = weight.permute(0, 3, 1, 2, 4), len(weight) * STRIP
    if form.levels:  # Four bytes at a time, as words: torch copies single bytes slowly.
        vectors, words = weight.view(torch.int32)[..., 0], []
        for places in form.places:
            first, *others = (
                (vectors[:, :, vector] >> start & in_each_byte(count)) << at for vector, start, count, at in places
            )
            words.append(sum(others, first))
        codes = torch.stack(words, 2).permute(0, 3, 1, 2).contiguous().view(torch.uint8)
    return Coded(codes.reshape(rows, -1), None if scales is None else scales.transpose(1, 2).reshape(rows, -1), form)


def dequantize(weight: Tensor, scales: Tensor | None, form: Format) -> Tensor:
    """The f32 matrix `[out, in]` that packed tensors stand for."""
    return unpack(weight, scales, form).matrix()
