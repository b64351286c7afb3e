"""One layer's spec, and the order of the stages that it runs as."""

from dataclasses import dataclass, replace

from runtime.format.layout import (
    DELTA_NET_BLOCK,
    MOE_BLOCK,
    PER_LAYER_PROJECTION,
    PER_LAYER_TABLE,
    ROUTER,
    ROUTER_NORM,
    SHARED_EXPERT_GATE,
)
from runtime.format.stages import (
    Addend,
    Attention,
    AttentionStage,
    DeltaNet,
    DeltaNetStage,
    LinearStage,
    Mlp,
    Moe,
    MoeStage,
    NormStage,
    PerLayerInputStage,
    Stage,
)


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm decoder layer."""

    attention: Attention | DeltaNet
    mlp: Mlp | Moe
    has_input_norm: bool = True  # An EAGLE head's first layer has none.
    has_post_norms: bool = False  # Whether each block's output is normed too, as in Gemma. The next two need that.
    per_layer_input_size: int = 0
    has_layer_scalar: bool = False  # Whether the residual stream is multiplied by a learnt number at the layer's end.

    def stages(self, index: int, hidden: int) -> tuple[Stage, ...]:
        return _Stages(self, index, hidden).all()


class _Stages:
    def __init__(self, spec: LayerSpec, index: int, hidden: int) -> None:
        self._spec, self._index, self._hidden = spec, index, hidden
        self._module, self._stem = f"layers.{index}", f"model.layers.{index}"

    def all(self) -> tuple[Stage, ...]:
        own = self._spec.attention
        first = self._delta_net(own) if isinstance(own, DeltaNet) else self._attention(own)
        *stages, last = *first, *self._feed_forward(), *self._per_layer_input()
        if self._spec.has_layer_scalar:
            assert isinstance(last, NormStage)
            last = replace(last, scale=f"{self._stem}.layer_scalar")
        return *stages, last

    def _attention(self, spec: Attention) -> tuple[Stage, ...]:
        block, width = f"{self._stem}.self_attn", spec.num_heads * spec.head_dim
        parts = "q" if spec.kv_source is not None else "qk" if spec.keys_are_values else "qkv"
        rows = dict.fromkeys(parts, spec.num_kv_heads * spec.head_dim) | {"q": width * (1 + spec.has_output_gate)}
        qkv = LinearStage(
            f"{self._module}.qkv_proj",
            self._hidden,
            {f"{block}.{part}_proj": count for part, count in rows.items()},
            norm=self._weight("input_layernorm") if self._spec.has_input_norm else None,
            has_bias=spec.qkv_bias,
            head_norms={f"{block}.{part}_norm.weight": spec.head_dim for part in parts[:2] if spec.qk_norm},
        )
        attention = AttentionStage(self._index, spec, qkv, f"{block}.sinks" if spec.has_sink_logits else None)
        o_proj = {f"{block}.o_proj": self._hidden}
        out = LinearStage(f"{self._module}.o_proj", width, o_proj, has_bias=spec.o_bias)
        return qkv, attention, *self._ending(out, "post_attention_layernorm")

    def _delta_net(self, spec: DeltaNet) -> tuple[Stage, ...]:
        block = f"{self._stem}.{DELTA_NET_BLOCK}"
        rows = {f"{block}.in_proj_{part}": count for part, count in spec.projections.items()}
        first = LinearStage(f"{self._module}.in_proj", self._hidden, rows, self._weight("input_layernorm"))
        out = LinearStage(f"{self._module}.out_proj", spec.value_width, {f"{block}.out_proj": self._hidden})
        return first, DeltaNetStage(self._index, spec, block), *self._ending(out, "post_attention_layernorm")

    def _feed_forward(self) -> tuple[Stage, ...]:
        mlp, ending = self._spec.mlp, "post_feedforward_layernorm"
        norm = self._weight("pre_feedforward_layernorm" if self._spec.has_post_norms else "post_attention_layernorm")
        if isinstance(mlp, Mlp):
            gate_up, down = self._dense("", "mlp", mlp.intermediate_size, norm)
            return gate_up, *self._ending(down, ending)
        if not mlp.dense_size:
            return self._ending(self._experts(mlp, norm), ending)
        experts = replace(
            self._experts(mlp, self._weight(ROUTER_NORM)),
            norm=self._weight("pre_feedforward_layernorm_2"),
            expert_scales=f"{self._stem}.router.per_expert_scale",
        )
        return (
            *self._dense("shared_", "mlp", mlp.dense_size, norm),
            self._norm(f"{ending}_1", Addend.NONE),
            experts,
            self._norm(f"{ending}_2", Addend.BRANCH),
            self._norm(ending),
        )

    def _dense(self, prefix: str, block: str, inner: int, norm: str | None = None) -> tuple[LinearStage, LinearStage]:
        module, stem, activation = f"{self._module}.{prefix}", f"{self._stem}.{block}", self._spec.mlp.activation
        gate_up = {f"{stem}.gate_proj": inner, f"{stem}.up_proj": inner}
        return (
            LinearStage(f"{module}gate_up_proj", self._hidden, gate_up, norm, activation=activation),
            LinearStage(f"{module}down_proj", inner, {f"{stem}.down_proj": self._hidden}),
        )

    def _experts(self, spec: Moe, norm: str) -> MoeStage:
        module, hidden, inner, bias = self._module, self._hidden, spec.intermediate_size, spec.has_bias

        def expert(number: int) -> tuple[LinearStage, ...]:
            block = f"{self._stem}.{MOE_BLOCK}.experts.{number}"
            gate_up = {f"{block}.w1": inner, f"{block}.w3": inner}
            return (
                LinearStage(f"{module}.gate_up_proj", hidden, gate_up, None, bias, spec.activation, expert=number),
                LinearStage(f"{module}.down_proj", inner, {f"{block}.w2": hidden}, None, bias, expert=number),
            )

        rows = {f"{self._stem}.{MOE_BLOCK}.gate": spec.num_experts}
        rows |= {f"{self._stem}.{SHARED_EXPERT_GATE}": 1} if spec.shared_size else {}
        router = LinearStage(f"{module}.{ROUTER}", hidden, rows, norm, bias)
        shared = self._dense("shared_", "mlp.shared_expert", spec.shared_size) if spec.shared_size else ()
        return MoeStage(self._index, spec, router, [*map(expert, range(spec.num_experts))], shared, adds_residual=False)

    def _per_layer_input(self) -> tuple[Stage, ...]:
        if not (width := self._spec.per_layer_input_size):
            return ()

        def linear(name: str, inputs: int, rows: int) -> LinearStage:
            return LinearStage(f"{self._module}.{name}", inputs, {f"{self._stem}.{name}": rows})

        table, projection = f"{self._module}.{PER_LAYER_TABLE}", linear(PER_LAYER_PROJECTION, self._hidden, width)
        return (
            linear("per_layer_input_gate", self._hidden, width),
            PerLayerInputStage(self._index, table, projection, "model.per_layer_projection_norm.weight"),
            linear("per_layer_projection", width, self._hidden),
            self._norm("post_per_layer_input_norm"),
        )

    def _ending(self, last: LinearStage | MoeStage, norm: str) -> tuple[Stage, ...]:
        """Return the stages that end a block, by adding its output to the residual stream."""
        return (last, self._norm(norm)) if self._spec.has_post_norms else (replace(last, adds_residual=True),)

    def _norm(self, name: str, addend: Addend = Addend.RESIDUAL) -> NormStage:
        return NormStage(self._index, self._weight(name), self._hidden, addend)

    def _weight(self, norm: str) -> str:
        return f"{self._stem}.{norm}.weight"
