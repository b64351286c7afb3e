"""The delta rule on a CPU. A workgroup takes one block of a head's matrix through all tokens, in its first cache."""

from functools import cache

from aot.kernels.cpu.isa import CACHE_LINE, Isa
from aot.kernels.delta_net import DeltaNetSpec, RuleOperands
from aot.kernels.dispatch import Function, Kernel
from aot.kernels.vectors import largest_divisor, total
from runtime.format.manifest import Transition

_REGISTERS_OF_SUMS = 8  # Two multipliers, with four cycles for each result.


@cache
def delta_rule(isa: Isa, spec: DeltaNetSpec) -> Function:
    """Its operands are those of `RuleOperands`."""
    kernel, dim, lanes = Kernel(), spec.net.key_dim, spec.columns
    rule = RuleOperands(kernel, spec)
    column, zero = kernel.workgroup(spec.net.value_width // lanes, 1)[0] * lanes, kernel.constant(0, "f32", lanes)
    ways = largest_divisor(dim, min(_REGISTERS_OF_SUMS * isa.lanes // lanes, _REGISTERS_OF_SUMS))
    with kernel.loop(0, kernel.size(spec.tokens)) as token:
        source, target = (rule.pool.field(token.index, each) for each in (Transition.SOURCE, Transition.TARGET))
        old, new = (
            rule.pool.row(each).after(column * dim) for each in (source.below(0).select(target, source), target)
        )
        with kernel.loop(0, source.below(0).select(kernel.index(dim), 0)) as row:
            new.store(row.index * lanes, zero)
        query, key, value = map(rule.mixed.after, rule.starts(token.index, column))
        for vector, width in [(query, dim), (key, dim), (value, lanes)] if spec.tokens != 1 else ():
            for line in range(0, width, CACHE_LINE // 4):
                vector.prefetch(spec.mixed_width + line)
        decay, rate = rule.gates(token.index, column)
        query_squares, key_squares = (kernel.reduce(each, dim, lambda x, y: x.fma(x, y)) for each in (query, key))
        with kernel.loop(0, dim, ways, [zero] * ways) as rows:
            for way, row_number in enumerate(rows.index + i for i in range(ways)):
                rows.carried[way] = old.load(row_number * lanes, lanes).fma(key.load(row_number), rows.carried[way])
        change = rule.correction(value.load(0, lanes), total(rows.carried), key_squares, decay, rate)
        with kernel.loop(0, dim, ways, [zero] * ways) as rows:
            for way, row_number in enumerate(rows.index + i for i in range(ways)):
                updated = change.fma(key.load(row_number), old.load(row_number * lanes, lanes) * decay)
                new.store(row_number * lanes, updated)
                rows.carried[way] = updated.fma(query.load(row_number), rows.carried[way])
        rule.store(token.index, column, total(rows.carried), query_squares)
    return kernel.finish("delta_rule")
