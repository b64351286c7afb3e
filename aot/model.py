"""The one model: a stateless step of Llama or Mistral. Its tensors are placeholders that `weights.py` fills.

Widths are padded with zeros to a multiple of the weight group, so no kernel has an edge case. Projections of one
input are one Linear.
"""

import math

import torch
from torch import Tensor, nn

from aot.config import ModelConfig
from aot.formats import FORMATS, GROUP, STRIP, Format, round_up
from aot.kernels.attention import Heads
from aot.ops.attention import attention
from aot.ops.linear import Norm, linear
from runtime.manifest import Column, weight_format


class RMSNorm(nn.Module):
    weight: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.epsilon, self.width = config.rms_norm_eps, config.hidden_size
        self.register_buffer("weight", torch.empty(round_up(self.width, GROUP)))

    def operands(self) -> Norm:
        return self.weight, self.epsilon, self.width


class Linear(nn.Module):
    weight: Tensor
    scales: Tensor | None

    def __init__(self, inputs: int, outputs: int, form: Format, lowering: str, gated: bool = False) -> None:
        super().__init__()
        self.form, self.lowering, self.gated = form, lowering, gated
        blocks = (round_up(outputs, GROUP) * (2 if gated else 1) // STRIP, round_up(inputs, GROUP) // GROUP)
        self.register_buffer("weight", torch.empty(*blocks, *form.block_shape, dtype=form.dtype))
        self.register_buffer("scales", torch.empty(*blocks, STRIP, dtype=torch.float16) if form.quantized else None)

    def forward(self, x: Tensor, norm: RMSNorm | None = None, addend: Tensor | None = None) -> Tensor:
        operands = norm.operands() if norm else None
        return linear(x, self.weight, self.scales, self.form, self.lowering, operands, addend, self.gated)

    def rows(self, numbers: Tensor) -> Tensor:
        """Rows of the matrix, as an embedding looks them up."""
        values = _gather_rows(self.weight.flatten(1, 2), numbers)
        if self.scales is None:
            return values
        return (values.unflatten(1, (-1, GROUP)) * _gather_rows(self.scales[..., None], numbers)[..., None]).flatten(1)


def _gather_rows(packed: Tensor, numbers: Tensor) -> Tensor:
    """`[strips, pieces, 16, width]` to f32 `[T, pieces * width]`. IREE 3.14 cannot index int8 on two axes at once."""
    pieces, strip = packed.shape[1], torch.div(numbers, STRIP, rounding_mode="trunc")
    places = (numbers + strip * (pieces - 1) * STRIP)[:, None] + torch.arange(pieces, device=numbers.device) * STRIP
    return nn.functional.embedding(places, packed.flatten(0, 2)).float().flatten(1)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, heads: Heads, form: Format, lowering: str) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(config), RMSNorm(config)
        self.qkv_proj = Linear(hidden, heads.in_width, form, lowering)
        self.o_proj = Linear(heads.out_width, hidden, form, lowering)
        self.gate_up_proj = Linear(hidden, inner, form, lowering, gated=True)
        self.down_proj = Linear(inner, hidden, form, lowering)


class Model(nn.Module):
    rope_turns: Tensor

    def __init__(self, config: ModelConfig, quantization: str, precision: str, lowering: str) -> None:
        super().__init__()
        self.config, self.lowering, self.cache_dtype = config, lowering, FORMATS[precision].dtype
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        form = FORMATS[weight_format(quantization, precision)]
        # Errors in the embedding and the head reach the logits undamped, so they never get fewer than 8 bits.
        table = (config.hidden_size, config.vocab_size, FORMATS["int8"] if form.quantized else form, lowering)
        self.embed_tokens = Linear(*table)
        self.layers = nn.ModuleList(Layer(config, self.heads, form, lowering) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config)
        self.lm_head = None if config.tie_word_embeddings else Linear(*table)
        self.register_buffer("rope_turns", torch.empty(config.head_dim // 2, dtype=torch.int32))

    def forward(self, table: Tensor, read_slots: Tensor, wanted: Tensor, caches: list[Tensor]) -> tuple[Tensor, ...]:
        """Gives f32 logits `[R, padded vocabulary]` for the `wanted` rows of `table`, then the updated caches."""
        x = self.embed_tokens.rows(table[:, Column.TOKEN].long())
        rotations, updated = self._rotations(table), []
        for layer, cache in zip(self.layers.children(), caches, strict=True):
            assert isinstance(layer, Layer)
            qkv = layer.qkv_proj(x, norm=layer.input_layernorm)
            cache, mixed = attention(qkv, rotations, table, cache, read_slots, self.heads, self.lowering)
            updated.append(cache)
            if len(updated) == len(caches):  # The cache is complete, so only the wanted rows matter from here on.
                x, mixed = x[wanted.long()], mixed[wanted.long()]
            x = layer.o_proj(mixed, addend=x)
            x = layer.down_proj(layer.gate_up_proj(x, norm=layer.post_attention_layernorm), addend=x)
        return (self.lm_head or self.embed_tokens)(x, norm=self.norm), *updated

    def _rotations(self, table: Tensor) -> Tensor:
        """`rope_turns` counts 2^-32 of a turn, so i32 overflow drops whole turns and far positions stay exact."""
        rank = table[:, Column.LENGTH] + table[:, Column.TAIL_LENGTH] - 1
        places = torch.stack([table[:, Column.POSITION], rank], 1)
        angles = (places[..., None] * self.rope_turns).float() * (2 * math.pi / 2**32)
        return torch.cat([angles.cos(), angles.sin()], -1)
