"""The CPU product on panels. One token reads only the weights of its surviving inputs; several share all of them.

A pruned input is a zero, which changes no sum, so both kernels give a token the same bits.
"""

from collections.abc import Callable, Sequence
from functools import cache

from aot.kernels.cpu import blocks
from aot.kernels.cpu.activations import record_words
from aot.kernels.cpu.isa import WORDS, Isa
from aot.kernels.cpu.matmul import TOKENS_PER_WORKGROUP
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.sparse import find_panel, stretch_groups
from aot.kernels.vectors import Buffer, Value
from aot.panels import LINE, Panels
from runtime.layout import GROUP, STRIP

Read = Callable[[int], list[Value]]  # From the number of four survivors to where their weights are, in this column.

_LINES_AHEAD = 2  # In each surviving input's run.
_SCALES_AHEAD = 512
_LIST = 2 * GROUP  # A group's survivors, and room for the padding after them.
_GROUPS_AT_ONCE = 4  # Unpacked, a line of them is 16 KB.


@cache
def multiply(isa: Isa, panels: Panels, tokens: Dim) -> Function:
    """`(prepared x for each part, weight, scales if any) -> sums [tokens, stretches, rows]`."""
    product = (_Skipping if tokens == 1 else _Sharing)(isa, panels, tokens)
    product.write()
    return product.kernel.finish(f"sparse_{panels.form.name}")


class _Product:
    """A workgroup takes one stretch of one panel. Its sums stay in the result, and grow there."""

    def __init__(self, isa: Isa, panels: Panels, tokens: Dim) -> None:
        self.kernel = kernel = Kernel()
        self.isa, self.panels, self.form, self.dot = isa, panels, panels.form, isa.dot(panels.form)
        is_quantized, count = self.form.quantized, len(panels.panels)
        self.group_words = record_words(self.dot) if is_quantized else GROUP
        groups = len(panels.parts) * panels.groups
        self.x = (
            kernel.input("i32", tokens, groups, self.group_words)
            if is_quantized
            else kernel.input("f32", tokens, groups * GROUP)
        )
        weight = kernel.input("i8" if is_quantized else self.form.name, panels.items)
        scales = kernel.input("f16", panels.groups * panels.rows) if is_quantized else None
        sums = kernel.output("f32", tokens, panels.stretches, panels.rows)
        share, self.first, self.last = kernel.workgroup(count * panels.stretches, tokens, TOKENS_PER_WORKGROUP)
        self.part, first_line, self.lines = find_panel(panels, list(range(count)), share // panels.stretches)
        self.start, self.end = stretch_groups(panels, stretch := share % panels.stretches)
        self.rows, self.run = self.lines * panels.line_rows, self.lines * panels.line_items
        self.weight = weight.after(first_line * (panels.width * panels.line_items))
        self.scales = scales and scales.after(first_line * (panels.groups * panels.line_rows))
        self._sums = sums.after(stretch * panels.rows + first_line * panels.line_rows)
        with kernel.loop(self.first, self.last) as token, kernel.loop(0, self.rows, STRIP) as row:
            self.sums(token.index).store(row.index, kernel.constant(0, "f32", STRIP))

    def write(self) -> None:
        raise NotImplementedError

    def sums(self, token: Value) -> Buffer:
        return self._sums.after(token * (self.panels.stretches * self.panels.rows))

    def number(self, token: Value, group: Value) -> Value:
        """Of a token's group in `x`."""
        return (token * len(self.panels.parts) + self.part) * self.panels.groups + group

    def unpacked(self, places: Sequence[Value]) -> list[Value]:
        """From a register of each of four inputs, a weight vector for each of a line's strips."""
        a, b, c, d = (self.weight.load(at, self.isa.lanes * 4) for at in places)
        pairs = zip(_interleaved(a, b, 1), _interleaved(c, d, 1), strict=True)
        vectors = [self.dot.unpack(each) for low, high in pairs for each in _interleaved(low, high, 2)]
        return [each for nibble in zip(*vectors, strict=True) for each in nibble]


def _interleaved(a: Value, b: Value, size: int) -> list[Value]:
    """Runs of `size` bytes from each in turn: of the low half of every 16 bytes, and of the high half."""

    def source(byte: int, half: int) -> int:
        run, offset = divmod(byte % 16, size)
        return run % 2 * a.lanes + byte // 16 * 16 + half * 8 + run // 2 * size + offset

    return [a.shuffle([source(byte, half) for byte in range(a.lanes)], b) for half in (0, 1)]


class _Skipping(_Product):
    """A group's survivors are listed, and their runs are then read side by side, four inputs to a dot product.

    Two groups' lists are kept, so that the next one's first lines can be prefetched.
    """

    def __init__(self, isa: Isa, panels: Panels, tokens: Dim) -> None:
        super().__init__(isa, panels, tokens)
        kernel, element = self.kernel, "i8" if self.form.quantized else "f32"
        self._inputs = kernel.alias(self.x, (element, 0))
        self._places, self._values = kernel.scratch("i32", 2, _LIST), kernel.scratch(element, 2, _LIST)
        self._records = kernel.scratch("i32", 2, _LIST)

    def write(self) -> None:
        with self.kernel.loop(self.start, self.end + 1, carry=[self.kernel.index(0)]) as group:
            count = self._list(group.index.min(self.end - 1), group.index % 2 * _LIST)
            with self.kernel.when(self.start.below(group.index)):
                self._multiply(group.index - 1, group.carried[0])
            group.carried = [count]

    def _list(self, group: Value, at: Value) -> Value:
        """Gives how many survive. After them come zeros, with the last one's place."""
        kernel, places, values = self.kernel, self._places.after(at), self._values.after(at)
        inputs = self._inputs.after(self.number(self.first, group) * self.group_words * (4 if self.scales else 1))
        with kernel.loop(0, GROUP, 8, [kernel.index(0)]) as piece:
            for j in (piece.index + i for i in range(8)):
                (count,), value = piece.carried, inputs.load(j)
                places.store(count, ((group * GROUP + j) * self.run).to("i32"))
                values.store(count, value)
                piece.carried = [value.is_zero().select(count, count + 1)]
        (count,) = piece.carried
        places.store(count, places.load((count - 1).max(0)).splat(GROUP))
        values.store(count, kernel.constant(0, values.element, GROUP))
        if self.scales:
            kept = values.load(0, GROUP)
            self._records.store(at, kept.view("i32"))
            for j, word in enumerate(self.dot.corrections(kept.to("i32")), WORDS + 1):
                self._records.store(at + j, word)
        return count

    def _multiply(self, group: Value, count: Value) -> None:
        """A column is a register's worth of a line, or a whole line of floats."""
        kernel, at = self.kernel, group % 2 * _LIST
        shares, ahead = STRIP // self.isa.lanes if self.scales else 1, _LINES_AHEAD * self.panels.line_items
        with kernel.loop(0, self.lines) as line, kernel.loop(0, shares) as share:
            start = line.index * self.panels.line_items
            is_own = (start + ahead).below(self.run)
            coming = self._places.after(is_own.select(at, at.like(_LIST) - at) + share.index * (4 // shares))
            later = self.weight.after(is_own.select(start + ahead, start + ahead - self.run))

            def read(word: int) -> list[Value]:
                for i in range(4 // shares):
                    later.prefetch(coming.load(4 * word + i).to("index"))
                column = start + share.index * (LINE // shares)
                return [self._places.load(at + (4 * word + i)).to("index") + column for i in range(4)]

            row = line.index * self.panels.line_rows + share.index * self.isa.lanes
            (self._add_quantized if self.scales else self._add_floats)(group, count, row, read)

    def _add_quantized(self, group: Value, count: Value, row: Value, read: Read) -> None:
        kernel, dot, lanes, strips = self.kernel, self.dot, self.isa.lanes, self.panels.line_rows // STRIP
        assert self.scales
        scales, sums = self.scales.after(group * self.rows + row), self.sums(self.first).after(row)
        for offset in range(0, self.panels.line_rows, LINE // 2):
            scales.prefetch(_SCALES_AHEAD + offset)

        def record(j: int) -> Value:
            return self._records.load(group % 2 * _LIST + j).splat(lanes)

        exact = [kernel.constant(0, "i32", lanes)] * strips
        for run, first in enumerate(range(0, WORDS, dot.run)):
            with kernel.when(count.like(4 * first).below(count), exact) as outer:
                parts = [dot.begin(record, run)] * strips
                for j in range(first, first + dot.run):
                    with kernel.when(count.like(4 * j).below(count), parts) as inner:
                        pairs, word = zip(parts, self.unpacked(read(j)), strict=True), record(j).view("i8")
                        inner.carried = [dot.add(part, weight, word) for part, weight in pairs]
                    parts = inner.carried
                outer.carried = [whole + dot.widen(part) for whole, part in zip(exact, parts, strict=True)]
            exact = outer.carried
        factor = self.x.load(self.number(self.first, group) * self.group_words + WORDS).splat(lanes).view("f32")
        for at, each in zip(range(0, self.panels.line_rows, STRIP), exact, strict=True):
            sums.store(at, blocks.add_scaled(each, scales.load(at, lanes), factor, sums.load(at, lanes)))

    def _add_floats(self, group: Value, count: Value, row: Value, read: Read) -> None:
        kernel, rows, sums = self.kernel, self.panels.line_rows, self.sums(self.first)
        part = kernel.constant(0, "f32", rows)
        for j in range(WORDS):
            with kernel.when(count.like(4 * j).below(count), [part]) as inner:
                for i, place in enumerate(read(j), 4 * j):
                    value = self._values.load(group % 2 * _LIST + i)
                    inner.carried = [self.weight.load(place, rows).to("f32").fma(value, inner.carried[0])]
            (part,) = inner.carried
        sums.store(row, sums.load(row, rows) + part)


class _Sharing(_Product):
    """A line of a few groups at a time is turned into the dense matmul's blocks, once for all tokens."""

    def __init__(self, isa: Isa, panels: Panels, tokens: Dim) -> None:
        super().__init__(isa, panels, tokens)
        self._strips, largest = (
            panels.line_rows // STRIP,
            self.dot.team if self.scales and self.dot.team > 1 else isa.tile,
        )
        self._tiles = [largest >> shift for shift in range(largest.bit_length())]
        self._blocks = self.kernel.scratch("i8" if self.scales else "f32", self._strips, _GROUPS_AT_ONCE, GROUP, STRIP)

    def write(self) -> None:
        kernel = self.kernel
        with kernel.loop(self.start, self.end, _GROUPS_AT_ONCE) as group, kernel.loop(0, self.lines) as line:
            count, first = (self.end - group.index).min(_GROUPS_AT_ONCE), self.first
            self._unpack(group.index, count, line.index)
            for tile in self._tiles:
                stop = self.last - (self.last - first) % tile
                with kernel.loop(first, stop, tile) as token, kernel.loop(0, self._strips) as strip:
                    self._multiply(group.index, count, line.index, strip.index, [token.index + i for i in range(tile)])
                first = stop

    def _unpack(self, group: Value, count: Value, line: Value) -> None:
        kernel, size = self.kernel, _GROUPS_AT_ONCE * GROUP * STRIP
        with kernel.loop(0, count * GROUP, 4) as word:
            places = [(group * GROUP + word.index + i) * self.run + line * self.panels.line_items for i in range(4)]
            blocks = self._blocks.after(word.index * STRIP)
            if self.scales:
                with kernel.loop(0, LINE, self.isa.lanes * 4) as byte:
                    for strip, weights in enumerate(self.unpacked([at + byte.index for at in places])):
                        blocks.store(byte.index + strip * size, weights)
            else:
                for i, place in enumerate(places):
                    for strip in range(self._strips):
                        blocks.store(strip * size + i * STRIP, self.weight.load(place + strip * STRIP, STRIP).to("f32"))

    def _multiply(self, group: Value, count: Value, line: Value, strip: Value, tokens: Sequence[Value]) -> None:
        kernel, lanes, first_row = self.kernel, self.isa.lanes, (line * self._strips + strip) * STRIP
        span = STRIP if len(tokens) == 1 or (self.scales and self.dot.team > 1) else lanes
        with kernel.loop(0, STRIP, span) as row:
            rows = [row.index + i for i in range(0, span, lanes)]
            sums = [self.sums(token).after(first_row + each) for token in tokens for each in rows]
            with kernel.loop(0, count, carry=[each.load(0, lanes) for each in sums]) as each:
                block, inputs = (
                    strip * _GROUPS_AT_ONCE + each.index,
                    [self.number(t, group + each.index) for t in tokens],
                )
                self._prefetch(group + _GROUPS_AT_ONCE, line * (self._strips * _GROUPS_AT_ONCE) + block)
                if self.scales:
                    scales = self.scales.after((group + each.index) * self.rows + first_row)
                    weights = [
                        [self._blocks.load(((block * WORDS + j) * STRIP + at) * 4, lanes * 4) for j in range(WORDS)]
                        for at in rows
                    ]
                    each.carried = blocks.add_quantized(self.dot, weights, scales, rows, self.x, inputs, each.carried)
                else:
                    each.carried = blocks.add_float(self._blocks, block, rows, self.x, inputs, each.carried)
            for place, value in zip(sums, each.carried, strict=True):
                place.store(0, value)

    def _prefetch(self, group: Value, block: Value) -> None:
        """A block's worth of the next groups, in the order of memory."""
        size = GROUP // self._strips * self.panels.line_items
        for offset in range(0, size, self.panels.line_items):
            self.weight.prefetch(group * GROUP * self.run + block * size + offset, is_near=False)
        if self.scales:
            self.scales.prefetch(group * self.rows + block * STRIP, is_near=False)
