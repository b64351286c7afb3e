"""Qwen3-MoE: a Qwen 3 with many small experts, in all layers or in some."""

from typing import Any, ClassVar

from aot.architectures.config import Count, Flag, GgufMetadata, Width, checked_moe
from aot.architectures.families.qwen3 import Qwen3
from runtime.format.stages import Mlp, Moe


class Qwen3Moe(Qwen3):
    gguf_architecture = "qwen3moe"
    gguf_fields: ClassVar = {"expert_feed_forward_length": "moe_intermediate_size"}

    head_dim: Count | None = None
    num_key_value_heads: Count | None = 4
    moe_intermediate_size: Width = 768
    num_experts: Count = 128
    num_local_experts: Count | None = None  # Its name in configs that transformers 5 saved.
    num_experts_per_tok: Count = 8
    norm_topk_prob: Flag = False
    use_qk_norm: Flag = True  # Qwen3-Coder states it. transformers norms them whatever it says.
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    @classmethod
    def from_gguf(cls, fields: dict[str, Any], file: GgufMetadata) -> dict[str, Any]:
        """A file does not say so, but llama.cpp normalizes the weights, as every published model does."""
        return fields | {"norm_topk_prob": True}

    def mlp(self, layer: int) -> Mlp | Moe:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super().mlp(layer)
        sizes = self.moe_intermediate_size, self.num_local_experts or self.num_experts, self.num_experts_per_tok
        return checked_moe(*sizes, ("num_experts", "num_experts_per_tok"), normalizes=self.norm_topk_prob)

    def slides(self, layer: int) -> bool:
        return True


FAMILY = Qwen3Moe
