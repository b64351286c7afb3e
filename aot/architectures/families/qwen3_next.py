"""Qwen3-Next: Qwen 3.5's layers, with many small experts and one that every token takes."""

from typing import ClassVar

from aot.architectures.config import Count, Flag, Width
from aot.architectures.families.qwen2_moe import Qwen2Moe
from aot.architectures.families.qwen3_5_text import Qwen35, delta_net_tensors


class Qwen3Next(Qwen35, Qwen2Moe):
    gguf_architecture = "qwen3next"
    gguf_fields: ClassVar = Qwen35.gguf_fields | Qwen2Moe.gguf_fields
    gguf_tensors: ClassVar = delta_net_tensors("") | Qwen2Moe.gguf_tensors

    num_key_value_heads: Count | None = 2
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: Flag = True


FAMILY = Qwen3Next
