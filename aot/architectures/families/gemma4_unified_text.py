"""Gemma 4 12B: a Gemma 4 with no experts and no embeddings by layer, under a type of its own."""

from aot.architectures.config import Count
from aot.architectures.families.gemma4_text import Gemma4, Size


class Gemma4Unified(Gemma4):
    multimodal_type = "gemma4_unified"

    max_position_embeddings: Count = 262144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Size | None = 0


FAMILY = Gemma4Unified
