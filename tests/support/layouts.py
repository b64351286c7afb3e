"""Checkpoints in the layouts that recent models are published in: multimodal, MXFP4, FP8 and compressed-tensors."""

from copy import deepcopy

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tiny
from tests.support.packing import words

_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
WRAPPERS = {"gemma3_text": "gemma3", "gemma4_text": "gemma4", "ministral3": "mistral3"}
WRAPPERS |= {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}


def multimodal(name):
    """transformers' model of images and text, around a tiny text model."""
    text = tiny.random_model(name)
    vision = _VISION | (dict(num_key_value_heads=2, position_embedding_size=8) if name == "gemma4_text" else {})
    vision = (
        dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, num_position_embeddings=4)
        if "qwen" in name
        else vision
    )
    is_tied = text.config.tie_word_embeddings
    parts = dict(text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=is_tied)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(WRAPPERS[name], **parts)
    )
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


def add_further_token_layer(folder):
    """Qwen's hybrids come with a layer that predicts a further token, which transformers neither reads nor saves."""
    tensors = load_file(folder / "model.safetensors")
    layer = {
        f"mtp.layers.0.{name.partition('layers.1.')[2]}": each.clone()
        for name, each in tensors.items()
        if "layers.1." in name
    }
    random = torch.Generator().manual_seed(0)
    shapes = {"fc": (64, 128), "norm": (64,), "pre_fc_norm_embedding": (64,), "pre_fc_norm_hidden": (64,)}
    own = {f"mtp.{name}.weight": torch.randn(shape, generator=random) * 0.1 for name, shape in shapes.items()}
    save_file(tensors | layer | own, folder / "model.safetensors")
    return own


def requantized(source, path, is_joined):
    """A copy of a tiny hybrid's GGUF file in Q8_0, with its DeltaNets' projections joined or apart."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), *field.types)
    tensors = {each.name: np.array(each.data) for each in reader.tensors}
    joins = {"attn_qkv_gate": ("attn_qkv", "attn_gate", -128), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", -4)}
    for joined, (first, second, cut) in {} if is_joined else joins.items():
        for name in [each for each in tensors if joined in each]:
            parts = np.split(tensors.pop(name), [cut])
            tensors |= zip((name.replace(joined, each) for each in (first, second)), parts, strict=True)
    for name, data in tensors.items():
        kind = gguf.GGMLQuantizationType["Q8_0" if data.ndim == 2 and "conv1d" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(data, kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def _rewritten(model, folder, settings, pack, **options):
    """Save the model with each matrix of its layers as `pack` has it, and load the floats that those stand for."""
    tensors, floats = {}, load_file(tiny.save(model, folder, **options) / "model.safetensors")
    for name, each in floats.items():
        if name.endswith("_proj.weight"):
            floats[name], parts = pack(each)
            tensors |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
        else:
            tensors[name] = each
    save_file(floats, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    save_file(tensors, folder / "quantized")
    (folder / "quantized").replace(folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return model


def save_bytes(model, folder, settings, block, dtype=torch.float8_e4m3fn):
    """With a scale for each `block` of rows and inputs. None stands for all of them."""

    def pack(matrix):
        places = [torch.arange(size) // (each or size) for size, each in zip(matrix.shape, block, strict=True)]
        scales = (torch.rand([int(each[-1]) + 1 for each in places]) + 1) / 100
        spread = scales[places[0]][:, places[1]]
        stored = (matrix / spread).to(dtype)
        scales = scales.squeeze() if block == (None, None) else scales
        names = (
            ("weight_scale_inv", "activation_scale")
            if settings["quant_method"] == "fp8"
            else ("weight_scale", "input_scale")
        )
        return stored.float() * spread, {"weight": stored, names[0]: scales, names[1]: torch.ones(())}

    return _rewritten(model, folder, settings, pack)


def save_compressed(model, folder, bits, size, is_symmetric):
    def pack(matrix):
        shape, middle = (len(matrix), matrix.shape[1] // size), 2**bits // 2
        scales = (0.4 * (torch.rand(shape) + 1) / 2**bits).bfloat16()
        zeros = middle - torch.randint(1 if is_symmetric else 3, shape)
        spread, points = (each.float().repeat_interleave(size, 1) for each in (scales, zeros))
        codes = (matrix / spread + points).round().clamp(0, 2**bits - 1)
        parts = dict(
            weight_packed=words(codes.long(), bits), weight_scale=scales, weight_shape=torch.tensor(matrix.shape)
        )
        return (codes - points) * spread, parts | (
            {} if is_symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        )

    return _rewritten(model, folder, {"quant_method": "compressed-tensors", "format": "pack-quantized"}, pack)


def save_mxfp4(model, folder):
    """As gpt-oss is published, with random codes. Gives the model with the weights that transformers reads them as."""
    model, tensors = deepcopy(model), load_file(tiny.save(model, folder) / "model.safetensors")
    for name in [each for each in tensors if each.endswith("_proj") and ".experts." in each]:
        experts, inputs, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model
