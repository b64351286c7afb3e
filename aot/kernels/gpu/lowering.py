"""The dispatches of each op on any GPU: the portable lowering. `fast/lowering.py` overrides some of them."""

from aot.kernels.delta_net import DeltaNetSpec
from aot.kernels.dispatch import Function
from aot.kernels.gpu import attention, delta, matmul, sparse
from aot.kernels.gpu.delta_rule import delta_rule
from aot.kernels.gpu.norm import normalize
from aot.kernels.gpu.workgroup import GpuKernel
from aot.kernels.heads import AttentionSpec
from aot.kernels.lowering import AttentionRefs, Emit, Input, Lowering, NormRef, Ref, Refs
from aot.kernels.matmul import MatmulSpec
from aot.kernels.sparse import SparseSpec


class GpuLowering(Lowering):
    dynamic_cache_shape = True  # A nominal length gives wrong logits on Vulkan.

    def new_kernel(self) -> GpuKernel:
        return GpuKernel()

    def rms_norm(self, emit: Emit, x: Ref, norm: NormRef, tenancy: Refs = ()) -> list[Ref]:
        kernel = normalize(self.new_kernel(), x.rows(), x.shape[1], norm.epsilon, norm.width, bool(tenancy))
        return emit(kernel, x, norm.weight, *tenancy)

    def linear(self, emit: Emit, spec: MatmulSpec, source: Input, operands: Refs) -> list[Ref]:
        x, norm, input_scales = source
        prepared = emit(delta.prepare(spec.tokens, x.shape[1]), x, *operands[-2:]) if spec.delta else []
        x = self.rms_norm(emit, x, norm)[0] if norm else x
        return emit(matmul.matmul(spec), x, input_scales, *operands, *prepared)

    def attention(self, emit: Emit, spec: AttentionSpec, operands: AttentionRefs) -> list[Ref]:
        inputs, cache, read_slots, sink_logits = operands
        if spec.heads.writes:
            (cache,) = emit(attention.write(spec), *inputs, cache)
        return [cache, *emit(attention.attend(spec), *inputs, cache, read_slots, sink_logits)]

    def delta_rule(self, spec: DeltaNetSpec) -> Function:
        return delta_rule(spec)

    def sparse_kernels(self, spec: SparseSpec) -> tuple[Function, Function]:
        return sparse.prune(spec), sparse.multiply(spec)
