"""llama.cpp on a random model, driven through its C interface so that its Python wrapper costs it nothing."""

import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from aot.keys import key
from benchmarks.shapes import SHAPES, scratch_folder

Kind = gguf.GGMLQuantizationType


def random_model(shape: str, config: dict[str, Any] | None = None, kind: str = "Q4_0") -> Path:
    """Any `config` stands for that of the shape."""
    config = config or SHAPES[shape]
    if not (path := scratch_folder() / f"{shape}-{kind}-{key(config)}.gguf").exists():
        _write_gguf(config, path, Kind[kind])
    return path


def _write_gguf(config: dict[str, Any], path: Path, kind: Any) -> None:
    """As `llama-quantize` picks for Q4_0, the head is Q6_K, or Q8_0 if its width forbids that. The rest is `kind`."""
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    head = Kind.Q8_0 if hidden % 256 else Kind.Q6_K
    experts = config.get("num_local_experts", 0)
    matrices = {"token_embd": (vocabulary, hidden, head if config["tie_word_embeddings"] else kind)}
    if not config["tie_word_embeddings"]:
        matrices["output"] = (vocabulary, hidden, head)
    norms = ["output_norm"]
    shapes = {"attn_q": (hidden, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    shapes["attn_output"] = (hidden, hidden)
    for part, (rows, width) in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
        shapes[f"ffn_{part}_exps" if experts else f"ffn_{part}"] = (rows * (experts or 1), width)
    for layer in range(config["num_hidden_layers"]):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        matrices |= {f"blk.{layer}.{name}": (*shape, kind) for name, shape in shapes.items()}

    draft = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        for layer in range(config["num_hidden_layers"]):
            router = np.random.default_rng(layer).standard_normal((experts, hidden), np.float32) / hidden**0.5
            writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
    samples = {matrix: _random_blocks(*matrix) for matrix in set(matrices.values())}
    for name, matrix in matrices.items():
        data = samples[matrix].reshape(experts, matrix[0] // experts, -1) if name.endswith("_exps") else samples[matrix]
        writer.add_tensor(f"{name}.weight", data, raw_dtype=matrix[2])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(path)


def _random_blocks(rows: int, width: int, kind: Any) -> np.ndarray:
    """Random codes under small scales of either sign, so that activations stay ordinary numbers."""
    (weights, size), random = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(0)
    blocks = random.integers(256, size=(rows, width // weights, size), dtype=np.uint8)
    scale = {Kind.Q4_0: 0.2 / width**0.5, Kind.Q2_K: 0.05 / width**0.5}.get(kind, 1e-4)
    for place in {Kind.Q6_K: [-1], Kind.Q2_K: [-2, -1]}.get(kind, [0]):
        blocks.view(np.float16)[..., place] = random.choice([-scale, scale], blocks.shape[:2])
    return blocks.reshape(rows, -1)


def describe() -> str:
    return f"llama-cpp-python {llama_cpp.__version__}; {llama_cpp.llama_print_system_info().decode().strip(' |')}"


class Peer:
    def __init__(self, path: Path, threads: int, context: int, flash_attention: bool) -> None:
        self._model = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            verbose=False,
        )
        self._greedy = llama_cpp.llama_sampler_init_greedy()

    def measure(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        """Prefill and decode tokens per second."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._model.ctx), False)
        began = time.perf_counter()
        for start in range(0, len(prompt), self._model.n_batch):
            token = self._step(prompt[start : start + self._model.n_batch])
        prefilled = time.perf_counter()
        for _ in range(new_tokens):
            token = self._step([token])
        return len(prompt) / (prefilled - began), new_tokens / (time.perf_counter() - prefilled)

    def _step(self, tokens: list[int]) -> int:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self._model.ctx, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        return llama_cpp.llama_sampler_sample(self._greedy, self._model.ctx, -1)


class BatchPeer:
    """Several sequences in each call, as llama.cpp's server runs them, but with no HTTP to pay for."""

    def __init__(self, path: Path, threads: int, most_streams: int, flash_attention: bool) -> None:
        self._model = llama_cpp.Llama(str(path), n_threads=threads, flash_attn=flash_attention, verbose=False)
        settings = self._model.context_params
        settings.n_seq_max, settings.n_ctx, settings.n_threads_batch = most_streams, 256 * most_streams, threads
        self._context = llama_cpp.llama_init_from_model(self._model.model, settings)
        self._batch = llama_cpp.llama_batch_init(self._model.n_batch, 0, 1)
        self._greedy = llama_cpp.llama_sampler_init_greedy()

    def measure(self, prompt: list[int], new_tokens: int, streams: int) -> tuple[float, float]:
        """Prefill and decode tokens per second, over all the streams."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        began = time.perf_counter()
        tokens = self._step([prompt] * streams, 0)
        prefilled = time.perf_counter()
        for position in range(len(prompt), len(prompt) + new_tokens):
            tokens = self._step([[each] for each in tokens], position)
        return streams * len(prompt) / (prefilled - began), streams * new_tokens / (time.perf_counter() - prefilled)

    def _step(self, runs: list[list[int]], position: int) -> list[int]:
        batch, length = self._batch, len(runs[0])
        batch.n_tokens = len(runs) * length
        for row in range(batch.n_tokens):
            stream, place = divmod(row, length)
            batch.token[row], batch.pos[row] = runs[stream][place], position + place
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, stream, place == length - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = range(length - 1, batch.n_tokens, length)
        return [llama_cpp.llama_sampler_sample(self._greedy, self._context, row) for row in rows]
