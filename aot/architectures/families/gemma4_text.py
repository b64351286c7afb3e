"""Gemma 4: a Gemma 3 whose full layers have wider heads, and whose values are normed.

The small ones have an embedding for each layer, and their last layers read earlier layers' keys. The large ones take
their full layers' values from k_proj, and one has experts beside its dense blocks.
"""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from aot.architectures.config import Count, Flag, GgufMetadata, Layers, Vocabulary, Width, checked_moe
from aot.architectures.families.gemma3_text import Gemma3
from runtime.format.layer import LayerSpec
from runtime.format.layout import PER_LAYER_PROJECTION, PER_LAYER_TABLE, ROUTER_NORM
from runtime.format.spec import ModelSpec
from runtime.format.stages import Activation, Attention, Mlp, Moe
from runtime.system.validation import StrictModel, WholeNumber

Size = Annotated[WholeNumber, Field(ge=0, le=2**20, description="a whole number from 0 to 1048576")]


class LayerHeads(StrictModel):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Gemma3):
    multimodal_type = "gemma4"
    gguf_architecture = "gemma4"
    gguf_fields: ClassVar = Gemma3.gguf_fields | {
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    gguf_tensors: ClassVar = Gemma3.gguf_tensors | {
        "layer_output_scale.weight": "layer_scalar",
        "per_layer_token_embd": f"model.{PER_LAYER_TABLE}",
        "per_layer_model_proj": f"model.{PER_LAYER_PROJECTION}",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp.scale": f"{ROUTER_NORM}.weight",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{each}": f"post_feedforward_layernorm_{each}" for each in (1, 2)},
    }
    usual_rope: ClassVar = {"rope_type": "proportional", "partial_rotary_factor": 0.25}

    vocab_size: Vocabulary = 262144
    num_hidden_layers: Layers = 30
    sliding_window: Count | None = 512
    use_bidirectional_attention: Annotated[Literal["vision"] | None, Field(description="null or vision")] = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, LayerHeads] | None = None  # transformers saves the two above as this, by layer.
    attention_k_eq_v: Flag = False
    num_kv_shared_layers: Size = 0
    use_double_wide_mlp: Flag = False
    hidden_size_per_layer_input: Size | None = 256
    vocab_size_per_layer_input: WholeNumber = 262144
    enable_moe_block: Flag = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Width | None = None

    @classmethod
    def from_gguf(cls, fields: dict[str, Any], file: GgufMetadata) -> dict[str, Any]:
        """A file's `head_dim` is that of the full layers, the last of which is the last layer."""
        fields = super().from_gguf(fields, file)
        kv_heads, widths = (
            each if isinstance(each := file.setting(key, int | list), list) and each else [each]
            for key in ("attention.head_count_kv", "feed_forward_length")
        )
        layers = range(min(fields.get("num_hidden_layers", 0), 1024))
        has_key, has_value = ({at for at in layers if file.has_tensor(f"blk.{at}.attn_{x}.weight")} for x in "kv")
        return fields | {
            "head_dim": file.setting("attention.key_length_swa", int),
            "global_head_dim": fields["head_dim"],
            "num_key_value_heads": kv_heads[0],
            "num_global_key_value_heads": kv_heads[-1],
            "attention_k_eq_v": has_key != has_value,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": file.setting("embedding_length_per_layer_input", int, 0),
            "vocab_size_per_layer_input": fields["vocab_size"],
            "enable_moe_block": "num_local_experts" in fields,
            "num_experts": fields.get("num_local_experts"),
            "top_k_experts": fields.get("num_experts_per_tok"),
            "num_local_experts": None,
            "rope_parameters": {"full_attention": {}},  # The file's divisors tell which pairs stand still.
        }

    def spec(self) -> ModelSpec:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError(f"vocab_size_per_layer_input must be at least vocab_size, {self.vocab_size}.")
        return replace(super().spec(), norm_offset=0)

    def layer(self, layer: int) -> LayerSpec:
        size = self.hidden_size_per_layer_input or 0
        return replace(super().layer(layer), per_layer_input_size=size, has_layer_scalar=True)

    def attention(self, layer: int) -> Attention:
        is_joined = self.attention_k_eq_v and not self.window(layer)
        source = self._kv_source(layer)
        return replace(
            super().attention(layer), scale=1.0, value_norm=True, keys_are_values=is_joined, kv_source=source
        )

    def kv_shape(self, layer: int) -> tuple[int, int]:
        kv_heads, head_dim = super().kv_shape(layer)
        if self.per_layer_config is not None:
            by_layer = {name.lstrip("0"): each for name, each in self.per_layer_config.items()}
            own = by_layer.get(str(layer).lstrip("0"), LayerHeads())
            return own.num_key_value_heads or kv_heads, own.head_dim or head_dim
        if self.window(layer):
            return kv_heads, head_dim
        return (self.attention_k_eq_v and self.num_global_key_value_heads) or kv_heads, self.global_head_dim

    def mlp(self, layer: int) -> Mlp | Moe:
        size = self.intermediate_size * (2 if self.use_double_wide_mlp and self._kv_source(layer) is not None else 1)
        if not self.enable_moe_block:
            return Mlp(size, Activation.GEGLU)
        if not (self.moe_intermediate_size and self.num_experts and self.top_k_experts):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
        sizes = self.moe_intermediate_size, self.num_experts, self.top_k_experts
        return checked_moe(*sizes, ("num_experts", "top_k_experts"), activation=Activation.GEGLU, dense_size=size)

    def window(self, layer: int) -> int | None:
        return super().window(layer) if layer < self.num_hidden_layers - 1 else None

    def _kv_source(self, layer: int) -> int | None:
        """A layer with no keys of its own reads those of the last layer of its type that has."""
        if layer < (count := self.num_hidden_layers - self.num_kv_shared_layers):
            return None
        source = next((each for each in reversed(range(count)) if self.window(each) == self.window(layer)), None)
        if source is None or self.kv_shape(source) != self.kv_shape(layer):
            raise ValueError(f"num_kv_shared_layers leaves no layer whose keys layer {layer} could read. Lower it.")
        return source


FAMILY = Gemma4
