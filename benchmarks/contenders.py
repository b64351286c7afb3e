"""Each engine runs in a process of its own, so that none shares a thread pool and each has its own peak of memory."""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.memory import memory
from benchmarks.rounds import Speeds, interleave

Makers = Mapping[str, Callable[[], Any]]  # What makes each engine, by its name in the tables.
Rounds = dict[str, list[Speeds]]


class Ingot:
    def __init__(self, build: Path, threads: int, context: int) -> None:
        from runtime import Engine

        self._engine = Engine(build, threads=threads, cache_slots=context)
        self.description = self._engine.manifest.label

    def measure(self, prompt: list[int], new_tokens: int) -> Speeds:
        """Of a prompt that starts with an earlier one, it reads only the rest."""
        from runtime import Sampling
        from runtime.bench.speed import speeds
        from runtime.scheduler.speculation.settings import OFF

        options: dict[str, Any] = {"max_tokens": new_tokens + 1, "ignore_eos": True, "speculation": OFF}
        prefill, decode = speeds(reply := self._engine.generate(prompt, Sampling(temperature=0), **options).finish())
        return prefill * (1 - reply.cached_tokens / len(prompt)), decode


def llama(*arguments: Any) -> Any:
    from benchmarks.peers.llama import Llama

    return Llama(*arguments)


def llamas(model: Path, threads: int, context: int, flash: Sequence[str] = ("on", "off")) -> Makers:
    """Return what makes llama.cpp with each setting of flash attention."""
    return {f"llama.cpp, flash {each}": partial(llama, model, threads, context, each == "on") for each in flash}


def add_llama_bench_option(parser: argparse.ArgumentParser) -> None:
    help_text = "race these programs, of llama.cpp or ik_llama.cpp, in place of the usual peers"
    parser.add_argument("--llama-bench", type=Path, nargs="+", default=[], metavar="PATH", help=help_text)


def named_peers(model: Path, options: argparse.Namespace) -> Makers:
    """Return what makes each setting of each --llama-bench. A second program of one kind gets its number."""
    from benchmarks.peers.llama_bench import contenders

    peers = dict[str, Callable[[], Any]]()
    for number, program in enumerate(options.llama_bench, 1):
        for name, make in contenders(program.resolve(), model, options.threads).items():
            peers[name.replace(",", f" {number},") if name in peers else name] = make
    return peers


_held: list[Any] = []  # In a child, its engine.


def _start(make: Callable[[], Any], environment: Mapping[str, str]) -> tuple[int, int, str]:
    os.environ.update(environment)
    before = memory(os.getpid(), "VmRSS")
    _held.append(make())
    return os.getpid(), before, _held[0].description


def _measure(prompt: list[int], new_tokens: int) -> Speeds:
    return _held[0].measure(prompt, new_tokens)


class Apart:
    """`interpreter` is the bytes that Python held before the engine was imported."""

    def __init__(self, make: Callable[[], Any], environment: Mapping[str, str]) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))
        self._process, self.interpreter, self.description = self._pool.submit(_start, make, environment).result()

    def measure(self, prompt: list[int], new_tokens: int) -> Speeds:
        return self._pool.submit(_measure, prompt, new_tokens).result()

    def peak(self) -> int:
        """Resident bytes, with mapped files."""
        return memory(self._process, "VmHWM")

    def close(self) -> None:
        self._pool.shutdown()


@contextmanager
def started(makers: Makers, environment: Mapping[str, str] | None = None) -> Iterator[dict[str, Apart]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(Apart(make, environment or {}))) for name, make in makers.items()}


def take_turns(
    engines: Mapping[str, Apart], prompts: Callable[[int], list[int]], options: argparse.Namespace
) -> Rounds:
    """Time the engines in rounds. `prompts` gives each round's prompt."""

    def contender(engine: Apart) -> Callable[[], Speeds]:
        rounds = count()
        return lambda: engine.measure(prompts(next(rounds)), options.new_tokens)

    return interleave({name: contender(each) for name, each in engines.items()}, options.rounds)
