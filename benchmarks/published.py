"""The shapes of recent models, as their `config.json` files state them. What has its default is left out."""

from typing import Any

Config = dict[str, Any]

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def _config(model_type: str, *sizes: int, **fields: Any) -> Config:
    return {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), **fields}


def _yarn(theta: float, factor: float, original: int) -> Config:
    rope = {"rope_type": "yarn", "rope_theta": theta, "factor": factor, "original_max_position_embeddings": original}
    return rope | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


_GEMMA_3 = {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA_4 = {"final_logit_softcapping": 30.0}
_LARGE_GEMMA_4 = _GEMMA_4 | {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
_QWEN = {"vocab_size": 151936, "rope_theta": 1e6}
_QWEN_35 = {"vocab_size": 248320, "rope_theta": 1e7, "max_position_embeddings": 262144}
_MISTRAL = {"vocab_size": 131072, "head_dim": 128}

PUBLISHED: dict[str, Config] = {
    "gemma3_1b": _config("gemma3_text", 26, 1152, 6912, 4, 1, vocab_size=262144, sliding_window=512),
    "gemma3_4b": _config("gemma3_text", 34, 2560, 10240, 8, 4, **_GEMMA_3),
    "gemma3_12b": _config("gemma3_text", 48, 3840, 15360, 16, 8, **_GEMMA_3),
    "gemma3_27b": _config("gemma3_text", 62, 5376, 21504, 32, 16, head_dim=128, query_pre_attn_scalar=168, **_GEMMA_3),
    "gemma4_e2b": _config("gemma4_text", 35, 1536, 6144, 8, 1, **_GEMMA_4)
    | {"sliding_window_pattern": 5, "num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "gemma4_e4b": _config("gemma4_text", 42, 2560, 10240, 8, 2, num_kv_shared_layers=18, **_GEMMA_4),
    "gemma4_12b": _config(
        "gemma4_unified_text", 48, 3840, 15360, 16, 8, num_global_key_value_heads=1, **_LARGE_GEMMA_4
    ),
    "gemma4_26b_a4b": _config("gemma4_text", 30, 2816, 2112, 16, 8, num_global_key_value_heads=2, **_LARGE_GEMMA_4)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gemma4_31b": _config("gemma4_text", 60, 5376, 21504, 32, 16, num_global_key_value_heads=4, **_LARGE_GEMMA_4),
    "gpt_oss_20b": _config("gpt_oss", 24, 2880, 2880, 64, 8, vocab_size=201088, num_local_experts=32),
    "gpt_oss_120b": _config("gpt_oss", 36, 2880, 2880, 64, 8, vocab_size=201088),
    "qwen3_30b_a3b": _config("qwen3_moe", 48, 2048, 6144, 32, 4, head_dim=128, norm_topk_prob=True, **_QWEN),
    "qwen3.5_4b": _config("qwen3_5_text", 32, 2560, 9216, 16, 4, tie_word_embeddings=True, **_QWEN_35),
    "qwen3.5_27b": _config("qwen3_5_text", 64, 5120, 17408, 24, 4, linear_num_value_heads=48, **_QWEN_35),
    "qwen3.5_35b_a3b": _config("qwen3_5_moe_text", 40, 2048, 512, 16, 2, **_QWEN_35),
    "qwen3_next_80b": _config("qwen3_next", 48, 2048, 5120, 16, 2, **_QWEN_35 | {"vocab_size": 151936}),
    "qwen1.5_moe": _config("qwen2_moe", 24, 2048, 5632, 16, 16, **_QWEN),
    "ministral3_3b": _config("ministral3", 26, 3072, 9216, 32, 8, tie_word_embeddings=True, **_MISTRAL),
    "ministral3_8b": _config("ministral3", 34, 4096, 14336, 32, 8, **_MISTRAL),
    "devstral2_24b": _config("ministral3", 40, 5120, 32768, 32, 8, rope_parameters=_yarn(1e8, 48.0, 8192), **_MISTRAL),
    "phi4_mini": _config("phi3", 32, 3072, 8192, 24, 8, vocab_size=200064, tie_word_embeddings=True)
    | {"partial_rotary_factor": 0.75, "max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [32.0] * 48}},
}


def with_layers(name: str, layers: int | None) -> Config:
    """Return the shape with fewer layers. Of those that share keys, the same share is left."""
    config = PUBLISHED[name]
    if not layers:
        return config
    shared = config.get("num_kv_shared_layers", 0) * layers // config["num_hidden_layers"]
    return config | {"num_hidden_layers": layers} | ({"num_kv_shared_layers": shared} if shared else {})
