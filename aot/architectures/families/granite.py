"""Granite 3: a Llama with constant factors on the embedding, attention, each block's output and the logits."""

from dataclasses import replace
from typing import ClassVar

from aot.architectures.families.llama import Llama
from aot.architectures.rope import Factor
from runtime.format.spec import ModelSpec
from runtime.format.stages import Attention


class Granite(Llama):
    follows_tokenizer_class = False
    gguf_fields: ClassVar = {
        "embedding_scale": "embedding_multiplier",
        "attention.scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }

    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.attention_multiplier)

    def spec(self) -> ModelSpec:
        """Hold the residual stream divided by `residual_multiplier`, so that blocks add to it as in any other model.

        Only RMSNorm reads the stream, and it gives the same result if its epsilon is scaled alike.
        """
        return replace(
            super().spec(),
            embedding_scale=self.embedding_multiplier / self.residual_multiplier,
            rms_norm_eps=self.rms_norm_eps / self.residual_multiplier**2,
            logit_scale=1 / self.logits_scaling,
        )


FAMILY = Granite
