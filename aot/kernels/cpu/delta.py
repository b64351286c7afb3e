"""What a tenant adds to a Linear on a CPU: the product with its signs, and with its low-rank pair.

Signs are never unpacked. Four inputs have 16 signed sums, so each token gets a table of those, and a byte shuffle
looks up four signs of each of 16 rows at once. A group's eight tables are scaled so that all its lookups add up within
int8. That leaves an error of 3% of the delta's product; each further plane of tables holds what the last rounded away,
and divides the error by 30.
"""

from collections.abc import Sequence
from functools import cache

from aot.formats import Format
from aot.kernels.arena import REDUCED_WIDTH, Arena
from aot.kernels.cpu.activations import ROWS_PER_WORKGROUP, nearest
from aot.kernels.cpu.isa import Isa
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.vectors import Buffer, Value, total
from runtime.layout import GROUP, STRIP, Field

PLANES = {"int4": 1, "int8": 2, "f16": 3, "f32": 4}  # So that a delta is rounded less than the base is.
BLOCK = STRIP * GROUP // 8  # Bytes of signs, and of the tables for either nibble of them.
_LARGEST = 127 - 4  # Each of eight entries may be rounded up by a half.
_RADIX = 30


@cache
def prepare(form: Format, tokens: Dim, groups: int) -> Function:
    """`(x, tenants, arena) -> tables, their scales, x reduced by DOWN`. A token gets only what its tenant needs."""
    kernel, planes, width = Kernel(), PLANES[form.name], groups * GROUP
    x, arena = kernel.input("f32", tokens, width), Arena(kernel, tokens, ("f32", 0))
    tables, scales = kernel.output("i8", tokens, groups, planes, 2, BLOCK), kernel.output("f32", tokens, groups)
    reduced = kernel.output("f32", tokens, REDUCED_WIDTH)
    _, first, last = kernel.workgroup(1, tokens, ROWS_PER_WORKGROUP)
    with kernel.loop(first, last) as each:
        token = each.index
        with kernel.loop(0, arena.has(token, Field.SIGNS) * groups) as group:
            number = token * groups + group.index
            scales.store(number, _store_tables(tables.after(number * (planes * 2 * BLOCK)), x, number * GROUP, planes))
        with kernel.loop(0, arena.field(token, Field.RANK), STRIP) as row:
            down = arena.array(token, Field.DOWN).after(row.index * width)
            reduced.store(
                token * REDUCED_WIDTH + row.index, _product(down, x.after(token * width), kernel.index(width))
            )
    return kernel.finish("prepare_delta")


def _store_tables(tables: Buffer, x: Buffer, start: Value, planes: int) -> Value:
    """Gives their scale."""
    code, scale = x.code, (x.load(start, GROUP).apply("math.absf").sum() * (1 / _LARGEST)).max(1e-30)
    signs = [code.table([(code_ >> bit & 1) * 2.0 - 1 for code_ in range(16)], "f32") for bit in range(4)]
    factor = scale.like(1) / scale
    with code.loop(0, GROUP // 4) as table:
        entries = total([sign * x.load(start + table.index * 4 + bit) for bit, sign in enumerate(signs)]) * factor
        for plane in range(planes):
            digits = nearest(entries)
            tables.store((table.index % 2 + 2 * plane) * BLOCK + table.index // 2 * 16, digits.to("i8"))
            entries = (entries - digits.to("f32")) * _RADIX
    return scale


def _product(strip: Buffer, x: Buffer, count: Value) -> Value:
    """Of an f32 strip `[count, STRIP]`. Four sums run side by side, since each waits for its last."""
    with x.code.loop(0, count, 4, [x.code.constant(0, "f32", STRIP)] * 4) as loop:
        places = [loop.index + i for i in range(4)]
        loop.carried = [
            strip.load(at * STRIP, STRIP).fma(x.load(at), part) for at, part in zip(places, loop.carried, strict=True)
        ]
    return total(loop.carried)


class Delta:
    """A matmul's part. Declares the operands `tenants, arena`, and then the results of `prepare`."""

    def __init__(self, kernel: Kernel, isa: Isa, form: Format, tokens: Dim, groups: int, most_tokens: int) -> None:
        self._kernel, self._dot, self._groups, self._planes = kernel, isa.dot(form), groups, PLANES[form.name]
        self._register = isa.lanes * 4
        self.arena = Arena(kernel, tokens, ("f32", 0), ("i8", 0))
        self._tables = kernel.input("i8", tokens, groups, self._planes, 2, BLOCK)
        self._scales, self._reduced = kernel.input("f32", tokens, groups), kernel.input("f32", tokens, REDUCED_WIDTH)
        self._sums, self._most_tokens = kernel.scratch("f32", most_tokens, STRIP), most_tokens

    def multiply(self, strip: Value, first: Value, last: Value) -> None:
        """For `sums` to give."""
        kernel, arena = self._kernel, self.arena
        with kernel.loop(first, last) as each:
            token = each.index
            rank = arena.field(token, Field.RANK)
            up = arena.array(token, Field.UP).after(strip * rank * STRIP)
            low_rank = _product(up, self._reduced.after(token * REDUCED_WIDTH), rank)
            with kernel.loop(0, arena.has(token, Field.SIGNS), carry=[low_rank]) as signed:
                scales = arena.array(token, Field.SIGN_SCALES).load(strip * STRIP, STRIP)
                signed.carried = [self._with_signs(token, strip).fma(scales, low_rank)]
            self._sums.store(token % self._most_tokens * STRIP, signed.carried[0])

    def sums(self, token: Value, row: Value, count: int) -> Value:
        return self._sums.load(token % self._most_tokens * STRIP + row % STRIP, count)

    def next_signs(self, tokens: Sequence[Value], strip: Value) -> list[Buffer]:
        """To prefetch. The base's product is bound by arithmetic and this one by memory, so together they hide each."""
        start = (strip + 1) * (self._groups * BLOCK)
        return [self._signs(token).after(self.arena.has(token, Field.SIGNS) * start) for token in tokens]

    def _signs(self, token: Value) -> Buffer:
        return self.arena.array(token, Field.SIGNS, ("i8", 0))

    def _with_signs(self, token: Value, strip: Value) -> Value:
        kernel, size = self._kernel, self._register
        signs = self._signs(token).after(strip * (self._groups * BLOCK))
        with kernel.loop(0, self._groups, carry=[kernel.constant(0, "f32", STRIP)] * self._planes) as group:
            number = token * self._groups + group.index
            nibbles = {
                at: self._dot.nibbles(signs.load(group.index * BLOCK + at, size)) for at in range(0, BLOCK, size)
            }
            for plane in range(self._planes):
                tables = self._tables.after((number * self._planes + plane) * (2 * BLOCK))
                found = [
                    self._dot.look_up(tables.load(half * BLOCK + at, size), codes)
                    for at, pair in nibbles.items()
                    for half, codes in enumerate(pair)
                ]
                digits = total(total(found).split(size // STRIP)).to("i32").to("f32")
                group.carried[plane] = digits.fma(self._scales.load(number), group.carried[plane])
        return total([sums * _RADIX**-plane for plane, sums in enumerate(group.carried)])
