"""The dispatches of each op on a GPU with shuffles and packed dots. Float and sparse Linears keep the portable ones."""

from collections.abc import Iterator

from aot.kernels.gpu import delta
from aot.kernels.gpu.fast import attention, cooperative, matrix_units, tiles
from aot.kernels.gpu.fast.activations import quantize
from aot.kernels.gpu.fast.attention_team import team_shape
from aot.kernels.gpu.fast.isa import Amd, GpuIsa, Nvidia, Spirv, SubgroupKernel
from aot.kernels.gpu.fast.matvec import matvec, matvec_threads, rounds_its_input
from aot.kernels.gpu.lowering import GpuLowering
from aot.kernels.heads import AttentionSpec
from aot.kernels.lowering import AttentionRefs, Emit, Input, Lowering, Ref, Refs
from aot.kernels.matmul import MatmulSpec, NormSettings
from runtime.format.stages import Activation
from runtime.system.vulkan import COOPERATIVE_SIZES, SUBGROUP_SIZES, target_name

Matrices = matrix_units.MatrixUnit | int  # A number is the size of Vulkan's cooperative matrices.


class FastLowering(GpuLowering):
    """For one token or a few. It is right for any number, but reads the weights again for every eight."""

    maps_arguments = True

    def __init__(self, isa: GpuIsa, for_prefill: str | None = None) -> None:
        self.isa, self.for_prefill = isa, for_prefill

    def new_kernel(self) -> SubgroupKernel:
        return SubgroupKernel(self.isa)

    def linear(self, emit: Emit, spec: MatmulSpec, source: Input, operands: Refs) -> list[Ref]:
        if not spec.fmt.quantized:
            return super().linear(emit, spec, source, operands)
        if spec.delta and spec.scaled:  # The signs would read the base's activations, which are scaled.
            return self._delta_apart(emit, spec, source, operands)
        x = source.x
        prepared = emit(delta.prepare(spec.tokens, x.shape[1]), x, *operands[-2:]) if spec.delta else []
        inputs, settings = _floats(source)
        if not rounds_its_input(spec):
            inputs = emit(quantize(self.isa, spec, settings, matvec_threads(self.isa, spec)), *inputs)
        return emit(matvec(self.isa, spec, settings), *inputs, *operands, *prepared)

    def _delta_apart(self, emit: Emit, spec: MatmulSpec, source: Input, operands: Refs) -> list[Ref]:
        """Make the base's product the residual of a second matmul, which adds each token's delta."""
        weight, scales, bias, residual, *tenancy = operands
        base = spec._replace(bias=False, activation=Activation.NONE, delta=False)
        (product,) = self.linear(emit, base, source, [weight, scales, residual])
        only_delta = spec._replace(base=False, residual=True, split=(), scaled=False)
        return self.linear(emit, only_delta, Input(source.x), [bias, product, *tenancy])

    def attention(self, emit: Emit, spec: AttentionSpec, operands: AttentionRefs) -> list[Ref]:
        inputs, cache, read_slots, sink_logits = operands
        if not (shape := team_shape(self.isa, spec, has_tiles=False)):
            return super().attention(emit, spec, operands)
        attend = attention.split(self.isa, spec, shape)
        if spec.heads.writes and spec.tokens != 1:
            (cache,) = emit(attention.write(self.isa, spec, shape), *inputs, cache)
        *written, stats, sums = emit(attend, *inputs, cache, read_slots)
        return [*(written or [cache]), *emit(attention.merge(self.isa, spec, shape), stats, sums, sink_logits)]


class PrefillLowering(FastLowering):
    """For a long prompt, in tiles."""

    def __init__(self, isa: GpuIsa, matrices: Matrices) -> None:
        super().__init__(isa)
        self.matrices = matrices

    def linear(self, emit: Emit, spec: MatmulSpec, source: Input, operands: Refs) -> list[Ref]:
        if not (spec.fmt.quantized and spec.base) or spec.tenant_head:
            return super().linear(emit, spec, source, operands)
        if spec.delta:
            return self._delta_apart(emit, spec, source, operands)
        floats, norm = _floats(source)
        if isinstance(self.matrices, int):
            prepare = cooperative.narrow(self.isa, spec, norm)
            multiply = cooperative.matmul(self.isa, self.matrices, spec)
        else:
            prepare, multiply = quantize(self.isa, spec, norm), tiles.matmul(self.isa, self.matrices, spec, bool(norm))
        return emit(multiply, *emit(prepare, *floats), *operands)

    def attention(self, emit: Emit, spec: AttentionSpec, operands: AttentionRefs) -> list[Ref]:
        inputs, cache, read_slots, sink_logits = operands
        if not (shape := team_shape(self.isa, spec, has_tiles=True)):
            return super().attention(emit, spec, operands)
        if spec.heads.writes:
            (cache,) = emit(attention.write(self.isa, spec, shape), *inputs, cache)
        return [cache, *emit(attention.tiled(self.isa, spec, shape), *inputs, cache, read_slots, sink_logits)]


def _floats(source: Input) -> tuple[Refs, NormSettings | None]:
    """Return the operands that `declare_floats` lists, and the settings of any norm."""
    x, norm, scales = source
    return ([x, norm.weight, scales], (norm.epsilon, norm.width)) if norm else ([x, scales], None)


GPUS: dict[str, tuple[GpuIsa, Matrices]] = {
    "dp4a": (Nvidia(32), matrix_units.PackedDots()),
    "mma": (Nvidia(32), matrix_units.Mma()),
    "rdna3": (Amd(32), matrix_units.Rdna3Wmma()),
    "rdna4": (Amd(32), matrix_units.Rdna4Wmma()),
    "cdna2": (Amd(64), matrix_units.Cdna2Mfma()),
    "cdna3": (Amd(64), matrix_units.Cdna3Mfma()),
    **{target_name(size): (Spirv(size), matrix_units.NarrowPackedDots()) for size in SUBGROUP_SIZES[:-1]},
    target_name(32): (Spirv(32), matrix_units.PackedDots()),
    **{target_name(size, matrix): (Spirv(size), matrix) for size, matrix in COOPERATIVE_SIZES.items()},
}


def lowerings(name: str, isa: GpuIsa, matrices: Matrices) -> Iterator[tuple[str, Lowering]]:
    """Yield a GPU's two lowerings, each after its name."""
    yield name, FastLowering(isa, for_prefill=f"{name}/prefill")
    yield f"{name}/prefill", PrefillLowering(isa, matrices)
