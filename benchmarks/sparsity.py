"""Compare a build with thresholds to a dense one, at a shape with random weights: speed, and peak memory."""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

from benchmarks.rounds import in_step, ratio
from benchmarks.shapes import SHAPES, config_folder
from runtime import Engine, IngotError, Sampling
from runtime.bench.speed import reply_to_time, speeds
from runtime.format.batch import Batch, Chunk
from runtime.format.builds import QUANTIZATIONS, export
from runtime.system.errors import report_errors

PROMPT_TOKENS = 128
_SAMPLING = Sampling(seed=0)


def peak_memory(*words: object) -> int:
    """Of an `ingot` command, in bytes, mapped weights included."""
    if sys.platform == "win32":
        raise IngotError("Peak memory is measured only on Linux and macOS.")
    child = subprocess.Popen([sys.executable, "-m", "ui.cli", *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise IngotError(f"`ingot {words[0]}` failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def builds(model: Path, quantization: str) -> dict[str, Path]:
    """Random weights' activations are so alike that one passage calibrates them."""
    options, file = ["--random-weights", f"--quantization={quantization}"], model / quantization / "thresholds.json"
    if not file.exists():
        peak_memory("calibrate", model, *options, "--passages=1", "-o", file)
    options.append("--calibration=none")
    return {"dense": export(str(model), options), "sparse": export(str(model), [*options, f"--thresholds={file}"])}


def shared_steps(dense: Engine, sparse: Engine, tokens: int, rounds: int) -> str:
    """The sparse build's speed over the dense one's, in a step of several generated tokens."""
    batch, seconds = Batch.causal([Chunk([5] * tokens, range(tokens), tokens, generated=tokens)]), list[float]()
    for engine in [dense, sparse] * rounds:
        seconds.append(timeit(partial(engine.step, batch), number=1))
    return ratio(seconds[::2], seconds[1::2])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparsity", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.1b", help="default: %(default)s")
    parser.add_argument("--layers", type=int, help="fewer, if two builds of the shape do not fit in memory")
    parser.add_argument("--quantization", choices=QUANTIZATIONS, default="int4", help="default: %(default)s")
    for name, default in {"new-tokens": 32, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with report_errors():
        folders = builds(config_folder(options.shape, options.layers), options.quantization)
        request = (",".join(["5"] * PROMPT_TOKENS), "--token-ids", "--max-tokens=8", "--ignore-eos", "--speculate=off")
        dense_bytes, sparse_bytes = (peak_memory("generate", each, *request) for each in folders.values())
        engines, sizes = {name: Engine(each) for name, each in folders.items()}, (PROMPT_TOKENS, options.new_tokens)
        results = in_step(
            {name: partial(reply_to_time, each, *sizes, _SAMPLING) for name, each in engines.items()}, options.rounds
        )
    print(f"{engines['sparse'].manifest.label}\nsparsity reached: {results['sparse'][-1].sparsity}")
    for at, stage in enumerate(("prefill", "decode")):
        dense, sparse = ([speeds(reply)[at] for reply in each] for each in results.values())
        print(f"{stage}: dense {median(dense):.1f} tokens/s, sparse {median(sparse):.1f}, ratio {ratio(sparse, dense)}")
    for tokens in (2, 8):
        print(f"a step of {tokens}: ratio {shared_steps(engines['dense'], engines['sparse'], tokens, options.rounds)}")
    print(f"peak memory: dense {dense_bytes / 1e6:.0f} MB, ratio {sparse_bytes / dense_bytes:.3f}")


if __name__ == "__main__":
    main()
