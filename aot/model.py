"""The one model: a stateless step of Llama, Mistral or Qwen. Its tensors are placeholders that `weights.py` fills.

Widths are padded with zeros to a multiple of the weight group, so no kernel has an edge case. Projections of one
input are one Linear.
"""

import torch
from torch import Tensor, nn

from aot.config import ModelConfig
from aot.formats import FORMATS, GROUP, STRIP, Format, round_up
from aot.kernels.heads import Heads
from aot.ops import inputs
from aot.ops.attention import attention
from aot.ops.linear import Norm, linear
from runtime.manifest import weight_format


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

    def forward(self, x: Tensor, norm: RMSNorm | None = None, addend: Tensor | None = None) -> Tensor:
        operands = norm.operands() if norm else None
        return linear(x, self.weight, self.scales, self.form, self.lowering, operands, self.bias, addend, self.gated)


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
        # Errors in the embedding and the head reach the logits undamped, so they never get fewer than 8 bits.
        table = (config.hidden_size, config.vocab_size, FORMATS["int8"] if form.quantized else form, lowering)
        self.embed_tokens = Linear(*table)
        self.layers = nn.ModuleList(Layer(config, self.heads, form, lowering) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config)
        self.lm_head = None if config.tie_word_embeddings else Linear(*table)
        self.register_buffer("rope_turns", torch.empty(config.head_dim // 2, dtype=torch.int32))

    @property
    def sizes(self) -> dict[str, int]:
        """Of each parameter, in bytes."""
        return {name: tensor.nbytes for name, tensor in self.named_buffers()}

    def forward(self, table: Tensor, read_slots: Tensor, wanted: Tensor, caches: list[Tensor]) -> tuple[Tensor, ...]:
        """Gives f32 logits `[R, padded vocabulary]` for the `wanted` rows of `table`, then the updated caches."""
        embedding = self.embed_tokens
        x = inputs.embed(table, embedding.weight, embedding.scales, embedding.form.name, self.lowering)
        rotations, updated = inputs.rotations(table, self.rope_turns, self.lowering), []
        for layer, cache in zip(self.layers.children(), caches, strict=True):
            assert isinstance(layer, Layer)
            qkv = layer.qkv_proj(x, norm=layer.input_layernorm)
            cache, mixed = attention(qkv, rotations, table, layer.qk_norm, cache, read_slots, self.heads, self.lowering)
            updated.append(cache)
            if len(updated) == len(caches):  # The cache is complete, so only the wanted rows matter from here on.
                x, mixed = (inputs.pick(each, wanted, self.lowering) for each in (x, mixed))
            x = layer.o_proj(mixed, addend=x)
            x = layer.down_proj(layer.gate_up_proj(x, norm=layer.post_attention_layernorm), addend=x)
        return (self.lm_head or embedding)(x, norm=self.norm), *updated
