"""Qwen3.5-MoE: Qwen3-Next with experts in every layer, whose routing weights always sum to 1."""

from typing import ClassVar

from aot.architectures.config import Count, Width, checked_moe
from aot.architectures.families.qwen3_5_text import Qwen35
from aot.architectures.families.qwen3_next import Qwen3Next
from runtime.format.stages import Mlp, Moe


class Qwen35Moe(Qwen3Next):
    multimodal_type = "qwen3_5_moe"
    gguf_architecture = "qwen35moe"
    gguf_tensors: ClassVar = Qwen3Next.gguf_tensors | Qwen35.gguf_tensors

    intermediate_size: Width = 1  # It has no dense block.
    num_experts: Count = 256
    num_experts_per_tok: Count = 8

    def mlp(self, layer: int) -> Mlp | Moe:
        sizes = self.moe_intermediate_size, self.num_local_experts or self.num_experts, self.num_experts_per_tok
        names = "num_experts", "num_experts_per_tok"
        return checked_moe(*sizes, names, shared_size=self.shared_expert_intermediate_size)


FAMILY = Qwen35Moe
