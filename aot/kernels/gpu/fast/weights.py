"""Turns any quantized format's stored codes into words of int8 levels, for packed dots and matrix units."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest

from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.matmul import choose
from aot.kernels.vectors import Index, Value, total
from aot.quant.formats import WORDS, BitField, Format, ZeroKind, low_bits_mask

EACH_BYTE = 0x01010101
_NO_FIELD = BitField(0, 0, 0, 0)


def has_table(fmt: Format) -> bool:
    """Whether the levels are unevenly spaced, so that no arithmetic gives them."""
    return len({high - low for low, high in pairwise(fmt.levels)}) > 1


def is_interleaved(isa: GpuIsa, fmt: Format) -> bool:
    """Whether each eight levels come in the order 0 4 1 5 2 6 3 7. The activations must then be stored so too."""
    return isa.interleaves and has_table(fmt)


def bit_words(isa: GpuIsa, fmt: Format, bits: Value) -> list[Value]:
    """Return the low eight bits as bytes of 0 or 1, in the order of the format's levels.

    A product adds up shifted copies of four bits, so that each lands on the lowest bit of its own byte.
    """
    if is_interleaved(isa, fmt):
        return [(bits >> at & 0x33) * (1 | 1 << 4 | 1 << 15 | 1 << 19) & EACH_BYTE for at in (0, 2)]
    return [(bits >> at & 0x0F) * (1 | 1 << 7 | 1 << 14 | 1 << 21) & EACH_BYTE for at in (0, 4)]


def zero_term(qparams: Sequence[Value], fmt: Format) -> Value:
    """Return the part of a group's weights that its zero adds to all alike. It multiplies their inputs' sum."""
    return qparams[0] * qparams[1] * -1 if fmt.zero == ZeroKind.POINT else qparams[1]


class Decoder:
    """Decodes a thread's share of a row's group. If `shares` threads divide the group, this one is number `share`.

    Loading is left to the caller, who can then load well ahead. A barrier must come before the first `levels`.
    """

    def __init__(self, kernel: SubgroupKernel, fmt: Format, shares: int = 1, share: Value | None = None) -> None:
        self._fmt, self._share, count = fmt, share, WORDS // shares
        self._look_up = kernel.isa.look_up(kernel, fmt.levels) if has_table(fmt) else None
        # For each of the thread's words, the fields of its codes. Each field has a value for every share.
        self._words = [list(zip_longest(*fmt.bit_fields[j::count], fillvalue=_NO_FIELD)) for j in range(count)]
        self._vectors = list(dict.fromkeys(self._vector_of(field) for word in self._words for field in word))
        self.vectors = [self._chosen(each, "index") for each in self._vectors]  # Those of a block that it reads.

    def levels(self, stored: Sequence[Value]) -> list[Value]:
        """Return the words of levels, given one row's word of each of `vectors`."""
        fmt = self._fmt
        if not fmt.levels:
            return list(stored)
        if self._look_up and fmt.bits == 4:
            return [word for nibbles in stored for word in self._look_up(nibbles)]
        codes = [total([self._bits(stored, field) for field in word]) for word in self._words]
        if self._look_up:
            pairs = zip(codes[::2], codes[1::2], strict=True)
            return [word for low, high in pairs for word in self._look_up(low | high << 4)]
        lowest, step = fmt.levels[0], fmt.levels[1] - fmt.levels[0]
        # With 128 added, no byte borrows from the next.
        return [
            (each * step + (128 + lowest) * EACH_BYTE) ^ 128 * EACH_BYTE if lowest else each * step for each in codes
        ]

    def _bits(self, stored: Sequence[Value], field: Sequence[BitField]) -> Value:
        _, starts, sizes, ats = zip(*field, strict=True)
        word, masks = stored[self._vectors.index(self._vector_of(field))], [*map(low_bits_mask, sizes)]
        return (word >> self._chosen(starts) & self._chosen(masks)) << self._chosen(ats)

    @staticmethod
    def _vector_of(field: Sequence[BitField]) -> tuple[int, ...]:
        return tuple(each.vector for each in field)

    def _chosen(self, choices: Sequence[int], element: str = "i32") -> Index:
        return choose(self._share.to(element), choices) if self._share and len(set(choices)) > 1 else choices[0]
