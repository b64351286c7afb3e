"""Quantized checkpoints, as llama.cpp's converter, AutoGPTQ and AutoAWQ write them."""

import json
import re
from copy import deepcopy

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from tests.support import tiny

Kind = gguf.GGMLQuantizationType
# Where a block's f16 scales start, and about the largest number that they multiply.
_SCALES = {
    "Q2_K": ([80, 82], 40),
    "Q3_K": ([108], 100),
    "Q4_K": ([0, 2], 600),
    "Q5_K": ([0, 2], 1200),
    "Q6_K": ([208], 3000),
    "IQ4_NL": ([0], 127),
    "IQ4_XS": ([0], 3000),
}


def blocks(matrix, kind):
    """The library writes only the simple types, so the others get random codes."""
    if kind not in _SCALES:
        return gguf.quantize(matrix, Kind[kind])
    (weights, size), (starts, largest) = gguf.GGML_QUANT_SIZES[Kind[kind]], _SCALES[kind]
    random = np.random.default_rng(matrix.flat[:4].view(np.uint32))
    data = random.integers(256, size=(len(matrix), matrix.shape[1] // weights, size), dtype=np.uint8)
    for start in starts:
        data.view(np.float16)[..., start // 2] = random.uniform(-0.3, 0.3, data.shape[:2]) / largest
    return data.reshape(len(matrix), -1)


def save_gguf(model, tokenizer, path, kind_of, template=tiny.TEMPLATE, rule="gpt-2", edit=None, **options):
    """`kind_of` gives a matrix's type from its GGUF name. `edit` may add to the writer. Options are the writer's."""
    config = model.config
    architecture = "llama" if config.model_type == "mixtral" else config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    writer, dim = gguf.GGUFWriter(path, architecture, **options), model.model.layers[0].self_attn.head_dim
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(dim)
    writer.add_key_length(dim)
    _add_tokenizer(writer, tokenizer, config, rule)
    writer.add_chat_template(template)
    if config.model_type == "mixtral":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "phi3":
        writer.add_sliding_window(config.sliding_window or 0)
    if config.model_type == "granite":
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    for name, each in model.named_parameters():
        if stack := re.fullmatch(r"model.layers.(\d+).mlp.experts.(\w+)_proj", name):
            for part, rows in zip(parts := stack[2].split("_"), each.detach().chunk(len(parts), 1), strict=True):
                kind = kind_of(own := f"blk.{stack[1]}.ffn_{part}_exps.weight")
                writer.add_tensor(
                    own, np.stack([blocks(matrix.numpy(), kind) for matrix in rows]), raw_dtype=Kind[kind]
                )
            continue
        if architecture in ("llama", "smollm3", "granite") and name.split(".")[-2] in ("q_proj", "k_proj"):
            each = each.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)
        name, data = names.get_name(name, (".weight", ".bias")), each.detach().numpy()
        kind = kind_of(name) if data.ndim == 2 else "F32"
        writer.add_tensor(name, blocks(data, kind), raw_dtype=Kind[kind])
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, tokenizer, config, rule):
    """Without a rule it is SentencePiece's."""
    tokens = [tokenizer.id_to_token(each) or f"[PAD{each}]" for each in range(config.vocab_size)]
    merges, added = json.loads(tokenizer.to_str())["model"]["merges"], tokenizer.get_added_tokens_decoder()
    writer.add_tokenizer_model("gpt2" if rule else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types([(3 if added[each].special else 4) if each in added else 1 for each in range(len(tokens))])
    if rule:
        writer.add_tokenizer_pre(rule)
        writer.add_token_merges([" ".join(each) for each in merges])
    else:
        ranks = {"".join(each): -1.0 - rank for rank, each in enumerate(merges)}
        writer.add_token_scores([ranks.get(each, 0.0) for each in tokens])
    writer.add_bos_token_id(config.bos_token_id or 1)
    writer.add_eos_token_id(config.eos_token_id or 2)
    writer.add_add_bos_token(bool(tokenizer.encode("").ids))


def words(codes, bits):
    """Each row as a stream of bits."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32))


def packed_tensors(method, bits, codes, zeros, scales, groups):
    """Codes are `[out, in]`, and zeros and scales `[out, groups]`. The result equals what those libraries pack."""
    if method == "awq":
        rows = torch.arange(len(codes)).view(-1, 4, 2).transpose(1, 2).flatten()
        tensors = {"qweight": words(codes[rows].T, bits), "qzeros": words(zeros[rows].T, bits)}
    else:
        stored = zeros - int(method == "gptq")
        tensors = {"qweight": words(codes, bits).T, "qzeros": words(stored.T, bits), "g_idx": groups.int()}
    return {name: each.contiguous() for name, each in (tensors | {"scales": scales.T}).items()}


def save_packed(model, folder, method, bits, size, is_reordered=False):
    """Gives the model with the weights that the checkpoint stands for. A `size` of -1 is one group for each row."""
    model, tensors = deepcopy(model), {}
    for name, each in model.named_parameters():
        if not name.endswith("_proj.weight"):
            tensors[name] = each.data
            continue
        rows, inputs = each.shape
        groups = torch.arange(inputs) // (inputs if size < 0 else size)
        if is_reordered:  # Projections of one input have one order, as its Hessian gives it.
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        shape = (rows, int(groups.max()) + 1)
        scales, zeros = (0.4 * (torch.rand(shape) + 1) / 2**bits).half(), 2**bits // 2 - torch.randint(2, shape)
        codes = (each.data / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
        each.data = (codes - zeros[:, groups]) * scales.float()[:, groups]
        own = packed_tensors(method, bits, codes, zeros, scales, groups) | {"bias": torch.zeros(rows).half()}
        tensors |= {name.replace("weight", part): tensor for part, tensor in own.items()}
    tiny.save(model, folder)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": method.removesuffix("_v2"), "bits": bits, "group_size": size}
    settings |= {"version": "GEMM", "zero_point": True} if method == "awq" else {"checkpoint_format": method}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return model
