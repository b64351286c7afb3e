"""The GPU kernels of a sparse Linear: pruning, and the product on panels."""

from functools import cache

from aot.kernels.codes import weights_of
from aot.kernels.dispatch import Dim, Function
from aot.kernels.gpu.matmul import TILE
from aot.kernels.gpu.norm import inverse_rms
from aot.kernels.gpu.workgroup import PIECE, QUAD, THREADS, GpuKernel
from aot.kernels.runs import Runs
from aot.kernels.sparse import Rule, find_panel, stretch_groups
from aot.kernels.vectors import Value, total
from aot.quant.panels import Panels
from runtime.format.layout import GROUP
from runtime.format.sparsity import TALLY_WIDTH


@cache
def prune(
    panels: Panels, tokens: Dim, epsilon: float | None, true_width: int, first_column: int, experts: int
) -> Function:
    """`(x, rules, tally, gains if there is an epsilon, any runs) -> x for each part, tally`."""
    kernel, width, parts = GpuKernel(), panels.width, len(panels.parts)
    x, rules = kernel.input("f32", tokens, width), kernel.input("f32", (experts or 1) * parts, 2)
    tally, gains = kernel.input("f32", tokens, TALLY_WIDTH), None if epsilon is None else kernel.input("f32", width)
    out, counted = kernel.output("f32", tokens, parts, width), kernel.output("f32", tokens, TALLY_WIDTH)
    counts, token = kernel.shared("f32", parts * THREADS), (runs := Runs(kernel, tokens, experts)).row()
    rules = runs.own(rules, parts * 2)
    factor = None if epsilon is None else inverse_rms(kernel, x.after(token * width), width, epsilon, true_width)
    for part in range(parts):
        rule = Rule(rules, tally, token, part)
        with kernel.loop(kernel.thread, width, THREADS, [kernel.constant(0, "f32")]) as column:
            value = x.load(token * width + column.index)
            kept, pruned = rule.apply(value * factor * gains.load(column.index) if factor and gains else value)
            out.store((token * parts + part) * width + column.index, kept)
            column.carried = [column.carried[0] + column.index.below(true_width).select(pruned, 0)]
        counts.store(kernel.thread + part * THREADS, column.carried[0])
    kernel.barrier()
    with kernel.spread(1):
        for at in range(TALLY_WIDTH):
            value, part = tally.load(token * TALLY_WIDTH + at), at - first_column
            added = value + counts.total(part * THREADS, THREADS) if 0 <= part < parts else value
            counted.store(token * TALLY_WIDTH + at, added)
    return kernel.finish("prune")


@cache
def multiply(panels: Panels, tokens: Dim, experts: int) -> Function:
    """`(x for each part, weight, scales if any, any runs) -> sums [tokens, stretches, rows]`."""
    product = _Product(panels, tokens, experts)
    with product.runs.at_work():
        product.store(product.multiply())
    return product.kernel.finish(f"sparse_{panels.form.name}")


class _Product:
    """A workgroup takes one stretch of one line, and a thread a quad of that line's items, a piece of inputs at a time.

    For an input that no token of the tile needs, a thread reads its panel's first input again, which is in the cache.
    A branch would keep its loads from overlapping.
    """

    def __init__(self, panels: Panels, tokens: Dim, experts: int) -> None:
        self.kernel = kernel = GpuKernel()
        self.panels, self.form, matrices, numbers = panels, panels.form, experts or 1, panels.scale_rows * panels.rows
        self.x = kernel.input("f32", tokens, len(panels.parts), panels.width)
        if self.form.quantized:
            weight = kernel.input("i8", matrices * panels.items, unit=("i32", 0))
        else:
            weight = kernel.input(self.form.name, matrices * panels.items, unit=(self.form.name, QUAD))
        scales = kernel.input("f16", matrices * numbers, unit=("f16", QUAD)) if self.form.quantized else None
        self.runs = runs = Runs(kernel, tokens, experts)
        tile = 1 if runs.is_single else TILE
        self.sums = kernel.output("f32", tokens, panels.stretches, panels.rows)
        self.shared = kernel.shared("f32", tile * THREADS * QUAD)  # First any levels, then the partial sums.
        share, self.first, self.last = runs.workgroup(panels.rows // panels.line_rows * panels.stretches, tile)
        self.weight, self.scales = runs.own(weight, panels.items // QUAD), scales and runs.own(scales, numbers // QUAD)
        self.line, self.stretch = share // panels.stretches, share % panels.stretches
        self.tile = [(self.first + i).min(self.last - 1) for i in range(tile)]
        self.quads, self.nibbles = panels.line_items // QUAD, panels.line_rows // panels.line_items
        kernel.share_table(self.shared, self.form)

    def multiply(self) -> list[Value]:
        """This thread's part of four rows' sums, for each token, and then in int4 of four more."""
        kernel, panels, quads = self.kernel, self.panels, self.quads
        part, first_line, lines = find_panel(panels, [each.first_line for each in panels.panels], self.line)
        (start, end), quad, line = stretch_groups(panels, self.stretch), kernel.thread % quads, self.line - first_line
        stored = quad % 4 * 4 + quad // 4 if self.scales else quad
        weight = self.weight.after((first_line * panels.width + line) * quads + stored)
        xs = [self.x.after((token * len(panels.parts) + part) * panels.width) for token in self.tile]
        zeros = [kernel.constant(0, "f32", QUAD)] * self.nibbles * len(xs)
        with kernel.loop(
            start * GROUP + kernel.thread // quads * PIECE, end * GROUP, THREADS // quads * PIECE, zeros
        ) as piece:
            first = first_line * panels.scale_rows + piece.index // GROUP * self.form.numbers * lines + line
            rows = [(first + lines * i) * (self.nibbles * quads) + quad for i in range(self.form.numbers)]
            scales = [
                [self.scales.load(row + i * quads).to("f32") for row in rows]
                for i in range(self.nibbles)
                if self.scales
            ]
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
        if self.form.levels:
            levels = [self.kernel.levels(self.shared, self.form, words >> shifts + 4 * i & 15) for i in (0, 1)]
        else:
            levels = [(words << shifts.like(24) - shifts).apply("arith.shrsi", 24).to("f32")]
        return [weights_of(each, numbers, self.form) for each, numbers in zip(levels, scales, strict=True)]

    def store(self, sums: list[Value]) -> None:
        kernel, panels, rows = self.kernel, self.panels, self.quads * QUAD
        for nibble in range(self.nibbles):
            kernel.barrier()  # Until here, another thread may still need what is in shared memory.
            for at, quad in enumerate(sums[nibble * len(self.tile) :][: len(self.tile)]):
                kernel.share(self.shared.after(kernel.index(at * THREADS * QUAD)), quad)
            kernel.barrier()
            with kernel.spread((self.last - self.first) * rows) as output:
                token, row = output.index // rows, output.index % rows
                start = ((self.first + token) * panels.stretches + self.stretch) * panels.rows
                value = self.shared.total(token * (THREADS * QUAD) + row, THREADS // self.quads, rows)
                self.sums.store(start + self.line * panels.line_rows + nibble * rows + row, value)
