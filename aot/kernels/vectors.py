"""Straight-line code and loops over MLIR's vector dialect, written with Python's operators.

Python runs while a kernel is generated: a `for` statement unrolls, and only `Code.loop` is a loop in the kernel.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

BITS = {"i8": 8, "i16": 16, "i32": 32, "f16": 16, "f32": 32}
ROUNDER = 1.5 * 2**23  # Adding this to a small float leaves the nearest integer in the low bits.
ROUNDER_BITS = 0x4B400000
LOG2_E = math.log2(math.e)
# A polynomial fitted from -1/2 to 1/2, the highest power first.
_EXP2_SERIES = (0.00132647274, 0.00967151297, 0.0555073375, 0.240222421, 0.693146978, 1)


def type_of(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


def _literal(number: float, element: str) -> str:
    return f"0x{struct.pack('>f', number).hex().upper()}" if element == "f32" else str(int(number))


def _operator(on_integers: str = "", on_floats: str = "") -> Callable[[Value, Value | float], Value]:
    return lambda self, other: self.apply("arith." + (on_floats if self.element[0] == "f" else on_integers), other)


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value: a scalar if `lanes` is 0, else a vector. Numbers and scalars broadcast in arithmetic."""

    code: Code
    name: str
    element: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    def like(self, other: Value | float) -> Value:
        """Return a number as a constant of this type, or a scalar broadcast to these lanes."""
        if not isinstance(other, Value):
            return self.code.constant(other, self.element, self.lanes)
        return other if other.lanes == self.lanes else other.splat(self.lanes)

    def apply(self, operation: str, *others: Value | float) -> Value:
        names = ", ".join([self.name, *(self.like(other).name for other in others)])
        return self.code.emit(f"{operation} {names} : {self.type}", self.element, self.lanes)

    __add__ = __radd__ = _operator("addi", "addf")
    __sub__ = _operator("subi", "subf")
    __mul__ = __rmul__ = _operator("muli", "mulf")
    __truediv__ = _operator(on_floats="divf")
    __floordiv__ = _operator("divui")
    __mod__ = _operator("remui")
    __and__ = _operator("andi")
    __or__ = _operator("ori")
    __xor__ = _operator("xori")
    __lshift__ = _operator("shli")
    __rshift__ = _operator("shrui")
    min = _operator("minsi")

    def max(self, other: Value | float) -> Value:
        """Return the larger. On floats this is one instruction everywhere, and gives `self` if either is NaN."""
        if self.element[0] == "f":
            return self.below(other).select(self.like(other), self)
        return self.apply("arith.maxsi", other)

    def fma(self, factor: Value, addend: Value) -> Value:
        return self.apply("vector.fma" if self.lanes else "math.fma", factor, addend)

    def inverse_rms(self, count: int, epsilon: float) -> Value:
        """Return RMSNorm's factor, from this sum of `count` squares."""
        root = (self / count + epsilon).apply("math.sqrt")
        return root.like(1) / root

    def exp2(self) -> Value:
        """Return `2 ** self` on a CPU, within 2e-7, in half the instructions of MLIR's.

        It is exactly 1 at 0, and 0 from -127 down.
        """
        if not self.lanes:  # Without an FMA instruction, a scalar's `fma` rounds once and a vector's twice.
            return self.splat(4).exp2().lane(0)
        bounded = self.like(126).below(self).select(self.like(126), self).max(-127)
        shifted = bounded + (ROUNDER + 127)
        fraction = bounded - (shifted - (ROUNDER + 127))
        power = self.like(_EXP2_SERIES[0])
        for term in _EXP2_SERIES[1:]:
            power = power.fma(fraction, self.like(term))
        return power * (shifted.view("i32") << 23).view("f32")

    def below(self, other: Value | float) -> Value:
        comparison = "arith.cmpf olt" if self.element[0] == "f" else "arith.cmpi slt"
        return self.code.emit(f"{comparison}, {self.name}, {self.like(other).name} : {self.type}", "i1", self.lanes)

    def is_within(self, count: Value) -> Value:
        """Whether this integer is at least 0, and below `count`."""
        return self.code.emit(f"arith.cmpi ult, {self.name}, {count.name} : {self.type}", "i1", self.lanes)

    def is_not_zero(self) -> Value:
        comparison = "arith.cmpf une" if self.element[0] == "f" else "arith.cmpi ne"
        return self.code.emit(f"{comparison}, {self.name}, {self.like(0).name} : {self.type}", "i1", self.lanes)

    def equals(self, other: Value | int) -> Value:
        """Compare integers."""
        return self.code.emit(f"arith.cmpi eq, {self.name}, {self.like(other).name} : {self.type}", "i1", self.lanes)

    def select(self, if_true: Value, if_false: Value | float) -> Value:
        operands = f"{self.name}, {if_true.name}, {if_true.like(if_false).name}"
        return self.code.emit(f"arith.select {operands} : {self.type}, {if_true.type}", if_true.element, if_true.lanes)

    def to(self, element: str) -> Value:
        """Convert each lane, taking integers as signed.

        IREE 3.14 drops the sign when it widens integers that come straight from `view`. Widen those with shifts.
        """
        if element == self.element:
            return self
        if "index" in (element, self.element):
            operation = "index_cast"
        elif element[0] != self.element[0]:
            operation = "sitofp"
        elif element[0] == "f":
            operation = "extf" if BITS[element] > BITS[self.element] else "truncf"
        else:
            operation = "extsi" if BITS[element] > BITS[self.element] else "trunci"
        return self._cast(f"arith.{operation}", element, self.lanes)

    def view(self, element: str) -> Value:
        """Reinterpret the bits as lanes of another type."""
        lanes = self.lanes * BITS[self.element] // BITS[element]
        return self._cast("vector.bitcast" if lanes else "arith.bitcast", element, lanes)

    def splat(self, lanes: int) -> Value:
        return self._cast("vector.broadcast", self.element, lanes)

    def _cast(self, operation: str, element: str, lanes: int) -> Value:
        return self.code.emit(f"{operation} {self.name} : {self.type} to {type_of(element, lanes)}", element, lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`."""
        other = other or self
        text = f"vector.shuffle {self.name}, {other.name} {list(picks)} : {self.type}, {other.type}"
        return self.code.emit(text, self.element, len(picks))

    def join(self, other: Value) -> Value:
        return self.shuffle(range(self.lanes + other.lanes), other)

    def split(self, parts: int) -> list[Value]:
        size = self.lanes // parts
        return [self.shuffle(range(start, start + size)) for start in range(0, self.lanes, size)]

    def deinterleave(self) -> list[Value]:
        return [self.shuffle(range(start, self.lanes, 2)) for start in (0, 1)]

    def compress(self, mask: Value) -> Value:
        """Move the lanes that the mask picks to the front. The rest must not be used."""
        rest = self.code.emit(f"llvm.mlir.undef : {self.type}", self.element, self.lanes)
        return self.code.intrinsic("experimental.vector.compress", self.element, self.lanes, self, mask, rest)

    def count(self) -> Value:
        """Count a mask's true lanes, as an index."""
        bits = self.code.emit(f"llvm.bitcast {self.name} : {self.type} to i{self.lanes}", f"i{self.lanes}")
        return bits.apply("math.ctpop").to("index")

    def lane(self, lane: int) -> Value:
        return self.code.emit(f"vector.extract {self.name}[{lane}] : {self.element} from {self.type}", self.element)

    def scalars(self) -> list[Value]:
        """Return each lane, or a scalar itself."""
        return [self.lane(i) for i in range(self.lanes)] or [self]

    def sum(self) -> Value:
        """Add the lanes by halves, so that floats round alike wherever this is used."""
        if self.lanes == 1:
            return self.lane(0)
        if self.lanes % 2:
            return self.shuffle(range(1, self.lanes)).sum() + self.lane(0)
        low, high = self.split(2)
        return (low + high).sum()

    def largest(self) -> Value:
        if self.lanes == 1:
            return self.lane(0)
        if self.lanes % 2:
            return self.shuffle(range(1, self.lanes)).largest().max(self.lane(0))
        low, high = self.split(2)
        return low.max(high).largest()


Index = Value | int


@dataclass(frozen=True)
class Buffer:
    """Flat memory. Offsets count elements, and nothing checks them."""

    code: Code
    name: str
    element: str
    type: str
    lanes: int = 0  # If not 0, the memory is whole vectors, and offsets count those.
    start: Value | None = None

    @property
    def unit(self) -> tuple[str, int]:
        return self.element, self.lanes

    def after(self, offset: Value) -> Buffer:
        """Return the same memory, with offsets counted from this one."""
        return replace(self, start=self.start + offset if self.start else offset)

    def load(self, offset: Index, lanes: int = 0) -> Value:
        place = f"{self._element(offset)} : {self.type}"
        text = f"vector.load {place}, {type_of(self.element, lanes)}" if lanes else f"memref.load {place}"
        return self.code.emit(text, self.element, lanes or self.lanes)

    def gather(self, offsets: Value) -> Value:
        return vector_of([self.load(offsets.lane(i).to("index")) for i in range(offsets.lanes)])

    def total(self, start: Index, count: int, stride: int = 1) -> Value:
        with self.code.loop(0, count * stride, stride, [self.code.constant(0, self.element)]) as loop:
            loop.carried = [loop.carried[0] + self.load(loop.index + start)]
        return loop.carried[0]

    def store(self, offset: Index, value: Value) -> None:
        operands = f"{value.name}, {self._element(offset)} : {self.type}"
        is_unit = value.lanes == self.lanes
        self.code.lines.append(f"memref.store {operands}" if is_unit else f"vector.store {operands}, {value.type}")

    def prefetch(self, offset: Index, level: int = 1) -> None:
        """Prefetch into that level of cache. The second can await more lines at once than the first."""
        place = self._element(offset)
        self.code.lines.append(f"memref.prefetch {place}, read, locality<{4 - level}>, data : {self.type}")

    def pointer(self, offset: Index) -> Pointer:
        """Return a raw pointer, for a CPU's inner loop, where LLVM would add up an address anew for each access."""
        code, size = self.code, BITS[self.element] // 8
        base = code.emit(f"memref.extract_aligned_pointer_as_index {self.name} : {self.type} -> index", "index")
        address = (base + code.index(self.start + offset if self.start else offset) * size).to("i64")
        text = f'llvm.inline_asm "", "=r,0" {address.name} : (i64) -> !llvm.ptr'
        return Pointer(code.emit(text, "!llvm.ptr"), self.element)

    def _element(self, offset: Index) -> str:
        return f"{self.name}[{self.code.index(self.start + offset if self.start else offset).name}]"


@dataclass(frozen=True)
class Pointer:
    """An address on a CPU. Offsets are i32, and count elements."""

    address: Value
    element: str

    def load(self, offset: Value, lanes: int) -> Value:
        text = f"llvm.load {self._after(offset).name} : !llvm.ptr -> {type_of(self.element, lanes)}"
        return offset.code.emit(text, self.element, lanes)

    def prefetch(self, offset: Value) -> None:
        kind = "<{cache = 1 : i32, hint = 3 : i32, rw = 0 : i32}>"
        offset.code.lines.append(f'"llvm.intr.prefetch"({self._after(offset).name}) {kind} : (!llvm.ptr) -> ()')

    def _after(self, offset: Value) -> Value:
        text = f"llvm.getelementptr {self.address.name}[{offset.name}] : (!llvm.ptr, i32) -> !llvm.ptr, {self.element}"
        return offset.code.emit(text, "!llvm.ptr")


@dataclass
class Loop:
    """A loop's state. In the body, assign the next round's values to `carried`. Afterwards it holds the last."""

    index: Value
    carried: list[Value]


@dataclass
class Code:
    """MLIR text that is being written, a line for each operation."""

    lines: list[str] = field(default_factory=list)
    names: int = 0

    def fresh(self, element: str, lanes: int = 0) -> Value:
        self.names += 1
        return Value(self, f"%v{self.names}", element, lanes)

    def emit(self, text: str, element: str, lanes: int = 0) -> Value:
        value = self.fresh(element, lanes)
        self.lines.append(f"{value.name} = {text}")
        return value

    def constant(self, number: float, element: str, lanes: int = 0) -> Value:
        literal = f"dense<{_literal(number, element)}>" if lanes else _literal(number, element)
        return self.emit(f"arith.constant {literal} : {type_of(element, lanes)}", element, lanes)

    def table(self, numbers: Sequence[float], element: str) -> Value:
        literals = ", ".join(_literal(each, element) for each in numbers)
        text = f"arith.constant dense<[{literals}]> : {type_of(element, len(numbers))}"
        return self.emit(text, element, len(numbers))

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, "index")

    def exp(self, value: Value) -> Value:
        return (value * LOG2_E).exp2()

    def intrinsic(self, name: str, element: str, lanes: int, *operands: Value) -> Value:
        names, types = ", ".join(each.name for each in operands), ", ".join(each.type for each in operands)
        text = f'llvm.call_intrinsic "llvm.{name}"({names}) : ({types}) -> {type_of(element, lanes)}'
        return self.emit(text, element, lanes)

    def scratch(self, element: str, *shape: int) -> Buffer:
        """Allocate stack memory. Ask for it outside any loop; a worker has 128 KB."""
        memref = f"memref<{math.prod(shape)}x{element}>"
        return Buffer(self, self.emit(f"memref.alloca() alignment = 64 : {memref}", element).name, element, memref)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1, carry: Sequence[Value] = ()) -> Iterator[Loop]:
        first, last, stride = (self.index(each).name for each in (start, stop, step))
        loop = Loop(self.fresh("index"), [self.fresh(each.element, each.lanes) for each in carry])
        results = [self.fresh(each.element, each.lanes) for each in carry]
        header = f"scf.for {loop.index.name} = {first} to {last} step {stride}"
        types = ", ".join(each.type for each in carry)
        if carry:
            pairs = ", ".join(f"{inner.name} = {outer.name}" for inner, outer in zip(loop.carried, carry, strict=True))
            header = f"{', '.join(each.name for each in results)} = {header} iter_args({pairs}) -> ({types})"
        self.lines.append(header + " {")
        yield loop
        if carry:
            self.lines.append(f"scf.yield {', '.join(each.name for each in loop.carried)} : {types}")
        self.lines.append("}")
        loop.carried = results

    @contextmanager
    def when(self, condition: Value, carry: Sequence[Value] = ()) -> Iterator[Loop]:
        """Run the body if the condition holds. Values are carried as by a loop of one round, or of none."""
        body = Loop(condition, list(carry))
        results = [self.fresh(each.element, each.lanes) for each in carry]
        names, types = ", ".join(each.name for each in results), ", ".join(each.type for each in carry)
        header = f"{names} = scf.if {condition.name} -> ({types})" if carry else f"scf.if {condition.name}"
        self.lines.append(header + " {")
        yield body
        for values, ending in [(body.carried, "} else {"), (carry, "}")]:
            self.lines += [f"scf.yield {', '.join(each.name for each in values)} : {types}" if carry else "", ending]
        body.carried = results


def total(values: Sequence[Value]) -> Value:
    return sum(values[1:], values[0])


def vector_of(scalars: Sequence[Value]) -> Value:
    code, element, names = scalars[0].code, scalars[0].element, ", ".join(each.name for each in scalars)
    return code.emit(f"vector.from_elements {names} : {type_of(element, len(scalars))}", element, len(scalars))


def joined(vectors: Sequence[Value]) -> Value:
    half = len(vectors) // 2
    return joined(vectors[:half]).join(joined(vectors[half:])) if half else vectors[0]


def transposed(rows: Sequence[Value]) -> list[Value]:
    half = len(rows) // 2  # The matrix is square.
    picks = [[start + lane // 2 + lane % 2 * len(rows) for lane in range(len(rows))] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [a.shuffle(each, b) for a, b in zip(rows[:half], rows[half:], strict=True) for each in picks]
    return list(rows)


def largest_divisor(number: int, limit: int) -> int:
    return max(each for each in range(1, limit + 1) if number % each == 0)
