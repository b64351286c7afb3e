"""The compiled step: the forward pass's primitives on the custom ops of `aot/ops/`. It keeps no state between calls."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from aot.kernels.heads import Heads
from aot.model.forward import run_layer, run_stages
from aot.model.linears import Deltas, SparsityStats, Table
from aot.ops import blocks, inputs, routing, tenants
from aot.ops.attention import attention
from aot.ops.delta_net import delta_net
from runtime.format.layout import Field
from runtime.format.split import (
    CACHE,
    DELTAS,
    LOGIT_ROWS,
    LOGITS,
    METADATA,
    READ_SLOTS,
    STATE_ROWS,
    STATES,
    STATS,
    TAP,
    TENANTS,
    TRANSITIONS,
    WINDOWED,
)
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

Values = dict[str, Tensor]  # By the names in `runtime/format/split.py`, and by these, which pass between pieces:
_RESIDUAL, _EMBEDDED = "residual", "embedded"
_EXPERT_INPUTS, _CHOICES, _CHOICE_WEIGHTS = "expert_inputs", "choices", "choice_weights"
_BRANCH, _EXPERT_OUTPUTS = "branch", "expert_outputs"  # If the experts do not add to the residual stream.


class Rows(IntEnum):
    """Which tokens an op runs on: all, those that need a hidden state, or those that need logits.

    Each is a subset of the one before.
    """

    ALL = 0
    STATES = auto()
    LOGITS = auto()


class Part(Enum):
    EMBEDDING = auto()
    LAYER = auto()
    BEFORE_EXPERTS = auto()  # These three make a layer, if its experts are on another device.
    EXPERTS = auto()
    AFTER_EXPERTS = auto()  # Only a layer with post-norms has any.
    HEAD = auto()


class Piece(NamedTuple):
    """The least that can be put on a device."""

    part: Part
    layer: int = -1


def numbered(name: str, tensors: Iterable[Tensor]) -> Values:
    return {name.format(number): each for number, each in enumerate(tensors)}


def norm_module(weight: str) -> str:
    """Return the name of the RMSNorm that holds one of the checkpoint's weights."""
    return weight.removeprefix("model.").removesuffix(".weight")


def vector_parameter(vector: str) -> str:
    """Return the name under which a layer holds one of the checkpoint's vectors."""
    return re.sub(r"^(layers\.\d+\.)?", "", norm_module(vector)).replace(".", "_")


def rope_parameter(table: int) -> str:
    return f"rope_turns_{table}" if table else "rope_turns"


class CompiledStep:
    """The compiled primitives, on the arrays of one call. Activations are f32 and padded.

    Each piece reads what it needs from `values`, and leaves its results there.
    """

    def __init__(self, model: "Decoder", values: Values, has_tenants: bool = False) -> None:
        self._model, self._spec, self._lowering, self._linears = model, model.spec, model.lowering, model.linears
        self._values, self._has_tenants = values, has_tenants
        self._delta_names = {name: DELTAS.format(at) for at, name in enumerate(self._spec.delta_buffers)}
        stateful = [*self._spec.cached_layers, *self._spec.delta_nets]
        self._cache_names = {layer: CACHE.format(at) for at, layer in enumerate(stateful)}
        self._rows = Rows.ALL
        self._gathered: Values = {}
        self._rotations = dict[tuple[Rotary, Rows], Tensor]()
        self._stats: SparsityStats | None = None

    def run(self, pieces: Sequence[Piece]) -> None:
        """Run consecutive pieces of the step."""
        values, (part, layer) = self._values, pieces[0]
        is_attention_over = part in (Part.EXPERTS, Part.AFTER_EXPERTS)
        if part == Part.HEAD or layer + is_attention_over > max(self._cache_names):
            self._rows = Rows.STATES
        if self._model.has_stats and any(each.layer >= 0 for each in pieces):
            self._stats = SparsityStats(values[STATS])
        for part, layer in pieces:
            if part == Part.HEAD:
                self._head()
            elif part == Part.EMBEDDING:
                self._pass_on(0, self.embed())
            elif part == Part.LAYER:
                self._pass_on(layer + 1, run_layer(self._spec.stages[layer], self, values[_RESIDUAL]))
            else:
                self._around_experts(part, layer)
        if self._stats:
            values[STATS] = self._stats.rows

    def deltas(self, module: str, rows: Rows | None = None) -> Deltas:
        """Return a module's tenant arguments, for `rows` or else for the tokens that are still in the stream."""
        if not self._has_tenants:
            return ()
        return self._values[TENANTS[self._rows if rows is None else rows]], self._values[self._delta_names[module]]

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return `x[rows]`. The entry point for one token has nothing to choose."""
        is_one = all(isinstance(size, int) and size == 1 for size in (x.shape[0], rows.shape[0]))
        return x if is_one else inputs.gather_rows(x, rows, self._lowering)

    def embed(self) -> Tensor:
        table, scale = self._model.embed_tokens, self._spec.embedding_scale
        self._values[_EMBEDDED] = embedded = table.embed(self._values[METADATA], self.deltas("embed_tokens"), scale)
        return embedded

    def decode(self, x: Tensor) -> Tensor:
        """Run every layer, and return the last one's output for the state rows."""
        for stages in self._spec.stages:
            x = run_layer(stages, self, x)
        return x

    def linear(self, stage: LinearStage, x: Tensor, residual: Tensor | None = None) -> Tensor:
        linear = self._linears[stage.module]
        return linear(x, self.deltas(stage.module), norm=self._norm(stage), residual=residual, stats=self._stats)

    def attention(self, stage: AttentionStage, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        spec, qk_norm, values = stage.spec, self._parameter(stage.layer, "qk_norm"), self._values
        if self._has_tenants and qk_norm is not None:
            entry = Field.QK_NORM_WEIGHT.value, 0, 1
            qk_norm = tenants.tenant_vector(qk_norm, *self.deltas(stage.qkv.module), *entry, self._lowering)
        metadata = self._of_stream(WINDOWED if spec.sliding_window and self._spec.has_mixed_windows else METADATA)
        source = stage.layer if spec.kv_source is None else spec.kv_source
        name = self._cache_names[source]
        operands = qkv, self._rotations_of(spec.rotary), metadata, qk_norm, values[name], values[READ_SLOTS]
        sink_logits = self._vector(stage.layer, stage.sink_logits)
        cache, y = attention(
            *operands, self._heads(spec), self._lowering, sink_logits, self._parameter(source, "smoothing")
        )
        if source == stage.layer:
            values[name] = cache
        return self._still_needed(stage.layer, y, residual)

    def delta_net(self, stage: DeltaNetStage, projected: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        layer, vectors = stage.layer, [self._vector(stage.layer, name) for name in stage.vectors]
        values, name = self._values, self._cache_names[layer]
        settings = stage.spec, self._spec.rms_norm_eps, self._lowering
        values[name], y = delta_net(projected, vectors, values[TRANSITIONS], values[name], *settings)
        return self._still_needed(layer, y, residual)

    def moe(self, stage: MoeStage, residual: Tensor) -> Tensor:
        self._route(stage, residual)
        return self._experts(stage)

    def _route(self, stage: MoeStage, residual: Tensor) -> None:
        """Do all of the block but the routed experts: choose them, and add any shared one to the residual stream."""
        spec, count, lowering, values = stage.spec, stage.spec.num_experts, self._lowering, self._values
        norm, deltas = self._norm(stage.router), self.deltas(stage.router.module)
        assert norm
        x = norm(residual, deltas, lowering)
        rules = self._parameter(stage.layer, "rules")
        skipping = (x, rules, self._stats.rows) if self._stats and rules is not None else (None, None, None)
        logits, scales = self._linears[stage.router.module](x, deltas), self._vector(stage.layer, stage.expert_scales)
        settings = count, spec.top_k, int(spec.normalizes), lowering
        values[_CHOICES], values[_CHOICE_WEIGHTS] = routing.select_experts(logits, scales, *skipping, *settings)
        if stage.norm:
            x = self.add_norm(NormStage(stage.layer, stage.norm, self._spec.hidden_size), residual, None)
        values[_EXPERT_INPUTS] = x
        assert stage.adds_residual or not stage.shared
        for shared in stage.shared:
            x = self.linear(shared, x)
        values[_RESIDUAL] = blocks.add_gated(residual, x, logits, count, lowering) if stage.shared else residual

    def _experts(self, stage: MoeStage) -> Tensor:
        """Give each token a row for each expert that it chose, and run the experts on the rows sorted by expert."""
        count, lowering, stats, values = stage.spec.num_experts, self._lowering, self._stats, self._values
        routes = routing.Routes(*routing.sort_by_expert(values[_CHOICES], count, lowering))
        owners = None
        if self._has_tenants:
            owners = routing.delta_indices(values[TENANTS[self._rows]], routes.sources, routes.experts, count, lowering)
        y = inputs.gather_rows(values[_EXPERT_INPUTS], routes.sources, lowering)
        routed_stats = stats and SparsityStats(inputs.gather_rows(stats.rows, routes.sources, lowering))
        for module in (each.module for each in stage.experts[0]):
            deltas = (owners, values[self._delta_names[module]]) if self._has_tenants else ()
            y = self._linears[module](y, deltas, stats=routed_stats, routes=routes)
        if stats and routed_stats:
            counted = routed_stats.rows, routes.places, values[_CHOICES]
            stats.rows = routing.merge_stats(stats.rows, *counted, count, lowering)
        residual = values[_RESIDUAL] if stage.adds_residual else None
        return routing.combine(residual, y, routes.places, values[_CHOICE_WEIGHTS], lowering)

    def _around_experts(self, part: Part, layer: int) -> None:
        values, stages = self._values, self._spec.stages[layer]
        at, moe = next((at, each) for at, each in enumerate(stages) if isinstance(each, MoeStage))
        if part == Part.BEFORE_EXPERTS:
            values[_BRANCH], residual = run_stages(stages[:at], self, values[_RESIDUAL], values[_RESIDUAL])
            self._route(moe, residual)
        elif part == Part.AFTER_EXPERTS:
            given = values[_EXPERT_OUTPUTS], values[_RESIDUAL], values[_BRANCH] if moe.norm else None
            self._pass_on(layer + 1, run_stages(stages[at + 1 :], self, *given)[1])
        elif moe.adds_residual:
            self._pass_on(layer + 1, self._experts(moe))
        else:
            values[_EXPERT_OUTPUTS] = self._experts(moe)

    def _pass_on(self, layer: int, x: Tensor) -> None:
        """Leave `x` as this layer's input."""
        self._values[_RESIDUAL] = x
        if layer in self._model.taps:
            tapped = self.gather_rows(x, self._values[STATE_ROWS]) if self._rows == Rows.ALL else x
            self._values[TAP.format(sorted(self._model.taps).index(layer))] = tapped

    def _head(self) -> None:
        model, values = self._model, self._values
        name = "embed_tokens" if self._spec.tie_word_embeddings else "lm_head"
        head = self._linears[name]
        assert isinstance(head, Table)
        values[STATES] = states = model.get_submodule("norm")(values[_RESIDUAL], self.deltas(name), self._lowering)
        logits = head.logits(self.gather_rows(states, values[LOGIT_ROWS]), self.deltas(name, Rows.LOGITS))
        cap = self._spec.logit_cap
        values[LOGITS] = blocks.soft_cap(logits, float(cap), self._lowering) if cap else logits

    def add_norm(self, stage: NormStage, x: Tensor, addend: Tensor | None) -> Tensor:
        weight, scale = (self._vector(stage.layer, each) for each in (stage.weight, stage.scale))
        return blocks.add_norm(x, weight, addend, scale, self._spec.rms_norm_eps, stage.width, self._lowering)

    def per_layer_input(self, stage: PerLayerInputStage, gate: Tensor) -> Tensor:
        table = self._linears[stage.table]
        assert isinstance(table, Table)
        looked_up = table.embed(self._of_stream(METADATA), self.deltas(stage.table), stage.width**0.5)
        projected = self.linear(stage.projection, self._of_stream(_EMBEDDED))
        weight = self._vector(stage.layer, stage.norm)
        epsilon = self._spec.rms_norm_eps * self._spec.hidden_size  # As if the projection were divided by its root.
        return blocks.per_layer_input(gate, looked_up, projected, weight, epsilon, stage.width, self._lowering)

    def _still_needed(self, layer: int, y: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Once the caches are complete, drop all tokens but the state rows from what later stages read."""
        if layer != max(self._cache_names):
            return y, residual
        self._rows, rows = Rows.STATES, self._values[STATE_ROWS]
        if self._stats:
            self._stats.rows = self.gather_rows(self._stats.rows, rows)
        return self.gather_rows(y, rows), self.gather_rows(residual, rows)

    def _of_stream(self, name: str) -> Tensor:
        """Return an array that has a row for every token, with those that are still in the stream."""
        if self._rows == Rows.ALL:
            return self._values[name]
        if name not in self._gathered:
            self._gathered[name] = self.gather_rows(self._values[name], self._values[STATE_ROWS])
        return self._gathered[name]

    def _heads(self, spec: Attention) -> Heads:
        return Heads(
            *(spec.num_heads, spec.num_kv_heads, spec.head_dim),
            norm_epsilon=self._spec.rms_norm_eps if spec.qk_norm else 0.0,
            per_token_norm=self._has_tenants and spec.qk_norm,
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
        if (key := (rotary, self._rows)) not in self._rotations:
            turns = getattr(self._model, rope_parameter(self._spec.rope_tables.index(rotary)))
            factor = float(rotary.attention_factor)
            self._rotations[key] = inputs.rotations(self._of_stream(METADATA), turns, factor, self._lowering)
        return self._rotations[key]

    def _vector(self, layer: int, name: str | None) -> Tensor | None:
        """Return one of a layer's vectors: one row, or with tenants each token's own."""
        if not name:
            return None
        base, names = self._parameter(layer, vector_parameter(name)), [*self._spec.layer_vectors[layer]]
        if not self._has_tenants:
            return base
        entry = Field.NORM_WEIGHT.value, names.index(name), len(names)
        return tenants.tenant_vector(base, *self.deltas(f"layers.{layer}"), *entry, self._lowering)

    def _parameter(self, layer: int, name: str) -> Tensor | None:
        return getattr(self._model.layers[layer], name)

    def _norm(self, stage: LinearStage) -> nn.Module | None:
        return self._model.get_submodule(norm_module(stage.norm)) if stage.norm else None
