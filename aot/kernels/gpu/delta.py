"""What a tenant adds to a Linear on a GPU: the product with its signs, and with its low-rank pair."""

from collections.abc import Callable
from functools import cache

from aot.kernels.delta_buffer import REDUCED_WIDTH, DeltaBufferView
from aot.kernels.dispatch import Dim, Function
from aot.kernels.gpu.workgroup import QUAD, QUADS, THREADS, GpuKernel
from aot.kernels.vectors import Buffer, Value
from runtime.format.layout import BLOCK_ROWS, Field

# Takes a token, its signs, and 1 if it has any or else 0. Gives this thread's part of four rows' sums of signed inputs.
# Word `QUADS * piece` of the signs has a byte for each of those rows.
SumSigned = Callable[[Value, Buffer, Value], Value]

_QUADS = ("f32", QUAD)


@cache
def prepare(tokens: Dim, width: int) -> Function:
    """`(x, tenants, deltas) -> x reduced by DOWN`."""
    kernel = GpuKernel()
    x = kernel.input("f32", tokens, width)
    deltas = DeltaBufferView(kernel, tokens, _QUADS)
    reduced = kernel.output("f32", tokens, REDUCED_WIDTH)
    shared = kernel.shared("f32", THREADS * QUAD)
    token = kernel.workgroup_per_row(tokens)
    with kernel.loop(0, deltas.field(token, Field.RANK), BLOCK_ROWS) as first:
        down = deltas.array(token, Field.DOWN, _QUADS).after(first.index * (width // QUAD))
        kernel.share(shared, _product(kernel, down, x.after(token * width), kernel.index(width)))
        kernel.barrier()
        with kernel.spread(BLOCK_ROWS) as row:
            place = token * REDUCED_WIDTH + first.index + row.index
            reduced.store(place, shared.total(row.index, kernel.partials, BLOCK_ROWS))
        kernel.barrier()
    return kernel.finish("prepare_delta")


def _product(kernel: GpuKernel, row_block: Buffer, x: Buffer, count: Value) -> Value:
    """Return this thread's part of four rows' sums, for an f32 row block `[count, BLOCK_ROWS]`."""
    with kernel.loop(kernel.thread // QUADS, count, kernel.slices, [kernel.constant(0, "f32", QUAD)]) as loop:
        weights = row_block.load(loop.index * QUADS + kernel.thread % QUADS)
        loop.carried = [weights.fma(x.load(loop.index), loop.carried[0])]
    return loop.carried[0]


class GpuDelta:
    """The tenants' part of a matmul. Declares the operands `tenants, deltas`, and then the result of `prepare`."""

    def __init__(self, kernel: GpuKernel, tokens: Dim, pieces: int) -> None:
        self._kernel, self._pieces = kernel, pieces
        self.deltas = DeltaBufferView(kernel, tokens, ("f32", 0), _QUADS)
        self._reduced = kernel.input("f32", tokens, REDUCED_WIDTH)

    def multiply(self, token: Value, row_block: Value, sum_signed: SumSigned) -> Value:
        """Return this thread's part of four rows' sums."""
        kernel, deltas, quad = self._kernel, self.deltas, self._kernel.thread % QUADS
        has_signs, rank = deltas.has(token, Field.SIGNS), deltas.field(token, Field.RANK)
        signs = deltas.array(token, Field.SIGNS, ("i32", 0)).after(row_block * (self._pieces * QUADS) + quad)
        sums = sum_signed(token, signs, has_signs)
        scales = deltas.array(token, Field.SIGN_SCALES, _QUADS).load(has_signs * (row_block * QUADS + quad))
        up = deltas.array(token, Field.UP, _QUADS).after(row_block * rank * QUADS)
        return sums.fma(scales, _product(kernel, up, self._reduced.after(token * REDUCED_WIDTH), rank))
