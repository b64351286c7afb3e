"""A checkpoint's `config.json`, reduced to what shapes the arithmetic. What we do not implement is refused by name."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.system.files import BadFile, read_json

# What transformers assumes when a field is absent.
_COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {
        **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": None},
        **{"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}
# Fields that change the arithmetic, in transformers or in a checkpoint's own code, and the value that leaves it alone.
_ONLY_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    **dict.fromkeys(["partial_rotary_factor", "embedding_multiplier", "residual_multiplier", "logits_scaling"], 1),
    **dict.fromkeys(["scale_emb", "logit_scale", "num_local_experts", "num_experts"], 1),
    **dict.fromkeys(["mlp_bias", "rope_interleaved", "use_bidirectional_attention", "use_qk_norm", "alibi"], False),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_multiplier"]),
    **dict.fromkeys(["scale_depth", "attention_chunk_size", "dual_chunk_attention_config", "mrope_section"]),
    **dict.fromkeys(["query_pre_attn_scalar", "no_rope_layers", "llama_4_scaling_beta"]),
    "is_causal": True,
}
_PACKINGS: dict[str, dict[str, tuple[str, ...]]] = {
    "gptq": {"checkpoint_format": ("gptq", "gptq_v2"), "is_marlin_format": ("false",)},
    "awq": {"version": ("gemm",), "zero_point": ("true",)},
}
_WIDEST_HEAD = 256  # The kernels keep a head in one workgroup's threads, or on a CPU's stack.
_MISTRALS = ("mistral", "mixtral")
MOST_EXPERTS, _MOST_CHOSEN = 128, 8
# Far beyond any model's. The builder walks every layer, and multiplies the widths, before it sees a tensor.
_LARGEST = {"num_hidden_layers": 1024, "num_attention_heads": 4096, "vocab_size": 2**22}
_LARGEST |= dict.fromkeys(["hidden_size", "intermediate_size"], 2**20)
_LARGEST_COUNT, _LARGEST_REAL, _FASTEST_TURN = 2**31 - 1, 1e30, 1e6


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
    qkv_bias: bool
    o_bias: bool
    qk_norm: bool
    max_position_embeddings: int
    sliding_window: int | None
    rope_frequencies: tuple[float, ...]  # Radians per position.
    num_local_experts: int = 0  # 0 in a dense model, and otherwise at least 2.
    num_experts_per_tok: int = 0

    @property
    def cached_numbers(self) -> int:
        """In a token's keys and values."""
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim


def read_config(folder: Path, name: str | None = None) -> ModelConfig:
    """Errors call the model `name`, if one is given, since a download's folder means little to its user."""
    path, name = folder / "config.json", name or str(folder)
    if not path.is_file():
        raise BadFile(
            f"{name} has no config.json. Give the folder of a Hugging Face checkpoint or a build, or a GGUF file."
        )
    return parse_config(read_json(path), name)


def parse_config(fields: dict[str, Any], name: str) -> ModelConfig:
    try:
        return _parse(fields)
    except ValueError as error:
        raise BadFile(f"config.json of {name}: {error}") from error


def _number(fields: dict[str, Any], name: str, default: int | None = None, whole: bool = True) -> Any:
    value = default if fields.get(name) is None else fields[name]
    if value is None or type(value) not in (int, float) or not 0 < value < math.inf or (whole and value % 1):
        raise ValueError(f"{name} is {value!r}. Set it to a positive {'whole ' * whole}number.")
    if value > (most := _LARGEST.get(name, _LARGEST_COUNT) if whole else _LARGEST_REAL) or value < 1 / most:
        raise ValueError(f"{name} is {value!r}. Set it to a number from {1 if whole else 1 / most:g} to {most}.")
    return int(value) if whole else float(value)


def _flag(fields: dict[str, Any], name: str) -> bool:
    if not isinstance(value := fields.get(name) or False, bool):
        raise ValueError(f"{name} is {value!r}. Set it to true or false.")
    return value


def _parse(given: dict[str, Any]) -> ModelConfig:
    kind = str(given.get("model_type"))
    if kind not in _DEFAULTS:
        raise ValueError(
            f"the architecture {kind!r} (model_type) is not supported. Use a Llama, Mistral, Mixtral or Qwen model."
        )
    if "CausalLM" not in str(given.get("architectures") or "CausalLM"):
        raise ValueError(f"architectures = {given['architectures']!r} does not write text. Use a ...ForCausalLM model.")
    if packing := given.get("quantization_config"):
        check_packing(packing if isinstance(packing, dict) else {})
    fields = _COMMON_DEFAULTS | _DEFAULTS[kind] | given
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise ValueError(
            f"rope_scaling or rope_parameters is {rope!r}. Give one set of settings for all layers, or null."
        )
    experts = _experts(fields) if kind == "mixtral" else {}
    for name, only in _ONLY_VALUES.items():
        if (value := (fields | rope).get(name)) not in (None, only) and name not in experts:
            raise ValueError(f"{name} = {value!r} is not supported. Use a model with {name} = {only!r}.")
    hidden, heads = _number(fields, "hidden_size"), _number(fields, "num_attention_heads")
    kv_heads, head_dim = _number(fields, "num_key_value_heads", heads), _number(fields, "head_dim", hidden // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads is {kv_heads}, but must divide num_attention_heads, {heads}.")
    if head_dim % 2 or head_dim > _WIDEST_HEAD:
        raise ValueError(f"head_dim is {head_dim}, but must be even and at most {_WIDEST_HEAD}.")
    if (bias := _flag(fields, "attention_bias")) and kind in _MISTRALS:
        raise ValueError(f"attention_bias = True is not supported in a {kind.title()}. Use a model without it.")
    frequencies = _rope_frequencies({"rope_theta": fields["rope_theta"]} | rope, head_dim)
    if max(frequencies) > _FASTEST_TURN:
        raise ValueError("rope_theta or RoPE's scaling factor is nearly 0. Correct it.")
    return ModelConfig(
        vocab_size=_number(fields, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=_number(fields, "intermediate_size"),
        num_hidden_layers=_number(fields, "num_hidden_layers"),
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rms_norm_eps=_number(fields, "rms_norm_eps", whole=False),
        tie_word_embeddings=_flag(fields, "tie_word_embeddings"),
        qkv_bias=bias or kind == "qwen2",
        o_bias=bias and kind != "qwen2",
        qk_norm=kind == "qwen3",
        max_position_embeddings=_number(fields, "max_position_embeddings"),
        sliding_window=_window(fields, kind),
        rope_frequencies=frequencies,
        **experts,
    )


def _experts(fields: dict[str, Any]) -> dict[str, int]:
    count, chosen = _number(fields, "num_local_experts"), _number(fields, "num_experts_per_tok")
    if not 2 <= count <= MOST_EXPERTS:
        raise ValueError(f"num_local_experts is {count}. Use a model with 2 to {MOST_EXPERTS} experts.")
    if chosen > (most := min(count, _MOST_CHOSEN)):
        raise ValueError(f"num_experts_per_tok is {chosen}. Set it to {most} or fewer.")
    return {"num_local_experts": count, "num_experts_per_tok": chosen}


def check_packing(settings: dict[str, Any]) -> None:
    method = str(settings.get("quant_method")).lower()
    if method not in _PACKINGS:
        raise ValueError(f"quantization_config has the method {method!r}. Use GPTQ, AWQ, GGUF or float weights.")
    for name, choices in _PACKINGS[method].items():
        if settings.get(name) is not None and str(settings[name]).lower() not in choices:
            raise ValueError(
                f"quantization_config has {name} = {settings[name]!r}. Use a checkpoint with {' or '.join(choices)}."
            )


def _window(fields: dict[str, Any], kind: str) -> int | None:
    """The step gives every layer the same slots to read, so the layers must agree."""
    has_window = kind in _MISTRALS or (kind != "llama" and _flag(fields, "use_sliding_window"))
    window = _number(fields, "sliding_window") if has_window and fields["sliding_window"] is not None else None
    if types := fields.get("layer_types"):
        kinds = set(map(str, types)) if isinstance(types, list) else set()
        if kinds != {"full_attention"} and (kinds != {"sliding_attention"} or not window):
            raise ValueError("layer_types is supported only if all layers are full_attention, or all have the window.")
        return window if kinds == {"sliding_attention"} else None
    if not window or kind in _MISTRALS or fields["max_window_layers"] == 0:
        return window
    if _number(fields, "max_window_layers") < _number(fields, "num_hidden_layers"):
        raise ValueError(
            "use_sliding_window on only some layers (max_window_layers) is not supported. Set it to false."
        )
    return None


def _rope_frequencies(rope: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    theta, kind = _number(rope, "rope_theta", whole=False), rope.get("rope_type") or rope.get("type") or "default"
    plain = tuple(theta ** (-i / head_dim) for i in range(0, head_dim, 2))
    if kind == "default":
        return plain
    if kind == "divisors":  # From a GGUF file.
        if not isinstance(divisors := rope.get(kind), list) or len(divisors) != len(plain):
            raise ValueError(f"RoPE needs {len(plain)} divisors. Download the model again.")
        return tuple(each / _number({kind: by}, kind, whole=False) for each, by in zip(plain, divisors, strict=True))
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
