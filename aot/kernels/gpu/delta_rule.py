"""The delta rule on any GPU. A thread keeps a column of a head's matrix in its registers through a run of tokens.

Columns do not depend on each other, so threads exchange nothing. Neighbours read the same query and key.
"""

from functools import cache

from aot.kernels.delta_net import DeltaNetSpec, RuleOperands
from aot.kernels.dispatch import Function
from aot.kernels.gpu.workgroup import QUAD, THREADS, GpuKernel
from aot.kernels.vectors import Value, total


@cache
def delta_rule(spec: DeltaNetSpec) -> Function:
    """Its operands are those of `RuleOperands`."""
    kernel, dim, block = GpuKernel(), spec.net.key_dim, spec.columns
    rule, lanes = RuleOperands(kernel, spec), 0 if dim % QUAD else QUAD
    mixed = kernel.alias(rule.mixed, ("f32", lanes))
    share, first, _ = kernel.workgroup(-(-spec.net.value_width // THREADS), spec.tokens)
    column = share * THREADS + kernel.thread
    start = column // block * (block * dim) + column % block

    def numbers(at: Value) -> list[Value]:
        return [x for i in range(dim // (lanes or 1)) for x in mixed.load(at // (lanes or 1) + i).scalars()]

    with (
        kernel.when(column.below(spec.net.value_width)),
        rule.pool.run(first, start, range(0, dim * block, block)) as token,
    ):
        query_start, key_start, value_start = rule.starts(token.index, column)
        (decay, rate), key, value = rule.gates(token.index, column), numbers(key_start), rule.mixed.load(value_start)
        change = rule.correction(value, _dot(key, token.carried), _dot(key, key), decay, rate)
        token.carried = [change.fma(x, old * decay) for x, old in zip(numbers(key_start), token.carried, strict=True)]
        query = numbers(query_start)
        rule.store(token.index, column, _dot(query, token.carried), _dot(query, query))
    return kernel.finish("delta_rule")


def _dot(first: list[Value], second: list[Value]) -> Value:
    """Add in several chains, since each step of one waits for the last."""
    sums = [first[0].like(0)] * QUAD
    for at, (a, b) in enumerate(zip(first, second, strict=True)):
        sums[at % QUAD] = a.fma(b, sums[at % QUAD])
    return total(sums)
