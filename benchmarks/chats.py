"""Answer MT-Bench's questions greedily with a real model, in turn with llama.cpp's Q4_0, and compare speeds."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from aot.progress import counter
from benchmarks.questions import read_questions
from benchmarks.rounds import in_turn
from runtime import Engine, IngotError, Sampling, Speculation
from runtime.format.builds import find_build
from runtime.system.errors import report_errors
from runtime.text.template import exchange

Answer = tuple[list[int], float, float]  # Its tokens, the seconds until the first, and those for the rest.


def _ours(engine: Engine, method: str, most: int, prompt: list[int]) -> Answer:
    reply = engine.generate(
        prompt, Sampling(temperature=0), max_tokens=most, reuse_prefix=False, speculation=Speculation(method=method)
    ).finish()
    return reply.token_ids, reply.prefill_seconds, reply.decode_seconds


def _race(contenders: dict[str, Callable[[list[int]], Answer]], prompts: list[list[int]]) -> dict[str, list[Answer]]:
    names, answers = list(contenders), {name: list[Answer]() for name in contenders}
    for each in contenders.values():
        each(prompts[0][:-1])
    with counter("Questions", len(prompts)) as progress:
        for number, prompt in enumerate(prompts):
            for name in in_turn(names, number):
                time.sleep(0.05)  # Lets the last contender's threads stop spinning.
                answers[name].append(contenders[name](prompt))
            if len({tuple(each[-1][0]) for name, each in answers.items() if name.startswith("Ingot")}) > 1:
                raise IngotError(f"Speculation changed the answer to question {number + 1}.")
            progress.update()
    return answers


def _print(answers: dict[str, list[Answer]]) -> None:
    """The quartiles are of the questions' own ratios."""
    rows = {name: np.array([(len(each[0]) - 1, *each[1:]) for each in own]) for name, own in answers.items()}
    speeds = {name: each[:, 0].sum() / each[:, 2].sum() for name, each in rows.items()}
    whole = {name: (each[:, 0] + 1).sum() / each[:, 1:].sum() for name, each in rows.items()}
    peer = max((name for name in rows if not name.startswith("Ingot")), key=speeds.__getitem__)
    print(
        "| | Tokens | Decode, tokens/s | Ratio (quartiles) | With the prompts' time | Ratio |",
        "| --- " * 6 + "|",
        sep="\n",
    )
    for name, own in rows.items():
        pairs = ((a, b) for a, b in zip(own, rows[peer], strict=True) if a[0] and b[0])
        low, high = np.quantile([a[0] / a[2] * b[2] / b[0] for a, b in pairs], [0.25, 0.75])
        decode = f"{speeds[name]:.1f} | {speeds[name] / speeds[peer]:.2f} ({low:.2f} to {high:.2f})"
        print(f"| {name} | {own[:, 0].sum():,.0f} | {decode} | {whole[name]:.1f} | {whole[name] / whole[peer]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chats", description=__doc__)
    parser.add_argument("questions", type=Path, help="MT-Bench's question.jsonl")
    parser.add_argument("--model", default="smollm2_360m", help="default: %(default)s")
    parser.add_argument("--draft", help="its head (default: none)")
    parser.add_argument("--flash", nargs="+", choices=("on", "off"), default=("on", "off"), help="default: both")
    for flag, default in {"threads": 2, "new-tokens": 256, "every": 1}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with report_errors():
        from benchmarks.peers.llama import Llama
        from benchmarks.peers.models import converted

        contenders: dict[str, Callable[[list[int]], Answer]] = {}
        for name, head in {"n-grams": None, **({"n-grams and a head": options.draft} if options.draft else {})}.items():
            build = find_build(options.model, "cpu", {"draft": head, "quantization": "int4", "calibration": "none"})
            engine = Engine(build, threads=options.threads)
            contenders[f"Ingot, {name}"] = partial(_ours, engine, "auto", options.new_tokens)
        questions = read_questions(options.questions)[:: options.every]
        prompts = [engine.prompts.chat(exchange(each)) for each in questions]
        path, context = converted(options.model), max(map(len, prompts)) + options.new_tokens
        for flash in options.flash:
            peer = Llama(path, options.threads, context, flash == "on")
            limits = {"most": options.new_tokens, "stop_tokens": engine.prompts.settings.stop_tokens}
            contenders[f"llama.cpp, flash attention {flash}"] = partial(peer.answer, **limits)
        _print(answers := _race(contenders, prompts))
        for name, each in answers.items():  # So that a reader can see that the converted model is the same one.
            print(f"{name}: {engine.prompts.tokenizer and engine.prompts.tokenizer.decode(each[0][0][:24])!r}")


if __name__ == "__main__":
    main()
