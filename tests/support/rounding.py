"""transformers' model with the weights that a default build holds, so that only the activations' rounding differs."""

import shutil
from itertools import cycle
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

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


def as_built(folder, manifest):
    """`folder` is the checkpoint. Of its build, only the formats are read."""
    spec, tensors = SourceModel(str(folder)).spec, load_file(folder / "model.safetensors")
    scalings = scalings_of(folder, builtin_passages(spec, read_tokenizer(folder), manifest.text))
    for name, stage in spec.matrices.items():
        formats = [] if name.endswith(ROUTER) else manifest.formats[name].split()
        for key, fmt in zip((f"{each}.weight" for each in stage.projections), cycle(formats)):
            tensors[key] = fake_quantize(tensors[key], FORMATS[fmt], scalings[name]).contiguous()
    for name, key in {"embed_tokens": EMBEDDING, "lm_head": HEAD}.items():
        scaling = scalings[name] if f"{name}.input_scales" in manifest.parameters else None
        tensors[key] = fake_quantize(tensors[key], FORMATS[manifest.formats.get(name, "int8")], scaling).contiguous()
    with TemporaryDirectory() as rounded:
        shutil.copy(folder / "config.json", rounded)
        save_file(tensors, f"{rounded}/model.safetensors")
        return AutoModelForCausalLM.from_pretrained(rounded)
