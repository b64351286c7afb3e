"""The delta rule on any GPU. A workgroup keeps a block of a head's matrix in registers through a run of tokens.

A thread has a slice of one column, since a whole one would spill. Neighbours read the same part of a query or key.
"""

from functools import cache

from aot.kernels.delta_net import DeltaNetSpec, RuleOperands
from aot.kernels.dispatch import Function
from aot.kernels.gpu.workgroup import QUAD, GpuKernel
from aot.kernels.vectors import Value, largest_divisor, total


@cache
def delta_rule(spec: DeltaNetSpec) -> Function:
    """Its operands are those of `RuleOperands`."""
    dim, columns = spec.net.key_dim, spec.columns
    lanes = 0 if dim % QUAD else QUAD
    slices = largest_divisor(dim // (lanes or 1), QUAD)
    kernel, rows = GpuKernel(columns * slices), dim // slices
    rule = RuleOperands(kernel, spec)
    mixed = kernel.alias(rule.mixed, ("f32", lanes))
    sums = [kernel.shared("f32", kernel.threads) for _ in range(4)]
    block, first, _ = kernel.workgroup(spec.net.value_width // columns, spec.tokens)
    in_block, first_row = kernel.thread % columns, kernel.thread // columns * rows
    column, start = block * columns + in_block, (block * dim + first_row) * columns + in_block

    def own_part(vector: Value) -> list[Value]:
        at = (vector + first_row) // (lanes or 1)
        return [each for i in range(rows // (lanes or 1)) for each in mixed.load(at + i).scalars()]

    def products(vector: list[Value], matrix: list[Value], turn: int) -> list[Value]:
        """Return a vector's products with the whole column and with itself. The two turns share no memory."""
        buffers = sums[2 * turn : 2 * turn + 2]
        for buffer, other in zip(buffers, (matrix, vector), strict=True):
            buffer.store(kernel.thread, _dot(vector, other))
        kernel.barrier()
        return [total([buffer.load(in_block + i * columns) for i in range(slices)]) for buffer in buffers]

    with rule.pool.run(first, start, range(0, rows * columns, columns)) as token:
        query_start, key_start, value_start = rule.starts(token.index, column)
        query, key, value = own_part(query_start), own_part(key_start), rule.mixed.load(value_start)
        decay, rate = rule.gates(token.index, column)
        recalled, key_squares = products(key, token.carried, 0)
        change = rule.correction(value, recalled, key_squares, decay, rate)
        token.carried = [change.fma(each, old * decay) for each, old in zip(key, token.carried, strict=True)]
        product, query_squares = products(query, token.carried, 1)
        with kernel.when(first_row.equals(0)):
            rule.store(token.index, column, product, query_squares)
    return kernel.finish("delta_rule")


def _dot(first: list[Value], second: list[Value]) -> Value:
    """Add in several chains, since each step of one waits for the last."""
    sums = [first[0].like(0)] * QUAD
    for at, (a, b) in enumerate(zip(first, second, strict=True)):
        sums[at % QUAD] = a.fma(b, sums[at % QUAD])
    return total(sums)
