"""All that differs between instruction sets: a table lookup, and a dot product of 32 int8 pairs in each lane.

Integer sums are exact, so every `Dot` gives the same result; they differ only in speed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aot.formats import Format
from aot.kernels.vectors import Value, total


class Dot:
    """The portable form, in plain vector arithmetic.

    A weight vector holds four inputs of one row in each 32-bit lane. An activation word is those four inputs,
    repeated in every lane. Eight of each make a group.
    """

    offset = 0  # Added to every weight, for instructions that want one side unsigned.
    correction_words = 0  # Stored with each group of activations, to take the offset out again.

    def __init__(self, form: Format) -> None:
        self.levels = form.levels

    def unpack(self, packed: Value) -> list[Value]:
        """The weight vectors in a vector of stored bytes, offset included."""
        if not self.levels:
            return [packed + _as_int8(self.offset)]
        table = [_as_int8(level + self.offset) for level in self.levels]
        high = (packed.view("i16") >> 4).view("i8")  # x86 has no byte shift.
        return [self.look_up(table, packed & 15), self.look_up(table, high & 15)]

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        choices = [codes.like(level) for level in table]
        for bit in (1, 2, 4, 8):
            clear = (codes & bit).below(1)
            choices = [clear.select(even, odd) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]

    def corrections(self, activations: Value) -> list[Value]:
        """The correction words for a group of activations, given as 32 i32 lanes."""
        return []

    def sum(self, weights: Sequence[Value], words: Sequence[Value], corrections: Sequence[Value]) -> Value:
        sums = []
        for weight, word in zip(weights, words, strict=True):
            (w_even, w_odd), (x_even, x_odd) = _widen(weight, "i16", 8), _widen(word, "i16", 8)
            sums += _widen(w_even * x_even + w_odd * x_odd, "i32", 16)
        return total(sums)


def _widen(narrow: Value, element: str, bits: int) -> list[Value]:
    """The even and the odd lanes, sign-extended. Shifts do that well on any vector unit."""
    wide = narrow.view(element)
    return [wide.apply("arith.shli", bits).apply("arith.shrsi", bits), wide.apply("arith.shrsi", bits)]


def _as_int8(number: int) -> int:
    return (number + 128) % 256 - 128


class Neon(Dot):
    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        return codes.code.intrinsic("aarch64.neon.tbl1", "i8", 16, codes.code.table(table, "i8"), codes)

    def sum(self, weights: Sequence[Value], words: Sequence[Value], corrections: Sequence[Value]) -> Value:
        code = weights[0].code
        sums = code.constant(0, "i32", 4)
        for weight, word in zip(weights, words, strict=True):
            sums = code.intrinsic("aarch64.neon.sdot", "i32", 4, sums, weight, word)
        return sums


class Vnni(Dot):
    offset = 128
    correction_words = 1

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        return codes.code.intrinsic("x86.avx512.pshuf.b.512", "i8", 64, codes.code.table([*table] * 4, "i8"), codes)

    def corrections(self, activations: Value) -> list[Value]:
        return [activations.sum() * -self.offset]

    def sum(self, weights: Sequence[Value], words: Sequence[Value], corrections: Sequence[Value]) -> Value:
        (sums,) = corrections
        for weight, word in zip(weights, words, strict=True):
            sums = sums.code.intrinsic("x86.avx512.vpdpbusd.512", "i32", 16, sums, weight, word)
        return sums


class Avx2(Dot):
    """For weights of any size. `pmaddubsw` would saturate on offset weights, so their signs move to the activations."""

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        return codes.code.intrinsic("x86.avx2.pshuf.b", "i8", 32, codes.code.table([*table] * 2, "i8"), codes)

    def sum(self, weights: Sequence[Value], words: Sequence[Value], corrections: Sequence[Value]) -> Value:
        sums = []
        for weight, word in zip(weights, words, strict=True):
            signed = word.code.intrinsic("x86.avx2.psign.b", "i8", 32, word, weight)
            sums.append(self.add_pairs(self.multiply(weight.apply("math.absi"), signed)))
        return total(sums)

    @staticmethod
    def multiply(unsigned: Value, signed: Value) -> Value:
        return signed.code.intrinsic("x86.avx2.pmadd.ub.sw", "i16", 16, unsigned, signed)

    @staticmethod
    def add_pairs(halves: Value) -> Value:
        return halves.code.intrinsic("x86.avx2.pmadd.wd", "i32", 8, halves, halves.like(1))


class Avx2Narrow(Avx2):
    """For weights within +-32: ten multiplying instructions a group instead of sixteen.

    Eight true products fit 16 bits (8 * 32 * 127), so half a group is summed before widening. The offset products
    may wrap on the way, and the correction, wrapped alike, brings the sum back.
    """

    offset = 32
    correction_words = 2

    def corrections(self, activations: Value) -> list[Value]:
        pairs = total(activations.deinterleave())
        halves = [total(half.split(4)) for half in pairs.split(2)]
        words = (halves[0].join(halves[1]) * -self.offset).to("i16").view("i32")
        return [words.lane(0), words.lane(1)]

    def sum(self, weights: Sequence[Value], words: Sequence[Value], corrections: Sequence[Value]) -> Value:
        products = [self.multiply(weight, word) for weight, word in zip(weights, words, strict=True)]
        halves = [total([each.view("i16"), *products[4 * i : 4 * i + 4]]) for i, each in enumerate(corrections)]
        return total([self.add_pairs(half) for half in halves])


def _avx2(form: Format) -> Dot:
    narrow = form.levels and max(map(abs, form.levels)) <= Avx2Narrow.offset
    return Avx2Narrow(form) if narrow else Avx2(form)


@dataclass(frozen=True)
class Isa:
    lanes: int  # 32-bit lanes in a register.
    registers: int
    tile: int  # Tokens that share one unpacking of a block; a power of two.
    dot: Callable[[Format], Dot]


ISAS = {
    "avx512vnni": Isa(16, 32, 8, Vnni),
    "avx2": Isa(8, 16, 8, _avx2),
    "neon": Isa(4, 32, 8, Neon),
    "generic": Isa(4, 16, 4, Dot),
}
