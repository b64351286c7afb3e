"""The instructions that differ between GPUs, and a kernel whose threads exchange values within their subgroup."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aot.kernels.gpu.workgroup import QUAD, QUADS, THREADS, GpuKernel
from aot.kernels.matmul import choose
from aot.kernels.vectors import LOG2_E, Buffer, Value, vector_of

# Takes a piece's eight codes, with input `i` in the low nibble of byte `i` and input `4 + i` in the high one.
# Gives their levels as two words of int8.
LookUp = Callable[[Value], list[Value]]


def _words(levels: Sequence[int]) -> list[int]:
    """Return a table of up to 16 int8 levels as four words."""
    table = bytes(each & 255 for each in levels).ljust(16, b"\0")
    return [int.from_bytes(table[at : at + 4], "little") for at in range(0, 16, 4)]


@dataclass(frozen=True)
class GpuIsa(ABC):
    subgroup: int  # So many neighbouring threads can shuffle. A Vulkan device's subgroups may be larger.

    is_subgroup_exact = True
    interleaves = True  # Whether `look_up` gives a piece's inputs in the order 0 4 1 5 2 6 3 7, that of their nibbles.

    @abstractmethod
    def dot(self, a: Value, b: Value, addend: Value) -> Value:
        """Add the products of two words' signed bytes to `addend`."""

    def dot_all(self, a: Sequence[Value], b: Sequence[Value], addend: Value) -> Value:
        for x, y in zip(a, b, strict=True):
            addend = self.dot(x, y, addend)
        return addend

    @abstractmethod
    def look_up(self, kernel: GpuKernel, levels: Sequence[int]) -> LookUp:
        """Prepare a table. A barrier must come before its first use."""

    @abstractmethod
    def exp2(self, value: Value) -> Value: ...

    def reciprocal(self, value: Value) -> Value:
        """Return `1 / value`, within a bit or two."""
        return value.like(1) / value

    def shuffle(self, value: Value, distance: int) -> Value:
        """Return the value of the thread whose number differs in that bit. The whole subgroup must reach it."""
        code = value.code
        operands = ", ".join([value.name, *(code.constant(each, "i32").name for each in (distance, self.subgroup))])
        result = code.fresh(value.element)
        code.lines.append(f"{result.name}, {code.fresh('i1').name} = gpu.shuffle xor {operands} : {value.type}")
        return result


class Nvidia(GpuIsa):
    def dot(self, a: Value, b: Value, addend: Value) -> Value:
        return a.code.intrinsic("nvvm.idp4a.s.s", "i32", 0, a, b, addend)

    def exp2(self, value: Value) -> Value:
        return value.code.intrinsic("nvvm.ex2.approx.ftz", "f32", 0, value)

    def reciprocal(self, value: Value) -> Value:
        return value.code.intrinsic("nvvm.rcp.approx.ftz.f", "f32", 0, value)

    def look_up(self, kernel: GpuKernel, levels: Sequence[int]) -> LookUp:
        """`prmt` picks four of eight bytes, by the selector's low nibbles. A third joins the table's halves."""
        # An instruction holds one constant, and ptxas loads any other anew for each use. It cannot tell that this is 0.
        own, lower = (kernel.intrinsic(f"nvvm.read.ptx.sreg.lanemask.{each}", "i32", 0) for each in ("eq", "lt"))
        *table, in_order = (own & lower ^ each for each in (*_words(levels), 0x32103210))

        def pick(a: Value, b: Value, selector: Value) -> Value:
            return kernel.intrinsic("nvvm.prmt", "i32", 0, a, b, selector)

        def look_up(nibbles: Value) -> list[Value]:
            if len(levels) <= 8:
                return [pick(table[0], table[1], nibbles >> at) for at in (0, 16)]
            within, half = nibbles & 0x77777777, nibbles >> 1 & 0x44444444 | in_order
            halves = [
                (pick(table[0], table[1], within >> at), pick(table[2], table[3], within >> at)) for at in (0, 16)
            ]
            return [pick(low, high, half >> at) for (low, high), at in zip(halves, (0, 16), strict=True)]

        return look_up


class Amd(GpuIsa):
    interleaves = False

    def dot(self, a: Value, b: Value, addend: Value) -> Value:
        return a.code.intrinsic("amdgcn.sdot4", "i32", 0, a, b, addend, a.code.emit("arith.constant false", "i1"))

    def exp2(self, value: Value) -> Value:
        return value.code.intrinsic("amdgcn.exp2", "f32", 0, value)

    def reciprocal(self, value: Value) -> Value:
        return value.code.intrinsic("amdgcn.rcp", "f32", 0, value)

    def pick(self, low: Value, high: Value, selector: Value) -> Value:
        """Pick four of two words' eight bytes, by the selector's bytes."""
        return low.code.intrinsic("amdgcn.perm", "i32", 0, high, low, selector)

    def look_up(self, kernel: GpuKernel, levels: Sequence[int]) -> LookUp:
        table = [kernel.constant(each, "i32") for each in _words(levels)]

        def four(codes: Value) -> Value:
            low = self.pick(table[0], table[1], codes & 0x07070707)
            if len(levels) <= 8:
                return low
            high = self.pick(table[2], table[3], codes & 0x07070707)
            return self.pick(low, high, codes >> 1 & 0x04040404 | 0x03020100)

        return lambda nibbles: [four(nibbles), four(nibbles >> 4)]


class Spirv(GpuIsa):
    is_subgroup_exact = False

    def dot(self, a: Value, b: Value, addend: Value) -> Value:
        return addend + a.code.emit(f"spirv.SDot {a.name}, {b.name}, <PackedVectorFormat4x8Bit> : i32 -> i32", "i32")

    def exp2(self, value: Value) -> Value:
        return value.apply("spirv.GL.Exp2")

    def shuffle(self, value: Value, distance: int) -> Value:
        operands = f"{value.name}, {value.code.constant(distance, 'i32').name} : {value.type}, i32"
        return value.code.emit(f"spirv.GroupNonUniformShuffleXor <Subgroup> {operands}", value.element)

    def look_up(self, kernel: GpuKernel, levels: Sequence[int]) -> LookUp:
        """SPIR-V cannot permute bytes, so shared memory holds the two levels of every byte of codes."""
        pairs = kernel.shared("i32", 16 * len(levels))
        with kernel.spread(16 * len(levels)) as byte:
            low, high = (each.to("i32") for each in (byte.index % 16, byte.index // 16))
            low, high = (choose(code >> 2, _words(levels)) >> (code & 3) * 8 & 255 for code in (low, high))
            pairs.store(byte.index, low | high << 8)

        def pair(nibbles: Value) -> Value:
            return pairs.load((nibbles & 255).to("index"))

        return lambda nibbles: [pair(nibbles >> at + 8) * 2**16 + pair(nibbles >> at) for at in (0, 16)]


class SubgroupKernel(GpuKernel):
    """A kernel that adds across threads by shuffles. A *team* is a power of two of neighbours, within a subgroup."""

    def __init__(self, isa: GpuIsa, threads: int = THREADS, is_subgroup_exact: bool = False) -> None:
        super().__init__(threads, isa.subgroup if is_subgroup_exact or isa.is_subgroup_exact else None)
        self.isa, self.partials = isa, threads // isa.subgroup

    def exp(self, value: Value) -> Value:
        return self.isa.exp2(value * LOG2_E)

    def across_team(self, value: Value, team: int, combine: Callable[[Value, Value], Value], stride: int = 1) -> Value:
        """Combine the values of the team's threads that are `stride` apart. The whole subgroup must reach it."""
        while stride < team:
            value, stride = combine(value, self.isa.shuffle(value, stride)), 2 * stride
        return value

    def team_sum(self, value: Value, team: int, stride: int = 1) -> Value:
        return self.across_team(value, team, Value.__add__, stride)

    def share(self, shared: Buffer, quad: Value, adds: bool = False) -> None:
        subgroup = self.isa.subgroup
        sums = vector_of([self.team_sum(each, subgroup, QUADS) for each in quad.scalars()])
        with self.when((self.thread % subgroup).below(QUADS)):
            self._put(shared.after((self.thread // subgroup * QUADS + self.thread % QUADS) * QUAD), sums, adds)

    def share_sum(self, shared: Buffer, value: Value) -> None:
        """Store each subgroup's sum, `[partials]`."""
        value = self.team_sum(value, self.isa.subgroup)
        with self.when((self.thread % self.isa.subgroup).equals(0)):
            shared.store(self.thread // self.isa.subgroup, value)

    def workgroup_sum(self, value: Value) -> Value:
        sums = self.shared("f32", self.partials)
        self.share_sum(sums, value)
        self.barrier()
        return sums.total(0, self.partials)
