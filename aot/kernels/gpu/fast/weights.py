"""Turns any quantized format's stored codes into words of int8 levels, for packed dots and matrix units."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.matmul import MatmulSpec, choose
from aot.kernels.vectors import Index, Value, total
from aot.quant.formats import WORDS, BitField, Format, ZeroKind, low_bits_mask

EACH_BYTE = 0x01010101
_NO_FIELD = BitField(0, 0, 0, 0)


def has_table(fmt: Format) -> bool:
    """Whether the levels are unevenly spaced, so that no arithmetic gives them."""
    return len({high - low for low, high in pairwise(fmt.levels)}) > 1


class InputLayout(NamedTuple):
    """How a matmul's rounded activations are stored, so that they serve all of its formats."""

    is_interleaved: bool  # Whether each eight come in the order 0 4 1 5 2 6 3 7, as the levels then do too.
    sums: int  # So many equal shares of a group each have their sum stored, for the weights' zeros.

    @classmethod
    def of(cls, isa: GpuIsa, spec: MatmulSpec) -> "InputLayout":
        formats = spec.input_formats
        sums = max(each.spans if each.zero else 0 for each in formats)
        return cls(isa.interleaves and any(map(has_table, formats)), sums)

    @property
    def num_qparams(self) -> int:
        return 1 + self.sums


def span_sum(input_sums: Sequence[Value], fmt: Format, span: int) -> Value:
    """Return the sum of a span's inputs, from those that a group has stored."""
    count = len(input_sums) // fmt.spans
    return total(input_sums[span * count : (span + 1) * count])


def bit_words(layout: InputLayout, bits: Value) -> list[Value]:
    """Return the low eight bits as bytes of 0 or 1, in the order of the activations.

    A product adds up shifted copies of four bits, so that each lands on the lowest bit of its own byte.
    """
    if layout.is_interleaved:
        return [(bits >> at & 0x33) * (1 | 1 << 4 | 1 << 15 | 1 << 19) & EACH_BYTE for at in (0, 2)]
    return [(bits >> at & 0x0F) * (1 | 1 << 7 | 1 << 14 | 1 << 21) & EACH_BYTE for at in (0, 4)]


def zero_term(qparams: Sequence[Value], fmt: Format) -> Value:
    """Return the part of a group's weights that its zero adds to all alike. It multiplies their inputs' sum."""
    return qparams[0] * qparams[1] * -1 if fmt.zero == ZeroKind.POINT else qparams[1]


def _interleaved(low: Value, high: Value) -> list[Value]:
    """Turn the bytes 0 1 2 3 and 4 5 6 7 into 0 4 1 5 and 2 6 3 7."""
    even, odd = low & 0x00FF00FF | high << 8 & 0xFF00FF00, low >> 8 & 0x00FF00FF | high & 0xFF00FF00
    return [even & 0xFFFF | odd << 16, even >> 16 | odd & 0xFFFF0000]


class Decoder:
    """Decodes a thread's share of a row's group. If `shares` threads divide the group, this one is number `share`.

    Loading is left to the caller, who can then load well ahead. A barrier must come before the first `levels`.
    """

    def __init__(
        self, kernel: SubgroupKernel, fmt: Format, layout: InputLayout, shares: int = 1, share: Value | None = None
    ) -> None:
        self._fmt, self._share, count = fmt, share, WORDS // shares
        self._must_interleave = layout.is_interleaved and not has_table(fmt)  # Another part's table set the order.
        self._look_up = kernel.isa.look_up(kernel, fmt.levels) if has_table(fmt) else None
        # For each of the thread's words, the fields of its codes. Each field has a value for every share.
        self._words = [list(zip_longest(*fmt.bit_fields[j::count], fillvalue=_NO_FIELD)) for j in range(count)]
        self._vectors = list(dict.fromkeys(self._vector_of(field) for word in self._words for field in word))
        self.vectors = [self._chosen(each, "index") for each in self._vectors]  # Those of a block that it reads.

    def levels(self, stored: Sequence[Value]) -> list[Value]:
        """Return the words of levels, given one row's word of each of `vectors`."""
        words = self._levels(stored)
        if not self._must_interleave:
            return words
        return [each for pair in zip(words[::2], words[1::2], strict=True) for each in _interleaved(*pair)]

    def _levels(self, stored: Sequence[Value]) -> list[Value]:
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
