"""The model in plain torch, for what needs gradients or activations: calibration, deltas and draft heads.

Nothing that a user is served comes from it. Weights stay in their files and are widened a matrix at a time, so no
model is held as floats.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from aot.config import ModelConfig
from runtime.layout import EMBEDDING, FINAL_NORM, HEAD

Tensors = Mapping[str, Tensor]
Past = dict[str, tuple[Tensor, Tensor]]  # Each layer's keys and values, `[rows, heads, tokens, head_dim]`.


class Network:
    def __init__(
        self, config: ModelConfig, tensors: Tensors, product: Callable[[str, Tensor], Tensor] | None = None
    ) -> None:
        self.config, self.tensors = config, tensors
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
        return x + self.linear(f"{layer}.mlp.down_proj", self.gated(f"{layer}.mlp", normed))

    def gated(self, name: str, x: Tensor) -> Tensor:
        return functional.silu(self.linear(f"{name}.gate_proj", x)) * self.linear(f"{name}.up_proj", x)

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
