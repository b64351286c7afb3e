"""gpt-oss: a window in every other layer, a sink logit for each head, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import model_validator

from aot.architectures.config import Count, Flag, GgufMetadata, Real, checked_moe
from aot.architectures.families.llama import Llama
from runtime.format.stages import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Attention, Moe

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class GptOss(Llama):
    follows_tokenizer_class = False
    gguf_architecture = "gpt-oss"
    gguf_fields: ClassVar = {"attention.sliding_window": "sliding_window"}
    gguf_tensors: ClassVar = {"attn_sinks.weight": "self_attn.sinks", "post_attention_norm": "post_attention_layernorm"}
    gguf_permutes_qk = False

    attention_bias: Flag = True
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Real = 1e-5
    rope_theta: Real = 150000.0
    sliding_window: Count | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Real = SWIGLU_ALPHA
    swiglu_limit: Real = SWIGLU_LIMIT

    @model_validator(mode="before")
    @classmethod
    def _with_usual_rope(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"rope_parameters": given.get("rope_parameters") or _USUAL_ROPE}

    @classmethod
    def from_gguf(cls, fields: dict[str, Any], file: GgufMetadata) -> dict[str, Any]:
        """Early files leave out that its YaRN does not truncate."""
        rope = fields["rope_scaling"]
        return fields | {"rope_scaling": {"truncate": False} | rope if rope else {"rope_type": "default"}}

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), has_sink_logits=True)

    def mlp(self, layer: int) -> Moe:
        for name, usual in [("swiglu_alpha", SWIGLU_ALPHA), ("swiglu_limit", SWIGLU_LIMIT)]:
            if getattr(self, name) != usual:
                raise ValueError(f"{name} = {getattr(self, name)} is not supported. Use a model with {name} = {usual}.")
        sizes = self.intermediate_size, self.num_local_experts, self.num_experts_per_tok
        names = "num_local_experts", "num_experts_per_tok"
        return checked_moe(*sizes, names, activation=Activation.CLAMPED_SWIGLU, has_bias=True)

    def window_size(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0


FAMILY = GptOss
