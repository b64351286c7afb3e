"""Measure long contexts: speed against llama.cpp, what a hybrid reads again, and the int8 cache's error."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.contenders import Ingot, llama, started, take_turns
from benchmarks.default_speed import add_race_options, print_race
from benchmarks.measurements import run_chosen
from benchmarks.published import with_layers
from benchmarks.rounds import in_turn
from benchmarks.shapes import PLAIN_INT4, SHAPES, saved_config
from runtime import Engine, IngotError
from runtime.bench.speed import random_prompt
from runtime.format.builds import export
from runtime.system.files import read_text

_PIECE = 1024  # Tokens that an engine prefills in its turn.
_HISTORY, _FOLLOW_UP = 8000, 50
# llama.cpp's caches: whether each has flash attention, and 8 bits. Without the first, only keys can have the second.
_PEER_CACHES = {"q8-keys": (False, True), "f16-flash": (True, False), "f16": (False, False), "q8-flash": (True, True)}


def speed(options: argparse.Namespace) -> None:
    """The 1.1B shape against llama.cpp's Q4_0. All prefill one prompt, a piece at a time in turns, and then decode."""
    from benchmarks.peers.models import random_model

    length, sizes = options.prompt_tokens, (options.threads, options.prompt_tokens + options.new_tokens)
    config = saved_config("1.1b-long", SHAPES["1.1b"] | {"max_position_embeddings": 2 * length})
    build = partial(export, str(config))
    flags = ["--random-weights", *PLAIN_INT4, f"--target={options.target}"]
    ours = {
        f"Ingot, {each} cache": partial(Ingot, build([*flags, f"--kv-cache={each}"]), *sizes)
        for each in ("int8", "auto")
    }
    file = random_model("1.1b")
    theirs = {f"llama.cpp, {each}": partial(llama, file, *sizes, *_PEER_CACHES[each]) for each in options.peer_caches}
    prompt = random_prompt(SHAPES["1.1b"]["vocab_size"], length)
    with started(ours | theirs) as engines:
        seconds = dict.fromkeys(engines, 0.0)
        for number, start in enumerate(range(0, length, _PIECE)):
            for name in in_turn([*engines], number):
                time.sleep(0.2)
                rate = engines[name].measure(prompt[: start + _PIECE], 1)[0]
                seconds[name] += len(prompt[start : start + _PIECE]) / rate
        rounds = take_turns(engines, lambda _: prompt, options)
    results = {name: [(length / seconds[name], decode) for _, decode in each] for name, each in rounds.items()}
    print_race(*({name: results[name] for name in side} for side in (ours, theirs)))


def follow_up(_: argparse.Namespace) -> None:
    """The tokens that four layers of Qwen3.5-4B's shape read, of several prompts that follow one of 8,000."""
    config = with_layers("qwen3.5_4b", 4)
    engine = Engine(export(str(saved_config("qwen3.5_4b-4", config)), ["--random-weights"]))
    history, more = (
        random_prompt(config["vocab_size"], count, seed) for seed, count in enumerate([_HISTORY, _FOLLOW_UP])
    )
    reply = engine.generate(history, max_tokens=20, ignore_eos=True).finish().token_ids
    print(f"With {engine.limits.recurrent_states} states:\n\n| The prompt | Tokens read |\n| --- | --- |")
    for name, prompt in {
        "A retry": history,
        "The reply, and 50 more": history + reply + more,
        "50 in place of the reply": history + more,
        "50 in place of the last 100": history[:-100] + more,
        "50 in place of the last 4,000": history[:-4000] + more,
    }.items():
        print(f"| {name} | {len(prompt) - engine.generate(prompt, max_tokens=1).finish().cached_tokens} |")


def quality(options: argparse.Namespace) -> None:
    """The KL from a real model in f32, over the start of --text, with each cache."""
    if not options.text:
        raise IngotError("Name a text file with --text.")
    exact, builds = ["--quantization=none", "--precision=f32"], dict[str, list[str]]()
    for name, flags in {"f32": exact, "The default": []}.items():
        builds |= {name: flags, f"{name}, int8 cache": [*flags, "--kv-cache=int8"]}
    reference = None
    print("| Build | KL | Cache, bytes a token |\n| --- | --- | --- |")
    for name, flags in builds.items():
        engine = Engine(export(options.model, flags))
        logits = engine.logits(
            engine.prompts.unlimited.text(read_text(options.text)[:100_000])[: options.prompt_tokens]
        )
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        reference = logits if reference is None else reference
        divergence = (np.exp(reference) * (reference - logits)).sum(1).mean()
        print(f"| {name} | {divergence:.5f} | {engine.manifest.slot_bytes:,} |", flush=True)
        del engine


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_context", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for quality")
    parser.add_argument("--text", type=Path, metavar="FILE", help="for quality")
    parser.add_argument("--peer-caches", nargs="+", choices=_PEER_CACHES, default=[*_PEER_CACHES], help="default: all")
    add_race_options(parser)
    run_chosen(parser, speed, follow_up, quality)


if __name__ == "__main__":
    main()
