"""GGUF files for the peers, with random weights. They have no tokenizer, as prompts are token ids."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from aot.cache.keys import key
from benchmarks.shapes import SHAPES, scratch_folder

Kind = gguf.GGMLQuantizationType
_VERSION = 2  # Of what is written here.


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Any


def random_model(shape: str, config: dict[str, Any] | None = None, kind: str = "Q4_0") -> Path:
    """Any `config` stands for that of the shape."""
    config = config or SHAPES[shape]
    if not (path := scratch_folder() / f"{shape}-{kind}-{key(config, _VERSION)}.gguf").exists():
        blocks = cache(random_blocks)
        _write(path, config, Kind[kind], lambda each: blocks(each.shape, each.kind))
    return path


def _tensors(config: dict[str, Any], kind: Any) -> Iterator[Tensor]:
    """As `llama-quantize` picks for Q4_0, the head is Q6_K, or Q8_0 if its width forbids that. The rest is `kind`."""
    hidden, inner, table = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    head, is_tied = Kind.Q8_0 if hidden % 256 else Kind.Q6_K, config["tie_word_embeddings"]
    yield Tensor("token_embd.weight", (table, hidden), head if is_tied else kind)
    yield Tensor("output_norm.weight", (hidden,), Kind.F32)
    if not is_tied:
        yield Tensor("output.weight", (table, hidden), head)
    experts = config.get("num_local_experts", 0)
    floats: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    floats |= {"ffn_gate_inp": (experts, hidden)} if experts else {}
    matrices: dict[str, tuple[int, ...]] = {
        f"attn_{part}": (rows, hidden) for part, rows in {"q": hidden, "k": keys, "v": keys, "output": hidden}.items()
    }
    for part, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
        matrices |= {f"ffn_{part}_exps": (experts, *shape)} if experts else {f"ffn_{part}": shape}
    for layer in range(config["num_hidden_layers"]):
        for shapes, stored in [(floats, Kind.F32), (matrices, kind)]:
            yield from (Tensor(f"blk.{layer}.{name}.weight", shape, stored) for name, shape in shapes.items())


def _write(path: Path, config: dict[str, Any], kind: Any, read: Callable[[Tensor], np.ndarray]) -> None:
    writer = begin(path, "llama", config, context=8192)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
    for tensor in _tensors(config, kind):
        writer.add_tensor(tensor.name, read(tensor), raw_dtype=tensor.kind)
    finish(writer, path)


def begin(path: Path, architecture: str, config: dict[str, Any], context: int) -> Any:
    """Return a writer that has the settings which all architectures share, and no tokenizer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), architecture)
    writer.add_context_length(context)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-5))
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if experts := config.get("num_local_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
    return writer


def finish(writer: Any, path: Path) -> None:
    """Write the file that `begin` started, and put it in its place."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".partial").replace(path)


def random_blocks(shape: tuple[int, ...], kind: Any, gain: float = 1) -> np.ndarray:
    """Random codes under small scales of either sign, so that activations stay ordinary numbers."""
    (*rows, width), random = shape, np.random.default_rng(0)
    if kind == Kind.F32:  # A router, or a norm.
        return random.standard_normal(shape, np.float32) / width**0.5 if rows else np.ones(width, np.float32)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(*rows, width // weights, size), dtype=np.uint8)
    if kind == Kind.MXFP4:
        blocks[..., 0] = 127 - round(np.log2(3 * width**0.5))
        return blocks.reshape(*rows, -1)
    scale = gain * {Kind.Q4_0: 0.2 / width**0.5, Kind.Q2_K: 0.05 / width**0.5}.get(kind, 1e-4)
    for place in {Kind.Q6_K: [-1], Kind.Q2_K: [-2, -1], Kind.Q4_K: [0, 1]}.get(kind, [0]):
        blocks.view(np.float16)[..., place] = random.choice([-scale, scale], blocks.shape[:-1])
    return blocks.reshape(*rows, -1)
