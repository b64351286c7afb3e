"""What the sparse kernels of all backends share. A sparse Linear is three dispatches: prune, multiply and join."""

from typing import NamedTuple

from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.matmul import activate
from aot.kernels.tiling import RowTiling
from aot.kernels.vectors import Buffer, Index, Value, joined
from aot.quant.panels import Panels
from runtime.format.layout import BLOCK_ROWS
from runtime.format.sparsity import IS_SPARSE, STATS_WIDTH
from runtime.format.stages import Activation

_FOLDED_TOKENS = 32


class SparseSpec(NamedTuple):
    """A sparse Linear's sizes, and what is fused into it."""

    panels: Panels
    tokens: Dim
    experts: int  # 0 unless they are stacked.
    epsilon: float | None  # Of any RMSNorm before pruning.
    true_width: int  # Without padding.
    first_column: int  # Where the sparsity stats count the first part's pruned inputs.
    is_paired: bool  # Whether the two parts' rows alternate in the result, and in any bias.
    activation: Activation  # That then joins each pair.
    bias: bool
    residual: bool
    scaled: bool  # Whether the inputs that are kept are multiplied by input scales.

    def folds(self, kernel: Kernel) -> Value:
        """Return whether a CPU adds up the splits as it multiplies, as a prompt's partial sums would be large.

        The order is `join`'s, so a token gets the same bits either way. The total is in the first split's place.
        """
        return kernel.index(_FOLDED_TOKENS - 1).below(kernel.index(0 if self.experts else kernel.size(self.tokens)))

    def declare_inputs(self, kernel: Kernel) -> tuple[Buffer, Buffer, Buffer, Buffer | None, Buffer | None]:
        """Declare a prune kernel's `x, rules, stats, any norm weight, any input scales`."""
        x = kernel.input("f32", self.tokens, self.panels.width)
        rules = kernel.input("f32", (self.experts or 1) * len(self.panels.parts), 2)
        stats = kernel.input("f32", self.tokens, STATS_WIDTH)
        norm_weight = None if self.epsilon is None else kernel.input("f32", self.panels.width)
        input_scales = kernel.input("f32", (self.experts or 1) * self.panels.width) if self.scaled else None
        return x, rules, stats, norm_weight, input_scales


class PruneRule:
    """A token's mode and threshold for one part. Those of a dense token prune nothing."""

    def __init__(self, rules: Buffer, stats: Buffer, token: Value, part: Index) -> None:
        is_dense = stats.load(token * STATS_WIDTH + IS_SPARSE).below(0.5)
        mode, threshold = (rules.load(part * 2 + i) for i in (0, 1))
        self._mode = is_dense.select(mode.like(0), mode)
        self._threshold = is_dense.select(mode.like(-1), threshold).view("i32")

    def apply(self, x: Value) -> tuple[Value, Value]:
        """Return the centred inputs or zeros, and 1.0 for each that was pruned. Compared as an integer, NaN is kept."""
        centred = x - self._mode
        size = centred.view("i32") & 0x7FFFFFFF
        is_kept = size.like(self._threshold).below(size)
        return is_kept.select(centred, 0), is_kept.select(centred.like(0), 1)


def find_panel(panels: Panels, starts: list[int], place: Value) -> list[Value]:
    """Return the part, the first line and the lines of the last panel that starts at `place` or before."""
    found = [place.like(each) for each in panels.panels[0]]
    for start, panel in list(zip(starts, panels.panels, strict=True))[1:]:
        is_before = place.below(start)
        found = [is_before.select(old, new) for old, new in zip(found, panel, strict=True)]
    return found


def split_groups(panels: Panels, split: Value) -> list[Value]:
    """Return the first group of one split of the inputs, and the group after its last."""
    return [each * panels.groups // panels.num_splits for each in (split, split + 1)]


def join(kernel: Kernel, spec: SparseSpec, may_fold: bool) -> Function:
    """`(sums, stats, constants, then any of bias, residual and routes) -> y`. Only sparse tokens get the constants."""
    panels, tokens, starts = spec.panels, spec.tokens, spec.panels.starts
    width = panels.parts[0] if spec.activation else sum(panels.parts)
    sums = kernel.input("f32", tokens, panels.num_splits, panels.rows)
    stats = kernel.input("f32", tokens, STATS_WIDTH)
    constants = kernel.input("f32", (spec.experts or 1) * panels.rows)
    bias = kernel.input("f32", (spec.experts or 1) * sum(panels.parts)) if spec.bias else None
    residual = kernel.input("f32", tokens, width) if spec.residual else None
    y = kernel.output("f32", tokens, width)
    tiling = RowTiling(kernel, tokens, spec.experts)
    token, constants = tiling.row_with(constants, panels.rows)
    bias = bias and tiling.expert_slice(bias, sum(panels.parts))
    is_sparse = stats.load(token * STATS_WIDTH + IS_SPARSE)
    lanes = kernel.lanes_for(BLOCK_ROWS, *panels.parts)
    step, splits = lanes or 1, kernel.index(panels.num_splits)
    splits = spec.folds(kernel).select(splits.like(1), splits) if may_fold else splits

    def summed(row: Value) -> Value:
        first = token * (panels.num_splits * panels.rows) + row
        with kernel.loop(1, splits, carry=[sums.load(first, lanes)]) as split:
            split.carried = [split.carried[0] + sums.load(first + split.index * panels.rows, lanes)]
        return constants.load(row, lanes).fma(is_sparse, split.carried[0])

    def store(column: Value, value: Value) -> None:
        value = value + bias.load(column, value.lanes) if bias and not spec.activation else value
        place = token * width + column
        y.store(place, value + residual.load(token * width + column, value.lanes) if residual else value)

    def activated(row: Value) -> Value:
        pair = [summed(row), summed(row + starts[1])]
        if bias:
            addends = (
                bias.load(row * 2, 2 * lanes).deinterleave() if lanes else [bias.load(row * 2 + i) for i in (0, 1)]
            )
            pair = [each + addend for each, addend in zip(pair, addends, strict=True)]
        return activate(spec.activation, *pair)

    for part in range(1 if spec.is_paired else len(panels.parts)):
        with kernel.spread(panels.parts[part] // step) as each:
            row = each.index * step
            if not spec.is_paired:
                store(row + sum(panels.parts[:part]), summed(row + starts[part]))
            elif spec.activation:
                store(row, activated(row))
            elif lanes:
                both = joined([summed(row), summed(row + starts[1])])
                store(row * 2, both.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]))
            else:
                for half in (0, 1):
                    store(row * 2 + half, summed(row + starts[half]))
    return kernel.finish("join")
