"""The GPU kernels of a sparse Linear: pruning, and the product on panels."""

from functools import cache

from aot.kernels.dispatch import Function
from aot.kernels.gpu.matmul import TILE
from aot.kernels.gpu.norm import inverse_rms
from aot.kernels.gpu.workgroup import PIECE, QUAD, THREADS, GpuKernel
from aot.kernels.matmul import weights_of
from aot.kernels.sparse import PruneRule, SparseSpec, find_panel, split_groups
from aot.kernels.tiling import RowTiling, is_single_token
from aot.kernels.vectors import Value, total
from runtime.format.layout import GROUP
from runtime.format.sparsity import STATS_WIDTH


@cache
def prune(spec: SparseSpec) -> Function:
    """`(x, rules, stats, then any of norm weight, input scales and routes) -> x for each part, stats`."""
    kernel, width, parts, epsilon = GpuKernel(), spec.panels.width, len(spec.panels.parts), spec.epsilon
    x, rules, stats, norm_weight, input_scales = spec.declare_inputs(kernel)
    out = kernel.output("f32", spec.tokens, parts, width)
    new_stats = kernel.output("f32", spec.tokens, STATS_WIDTH)
    counts = kernel.shared("f32", parts * THREADS)
    tiling = RowTiling(kernel, spec.tokens, spec.experts)
    token, rules = tiling.row_with(rules, parts * 2)
    input_scales = input_scales and tiling.expert_slice(input_scales, width)
    factor = None if epsilon is None else inverse_rms(kernel, x.after(token * width), width, epsilon, spec.true_width)
    for part in range(parts):
        rule = PruneRule(rules, stats, token, part)
        with kernel.loop(kernel.thread, width, THREADS, [kernel.constant(0, "f32")]) as column:
            value = x.load(token * width + column.index)
            if factor and norm_weight:
                value = value * factor * norm_weight.load(column.index)
            kept, pruned = rule.apply(value)
            kept = kept * input_scales.load(column.index) if input_scales else kept
            out.store((token * parts + part) * width + column.index, kept)
            column.carried = [column.carried[0] + column.index.below(spec.true_width).select(pruned, 0)]
        counts.store(kernel.thread + part * THREADS, column.carried[0])
    kernel.barrier()
    with kernel.spread(1):
        for at in range(STATS_WIDTH):
            value = stats.load(token * STATS_WIDTH + at)
            part = at - spec.first_column
            added = value + counts.total(part * THREADS, THREADS) if 0 <= part < parts else value
            new_stats.store(token * STATS_WIDTH + at, added)
    return kernel.finish("prune")


@cache
def multiply(spec: SparseSpec) -> Function:
    """`(x for each part, weight, then any of scales and routes) -> sums [tokens, splits, rows]`."""
    product = _GpuSparseMatmul(spec)
    with product.tiling.if_has_rows():
        product.store(product.multiply())
    return product.kernel.finish(f"sparse_{spec.panels.fmt.name}")


class _GpuSparseMatmul:
    """The product on panels. A workgroup takes one split of a line's inputs, and a thread a quad of the line's items.

    For an input that no token of the tile needs, a thread reads its panel's first input again, which is in the cache.
    A branch would keep its loads from overlapping.
    """

    def __init__(self, spec: SparseSpec) -> None:
        self.kernel = kernel = GpuKernel()
        panels, tokens = spec.panels, spec.tokens
        self.panels, self.fmt = panels, panels.fmt
        matrices, numbers = spec.experts or 1, panels.scale_rows * panels.rows
        self.x = kernel.input("f32", tokens, len(panels.parts), panels.width)
        if self.fmt.quantized:
            weight = kernel.input("i8", matrices * panels.items, unit=("i32", 0))
        else:
            weight = kernel.input(self.fmt.name, matrices * panels.items, unit=(self.fmt.name, QUAD))
        scales = kernel.input("f16", matrices * numbers, unit=("f16", QUAD)) if self.fmt.quantized else None
        self.tiling = tiling = RowTiling(kernel, tokens, spec.experts)
        tile = 1 if is_single_token(tokens, spec.experts) else TILE
        self.sums = kernel.output("f32", tokens, panels.num_splits, panels.rows)
        self.shared = kernel.shared("f32", tile * THREADS * QUAD)  # First any levels, then the partial sums.
        share, self.first, self.last = tiling.workgroup(panels.rows // panels.line_rows * panels.num_splits, tile)
        self.weight = tiling.expert_slice(weight, panels.items // QUAD)
        self.scales = scales and tiling.expert_slice(scales, numbers // QUAD)
        self.line, self.split = share // panels.num_splits, share % panels.num_splits
        self.tile = [(self.first + i).min(self.last - 1) for i in range(tile)]
        self.quads, self.nibbles = panels.line_items // QUAD, panels.line_rows // panels.line_items
        kernel.share_table(self.shared, self.fmt)

    def multiply(self) -> list[Value]:
        """Return this thread's part of four rows' sums for each token, and then in int4 of four more."""
        kernel, panels, quads = self.kernel, self.panels, self.quads
        part, first_line, lines = find_panel(panels, [each.first_line for each in panels.panels], self.line)
        start, end = split_groups(panels, self.split)
        quad, line = kernel.thread % quads, self.line - first_line
        stored = quad % 4 * 4 + quad // 4 if self.scales else quad
        weight = self.weight.after((first_line * panels.width + line) * quads + stored)
        xs = [self.x.after((token * len(panels.parts) + part) * panels.width) for token in self.tile]
        zeros = [kernel.constant(0, "f32", QUAD)] * self.nibbles * len(xs)
        first_input = start * GROUP + kernel.thread // quads * PIECE
        with kernel.loop(first_input, end * GROUP, THREADS // quads * PIECE, zeros) as piece:
            first = first_line * panels.scale_rows + piece.index // GROUP * self.fmt.num_qparams * lines + line
            rows = [(first + lines * i) * (self.nibbles * quads) + quad for i in range(self.fmt.num_qparams)]
            scales = []
            if self.scales:
                scales = [[self.scales.load(row + i * quads).to("f32") for row in rows] for i in range(self.nibbles)]
            for at in (piece.index + i for i in range(PIECE)):
                values = [x.load(at) for x in xs]
                is_used = total([each.apply("math.absf") for each in values]).is_not_zero()
                columns = self._decoded(weight.load(is_used.select(at, 0) * lines * quads), scales)
                terms = ((column, value) for column in columns for value in values)
                piece.carried = [a.fma(b, each) for (a, b), each in zip(terms, piece.carried, strict=True)]
        return piece.carried

    def _decoded(self, stored: Value, scales: list[list[Value]]) -> list[Value]:
        if not scales:
            return [stored.to("f32")]
        words, shifts = stored.splat(QUAD), self.kernel.table(range(0, 32, 8), "i32")
        if self.fmt.levels:
            levels = [self.kernel.levels(self.shared, self.fmt, words >> shifts + 4 * i & 15) for i in (0, 1)]
        else:
            levels = [(words << shifts.like(24) - shifts).apply("arith.shrsi", 24).to("f32")]
        return [weights_of(each, numbers, self.fmt) for each, numbers in zip(levels, scales, strict=True)]

    def store(self, sums: list[Value]) -> None:
        kernel, panels, rows = self.kernel, self.panels, self.quads * QUAD
        for nibble in range(self.nibbles):
            kernel.barrier()  # Until here, another thread may still need what is in shared memory.
            for at, quad in enumerate(sums[nibble * len(self.tile) :][: len(self.tile)]):
                kernel.share(self.shared.after(kernel.index(at * THREADS * QUAD)), quad)
            kernel.barrier()
            with kernel.spread((self.last - self.first) * rows) as output:
                token, row = output.index // rows, output.index % rows
                start = ((self.first + token) * panels.num_splits + self.split) * panels.rows
                value = self.shared.total(token * (THREADS * QUAD) + row, THREADS // self.quads, rows)
                self.sums.store(start + self.line * panels.line_rows + nibble * rows + row, value)
