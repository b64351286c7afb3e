"""What a tenant adds to a Linear on a CPU: the product with its signs, and with its low-rank pair.

Signs are never unpacked. Four inputs have 16 signed sums, so each token gets a table of those, and a byte shuffle
looks up four signs of each of 16 rows at once. The tables of a span of groups share a scale, at which a group's even
pieces add up within a byte, as do its odd ones. That leaves an error of 2 to 3% of the delta's product. Each further
plane of tables holds what the last rounded away, and divides the error by 62.
"""

from collections.abc import Mapping, Sequence
from functools import cache

from aot.kernels.cpu.activations import ROWS_PER_WORKGROUP, round_to_i32
from aot.kernels.cpu.isa import Isa
from aot.kernels.delta_buffer import REDUCED_WIDTH, DeltaBufferView
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.vectors import Buffer, Value, joined, largest_divisor, total
from aot.quant.formats import Format
from runtime.format.layout import BLOCK_ROWS, GROUP, Field

BLOCK = BLOCK_ROWS * GROUP // 8  # Bytes of signs, and of the tables for either nibble of them.
ROW_BLOCKS = GROUP // BLOCK_ROWS  # So many share each load of a table. Rows are padded to a multiple of them.
_LONGEST_SPAN = 16
_LARGEST = 127 - 2  # Each of four entries may be rounded up by a half.
_OFFSET = 32  # Added to each entry, so that the sum of four is not negative.
_RADIX = 62


def _planes(fmt: Format) -> int:
    """Return enough planes of tables that a delta adds less error than the base's weights have."""
    return 1 if fmt.bits <= 4 else 2 if fmt.bits <= 16 else 4


@cache
def prepare(fmt: Format, tokens: Dim, groups: int) -> Function:
    """`(x, tenants, deltas) -> tables, their scales, x reduced by DOWN`. A token gets only what its tenant needs."""
    kernel, planes, width = Kernel(), _planes(fmt), groups * GROUP
    span = largest_divisor(groups, _LONGEST_SPAN)
    x = kernel.input("f32", tokens, width)
    deltas = DeltaBufferView(kernel, tokens, ("f32", 0))
    tables = kernel.output("i8", tokens, groups, planes, 2, BLOCK)
    scales = kernel.output("f32", tokens, groups // span)
    reduced = kernel.output("f32", tokens, REDUCED_WIDTH)
    _, first, last = kernel.workgroup(1, tokens, ROWS_PER_WORKGROUP)
    with kernel.loop(first, last) as each:
        token = each.index
        with kernel.loop(0, deltas.has(token, Field.SIGNS) * groups, span) as group:
            number = token * groups + group.index
            place = number // span
            inputs = x.after(number * GROUP)
            scale = _scale(inputs, span)
            scales.store(place, scale)
            _store_tables(tables.after(number * (planes * 2 * BLOCK)), inputs, scale, span, planes)
        with kernel.loop(0, deltas.field(token, Field.RANK), BLOCK_ROWS) as row:
            down = deltas.array(token, Field.DOWN).after(row.index * width)
            place = token * REDUCED_WIDTH + row.index
            reduced.store(place, _product(down, x.after(token * width), kernel.index(width)))
    return kernel.finish("prepare_delta")


def _scale(x: Buffer, groups: int) -> Value:
    with x.code.loop(0, groups * GROUP, GROUP, [x.code.constant(1e-30, "f32")]) as group:
        even, odd = total(x.load(group.index, GROUP).apply("math.absf").split(2)).split(2)
        group.carried = [group.carried[0].max(even.sum()).max(odd.sum())]
    return group.carried[0] * (1 / _LARGEST)


def _store_tables(tables: Buffer, x: Buffer, scale: Value, groups: int, planes: int) -> None:
    code, factor = x.code, scale.like(1) / scale
    signs = [code.table([(entry >> bit & 1) * 2.0 - 1 for entry in range(16)], "f32") * factor for bit in range(4)]
    with code.loop(0, groups) as group, code.loop(0, GROUP // 8) as piece:
        for half in (0, 1):
            terms = (x.load(group.index * GROUP + piece.index * 8 + (4 * half + i)).splat(16) for i in range(4))
            entries = total([term * sign for term, sign in zip(terms, signs, strict=True)])
            for plane in range(planes):
                digits = round_to_i32(entries)
                place = ((group.index * planes + plane) * 2 + half) * BLOCK + piece.index * 16
                tables.store(place, (digits + _OFFSET).to("i8"))
                entries = (entries - digits.to("f32")) * _RADIX


def _product(row_block: Buffer, x: Buffer, count: Value) -> Value:
    """Multiply by an f32 row block `[count, BLOCK_ROWS]`. Four sums run side by side, since each waits for its last."""
    with x.code.loop(0, count, 4, [x.code.constant(0, "f32", BLOCK_ROWS)] * 4) as loop:
        terms = zip([loop.index + i for i in range(4)], loop.carried, strict=True)
        loop.carried = [row_block.load(at * BLOCK_ROWS, BLOCK_ROWS).fma(x.load(at), part) for at, part in terms]
    return total(loop.carried)


class CpuDelta:
    """The tenants' part of a matmul. Declares the operands `tenants, deltas`, and then the results of `prepare`."""

    def __init__(self, kernel: Kernel, isa: Isa, fmt: Format, tokens: Dim, groups: int) -> None:
        self._kernel, self._dot, self._groups, self._planes = kernel, isa.dot(fmt), groups, _planes(fmt)
        self._register, self._span = isa.lanes * 4, largest_divisor(groups, _LONGEST_SPAN)
        self.deltas = DeltaBufferView(kernel, tokens, ("f32", 0), ("i8", 0))
        self._tables = kernel.input("i8", tokens, groups, self._planes, 2, BLOCK)
        self._scales = kernel.input("f32", tokens, groups // self._span)
        self._reduced = kernel.input("f32", tokens, REDUCED_WIDTH)

    def add(self, sums: Value, token: Value, row_block: Value) -> Value:
        """Add the tenant's product to the base's sums, for ROW_BLOCKS row blocks from this one on."""
        kernel, deltas = self._kernel, self.deltas
        row_blocks = [row_block + i for i in range(ROW_BLOCKS)]
        rank, reduced = deltas.field(token, Field.RANK), self._reduced.after(token * REDUCED_WIDTH)
        with kernel.loop(0, rank.min(1), carry=[sums]) as paired:
            ups = [deltas.array(token, Field.UP).after(each * rank * BLOCK_ROWS) for each in row_blocks]
            paired.carried = [sums + joined([_product(each, reduced, rank) for each in ups])]
        with kernel.loop(0, deltas.has(token, Field.SIGNS), carry=paired.carried) as signed:
            scales = deltas.array(token, Field.SIGN_SCALES).load(row_block * BLOCK_ROWS, sums.lanes)
            signed.carried = [self._with_signs(token, row_blocks).fma(scales, signed.carried[0])]
        return signed.carried[0]

    def signs(self, token: Value, row_block: Value) -> Buffer:
        """Return a row block's signs. A token without any gets the buffer's start, which is harmless to prefetch."""
        start = self.deltas.has(token, Field.SIGNS) * row_block * (self._groups * BLOCK)
        return self.deltas.array(token, Field.SIGNS, ("i8", 0)).after(start)

    def _with_signs(self, token: Value, row_blocks: Sequence[Value]) -> Value:
        kernel, signs = self._kernel, [self.signs(token, each) for each in row_blocks]
        zeros = [kernel.constant(0, "f32", BLOCK_ROWS)] * len(row_blocks)
        with kernel.loop(0, self._groups, self._span, zeros) as span:
            number = token * self._groups + span.index
            with kernel.loop(0, self._planes, carry=[self._scales.load(number // self._span), *span.carried]) as plane:
                scale, *sums = plane.carried
                tables = self._tables.after((number * self._planes + plane.index) * (2 * BLOCK))
                digits = self._digits([each.after(span.index * BLOCK) for each in signs], tables)
                plane.carried = [scale / _RADIX]
                plane.carried += [each.fma(scale, part) for each, part in zip(digits, sums, strict=True)]
            span.carried = plane.carried[1:]
        in_order = [row // 2 + row % 2 * BLOCK_ROWS // 2 for row in range(BLOCK_ROWS)]
        return joined([each.shuffle(in_order) for each in span.carried])

    def _digits(self, signs: Sequence[Buffer], tables: Buffer) -> list[Value]:
        """Return each row block's sums over a span, in one plane: the even rows', then the odd ones'.

        Widening bytes is slow. So pairs of them are added as they are, and the high ones apart, to take out again.
        """
        zeros = [self._kernel.constant(0, "i16", BLOCK_ROWS)] * 2 * len(signs)
        with self._kernel.loop(0, self._span, carry=zeros) as group:
            block = tables.after(group.index * (self._planes * 2 * BLOCK))
            loaded = {at: block.load(at, self._register) for at in range(0, 2 * BLOCK, self._register)}
            found = [self._look_up(each.after(group.index * BLOCK), loaded) for each in signs]
            terms = [term for pairs in found for term in (pairs, pairs >> 8)]
            group.carried = [part + term for part, term in zip(group.carried, terms, strict=True)]
        sums = [total(each.split(2)) for each in group.carried]
        pairs = zip(sums[::2], sums[1::2], strict=True)
        return [((both - odd * 256).join(odd) - 8 * _OFFSET * self._span).to("i32").to("f32") for both, odd in pairs]

    def _look_up(self, signs: Buffer, tables: Mapping[int, Value]) -> Value:
        """Return a block's sums over its even pieces, then over its odd ones, with two rows in each i16."""
        found = []
        for at in range(0, BLOCK, self._register):
            low, high = self._dot.nibbles(signs.load(at, self._register))
            found.append(self._dot.look_up(tables[at], low) + self._dot.look_up(tables[BLOCK + at], high))
        return total(joined(found).split(2)).view("i16")
