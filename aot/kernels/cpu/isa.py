"""All that differs between instruction sets: a table lookup, and a dot product of 32 int8 pairs in each lane.

Integer sums are exact, so every `Dot` gives the same result; they differ only in speed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from aot.kernels.vectors import BITS, Value, joined, total
from aot.quant.formats import WORDS, BitField, Format

CACHE_LINE = 64

Values = Sequence[Value]
Record = Callable[..., Value]  # Loads one of a token's words for a group into every lane, or given a count, a run.
Weights = Values | Mapping[int, Value]  # A vector for each of those words of activations.


class Dot:
    """The dot product of a group of weights and activations, in portable vector arithmetic.

    A weight vector holds four inputs of one row in each 32-bit lane. An activation word is those four inputs,
    repeated in every lane. Eight of each make a group.
    """

    offset = 0  # Added to every weight, for instructions that want one side unsigned.
    tokens_at_once = 1  # In one call of `sums`.
    row_registers = 1  # Of rows that a tile of several tokens takes at once, up to a row block's.
    odd_tiles: tuple[int, ...] = ()  # Counts of tokens that are worth a tile, beside the powers of two.

    def __init__(self, fmt: Format) -> None:
        self.fmt = fmt
        self.run = WORDS // fmt.spans  # Words whose products are added up before `widen`.

    @property
    def correction_words(self) -> int:
        """How many words are stored with each group of activations, to take the offset out again."""
        return WORDS // self.run if self.offset else 0

    def unpack(self, packed: Values) -> list[Value]:
        """Return the weight vectors in a block's vectors, or in its first few. The offset is included."""
        fmt = self.fmt
        if not fmt.levels:
            return [each + _as_int8(self.offset) for each in packed]
        if fmt.bits == 3:  # A fourth vector of nibbles, from the spare bits.
            spare = (_moved(each, 3 - bit) & 0x11 << bit for bit, each in enumerate(packed))
            packed = [*packed, reduce(or_, spare)]
            words = [[BitField(j // 2, j % 2 * 4, 3, 0)] for j in range(WORDS)]
        else:
            words = fmt.bit_fields[: WORDS * len(packed) // fmt.bits]
        return [self._weights(packed, places) for places in words]

    def _weights(self, packed: Values, places: Sequence[BitField]) -> Value:
        levels = self.fmt.levels
        if self.fmt.is_uniform:
            parts = (_moved(packed[vector], start - at) & 2**count - 1 << at for vector, start, count, at in places)
            return reduce(or_, parts) + (levels[0] + self.offset)
        ((vector, start, _, _),) = places  # Codes that share a nibble have a table each, and so need no more shifts.
        table = [_as_int8(levels[(nibble >> start % 4) % len(levels)] + self.offset) for nibble in range(16)]
        nibbles = self.nibbles(packed[vector])[start // 4]
        return self.look_up(nibbles.code.table(table * (nibbles.lanes // 16), "i8"), nibbles)

    @staticmethod
    def nibbles(packed: Value) -> tuple[Value, Value]:
        return packed & 15, _moved(packed, 4) & 15

    def look_up(self, tables: Value, codes: Value) -> Value:
        """Look up each 16 codes among the 16 entries in the same lanes of `tables`."""
        choices = [tables.shuffle([lane // 16 * 16 + entry for lane in range(codes.lanes)]) for entry in range(16)]
        for bit in (1, 2, 4, 8):
            clear = (codes & bit).below(1)
            choices = [clear.select(even, odd) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]

    def corrections(self, activations: Value) -> list[Value]:
        """Return the correction words for a group of activations, given as 32 i32 lanes."""
        return []

    def sums(self, rows: Sequence[Weights], records: Sequence[Record], span: range) -> list[Value]:
        """Return, for one token after another, its dot product with each register's worth of rows, over these words."""
        sums = []
        for record in records:
            words = {j: record(j).view("i8") for j in span}
            first = self.begin(record, span.start // self.run)
            for weights in rows:
                sums.append(first)
                for j, word in words.items():
                    sums[-1] = self.add(sums[-1], weights[j], word)
        return sums

    def pin(self, value: Value) -> Value:
        """Keep the work on a value in the order in which it is written, where that has been measured to help."""
        return value

    def begin(self, record: Record, run: int) -> Value:
        """Return what a run's products are added to."""
        return record(WORDS + 1 + run) if self.correction_words else record(WORDS).like(0)

    def add(self, sums: Value, weight: Value, word: Value) -> Value:
        (w_even, w_odd), (x_even, x_odd) = _widen(weight, "i16", 8), _widen(word, "i16", 8)
        return total([sums, *_widen(w_even * x_even + w_odd * x_odd, "i32", 16)])

    def widen(self, sums: Value) -> Value:
        """Return a run's sums as i32."""
        return sums


def _widen(narrow: Value, element: str, bits: int) -> list[Value]:
    """Return the even and the odd lanes, sign-extended. Shifts do that well on any vector unit."""
    wide = narrow.view(element)
    return [wide.apply("arith.shli", bits).apply("arith.shrsi", bits), wide.apply("arith.shrsi", bits)]


def _moved(packed: Value, down: int) -> Value:
    """Shift each byte down. x86 has no byte shift, so a neighbour's bits come in: the caller masks them."""
    pairs = packed.view("i16")
    return packed if not down else (pairs >> down if down > 0 else pairs << -down).view("i8")


def _as_int8(number: int) -> int:
    return (number + 128) % 256 - 128


class Neon(Dot):
    def look_up(self, tables: Value, codes: Value) -> Value:
        return codes.code.intrinsic("aarch64.neon.tbl1", "i8", 16, tables, codes)

    def add(self, sums: Value, weight: Value, word: Value) -> Value:
        return sums.code.intrinsic("aarch64.neon.sdot", "i32", 4, sums, weight, word)


class I8mm(Neon):
    """`smmla` multiplies two rows by two tokens, over eight inputs: twice the work of `sdot`. One token takes that."""

    tokens_at_once = row_registers = 2

    def sums(self, rows: Sequence[Weights], records: Sequence[Record], span: range) -> list[Value]:
        if len(records) == 1:
            return super().sums(rows, records, span)
        # Two tokens by a register's first rows, and by its last.
        squares = [[records[0](WORDS).like(0)] * 2 for _ in rows]
        for j in span[::2]:
            words = joined([each(j, 2) for each in records]).view("i8")
            for weights, pair in zip(rows, squares, strict=True):
                first, second = (weights[each].view("i32") for each in (j, j + 1))
                for half, picks in enumerate([(0, 4, 1, 5), (2, 6, 3, 7)]):
                    two_rows = first.shuffle(picks, second).view("i8")
                    pair[half] = words.code.intrinsic("aarch64.neon.smmla", "i32", 4, pair[half], words, two_rows)
        return [low.shuffle(picks, high) for picks in [(0, 1, 4, 5), (2, 3, 6, 7)] for low, high in squares]


def _x86(avx2: str, avx512: str, element: str, *operands: Value) -> Value:
    """Emit one instruction, by the name that it has at the operands' width."""
    bits = operands[0].lanes * BITS[operands[0].element]
    name = f"x86.avx2.{avx2}" if bits == 256 else f"x86.avx512.{avx512}.512"
    return operands[0].code.intrinsic(name, element, bits // BITS[element], *operands)


class X86(Dot):
    row_registers = 2

    def look_up(self, tables: Value, codes: Value) -> Value:
        return _x86("pshuf.b", "pshuf.b", "i8", tables, codes)

    def product(self, weight: Value, word: Value) -> Value:
        return self.add(word.view("i32").like(0), weight, word)

    def _sum_run(self, rows: Sequence[Weights], records: Sequence[Record], words: range, starts: Values) -> list[Value]:
        """Sum the products over these words, in the order of `sums`. `starts` has each token's first term, or none.

        The tokens take turns, since each one's next step waits for its last.
        """
        sums = dict(enumerate(start for start in starts for _ in rows))
        for j in words:
            for token, record in enumerate(records):
                word = record(j).view("i8")
                for at, weights in enumerate(rows, token * len(rows)):
                    sums[at] = self.add(sums[at], weights[j], word) if at in sums else self.product(weights[j], word)
        return list(sums.values())


class Vnni(X86):
    tokens_at_once = 8
    odd_tiles: tuple[int, ...] = (3, 5, 6, 7)  # Six tokens still wait for memory, so a second pass is pure loss.

    def __init__(self, fmt: Format) -> None:
        super().__init__(fmt)
        self.offset = -fmt.values[0]

    def corrections(self, activations: Value) -> list[Value]:
        return [each.sum() * -self.offset for each in activations.split(self.fmt.spans)][: self.correction_words]

    def sums(self, rows: Sequence[Weights], records: Sequence[Record], span: range) -> list[Value]:
        return self._sum_run(rows, records, span, [self.begin(each, span.start // self.run) for each in records])

    def add(self, sums: Value, weight: Value, word: Value) -> Value:
        return sums.code.intrinsic(f"x86.avx512.vpdpbusd.{32 * sums.lanes}", "i32", sums.lanes, sums, weight, word)


class AvxVnni(Vnni):
    """The same instruction at 256 bits, as in Intel's laptops. Its 16 registers hold the sums of four tokens."""

    tokens_at_once = 4
    odd_tiles = (3, 6)

    def pin(self, value: Value) -> Value:
        return _behind_assembly(value)

    def add(self, sums: Value, weight: Value, word: Value) -> Value:
        return self.pin(super().add(sums, weight, word))


def _behind_assembly(value: Value) -> Value:
    """Hide a value, or LLVM would reorder running sums into more than 16 registers."""
    text = f'llvm.inline_asm has_side_effects "", "=v,0" {value.name} : ({value.type}) -> {value.type}'
    return value.code.emit(text, value.element, value.lanes)


class Pairs(X86):
    """The dot product by `pmaddubsw`, for AVX2 and for AVX-512 without VNNI.

    It takes weights of any size. It would saturate on offset ones, so their signs move to the activations.
    """

    tokens_at_once = 4  # With AVX2's two registers of rows, that is eight sums, and each loaded word serves two.
    odd_tiles = (3,)  # A token and two draft tokens. Tiles of three beat those of four, two and one by up to 15%.

    def pin(self, value: Value) -> Value:
        return _behind_assembly(value)

    def sums(self, rows: Sequence[Weights], records: Sequence[Record], span: range) -> list[Value]:
        return self._sum_run(rows, records, span, [])

    def add(self, sums: Value, weight: Value, word: Value) -> Value:
        return self.pin(sums + self.product(weight, word))

    def product(self, weight: Value, word: Value) -> Value:
        if word.lanes == 32:
            signed = word.code.intrinsic("x86.avx2.psign.b", "i8", 32, word, weight)
        else:  # AVX-512 has no `psignb`.
            signed = weight.below(0).select(word.like(0) - word, word)
        return self.add_pairs(self.multiply(weight.apply("math.absi"), signed))

    @staticmethod
    def multiply(unsigned: Value, signed: Value) -> Value:
        return _x86("pmadd.ub.sw", "pmaddubs.w", "i16", unsigned, signed)

    @staticmethod
    def add_pairs(halves: Value) -> Value:
        return _x86("pmadd.wd", "pmaddw.d", "i32", halves, halves.like(1))


class NarrowPairs(Pairs):
    """`pmaddubsw` for weights within +-64. Within +-32 a group takes ten multiplying instructions, not sixteen.

    Eight such products fit 16 bits (8 * 32 * 127), so half a group is summed before widening; within +-16, all of it.
    The offset products may wrap on the way, and the correction, wrapped alike, brings the sum back.
    """

    def __init__(self, fmt: Format) -> None:
        super().__init__(fmt)
        self.offset = -fmt.values[0]
        self.run = min(self.run, max(each for each in (2, 4, 8) if each * _largest(fmt) <= 128))

    def corrections(self, activations: Value) -> list[Value]:
        runs = total(activations.deinterleave()).split(WORDS // self.run)
        words = (joined([total(each.split(self.run)) for each in runs]) * -self.offset).to("i16").view("i32")
        return [words.lane(each) for each in range(self.correction_words)]

    def sums(self, rows: Sequence[Weights], records: Sequence[Record], span: range) -> list[Value]:
        runs = []
        for first in span[:: self.run]:
            corrections = [self.begin(record, first // self.run) for record in records if self.offset]
            sums = self._sum_run(rows, records, range(first, first + self.run), corrections)
            runs.append([self.widen(each) for each in sums])
        return [total(each) for each in zip(*runs, strict=True)]

    def product(self, weight: Value, word: Value) -> Value:
        return self.multiply(weight, word)

    def begin(self, record: Record, run: int) -> Value:
        return super().begin(record, run).view("i16")

    def widen(self, sums: Value) -> Value:
        return self.add_pairs(sums)


def _largest(fmt: Format) -> int:
    return max(map(abs, fmt.values))


def _pairs(fmt: Format) -> Dot:
    return NarrowPairs(fmt) if _largest(fmt) <= 64 else Pairs(fmt)


@dataclass(frozen=True)
class Isa:
    lanes: int  # 32-bit lanes in a register.
    registers: int
    tile: int  # Tokens that share one unpacking of a block; a power of two.
    dot: Callable[[Format], Dot]


ISAS = {
    "avx512vnni": Isa(16, 32, 8, Vnni),
    "avx512": Isa(16, 32, 8, _pairs),
    "avxvnni": Isa(8, 16, 8, AvxVnni),
    "avx2": Isa(8, 16, 8, _pairs),
    "i8mm": Isa(4, 32, 8, I8mm),
    "neon": Isa(4, 32, 8, Neon),
    "generic": Isa(4, 16, 4, Dot),
}
