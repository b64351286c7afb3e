"""Times llama.cpp with the `llama-bench` on the path, on random Q4_0 weights of a timed build's shape."""

import os
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.gpu.cases import LONG_CONTEXT, NEW_TOKENS, PROMPT_TOKENS, SHORT_CONTEXT, TINY
from benchmarks.peers.llama_bench import tests
from benchmarks.peers.models import random_model

_DESCRIPTION = ("build_commit", "backends", "gpu_info", "n_threads")


def measure(root: Path, shape: str) -> dict[str, Any]:
    os.environ["INGOT_ARTIFACTS"] = str(root)  # So that the file goes when the report's folder does.
    model = random_model(shape, TINY if shape == "tiny" else None)
    (prefill,) = _tests(model, "-p", str(PROMPT_TOKENS), "-n", "0")
    short, long = _tests(model, "-p", "0", "-n", str(NEW_TOKENS), "-d", f"{SHORT_CONTEXT},{LONG_CONTEXT}")
    stages = {"prefill": prefill, "decode": short, "decode_long": long}
    speeds = {name: median(each["samples_ts"]) for name, each in stages.items()}
    speeds["long_over_short"] = speeds["decode_long"] / speeds["decode"]
    return speeds | {name: prefill.get(name) for name in _DESCRIPTION}


def _tests(model: Path, *options: str) -> list[dict[str, Any]]:
    return tests("llama-bench", model, "-fa", 1, "-r", 3, *options)
