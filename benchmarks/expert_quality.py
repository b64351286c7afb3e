"""Compare ways to spend the same bits on experts, on models from `benchmarks.small_mixtral`."""

import argparse
import random
from pathlib import Path
from statistics import mean

from aot.calibration import fidelity
from aot.checkpoint.source_model import SourceModel
from aot.methods.experts import picture
from aot.methods.experts.allocation import WIDTHS
from benchmarks.shapes import scratch_folder
from runtime import Engine
from runtime.format.builds import export
from runtime.format.manifest import ALLOCATION_FILE
from runtime.system.errors import report_errors

_CHUNKS, _LENGTH = 64, 256


def _kl(model: Path, *flags: str) -> float:
    engine, text = Engine(export(str(model), [*flags, f"--calibration={model / 'seen.txt'}"])), model / "unseen.txt"
    return fidelity.measure(
        engine, SourceModel(str(model)), fidelity.read_chunks(text, engine, _CHUNKS, _LENGTH), text
    ).kl


def _given(model: Path, widths: list[list[int]]) -> float:
    (folder := scratch_folder() / "allocation").mkdir(parents=True, exist_ok=True)
    picture.save(widths, [], folder)
    return _kl(model, f"--expert-allocation={folder / ALLOCATION_FILE}")


def _drawn(rng: random.Random, choices: list[int], experts: int, total: int) -> list[int]:
    while sum(widths := rng.choices(choices, k=experts)) != total:
        pass
    return widths


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.expert_quality", description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--bits", type=float, nargs="+", default=[1.5, 2, 2.5], help="default: %(default)s")
    parser.add_argument("--draws", type=int, default=3, help="of random widths (default: %(default)s)")
    options = parser.parse_args()
    print("| Bits | Model | `error` | `mcmoe` | Uniform | Random: mean | best |", "| --- " * 7 + "|", sep="\n")
    with report_errors():
        for bits, model in ((bits, model.resolve()) for bits in options.bits for model in options.models):
            spec, rng = SourceModel(str(model)).spec, random.Random(0)
            assert spec.moe
            layers, shape = spec.layers, (spec.moe.num_experts, int(bits * spec.moe.num_experts))
            kls = [_kl(model, f"--expert-bits={bits}", f"--expert-rule={each}") for each in ("error", "mcmoe")]
            nearest = [each for each in WIDTHS if abs(each - bits) < 1]
            kls.append(_given(model, [_drawn(rng, nearest, *shape) for _ in layers]))
            drawn = [_given(model, [_drawn(rng, [*WIDTHS], *shape) for _ in layers]) for _ in range(options.draws)]
            cells = " | ".join(f"{each:.4f}" for each in (*kls, mean(drawn), min(drawn)))
            print(f"| {bits:g} | {model.name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
