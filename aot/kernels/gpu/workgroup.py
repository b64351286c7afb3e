"""A kernel whose body is run by each thread of a workgroup."""

from contextlib import AbstractContextManager

from aot.kernels.dispatch import Kernel
from aot.kernels.vectors import Buffer, Index, Loop, Value
from aot.quant.formats import Format
from runtime.format.layout import STRIP

THREADS = 128  # This and 16 KB of shared memory are what every Vulkan device has.
QUAD = 4  # The widest vector of SPIR-V. Of 32-bit lanes, it is also the widest load of any GPU.
# In a matmul, a thread takes a quad of a strip's rows and a piece of their inputs at a time.
PIECE = 8
QUADS = STRIP // QUAD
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
        """Puts this thread's part of four rows' sums among all the threads', `[SLICES, STRIP]`."""
        for row in range(QUAD):
            shared.store(self.thread * QUAD + row, quad.lane(row))

    def share_table(self, shared: Buffer, form: Format) -> None:
        """For `levels`."""
        if not form.is_even:
            with self.spread(1):
                for code, level in enumerate(form.levels):
                    shared.store(code, self.constant(level, "f32"))
            self.barrier()

    @staticmethod
    def levels(shared: Buffer, form: Format, codes: Value) -> Value:
        """As f32."""
        return (codes + form.levels[0]).to("f32") if form.is_even else shared.gather(codes)

    def sum(self, value: Value) -> Value:
        """Of all the threads' f32 values. Every thread must reach it."""
        values = self.shared("f32", THREADS)
        values.store(self.thread, value)
        self.barrier()
        return values.total(0, THREADS)

    def exp(self, value: Value) -> Value:
        """A GPU's compiler may reorder sums, which undoes the rounding that `exp2` relies on."""
        return value.apply("math.exp")

    def barrier(self) -> None:
        """Every thread must reach it, so it cannot stand inside `spread`."""
        self.lines.append("gpu.barrier")

    def spread(self, count: Index) -> AbstractContextManager[Loop]:
        return self.loop(self.thread, count, THREADS)
