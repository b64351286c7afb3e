"""The options of a command that works in torch, on text that a build of the model generates."""

import argparse
from pathlib import Path

from runtime.format.builds import QUANTIZATIONS, find_build, whole_number


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quantization", choices=QUANTIZATIONS, default="auto", help="of the build that writes text (default: auto)")
    add("--device", help="where that build runs (default: cpu)")
    add("--threads", type=whole_number(1, 4096), metavar="N", help="at most this many (default: one per core)")
    add("--artifacts", type=Path, metavar="DIR", help="the cache of builds (also INGOT_ARTIFACTS)")


def build(options: argparse.Namespace) -> Path:
    chosen = {"quantization": options.quantization, "calibration": "none", "artifacts": options.artifacts}
    return find_build(options.model, options.device, chosen)


def limit_torch(options: argparse.Namespace) -> None:
    import torch

    if options.threads:
        torch.set_num_threads(min(options.threads, torch.get_num_threads()))
