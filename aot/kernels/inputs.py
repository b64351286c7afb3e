"""The small kernels that feed the layers. One source serves CPUs and GPUs.

IREE 3.14 could generate these, but it indexes with i64, which Vulkan does not promise.
"""

import math

from aot.kernels.arena import Arena
from aot.kernels.codes import choose, read_word, weights_of
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.runs import Runs
from aot.kernels.vectors import Buffer, Value
from aot.quant.formats import Format
from runtime.format.layout import GROUP, STRIP, Field
from runtime.format.manifest import Column


def embed(
    kind: type[Kernel], form: Format, tokens: Dim, strips: int, groups: int, has_tenants: bool = False
) -> Function:
    """`(table, weight, then any of scales, tenants and arena) -> x`: each token's row of the matrix."""
    kernel, width = kind(), groups * GROUP
    table = kernel.input("i32", tokens, len(Column))
    weight = kernel.input("i8" if form.quantized else form.name, strips, groups, *form.block_shape)
    scales = kernel.input("f16", strips, form.scale_rows(groups), STRIP) if form.quantized else None
    x, (_, token, _) = kernel.output("f32", tokens, width), kernel.workgroup(1, tokens)
    row = table.load(token * len(Column) + Column.TOKEN).to("index")
    matrices = [(kernel.index(1), weight, scales)]
    if has_tenants:
        matrices = Arena.beside(kernel, tokens, weight, scales).matrices(token, Field.EMBEDDING, (weight, scales))
    for is_its, weight, scales in matrices:
        with kernel.spread(is_its * width) as column:
            block, within = row // STRIP * groups + column.index // GROUP, column.index % GROUP
            value = _level(weight.after(block * math.prod(form.block_shape)), form, row % STRIP, within)
            if scales:
                first = block // form.span * form.numbers
                numbers = [scales.load((first + i) * STRIP + row % STRIP).to("f32") for i in range(form.numbers)]
                value = weights_of(value, numbers, form)
            x.store(token * width + column.index, value)
    return kernel.finish("embed")


def _level(block: Buffer, form: Format, row: Value, column: Value) -> Value:
    run = form.block_shape[2]

    def load(vector: Value) -> Value:
        return block.load((vector * STRIP + row) * run + column % run)

    if not form.levels:
        return load(column // run).to("f32")
    code = read_word(form.places, column // run, lambda vector: load(vector).to("i32")) & 255
    return choose(code, form.levels).to("f32")


def own_head_gains(kind: type[Kernel], tokens: Dim, dim: int) -> Function:
    """`(gains, tenants, arena) -> each token's gains`."""
    kernel = kind()
    gains, arena = kernel.input("f32", 2, dim), Arena(kernel, tokens, ("f32", 0))
    out, (_, token, _) = kernel.output("f32", tokens, 2, dim), kernel.workgroup(1, tokens)
    with kernel.spread(2 * dim) as column:
        out.store(token * (2 * dim) + column.index, arena.load(token, Field.HEAD_GAINS, gains, column.index))
    return kernel.finish("own_head_gains")


def reorder(kind: type[Kernel], tokens: Dim, width: int, experts: int) -> Function:
    """`(x, order, any runs) -> x[:, order]`."""
    kernel = kind()
    x, orders = kernel.input("f32", tokens, width), kernel.input("i32", (experts or 1) * width)
    y, token = kernel.output("f32", tokens, width), (runs := Runs(kernel, tokens, experts)).row()
    order = runs.own(orders, width)
    with kernel.spread(width) as column:
        y.store(token * width + column.index, x.load(token * width + order.load(column.index).to("index")))
    return kernel.finish("reorder")


def rotations(kind: type[Kernel], tokens: Dim, pairs: int) -> Function:
    """`(table, turns) -> rotations`."""
    kernel = kind()
    table, turns = kernel.input("i32", tokens, len(Column)), kernel.input("i32", pairs)
    out, (_, token, _) = kernel.output("f32", tokens, 2, 2 * pairs), kernel.workgroup(1, tokens)
    columns = (Column.POSITION, Column.LENGTH, Column.TAIL_LENGTH)
    position, length, tail_length = (table.load(token * len(Column) + each) for each in columns)
    with kernel.spread(pairs) as pair:
        for i, place in enumerate([position, length + tail_length - 1]):
            angle = (place * turns.load(pair.index)).to("f32") * (math.tau / 2**32)
            for j, function in enumerate(["math.cos", "math.sin"]):
                out.store((token * 4 + 2 * i + j) * pairs + pair.index, angle.apply(function))
    return kernel.finish("rotations")


def pick(kind: type[Kernel], tokens: Dim, rows: Dim, width: int) -> Function:
    """`(x, wanted) -> x[wanted]`."""
    kernel = kind()
    x, wanted, y = kernel.input("f32", tokens, width), kernel.input("i32", rows), kernel.output("f32", rows, width)
    _, row, _ = kernel.workgroup(1, rows)
    source, lanes = x.after(wanted.load(row).to("index") * width), math.gcd(GROUP, width) if kind is Kernel else 0
    with kernel.spread(width // (lanes or 1)) as each:
        y.store(row * width + (column := each.index * (lanes or 1)), source.load(column, lanes))
    return kernel.finish("pick")
