"""Compare tenants in one batch with as many separate int4 builds served in turn: memory, and total tokens a second."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path

from benchmarks.memory import memory
from benchmarks.rounds import Speeds, interleave, ratio
from benchmarks.shapes import SHAPES, random_build, random_delta, scratch_folder
from runtime import Engine, Sampling
from runtime.bench.speed import measure, random_prompt
from runtime.scheduler.speculation.settings import OFF
from runtime.system.errors import report_errors

PROMPT_TOKENS, NEW_TOKENS = 32, 64
_SAMPLING = Sampling(seed=0)


def together(engine: Engine, tenants: Sequence[str]) -> Speeds:
    """Decoding is timed while every tenant is in the batch."""
    prompt, began = random_prompt(engine.prompts.vocab_size, PROMPT_TOKENS), time.perf_counter()
    replies = [
        engine.generate(
            prompt,
            _SAMPLING,
            max_tokens=NEW_TOKENS + 1,
            ignore_eos=True,
            reuse_prefix=False,
            tenant=each,
            speculation=OFF,
        )
        for each in tenants
    ]
    marks = []
    for _ in zip_longest(*(each.pieces() for each in replies)):
        sampled = [len(each.request.tokens) - PROMPT_TOKENS for each in replies]
        if min(sampled) and max(sampled) <= NEW_TOKENS:
            marks.append((time.perf_counter(), sum(sampled)))
    (start, first), (end, last) = marks[0], marks[-1]
    return PROMPT_TOKENS * len(tenants) / (start - began), (last - first) / (end - start)


def in_turn(engines: Sequence[Engine]) -> Speeds:
    prefill, decode = zip(*(measure(each, PROMPT_TOKENS, NEW_TOKENS, _SAMPLING) for each in engines), strict=True)
    return statistics.harmonic_mean(prefill), statistics.harmonic_mean(decode)


def _resident() -> int:
    return sum(memory(os.getpid(), field) for field in ("RssAnon", "RssShmem"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.1b", help="default: %(default)s")
    parser.add_argument("--tenants", type=int, choices=range(1, 17), default=6, metavar="N", help="default: 6")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N", help="default: 5")
    options = parser.parse_args()
    with report_errors():
        plain, shared = random_build(options.shape), random_build(options.shape, f"--tenants={options.tenants}")
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
            engine, names = Engine(shared), [f"tenant{number}" for number in range(options.tenants)]
            assert engine.manifest.base
            delta, before = random_delta(engine.manifest.base, Path(scratch, "delta")), _resident()
            for name in names:
                began = time.perf_counter()
                engine.add_tenant(name, delta)
                seconds = time.perf_counter() - began
            each, weights = (_resident() - before) / len(names), sum(engine.manifest.parameters.values())
            builds = [Engine(shutil.copytree(plain, Path(scratch, name))) for name in names]
            contenders = {
                "builds in turn": partial(in_turn, builds),
                "tenants in one batch": partial(together, engine, names),
                "one tenant": partial(measure, engine, PROMPT_TOKENS, NEW_TOKENS, _SAMPLING, names[0]),
                "the base beside them": partial(measure, engine, PROMPT_TOKENS, NEW_TOKENS, _SAMPLING),
            }
            results = {
                name: list(zip(*rounds, strict=True)) for name, rounds in interleave(contenders, options.rounds).items()
            }
    print(
        f"Each tenant adds {each / 1e6:.0f} MB, {each / weights:.1%} of the base's {weights / 1e6:.0f} MB of weights."
    )
    print(f"Adding the last took {seconds:.1f} s.\n")
    print("| | Prefill | Ratio | Decode | Ratio |", "| --- | --- | --- | --- | --- |", sep="\n")
    for name, speeds in results.items():
        pairs = zip(speeds, results["builds in turn"], strict=True)
        print(f"| {name} | {' | '.join(f'{statistics.median(a):.1f} | {ratio(a, b)}' for a, b in pairs)} |")


if __name__ == "__main__":
    main()
