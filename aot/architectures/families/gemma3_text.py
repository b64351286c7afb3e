"""Gemma 3: a window and a RoPE of their own in most layers, GELU, and a norm after each block as well as before."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from aot.architectures.config import Count, Flag, GgufMetadata, Heads, Layers, Real, Vocabulary, Width
from aot.architectures.families.llama import Llama
from aot.architectures.rope import Factor, Rope
from runtime.format.layer import LayerSpec
from runtime.format.spec import ModelSpec
from runtime.format.stages import Activation, Attention, Mlp, Moe

_LAYERS_OF_27B = 62


class Gemma3(Llama):
    """Published configs leave out much that has its default, even sizes."""

    multimodal_type = "gemma3"
    follows_tokenizer_class = False
    gguf_architecture = "gemma3"
    gguf_fields: ClassVar = {
        "final_logit_softcapping": "final_logit_softcapping",
        "rope.freq_base_swa": "rope_local_base_freq",
    }
    gguf_tensors: ClassVar = {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    gguf_permutes_qk = False
    usual_rope: ClassVar[dict[str, Any]] = {}  # Of the layers with no window.

    vocab_size: Vocabulary = 262208
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Heads = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: Flag = True
    hidden_activation: Annotated[Literal["gelu_pytorch_tanh"], Field(description="gelu_pytorch_tanh")] = (
        "gelu_pytorch_tanh"
    )
    hidden_act: Any = None  # transformers does not read it.
    query_pre_attn_scalar: Factor = 256
    final_logit_softcapping: Factor | None = None
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    rope_theta: Real = 1e6
    rope_local_base_freq: Real = 1e4
    sliding_rope: Rope = Rope()

    @model_validator(mode="before")
    @classmethod
    def _split_rope(cls, given: dict[str, Any]) -> dict[str, Any]:
        """`rope_parameters` has a set for each type of layer. The older `rope_scaling` is for those with no window."""
        by_type = given.get("rope_parameters") or {"full_attention": cls.usual_rope}
        if not isinstance(by_type, dict):
            return given
        full, sliding = (by_type.get(each) or {} for each in ("full_attention", "sliding_attention"))
        scaling = given.get("rope_scaling") or {}
        full = full | scaling if isinstance(full, dict) and isinstance(scaling, dict) else scaling or full
        return given | {"rope_scaling": full, "rope_parameters": None, "sliding_rope": sliding}

    @classmethod
    def from_gguf(cls, fields: dict[str, Any], file: GgufMetadata) -> dict[str, Any]:
        """A file does not state the attention's scale. The 27B's alone is not that of its heads' width."""
        is_27b = fields.get("num_hidden_layers") == _LAYERS_OF_27B
        scalar = fields.get("hidden_size", 0) / fields.get("num_attention_heads", 1) if is_27b else fields["head_dim"]
        window = {"sliding_window": file.setting("attention.sliding_window", int) or None}
        pattern = file.setting("attention.sliding_window_pattern", int | list, 6 if window["sliding_window"] else 1)
        if isinstance(pattern, list):
            window["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
        else:
            window["sliding_window_pattern"] = pattern
        return fields | window | {"query_pre_attn_scalar": scalar}

    def spec(self) -> ModelSpec:
        cap = self.final_logit_softcapping
        return replace(super().spec(), embedding_scale=self.hidden_size**0.5, norm_offset=1, logit_cap=cap)

    def layer(self, layer: int) -> LayerSpec:
        return replace(super().layer(layer), has_post_norms=True)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qk_norm=True, scale=self.query_pre_attn_scalar**-0.5)

    def rope(self, layer: int) -> Rope:
        if not self.window(layer):
            return super().rope(layer)
        return self.sliding_rope.model_copy(
            update={"rope_theta": self.sliding_rope.rope_theta or self.rope_local_base_freq}
        )

    def mlp(self, layer: int) -> Mlp | Moe:
        return Mlp(self.intermediate_size, Activation.GEGLU)

    def window_size(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0


FAMILY = Gemma3
