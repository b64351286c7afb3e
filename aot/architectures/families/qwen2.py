"""Qwen 2 and 2.5: a Llama with biases on q, k and v, whose later layers may have a sliding window."""

from dataclasses import replace

from aot.architectures.config import Count, Flag
from aot.architectures.families.llama import Llama
from runtime.format.stages import Attention
from runtime.system.validation import WholeNumber


class Qwen2(Llama):
    gguf_permutes_qk = False

    max_position_embeddings: Count = 32768
    num_key_value_heads: Count | None = 32
    use_sliding_window: Flag = False
    sliding_window: WholeNumber | None = 4096
    max_window_layers: WholeNumber | None = 28

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=True, o_bias=False)

    def window_size(self) -> int | None:
        window = self.sliding_window if self.use_sliding_window else None  # An unused one may be anything, 0 too.
        if window is not None and not 0 < window < 2**31:
            raise ValueError(f"sliding_window is {window}. Set it to a positive whole number, or null.")
        return window

    def slides(self, layer: int) -> bool:
        return layer >= (self.max_window_layers or 0)


FAMILY = Qwen2
