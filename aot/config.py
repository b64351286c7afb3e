"""A checkpoint's `config.json`, reduced to what shapes the arithmetic. What we do not implement is refused by name."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aot.files import read_json
from runtime.errors import IngotError

# What transformers assumes when a field is absent.
_COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
}
_ONLY_VALUES = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    max_position_embeddings: int
    sliding_window: int | None
    rope_frequencies: tuple[float, ...]  # Radians per position.


def read_config(folder: Path, name: str | None = None) -> ModelConfig:
    """Errors call the model `name`, if one is given, since a download's folder means little to its user."""
    path, name = folder / "config.json", name or str(folder)
    if not path.is_file():
        raise IngotError(f"{name} has no config.json. Give the folder of a Hugging Face checkpoint, or of a build.")
    fields = read_json(path)
    try:
        return _parse(fields)
    except ValueError as error:
        raise IngotError(f"config.json of {name}: {error}") from error


def _number(fields: dict[str, Any], name: str, default: int | None = None, whole: bool = True) -> Any:
    value = default if fields.get(name) is None else fields[name]
    if value is None or type(value) not in (int, float) or not 0 < value < math.inf or (whole and value % 1):
        raise ValueError(f"{name} is {value!r}. Set it to a positive {'whole ' * whole}number.")
    return int(value) if whole else float(value)


def _parse(given: dict[str, Any]) -> ModelConfig:
    kind = str(given.get("model_type"))
    if kind not in _DEFAULTS:
        raise ValueError(f"the architecture {kind!r} (model_type) is not supported. Use a Llama or Mistral model.")
    if given.get("quantization_config"):
        raise ValueError(
            "quantized checkpoints (quantization_config) are not supported. Use the model's float weights."
        )
    fields = _COMMON_DEFAULTS | _DEFAULTS[kind] | given
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ValueError(f"the RoPE settings are {rope!r}. Make them a JSON object, or null.")
    for name, only in _ONLY_VALUES.items():
        if (value := (fields | rope).get(name)) not in (None, only):
            raise ValueError(f"{name} = {value!r} is not supported. Use a model with {name} = {only!r}.")
    if not isinstance(tied := fields.get("tie_word_embeddings") or False, bool):
        raise ValueError(f"tie_word_embeddings is {tied!r}. Set it to true or false.")
    hidden, heads = _number(fields, "hidden_size"), _number(fields, "num_attention_heads")
    kv_heads, head_dim = _number(fields, "num_key_value_heads", heads), _number(fields, "head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    windowed = kind == "mistral" and fields["sliding_window"] is not None
    return ModelConfig(
        vocab_size=_number(fields, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=_number(fields, "intermediate_size"),
        num_hidden_layers=_number(fields, "num_hidden_layers"),
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rms_norm_eps=_number(fields, "rms_norm_eps", whole=False),
        tie_word_embeddings=tied,
        max_position_embeddings=_number(fields, "max_position_embeddings"),
        sliding_window=_number(fields, "sliding_window") if windowed else None,
        rope_frequencies=_rope_frequencies({"rope_theta": fields["rope_theta"]} | rope, head_dim),
    )


def _rope_frequencies(rope: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    theta, kind = _number(rope, "rope_theta", whole=False), rope.get("rope_type") or rope.get("type") or "default"
    plain = tuple(theta ** (-i / head_dim) for i in range(0, head_dim, 2))
    if kind == "default":
        return plain
    if kind not in ("linear", "llama3"):
        raise ValueError(f"RoPE scaling of type {kind!r} is not supported. Use a model with none, linear or llama3.")
    factor = _number(rope, "factor", whole=False)
    if kind == "linear":
        return tuple(each / factor for each in plain)
    # Llama 3 slows the waves that turn only a few times over the trained context, and leaves the fast ones alone.
    low, high = (_number(rope, f"{end}_freq_factor", whole=False) for end in ("low", "high"))
    if high <= low:
        raise ValueError("high_freq_factor must be larger than low_freq_factor.")
    context = _number(rope, "original_max_position_embeddings")
    kept = (min(1, max(0, (context * each / math.tau - low) / (high - low))) for each in plain)
    return tuple(each * (share + (1 - share) / factor) for each, share in zip(plain, kept, strict=True))
