"""Time a Mixtral with random weights. Except in `whole`, its vocabulary is tiny, so that the time is the layers'."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from aot.methods.experts import pruning
from benchmarks.full_size import NEW_TOKENS, PROMPT_TOKENS
from benchmarks.measurements import run_chosen
from benchmarks.memory import watch
from benchmarks.rounds import Speeds, in_step, interleave, ratio
from benchmarks.shapes import MIXTRAL, WITH_MIXTRAL, saved_config, scratch_folder
from runtime import Engine, Reply, Sampling
from runtime.bench.speed import measure, random_prompt, reply_to_time, speeds
from runtime.format.builds import export
from runtime.format.manifest import Manifest

_VOCABULARY = 512
_SAMPLING = Sampling(temperature=1, top_k=0, top_p=1, min_p=0, seed=0)  # So that tokens, and routes, vary.


def _config(options: argparse.Namespace, experts: int = 8) -> dict[str, Any]:
    sizes = {"num_hidden_layers": options.layers, "vocab_size": _VOCABULARY, "tie_word_embeddings": False}
    return WITH_MIXTRAL[options.shape] | sizes | {"num_local_experts": experts, "num_experts_per_tok": 2}


def _engine(options: argparse.Namespace, *flags: str, experts: int = 8) -> Engine:
    folder = saved_config(f"{options.shape}-{options.layers}x{experts}", _config(options, experts))
    return Engine(
        export(str(folder), ["--random-weights", "--calibration=none", f"--target={options.target}", *flags]),
        threads=options.threads,
        cache_slots=1024,
    )


def _in_step(options: argparse.Namespace, engines: dict[str, Engine]) -> dict[str, list[Reply]]:
    sizes = (options.prompt_tokens, options.new_tokens, _SAMPLING)
    return in_step({name: partial(reply_to_time, each, *sizes) for name, each in engines.items()}, options.rounds)


def _times(replies: list[Reply]) -> list[list[float]]:
    """For a token of the prompt and of the reply, in each round."""
    return [[1 / each for each in stage] for stage in zip(*map(speeds, replies), strict=True)]


def count(options: argparse.Namespace) -> None:
    """Time with eight experts over that with two."""
    print("| Weights | Prefill time, 8 experts over 2 | Decode time |", "| --- " * 3 + "|", sep="\n")
    for flag in ("--quantization=int4", "--expert-bits=2.5"):
        engines = {f"{each} experts": _engine(options, flag, experts=each) for each in (8, 2)}
        print(f"| `{flag}` | {' | '.join(map(ratio, *map(_times, _in_step(options, engines).values())))} |")


def skipping(options: argparse.Namespace) -> None:
    """Time with pruning over that without."""
    engines = {"none": (whole := _engine(options, "--expert-bits=2.5"))}
    for least in (0.4, 0.65, 1):
        pruning.save([pruning.SkipRule(least)] * options.layers, path := scratch_folder() / "pruning.json")
        engines[str(least)] = _engine(options, "--expert-bits=2.5", f"--prune-experts={path}")
    results, sizes = _in_step(options, engines), whole.manifest.parameters
    experts = sum(size for name, size in sizes.items() if "gate_up_proj" in name or "down_proj" in name)
    share = experts / 4 / (sum(sizes.values()) - experts * 3 / 4)
    print(f"Two experts are {share:.0%} of the bytes that a token reads.")
    print("| Ratio | Skipped | Bytes read | Prefill time | Decode time |", "| --- " * 5 + "|", sep="\n")
    for name, replies in list(results.items())[1:]:
        skipped, times = mean(each.experts_skipped or 0 for each in replies), map(_times, (replies, results["none"]))
        print(f"| {name} | {skipped:.1%} | {1 - skipped * share:.2f} | {' | '.join(map(ratio, *times))} |")


def peer(options: argparse.Namespace) -> None:
    """Speed against llama.cpp."""
    from benchmarks.peers.llama import Llama
    from benchmarks.peers.models import random_model

    sizes, seeds = (options.prompt_tokens, options.new_tokens), iter(range(10**6))

    def measure_peer(peer: Llama) -> Speeds:
        return peer.measure(random_prompt(_VOCABULARY, options.prompt_tokens, next(seeds)), options.new_tokens)

    engines = {f"{bits} bits": _engine(options, f"--expert-bits={bits}") for bits in (2.5, 3)}
    contenders = {name: partial(measure, each, *sizes, _SAMPLING) for name, each in engines.items()}
    for kind in ("Q4_0", "Q2_K"):
        path = random_model(options.shape, _config(options), kind)
        for flash in (False, True):
            loaded = Llama(path, options.threads, 1024, flash)
            contenders[f"{kind}{', flash attention' * flash}"] = partial(measure_peer, loaded)
    results = {name: list(zip(*each, strict=True)) for name, each in interleave(contenders, options.rounds).items()}
    print(loaded.description)
    print("| Build | Prefill, ms a layer | Ours at 2.5 bits over it | Decode, ms a layer | Ours over it |")
    print("| --- " * 5 + "|")
    for name, stages in results.items():
        pairs = zip(results["2.5 bits"], stages, strict=True)
        cells = [f"{1000 / median(own) / options.layers:.2f} | {ratio(ours, own)}" for ours, own in pairs]
        print(f"| {name} | {' | '.join(cells)} |")


def whole(_: argparse.Namespace) -> None:
    """Export and run all of Mixtral-8x7B at 2.5 bits. It needs 17 GB of disk, which it gives back. Linux only."""
    model = saved_config("8x7b", MIXTRAL)
    print("| Stage | Time | Private memory | With mapped files |", "| --- " * 4 + "|", sep="\n")
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as cache:
        flags = ["--random-weights", "--expert-bits=2.5", f"--artifacts={cache}"]
        build = Path(watch("Export", "aot.export", "--model", model, *flags)[0])
        prompt = [",".join(map(str, range(PROMPT_TOKENS))), "--token-ids", f"--max-tokens={NEW_TOKENS}", "--ignore-eos"]
        reply = json.loads(watch("Generate", "ui.cli", "generate", build, *prompt, "--speculate=off", "--json")[0])
        print(f"Weights {sum(Manifest.load(build).parameters.values()) / 1e9:.2f} GB")
    prefill, decode = PROMPT_TOKENS / reply["prefill_seconds"], reply["steps"] / reply["decode_seconds"]
    print(f"Prefill {prefill:.1f} tokens/s, decode {decode:.2f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--shape", choices=WITH_MIXTRAL, default="8x7b", help="its widths (default: %(default)s)")
    parser.add_argument("--target", default="host", help="a CPU's (default: this one's)")
    for name, default in {"layers": 4, "prompt-tokens": 128, "new-tokens": 64, "rounds": 5, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    run_chosen(parser, count, skipping, peer, whole)


if __name__ == "__main__":
    main()
