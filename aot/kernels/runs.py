"""How a Linear's kernels share out their rows: those of tokens, or in a bank of experts, a run of rows for each expert.

A bank's rows are sorted by expert. `experts` has each row's, and `starts` each expert's first row. Rows that pruning
skips come last, as if of one more expert, and nothing is computed for them.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from aot.kernels.dispatch import Dim, Kernel
from aot.kernels.vectors import Buffer, Value
from aot.quant.formats import Format
from runtime.format.layout import STRIP


def held_shapes(form: Format, strips: int, groups: int, experts: int) -> tuple[tuple[Dim, ...], tuple[Dim, ...]]:
    """Of a matmul's weight and scales."""
    if experts:
        return ("items",), ("numbers",)
    return (strips, groups, *form.block_shape), (strips, form.scale_rows(groups), STRIP)


class Runs:
    """With a `count` of experts, it declares the operands `experts, starts`."""

    def __init__(self, kernel: Kernel, rows: Dim, count: int) -> None:
        self._kernel, self._rows, self._count = kernel, rows, count
        self.is_single = isinstance(rows, int) if count else rows == 1  # One token, so no weight serves two rows.
        if count:
            self._experts, self._starts = kernel.input("i32", rows), kernel.input("i32", count + 1)

    def row(self) -> Value:
        """Gives each row a workgroup."""
        _, row, _ = self._kernel.workgroup(1, self._rows)
        if self._count:
            self._expert = self._experts.load(row).to("index").min(self._count - 1)
        return row

    def workgroup(self, columns: int, rows_each: int) -> tuple[Value, Value, Value]:
        """As `Kernel.workgroup`. In a bank its rows are of one expert, and there may be none."""
        kernel, count = self._kernel, self._count
        if not count:
            return kernel.workgroup(columns, self._rows, rows_each)
        if self.is_single:
            column, first, last = kernel.workgroup(columns, self._rows)
            expert = self._experts.load(first).to("index")
            last = expert.below(count).select(last, first)
        else:
            column, place, _ = kernel.workgroup(columns, self._rows, rows_each, spare_rows=count)
            with kernel.loop(0, count, carry=[place, *[kernel.index(0)] * 3]) as each:
                (place, *found), start, end = each.carried, *map(self._start, (each.index, each.index + 1))
                own = (each.index, start + place, (start + place + rows_each).min(end))
                whole_tiles = (end - start + (rows_each - 1)) // rows_each * rows_each
                is_past = place.below(0)
                each.carried = [place - whole_tiles, *(is_past.select(a, b) for a, b in zip(found, own, strict=True))]
            _, expert, first, last = each.carried
            first = first.min(last)
        self._expert, self._has_rows = expert.min(count - 1), first.below(last)
        return column, first, last

    def _start(self, expert: Value) -> Value:
        return self._starts.load(expert).to("index")

    def own(self, buffer: Buffer, size: int) -> Buffer:
        """This workgroup's part of an array that has so many items for each expert."""
        return buffer.after(self._expert * size) if self._count else buffer

    def at_work(self) -> AbstractContextManager[object]:
        """Around all that reads weights."""
        return self._kernel.when(self._has_rows) if self._count else nullcontext()

    def matrices(
        self, forms: Sequence[Format], held: tuple[Buffer, Buffer | None], places: Buffer, steps: tuple[int, int]
    ) -> Iterator[tuple[Buffer, Buffer | None, Format]]:
        """The expert's matrix in each of a bank's formats. The loop's body runs only for the one that it has.

        `steps` are the items of `held` that one more vector in each block, and one more row of scales, come to.
        """
        number, vectors, scale_rows = (self.own(places, 3).load(i).to("index") for i in range(3))
        weight, scales = held[0].after(vectors * steps[0]), held[1] and held[1].after(scale_rows * steps[1])
        for at, form in enumerate(forms):
            with self._kernel.when(self._has_rows & number.equals(at)):
                yield weight, scales, form
