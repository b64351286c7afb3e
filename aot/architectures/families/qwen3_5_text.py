"""Qwen 3.5: a hybrid, with Gated DeltaNet in three layers of four. In the others, attention's output has a gate."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from aot.architectures.config import Config, Count, Flag, GgufMetadata, Heads
from aot.architectures.rope import Share, count_to
from runtime.format.layer import LayerSpec
from runtime.format.layout import DELTA_NET_BLOCK
from runtime.format.spec import ModelSpec
from runtime.format.stages import Attention, DeltaNet

_LINEAR, _FULL = "linear_attention", "full_attention"
HeadWidth = Annotated[Count, count_to(256)]  # A GPU keeps a block of a head's matrix in registers.


def delta_net_tensors(by_head: str) -> dict[str, str]:
    """Return a DeltaNet's tensors by their GGUF names. Those with a part for each value head get that prefix."""
    parts = {"attn_qkv": "qkv", "attn_gate": "z", "ssm_beta": "b", "ssm_alpha": "a"}
    parts |= {"attn_qkv_gate": "qkv_z", "ssm_beta_alpha": "b_a", "ssm_in": "qkvz", "ssm_ba": "ba"}
    names = {stored: f"in_proj_{part}" for stored, part in parts.items()}
    names |= {"ssm_conv1d": "conv1d", "ssm_a": "A", "ssm_dt.bias": "dt_bias", "ssm_out": "out_proj"}
    names = {stored: f"{DELTA_NET_BLOCK}.{by_head}{name}" for stored, name in names.items()}
    return names | {"ssm_norm": f"{DELTA_NET_BLOCK}.norm", "post_attention_norm": "post_attention_layernorm"}


class Qwen35(Config):
    multimodal_type = "qwen3_5"
    rotates_part = True
    gguf_architecture = "qwen35"
    gguf_fields: ClassVar = {
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    gguf_tensors: ClassVar = delta_net_tensors("tiled.")
    gguf_permutes_qk = False

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: Share | None = 0.25
    mrope_section: Any = None  # It gives images positions along three axes. For text they are all the same.
    attention_bias: Flag = False
    full_attention_interval: Count = 4
    linear_num_key_heads: Heads = 16
    linear_num_value_heads: Heads = 32
    linear_key_head_dim: HeadWidth = 128
    linear_value_head_dim: HeadWidth = 128
    linear_conv_kernel_dim: Annotated[Count, Field(ge=2, le=8, description="a whole number from 2 to 8")] = 4

    @classmethod
    def from_gguf(cls, fields: dict[str, Any], file: GgufMetadata) -> dict[str, Any]:
        """A file counts the layers that predict further tokens among the model's own."""
        own = {"num_hidden_layers": fields.get("num_hidden_layers", 0) - file.setting("nextn_predict_layers", int, 0)}
        own["linear_value_head_dim"] = file.setting("ssm.inner_size", int, 0) / fields.get("linear_num_value_heads", 1)
        if recurrent := file.setting("attention.recurrent_layers", list):
            own["layer_types"] = [_LINEAR if each else _FULL for each in recurrent]
        return fields | own

    def spec(self) -> ModelSpec:
        spec = replace(super().spec(), norm_offset=1)
        if not spec.attentions:
            raise ValueError(f"layer_types has no {_FULL}. Use a model with at least one such layer.")
        return spec

    def layer(self, layer: int) -> LayerSpec:
        kinds = self.layer_types
        if not (kinds[layer % len(kinds)] == _LINEAR if kinds else (layer + 1) % self.full_attention_interval):
            return super().layer(layer)
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise ValueError(f"linear_num_key_heads is {keys}, but must divide linear_num_value_heads, {values}.")
        sizes = self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        return LayerSpec(DeltaNet(keys, values, *sizes), self.mlp(layer))

    def attention(self, layer: int) -> Attention:
        bias = self.attention_bias
        return replace(Config.attention(self, layer), qk_norm=True, has_output_gate=True, qkv_bias=bias, o_bias=bias)

    def window_size(self) -> int | None:
        return None


FAMILY = Qwen35
