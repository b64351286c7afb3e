"""Ministral 3 and Devstral 2: a Mistral with YaRN, whose queries grow once a text outgrows the trained context."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import model_validator

from aot.architectures.config import Count, GgufMetadata, Real
from aot.architectures.families.mistral import Mistral
from aot.architectures.rope import Small
from runtime.format.stages import Attention

_USUAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_USUAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class Ministral3(Mistral):
    gguf_architecture = "mistral3"
    gguf_fields: ClassVar = {"attention.temperature_scale": "llama_4_scaling_beta"}

    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Real = 1e-5
    sliding_window: Count | None = None
    llama_4_scaling_beta: Small | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_usual_rope(cls, given: dict[str, Any]) -> dict[str, Any]:
        rope = given.get("rope_scaling") or given.get("rope_parameters") or _USUAL_ROPE
        growth = rope.get("llama_4_scaling_beta") if isinstance(rope, dict) else None
        return {"llama_4_scaling_beta": growth} | given | {"rope_parameters": rope}

    @classmethod
    def from_gguf(cls, fields: dict[str, Any], file: GgufMetadata) -> dict[str, Any]:
        """Mistral Small's files have this architecture too, with plain RoPE."""
        return fields | {"rope_scaling": fields["rope_scaling"] or {"rope_type": "default"}}

    def attention(self, layer: int) -> Attention:
        attention, rope = super().attention(layer), self.rope(layer)
        if not self.llama_4_scaling_beta:
            return attention
        if rope.kind != "yarn":
            raise ValueError("llama_4_scaling_beta needs RoPE of the type yarn. Download the model again.")
        original = rope.original_max_position_embeddings or 0
        return replace(attention, query_growth=self.llama_4_scaling_beta, original_context=original)


FAMILY = Ministral3
