"""Mixtral: a Mistral whose feed-forward blocks are mixtures of experts."""

from aot.architectures.config import Count, Real, checked_moe
from aot.architectures.families.mistral import Mistral
from runtime.format.stages import Moe


class Mixtral(Mistral):
    rms_norm_eps: Real = 1e-5
    rope_theta: Real = 1e6
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def mlp(self, layer: int) -> Moe:
        names = "num_local_experts", "num_experts_per_tok"
        return checked_moe(self.intermediate_size, self.num_local_experts, self.num_experts_per_tok, names)


FAMILY = Mixtral
