"""The interface between the ops and a target's kernels. `registry.py` has the lowering of each target."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.heads import AttentionSpec
from aot.kernels.matmul import MatmulSpec
from aot.kernels.sparse import SparseSpec, join


class Ref(NamedTuple):
    """A tensor in the module that is being written."""

    value: Any  # The compiler's value, or turbine's description while an op is only being declared.
    dtype: torch.dtype
    shape: tuple[Any, ...]  # A size that is known only at run time is not an int.

    def rows(self, name: str = "tokens") -> Dim:
        """Return the first axis's size, or `name` if it varies."""
        return self.shape[0] if isinstance(self.shape[0], int) else name


Refs = Sequence[Ref | None]


class NormRef(NamedTuple):
    weight: Ref
    epsilon: float
    width: int  # Without padding.


class Emit(Protocol):
    def __call__(self, kernel: Function, *operands: Ref | None) -> list[Ref]:
        """Dispatch the kernel on the operands that are not None, and return its results."""


class Lowering(Protocol):
    """The kernels of one target. Each method emits all of an op's dispatches, and returns the op's results.

    `tenancy` is each token's tenant, and a delta buffer. `routes` is `experts, starts`, which `tiling.py` describes.
    """

    kernel_class: type[Kernel]  # For the small kernels, whose source all targets share.
    dynamic_cache_shape: bool  # If not, the step is traced with a nominal length for its caches and slots.

    def rms_norm(self, emit: Emit, x: Ref, norm: NormRef, tenancy: Refs = ()) -> list[Ref]: ...

    def linear(self, emit: Emit, spec: MatmulSpec, x: Ref, operands: Refs, norm: NormRef | None) -> list[Ref]:
        """Emit a dense Linear, stacked experts or a tenant's head. `operands` is as `MatmulSpec` lists them."""

    def delta_linear(self, emit: Emit, spec: MatmulSpec, x: Ref, operands: Refs, tenancy: Refs) -> list[Ref]:
        """Emit a Linear with each token's delta. `operands` is `weight, scales, bias, residual`."""

    def attention(self, emit: Emit, spec: AttentionSpec, inputs: Refs, cache: Ref, read_slots: Ref) -> list[Ref]:
        """Emit the cache write and attention. `inputs` is `qkv, rotations, metadata, norm weight`."""

    def sparse_kernels(self, spec: SparseSpec) -> tuple[Function, Function]:
        """Return the kernels that prune and that multiply, for `sparse_linear`."""

    def sparse_linear(
        self, emit: Emit, spec: SparseSpec, inputs: Refs, matrix: Refs, epilogue: Refs, routes: Refs
    ) -> list[Ref]:
        """Prune `x, rules, stats, norm weight`, multiply by `weight, scales`, and join with the `epilogue`."""
        prune, multiply = self.sparse_kernels(spec)
        pruned, stats = emit(prune, *inputs, *routes)
        (sums,) = emit(multiply, pruned, *matrix, *routes)
        (y,) = emit(join(self.kernel_class(), spec), sums, *epilogue, *routes)
        return [y, stats]
