"""Time Ingot int4 against a natively compiled llama.cpp Q4_0, whole models, interleaved, and print the ratios."""

import argparse
from functools import partial
from importlib.util import find_spec
from statistics import median

from benchmarks.rounds import interleave, ratio
from benchmarks.shapes import SHAPES, random_build
from runtime import Engine, IngotError, Sampling
from runtime.errors import reported
from runtime.speed import measure, random_prompt


def compare(shape: str, options: argparse.Namespace) -> list[str]:
    from benchmarks.peer import Peer, random_model

    config, path = SHAPES[shape], random_model(shape)
    engine = Engine(random_build(shape), threads=options.threads)
    prompt = random_prompt(config["vocab_size"], options.prompt_tokens)
    context = options.prompt_tokens + options.new_tokens
    contenders = {"ingot": partial(measure, engine, len(prompt), options.new_tokens, Sampling(temperature=0))}
    for flash in ("on", "off"):
        peer = Peer(path, options.threads, context, flash == "on")
        contenders[f"flash attention {flash}"] = partial(peer.measure, prompt, options.new_tokens)
    results, lines = interleave(contenders, options.rounds), []
    for i, stage in enumerate(("prefill", "decode")):
        speeds = {name: [each[i] for each in rounds] for name, rounds in results.items()}
        ours = speeds.pop("ingot")
        best = max(speeds, key=lambda name: median(speeds[name]))
        cells = [shape, stage, f"{median(ours):.1f}", f"{median(speeds[best]):.1f}, {best}", ratio(ours, speeds[best])]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    for name, default in {"threads": 2, "prompt-tokens": 128, "new-tokens": 64, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with reported():
        if not (find_spec("llama_cpp") and find_spec("gguf")):
            raise IngotError('llama.cpp is not installed. Run `make bench`, or `pip install -e ".[bench]"`.')
        from benchmarks.peer import describe

        lines = [line for shape in options.shapes for line in compare(shape, options)]
        print(describe())
        print(f"{options.threads} threads, {options.prompt_tokens} prompt tokens, {options.new_tokens} new")
        print("| Shape | Stage | Ingot, tokens/s | llama.cpp at its better setting | Ratio (range) |")
        print("| --- " * 5 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
