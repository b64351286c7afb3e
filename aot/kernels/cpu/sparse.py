"""The CPU product on panels. One token reads only the weights of its surviving inputs; several share all of them.

A pruned input is a zero, which changes no sum, so both kernels give a token the same bits.
"""

from collections.abc import Callable
from functools import cache
from itertools import product

from aot.kernels.cpu import blocks
from aot.kernels.cpu.activations import prepared_type, record_words
from aot.kernels.cpu.isa import Isa, Values
from aot.kernels.cpu.matmul import TOKENS_PER_WORKGROUP
from aot.kernels.dispatch import Function, Kernel
from aot.kernels.sparse import SparseSpec, find_panel, split_groups
from aot.kernels.tiling import RowTiling
from aot.kernels.vectors import Buffer, Index, Value
from aot.quant.formats import WORDS
from aot.quant.panels import LINE
from runtime.format.layout import BLOCK_ROWS, GROUP

Read = Callable[[int], list[Value]]  # From the number of four survivors to their weights in a column.

_LINES_AHEAD = 2  # In each surviving input's run.
_SCALES_AHEAD = 512
_LIST = 2 * GROUP  # A group's survivors, and room for the padding after them.
_REGISTERS_OF_SUMS = 8
_MANY_TOKENS = 8
_GROUPS_AT_ONCE = 4  # For many tokens. Unpacked, a line of them is 16 KB.


@cache
def multiply(isa: Isa, spec: SparseSpec) -> Function:
    """`(prepared x for each part, weight, then any of scales and routes) -> sums [tokens, splits, rows]`."""
    writer = _OneToken(isa, spec) if isinstance(spec.tokens, int) else _ManyTokens(isa, spec)
    with writer.tiling.if_has_rows():
        writer.write()
    return writer.kernel.finish(f"sparse_{spec.panels.fmt.name}")


class _CpuSparseMatmul:
    """Declares the operands. A workgroup takes one split of one panel's inputs, and adds up in the result itself."""

    def __init__(self, isa: Isa, spec: SparseSpec) -> None:
        panels, tokens = spec.panels, spec.tokens
        self.kernel = kernel = Kernel()
        self.isa, self.panels, self.fmt, self.dot = isa, panels, panels.fmt, isa.dot(panels.fmt)
        groups, count = len(panels.parts) * panels.groups, len(panels.panels)
        matrices, numbers = spec.experts or 1, panels.scale_rows * panels.rows
        self.x = kernel.input(*prepared_type(self.dot, tokens, groups))
        weight = kernel.input("i8" if self.fmt.quantized else self.fmt.name, matrices * panels.items)
        scales = kernel.input("f16", matrices * numbers) if self.fmt.quantized else None
        self.tiling = tiling = RowTiling(kernel, tokens, spec.experts)
        sums = kernel.output("f32", tokens, panels.num_splits, panels.rows)
        share, self.first, self.last = tiling.workgroup(count * panels.num_splits, TOKENS_PER_WORKGROUP)
        weight = tiling.expert_slice(weight, panels.items)
        scales = scales and tiling.expert_slice(scales, numbers)
        self.part, first_line, self.lines = find_panel(panels, list(range(count)), share // panels.num_splits)
        self.split = share % panels.num_splits
        self.rows, self.run = self.lines * panels.line_rows, self.lines * panels.line_items
        self.weight = weight.after(first_line * (panels.width * panels.line_items))
        self.scales = scales and scales.after(first_line * (panels.scale_rows * panels.line_rows))
        self._all_sums = sums.after(first_line * panels.line_rows)

    def begin(self, place: Value, first_row: Index, end_row: Value) -> None:
        """Add to the sums in this split's place from now on, and clear these rows of them."""
        kernel, self._place = self.kernel, place
        with kernel.loop(self.first, self.last) as token, kernel.loop(first_row, end_row, BLOCK_ROWS) as row:
            self.sums(token.index).store(row.index, kernel.constant(0, "f32", BLOCK_ROWS))

    def sums(self, token: Value, place: Index | None = None) -> Buffer:
        place = self._place if place is None else place
        return self._all_sums.after((token * self.panels.num_splits + place) * self.panels.rows)

    def number(self, token: Value, group: Value) -> Value:
        """Return the index of a token's group in `x`."""
        return (token * len(self.panels.parts) + self.part) * self.panels.groups + group

    def scales_of(self, group: Value, row: Value) -> list[Buffer]:
        """Return a group's scales from this row on, and then any zeros."""
        assert self.scales
        count = self.fmt.num_qparams
        return [self.scales.after((group * count + i) * self.rows + row) for i in range(count)]

    def unpacked(self, registers: Values) -> list[Value]:
        """Turn a register of each of four inputs into a weight vector for each of a line's row blocks."""
        a, b, c, d = registers
        pairs = zip(_interleaved(a, b, 1), _interleaved(c, d, 1), strict=True)
        vectors = [self.dot.unpack([each]) for low, high in pairs for each in _interleaved(low, high, 2)]
        return [each for nibble in zip(*vectors, strict=True) for each in nibble]


def _interleaved(a: Value, b: Value, size: int) -> list[Value]:
    """Take runs of `size` bytes from each in turn: of the low half of every 16 bytes, and of the high half."""

    def source(byte: int, half: int) -> int:
        run, offset = divmod(byte % 16, size)
        return run % 2 * a.lanes + byte // 16 * 16 + half * 8 + run // 2 * size + offset

    return [a.shuffle([source(byte, half) for byte in range(a.lanes)], b) for half in (0, 1)]


class _OneToken(_CpuSparseMatmul):
    """Lists a group's surviving inputs, and then reads their runs side by side, four inputs to a dot product.

    Two groups' lists are kept, so that the next one's first lines can be prefetched.
    """

    def __init__(self, isa: Isa, spec: SparseSpec) -> None:
        super().__init__(isa, spec)
        kernel, element = self.kernel, "i8" if self.fmt.quantized else "f32"
        self._inputs = kernel.alias(self.x, (element, 0))
        self._places, self._values = kernel.scratch("i32", 2, _LIST), kernel.scratch(element, 2, _LIST)
        self._records = kernel.scratch("i32", 2, _LIST)

    def write(self) -> None:
        start, end = split_groups(self.panels, self.split)
        self.begin(self.split, 0, self.rows)
        with self.kernel.loop(start, end + 1, carry=[self.kernel.index(0)]) as group:
            count = self._list(group.index.min(end - 1), group.index % 2 * _LIST)
            with self.kernel.when(start.below(group.index)):
                self._multiply(group.index - 1, group.carried[0], count)
            group.carried = [count]

    def _list(self, group: Value, at: Value) -> Value:
        """List a group's surviving inputs, and return their count. After them come zeros, with the last one's place."""
        kernel, places, values = self.kernel, self._places.after(at), self._values.after(at)
        words = record_words(self.dot) if self.scales else GROUP
        inputs = self._inputs.after(self.number(self.first, group) * words * (4 if self.scales else 1))
        count = kernel.index(0)
        for first in range(0, GROUP, BLOCK_ROWS):
            kept, numbers = inputs.load(first, BLOCK_ROWS), kernel.table(range(first, first + BLOCK_ROWS), "i32")
            mask = kept.is_not_zero()
            if self.scales:  # Few processors compress in one instruction, so a byte travels with its number.
                both = (numbers * 256 + (kept.to("i32") & 255)).compress(mask)
                kept, numbers = both.to("i8"), both >> 8
            else:
                kept, numbers = kept.compress(mask), numbers.compress(mask)
            places.store(count, (numbers + (group * GROUP).to("i32")) * self.run.to("i32"))
            values.store(count, kept)
            count += mask.count()
        last = count.is_not_zero().select(places.load((count - 1).max(0)), 0)
        places.store(count, last.splat(GROUP))
        values.store(count, kernel.constant(0, values.element, GROUP))
        if self.scales:
            kept = values.load(0, GROUP)
            self._records.store(at, kept.view("i32"))
            for j, word in enumerate(self.dot.corrections(kept.to("i32")), WORDS + 1):
                self._records.store(at + j, word)
        return count

    def _multiply(self, group: Value, count: Value, next_count: Value) -> None:
        """Multiply by a group's listed inputs, a column at a time: a register of a line, or a whole line of floats."""
        kernel, at = self.kernel, group % 2 * _LIST
        shares = BLOCK_ROWS // self.isa.lanes if self.scales else 1
        ahead = _LINES_AHEAD * self.panels.line_items
        with kernel.loop(0, self.lines) as line, kernel.loop(0, shares) as share:
            start = line.index * self.panels.line_items
            is_same_group = (start + ahead).below(self.run)
            coming = self._places.after(is_same_group.select(at, at.like(_LIST) - at) + share.index * (4 // shares))
            later = self.weight.pointer(is_same_group.select(start + ahead, start + ahead - self.run))
            column = self.weight.pointer(start + share.index * (LINE // shares))
            size = self.panels.line_items // shares

            def prefetch(first: Index) -> None:
                for i in range(4 // shares):
                    later.prefetch(coming.load(first + i))

            def read(word: int) -> list[Value]:
                prefetch(4 * word)
                return [column.load(self._places.load(at + (4 * word + i)), size) for i in range(4)]

            with kernel.loop((count + 3) // 4 * 4, is_same_group.select(count, next_count), 4) as extra:
                prefetch(extra.index)
            row = line.index * self.panels.line_rows + share.index * self.isa.lanes
            (self._add_quantized if self.scales else self._add_floats)(group, count, row, read)

    def _add_quantized(self, group: Value, count: Value, row: Value, read: Read) -> None:
        kernel, dot, lanes, row_blocks = self.kernel, self.dot, self.isa.lanes, self.panels.line_rows // BLOCK_ROWS
        scales, sums = self.scales_of(group, row), self.sums(self.first).after(row)
        for stored, offset in product(scales, range(0, self.panels.line_rows, LINE // 2)):
            stored.prefetch(_SCALES_AHEAD + offset)

        def record(j: int) -> Value:
            return self._records.load(group % 2 * _LIST + j).splat(lanes)

        exact = [kernel.constant(0, "i32", lanes)] * row_blocks
        for run, first in enumerate(range(0, WORDS, dot.run)):
            with kernel.when(count.like(4 * first).below(count), exact) as outer:
                parts = [dot.begin(record, run)] * row_blocks
                for j in range(first, first + dot.run):
                    with kernel.when(count.like(4 * j).below(count), parts) as inner:
                        pairs = zip(parts, self.unpacked(read(j)), strict=True)
                        word = record(j).view("i8")
                        inner.carried = [dot.add(part, weight, word) for part, weight in pairs]
                    parts = inner.carried
                outer.carried = [whole + dot.widen(part) for whole, part in zip(exact, parts, strict=True)]
            exact = outer.carried
        factors = blocks.load_factors(dot, blocks.record(dot, self.x, self.number(self.first, group), lanes))
        for at, each in zip(range(0, self.panels.line_rows, BLOCK_ROWS), exact, strict=True):
            numbers = [stored.load(at, lanes).to("f32") for stored in scales]
            sums.store(at, blocks.add_scaled(dot, each, numbers, factors, sums.load(at, lanes)))

    def _add_floats(self, group: Value, count: Value, row: Value, read: Read) -> None:
        kernel, rows, sums = self.kernel, self.panels.line_rows, self.sums(self.first)
        part = kernel.constant(0, "f32", rows)
        for j in range(WORDS):
            with kernel.when(count.like(4 * j).below(count), [part]) as inner:
                for i, weights in enumerate(read(j), 4 * j):
                    value = self._values.load(group % 2 * _LIST + i)
                    inner.carried = [weights.to("f32").fma(value, inner.carried[0])]
            (part,) = inner.carried
        sums.store(row, sums.load(row, rows) + part)


class _ManyTokens(_CpuSparseMatmul):
    """Turns a line of a group at a time into the dense matmul's blocks, once for all tokens.

    That prefetches a later line of half the inputs, and the products prefetch the rest, so that memory is never idle.
    Many tokens' sums outgrow the nearest cache, so they take several groups between loading and storing them.
    """

    def __init__(self, isa: Isa, spec: SparseSpec) -> None:
        super().__init__(isa, spec)
        line_rows, self._folds = spec.panels.line_rows, spec.folds(self.kernel)
        self._span = min(2 * isa.lanes, line_rows)  # Rows that share each load of an activation.
        largest = _REGISTERS_OF_SUMS * isa.lanes // self._span
        self._tiles = [largest >> shift for shift in range(largest.bit_length())]
        self._blocks = self.kernel.scratch("i8" if self.scales else "f32", _GROUPS_AT_ONCE, GROUP, line_rows)

    def write(self) -> None:
        """If it `folds`, workgroups share a panel's lines in place of its inputs, and each adds every split."""
        kernel, count, own, folds = self.kernel, self.panels.num_splits, self.split, self._folds
        lines = folds.select(self.lines * own // count, 0), folds.select(self.lines * (own + 1) // count, self.lines)
        first_row, end_row = (each * self.panels.line_rows for each in lines)
        with kernel.loop(folds.select(own.like(0), own), folds.select(own.like(count), own + 1)) as split:
            self.begin(folds.select(split.index.min(1), own), first_row, end_row)
            self._add_split(split.index, *lines)
            with (
                kernel.when(folds & split.index.is_not_zero()),
                kernel.loop(self.first, self.last) as token,
                kernel.loop(first_row, end_row, BLOCK_ROWS) as row,
            ):
                whole, part = self.sums(token.index, 0), self.sums(token.index)
                whole.store(row.index, whole.load(row.index, BLOCK_ROWS) + part.load(row.index, BLOCK_ROWS))

    def _add_split(self, split: Value, first_line: Value, end_line: Value) -> None:
        kernel, items, (start, end) = self.kernel, self.panels.line_items, split_groups(self.panels, split)
        step = (self.last - self.first).below(_MANY_TOKENS).select(kernel.index(1), _GROUPS_AT_ONCE)
        with kernel.loop(start, end, step) as group, kernel.loop(first_line, end_line) as line:
            count, first = (end - group.index).min(step), self.first
            ahead = line.index + (end_line - first_line).min(_LINES_AHEAD)
            weight = self.weight.after(group.index * GROUP * self.run)
            wrapped = (ahead - end_line + first_line) * items + step * GROUP * self.run
            coming = weight.after(ahead.below(end_line).select(ahead * items, wrapped))
            self._unpack(weight.after(line.index * items), coming, count)
            for tile in self._tiles:
                stop = self.last - (self.last - first) % tile
                with kernel.loop(first, stop, tile) as token, kernel.loop(0, self.panels.line_rows, self._span) as row:
                    tokens = [token.index + i for i in range(tile)]
                    self._multiply(group.index, count, line.index, row.index, tokens, coming)
                first = stop

    def _unpack(self, line: Buffer, coming: Buffer, count: Value) -> None:
        kernel, size, register = self.kernel, GROUP * BLOCK_ROWS, self.isa.lanes * 4
        with kernel.loop(0, count) as group, kernel.loop(0, GROUP, 4) as first:
            places = [(group.index * GROUP + first.index + i) * self.run for i in range(4)]
            blocks = self._blocks.after(group.index * (GROUP * self.panels.line_rows) + first.index * BLOCK_ROWS)
            for i in range(2):
                coming.prefetch((group.index * GROUP + first.index // 2 + i) * self.run)
            if self.scales:
                with kernel.loop(0, LINE, register) as byte:
                    registers = [line.load(at + byte.index, register) for at in places]
                    for row_block, each in enumerate(self.unpacked(registers)):
                        blocks.store(byte.index + row_block * size, each)
            else:
                for (i, at), row in product(enumerate(places), range(0, self.panels.line_rows, BLOCK_ROWS)):
                    blocks.store(row * GROUP + i * BLOCK_ROWS, line.load(at + row, BLOCK_ROWS).to("f32"))

    def _multiply(self, group: Value, count: Value, line: Value, row: Value, tokens: Values, coming: Buffer) -> None:
        kernel, lanes, line_rows = self.kernel, self.isa.lanes, self.panels.line_rows
        rows = [kernel.index(each) for each in range(0, self._span, lanes)]
        first_row = line * line_rows + row
        sums = [self.sums(token).after(first_row + each) for token in tokens for each in rows]
        with kernel.loop(0, count, carry=[each.load(0, lanes) for each in sums]) as each:
            inputs = [self.number(token, group + each.index) for token in tokens]
            share = GROUP // 2 * self._span // line_rows
            for i in range(share):
                coming.prefetch((each.index * GROUP + row // self._span * share + (GROUP // 2 + i)) * self.run)
            block = self._blocks.after((each.index * line_rows + row - row % BLOCK_ROWS) * GROUP)
            size = 4 if self.scales else 1
            places = [at // BLOCK_ROWS * (GROUP * BLOCK_ROWS) + (at + row) % BLOCK_ROWS * size for at in rows]
            if self.scales:
                scales = self.scales_of(group + each.index, first_row)
                for numbers in scales:
                    numbers.prefetch(count * self.fmt.num_qparams * self.rows)
                weights = [_LazyLoads(block.after(at), lanes * 4) for at in places]
                each.carried = blocks.add_quantized(
                    self.kernel, self.dot, weights, scales, group + each.index, rows, self.x, inputs, each.carried
                )
            else:
                each.carried = blocks.add_float(block, places, self.x, inputs, each.carried)
        for place, value in zip(sums, each.carried, strict=True):
            place.store(0, value)


class _LazyLoads(dict[int, Value]):
    """A block's vectors. Each is loaded where it is first used, since pinned sums keep LLVM from moving it there."""

    def __init__(self, block: Buffer, size: int) -> None:
        self._block, self._size = block, size

    def __missing__(self, word: int) -> Value:
        return self.setdefault(word, self._block.load(word * LINE, self._size))
