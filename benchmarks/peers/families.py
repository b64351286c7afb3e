"""GGUF files of recent families with random weights, in the types that their published files have."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from aot.architectures.registry import FAMILIES, parse_spec
from aot.cache.keys import key
from aot.checkpoint.names import EXPERT_NAMES
from aot.model.mix import q4_k_m_widens
from benchmarks.peers.models import Kind, begin, finish, random_blocks
from benchmarks.published import Config
from benchmarks.shapes import scratch_folder
from runtime.format.layout import DELTA_NET_BLOCK, HEAD
from runtime.format.spec import ModelSpec
from runtime.format.stages import DeltaNet

_VERSION = 1  # Of what is written here.
_EXPERT = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(w\d)\.(\w+)")
_STACKS = {name: part for part, name in EXPERT_NAMES.items()}


def random_file(name: str, config: Config) -> Path:
    """gpt-oss is MXFP4 and Q8_0, and any other family Q4_K_M."""
    if (path := scratch_folder() / f"{name}-{key(config, _VERSION)}.gguf").exists():
        return path
    spec, architecture = parse_spec(config, name), str(FAMILIES[config["model_type"]].gguf_architecture)
    writer, blocks = _with_settings(path, architecture, spec, config), cache(random_blocks)
    for own, shape in _shapes(spec, architecture).items():
        kind = _kind(own, shape, spec, architecture)
        # Large embeddings keep the tokens apart, so that they choose all experts alike, as trained routers do.
        gain = 100 * spec.hidden_size**0.5 if own == "token_embd.weight" and spec.moe else 1
        data = np.zeros(shape, np.float32) if own.endswith(".bias") else blocks(shape, kind, gain)
        writer.add_tensor(own, -data if own.endswith("ssm_a") else data, raw_dtype=kind)
    finish(writer, path)
    return path


def _shapes(spec: ModelSpec, architecture: str) -> dict[str, tuple[int, ...]]:
    number = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, shapes = gguf.get_tensor_name_map(number, len(spec.layers)), dict[str, tuple[int, ...]]()
    for name, shape in spec.tensor_shapes.items():
        if (found := _EXPERT.fullmatch(name)) and spec.moe:
            shapes[f"blk.{found[1]}.ffn_{_STACKS[found[3]]}_exps.{found[4]}"] = (spec.moe.num_experts, *shape)
        elif not (name == HEAD and spec.tie_word_embeddings) and DELTA_NET_BLOCK not in name:
            shapes[names.get_name(name + ".weight" * name.endswith("sinks"), (".weight", ".bias"))] = shape
    for layer, net in spec.delta_nets.items():
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in _delta_net_shapes(net, spec.hidden_size).items()}
    return {
        name.replace("ffn_norm", "post_attention_norm") if spec.delta_nets else name: shapes[name] for name in shapes
    }


def _delta_net_shapes(net: DeltaNet, hidden: int) -> dict[str, tuple[int, ...]]:
    """As llama.cpp's converter writes Qwen 3.5's, with projections joined."""
    return {
        "attn_qkv_gate.weight": (net.channels + net.value_width, hidden),
        "ssm_beta_alpha.weight": (2 * net.value_heads, hidden),
        "ssm_out.weight": (hidden, net.value_width),
        "ssm_conv1d.weight": (net.channels, net.conv_size),
        "ssm_norm.weight": (net.value_dim,),
        **dict.fromkeys(["ssm_a", "ssm_dt.bias"], (net.value_heads,)),
    }


def _kind(name: str, shape: tuple[int, ...], spec: ModelSpec, architecture: str) -> Any:
    """Choose as `llama-quantize` does."""
    if len(shape) == 1 or name.endswith(".bias") or "ffn_gate_inp" in name or "conv1d" in name:
        return Kind.F32
    if architecture == "gpt-oss":
        return Kind.MXFP4 if "_exps" in name else Kind.Q8_0
    if not name.startswith("blk."):
        return Kind.Q6_K if name == "output.weight" or spec.tie_word_embeddings else Kind.Q4_K
    has_more = q4_k_m_widens(int(name.split(".")[1]), len(spec.layers))
    return Kind.Q6_K if has_more and ("attn_v" in name or "attn_qkv" in name or "ffn_down" in name) else Kind.Q4_K


def _with_settings(path: Path, architecture: str, spec: ModelSpec, config: Config) -> Any:
    fields = FAMILIES[config["model_type"]].model_validate(config)
    head_dim, rope = spec.first_attention.head_dim, fields.rope(len(spec.layers) * 6 - 1)
    shared = spec.to_config() | {"intermediate_size": fields.intermediate_size, "rope_theta": rope.rope_theta}
    shared |= {name: getattr(fields, name) for name in ("num_attention_heads", "num_key_value_heads")}
    writer = begin(path, architecture, shared, spec.max_position_embeddings)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    if rope.factor:
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
        writer.add_rope_scaling_factor(rope.factor)
        writer.add_rope_scaling_orig_ctx_len(rope.original_max_position_embeddings or spec.max_position_embeddings)
    if spec.sliding_window:
        writer.add_sliding_window(spec.sliding_window)
    if net := next(iter(spec.delta_nets.values()), None):
        writer.add_rope_dimension_count(2 * len(spec.first_attention.inv_freq))
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(net.conv_size)
        writer.add_ssm_state_size(net.key_dim)
        writer.add_ssm_group_count(net.key_heads)
        writer.add_ssm_time_step_rank(net.value_heads)
        writer.add_ssm_inner_size(net.value_width)
    if spec.moe:
        writer.add_expert_feed_forward_length(spec.moe.intermediate_size)
    return writer
