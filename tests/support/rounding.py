"""transformers' model with the weights that a default build holds, so that only the activations' rounding differs."""

import shutil
from itertools import cycle
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from aot.checkpoint.names import usual_name
from aot.checkpoint.source_model import SourceModel
from aot.checkpoint.tokenizer import read_tokenizer
from aot.methods.awq.passages import builtin_passages
from aot.methods.awq.statistics import find_scalings
from aot.model.tensors import CheckpointTensors
from aot.quant.formats import FORMATS
from aot.quant.matrices import fake_quantize
from runtime.format.layout import EMBEDDING, HEAD, ROUTER


def scalings_of(folder, tokens):
    opened = SourceModel(str(folder))
    return find_scalings(opened.spec, CheckpointTensors(opened.spec, opened.checkpoint), tokens)


def built_tensors(folder, manifest):
    """The spec, and every tensor by our names. `folder` is the checkpoint. Of its build, only the formats are read."""
    opened = SourceModel(str(folder))
    spec, tensors = opened.spec, dict(CheckpointTensors(opened.spec, opened.checkpoint))
    scalings = scalings_of(folder, builtin_passages(spec, read_tokenizer(folder), manifest.text))
    for name, stage in spec.matrices.items():
        formats = [] if name.endswith(ROUTER) else manifest.formats[name].split()
        for key, fmt in zip((f"{each}.weight" for each in stage.projections), cycle(formats)):
            tensors[key] = fake_quantize(tensors[key], FORMATS[fmt], scalings[name])
    tables = {EMBEDDING: "embed_tokens", HEAD: "embed_tokens" if spec.tie_word_embeddings else "lm_head"}
    for key, name in (tables | {f"model.{each}.weight": each for each in spec.layer_tables}).items():
        scaling = scalings[name] if f"{name}.input_scales" in manifest.parameters else None
        tensors[key] = fake_quantize(tensors[key], FORMATS[manifest.formats.get(name, "int8")], scaling)
    return spec, tensors


def as_built(folder, manifest):
    """Its checkpoint must have each matrix as a tensor of its own."""
    _, tensors = built_tensors(folder, manifest)
    stored = {
        name: tensors.get(usual_name(name), each).contiguous()
        for name, each in load_file(folder / "model.safetensors").items()
    }
    with TemporaryDirectory() as rounded:
        shutil.copy(folder / "config.json", rounded)
        save_file(stored, f"{rounded}/model.safetensors")
        return AutoModelForCausalLM.from_pretrained(rounded)
