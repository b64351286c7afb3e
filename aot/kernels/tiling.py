"""How a Linear's kernels share out their rows among workgroups.

A dense Linear has a row for each token. Stacked experts have one for each choice of a token, sorted by expert: the
routes are `experts`, with each row's, and `starts`, with each expert's first row. Rows that pruning skips come last,
as if of one more expert, and nothing is computed for them.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from aot.kernels.delta_buffer import Matrix
from aot.kernels.dispatch import Dim, Kernel
from aot.kernels.vectors import Buffer, Value
from aot.quant.formats import Format


def is_single_token(rows: Dim, experts: int) -> bool:
    """Return whether the rows are one token's, so that no weight serves two of them."""
    return isinstance(rows, int) if experts else rows == 1


class RowTiling:
    """Gives each workgroup its rows. With a `count` of experts, it declares the routes as operands."""

    def __init__(self, kernel: Kernel, rows: Dim, count: int) -> None:
        self._kernel, self._rows, self._count = kernel, rows, count
        if count:
            self._experts, self._starts = kernel.input("i32", rows), kernel.input("i32", count + 1)

    def row_with(self, buffer: Buffer, size: int) -> tuple[Value, Buffer]:
        """Give each row a workgroup. Return this one's row, and its `expert_slice` of the buffer."""
        row = self._kernel.workgroup_per_row(self._rows)
        if self._count:
            self._expert = self._experts.load(row).to("index").min(self._count - 1)
        return row, self.expert_slice(buffer, size)

    def workgroup(self, columns: int, rows_each: int) -> tuple[Value, Value, Value]:
        """Do as `Kernel.workgroup`. With experts, a workgroup's rows are of one, and there may be none."""
        kernel, count = self._kernel, self._count
        if not count:
            return kernel.workgroup(columns, self._rows, rows_each)
        if is_single_token(self._rows, count):
            column, first, last = kernel.workgroup(columns, self._rows)
            expert = self._experts.load(first).to("index")
            last = expert.below(count).select(last, first)
        else:
            column, place, _ = kernel.workgroup(columns, self._rows, rows_each, spare_rows=count)
            expert = self._expert_at(place, rows_each)
            start, end = (self._starts.load(at).to("index") for at in (expert, expert + 1))
            first = start + place - self._first_place(expert, rows_each)
            last = (first + rows_each).min(end)
            first = first.min(last)
        self._expert = expert.min(count - 1)
        self._has_rows = first.below(last)
        return column, first, last

    def _first_place(self, expert: Value, rows_each: int) -> Value:
        """Return where an expert's workgroups start in the grid. Each one before it has a spare, for its odd rows."""
        return (expert + self._starts.load(expert).to("index") // rows_each) * rows_each

    def _expert_at(self, place: Value, rows_each: int) -> Value:
        """Find whose workgroups a place is among, by bisection."""
        expert = self._kernel.index(0)
        for bit in reversed(range((self._count - 1).bit_length())):
            later = (expert + 2**bit).min(self._count - 1)
            expert = place.below(self._first_place(later, rows_each)).select(expert, later)
        return expert

    def expert_slice(self, buffer: Buffer, size: int) -> Buffer:
        """Return this workgroup's part of an array that has `size` items for each expert."""
        return buffer.after(self._expert * size) if self._count else buffer

    def if_has_rows(self) -> AbstractContextManager[object]:
        """Return a branch to put around all code that reads weights."""
        return self._kernel.when(self._has_rows) if self._count else nullcontext()

    def matrices(self, formats: Sequence[Format], stacked: Matrix, *steps: int) -> Iterator[tuple[Matrix, Format]]:
        """Yield the expert's matrix in each of the formats. The loop's body runs only for the one that it has.

        It declares the directory as an operand.
        `steps` are the items of `stacked` that one more vector in each block, and one more row of scales, come to.
        """
        directory = self._kernel.input("i32", self._count, 3)
        number, vectors, scale_rows = (self.expert_slice(directory, 3).load(i).to("index") for i in range(3))
        weight, scales = stacked
        matrix = weight.after(vectors * steps[0]), scales and scales.after(scale_rows * steps[1])
        for at, fmt in enumerate(formats):
            with self._kernel.when(self._has_rows & number.equals(at)):
                yield matrix, fmt
