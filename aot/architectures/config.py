"""The fields of `config.json` that every family has, and the plain Llama-like spec that they describe.

A family is a subclass in `families/`. It changes defaults, adds fields, and overrides the methods that differ.
"""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from aot.architectures.rope import Count, Real, Rope, count_to
from runtime.format.spec import ModelSpec
from runtime.format.stages import Attention, LayerSpec, Mlp, Moe
from runtime.system.validation import StrictModel

Flag = Annotated[bool, BeforeValidator(lambda value: value or False), Field(description="true or false")]
_WIDEST_HEAD = 256  # The kernels keep a head in one workgroup's threads, or on a CPU's stack.
# Fields that change the arithmetic, in transformers or in a checkpoint's own code, and the value that leaves it alone.
# Any other value is refused, unless the family declares the field.
_NEUTRAL_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    **dict.fromkeys(["partial_rotary_factor", "embedding_multiplier", "residual_multiplier", "logits_scaling"], 1),
    **dict.fromkeys(["scale_emb", "logit_scale", "num_local_experts", "num_experts"], 1),
    **dict.fromkeys(["attention_bias", "mlp_bias", "use_qk_norm", "alibi"], False),
    **dict.fromkeys(["rope_interleaved", "use_bidirectional_attention"], False),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_multiplier"]),
    **dict.fromkeys(["scale_depth", "attention_chunk_size", "dual_chunk_attention_config", "mrope_section"]),
    **dict.fromkeys(["query_pre_attn_scalar", "no_rope_layers", "llama_4_scaling_beta"]),
    "is_causal": True,
}


class Config(StrictModel):
    """A checked `config.json`. Defaults are those of transformers.

    The limits are far beyond any model's: the builder walks every layer before it sees a tensor.
    """

    model_config = ConfigDict(extra="ignore", defer_build=True)

    # How the family's files differ from a Llama's.
    fused_projections: ClassVar[bool] = False  # Whether q, k and v are one tensor, and gate and up another.
    follows_tokenizer_class: ClassVar[bool] = True  # Whether transformers heeds a `tokenizer_class` of LlamaTokenizer.
    gguf_architecture: ClassVar[str | None] = None  # If it is not `model_type`.
    gguf_fields: ClassVar[dict[str, str]] = {}  # Further fields, by their GGUF keys.
    gguf_permutes_qk: ClassVar[bool] = True  # Whether llama.cpp reorders each head's rows, for its interleaved RoPE.
    gguf_strips_after_special: ClassVar[bool] = False  # Whether SentencePiece drops whitespace after a special token.

    vocab_size: Annotated[Count, count_to(2**22)]
    hidden_size: Annotated[Count, count_to(2**20)]
    intermediate_size: Annotated[Count, count_to(2**20)]
    num_hidden_layers: Annotated[Count, count_to(1024)]
    num_attention_heads: Annotated[Count, count_to(4096)]
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Real = 1e-6
    tie_word_embeddings: Flag = False
    rope_theta: Real = 10000.0
    rope_parameters: Rope = Rope()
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

    def spec(self) -> ModelSpec:
        """Return the architecture, or raise a ValueError that names the field at fault."""
        layers = tuple(LayerSpec(self.attention(index), self.mlp(index)) for index in range(self.num_hidden_layers))
        if len({layer.attention.sliding_window for layer in layers}) > 1:
            raise ValueError(
                "a sliding window on only some layers (layer_types, or use_sliding_window with max_window_layers)"
                " is not supported. Use a model whose layers all have it, or none."
            )
        sizes = self.vocab_size, self.hidden_size, self.rms_norm_eps
        return ModelSpec(layers, *sizes, self.tie_word_embeddings, self.max_position_embeddings)

    def attention(self, layer: int) -> Attention:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or self.hidden_size // heads
        if heads % kv_heads:
            raise ValueError(f"num_key_value_heads is {kv_heads}, but must divide num_attention_heads, {heads}.")
        if head_dim % 2 or not 0 < head_dim <= _WIDEST_HEAD:
            raise ValueError(f"head_dim is {head_dim}, but must be even and from 2 to {_WIDEST_HEAD}.")
        inv_freq = self.rope_parameters.inv_freq(self.rope_theta, head_dim)
        return Attention(heads, kv_heads, head_dim, inv_freq, sliding_window=self._window(layer))

    def mlp(self, layer: int) -> Mlp | Moe:
        return Mlp(self.intermediate_size)

    def window_size(self) -> int | None:
        """Return the window of the layers that slide."""
        return None

    def slides(self, layer: int) -> bool:
        """Return whether a layer has the window, if the config has no `layer_types`."""
        return True

    def _window(self, layer: int) -> int | None:
        if not self.layer_types:
            return self.window_size() if self.slides(layer) else None
        kind = self.layer_types[layer % len(self.layer_types)]
        if kind != "full_attention" and not (kind == "sliding_attention" and self.window_size()):
            raise ValueError(f"layer_types has {kind!r:.40}. Use full_attention, or sliding_attention with a window.")
        return self.window_size() if kind == "sliding_attention" else None
