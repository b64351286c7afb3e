"""The fields of `config.json` that every family has, and the plain Llama-like spec that they describe.

A family is a subclass in `families/`. It changes defaults, adds fields, and overrides the methods that differ.
"""

from typing import Annotated, Any, ClassVar, Protocol

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from aot.architectures.rope import Count, Real, Rope, Share, count_to
from runtime.format.layer import LayerSpec
from runtime.format.layout import MAX_EXPERTS, MAX_TOP_K
from runtime.format.spec import ModelSpec
from runtime.format.stages import Attention, Mlp, Moe
from runtime.system.validation import StrictModel

Flag = Annotated[bool, BeforeValidator(lambda value: value or False), Field(description="true or false")]
_WIDEST_HEAD = 512  # The kernels keep a head in one workgroup's threads, or on a CPU's stack.
# Fields that change the arithmetic, in transformers or in a checkpoint's own code, and the value that leaves it alone.
# Any other value is refused, unless the family declares the field.
_NEUTRAL_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "logits_scaling"], 1),
    **dict.fromkeys(["scale_emb", "logit_scale", "num_local_experts", "num_experts"], 1),
    **dict.fromkeys(["attention_bias", "mlp_bias", "use_qk_norm", "alibi"], False),
    **dict.fromkeys(["rope_interleaved", "use_bidirectional_attention"], False),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_multiplier"]),
    **dict.fromkeys(["scale_depth", "attention_chunk_size", "dual_chunk_attention_config", "mrope_section"]),
    **dict.fromkeys(["query_pre_attn_scalar", "no_rope_layers", "llama_4_scaling_beta"]),
    "is_causal": True,
}

Vocabulary = Annotated[Count, count_to(2**22)]
Width = Annotated[Count, count_to(2**20)]
Layers = Annotated[Count, count_to(1024)]
Heads = Annotated[Count, count_to(4096)]


class GgufMetadata(Protocol):
    """What a family may ask of a GGUF file."""

    def setting(self, key: str, kind: Any = int | float, default: Any = None) -> Any:
        """Return a value of this type, by its key after the architecture's name."""

    def has_tensor(self, name: str) -> bool: ...


class Config(StrictModel):
    """A checked `config.json`. Defaults are those of transformers.

    The limits are far beyond any model's: the builder walks every layer before it sees a tensor.
    """

    model_config = ConfigDict(extra="ignore", defer_build=True)

    # How the family's files differ from a Llama's.
    multimodal_type: ClassVar[str | None] = None  # The `model_type` of a config that has this one as its `text_config`.
    rotates_part: ClassVar[bool] = False  # Whether transformers heeds `partial_rotary_factor` with unscaled RoPE too.
    fused_projections: ClassVar[bool] = False  # Whether q, k and v are one tensor, and gate and up another.
    follows_tokenizer_class: ClassVar[bool] = True  # Whether transformers heeds a `tokenizer_class` of LlamaTokenizer.
    gguf_architecture: ClassVar[str | None] = None  # If it is not `model_type`.
    gguf_fields: ClassVar[dict[str, str]] = {}  # Further fields, by their GGUF keys.
    gguf_tensors: ClassVar[dict[str, str]] = {}  # Further tensors, or other meanings, by their GGUF names.
    gguf_permutes_qk: ClassVar[bool] = True  # Whether llama.cpp reorders each head's rows, for its interleaved RoPE.
    gguf_strips_after_special: ClassVar[bool] = False  # Whether SentencePiece drops whitespace after a special token.

    vocab_size: Vocabulary
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Layers
    num_attention_heads: Heads
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Real = 1e-6
    tie_word_embeddings: Flag = False
    rope_theta: Real = 10000.0
    rope_parameters: Rope = Rope()
    partial_rotary_factor: Share | None = None
    original_max_position_embeddings: Count | None = None
    layer_types: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unimplemented(cls, given: dict[str, Any]) -> dict[str, Any]:
        rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
            raise ValueError(
                f"rope_scaling or rope_parameters is {rope!r:.200}. Give one set of settings for all layers, or null."
            )
        for name, neutral in _NEUTRAL_VALUES.items():
            value = rope.get(name, given.get(name))
            if value not in (None, neutral) and name not in cls.model_fields:
                raise ValueError(f"{name} = {value!r:.200} is not supported. Use a model with {name} = {neutral!r}.")
        return given | {"rope_parameters": rope}

    @classmethod
    def from_gguf(cls, fields: dict[str, Any], file: GgufMetadata) -> dict[str, Any]:
        """Return the fields of a `config.json`, given those that all GGUF files state alike."""
        return fields

    def spec(self) -> ModelSpec:
        """Return the architecture, or raise a ValueError that names the field at fault."""
        layers = tuple(map(self.layer, range(self.num_hidden_layers)))
        sizes = self.vocab_size, self.hidden_size, self.rms_norm_eps
        return ModelSpec(layers, *sizes, self.tie_word_embeddings, self.max_position_embeddings)

    def layer(self, layer: int) -> LayerSpec:
        return LayerSpec(self.attention(layer), self.mlp(layer))

    def attention(self, layer: int) -> Attention:
        heads, (kv_heads, head_dim), rope = self.num_attention_heads, self.kv_shape(layer), self.rope(layer)
        if heads % kv_heads:
            raise ValueError(f"num_key_value_heads is {kv_heads}, but must divide num_attention_heads, {heads}.")
        if head_dim % (2 if head_dim <= _WIDEST_HEAD // 2 else 4) or not 0 < head_dim <= _WIDEST_HEAD:
            raise ValueError(
                f"head_dim is {head_dim}, but must be even and from 2 to {_WIDEST_HEAD},"
                f" and above {_WIDEST_HEAD // 2} a multiple of 4."
            )
        if rope.kind == "default" and rope.partial_rotary_factor not in (None, 1) and not self.rotates_part:
            raise ValueError(
                f"partial_rotary_factor = {rope.partial_rotary_factor} is unclear: in this family some engines follow"
                " it, and transformers does not. Remove it, if the model was trained with transformers."
            )
        inv_freq, long_inv_freq, factor = rope.rotary(head_dim, self.max_position_embeddings)
        return Attention(
            *(heads, kv_heads, head_dim, inv_freq),
            sliding_window=self.window(layer),
            attention_factor=factor,
            original_context=(rope.original_max_position_embeddings or 0) if long_inv_freq else 0,
            long_inv_freq=long_inv_freq,
        )

    def kv_shape(self, layer: int) -> tuple[int, int]:
        """Return the number of a layer's KV heads, and the width of its heads."""
        heads = self.num_attention_heads
        return self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads

    def rope(self, layer: int) -> Rope:
        """Return a layer's RoPE, with the settings that older configs have beside it."""
        own = self.rope_parameters
        original = self.original_max_position_embeddings or own.original_max_position_embeddings
        filled = {
            "rope_theta": own.rope_theta or self.rope_theta,
            "partial_rotary_factor": own.partial_rotary_factor or self.partial_rotary_factor,
            "original_max_position_embeddings": original
            or (self.max_position_embeddings if own.kind == "yarn" else None),
        }
        return own.model_copy(update=filled)

    def mlp(self, layer: int) -> Mlp | Moe:
        return Mlp(self.intermediate_size)

    def window_size(self) -> int | None:
        """Return the window of the layers that slide."""
        return None

    def slides(self, layer: int) -> bool:
        """Return whether a layer has the window, if the config has no `layer_types`."""
        return True

    def window(self, layer: int) -> int | None:
        if not self.layer_types:
            return self.window_size() if self.slides(layer) else None
        kind = self.layer_types[layer % len(self.layer_types)]
        if kind != "full_attention" and not (kind == "sliding_attention" and self.window_size()):
            raise ValueError(f"layer_types has {kind!r:.40}. Use full_attention, or sliding_attention with a window.")
        return self.window_size() if kind == "sliding_attention" else None


def checked_moe(size: int, count: int, top_k: int, names: tuple[str, str], **fields: Any) -> Moe:
    """Return a mixture of experts. `names` are the config's for `count` and `top_k`."""
    if not 2 <= count <= MAX_EXPERTS:
        raise ValueError(f"{names[0]} is {count}. Use a model with 2 to {MAX_EXPERTS} experts.")
    if top_k > min(count, MAX_TOP_K):
        raise ValueError(f"{names[1]} is {top_k}. Set it to {min(count, MAX_TOP_K)} or fewer.")
    return Moe(size, count, top_k, **fields)
