"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from dataclasses import replace

from aot.architectures.config import Count, Flag, Real
from aot.architectures.families.llama import Llama
from runtime.format.stages import Attention


class SmolLM3(Llama):
    max_position_embeddings: Count = 32768
    num_key_value_heads: Count | None = 4
    rope_theta: Real = 2e6
    tie_word_embeddings: Flag = True
    use_sliding_window: Flag = False
    sliding_window: Count | None = None
    no_rope_layers: list[int | bool] | None = None  # Despite the name, 1 marks a layer that has RoPE.
    no_rope_layer_interval: Count = 4

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return attention if self._has_rope(layer) else replace(attention, inv_freq=(0.0,) * len(attention.inv_freq))

    def window_size(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, layer: int) -> bool:
        return not self._has_rope(layer)

    def _has_rope(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if layer >= len(self.no_rope_layers):
            raise ValueError(f"no_rope_layers must list {self.num_hidden_layers} layers, as num_hidden_layers says.")
        return bool(self.no_rope_layers[layer])


FAMILY = SmolLM3
