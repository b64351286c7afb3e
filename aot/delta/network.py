"""The model in plain torch, since distilling needs gradients. Nothing that a user is served comes from it.

Weights stay in their files and are widened a matrix at a time, going back too, so no model is held as floats.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aot.config import ModelConfig
from runtime.layout import EMBEDDING, FINAL_NORM, GROUP, HEAD, layer_tensors

Tensors = Mapping[str, Tensor]
Past = dict[str, tuple[Tensor, Tensor]]  # Each layer's keys and values, `[rows, heads, tokens, head_dim]`.

_BYTE_SIGNS = (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2.0 - 1


def pack_signs(difference: Tensor) -> Tensor:
    """`[rows, inputs]` to BitDelta's mask, int32 `[inputs / 32, rows]`. Zero counts as positive."""
    bits = functional.pad(difference >= 0, (0, -difference.shape[1] % GROUP)).unflatten(1, (-1, 8)).to(torch.uint8)
    return (bits << torch.arange(8, dtype=torch.uint8)).sum(-1, dtype=torch.uint8).view(torch.int32).T


def unpack_signs(mask: Tensor, inputs: int) -> Tensor:
    packed = mask.T.contiguous().view(torch.uint8)
    return _BYTE_SIGNS.index_select(0, packed.flatten().int()).view(len(packed), -1)[:, :inputs]


class _Compressed(torch.autograd.Function):
    """`x @ (weight + scales * signs).T`."""

    @staticmethod
    def forward(context: Any, x: Tensor, scales: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        context.save_for_backward(x, scales, weight, mask)
        return x @ unpack_signs(mask, x.shape[-1]).mul_(scales[:, None]).add_(weight).T

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, scales, weight, mask), (gradient,) = context.saved_tensors, gradients
        signs = unpack_signs(mask, x.shape[-1])
        by_row = (x @ signs.T).mul_(gradient).flatten(0, -2).sum(0)
        return gradient @ signs.mul_(scales[:, None]).add_(weight), by_row, None, None


class Network:
    def __init__(
        self, config: ModelConfig, tensors: Tensors, product: Callable[[str, Tensor], Tensor] | None = None
    ) -> None:
        self.config, self.tensors = config, tensors
        self._product = product or (lambda name, x: x @ tensors[f"{name}.weight"].float().T)

    def compressed(self, base: "Network", masks: Tensors, scales: Tensors) -> "Network":
        """This fine-tune with the base's projections, plus signs. `scales` is read at each call."""
        rows = {name: shape[0] for name, shape in layer_tensors(asdict(self.config))[0].items()}

        def product(name: str, x: Tensor) -> Tensor:
            y: Tensor = _Compressed.apply(
                x, scales[name].expand(rows[name]), base.tensors[f"{name}.weight"], masks[name]
            )
            return y

        return Network(self.config, self.tensors, product)

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.tensors[HEAD].float().T

    def states(self, tokens: Tensor, past: Past | None = None) -> Tensor:
        """What the head reads, `[rows, tokens, hidden]`. The tokens follow those in `past`, and join them."""
        x, past = self.tensors[EMBEDDING][tokens].float(), {} if past is None else past
        for layer in (f"model.layers.{number}" for number in range(self.config.num_hidden_layers)):
            x = x + self._attend(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm.weight", x), past)
            normed = self._norm(f"{layer}.post_attention_layernorm.weight", x)
            gate, up = (self._linear(f"{layer}.mlp.{part}_proj", normed) for part in ("gate", "up"))
            x = x + self._linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
        return self._norm(FINAL_NORM, x)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.tensors[name].float(), self.config.rms_norm_eps)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        y = self._product(name, x)
        return y + self.tensors[f"{name}.bias"] if f"{name}.bias" in self.tensors else y

    def _attend(self, name: str, x: Tensor, past: Past) -> Tensor:
        config, start = self.config, past[name][0].shape[2] if name in past else 0
        positions = torch.arange(start, start + x.shape[1])
        angles = positions[:, None] * torch.tensor(config.rope_frequencies)

        def heads(part: str) -> Tensor:
            y = self._linear(f"{name}.{part}_proj", x).unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
            if part == "v":
                return y
            a, b = (self._norm(f"{name}.{part}_norm.weight", y) if config.qk_norm else y).chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

        queries, keys, values = map(heads, "qkv")
        if start:
            keys, values = (torch.cat(each, 2) for each in zip(past[name], (keys, values), strict=True))
        past[name], distances = (keys, values), positions[:, None] - torch.arange(keys.shape[2])
        seen = (distances >= 0) & (distances < (config.sliding_window or keys.shape[2]))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True)
        return self._linear(f"{name}.o_proj", mixed.transpose(1, 2).flatten(2))
