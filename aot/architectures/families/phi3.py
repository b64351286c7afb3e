"""Phi-3 and Phi-4: a Mistral whose checkpoints fuse q, k and v, and gate and up."""

from typing import ClassVar

from aot.architectures.config import Count, Real
from aot.architectures.families.mistral import Mistral
from aot.architectures.rope import Rope


class Phi3(Mistral):
    fused_projections = True
    rotates_part = True
    gguf_fields: ClassVar = {"attention.sliding_window": "sliding_window"}
    gguf_permutes_qk = False
    gguf_strips_after_special = True

    max_position_embeddings: Count = 4096
    num_key_value_heads: Count | None = None
    rms_norm_eps: Real = 1e-5
    sliding_window: Count | None = None

    def rope(self, layer: int) -> Rope:
        """Early configs have other names for LongRoPE."""
        rope = super().rope(layer)
        return rope.model_copy(update={"rope_type": "longrope"}) if rope.kind in ("su", "yarn") else rope


FAMILY = Phi3
