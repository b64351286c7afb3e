"""Answer MT-Bench's questions with a real model: plainly, with speculation and with llama.cpp's server, in turn."""

import argparse
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aot.progress import counter
from benchmarks.questions import read_questions
from benchmarks.rounds import in_turn
from runtime import Engine, IngotError, Sampling, Speculation
from runtime.placement.builds import find_build
from runtime.scheduler.sampling import SamplingParams
from runtime.scheduler.speculation.settings import METHODS
from runtime.system.errors import report_errors
from runtime.text.template import exchange

_PLAIN = "Ingot, --speculate off"


class Answer(NamedTuple):
    tokens: list[int]
    prefill_seconds: float
    decode_seconds: float  # For all tokens but the first.
    steps: float = np.nan


Contender = Callable[[list[int], int, SamplingParams], tuple[list[int], float, float] | Answer]


def _ours(engine: Engine, prompt: list[int], most: int, sampling: SamplingParams) -> Answer:
    reply = engine.generate(prompt, Sampling(**sampling._asdict()), max_tokens=most, reuse_prefix=False).finish()
    return Answer(reply.token_ids, reply.prefill_seconds, reply.decode_seconds, reply.steps)


def _race(
    contenders: dict[str, Contender], prompts: list[list[int]], most: int, sampling: SamplingParams
) -> dict[str, list[Answer]]:
    names, answers = list(contenders), {name: list[Answer]() for name in contenders}
    for each in contenders.values():
        each(prompts[0][:8], 4, sampling._replace(seed=0))
    with counter("Questions", len(prompts)) as progress:
        for number, prompt in enumerate(prompts):
            for name in in_turn(names, number):
                time.sleep(0.05)  # Lets the last contender's threads stop spinning.
                answers[name].append(Answer(*contenders[name](prompt, most, sampling._replace(seed=number))))
            if len({tuple(each[-1].tokens) for name, each in answers.items() if name.startswith("Ingot")}) > 1:
                raise IngotError(f"Speculation changed the answer to question {number + 1}.")
            progress.update()
    return answers


def _print(answers: dict[str, list[Answer]]) -> None:
    """The quartiles are of the questions' own ratios."""
    rows = {name: np.array([(len(each.tokens) - 1, *each[1:]) for each in own]).T for name, own in answers.items()}
    speeds = {name: tokens.sum() / seconds.sum() for name, (tokens, _, seconds, _) in rows.items()}
    peers = sorted((name for name in rows if not name.startswith("Ingot")), key=speeds.__getitem__)
    titles = [
        "",
        "Tokens",
        "Per step",
        "Decode, tokens/s",
        "Over plain (quartiles)",
        *["Over the best peer"] * bool(peers),
    ]
    print(f"| {' | '.join(titles)} | With the prompts' time |", "| --- " * (len(titles) + 1) + "|", sep="\n")
    for name, (tokens, prefill, decode, steps) in rows.items():
        cells = [f"{tokens.sum():,.0f}", f"{tokens.sum() / steps.sum():.2f}".replace("nan", ""), f"{speeds[name]:.1f}"]
        for other in [_PLAIN, *peers[-1:]]:
            has_both = (tokens > 0) & (rows[other][0] > 0)
            ratios = (tokens * rows[other][2])[has_both] / (decode * rows[other][0])[has_both]
            low, high = np.quantile(ratios, [0.25, 0.75])
            cells.append(f"{speeds[name] / speeds[other]:.2f} ({low:.2f} to {high:.2f})")
        print(f"| {name} | {' | '.join(cells)} | {(tokens + 1).sum() / (prefill + decode).sum():.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chats", description=__doc__)
    add = parser.add_argument
    add("questions", type=Path, help="MT-Bench's question.jsonl")
    add("--model", default="smollm2_1.7b", help="default: %(default)s")
    add("--draft", help="default: its row's")
    add("--target", help="a CPU's (default: this one's)")
    add("--device")
    add("--speculate", nargs="+", choices=METHODS, default=["auto"], help="beside off (default: auto)")
    add("--temperatures", nargs="+", type=float, default=[None], help="default: the model's")
    add("--gguf", type=Path, metavar="FILE", help="the model, for the peers")
    add("--peer", action="append", default=[], metavar="COMMAND", help="a llama-server's path and flags; one for each")
    for flag, default in {"threads": 2, "new-tokens": 128, "every": 1}.items():
        add(f"--{flag}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    if options.peer and not options.gguf:
        parser.error("--peer needs --gguf.")
    with report_errors(), ExitStack() as stack:
        from benchmarks.peers.llama_server import LlamaServer

        build = find_build(options.model, options.device, {"draft": options.draft, "target": options.target})
        contenders = dict[str, Contender]()
        for method in dict.fromkeys(["off", *options.speculate]):
            engine = Engine(
                build, device=options.device, threads=options.threads, speculation=Speculation(method=method)
            )
            contenders[f"Ingot, --speculate {method}"] = partial(_ours, engine)
        for command in options.peer:
            server = LlamaServer(shlex.split(command), options.gguf, options.threads)
            contenders[command] = stack.enter_context(closing(server)).answer
        prompts = [engine.prompts.chat(exchange(each)) for each in read_questions(options.questions)[:: options.every]]
        for temperature in options.temperatures:
            sampling = Sampling(temperature=temperature).resolve(engine.prompts.settings.sampling)
            print(f"{engine.manifest.label}, {sampling}")
            _print(_race(contenders, prompts, options.new_tokens, sampling))


if __name__ == "__main__":
    main()
