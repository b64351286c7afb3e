"""Time a real model's default build against llama.cpp on a GGUF file of that model, in turns."""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.contenders import Ingot, Rounds, add_llama_bench_option, llamas, named_peers, started, take_turns
from benchmarks.rounds import ratio
from benchmarks.shapes import PLAIN_INT4
from runtime import IngotError
from runtime.bench.speed import random_prompt
from runtime.format.builds import export
from runtime.format.manifest import Manifest
from runtime.system.errors import report_errors


def race(builds: dict[str, Path], gguf: Path, options: argparse.Namespace) -> tuple[Rounds, Rounds]:
    """Our rounds, and llama.cpp's."""
    if not (options.llama_bench or find_spec("llama_cpp")):
        raise IngotError('llama.cpp is not installed. Run `pip install -e ".[bench]"`.')
    sizes = options.threads, options.prompt_tokens + options.new_tokens
    peers = named_peers(gguf, options) or llamas(gguf, *sizes)
    prompt = partial(random_prompt, Manifest.load(next(iter(builds.values()))).shape.vocab_size, options.prompt_tokens)
    with started({**{name: partial(Ingot, each, *sizes) for name, each in builds.items()}, **peers}) as engines:
        print(*dict.fromkeys(each.description for each in engines.values()), sep="\n")
        results = take_turns(engines, prompt, options)
    return {name: results[name] for name in builds}, {name: results[name] for name in peers}


def add_race_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="host", help="a CPU's (default: this one's)")
    add_llama_bench_option(parser)
    for name, default in {"threads": 2, "prompt-tokens": 512, "new-tokens": 64, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")


def print_race(*results: Rounds) -> None:
    ours, theirs = ({name: list(zip(*rounds, strict=True)) for name, rounds in each.items()} for each in results)
    best = [max(stage, key=median) for stage in zip(*theirs.values(), strict=True)]  # Its better setting for each.
    print("| | Prefill, tokens/s | Ratio (range) | Decode, tokens/s | Ratio (range) |", "| --- " * 5 + "|", sep="\n")
    for name, stages in (ours | theirs).items():
        cells = [f"{median(own):.1f} | {ratio(own, peer)}" for own, peer in zip(stages, best, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.default_speed", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf", type=Path, help="such as its Q4_K_M")
    add_race_options(parser)
    options = parser.parse_args()
    with report_errors():
        target = [f"--target={options.target}", "--draft=none"]
        builds = {
            "The default": export(options.model, target),
            "Plain int4": export(options.model, [*target, *PLAIN_INT4]),
            f"A build of {options.gguf.name}": export(str(options.gguf), target),
        }
        print_race(*race(builds, options.gguf, options))


if __name__ == "__main__":
    main()
