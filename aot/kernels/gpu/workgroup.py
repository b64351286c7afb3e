"""A kernel whose body is run by each thread of a workgroup."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from aot.kernels.dispatch import Kernel
from aot.kernels.vectors import Buffer, Index, Loop, Value, type_of, vector_of
from aot.quant.formats import Format
from runtime.format.layout import BLOCK_ROWS, GROUP

THREADS = 128  # This and 16 KB of shared memory are what every Vulkan device has.
QUAD = 4  # The widest vector of SPIR-V. Of 32-bit lanes, it is also the widest load of any GPU.
# In a matmul, a thread takes a quad of a row block's rows and a piece of their inputs at a time.
PIECE = 8
PIECES = GROUP // PIECE
QUADS = BLOCK_ROWS // QUAD


class GpuKernel(Kernel):
    # Tokens vary fastest, so workgroups that run together find each other's weights in the cache.
    column_axis = 1

    def __init__(self, threads: int = THREADS, subgroup: int | None = None) -> None:
        """With a `subgroup`, the device must run the kernel in subgroups of that size."""
        super().__init__()
        self.threads = threads
        self.slices = threads // QUADS  # In a matmul, the threads that share a row's inputs,
        self.partials = self.slices  # and the sums of that row that `share` stores.
        sizes = f"workgroup_size = [{threads}, 1, 1]" + (f" subgroup_size = {subgroup}" if subgroup else "")
        translation = f"#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline {sizes}>"
        self.attributes = f"attributes {{translation_info = {translation}}}"
        self.thread = self.emit("gpu.thread_id x", "index")

    def shared(self, element: str, length: int, lanes: int = 0) -> Buffer:
        """Allocate shared memory: `length` numbers, or vectors of `lanes`."""
        memref = f"memref<{length}x{type_of(element, lanes)}, #gpu.address_space<workgroup>>"
        return Buffer(self, self.emit(f"memref.alloc() : {memref}", element).name, element, memref, lanes)

    def share(self, shared: Buffer, quad: Value, adds: bool = False) -> None:
        """Put this thread's part of four rows' sums among all the threads', `[partials, BLOCK_ROWS]`, or add it."""
        self._put(shared.after(self.thread * QUAD), quad, adds)

    @staticmethod
    def _put(shared: Buffer, quad: Value, adds: bool) -> None:
        for row, value in enumerate(quad.scalars()):
            shared.store(row, shared.load(row) + value if adds else value)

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

    def bits_on_top(self, halves: Value) -> Value:
        """Go by whole words, since Vulkan does not promise 16-bit integers."""
        return vector_of([each for word in halves.view("i32").scalars() for each in (word << 16, word)])

    def lanes_for(self, *sizes: int) -> int:
        return 0

    def reduce(self, x: Buffer, width: int, add: Callable[[Value, Value], Value]) -> Value:
        """Sum each thread's terms, and then the threads' sums. Every thread must reach it."""
        with self.loop(self.thread, width, self.threads, [self.constant(0, "f32")]) as each:
            each.carried = [add(x.load(each.index), each.carried[0])]
        return self.workgroup_sum(each.carried[0])

    def workgroup_sum(self, value: Value) -> Value:
        """Return the sum of all the threads' values. Every thread must reach it."""
        sums = self.shared("f32", self.threads)
        sums.store(self.thread, value)
        self.barrier()
        return sums.total(0, self.threads)

    def exp(self, value: Value) -> Value:
        """Use the GPU's own exponential. Its compiler may reorder sums, which undoes the rounding in `exp2`."""
        return value.apply("math.exp")

    def barrier(self) -> None:
        """Wait for all threads. Every thread must reach it, so it cannot stand inside `spread`."""
        self.lines.append("gpu.barrier")

    def spread(self, count: Index) -> AbstractContextManager[Loop]:
        return self.loop(self.thread, count, self.threads)
