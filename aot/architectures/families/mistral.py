"""Mistral: a Llama with a sliding window."""

from typing import ClassVar

from aot.architectures.config import Config, Count


class Mistral(Config):
    multimodal_type: ClassVar[str | None] = "mistral3"
    follows_tokenizer_class = False

    max_position_embeddings: Count = 131072
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096

    def window_size(self) -> int | None:
        return self.sliding_window


FAMILY = Mistral
