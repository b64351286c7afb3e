"""One layer's spec, and the stages that it runs as. `aot/model/forward.py` has the loop over them.

Stages name their tensors as a Llama or Mixtral checkpoint does. Other layouts are read under the same names.
"""

from dataclasses import dataclass, field

from runtime.format.layout import MOE_BLOCK, ROUTER


@dataclass(frozen=True)
class Attention:
    """Causal attention with grouped KV heads and RoPE."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    inv_freq: tuple[float, ...]  # RoPE's radians per position. All are 0 in a layer without RoPE.
    scale: float | None = None  # On the query-key products. None is `head_dim ** -0.5`.
    sliding_window: int | None = None
    qk_norm: bool = False  # Whether each query and key head goes through RMSNorm before RoPE.
    qkv_bias: bool = False
    o_bias: bool = False


@dataclass(frozen=True)
class Mlp:
    """A SwiGLU feed-forward block."""

    intermediate_size: int


@dataclass(frozen=True)
class Moe:
    """A mixture of SwiGLU experts. A token's `top_k` routing weights are normalized to sum to 1."""

    intermediate_size: int
    num_experts: int
    top_k: int


@dataclass(frozen=True)
class LinearStage:
    """One matmul, with what the kernels fuse into it. Projections of the same input are one matrix."""

    module: str  # Such as `layers.0.qkv_proj`.
    in_features: int
    projections: dict[str, int]  # The checkpoint's, with the rows of each.
    norm: str | None = None  # The weight of an RMSNorm on the input.
    has_bias: bool = False
    is_gated: bool = False  # If so the two projections' rows alternate, and SwiGLU joins them.
    adds_residual: bool = False
    head_norms: dict[str, int] = field(default_factory=dict)  # The q and k norms' weights after it, and their lengths.
    expert: int | None = None

    @property
    def name(self) -> str:
        return self.module if self.expert is None else f"{self.module}.{self.expert}"

    @property
    def out_features(self) -> int:
        return sum(self.projections.values()) // (2 if self.is_gated else 1)

    @property
    def linears(self) -> dict[str, tuple["LinearStage", ...]]:
        return {self.module: (self,)}


@dataclass(frozen=True)
class AttentionStage:
    """Attention over the cache, on the output of `qkv`."""

    layer: int
    spec: Attention
    qkv: LinearStage

    @property
    def linears(self) -> dict[str, tuple[LinearStage, ...]]:
        return {}


@dataclass(frozen=True)
class MoeStage:
    """Routes each token to experts, and adds their outputs to the residual. They read the router's normed input."""

    layer: int
    spec: Moe
    router: LinearStage
    experts: list[tuple[LinearStage, ...]]  # Each one's stages.

    @property
    def linears(self) -> dict[str, tuple[LinearStage, ...]]:
        """The router, and then a Linear for each of an expert's stages, which stacks every expert's matrix."""
        return self.router.linears | {stack[0].module: stack for stack in zip(*self.experts, strict=True)}


Stage = LinearStage | AttentionStage | MoeStage


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm decoder layer."""

    attention: Attention
    mlp: Mlp | Moe
    has_input_norm: bool = True  # An EAGLE head's first layer has none.

    def stages(self, index: int, hidden: int) -> tuple[Stage, ...]:
        return *self._attention_stages(index, hidden), *self._mlp_stages(index, hidden)

    def _attention_stages(self, index: int, hidden: int) -> tuple[Stage, ...]:
        spec, layer, block = self.attention, f"layers.{index}", f"model.layers.{index}.self_attn"
        queries = spec.num_heads * spec.head_dim
        keys = spec.num_kv_heads * spec.head_dim
        qkv = LinearStage(
            f"{layer}.qkv_proj",
            hidden,
            {f"{block}.q_proj": queries, f"{block}.k_proj": keys, f"{block}.v_proj": keys},
            norm=f"model.{layer}.input_layernorm.weight" if self.has_input_norm else None,
            has_bias=spec.qkv_bias,
            head_norms={f"{block}.{part}_norm.weight": spec.head_dim for part in "qk" if spec.qk_norm},
        )
        o_proj = {f"{block}.o_proj": hidden}
        out = LinearStage(f"{layer}.o_proj", queries, o_proj, has_bias=spec.o_bias, adds_residual=True)
        return qkv, AttentionStage(index, spec, qkv), out

    def _mlp_stages(self, index: int, hidden: int) -> tuple[Stage, ...]:
        layer, inner = f"layers.{index}", self.mlp.intermediate_size
        norm = f"model.{layer}.post_attention_layernorm.weight"
        if isinstance(self.mlp, Mlp):
            block = f"model.{layer}.mlp"
            gate_up = {f"{block}.gate_proj": inner, f"{block}.up_proj": inner}
            return (
                LinearStage(f"{layer}.gate_up_proj", hidden, gate_up, norm, is_gated=True),
                LinearStage(f"{layer}.down_proj", inner, {f"{block}.down_proj": hidden}, adds_residual=True),
            )

        def expert(number: int) -> tuple[LinearStage, ...]:
            block = f"model.{layer}.{MOE_BLOCK}.experts.{number}"
            gate_up = {f"{block}.w1": inner, f"{block}.w3": inner}
            return (
                LinearStage(f"{layer}.gate_up_proj", hidden, gate_up, is_gated=True, expert=number),
                LinearStage(f"{layer}.down_proj", inner, {f"{block}.w2": hidden}, expert=number),
            )

        count = self.mlp.num_experts
        router = LinearStage(f"{layer}.{ROUTER}", hidden, {f"model.{layer}.{MOE_BLOCK}.gate": count}, norm)
        return (MoeStage(index, self.mlp, router, [expert(number) for number in range(count)]),)
