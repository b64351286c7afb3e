"""Time the same work with a small KV cache and a large one. A step should cost what it reads, not what could fit."""

import argparse
from functools import partial
from statistics import median

from benchmarks.rounds import interleave, ratio
from benchmarks.shapes import SHAPES, random_build
from runtime import Engine, Sampling
from runtime.bench.speed import measure
from runtime.system.errors import report_errors


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.capacity", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="135m", help="default: %(default)s")
    options = parser.parse_args()
    with report_errors():
        build = random_build(options.shape)
        engines = {f"{slots} slots": Engine(build, threads=2, cache_slots=slots) for slots in (512, 32768)}
        greedy = Sampling(temperature=0)
        results = interleave({name: partial(measure, each, 128, 64, greedy) for name, each in engines.items()}, 15)
        costs = {name: [1000 / decode for _, decode in rounds] for name, rounds in results.items()}
        for name, rounds in costs.items():
            print(f"{name}: {median(rounds):.2f} ms per decode step")
        print(f"large over small: {ratio(*reversed(costs.values()))}")


if __name__ == "__main__":
    main()
