"""A model's architecture as data: a spec for each layer, from which its stages and its tensors' shapes follow.

The builder makes one from a `config.json` (see `aot/architectures/`). The runtime needs it too, to pack tenants.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runtime.format.layout import EMBEDDING, FINAL_NORM, HEAD
from runtime.format.stages import Attention, LayerSpec, LinearStage, Mlp, Moe, Stage

# A stored config leaves these out when they have these values, so it reads as it did before they existed.
CONFIG_DEFAULTS: dict[str, Any] = {"attention_scale": None, "embedding_scale": 1, "logit_scale": 1, "by_layer": {}}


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
        return sizes | {FINAL_NORM: self.hidden_size}

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor in the checkpoint. A tied head is listed too."""
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": each for name, each in self.projection_shapes.items()}
        shapes |= {name: (size,) for name, size in self.vector_sizes.items()}
        return shapes | dict.fromkeys([EMBEDDING, HEAD], (self.vocab_size, self.hidden_size))

    @property
    def delta_buffer_count(self) -> int:
        """One for the embedding, then one for each of `linears`, and one for the LM head unless that is tied."""
        return len(self.linears) + (1 if self.tie_word_embeddings else 2)

    @property
    def moe(self) -> Moe | None:
        """The mixture of experts, if the model has one. Every layer then has the same."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, Moe)), None)

    @property
    def experts_per_token(self) -> int:
        """How many experts a token chooses, over all layers."""
        return sum(layer.mlp.top_k for layer in self.layers if isinstance(layer.mlp, Moe))

    @property
    def rope_tables(self) -> list[tuple[float, ...]]:
        """The distinct sets of RoPE frequencies, in the order that the layers first use them."""
        return list(dict.fromkeys(layer.attention.inv_freq for layer in self.layers))

    @property
    def sliding_window(self) -> int | None:
        """The window of every layer: the step gives them all the same slots to read."""
        return self.layers[0].attention.sliding_window

    @property
    def kv_numbers_per_token(self) -> int:
        return sum(2 * layer.attention.num_kv_heads * layer.attention.head_dim for layer in self.layers)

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
_ATTENTION_FIELDS = {  # By their stored names.
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "rope_frequencies": "inv_freq",
    "attention_scale": "scale",
    **{name: name for name in ("head_dim", "qkv_bias", "o_bias", "qk_norm", "sliding_window")},
}


def _layer_config(layer: LayerSpec) -> dict[str, Any]:
    config = {stored: getattr(layer.attention, name) for stored, name in _ATTENTION_FIELDS.items()}
    return config | {
        "rope_frequencies": [float(f"{each:.7g}") for each in layer.attention.inv_freq],
        "intermediate_size": layer.mlp.intermediate_size,
        "num_local_experts": layer.mlp.num_experts if isinstance(layer.mlp, Moe) else 0,
        "num_experts_per_tok": layer.mlp.top_k if isinstance(layer.mlp, Moe) else 0,
    }


def _layer_spec(config: dict[str, Any]) -> LayerSpec:
    fields = {name: config[stored] for stored, name in _ATTENTION_FIELDS.items()}
    fields["inv_freq"] = tuple(fields["inv_freq"])
    attention = Attention(**fields)
    if not config["num_local_experts"]:
        return LayerSpec(attention, Mlp(config["intermediate_size"]))
    moe = Moe(config["intermediate_size"], config["num_local_experts"], config["num_experts_per_tok"])
    return LayerSpec(attention, moe)
