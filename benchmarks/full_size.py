"""Export a sharded f16 checkpoint of full size, run it, and export it for a second backend. Linux only.

At 7B it needs 18 GB of disk, which it gives back.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from aot.progress import say
from benchmarks.memory import memory
from benchmarks.shapes import SHAPES, WITH_MIXTRAL, model_type, scratch_folder
from runtime.errors import IngotError, reported
from runtime.manifest import WEIGHTS_FILES, Manifest

SHARDS = 3
PROMPT_TOKENS, NEW_TOKENS = 300, 32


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


def watch(label: str, *arguments: object) -> tuple[str, int]:
    """Run Python and print a row. Gives its output, and the most memory that it and its children had resident."""
    began, private, resident = time.perf_counter(), 0, 0
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(OSError):
                private = max(private, memory(process.pid, "RssAnon"))
                resident = max(resident, memory(process.pid, "VmHWM"))
            time.sleep(0.05)
        output, _ = process.communicate()
    if process.returncode:
        raise IngotError(f"{label} failed. Its own message is above.")
    print(f"| {label} | {time.perf_counter() - began:.0f} s | {private / 1e9:.2f} GB | {resident / 1e9:.2f} GB |")
    return output.strip(), resident


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.full_size", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b", help="default: %(default)s")
    shape = parser.parse_args().shape
    scratch_folder().mkdir(parents=True, exist_ok=True)
    with reported(), tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        say("Writing the checkpoint")
        write_checkpoint(shape, model := Path(scratch, shape))
        export = ["aot.export", "--model", model, "--artifacts", Path(scratch, "cache"), "--backend"]
        print("| Stage | Time | Private memory | With mapped files |", "| --- | --- | --- | --- |", sep="\n")
        first = Path(watch("Export for cpu", *export, "cpu")[0])
        prompt = [",".join(map(str, range(PROMPT_TOKENS))), "--token-ids", f"--max-tokens={NEW_TOKENS}", "--ignore-eos"]
        _, resident = watch("Generate", "ui.cli", "generate", first, *prompt)
        second = Path(watch("Export for vulkan", *export, "vulkan")[0])
        watch("Export again", *export, "cpu")

        manifest = Manifest.load(first)
        cache = (
            (PROMPT_TOKENS + NEW_TOKENS) * manifest.shape.layers * manifest.shape.kv_heads * manifest.shape.head_dim * 4
        )
        name = WEIGHTS_FILES[manifest.external_weights]
        weights = manifest.files[name]["size"]
        print(f"Weights {weights / 1e9:.2f} GB, and {cache / 1e9:.2f} GB of cache in use")
        print(f"Generating took {resident / (weights + cache):.2f} times their sum")
        print(f"Both builds have the same weight file: {(first / name).samefile(second / name)}")


if __name__ == "__main__":
    main()
