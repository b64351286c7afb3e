"""The compiled model's Linears: dense, sparse, and the vocabulary's. `weights.py` fills their placeholder tensors.

Widths are padded with zeros to a multiple of the weight group, so no kernel has an edge case.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aot.ops import inputs, tenants
from aot.ops.linear import Norm, linear, normalized
from aot.ops.routing import Routes
from aot.ops.sparse import sparse_linear
from aot.quant.formats import FORMATS, Format
from aot.quant.panels import Panels, panel_format
from aot.quant.parts import into_parts, offsets, spell
from runtime.format.layout import BLOCK_ROWS, GROUP, round_up
from runtime.format.sparsity import FIRST_COUNT, KINDS, kind_of
from runtime.format.spec import ModelSpec
from runtime.format.stages import Activation, LinearStage

Deltas = tuple[Tensor, ...]  # Each token's tenant, and a Linear's delta buffer. Empty in a build without tenants.


class Storage(NamedTuple):
    """How a Linear's matrix is stored."""

    fmt: str  # Or, if `can_split` allows it, one for each projection, with spaces between them.
    is_reordered: bool = False  # Whether its columns are permuted, as by GPTQ's act-order. The inputs then are too.
    is_scaled: bool = False  # Whether it has the input scales of `aot/quant/scaling.py`.

    @classmethod
    def of(cls, formats: Sequence[Format], **fields: bool) -> "Storage":
        """Return the storage of projections in these formats."""
        return cls(" ".join(each.name for each in (formats if len(set(formats)) > 1 else formats[:1])), **fields)

    @property
    def formats(self) -> list[Format]:
        return [FORMATS[name] for name in self.fmt.split()]


@dataclass
class SparsityStats:
    """Holds the stats of `runtime/format/sparsity.py` during a step. Each op that prunes replaces them."""

    rows: Tensor


class Operands(NamedTuple):
    """What a Linear's base matmul takes beside its input."""

    norm: "RMSNorm | None"
    residual: Tensor | None
    stats: SparsityStats | None
    routes: Routes | None
    is_last: bool  # If not, a tenant's delta follows, and applies the bias and the gate.


def is_rule(name: str) -> bool:
    """Return whether a parameter tells what to prune, and so does not come from the checkpoint."""
    return name.endswith((".rules", ".constants"))


def _expert_rows(routes: Routes | None) -> tuple[Tensor | None, Tensor | None]:
    return (routes.experts, routes.starts) if routes else (None, None)


class RMSNorm(nn.Module):
    """RMSNorm as an op of its own. Without tenants, the Linear after it fuses it instead."""

    weight: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.epsilon, self.width = spec.rms_norm_eps, spec.hidden_size
        self.register_buffer("weight", torch.empty(round_up(self.width, GROUP)))

    def operands(self) -> Norm:
        return self.weight, self.epsilon, self.width

    def forward(self, x: Tensor, deltas: Deltas, lowering: str) -> Tensor:
        if not deltas:
            return normalized(x, *self.operands(), lowering)
        return tenants.tenant_rms_norm(x, self.weight, *deltas, self.epsilon, self.width, lowering)


class Linear(nn.Module):
    """A matmul on packed weights, with any norm before it, and any bias, activation or residual after it."""

    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    order: Tensor | None
    input_scales: Tensor | None
    experts: Sequence["Linear"] = ()  # If it stacks experts, a Linear that describes each one's part of its tensors.

    def __init__(
        self,
        inputs: int,
        rows: Sequence[int],
        storage: Storage,
        lowering: str,
        bias: bool = False,
        activation: Activation = Activation.NONE,
    ) -> None:
        """`rows` has those of each projection."""
        super().__init__()
        self.storage, self.lowering, self.rows = storage, lowering, rows
        self.activation, self.gated = activation, bool(activation)
        self.fmt = self.stored_fmt = fmt = storage.formats[0]
        self.weight_count = inputs * sum(rows)
        row_blocks = round_up(sum(rows), GROUP * (2 if activation else 1)) // BLOCK_ROWS
        groups = round_up(inputs, GROUP) // GROUP
        self.blocks = row_blocks, groups
        firsts = [each // BLOCK_ROWS for each in rows[: len(storage.formats) - 1]]
        self.row_blocks = [*firsts, row_blocks - sum(firsts)]  # Those in each of the storage's formats.
        self.parts = into_parts(storage.formats, self.row_blocks)
        (weight, scales), dtype = self.parts[0].shapes(groups), fmt.dtype
        if len(self.parts) > 1:
            (weight, scales), dtype = ((each,) for each in offsets(self.parts, groups)[-1]), torch.uint8
        self.register_buffer("weight", torch.empty(weight, dtype=dtype))
        self.register_buffer("scales", torch.empty(scales, dtype=torch.float16) if fmt.quantized else None)
        self.register_buffer("input_scales", torch.empty(groups * GROUP) if storage.is_scaled else None)
        self.register_buffer("bias", torch.empty(row_blocks * BLOCK_ROWS) if bias else None)
        self.register_buffer("order", torch.empty(inputs, dtype=torch.int32) if storage.is_reordered else None)

    @property
    def can_split(self) -> bool:
        """Whether its projections may differ in format. Each must be whole row blocks, one after another."""
        return len(self.rows) > 1 and not self.gated and not any(each % BLOCK_ROWS for each in self.rows[:-1])

    @property
    def formats(self) -> list[Format]:
        """The format of each projection."""
        return self.storage.formats if len(self.parts) > 1 else [self.fmt] * len(self.rows)

    def matrices(self, name: str) -> dict[str, "Linear"]:
        """Return its experts by name, or else itself."""
        return {f"{name}.{number}": each for number, each in enumerate(self.experts)} or {name: self}

    def forward(
        self,
        x: Tensor,
        deltas: Deltas,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        stats: SparsityStats | None = None,
        routes: Routes | None = None,
    ) -> Tensor:
        """Apply the base's weights and each token's delta. Stacked experts take `routes`, and no norm or residual."""
        if norm and (deltas or self.order is not None):
            x, norm = norm(x, deltas, self.lowering), None
        ordered = x if self.order is None else inputs.reorder(x, self.order, *_expert_rows(routes), self.lowering)
        operands = Operands(norm, residual, stats, routes, is_last=not deltas)
        if not deltas:
            return self._base(ordered, operands)
        weights: tuple[Tensor | None, ...] = (self.weight, self.scales, self.input_scales)
        # A delta sees every input in the original order, so these cannot share its dispatch.
        if routes or self.order is not None or isinstance(self, SparseLinear):
            weights, residual = (None, None, None), self._base(ordered, operands)
        bias = self.bias
        if routes and bias is not None:
            bias, residual = (
                None,
                tenants.add_expert_biases(residual, bias, *_expert_rows(routes), *deltas, self.lowering),
            )
        options = self.activation.value, spell(self.parts), self.lowering
        return tenants.delta_linear(x, *weights, bias, residual, *deltas, *options)

    def ending(self, operands: Operands) -> tuple[Tensor | None, Activation]:
        """Return the bias and the activation, unless a delta's op is to apply them."""
        return (self.bias, self.activation) if operands.is_last else (None, Activation.NONE)

    def _base(self, x: Tensor, operands: Operands) -> Tensor:
        norm, (bias, activation) = operands.norm, self.ending(operands)
        fused = norm.operands() if norm else None, bias, operands.residual, activation
        return linear(x, self.weight, self.scales, self.parts, self.lowering, *fused, self.input_scales)


class SparseLinear(Linear):
    """A Linear that skips its small inputs (SCAP), with a mode and a threshold for each projection."""

    rules: Tensor
    constants: Tensor
    can_split = False  # It takes parts, but widens them all to one format.

    def __init__(self, stage: LinearStage, storage: Storage, lowering: str, beside: Sequence[Format] = ()) -> None:
        """Choose a panel format that also holds the formats `beside` it, which are the other experts'."""
        super().__init__(
            stage.in_features, [*stage.projections.values()], storage, lowering, stage.has_bias, stage.activation
        )
        self.stored_fmt = fmt = panel_format(*storage.formats, *beside)
        row_blocks, groups = self.blocks
        *firsts, _ = stage.projections.values()
        parts = [row_blocks * BLOCK_ROWS // 2] * 2 if self.gated else [*firsts, row_blocks * BLOCK_ROWS - sum(firsts)]
        self.panels = panels = Panels(fmt, tuple(parts), groups)
        self._width = stage.in_features
        self._stats_column = FIRST_COUNT + KINDS.index(kind_of(next(iter(stage.projections))))
        self.weight = torch.empty(panels.items, dtype=fmt.dtype)
        self.scales = torch.empty(panels.scale_rows * panels.rows, dtype=torch.float16) if fmt.quantized else None
        self.register_buffer("rules", torch.empty(len(parts), 2))
        self.register_buffer("constants", torch.empty(panels.rows))

    def _base(self, x: Tensor, operands: Operands) -> Tensor:
        (norm, residual, stats, routes, _), (bias, activation) = operands, self.ending(operands)
        assert stats
        norm_weight, epsilon, _ = norm.operands() if norm else (None, 0.0, 0)
        tensors = self.rules, stats.rows, self.weight, self.constants, self.scales
        fused = norm_weight, self.input_scales, bias, residual, *_expert_rows(routes)
        shape = (
            self._width,
            self._stats_column,
            " ".join(map(str, self.panels.parts)),
            int(self.gated),
            activation.value,
        )
        y, stats.rows = sparse_linear(x, *tensors, *fused, epsilon, *shape, self.stored_fmt.name, self.lowering)
        return y


class Table(Linear):
    """An embedding, the LM head, or both. A tenant replaces one, so with tenants it has no input scales."""

    def __init__(self, width: int, vocab_size: int, storage: Storage, lowering: str) -> None:
        super().__init__(width, [vocab_size], storage, lowering)

    def embed(self, metadata: Tensor, deltas: Deltas, factor: float) -> Tensor:
        settings = self.fmt.name, float(factor), self.lowering
        if not deltas:
            return inputs.embed(metadata, self.weight, self.scales, self.input_scales, *settings)
        return tenants.tenant_embed(metadata, self.weight, self.scales, *deltas, *settings)

    def logits(self, x: Tensor, deltas: Deltas) -> Tensor:
        if not deltas:
            return self(x, deltas)
        return tenants.tenant_head(x, self.weight, self.scales, *deltas, self.fmt.name, self.lowering)
