"""The small kernels that feed the layers. One source serves CPUs and GPUs.

IREE 3.14 could generate these, but it indexes with i64, which Vulkan does not promise.
"""

import math

from aot.kernels.delta_buffer import DeltaBufferView
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.matmul import choose, read_word, scale_rows, span_qparams, weights_of
from aot.kernels.tiling import RowTiling
from aot.kernels.vectors import Buffer, Value
from aot.quant.formats import Format
from runtime.format.layout import BLOCK_ROWS, GROUP, Field
from runtime.format.manifest import LONG_TEXT, Column

_COPIED_AT_ONCE = 128


def embed(
    kernel: Kernel,
    fmt: Format,
    tokens: Dim,
    blocks: tuple[int, ...],
    factor: float,
    scaled: bool = False,
    has_tenants: bool = False,
) -> Function:
    """`(metadata, weight, then any of scales, input scales, tenants and deltas) -> x`: `factor` * its rows."""
    row_blocks, groups = blocks
    width, pairs = groups * GROUP, ("f16", 2)  # Scales are loaded for two rows, which makes a whole word.
    metadata = kernel.input("i32", tokens, len(Column))
    weight = kernel.input("i8" if fmt.quantized else fmt.name, row_blocks, groups, *fmt.block_shape)
    scales = kernel.input("f16", row_blocks, fmt.scale_rows(groups), BLOCK_ROWS, unit=pairs) if fmt.quantized else None
    input_scales = kernel.input("f32", width) if scaled else None
    x = kernel.output("f32", tokens, width)
    token = kernel.workgroup_per_row(tokens)
    row = metadata.load(token * len(Column) + Column.TOKEN).to("index")
    base = weight, scales
    matrices = [(kernel.index(1), base)]
    if has_tenants:
        matrices = DeltaBufferView.beside(kernel, tokens, base).matrices(token, Field.EMBEDDING, base)
    for is_read, (weight, scales) in matrices:
        with kernel.spread(is_read * width) as column:
            block = row // BLOCK_ROWS * groups + column.index // GROUP
            within = column.index % GROUP
            value = _level(weight.after(block * math.prod(fmt.block_shape)), fmt, row % BLOCK_ROWS, within)
            if scales:
                stored = [scales.load((each * BLOCK_ROWS + row % BLOCK_ROWS) // 2) for each in scale_rows(fmt, block)]
                both = span_qparams(kernel, fmt, stored, block, within // fmt.inputs_per_scale)
                value = weights_of(value, [(row % 2).equals(0).select(*each.scalars()) for each in both], fmt)
            value = value * input_scales.load(column.index) if input_scales else value
            x.store(token * width + column.index, value * factor)
    return kernel.finish("embed")


def _level(block: Buffer, fmt: Format, row: Value, column: Value) -> Value:
    run = fmt.block_shape[2]

    def load(vector: Value) -> Value:
        return block.load((vector * BLOCK_ROWS + row) * run + column % run)

    if not fmt.levels:
        return load(column // run).to("f32")
    code = read_word(fmt.bit_fields, column // run, lambda vector: load(vector).to("i32")) & 255
    return choose(code, fmt.levels).to("f32")


def tenant_vector(kernel: Kernel, tokens: Dim, width: int, field: Field, entry: tuple[int, int]) -> Function:
    """`(the base's vector, tenants, deltas) -> each token's`. `entry` is as `DeltaBufferView` takes it."""
    base = kernel.input("f32", 1, width)
    deltas = DeltaBufferView(kernel, tokens, ("f32", 0), entry=entry)
    out = kernel.output("f32", tokens, width)
    token = kernel.workgroup_per_row(tokens)
    with kernel.spread(width) as column:
        out.store(token * width + column.index, deltas.load(token, field, base, column.index))
    return kernel.finish("own_vector")


def add_expert_biases(kernel: Kernel, rows: Dim, width: int, experts: int) -> Function:
    """`(y, each expert's bias, routes, tenants, deltas) -> y + the bias of each row's expert, or its tenant's`."""
    y, stacked = kernel.input("f32", rows, width), kernel.input("f32", experts * width)
    row, bias = RowTiling(kernel, rows, experts).row_with(stacked, width)
    deltas, out = DeltaBufferView(kernel, rows, ("f32", 0)), kernel.output("f32", rows, width)
    with kernel.spread(width) as column:
        at = row * width + column.index
        out.store(at, y.load(at) + deltas.load(row, Field.BIAS, bias, column.index))
    return kernel.finish("own_biases")


def reorder(kernel: Kernel, tokens: Dim, width: int, experts: int) -> Function:
    """`(x, order, any routes) -> x[:, order]`."""
    x, orders = kernel.input("f32", tokens, width), kernel.input("i32", (experts or 1) * width)
    y = kernel.output("f32", tokens, width)
    token, order = RowTiling(kernel, tokens, experts).row_with(orders, width)
    with kernel.spread(width) as column:
        y.store(token * width + column.index, x.load(token * width + order.load(column.index).to("index")))
    return kernel.finish("reorder")


def scale_inputs(kernel: Kernel, tokens: Dim, width: int, experts: int) -> Function:
    """`(x, each expert's input scales, routes) -> x times those of each row's expert`."""
    x, stacked = kernel.input("f32", tokens, width), kernel.input("f32", experts * width)
    y, lanes = kernel.output("f32", tokens, width), kernel.lanes_for(width)
    token, input_scales = RowTiling(kernel, tokens, experts).row_with(stacked, width)
    with kernel.spread(width // (lanes or 1)) as each:
        column = each.index * (lanes or 1)
        y.store(token * width + column, x.load(token * width + column, lanes) * input_scales.load(column, lanes))
    return kernel.finish("scale_inputs")


def rotations(kernel: Kernel, tokens: Dim, tables: int, pairs: int, factor: float) -> Function:
    """`(metadata, turns) -> rotations`. A second table of turns is for long texts."""
    metadata, turns = kernel.input("i32", tokens, len(Column)), kernel.input("i32", tables, pairs)
    out = kernel.output("f32", tokens, 2, 2 * pairs)
    token = kernel.workgroup_per_row(tokens)
    columns = (Column.POSITION, Column.LENGTH, Column.TAIL_LENGTH)
    position, length, tail_length = (metadata.load(token * len(Column) + each) for each in columns)
    if tables > 1:
        turns, position = turns.after((position // LONG_TEXT).to("index") * pairs), position % LONG_TEXT
    with kernel.spread(pairs) as pair:
        for i, place in enumerate([position, length + tail_length - 1]):
            angle = (place * turns.load(pair.index)).to("f32") * (math.tau / 2**32)
            for j, function in enumerate(["math.cos", "math.sin"]):
                out.store((token * 4 + 2 * i + j) * pairs + pair.index, angle.apply(function) * factor)
    return kernel.finish("rotations")


def gather_rows(kernel: Kernel, element: str, tokens: Dim, rows: Dim, width: int) -> Function:
    """`(x, indices) -> x[indices]`."""
    x, indices = kernel.input(element, tokens, width), kernel.input("i32", rows)
    y = kernel.output(element, rows, width)
    row = kernel.workgroup_per_row(rows)
    source = x.after(indices.load(row).to("index") * width)
    lanes = kernel.lanes_for(width)
    with kernel.spread(width // (lanes or 1)) as each:
        start, column = row * width, each.index * (lanes or 1)
        y.store(start + column, source.load(column, lanes))
    return kernel.finish("pick")


def copy(kernel: Kernel, element: str, shape: tuple[Dim, ...], has_target: bool) -> Function:
    """`(x, any target) -> x`, on a GPU. Each thread copies one number, so that no load waits for another."""
    x = kernel.input(element, *shape)
    y = (kernel.in_place if has_target else kernel.output)(element, *shape)
    width = math.prod(map(int, shape[1:]))
    column, first, last = kernel.workgroup(-(-width // _COPIED_AT_ONCE), shape[0], max(_COPIED_AT_ONCE // width, 1))
    start = first * width + column * _COPIED_AT_ONCE
    with kernel.spread((last * width - start).min(_COPIED_AT_ONCE)) as each:
        y.store(start + each.index, x.load(start + each.index))
    return kernel.finish("copy")
