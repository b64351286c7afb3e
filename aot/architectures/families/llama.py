"""Llama 2 and 3, and the many models that use their class, such as SmolLM2 and TinyLlama."""

from dataclasses import replace

from aot.architectures.config import Config, Flag
from runtime.format.stages import Attention


class Llama(Config):
    attention_bias: Flag = False

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=self.attention_bias, o_bias=self.attention_bias)


FAMILY = Llama
