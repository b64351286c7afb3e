"""The model's Linears: dense, sparse, and the tables. Their tensors are placeholders that `weights.py` fills.

Widths are padded with zeros to a multiple of the weight group, so no kernel has an edge case. Projections of one
input are one Linear.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aot.kernels.sparse import Joining
from aot.ops import inputs, tenants
from aot.ops.linear import Norm, linear, normalized
from aot.ops.routing import Routes
from aot.ops.sparse import sparse_linear
from aot.quant.formats import FORMATS, Format
from aot.quant.panels import Panels, for_panels
from runtime.format.layout import GROUP, STRIP, round_up
from runtime.format.sparsity import FIRST_COUNT, KINDS, kind_of
from runtime.format.spec import ModelSpec
from runtime.format.stages import LinearStage

Deltas = tuple[Tensor, ...]  # Each token's tenant, and a Linear's arena. Empty in a build without tenants.


class Storage(NamedTuple):
    """Of a Linear's matrix."""

    form: str
    is_reordered: bool = False  # Its columns are in an order of their own, which the inputs are put into.


@dataclass
class SparsityStats:
    """Whatever prunes replaces the rows, which `runtime/format/sparsity.py` describes."""

    rows: Tensor


def is_rule(name: str) -> bool:
    """Whether a parameter tells what to prune, and so does not come from the checkpoint."""
    return name.endswith((".rules", ".constants"))


def _runs(routes: Routes | None) -> tuple[Tensor | None, Tensor | None]:
    return (routes.experts, routes.starts) if routes else (None, None)


class RMSNorm(nn.Module):
    weight: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.epsilon, self.width = spec.rms_norm_eps, spec.hidden_size
        self.register_buffer("weight", torch.empty(round_up(self.width, GROUP)))

    def operands(self) -> Norm:
        return self.weight, self.epsilon, self.width

    def forward(self, x: Tensor, deltas: Deltas, lowering: str) -> Tensor:
        """Without tenants, a Linear after it can do this in passing."""
        if not deltas:
            return normalized(x, *self.operands(), lowering)
        return tenants.own_norm(x, self.weight, *deltas, self.epsilon, self.width, lowering)


class Linear(nn.Module):
    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    order: Tensor | None
    members: Sequence["Linear"] = ()  # Of a bank of experts: a Linear like each one's part of its tensors.

    def __init__(
        self, inputs: int, outputs: int, storage: Storage, lowering: str, bias: bool = False, gated: bool = False
    ) -> None:
        super().__init__()
        self.form = self.stored_form = form = FORMATS[storage.form]
        self.lowering, self.gated, self.weight_count = lowering, gated, inputs * outputs * (2 if gated else 1)
        self.blocks = blocks = (
            round_up(outputs, GROUP) * (2 if gated else 1) // STRIP,
            round_up(inputs, GROUP) // GROUP,
        )
        self.register_buffer("weight", torch.empty(*blocks, *form.block_shape, dtype=form.dtype))
        scales = torch.empty(blocks[0], form.scale_rows(blocks[1]), STRIP, dtype=torch.float16)
        self.register_buffer("scales", scales if form.quantized else None)
        self.register_buffer("bias", torch.empty(blocks[0] * STRIP) if bias else None)
        self.register_buffer("order", torch.empty(inputs, dtype=torch.int32) if storage.is_reordered else None)

    def matrices(self, name: str) -> dict[str, "Linear"]:
        """Itself, or its members."""
        return {f"{name}.{number}": each for number, each in enumerate(self.members)} or {name: self}

    def forward(
        self,
        x: Tensor,
        deltas: Deltas,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        stats: SparsityStats | None = None,
        routes: Routes | None = None,
    ) -> Tensor:
        """Only a bank takes `routes`, and it takes no norm or residual."""
        if norm and (deltas or self.order is not None):
            x, norm = norm(x, deltas, self.lowering), None
        ordered = x if self.order is None else inputs.reorder(x, self.order, *_runs(routes), self.lowering)
        if not deltas:
            return self._base(ordered, norm, residual, stats, routes, is_all=True)
        weights: tuple[Tensor | None, ...] = (self.weight, self.scales)
        # A delta sees every input, in its own order.
        if routes or self.order is not None or isinstance(self, SparseLinear):
            weights, residual = (None, None), self._base(ordered, None, residual, stats, routes, is_all=False)
        return tenants.delta_linear(
            x, *weights, self.bias, residual, *deltas, int(self.gated), self.form.name, self.lowering
        )

    def _base(
        self,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        stats: SparsityStats | None,
        routes: Routes | None,
        is_all: bool,
    ) -> Tensor:
        """Unless it `is_all`, the bias and the gate are left for after a tenant's delta."""
        operands = (norm.operands() if norm else None, self.bias if is_all else None, residual, self.gated and is_all)
        return linear(x, self.weight, self.scales, self.form, self.lowering, *operands)


class SparseLinear(Linear):
    """It has a mode and a threshold for each projection."""

    rules: Tensor
    constants: Tensor

    def __init__(self, stage: LinearStage, storage: Storage, lowering: str, beside: Sequence[Format] = ()) -> None:
        """Its panels could hold the formats `beside` it too."""
        super().__init__(stage.in_features, stage.out_features, storage, lowering, stage.has_bias, stage.is_gated)
        self.stored_form = form = for_panels(self.form, *beside)
        (strips, groups), rows = self.blocks, list(stage.projections.values())
        parts = [strips * STRIP // 2] * 2 if self.gated else [*rows[:-1], strips * STRIP - sum(rows[:-1])]
        self.panels = panels = Panels(form, tuple(parts), groups)
        self._width, self._column = stage.in_features, FIRST_COUNT + KINDS.index(kind_of(next(iter(stage.projections))))
        self.weight = torch.empty(panels.items, dtype=form.dtype)
        self.scales = torch.empty(panels.scale_rows * panels.rows, dtype=torch.float16) if form.quantized else None
        self.register_buffer("rules", torch.empty(len(parts), 2))
        self.register_buffer("constants", torch.empty(panels.rows))

    def _base(
        self,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        stats: SparsityStats | None,
        routes: Routes | None,
        is_all: bool,
    ) -> Tensor:
        assert stats
        gains, epsilon, _ = norm.operands() if norm else (None, 0.0, 0)
        joining = Joining.FOLLOW if not self.gated else Joining.SWIGLU if is_all else Joining.ALTERNATE
        tensors = (
            self.rules,
            stats.rows,
            self.weight,
            self.constants,
            self.scales,
            gains,
            self.bias if is_all else None,
        )
        shape = (self._width, self._column, " ".join(map(str, self.panels.parts)), joining.value)
        y, stats.rows = sparse_linear(
            x, *tensors, residual, *_runs(routes), epsilon, *shape, self.stored_form.name, self.lowering
        )
        return y


class Table(Linear):
    """The embedding, the head, or both. A tenant replaces one rather than adding to it."""

    def __init__(self, spec: ModelSpec, storage: Storage, lowering: str) -> None:
        super().__init__(spec.hidden_size, spec.vocab_size, storage, lowering)

    def embed(self, table: Tensor, deltas: Deltas) -> Tensor:
        op = tenants.own_embed if deltas else inputs.embed
        return op(table, self.weight, self.scales, *deltas, self.form.name, self.lowering)

    def logits(self, x: Tensor, deltas: Deltas) -> Tensor:
        if not deltas:
            return self(x, deltas)
        return tenants.own_head(x, self.weight, self.scales, *deltas, self.form.name, self.lowering)
