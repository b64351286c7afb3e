"""A kernel whose body is run by each thread of a workgroup."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from aot.kernels.dispatch import Kernel
from aot.kernels.vectors import Buffer, Index, Loop, Value
from aot.quant.formats import Format
from runtime.format.layout import BLOCK_ROWS

THREADS = 128  # This and 16 KB of shared memory are what every Vulkan device has.
QUAD = 4  # The widest vector of SPIR-V. Of 32-bit lanes, it is also the widest load of any GPU.
# In a matmul, a thread takes a quad of a row block's rows and a piece of their inputs at a time.
PIECE = 8
QUADS = BLOCK_ROWS // QUAD
SLICES = THREADS // QUADS  # Threads that share a row's inputs.


class GpuKernel(Kernel):
    attributes = (
        "attributes {translation_info = #iree_codegen.translation_info<"
        f"pipeline = #iree_codegen.no_pipeline workgroup_size = [{THREADS}, 1, 1]>}}"
    )
    # Tokens vary fastest, so workgroups that run together find each other's weights in the cache.
    column_axis = 1

    def __init__(self) -> None:
        super().__init__()
        self.thread = self.emit("gpu.thread_id x", "index")

    def shared(self, element: str, length: int) -> Buffer:
        memref = f"memref<{length}x{element}, #gpu.address_space<workgroup>>"
        return Buffer(self, self.emit(f"memref.alloc() : {memref}", element).name, element, memref)

    def share(self, shared: Buffer, quad: Value) -> None:
        """Put this thread's part of four rows' sums among all the threads', `[SLICES, BLOCK_ROWS]`."""
        for row in range(QUAD):
            shared.store(self.thread * QUAD + row, quad.lane(row))

    def share_table(self, shared: Buffer, fmt: Format) -> None:
        """Put the format's levels in shared memory, if `levels` needs them."""
        if not fmt.is_uniform:
            with self.spread(1):
                for code, level in enumerate(fmt.levels):
                    shared.store(code, self.constant(level, "f32"))
            self.barrier()

    @staticmethod
    def levels(shared: Buffer, fmt: Format, codes: Value) -> Value:
        """Return the codes' levels as f32."""
        return (codes + fmt.levels[0]).to("f32") if fmt.is_uniform else shared.gather(codes)

    def lanes_for(self, *sizes: int) -> int:
        return 0

    def reduce(self, x: Buffer, width: int, add: Callable[[Value, Value], Value]) -> Value:
        """Sum each thread's terms, and then the threads' sums. Every thread must reach it."""
        with self.loop(self.thread, width, THREADS, [self.constant(0, "f32")]) as each:
            each.carried = [add(x.load(each.index), each.carried[0])]
        sums = self.shared("f32", THREADS)
        sums.store(self.thread, each.carried[0])
        self.barrier()
        return sums.total(0, THREADS)

    def exp(self, value: Value) -> Value:
        """Use the GPU's own exponential. Its compiler may reorder sums, which undoes the rounding in `exp2`."""
        return value.apply("math.exp")

    def barrier(self) -> None:
        """Wait for all threads. Every thread must reach it, so it cannot stand inside `spread`."""
        self.lines.append("gpu.barrier")

    def spread(self, count: Index) -> AbstractContextManager[Loop]:
        return self.loop(self.thread, count, THREADS)
