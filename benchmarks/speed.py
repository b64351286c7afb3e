"""Time whole int4 models against llama.cpp and OpenVINO GenAI, or any llama-bench, in turns, and print the ratios."""

import argparse
import json
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contenders import (
    Ingot,
    Makers,
    Rounds,
    add_llama_bench_option,
    llamas,
    named_peers,
    started,
    take_turns,
)
from benchmarks.peers.openvino import OpenVino
from benchmarks.rounds import ratio
from benchmarks.shapes import SHAPES, random_build, scratch_folder
from benchmarks.speed_plot import Row, plot
from runtime import IngotError
from runtime.bench.speed import random_prompt
from runtime.system.errors import report_errors

LONG_CONTEXT = 4096


def _peers(path: Path, threads: int, context: int, flash: list[str]) -> Makers:
    """OpenVINO comes first, since it takes much more memory to load than to run."""
    return {"OpenVINO GenAI": partial(OpenVino, path, threads), **llamas(path, threads, context, flash)}


def _rows(shape: str, stages: Mapping[str, int], results: Rounds) -> Iterator[Row]:
    for stage, place in stages.items():
        speeds = {name: [each[place] for each in rounds] for name, rounds in results.items()}
        ours = speeds.pop("Ingot")
        yield from (Row(shape, stage, name, ours, theirs) for name, theirs in speeds.items())


def _short(shape: str, path: Path, options: argparse.Namespace, is_avx2: bool = False) -> Iterator[Row]:
    sizes = (options.threads, options.prompt_tokens + options.new_tokens)
    build = random_build(shape, *["--target=x86-64-v3"] * is_avx2)
    peers = named_peers(path, options) or (llamas if is_avx2 else _peers)(path, *sizes, options.flash)
    makers: Makers = {**peers, "Ingot": partial(Ingot, build, *sizes)}
    environment = {"LLAMA_CPP_LIB_PATH": str(options.avx2_library.resolve())} if is_avx2 else {}
    with started(makers, environment) as engines:
        if is_avx2 and any("AVX512" in each.description for each in engines.values()):
            raise IngotError(f"The llama.cpp in {options.avx2_library} uses AVX-512. `make .venv/avx2` omits it.")
        results = take_turns(
            engines, partial(random_prompt, SHAPES[shape]["vocab_size"], options.prompt_tokens), options
        )
        for name, each in () if options.llama_bench else engines.items():  # A llama-bench is a further process.
            peak = f"{each.peak() / 1e6:.0f} MB at its peak, of which Python had {each.interpreter / 1e6:.0f} at first"
            print(f"{shape}, {name}: {peak}. {each.description}", flush=True)
    suffix = ", AVX2" * is_avx2
    return _rows(shape, {f"prefill{suffix}": 0, f"decode{suffix}": 1}, results)


def _long(shape: str, path: Path, options: argparse.Namespace) -> Iterator[Row]:
    """Each reads the prompt once. Their caches would not all fit in memory, so Ingot meets one peer at a time."""
    sizes = (options.threads, LONG_CONTEXT + options.new_tokens)
    prompt = random_prompt(SHAPES[shape]["vocab_size"], LONG_CONTEXT)
    with started({"Ingot": partial(Ingot, random_build(shape), *sizes)}) as ours:
        for name, make in (named_peers(path, options) or _peers(path, *sizes, options.flash)).items():
            with started({name: make}) as peer:
                results = take_turns(ours | peer, lambda _: prompt, options)
            yield from _rows(shape, {f"decode at {LONG_CONTEXT:,}": 1}, results)


def _saved(path: Path, new: list[Row]) -> list[Row]:
    """Rows of earlier runs stay until the same ones are measured again."""
    old = [Row(*each) for each in json.loads(path.read_text())] if path.exists() else []
    rows = list({each[:3]: each for each in (*old, *new)}.values())
    path.write_text(json.dumps(rows))
    return rows


def main() -> None:
    races: dict[str, Any] = {"short": _short, "long": _long, "avx2": partial(_short, is_avx2=True)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--races", nargs="*", choices=races, default=["short"], help="default: short")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["135m", "1.1b", "7b"])
    parser.add_argument("--avx2-library", type=Path, default=Path(".venv/avx2/llama_cpp/lib"), metavar="DIR")
    parser.add_argument("--flash", nargs="+", choices=("on", "off"), default=["on", "off"], help="default: both")
    add_llama_bench_option(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the latest figures of every race")
    for name, default in {"threads": 2, "prompt-tokens": 512, "new-tokens": 64, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with report_errors():
        if not (options.llama_bench or (find_spec("llama_cpp") and find_spec("openvino_genai"))):
            raise IngotError('The peers are not installed. Run `make bench`, or `pip install -e ".[bench]"`.')
        if "avx2" in options.races and not (options.llama_bench or options.avx2_library.is_dir()):
            raise IngotError(f"There is no llama.cpp in {options.avx2_library}. `make .venv/avx2` compiles one.")
        from benchmarks.peers.models import random_model

        rows, file = list[Row](), scratch_folder() / "speed.json"
        for shape in options.shapes:
            for race in options.races:
                _saved(file, rows := [*rows, *races[race](shape, random_model(shape), options)])
        print("| Shape | Stage | Peer | Ingot, tokens/s | The peer | Ratio (range) |", "| --- " * 6 + "|", sep="\n")
        for *names, ours, theirs in rows:
            cells = [*map(str, names), f"{median(ours):.1f}", f"{median(theirs):.1f}", ratio(ours, theirs)]
            print(f"| {' | '.join(cells)} |")
        if options.plot:
            plot(_saved(file, []), options.plot)


if __name__ == "__main__":
    main()
