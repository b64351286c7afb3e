"""How a team of threads multiplies one block of int8 weights, 16 rows by 32 inputs, by some tokens' int8 inputs.

Each instruction deals out its operands and sums among the threads in its own way. A row's inputs may be numbered in any
order that both operands share, and rows in any order that the sums share. They are chosen here so that a thread loads
whole pieces, and gets the sums of neighbouring rows, as SwiGLU needs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from aot.kernels.gpu.fast.isa import GpuIsa
from aot.kernels.vectors import Value, vector_of


class Seat(NamedTuple):
    """What one thread of a team holds. Rows and tokens count from the start of the instruction's."""

    share: Value  # Which part of the 32 inputs it has, of weights and of activations alike.
    row: Value  # The first whose weights it loads,
    token: Value  # and the one whose activations it loads.
    sum_row: Value  # The first of its sums'.
    sum_token: Value


@dataclass(frozen=True)
class MatrixUnit(ABC):
    team = 32
    tokens = 16  # Of one instruction.
    shares = 1  # Threads that divide a row's 32 inputs.
    rows_loaded = 1  # By each thread, as are the next two.
    sum_rows = 8
    sum_tokens = 1
    row_blocks = 2  # That a team takes. Each load of activations serves them all.
    threads = 128  # In a workgroup.
    groups_at_once = 4
    fuses_exactly = True  # Whether a fused multiply-add is sure to round only once.

    def stage_groups(self, bits: int) -> int:
        """Return how many groups to take between two barriers, for codes of up to so many bits."""
        return self.groups_at_once

    @abstractmethod
    def seat(self, lane: Value) -> Seat: ...

    @abstractmethod
    def multiply(self, isa: GpuIsa, rows: list[list[Value]], x: list[Value], start: Value) -> list[Value]:
        """Return the thread's sums, row by row, each added to `start`. The whole team must reach it."""


class PackedDots(MatrixUnit):
    """For a GPU with no int8 matrices. Each thread multiplies two rows by one token, on its own."""

    team, tokens, rows_loaded, sum_rows, row_blocks, groups_at_once = 8, 1, 2, 2, 1, 1
    fuses_exactly = False

    def seat(self, lane: Value) -> Seat:
        return Seat(lane.like(0), lane * 2, lane.like(0), lane * 2, lane.like(0))

    def multiply(self, isa: GpuIsa, rows: list[list[Value]], x: list[Value], start: Value) -> list[Value]:
        return [isa.dot_all(row, x, start) for row in rows]


class NarrowPackedDots(PackedDots):
    """With half the sums in each thread, for GPUs with small subgroups, whose threads have few registers."""

    threads = 256


class Mma(MatrixUnit):
    """NVIDIA's `mma.m16n8k32`, from Ampere on. The instruction's rows `g` and `g + 8` are our `2g` and `2g + 1`."""

    tokens, shares, rows_loaded, sum_rows, sum_tokens = 8, 4, 2, 2, 2

    def seat(self, lane: Value) -> Seat:
        return Seat(lane % 4, lane // 4 * 2, lane // 4, lane // 4 * 2, lane % 4 * 2)

    def multiply(self, isa: GpuIsa, rows: list[list[Value]], x: list[Value], start: Value) -> list[Value]:
        code, four = start.code, "!llvm.struct<(i32, i32, i32, i32)>"
        operands = [rows[0][0], rows[1][0], rows[0][1], rows[1][1], *x, *[start] * 4]
        sums = code.intrinsic("nvvm.mma.m16n8k32.row.col.s8", four, 0, *operands)
        return [code.emit(f"llvm.extractvalue {sums.name}[{i}] : {four}", "i32") for i in range(4)]


class _Wmma(MatrixUnit):
    """AMD's `wmma_i32_16x16x16_iu8` on a wave of 32. A group takes two."""

    groups_at_once = 2  # More would not fit in the registers.

    def multiply(self, isa: GpuIsa, rows: list[list[Value]], x: list[Value], start: Value) -> list[Value]:
        code, sums, half = start.code, start.splat(self.sum_rows), len(x) // 2
        signed, clamped = (code.emit(f"arith.constant {each}", "i1") for each in ("true", "false"))
        for at in (0, half):
            a, b = (vector_of(each[at : at + half]) for each in (rows[0], x))
            sums = code.intrinsic("amdgcn.wmma.i32.16x16x16.iu8", "i32", 8, signed, a, signed, b, sums, clamped)
        return sums.scalars()


class Rdna3Wmma(_Wmma):
    """Both halves of the wave hold all the operands. One gets the instruction's even rows, and the other its odd."""

    def stage_groups(self, bits: int) -> int:
        return self.groups_at_once if bits <= 4 else 1  # A thread holds whole rows, and wider ones would spill.

    def seat(self, lane: Value) -> Seat:
        return Seat(lane.like(0), lane % 2 * 8 + lane % 16 // 2, lane % 16, lane // 16 * 8, lane % 16)


class Rdna4Wmma(_Wmma):
    shares = 2

    def seat(self, lane: Value) -> Seat:
        return Seat(lane // 16, lane % 16, lane % 16, lane // 16 * 8, lane % 16)


class _Mfma(MatrixUnit):
    team, shares, sum_rows, threads, groups_at_once = 64, 4, 4, 256, 2

    def seat(self, lane: Value) -> Seat:
        return Seat(lane // 16, lane % 16, lane % 16, lane // 16 * 4, lane % 16)

    @staticmethod
    def _mfma(shape: str, a: Value, b: Value, sums: Value) -> Value:
        no_broadcasts = [a.code.constant(0, "i32")] * 3
        return a.code.intrinsic(f"amdgcn.mfma.i32.{shape}", "i32", 4, a, b, sums, *no_broadcasts)


class Cdna2Mfma(_Mfma):
    def multiply(self, isa: GpuIsa, rows: list[list[Value]], x: list[Value], start: Value) -> list[Value]:
        half = self._mfma("16x16x16i8", rows[0][0], x[0], start.splat(4))
        return self._mfma("16x16x16i8", rows[0][1], x[1], half).scalars()


class Cdna3Mfma(_Mfma):
    def multiply(self, isa: GpuIsa, rows: list[list[Value]], x: list[Value], start: Value) -> list[Value]:
        a, b = (
            start.code.emit(f"llvm.bitcast {vector_of(each).name} : vector<2xi32> to i64", "i64")
            for each in (rows[0], x)
        )
        return self._mfma("16x16x32.i8", a, b, start.splat(4)).scalars()
