"""The parts of a layer, and the stages that they run as. `aot/model/forward.py` has the loop over them.

Stages name their tensors as a Llama or Mixtral checkpoint does. Other layouts are read under the same names.
"""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from runtime.format.layout import DELTA_NET_NORM, GROUP, round_up

SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0


class Activation(StrEnum):
    """How a feed-forward block joins its gate and up projections."""

    NONE = ""
    SWIGLU = auto()  # silu(gate) * up
    GEGLU = auto()  # gelu(gate) * up, with GELU's tanh form.
    CLAMPED_SWIGLU = auto()  # gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1), once both are cut off at SWIGLU_LIMIT.


class Rotary(NamedTuple):
    """One table of RoPE's cosines and sines, which `Attention` describes."""

    inv_freq: tuple[float, ...]
    long_inv_freq: tuple[float, ...]
    attention_factor: float


@dataclass(frozen=True)
class Attention:
    """Causal attention with grouped KV heads and RoPE."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    # RoPE's radians per position, for each pair of a head's first numbers. All are 0 in a layer without RoPE.
    inv_freq: tuple[float, ...]
    scale: float | None = None  # On the query-key products. None is `head_dim ** -0.5`.
    sliding_window: int | None = None
    qk_norm: bool = False  # Whether each query and key head goes through RMSNorm before RoPE.
    qkv_bias: bool = False
    o_bias: bool = False
    attention_factor: float = 1  # On RoPE's cosines and sines.
    original_context: int = 0  # The length that it was first trained on, if one of the next two needs that.
    long_inv_freq: tuple[float, ...] = ()  # LongRoPE's, for every token of a text that is longer.
    query_growth: float = 0  # Queries are multiplied by `1 + query_growth * log(1 + position // original_context)`.
    has_sink_logits: bool = False  # Whether each head's softmax has one more score, which is learnt and has no value.
    value_norm: bool = False  # Whether each value head goes through RMSNorm, with no weight.
    keys_are_values: bool = False  # Whether k_proj gives the values too.
    kv_source: int | None = None  # An earlier layer whose keys and values it reads, having none of its own.
    has_output_gate: bool = False  # Whether q_proj gives a gate after each query, whose sigmoid scales the output.

    @property
    def rotary(self) -> Rotary:
        return Rotary(self.inv_freq, self.long_inv_freq, self.attention_factor)


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet: linear attention, with a recurrent state of a fixed size in place of keys and values.

    Queries, keys and values first go through a short causal convolution. Each value head then has a matrix, which
    decays a little at every token and is corrected so that it maps the token's key closer to its value.
    """

    key_heads: int  # Each serves as many neighbouring value heads.
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int  # The tokens that the convolution reads, with the current one.

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values side by side."""
        return 2 * self.key_width + self.value_width

    @property
    def projections(self) -> dict[str, int]:
        """The rows of its input's projections: the channels, the output's gates, and each head's rate and decay."""
        return {"qkv": self.channels, "z": self.value_width, "b": self.value_heads, "a": self.value_heads}

    @property
    def matrices_size(self) -> int:
        return self.key_dim * self.value_width

    @property
    def state_size(self) -> int:
        """The f32 numbers of its state: the matrices, and then the last tokens' inputs to the convolution."""
        return round_up(self.matrices_size + (self.conv_size - 1) * self.channels, GROUP)


@dataclass(frozen=True)
class Mlp:
    """A gated feed-forward block."""

    intermediate_size: int
    activation: Activation = Activation.SWIGLU


@dataclass(frozen=True)
class Moe:
    """A mixture of gated experts, of which a token chooses `top_k`."""

    intermediate_size: int
    num_experts: int
    top_k: int
    activation: Activation = Activation.SWIGLU
    normalizes: bool = True  # Whether the chosen experts' routing weights sum to 1. If not, those of all experts do.
    has_bias: bool = False  # In the router and in the experts.
    shared_size: int = 0  # Of Qwen's shared expert, which every token takes, weighted by a sigmoid.
    # Of Gemma 4's dense block beside the experts. Each of the two then has its own norms, and each expert a scale.
    dense_size: int = 0


class Stage:
    """A step of a layer. It reads the output of the stage before it."""

    @property
    def linears(self) -> dict[str, tuple["LinearStage", ...]]:
        """Its Linears by module name. Each has one matrix, or one for each expert."""
        return {}

    @property
    def vectors(self) -> dict[str, int]:
        """The lengths of its vectors that no Linear holds, by the checkpoint's names."""
        return {}


@dataclass(frozen=True)
class LinearStage(Stage):
    """One matmul, with what the kernels fuse into it. Projections of the same input are one matrix."""

    module: str  # Such as `layers.0.qkv_proj`.
    in_features: int
    projections: dict[str, int]  # The checkpoint's, with the rows of each.
    norm: str | None = None  # The weight of an RMSNorm on the input.
    has_bias: bool = False
    activation: Activation = Activation.NONE  # With one, the two projections' rows alternate, and it joins them.
    adds_residual: bool = False
    head_norms: dict[str, int] = field(default_factory=dict)  # The q and k norms' weights after it, and their lengths.
    expert: int | None = None

    @property
    def name(self) -> str:
        return self.module if self.expert is None else f"{self.module}.{self.expert}"

    @property
    def is_gated(self) -> bool:
        return bool(self.activation)

    @property
    def out_features(self) -> int:
        return sum(self.projections.values()) // (2 if self.is_gated else 1)

    @property
    def linears(self) -> dict[str, tuple["LinearStage", ...]]:
        return {self.module: (self,)}


@dataclass(frozen=True)
class AttentionStage(Stage):
    """Attention over the cache, on the output of `qkv`."""

    layer: int
    spec: Attention
    qkv: LinearStage
    sink_logits: str | None

    @property
    def vectors(self) -> dict[str, int]:
        return {self.sink_logits: self.spec.num_heads} if self.sink_logits else {}


@dataclass(frozen=True)
class DeltaNetStage(Stage):
    """Gated DeltaNet on the output of its projections, from the recurrent state that the token before left."""

    layer: int
    spec: DeltaNet
    block: str  # Such as `model.layers.0.linear_attn`.

    @property
    def vectors(self) -> dict[str, int]:
        """`conv_taps` is the convolution's weight, as `[conv_size, channels]` with the oldest token's first."""
        spec = self.spec
        sizes = {"conv_taps": spec.conv_size * spec.channels, "A_log": spec.value_heads, "dt_bias": spec.value_heads}
        return {f"{self.block}.{name}": size for name, size in (sizes | {DELTA_NET_NORM: spec.value_dim}).items()}


@dataclass(frozen=True)
class MoeStage(Stage):
    """Routes each token of the residual stream to experts, and sums their outputs."""

    layer: int
    spec: Moe
    router: LinearStage  # A shared expert's gate is its last row.
    experts: list[tuple[LinearStage, ...]]  # Each one's stages.
    shared: tuple[LinearStage, ...] = ()
    adds_residual: bool = True  # If not, it starts a second branch, and the last stage's output waits for its end.
    norm: str | None = None  # The weight of the experts' RMSNorm. Without one, they read the router's normed input.
    expert_scales: str | None = None  # A factor on each expert's routing weight.

    @property
    def linears(self) -> dict[str, tuple[LinearStage, ...]]:
        stacks = {stack[0].module: stack for stack in zip(*self.experts, strict=True)}
        return self.router.linears | stacks | {each.module: (each,) for each in self.shared}

    @property
    def vectors(self) -> dict[str, int]:
        sizes = {self.norm: self.router.in_features, self.expert_scales: self.spec.num_experts}
        return {name: size for name, size in sizes.items() if name}


class Addend(Enum):
    NONE = auto()
    RESIDUAL = auto()
    BRANCH = auto()  # The output that was waiting while a `MoeStage` ran.


@dataclass(frozen=True)
class NormStage(Stage):
    """An RMSNorm on a block's output: `(addend + norm(x)) * scale`."""

    layer: int
    weight: str
    width: int
    addend: Addend = Addend.RESIDUAL
    scale: str | None = None  # It is one number.

    @property
    def vectors(self) -> dict[str, int]:
        return {self.weight: self.width} | ({self.scale: 1} if self.scale else {})


@dataclass(frozen=True)
class PerLayerInputStage(Stage):
    """Gemma 4's per-layer embedding: `gelu(x)` times an input that follows from the token alone.

    That input is the token's row of this layer's table, plus a normed projection of the token's usual embedding.
    """

    layer: int
    table: str  # A module, such as `layers.0.embed_tokens_per_layer`.
    projection: LinearStage
    norm: str

    @property
    def width(self) -> int:
        return self.projection.out_features

    @property
    def linears(self) -> dict[str, tuple[LinearStage, ...]]:
        return self.projection.linears

    @property
    def vectors(self) -> dict[str, int]:
        return {self.norm: self.width}
