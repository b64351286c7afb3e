"""What a tenant adds to a Linear on a GPU: the product with its signs, and with its low-rank pair. Both are in f32."""

from functools import cache

from aot.kernels.arena import REDUCED_WIDTH, Arena
from aot.kernels.dispatch import Dim, Function
from aot.kernels.gpu.workgroup import PIECE, QUAD, QUADS, SLICES, THREADS, GpuKernel
from aot.kernels.vectors import Buffer, Value
from runtime.format.layout import STRIP, Field

_QUADS = ("f32", QUAD)


@cache
def prepare(tokens: Dim, width: int) -> Function:
    """`(x, tenants, arena) -> x reduced by DOWN`."""
    kernel = GpuKernel()
    x, arena = kernel.input("f32", tokens, width), Arena(kernel, tokens, _QUADS)
    reduced, shared = kernel.output("f32", tokens, REDUCED_WIDTH), kernel.shared("f32", THREADS * QUAD)
    _, token, _ = kernel.workgroup(1, tokens)
    with kernel.loop(0, arena.field(token, Field.RANK), STRIP) as first:
        down = arena.array(token, Field.DOWN, _QUADS).after(first.index * (width // QUAD))
        kernel.share(shared, _product(kernel, down, x.after(token * width), kernel.index(width)))
        kernel.barrier()
        with kernel.spread(STRIP) as row:
            reduced.store(token * REDUCED_WIDTH + first.index + row.index, shared.total(row.index, SLICES, STRIP))
        kernel.barrier()
    return kernel.finish("prepare_delta")


def _product(kernel: GpuKernel, strip: Buffer, x: Buffer, count: Value) -> Value:
    """This thread's part of four rows' sums, for an f32 strip `[count, STRIP]`."""
    with kernel.loop(kernel.thread // QUADS, count, SLICES, [kernel.constant(0, "f32", QUAD)]) as loop:
        loop.carried = [strip.load(loop.index * QUADS + kernel.thread % QUADS).fma(x.load(loop.index), loop.carried[0])]
    return loop.carried[0]


class Delta:
    """A matmul's part. Declares the operands `tenants, arena`, and then the result of `prepare`."""

    def __init__(self, kernel: GpuKernel, tokens: Dim, pieces: int) -> None:
        self._kernel, self._pieces = kernel, pieces
        self.arena = Arena(kernel, tokens, ("f32", 0), _QUADS)
        self._reduced = kernel.input("f32", tokens, REDUCED_WIDTH)

    def multiply(self, x: Buffer, token: Value, strip: Value) -> Value:
        """This thread's part of four rows' sums. One word holds their signs for a piece of `x`, which is in quads."""
        kernel, arena, quad = self._kernel, self.arena, self._kernel.thread % QUADS
        has_signs, rank = arena.has(token, Field.SIGNS), arena.field(token, Field.RANK)
        signs, one = arena.array(token, Field.SIGNS, ("i32", 0)), kernel.constant(1, "f32", QUAD)
        with kernel.loop(kernel.thread // QUADS, has_signs * self._pieces, SLICES, [one.like(0)]) as piece:
            word = signs.load((strip * self._pieces + piece.index) * QUADS + quad)
            rows = word.splat(QUAD) >> kernel.table(range(0, 32, 8), "i32")
            quads = [x.load((token * self._pieces + piece.index) * 2 + half) for half in (0, 1)]
            for bit in range(PIECE):
                sign = (rows & 1 << bit).below(1).select(one.like(-1), one)
                piece.carried = [sign.fma(quads[bit // QUAD].lane(bit % QUAD), piece.carried[0])]
        scales = arena.array(token, Field.SIGN_SCALES, _QUADS).load(has_signs * (strip * QUADS + quad))
        up = arena.array(token, Field.UP, _QUADS).after(strip * rank * QUADS)
        return piece.carried[0].fma(scales, _product(kernel, up, self._reduced.after(token * REDUCED_WIDTH), rank))
