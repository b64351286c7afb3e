"""Time recent families' shapes with random weights: against llama.cpp, or their export. Linux only."""

import argparse
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.default_speed import add_race_options, print_race, race
from benchmarks.measurements import run_chosen
from benchmarks.memory import watch
from benchmarks.published import PUBLISHED, with_layers
from benchmarks.shapes import saved_config, scratch_folder
from runtime.format.builds import export
from runtime.scheduler.sampling import Sampler, SamplingParams


def _model(options: argparse.Namespace, as_gguf: bool) -> Path:
    from benchmarks.peers.families import random_file

    name, config = f"{options.shape}-{options.layers or 'all'}", with_layers(options.shape, options.layers)
    return random_file(name, config) if as_gguf else saved_config(name, config)


def peer(options: argparse.Namespace) -> None:
    """The default build against llama.cpp. gpt-oss's keeps the published codes, so it is a build of the same file."""
    file, flags = _model(options, as_gguf=True), [f"--target={options.target}"]
    if options.gguf or options.shape.startswith("gpt_oss"):
        builds = {"A build of its file": export(str(file), flags)}
    else:
        builds = {"The default": export(str(_model(options, as_gguf=False)), [*flags, "--random-weights"])}
    print_race(*race(builds, file, options))


def exporting(options: argparse.Namespace) -> None:
    """The time and memory of an export."""
    model = [_model(options, options.gguf), *["--random-weights"] * (not options.gguf)]
    print("| Stage | Time | Private memory | With mapped files |", "| --- " * 4 + "|", sep="\n")
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as cache:
        watch(options.shape, "aot.export", "--model", *model, f"--artifacts={cache}")


def sampling(_: argparse.Namespace) -> None:
    """Sampling from 262,144 logits, of which a few stand out or none does."""
    flat = np.random.default_rng(0).normal(0, 3, 262144).astype(np.float32)
    peaked = flat + 20 * (np.arange(len(flat)) < 5).astype(np.float32)
    print("| Settings | Peaked, ms | Flat, ms |", "| --- " * 3 + "|", sep="\n")
    for name, settings in {"Ingot's": SamplingParams(), "Gemma's": SamplingParams(1, 64, 0.95)}.items():
        seconds = (timeit.timeit(partial(Sampler(settings, []).sample, each), number=1000) for each in (peaked, flat))
        print(f"| {name} | {' | '.join(f'{each:.2f}' for each in seconds)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("--shape", choices=PUBLISHED, default="gemma3_4b", help="default: %(default)s")
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--gguf", action="store_true", help="build from llama.cpp's file")
    add_race_options(parser)
    run_chosen(parser, peer, exporting, sampling)


if __name__ == "__main__":
    main()
