"""A model's architecture as data: a spec for each layer, from which its stages and its tensors' shapes follow.

The builder makes one from a `config.json` (see `aot/architectures/`). The runtime needs it too, to pack tenants.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from runtime.format.layer import LayerSpec
from runtime.format.layout import DELTA_NET_BLOCK, DELTA_NET_NORM, EMBEDDING, FINAL_NORM, HEAD, ROUTER_NORM
from runtime.format.stages import (
    Activation,
    Attention,
    DeltaNet,
    LinearStage,
    Mlp,
    Moe,
    PerLayerInputStage,
    Rotary,
    Stage,
)

Vector = TypeVar("Vector", bound=Any)  # NumPy's or torch's.

_DELTA_NET_FIELDS = {  # By their stored names.
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_dim",
    "linear_value_head_dim": "value_dim",
    "linear_conv_kernel_dim": "conv_size",
}
# A stored config leaves these out when they have these values, so it reads as it did before they existed.
CONFIG_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["attention_scale", "kv_source", "logit_cap"]),
    **dict.fromkeys(["embedding_scale", "logit_scale", "attention_factor"], 1),
    **dict.fromkeys(["norm_offset", "original_context", "query_growth", "per_layer_input_size"], 0),
    **dict.fromkeys(["shared_expert_size", "dense_mlp_size", *_DELTA_NET_FIELDS], 0),
    "has_output_gate": False,
    **dict.fromkeys(["has_sink_logits", "value_norm", "keys_are_values", "has_post_norms", "has_layer_scalar"], False),
    **{"by_layer": {}, "long_rope_frequencies": [], "activation": "swiglu", "norm_topk_prob": True, "moe_bias": False},
}


@dataclass(frozen=True)
class ModelSpec:
    """A decoder-only transformer: an embedding, layers, a final RMSNorm and an LM head."""

    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    max_position_embeddings: int
    embedding_scale: float = 1
    logit_scale: float = 1  # It is folded into the final norm's weight, so the hidden states include it.
    logit_cap: float | None = None  # With one, a logit becomes `cap * tanh(logit / cap)`.
    norm_offset: float = 0  # Added to each norm's weight. Gemma 3 and Qwen 3.5 store them less 1.

    @cached_property
    def stages(self) -> list[tuple[Stage, ...]]:
        """Each layer's stages, in the order that they run."""
        return [layer.stages(index, self.hidden_size) for index, layer in enumerate(self.layers)]

    @cached_property
    def linears(self) -> dict[str, tuple[LinearStage, ...]]:
        """The layers' Linears by module name, in order. Each has one matrix, or one for each expert."""
        return {name: each for layer in self.stages for stage in layer for name, each in stage.linears.items()}

    @cached_property
    def matrices(self) -> dict[str, LinearStage]:
        """The layers' matrices by name, such as `layers.0.qkv_proj` or, for an expert, `layers.0.down_proj.3`."""
        return {each.name: each for linear in self.linears.values() for each in linear}

    @cached_property
    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """`(out, in)` of each of the checkpoint's projections, such as `model.layers.0.self_attn.q_proj`."""
        matrices = self.matrices.values()
        return {name: (rows, each.in_features) for each in matrices for name, rows in each.projections.items()}

    @cached_property
    def vector_sizes(self) -> dict[str, int]:
        """The length of each of the checkpoint's biases and norm weights. Fingerprints depend on their order."""
        sizes = dict[str, int]()
        for each in self.matrices.values():
            sizes |= {f"{name}.bias": rows for name, rows in each.projections.items() if each.has_bias}
            sizes |= each.head_norms
            if each.norm:
                sizes[each.norm] = each.in_features
        for vectors in self.layer_vectors.values():
            sizes |= vectors
        return sizes | {FINAL_NORM: self.hidden_size}

    @cached_property
    def layer_vectors(self) -> dict[int, dict[str, int]]:
        """The vectors that no Linear holds, with their lengths, for each layer that has any."""
        found = ({name: size for stage in layer for name, size in stage.vectors.items()} for layer in self.stages)
        return {index: vectors for index, vectors in enumerate(found) if vectors}

    @cached_property
    def layer_tables(self) -> dict[str, int]:
        """The width of each layer's own embedding, by module name."""
        return {
            each.table: each.width for layer in self.stages for each in layer if isinstance(each, PerLayerInputStage)
        }

    def effective(self, name: str, stored: Vector) -> Vector:
        """Return one of the checkpoint's vectors, in f32, with the constants that go with it folded in."""
        if not name.endswith("norm.weight"):
            return stored
        is_routers = name.endswith(f"{ROUTER_NORM}.weight")
        factor = self.logit_scale if name == FINAL_NORM else self.hidden_size**-0.5 if is_routers else 1
        return (stored + self.offset_of(name)) * factor

    def offset_of(self, name: str) -> float:
        """Return what is added to one of the checkpoint's tensors. A DeltaNet's norm is stored as it is used."""
        has_offset = name.endswith("norm.weight") and not name.endswith(f"{DELTA_NET_BLOCK}.{DELTA_NET_NORM}")
        return self.norm_offset if has_offset else 0

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor in the checkpoint. A tied head is listed too."""
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": each for name, each in self.projection_shapes.items()}
        shapes |= {name: (size,) for name, size in self.vector_sizes.items()}
        shapes |= {f"model.{name}.weight": (self.vocab_size, width) for name, width in self.layer_tables.items()}
        return shapes | dict.fromkeys([EMBEDDING, HEAD], (self.vocab_size, self.hidden_size))

    @property
    def delta_buffers(self) -> list[str]:
        """The modules that have a delta buffer, in the order of the step's arguments. A layer's holds its vectors."""
        head = [] if self.tie_word_embeddings else ["lm_head"]
        return [
            "embed_tokens",
            *self.linears,
            *head,
            *self.layer_tables,
            *(f"layers.{at}" for at in self.layer_vectors),
        ]

    @property
    def moe(self) -> Moe | None:
        """The mixture of experts, if the model has one. All of `moe_layers` have the same."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, Moe)), None)

    @property
    def moe_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.mlp, Moe)]

    @property
    def experts_per_token(self) -> int:
        """How many experts a token chooses, over all layers."""
        return sum(layer.mlp.top_k for layer in self.layers if isinstance(layer.mlp, Moe))

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        """By layer. There is always one."""
        return {at: each.attention for at, each in enumerate(self.layers) if isinstance(each.attention, Attention)}

    @cached_property
    def delta_nets(self) -> dict[int, DeltaNet]:
        """By layer. A model with any is a hybrid, and they are all alike."""
        return {at: each.attention for at, each in enumerate(self.layers) if isinstance(each.attention, DeltaNet)}

    @property
    def first_attention(self) -> Attention:
        return next(iter(self.attentions.values()))

    @property
    def rope_tables(self) -> list[Rotary]:
        """The distinct tables of RoPE, in the order that the layers first use them."""
        return list(dict.fromkeys(each.rotary for each in self.attentions.values()))

    @property
    def long_after(self) -> int | None:
        """With LongRoPE, the most tokens that a text can have and still take the short frequencies."""
        return next((each.original_context for each in self.attentions.values() if each.long_inv_freq), None)

    @property
    def sliding_window(self) -> int | None:
        """The window of the layers that have one. It is the same for all of them."""
        return next(filter(None, (each.sliding_window for each in self.attentions.values())), None)

    @property
    def has_mixed_windows(self) -> bool:
        """Whether only some layers have the window. The step then takes a second set of token metadata, for those."""
        return len({each.sliding_window for each in self.attentions.values()}) > 1

    @property
    def cached_layers(self) -> dict[int, Attention]:
        """The attention of each layer that has a KV cache."""
        return {at: each for at, each in self.attentions.items() if each.kv_source is None}

    @property
    def sharing_layers(self) -> list[int]:
        """The layers that read an earlier one's keys. They come after all others."""
        return [at for at, each in self.attentions.items() if each.kv_source is not None]

    @property
    def kv_numbers_per_token(self) -> int:
        return sum(2 * each.num_kv_heads * each.head_dim for each in self.cached_layers.values())

    @property
    def recurrent_numbers(self) -> int:
        """The size of one sequence's recurrent state, over all layers."""
        return sum(each.state_size for each in self.delta_nets.values())

    def to_config(self) -> dict[str, Any]:
        """Return the flat JSON form that manifests and deltas store, and that calibrations are keyed on.

        It describes the first layer, and `by_layer` has what differs in the others. RoPE's frequencies are rounded,
        since powers may differ in their last bit between machines.
        """
        first, *others = map(_layer_config, self.layers)
        config = {name: getattr(self, name) for name in _MODEL_FIELDS} | {"num_hidden_layers": len(self.layers)} | first
        config["by_layer"] = {
            str(index): {name: value for name, value in layer.items() if value != first[name]}
            for index, layer in enumerate(others, 1)
            if layer != first
        }
        return {name: value for name, value in config.items() if (name, value) not in CONFIG_DEFAULTS.items()}

    @staticmethod
    def from_config(stored: Mapping[str, Any]) -> "ModelSpec":
        """Undo `to_config`."""
        config = CONFIG_DEFAULTS | dict(stored)
        layers = (config | config["by_layer"].get(str(index), {}) for index in range(config["num_hidden_layers"]))
        return ModelSpec(tuple(map(_layer_spec, layers)), **{name: config[name] for name in _MODEL_FIELDS})


_MODEL_FIELDS = [name for name in ModelSpec.__dataclass_fields__ if name != "layers"]
_LAYER_FIELDS = ("has_post_norms", "per_layer_input_size", "has_layer_scalar")
_ATTENTION_FIELDS = {  # By their stored names, as are the next two.
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "rope_frequencies": "inv_freq",
    "long_rope_frequencies": "long_inv_freq",
    "attention_scale": "scale",
    **{name: name for name in ("head_dim", "qkv_bias", "o_bias", "qk_norm", "sliding_window", "attention_factor")},
    **{name: name for name in ("original_context", "query_growth", "has_sink_logits", "value_norm")},
    **{name: name for name in ("keys_are_values", "kv_source", "has_output_gate")},
}
_FREQUENCIES = ("rope_frequencies", "long_rope_frequencies")
_MOE_FIELDS = {
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "top_k",
    "norm_topk_prob": "normalizes",
    "moe_bias": "has_bias",
    "shared_expert_size": "shared_size",
    "dense_mlp_size": "dense_size",
}


def _layer_config(layer: LayerSpec) -> dict[str, Any]:
    own = layer.attention
    attention, net = (Attention(0, 0, 0, ()), own) if isinstance(own, DeltaNet) else (own, DeltaNet(0, 0, 0, 0, 0))
    config = {stored: getattr(attention, name) for stored, name in _ATTENTION_FIELDS.items()}
    config |= {stored: getattr(net, name) for stored, name in _DELTA_NET_FIELDS.items()}
    config |= {name: [float(f"{each:.7g}") for each in config[name]] for name in _FREQUENCIES}
    config |= {"intermediate_size": layer.mlp.intermediate_size, "activation": layer.mlp.activation.value}
    moe = layer.mlp if isinstance(layer.mlp, Moe) else Moe(0, 0, 0)
    config |= {stored: getattr(moe, name) for stored, name in _MOE_FIELDS.items()}
    return config | {name: getattr(layer, name) for name in _LAYER_FIELDS}


def _layer_spec(config: dict[str, Any]) -> LayerSpec:
    config = config | {name: tuple(config[name]) for name in _FREQUENCIES}
    attention = Attention(**{name: config[stored] for stored, name in _ATTENTION_FIELDS.items()})
    net = DeltaNet(**{name: config[stored] for stored, name in _DELTA_NET_FIELDS.items()})
    size, activation = config["intermediate_size"], Activation(config["activation"])
    moe = Moe(size, activation=activation, **{name: config[stored] for stored, name in _MOE_FIELDS.items()})
    mlp = moe if moe.num_experts else Mlp(size, activation)
    return LayerSpec(net if net.value_heads else attention, mlp, **{name: config[name] for name in _LAYER_FIELDS})
