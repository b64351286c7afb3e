"""Time each weight format against int4, at a shape with random weights. The embedding and the head stay int8."""

import argparse
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from aot.architectures.registry import read_spec
from aot.build import pipeline
from aot.build.planning import BuildPlan, new_model
from aot.build.request import ExportRequest
from aot.catalog import Row
from aot.export import export
from aot.model.linears import Storage
from aot.quant.formats import FORMATS
from aot.targets import choose_target
from benchmarks.rounds import in_step, ratio
from benchmarks.shapes import SHAPES, config_folder, scratch_folder
from runtime import Engine, Sampling
from runtime.bench.speed import reply_to_time, speeds
from runtime.format.manifest import MIXED
from runtime.system.errors import report_errors


def uniform_build(model: Path, fmt: str, target: str | None) -> Path:
    """No option asks for one format throughout, so the plan is put in its place. Each format has a cache of its own."""
    request = ExportRequest(
        Row(str(model)), choose_target("cpu", target)[0], MIXED, "f16", True, scratch_folder() / fmt
    )
    names = [name for name in new_model(request, read_spec(model)).matrices if name.startswith("layers.")]
    with patch.object(pipeline, "make_plan", return_value=BuildPlan(dict.fromkeys(names, Storage(fmt)))):
        return export(request)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.widths", description=__doc__)
    parser.add_argument("formats", nargs="+", choices=FORMATS, metavar="FORMAT", help="such as int2 or int4_zero128")
    parser.add_argument("--shape", choices=SHAPES, default="7b", help="default: %(default)s")
    parser.add_argument("--layers", type=int, help="fewer, if the builds do not fit in memory together")
    parser.add_argument("--target", help="a CPU's (default: this one's)")
    for name, default in {"prompt-tokens": 32, "new-tokens": 16, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with report_errors():
        model, sizes = config_folder(options.shape, options.layers), (options.prompt_tokens, options.new_tokens)
        folders = {name: uniform_build(model, name, options.target) for name in ("int4", *options.formats)}
        engines = {name: Engine(each, cache_slots=256) for name, each in folders.items()}
        contenders = {name: partial(reply_to_time, each, *sizes, Sampling(seed=0)) for name, each in engines.items()}
        results = {
            name: list(zip(*map(speeds, each), strict=True))
            for name, each in in_step(contenders, options.rounds).items()
        }
    print("| Format | Bits | Prefill, tokens/s | Ratio | Decode, tokens/s | Ratio |", "| --- " * 6 + "|", sep="\n")
    for name, stages in results.items():
        cells = [f"{median(own):.1f} | {ratio(own, base)}" for own, base in zip(stages, results["int4"], strict=True)]
        print(f"| {name} | {FORMATS[name].bits_per_weight:g} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
