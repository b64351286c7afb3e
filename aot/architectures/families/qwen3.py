"""Qwen 3: a Qwen 2 with RMSNorm on each query and key head, in place of the biases."""

from dataclasses import replace

from aot.architectures.config import Count
from aot.architectures.families.llama import Llama
from aot.architectures.families.qwen2 import Qwen2
from runtime.format.stages import Attention


class Qwen3(Qwen2):
    head_dim: Count | None = 128

    def attention(self, layer: int) -> Attention:
        return replace(Llama.attention(self, layer), qk_norm=True)


FAMILY = Qwen3
