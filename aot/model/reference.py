"""The model in plain torch, for what needs gradients or activations: calibration, deltas and draft heads.

Nothing that a user is served comes from it. Weights stay as they are given, and are widened to f32 a matrix at a time.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from aot.architectures.config import ModelConfig
from runtime.format.layout import EMBEDDING, FINAL_NORM, HEAD, MIXTURE

Tensors = Mapping[str, Tensor]
Past = dict[str, tuple[Tensor, Tensor]]  # Each layer's keys and values, `[rows, heads, tokens, head_dim]`.


class Network:
    def __init__(
        self, config: ModelConfig, tensors: Tensors, product: Callable[[str, Tensor], Tensor] | None = None
    ) -> None:
        self.config, self.tensors = config, tensors
        self.routed: Tensor | None = None  # While an expert is at work, which of the flattened tokens it has.
        self._product = product or (lambda name, x: x @ tensors[f"{name}.weight"].float().T)

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.tensors[HEAD].float().T

    def states(self, tokens: Tensor, past: Past | None = None) -> Tensor:
        """What the head reads, `[rows, tokens, hidden]`. The tokens follow those in `past`, and join them."""
        return self.norm(FINAL_NORM, self.decode(self.tensors[EMBEDDING][tokens].float(), past))

    def decode(self, x: Tensor, past: Past | None, has_first_norm: bool = True) -> Tensor:
        for number in range(self.config.num_hidden_layers):
            x = self.layer(number, x, past, has_first_norm or number > 0)
        return x

    def layer(self, number: int, x: Tensor, past: Past | None = None, has_norm: bool = True) -> Tensor:
        layer = f"model.layers.{number}"
        normed = self.norm(f"{layer}.input_layernorm.weight", x) if has_norm else x
        x = x + self.linear(f"{layer}.self_attn.o_proj", self.attended(f"{layer}.self_attn", normed, past))
        normed = self.norm(f"{layer}.post_attention_layernorm.weight", x)
        if self.config.num_local_experts:
            return x + self.mixture(number, normed)
        return x + self.linear(f"{layer}.mlp.down_proj", self.gated(f"{layer}.mlp", normed))

    def gated(self, name: str, x: Tensor) -> Tensor:
        """Of a dense block, or of an expert."""
        gate, up = ("w1", "w3") if self.config.num_local_experts else ("gate_proj", "up_proj")
        return functional.silu(self.linear(f"{name}.{gate}", x)) * self.linear(f"{name}.{up}", x)

    def mixture(self, number: int, x: Tensor) -> Tensor:
        """`x` is `[rows, tokens, hidden]`."""
        y = torch.zeros_like(flat := x.flatten(0, 1))
        for expert, (tokens, weights) in self.shares(*self.route(number, flat)).items():
            self.routed = tokens
            y = y.index_add(0, tokens, self.expert(number, expert, flat[tokens]) * weights)
        self.routed = None
        return y.view_as(x)

    def route(self, number: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's chances for its chosen experts, the highest first, and which those are."""
        logits = self.linear(f"model.layers.{number}.{MIXTURE}.gate", x)
        return logits.softmax(-1).topk(self.config.num_experts_per_tok)

    @staticmethod
    def shares(chances: Tensor, choices: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
        """For each expert that has any, its tokens, and its weight for each, `[tokens, 1]`."""
        weights = chances / chances.sum(1, keepdim=True)
        places = {expert: torch.where(choices == expert) for expert in choices.unique().tolist()}
        return {expert: (tokens, weights[tokens, ranks, None]) for expert, (tokens, ranks) in places.items()}

    def expert(self, number: int, expert: int, x: Tensor) -> Tensor:
        name = f"model.layers.{number}.{MIXTURE}.experts.{expert}"
        return self.linear(f"{name}.w2", self.gated(name, x))

    def norm(self, name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.tensors[name].float(), self.config.rms_norm_eps)

    def linear(self, name: str, x: Tensor) -> Tensor:
        y = self._product(name, x)
        return y + self.tensors[f"{name}.bias"] if f"{name}.bias" in self.tensors else y

    def attended(self, name: str, x: Tensor, past: Past | None = None) -> Tensor:
        """What `o_proj` reads."""
        past = {} if past is None else past
        config, start = self.config, past[name][0].shape[2] if name in past else 0
        positions = torch.arange(start, start + x.shape[1])
        angles = positions[:, None] * torch.tensor(config.rope_frequencies)

        def heads(part: str) -> Tensor:
            y = self.linear(f"{name}.{part}_proj", x).unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
            if part == "v":
                return y
            a, b = (self.norm(f"{name}.{part}_norm.weight", y) if config.qk_norm else y).chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

        queries, keys, values = map(heads, "qkv")
        if start:
            keys, values = (torch.cat(each, 2) for each in zip(past[name], (keys, values), strict=True))
        past[name], distances = (keys, values), positions[:, None] - torch.arange(keys.shape[2])
        seen = (distances >= 0) & (distances < (config.sliding_window or keys.shape[2]))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)
