"""The one model: a stateless step of Llama, Mistral or Qwen. Its tensors are placeholders that `weights.py` fills.

Widths are padded with zeros to a multiple of the weight group, so no kernel has an edge case. Projections of one
input are one Linear.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from aot.config import ModelConfig
from aot.formats import FORMATS, Format
from aot.kernels.heads import Heads
from aot.ops import inputs, tenants
from aot.ops.attention import attention
from aot.ops.linear import Norm, linear
from runtime.layout import GROUP, STRIP, round_up
from runtime.manifest import table_format, weight_format

Own = tuple[Tensor, ...]  # Each token's tenant, and a Linear's arena. Empty in a build without tenants.


class RMSNorm(nn.Module):
    weight: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.epsilon, self.width = config.rms_norm_eps, config.hidden_size
        self.register_buffer("weight", torch.empty(round_up(self.width, GROUP)))

    def operands(self) -> Norm:
        return self.weight, self.epsilon, self.width

    def forward(self, x: Tensor, own: Own, lowering: str) -> Tensor:
        """Without tenants, the Linear after it does this."""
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

    def embed(self, table: Tensor, own: Own) -> Tensor:
        op = tenants.own_embed if own else inputs.embed
        return op(table, self.weight, self.scales, *own, self.form.name, self.lowering)

    def logits(self, x: Tensor, own: Own, norm: RMSNorm) -> Tensor:
        if not own:
            return self(x, own, norm=norm)
        x = norm(x, own, self.lowering)
        return tenants.own_head(x, self.weight, self.scales, *own, self.form.name, self.lowering)


class Layer(nn.Module):
    qk_norm: Tensor | None

    def __init__(self, config: ModelConfig, heads: Heads, form: Format, lowering: str) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(config), RMSNorm(config)
        self.qkv_proj = Linear(hidden, heads.in_width, form, lowering, config.qkv_bias)
        self.register_buffer("qk_norm", torch.empty(2, heads.dim) if config.qk_norm else None)
        self.o_proj = Linear(heads.out_width, hidden, form, lowering, config.o_bias)
        self.gate_up_proj = Linear(hidden, inner, form, lowering, gated=True)
        self.down_proj = Linear(inner, hidden, form, lowering)


class Model(nn.Module):
    rope_turns: Tensor

    def __init__(self, config: ModelConfig, quantization: str, precision: str, lowering: str) -> None:
        super().__init__()
        self.config, self.lowering, self.cache_dtype = config, lowering, FORMATS[precision].dtype
        epsilon = config.rms_norm_eps if config.qk_norm else 0.0
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim, epsilon)
        form = FORMATS[weight_format(quantization, precision)]
        table = (config.hidden_size, config.vocab_size, FORMATS[table_format(quantization, precision)], lowering)
        self.embed_tokens = Table(*table)
        self.layers = nn.ModuleList(Layer(config, self.heads, form, lowering) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config)
        self.lm_head = None if config.tie_word_embeddings else Table(*table)
        self.register_buffer("rope_turns", torch.empty(config.head_dim // 2, dtype=torch.int32))

    @property
    def linears(self) -> list[Linear]:
        """In the order of their arenas."""
        return [each for each in self.modules() if isinstance(each, Linear)]

    @property
    def sizes(self) -> dict[str, int]:
        """Of each parameter, in bytes."""
        return {name: tensor.nbytes for name, tensor in self.named_buffers()}

    def forward(
        self, table: Tensor, read_slots: Tensor, wanted: Tensor, caches: list[Tensor], tenancy: Sequence[Tensor] = ()
    ) -> tuple[Tensor, ...]:
        """Gives f32 logits `[R, padded vocabulary]` for the `wanted` rows of `table`, then the updated caches.

        `tenancy` is empty, or the tenant of each row, that of each wanted row, and an arena for each Linear in order.
        """
        arenas, numbers = dict(zip(self.linears, tenancy[2:], strict=bool(tenancy))), tenancy[:1]

        def own(linear: Linear) -> Own:
            return (*numbers, arenas[linear]) if tenancy else ()

        x = self.embed_tokens.embed(table, own(self.embed_tokens))
        rotations, updated = inputs.rotations(table, self.rope_turns, self.lowering), []
        for layer, cache in zip(self.layers.children(), caches, strict=True):
            assert isinstance(layer, Layer)
            qkv, gains = layer.qkv_proj(x, own(layer.qkv_proj), norm=layer.input_layernorm), layer.qk_norm
            if tenancy and gains is not None:
                gains = tenants.own_head_gains(gains, *own(layer.qkv_proj), self.lowering)
            cache, mixed = attention(qkv, rotations, table, gains, cache, read_slots, self.heads, self.lowering)
            updated.append(cache)
            if len(updated) == len(caches):  # The cache is complete, so only the wanted rows matter from here on.
                x, mixed = (inputs.pick(each, wanted, self.lowering) for each in (x, mixed))
                numbers = tenancy[1:2]
            x = layer.o_proj(mixed, own(layer.o_proj), addend=x)
            inner = layer.gate_up_proj(x, own(layer.gate_up_proj), norm=layer.post_attention_layernorm)
            x = layer.down_proj(inner, own(layer.down_proj), addend=x)
        head = self.lm_head or self.embed_tokens
        return head.logits(x, own(head), self.norm), *updated
