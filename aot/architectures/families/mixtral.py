"""Mixtral: a Mistral whose feed-forward blocks are mixtures of experts."""

from aot.architectures.config import Count, Real
from aot.architectures.families.mistral import Mistral
from runtime.format.layout import MAX_EXPERTS, MAX_TOP_K
from runtime.format.stages import Moe


class Mixtral(Mistral):
    gguf_architecture = "llama"

    rms_norm_eps: Real = 1e-5
    rope_theta: Real = 1e6
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def mlp(self, layer: int) -> Moe:
        count, top_k = self.num_local_experts, self.num_experts_per_tok
        if not 2 <= count <= MAX_EXPERTS:
            raise ValueError(f"num_local_experts is {count}. Use a model with 2 to {MAX_EXPERTS} experts.")
        if top_k > min(count, MAX_TOP_K):
            raise ValueError(f"num_experts_per_tok is {top_k}. Set it to {min(count, MAX_TOP_K)} or fewer.")
        return Moe(self.intermediate_size, count, top_k)


FAMILY = Mixtral
