"""The compiled step: the forward pass's primitives on the custom ops of `aot/ops/`. It keeps no state between calls."""

import re
from collections.abc import Sequence
from enum import IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from aot.kernels.heads import Heads
from aot.model.forward import run_layer
from aot.model.linears import Deltas, SparsityStats, Table
from aot.ops import blocks, inputs, routing, tenants
from aot.ops.attention import attention
from aot.ops.delta_net import delta_net
from runtime.format.layout import Field
from runtime.format.stages import (
    Attention,
    AttentionStage,
    DeltaNetStage,
    LinearStage,
    MoeStage,
    NormStage,
    PerLayerInputStage,
    Rotary,
)

if TYPE_CHECKING:
    from aot.model.decoder import Decoder


class Rows(IntEnum):
    """Which tokens an op runs on: all, those that need a hidden state, or those that need logits.

    Each is a subset of the one before.
    """

    ALL = 0
    STATES = auto()
    LOGITS = auto()


class StepInputs(NamedTuple):
    metadata: Tensor
    read_slots: Tensor
    state_rows: Tensor
    windowed: Tensor | None = None  # The windowed layers' metadata, if there are others too.
    transitions: Tensor | None = None  # A hybrid's.


def norm_module(weight: str) -> str:
    """Return the name of the RMSNorm that holds one of the checkpoint's weights."""
    return weight.removeprefix("model.").removesuffix(".weight")


def vector_parameter(vector: str) -> str:
    """Return the name under which a layer holds one of the checkpoint's vectors."""
    return re.sub(r"^(layers\.\d+\.)?", "", norm_module(vector)).replace(".", "_")


def rope_parameter(table: int) -> str:
    return f"rope_turns_{table}" if table else "rope_turns"


class CompiledStep:
    """The compiled primitives, with the arguments of one call. Activations are f32 and padded.

    `caches` has the KV caches, and then a hybrid's pools of recurrent states.
    `tenancy` is empty, or the tenants of each of `Rows` and then the spec's `delta_buffers`.
    """

    def __init__(
        self,
        model: "Decoder",
        given: StepInputs,
        caches: Sequence[Tensor],
        tenancy: Sequence[Tensor] = (),
        stats: SparsityStats | None = None,
    ) -> None:
        self._model, self._spec, self._lowering, self._linears = model, model.spec, model.lowering, model.linears
        self._metadata, self._read_slots, self._state_rows, self._windowed, self._transitions = given
        self._tenants = tenancy[: len(Rows)]
        self._delta_buffers = dict(zip(self._spec.delta_buffers, tenancy[len(Rows) :], strict=bool(tenancy)))
        self._rows = Rows.ALL
        self._rotations = dict[Rotary, Tensor]()
        self.stats = stats
        self.tapped: list[Tensor] = []
        self._caches = dict(zip([*self._spec.cached_layers, *self._spec.delta_nets], caches, strict=True))

    @property
    def caches(self) -> list[Tensor]:
        return [*self._caches.values()]

    def deltas(self, module: str, rows: Rows | None = None) -> Deltas:
        """Return a module's tenant arguments, for `rows` or else for the tokens that are still in the stream."""
        if not self._tenants:
            return ()
        return self._tenants[self._rows if rows is None else rows], self._delta_buffers[module]

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return `x[rows]`. The entry point for one token has nothing to choose."""
        is_one = all(isinstance(size, int) and size == 1 for size in (x.shape[0], rows.shape[0]))
        return x if is_one else inputs.gather_rows(x, rows, self._lowering)

    def embed(self) -> Tensor:
        table = self._model.embed_tokens
        self._embedded = table.embed(self._metadata, self.deltas("embed_tokens"), self._spec.embedding_scale)
        return self._embedded

    def decode(self, x: Tensor) -> Tensor:
        """Run every layer, updating `caches` and `tapped`, and return the last one's output for the state rows."""
        self._rotations = {each: self._rotations_of(each) for each in self._spec.rope_tables}
        for layer, stages in enumerate(self._spec.stages):
            if layer in self._model.taps:
                self.tapped.append(self.gather_rows(x, self._state_rows) if self._rows == Rows.ALL else x)
            x = run_layer(stages, self, x)
        return x

    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        linear = self._linears[stage.module]
        return linear(x, self.deltas(stage.module), norm=self._norm(stage), residual=residual, stats=self.stats)

    def attention(self, stage: AttentionStage, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        spec, qk_norm = stage.spec, self._parameter(stage.layer, "qk_norm")
        if self._tenants and qk_norm is not None:
            entry = Field.QK_NORM_WEIGHT.value, 0, 1
            qk_norm = tenants.tenant_vector(qk_norm, *self.deltas(stage.qkv.module), *entry, self._lowering)
        metadata = self._windowed if spec.sliding_window and self._windowed is not None else self._metadata
        source = stage.layer if spec.kv_source is None else spec.kv_source
        operands = qkv, self._rotations_of(spec.rotary), metadata, qk_norm, self._caches[source], self._read_slots
        sink_logits = self._vector(stage.layer, stage.sink_logits)
        cache, y = attention(
            *operands, self._heads(spec), self._lowering, sink_logits, self._parameter(source, "smoothing")
        )
        if source == stage.layer:
            self._caches[source] = cache
        return self._still_needed(stage.layer, y, residual)

    def delta_net(self, stage: DeltaNetStage, projected: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        layer, vectors = stage.layer, [self._vector(stage.layer, name) for name in stage.vectors]
        settings = stage.spec, self._spec.rms_norm_eps, self._lowering
        self._caches[layer], y = delta_net(projected, vectors, self._transitions, self._caches[layer], *settings)
        return self._still_needed(layer, y, residual)

    def moe(self, stage: MoeStage, residual: Tensor) -> Tensor:
        """Give each token a row for each expert that it chooses, and run the experts on the rows sorted by expert."""
        spec, count, lowering, stats = stage.spec, stage.spec.num_experts, self._lowering, self.stats
        norm, deltas = self._norm(stage.router), self.deltas(stage.router.module)
        assert norm
        x = norm(residual, deltas, lowering)
        rules = self._parameter(stage.layer, "rules")
        skipping = (x, rules, stats.rows) if stats and rules is not None else (None, None, None)
        logits, scales = self._linears[stage.router.module](x, deltas), self._vector(stage.layer, stage.expert_scales)
        settings = count, spec.top_k, int(spec.normalizes), lowering
        choices, weights = routing.select_experts(logits, scales, *skipping, *settings)
        routes = routing.Routes(*routing.sort_by_expert(choices, count, lowering))
        owners = routing.delta_indices(deltas[0], routes.sources, routes.experts, count, lowering) if deltas else None
        if stage.norm:
            x = self.add_norm(NormStage(stage.layer, stage.norm, self._spec.hidden_size), residual, None)
        y = inputs.gather_rows(x, routes.sources, lowering)
        routed_stats = stats and SparsityStats(inputs.gather_rows(stats.rows, routes.sources, lowering))
        for module in (each.module for each in stage.experts[0]):
            routed_deltas = (owners, self._delta_buffers[module]) if deltas else ()
            y = self._linears[module](y, routed_deltas, stats=routed_stats, routes=routes)
        if stats and routed_stats:
            stats.rows = routing.merge_stats(stats.rows, routed_stats.rows, routes.places, choices, count, lowering)
        y = routing.combine(residual if stage.adds_residual else None, y, routes.places, weights, lowering)
        for shared in stage.shared:
            x = self.linear(shared, x)
        return blocks.add_gated(y, x, logits, count, lowering) if stage.shared else y

    def add_norm(self, stage: NormStage, x: Tensor, addend: Tensor | None) -> Tensor:
        weight, scale = (self._vector(stage.layer, each) for each in (stage.weight, stage.scale))
        return blocks.add_norm(x, weight, addend, scale, self._spec.rms_norm_eps, stage.width, self._lowering)

    def per_layer_input(self, stage: PerLayerInputStage, gate: Tensor) -> Tensor:
        table = self._linears[stage.table]
        assert isinstance(table, Table)
        looked_up = table.embed(self._metadata, self.deltas(stage.table), stage.width**0.5)
        projected, weight = self.linear(stage.projection, self._embedded), self._vector(stage.layer, stage.norm)
        epsilon = self._spec.rms_norm_eps * self._spec.hidden_size  # As if the projection were divided by its root.
        return blocks.per_layer_input(gate, looked_up, projected, weight, epsilon, stage.width, self._lowering)

    def _still_needed(self, layer: int, y: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Once the caches are complete, drop all tokens but the state rows from what later stages read."""
        if layer != max(self._caches):
            return y, residual
        self._rows, rows = Rows.STATES, self._state_rows
        if self.stats:
            self.stats.rows = self.gather_rows(self.stats.rows, rows)
        if self._spec.layer_tables:
            self._embedded = self.gather_rows(self._embedded, rows)
        if self._spec.layer_tables or self._spec.sharing_layers:
            self._metadata, self._rotations = self.gather_rows(self._metadata, rows), {}
            self._windowed = None if self._windowed is None else self.gather_rows(self._windowed, rows)
        return self.gather_rows(y, rows), self.gather_rows(residual, rows)

    def _heads(self, spec: Attention) -> Heads:
        return Heads(
            *(spec.num_heads, spec.num_kv_heads, spec.head_dim),
            norm_epsilon=self._spec.rms_norm_eps if spec.qk_norm else 0.0,
            per_token_norm=bool(self._tenants) and spec.qk_norm,
            scale=spec.scale,
            unrotated=spec.head_dim - 2 * len(spec.inv_freq),
            query_growth=spec.query_growth,
            original_context=spec.original_context if spec.query_growth else 0,
            value_norm=spec.value_norm,
            keys_are_values=spec.keys_are_values,
            writes=spec.kv_source is None,
            has_gates=spec.has_output_gate,
        )

    def _rotations_of(self, rotary: Rotary) -> Tensor:
        if rotary not in self._rotations:
            turns = getattr(self._model, rope_parameter(self._spec.rope_tables.index(rotary)))
            factor = float(rotary.attention_factor)
            self._rotations[rotary] = inputs.rotations(self._metadata, turns, factor, self._lowering)
        return self._rotations[rotary]

    def _vector(self, layer: int, name: str | None) -> Tensor | None:
        """Return one of a layer's vectors: one row, or with tenants each token's own."""
        if not name:
            return None
        base, names = self._parameter(layer, vector_parameter(name)), [*self._spec.layer_vectors[layer]]
        if not self._tenants:
            return base
        entry = Field.NORM_WEIGHT.value, names.index(name), len(names)
        return tenants.tenant_vector(base, *self.deltas(f"layers.{layer}"), *entry, self._lowering)

    def _parameter(self, layer: int, name: str) -> Tensor | None:
        return getattr(self._model.layers[layer], name)

    def _norm(self, stage: LinearStage) -> nn.Module | None:
        return self._model.get_submodule(norm_module(stage.norm)) if stage.norm else None
