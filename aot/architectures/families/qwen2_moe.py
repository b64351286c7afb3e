"""Qwen1.5-MoE and Qwen2-MoE: Qwen 2's attention, and experts with one more that every token takes."""

from dataclasses import replace
from typing import Any, ClassVar

from aot.architectures.config import Count, Flag, GgufMetadata, Width
from aot.architectures.families.qwen3_moe import Qwen3Moe
from runtime.format.layout import SHARED_EXPERT_GATE
from runtime.format.stages import Attention, Mlp, Moe


class Qwen2Moe(Qwen3Moe):
    gguf_architecture = "qwen2moe"
    gguf_fields: ClassVar = Qwen3Moe.gguf_fields | {
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size"
    }
    gguf_tensors: ClassVar = {
        "ffn_gate_inp_shexp": SHARED_EXPERT_GATE,
        **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    }

    num_key_value_heads: Count | None = 16
    qkv_bias: Flag = True
    moe_intermediate_size: Width = 1408
    shared_expert_intermediate_size: Width = 5632
    num_experts: Count = 60
    num_experts_per_tok: Count = 4

    @classmethod
    def from_gguf(cls, fields: dict[str, Any], file: GgufMetadata) -> dict[str, Any]:
        """llama.cpp leaves the weights as they are, which is the default."""
        return fields

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qk_norm=False, qkv_bias=self.qkv_bias, o_bias=False)

    def mlp(self, layer: int) -> Mlp | Moe:
        mlp = super().mlp(layer)
        return replace(mlp, shared_size=self.shared_expert_intermediate_size) if isinstance(mlp, Moe) else mlp

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < (self.max_window_layers or 0)


FAMILY = Qwen2Moe
