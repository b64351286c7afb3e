"""Export a sharded f16 checkpoint of full size, run it, and export it for a second backend. Linux only.

At 7B it needs 18 GB of disk, which it gives back.
"""

import argparse
import tempfile
from pathlib import Path

from aot.progress import say
from benchmarks.checkpoint import write_checkpoint
from benchmarks.memory import watch
from benchmarks.shapes import SHAPES, scratch_folder
from runtime.format.manifest import WEIGHTS_FILES, Manifest
from runtime.system.errors import report_errors

PROMPT_TOKENS, NEW_TOKENS = 300, 32


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.full_size", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b", help="default: %(default)s")
    shape = parser.parse_args().shape
    scratch_folder().mkdir(parents=True, exist_ok=True)
    with report_errors(), tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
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
        cache = (PROMPT_TOKENS + NEW_TOKENS) * manifest.slot_bytes
        name = WEIGHTS_FILES[manifest.external_weights]
        weights = manifest.files[name]["size"]
        print(f"Weights {weights / 1e9:.2f} GB, and {cache / 1e9:.2f} GB of cache in use")
        print(f"Generating took {resident / (weights + cache):.2f} times their sum")
        print(f"Both builds have the same weight file: {(first / name).samefile(second / name)}")


if __name__ == "__main__":
    main()
