"""The dispatches of each op on a CPU."""

from aot.kernels.cpu import activations, attention, delta, matmul, sparse
from aot.kernels.cpu.delta_rule import delta_rule
from aot.kernels.cpu.isa import Isa
from aot.kernels.delta_net import DeltaNetSpec
from aot.kernels.dispatch import Function, Kernel
from aot.kernels.heads import AttentionSpec
from aot.kernels.lowering import AttentionRefs, Emit, Input, Lowering, NormRef, Ref, Refs
from aot.kernels.matmul import MatmulSpec
from aot.kernels.sparse import SparseSpec
from aot.quant.formats import F32, Format
from runtime.format.layout import GROUP


class CpuLowering(Lowering):
    dynamic_cache_shape = False
    folds_splits = True

    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    def new_kernel(self) -> Kernel:
        return Kernel()

    def rms_norm(self, emit: Emit, x: Ref, norm: NormRef, tenancy: Refs = ()) -> list[Ref]:
        return self._prepare(emit, (F32,), Input(x, norm), tenancy)

    def linear(self, emit: Emit, spec: MatmulSpec, source: Input, operands: Refs) -> list[Ref]:
        x = source.x
        prepared = emit(delta.prepare(spec.fmt, spec.tokens, spec.groups), x, *operands[-2:]) if spec.delta else []
        inputs = self._prepare(emit, spec.input_formats, source) if spec.base else [x]
        return emit(matmul.matmul(self.isa, spec), *inputs, *operands, *prepared)

    def attention(self, emit: Emit, spec: AttentionSpec, operands: AttentionRefs) -> list[Ref]:
        inputs, cache, read_slots, sink_logits = operands
        attend = attention.attend(self.isa, spec)
        if spec.tokens == 1:
            *written, partitions = emit(attend, *inputs, cache, read_slots)
            return [*(written or [cache]), *emit(attention.merge(self.isa, spec), partitions, sink_logits)]
        if spec.heads.writes:
            (cache,) = emit(attention.write(self.isa, spec), *inputs, cache)
        return [cache, *emit(attend, *inputs, cache, read_slots, sink_logits)]

    def delta_rule(self, spec: DeltaNetSpec) -> Function:
        return delta_rule(self.isa, spec)

    def sparse_kernels(self, spec: SparseSpec) -> tuple[Function, Function]:
        return activations.prune(self.isa, spec), sparse.multiply(self.isa, spec)

    def _prepare(self, emit: Emit, formats: tuple[Format, ...], source: Input, tenancy: Refs = ()) -> list[Ref]:
        """Return the input as each format reads it, which is rounded to int8 if the weights are quantized."""
        x, norm, scales = source
        if not (norm or scales or formats[0].quantized):
            return [x]
        settings = (norm.epsilon, norm.width) if norm else None
        kernel = activations.prepare(
            self.isa, formats, x.rows(), x.shape[1] // GROUP, settings, bool(scales), bool(tenancy)
        )
        return emit(kernel, x, norm.weight if norm else None, scales, *tenancy)
