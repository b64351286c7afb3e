"""What the sparse kernels of all backends share. A sparse Linear is three dispatches: prune, multiply and join."""

from enum import StrEnum, auto
from math import gcd

from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.fusion import swiglu
from aot.kernels.runs import Runs
from aot.kernels.vectors import Buffer, Index, Value, joined, total
from aot.quant.panels import Panels
from runtime.format.layout import STRIP
from runtime.format.sparsity import IS_SPARSE, TALLY_WIDTH


class Joining(StrEnum):
    """How the parts' rows become the result."""

    FOLLOW = auto()
    ALTERNATE = auto()
    SWIGLU = auto()


class Rule:
    """A token's rule for one part. That of a dense token prunes nothing."""

    def __init__(self, rules: Buffer, tally: Buffer, token: Value, part: Index) -> None:
        is_dense = tally.load(token * TALLY_WIDTH + IS_SPARSE).below(0.5)
        mode, threshold = (rules.load(part * 2 + i) for i in (0, 1))
        self._mode = is_dense.select(mode.like(0), mode)
        self._threshold = is_dense.select(mode.like(-1), threshold).view("i32")

    def apply(self, x: Value) -> tuple[Value, Value]:
        """The centred inputs or zeros, and 1.0 for each that was pruned. Compared as an integer, NaN is kept."""
        centred = x - self._mode
        size = centred.view("i32") & 0x7FFFFFFF
        is_kept = size.like(self._threshold).below(size)
        return is_kept.select(centred, 0), is_kept.select(centred.like(0), 1)


def find_panel(panels: Panels, starts: list[int], place: Value) -> list[Value]:
    """The part, the first line and the lines of the last panel that starts at `place` or before."""
    found = [place.like(each) for each in panels.panels[0]]
    for start, panel in list(zip(starts, panels.panels, strict=True))[1:]:
        is_before = place.below(start)
        found = [is_before.select(old, new) for old, new in zip(found, panel, strict=True)]
    return found


def stretch_groups(panels: Panels, stretch: Value) -> tuple[Value, Value]:
    """Its first group, and the one after its last."""
    first, last = (each * panels.groups // panels.stretches for each in (stretch, stretch + 1))
    return first, last


def join(
    kind: type[Kernel], panels: Panels, tokens: Dim, how: Joining, has_bias: bool, has_addend: bool, experts: int
) -> Function:
    """`(sums, tally, constants, then any of bias, addend and runs) -> y`. Only sparse tokens get the constants."""
    kernel, starts, is_paired = kind(), panels.starts, how != Joining.FOLLOW
    width = panels.parts[0] if how == Joining.SWIGLU else sum(panels.parts)
    sums, tally = kernel.input("f32", tokens, panels.stretches, panels.rows), kernel.input("f32", tokens, TALLY_WIDTH)
    constants, bias = (
        kernel.input("f32", (experts or 1) * panels.rows),
        kernel.input("f32", width) if has_bias else None,
    )
    addend, y = kernel.input("f32", tokens, width) if has_addend else None, kernel.output("f32", tokens, width)
    token = (runs := Runs(kernel, tokens, experts)).row()
    constants, lanes = runs.own(constants, panels.rows), gcd(STRIP, *panels.parts) if kind is Kernel else 0
    is_sparse, step = tally.load(token * TALLY_WIDTH + IS_SPARSE), lanes or 1

    def summed(row: Value) -> Value:
        places = [(token * panels.stretches + each) * panels.rows + row for each in range(panels.stretches)]
        return constants.load(row, lanes).fma(is_sparse, total([sums.load(at, lanes) for at in places]))

    def store(column: Value, value: Value) -> None:
        value = value + bias.load(column, value.lanes) if bias else value
        y.store(token * width + column, value + addend.load(token * width + column, value.lanes) if addend else value)

    for part in range(1 if is_paired else len(panels.parts)):
        with kernel.spread(panels.parts[part] // step) as each:
            row = each.index * step
            if not is_paired:
                store(row + sum(panels.parts[:part]), summed(row + starts[part]))
            elif how == Joining.SWIGLU:
                store(row, swiglu(summed(row), summed(row + starts[1])))
            elif lanes:
                both = joined([summed(row), summed(row + starts[1])])
                store(row * 2, both.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]))
            else:
                for half in (0, 1):
                    store(row * 2 + half, summed(row + starts[half]))
    return kernel.finish("join")
