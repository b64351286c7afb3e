"""A float checkpoint of any shape."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import WITH_MIXTRAL, model_type

SHARDS = 3


def write_checkpoint(shape: str, folder: Path, layers: int | None = None) -> None:
    """Random weights, under the names and shapes that transformers gives them."""
    fields = WITH_MIXTRAL[shape]
    config = AutoConfig.for_model(model_type(fields), max_position_embeddings=4096, **fields)
    config.num_hidden_layers = layers or config.num_hidden_layers
    config.save_pretrained(folder)
    with torch.device("meta"):
        sizes = [(name, each.shape) for name, each in AutoModelForCausalLM.from_config(config).named_parameters()]
    places: dict[str, str] = {}
    torch.manual_seed(0)
    for number in range(SHARDS):
        part = sizes[len(sizes) * number // SHARDS : len(sizes) * (number + 1) // SHARDS]
        tensors = {name: (torch.randn(size) * 0.02 + (len(size) == 1)).half() for name, size in part}
        save_file(tensors, folder / (shard := f"model-{number + 1:05}-of-{SHARDS:05}.safetensors"))
        places |= dict.fromkeys(tensors, shard)
        del tensors
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
