"""The interface between the ops and a target's kernels. `registry.py` has the lowering of each target."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from aot.kernels.delta_net import DeltaNetSpec
from aot.kernels.dispatch import Dim, Function, Kernel
from aot.kernels.heads import AttentionSpec
from aot.kernels.matmul import MatmulSpec
from aot.kernels.sparse import SparseSpec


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


class Input(NamedTuple):
    """What a matmul reads: `x`, after any norm, times any input scales."""

    x: Ref
    norm: NormRef | None = None
    scales: Ref | None = None


class AttentionRefs(NamedTuple):
    inputs: Refs  # `qkv, rotations, metadata, any norm weight, any smoothing`
    cache: Ref
    read_slots: Ref
    sink_logits: Ref | None


class Emit(Protocol):
    def __call__(self, kernel: Function, *operands: Ref | None) -> list[Ref]:
        """Dispatch the kernel on the operands that are not None, and return its results."""


class Lowering(Protocol):
    """The kernels of one target. A method with `emit` makes all of an op's dispatches, and returns its results.

    `tenancy` is each token's tenant, and a delta buffer.
    """

    folds_splits: bool = False  # Whether its sparse product does as `SparseSpec.folds` tells.
    dynamic_cache_shape: bool  # If not, the step is traced with a nominal length for its caches and slots.
    maps_arguments: bool = False  # Whether the step's small arguments and its results lie in the host's memory.
    for_prefill: str | None = None  # The name of another lowering, for an entry point that takes many tokens.

    def new_kernel(self) -> Kernel:
        """Start one of the small kernels, whose source all targets share."""

    def rms_norm(self, emit: Emit, x: Ref, norm: NormRef, tenancy: Refs = ()) -> list[Ref]: ...

    def linear(self, emit: Emit, spec: MatmulSpec, source: Input, operands: Refs) -> list[Ref]:
        """Emit any kind of matmul. `operands` is as `MatmulSpec` lists them: with a delta, the tenancy is last."""

    def attention(self, emit: Emit, spec: AttentionSpec, operands: AttentionRefs) -> list[Ref]:
        """Emit any cache write, and attention. Return the cache and the output."""

    def delta_rule(self, spec: DeltaNetSpec) -> Function:
        """Return the middle one of Gated DeltaNet's three kernels. All targets share the others."""

    def sparse_kernels(self, spec: SparseSpec) -> tuple[Function, Function]:
        """Return a sparse Linear's kernels that prune and that multiply. All targets share the one that joins."""
