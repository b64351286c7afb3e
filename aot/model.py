"""The one model: a stateless step of Llama, Mistral or Qwen. Its tensors are placeholders that `weights.py` fills.

Widths are padded with zeros to a multiple of the weight group, so no kernel has an edge case. Projections of one
input are one Linear.
"""

from collections.abc import Sequence
from enum import IntEnum, auto
from functools import partial

import torch
from torch import Tensor, nn

from aot.config import ModelConfig
from aot.formats import FORMATS, Format
from aot.kernels.heads import Heads
from aot.ops import inputs, tenants
from aot.ops.attention import attention
from aot.ops.linear import Norm, linear, normalized
from runtime.layout import GROUP, STRIP, round_up
from runtime.manifest import table_format, weight_format

Own = tuple[Tensor, ...]  # Each token's tenant, and a Linear's arena. Empty in a build without tenants.


class Rows(IntEnum):
    """Of a step's table. Each is a part of the one before."""

    ALL = 0
    FINISHED = auto()
    WANTED = auto()


class RMSNorm(nn.Module):
    weight: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.epsilon, self.width = config.rms_norm_eps, config.hidden_size
        self.register_buffer("weight", torch.empty(round_up(self.width, GROUP)))

    def operands(self) -> Norm:
        return self.weight, self.epsilon, self.width

    def forward(self, x: Tensor, own: Own, lowering: str) -> Tensor:
        """Without tenants, a Linear after it can do this in passing."""
        if not own:
            return normalized(x, *self.operands(), lowering)
        return tenants.own_norm(x, self.weight, *own, self.epsilon, self.width, lowering)


class Linear(nn.Module):
    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None

    def __init__(
        self, inputs: int, outputs: int, form: Format, lowering: str, bias: bool = False, gated: bool = False
    ) -> None:
        super().__init__()
        self.form, self.lowering, self.gated = form, lowering, gated
        blocks = (round_up(outputs, GROUP) * (2 if gated else 1) // STRIP, round_up(inputs, GROUP) // GROUP)
        self.register_buffer("weight", torch.empty(*blocks, *form.block_shape, dtype=form.dtype))
        self.register_buffer("scales", torch.empty(*blocks, STRIP, dtype=torch.float16) if form.quantized else None)
        self.register_buffer("bias", torch.empty(blocks[0] * STRIP) if bias else None)

    def forward(self, x: Tensor, own: Own, norm: RMSNorm | None = None, addend: Tensor | None = None) -> Tensor:
        weights, lowering = (self.weight, self.scales), self.lowering
        if not own:
            return linear(
                x, *weights, self.form, lowering, norm.operands() if norm else None, self.bias, addend, self.gated
            )
        x = norm(x, own, lowering) if norm else x
        return tenants.delta_linear(x, *weights, self.bias, addend, *own, int(self.gated), self.form.name, lowering)


class Table(Linear):
    """The embedding, the head, or both. A tenant replaces one rather than adding to it."""

    def __init__(self, config: ModelConfig, form: Format, lowering: str) -> None:
        super().__init__(config.hidden_size, config.vocab_size, form, lowering)

    def embed(self, table: Tensor, own: Own) -> Tensor:
        op = tenants.own_embed if own else inputs.embed
        return op(table, self.weight, self.scales, *own, self.form.name, self.lowering)

    def logits(self, x: Tensor, own: Own) -> Tensor:
        if not own:
            return self(x, own)
        return tenants.own_head(x, self.weight, self.scales, *own, self.form.name, self.lowering)


class Layer(nn.Module):
    qk_norm: Tensor | None

    def __init__(self, config: ModelConfig, heads: Heads, form: Format, lowering: str, has_norm: bool = True) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(config) if has_norm else None, RMSNorm(config)
        self.qkv_proj = Linear(hidden, heads.in_width, form, lowering, config.qkv_bias)
        self.register_buffer("qk_norm", torch.empty(2, heads.dim) if config.qk_norm else None)
        self.o_proj = Linear(heads.out_width, hidden, form, lowering, config.o_bias)
        self.gate_up_proj = Linear(hidden, inner, form, lowering, gated=True)
        self.down_proj = Linear(inner, hidden, form, lowering)


class Decoder(nn.Module):
    """What the model and a draft head share: an embedding, and layers that read and write a cache."""

    rope_turns: Tensor

    def __init__(
        self, config: ModelConfig, quantization: str, precision: str, lowering: str, has_first_norm: bool = True
    ) -> None:
        super().__init__()
        self.config, self.lowering, self.cache_dtype = config, lowering, FORMATS[precision].dtype
        epsilon = config.rms_norm_eps if config.qk_norm else 0.0
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim, epsilon)
        self.form = FORMATS[weight_format(quantization, precision)]
        self.embed_tokens = Table(config, FORMATS[table_format(quantization, precision)], lowering)
        self.layers = nn.ModuleList(
            Layer(config, self.heads, self.form, lowering, has_first_norm or number > 0)
            for number in range(config.num_hidden_layers)
        )
        self.register_buffer("rope_turns", torch.empty(config.head_dim // 2, dtype=torch.int32))

    @property
    def linears(self) -> list[Linear]:
        """In the order of their arenas."""
        return [each for each in self.modules() if isinstance(each, Linear)]

    @property
    def sizes(self) -> dict[str, int]:
        """Of each parameter, in bytes."""
        return {name: tensor.nbytes for name, tensor in self.named_buffers()}

    def own(self, linear: Linear, tenancy: Sequence[Tensor], rows: Rows) -> Own:
        return (tenancy[rows], tenancy[len(Rows) + self.linears.index(linear)]) if tenancy else ()

    def pick(self, x: Tensor, rows: Tensor) -> Tensor:
        """The entry point for one token has nothing to choose."""
        is_one = all(isinstance(size, int) and size == 1 for size in (x.shape[0], rows.shape[0]))
        return x if is_one else inputs.pick(x, rows, self.lowering)

    def decode(
        self,
        x: Tensor,
        table: Tensor,
        read_slots: Tensor,
        finished: Tensor,
        caches: list[Tensor],
        tenancy: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Gives the last layer's output for the `finished` rows, and the updated caches."""
        rotations, updated = inputs.rotations(table, self.rope_turns, self.lowering), []
        own = partial(self.own, tenancy=tenancy, rows=Rows.ALL)
        for layer, cache in zip(self.layers.children(), caches, strict=True):
            assert isinstance(layer, Layer)
            qkv, gains = layer.qkv_proj(x, own(layer.qkv_proj), norm=layer.input_layernorm), layer.qk_norm
            if tenancy and gains is not None:
                gains = tenants.own_head_gains(gains, *own(layer.qkv_proj), self.lowering)
            cache, mixed = attention(qkv, rotations, table, gains, cache, read_slots, self.heads, self.lowering)
            updated.append(cache)
            if len(updated) == len(caches):  # The cache is complete, so the other rows matter no more.
                x, mixed, own = self.pick(x, finished), self.pick(mixed, finished), partial(own, rows=Rows.FINISHED)
            x = layer.o_proj(mixed, own(layer.o_proj), addend=x)
            inner = layer.gate_up_proj(x, own(layer.gate_up_proj), norm=layer.post_attention_layernorm)
            x = layer.down_proj(inner, own(layer.down_proj), addend=x)
        return x, updated


class Model(Decoder):
    def __init__(self, config: ModelConfig, quantization: str, precision: str, lowering: str) -> None:
        super().__init__(config, quantization, precision, lowering)
        self.norm = RMSNorm(config)
        self.lm_head = None if config.tie_word_embeddings else Table(config, self.embed_tokens.form, lowering)

    def forward(
        self,
        table: Tensor,
        read_slots: Tensor,
        finished: Tensor,
        wanted: Tensor,
        caches: list[Tensor],
        tenancy: Sequence[Tensor] = (),
    ) -> tuple[Tensor, ...]:
        """Gives f32 logits, f32 states after the final norm, and then the updated caches. Widths are padded.

        The states are of the `finished` rows of `table`, and the logits of the `wanted` rows of those.
        `tenancy` is empty, or the tenants of each of `Rows`, and then an arena for each Linear in order.
        """
        x = self.embed_tokens.embed(table, self.own(self.embed_tokens, tenancy, Rows.ALL))
        x, updated = self.decode(x, table, read_slots, finished, caches, tenancy)
        head = self.lm_head or self.embed_tokens
        states = self.norm(x, self.own(head, tenancy, Rows.FINISHED), self.lowering)
        return head.logits(self.pick(states, wanted), self.own(head, tenancy, Rows.WANTED)), states, *updated
