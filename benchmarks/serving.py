"""Time `ingot serve` over HTTP: several streams against one, and a repeated prefix against a new one."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.rounds import Speeds, interleave, ratio
from benchmarks.shapes import SHAPES, random_build
from runtime import IngotError
from runtime.system.errors import report_errors

PROMPT_TOKENS, NEW_TOKENS, PREFIX_TOKENS, QUESTION_TOKENS = 16, 64, 1000, 16


def read_counter(port: int, name: str) -> list[float]:
    """Return one of /metrics' totals, for each replica."""
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return [float(each) for each in re.findall(rf"^ingot_{name}_total\S* (\S+)$", text, re.MULTILINE)]


class Client:
    def __init__(self, model: str, port: int, vocabulary: int, server: int) -> None:
        self.server = server  # Its process id.
        self._model, self._port, self._vocabulary, self._random = model, port, vocabulary, np.random.default_rng(0)

    def new_prompt(self, length: int) -> list[int]:
        return self._random.integers(self._vocabulary, size=length).tolist()

    def stream(self, prompt: list[int], count: int) -> list[tuple[float, str]]:
        """Return when each greedy token arrived, and its text."""
        with self._request(prompt, count, stream=True) as response:
            events = [(time.perf_counter(), line[6:]) for line in response if line[:7] == b"data: {"]
        if len(events) != count:
            raise IngotError(f"The server sent {len(events)} tokens, not {count}.")
        return [(arrived, json.loads(event)["choices"][0]["text"]) for arrived, event in events]

    def cached_tokens(self, prompt: list[int], count: int) -> int:
        with self._request(prompt, count, stream=False) as response:
            return json.load(response)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def counter(self, name: str) -> list[float]:
        return read_counter(self._port, name)

    @contextmanager
    def _request(self, prompt: list[int], count: int, stream: bool) -> Iterator[HTTPResponse]:
        fields = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": stream}
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps({"model": self._model, **fields}))
            yield connection.getresponse()

    def measure(self, prompts: list[list[int]], count: int) -> tuple[Speeds, list[str]]:
        """Return the speeds over all the streams, and their texts. Decode is timed while all of them generate."""
        began = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            streams = list(pool.map(partial(self.stream, count=count), prompts))
        prefilled, ended = max(each[0][0] for each in streams), min(each[-1][0] for each in streams)
        decoded = sum(prefilled < arrived <= ended for each in streams for arrived, _ in each)
        speeds = sum(map(len, prompts)) / (prefilled - began), decoded / (ended - prefilled)
        return speeds, ["".join(text for _, text in each) for each in streams]


@contextmanager
def started(build: Path, *options: str) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """Start `ingot serve`, and yield it with its port."""
    command = [sys.executable, "-m", "ui.cli", "serve", str(build), "--port=0", *options]
    keyless = {name: value for name, value in os.environ.items() if name != "INGOT_API_KEY"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=keyless) as server:
        try:
            if not (port := re.search(r":(\d+)/v1", server.stdout.readline() if server.stdout else "")):
                raise IngotError("`ingot serve` did not start. Its own message is above.")
            yield server, int(port[1])
        finally:
            server.terminate()


@contextmanager
def served(build: Path, shape: str, threads: int, *options: str) -> Iterator[Client]:
    """Serve without speculation, since random weights repeat themselves, which is no measure of batching."""
    with started(build, f"--threads={threads}", *options, "--speculate=off") as (server, port):
        yield Client(str(build), port, SHAPES[shape]["vocab_size"], server.pid)


def compare_streams(client: Client, options: argparse.Namespace) -> None:
    def ours(streams: int) -> Speeds:
        return client.measure([client.new_prompt(PROMPT_TOKENS) for _ in range(streams)], NEW_TOKENS)[0]

    runtimes: dict[str, Callable[[int], Speeds]] = {"Ingot": ours}
    if options.peer:
        from benchmarks.peers.llama import BatchedLlama
        from benchmarks.peers.models import random_model

        for flash in ("on", "off"):
            peer = BatchedLlama(random_model(options.shape), options.threads, options.streams, flash == "on")
            name = f"llama.cpp, flash attention {flash}"
            runtimes[name] = partial(peer.measure, client.new_prompt(PROMPT_TOKENS), NEW_TOKENS)
    counts = (1, options.streams)
    contenders = {f"{name} x{count}": partial(run, count) for name, run in runtimes.items() for count in counts}
    speeds = {name: [decode for _, decode in each] for name, each in interleave(contenders, options.rounds).items()}
    for name in runtimes:
        one, many = (speeds[f"{name} x{count}"] for count in counts)
        print(
            f"{name}: {median(one):.1f} tokens/s alone, {median(many):.1f} in {counts[1]} streams: {ratio(many, one)}"
        )
        if name != "Ingot":
            print(f"  Ingot over this, in {counts[1]} streams: {ratio(speeds[f'Ingot x{counts[1]}'], many)}")


def compare_prefixes(client: Client, rounds: int) -> None:
    """Each round prefills a new prefix with a question. It then asks another question, and the first one again."""
    waits: dict[str, list[float]] = {"new prefix": [], "another question": [], "same question": []}
    for _ in range(rounds):
        prefix, texts = client.new_prompt(PREFIX_TOKENS), []
        first, second = (prefix + client.new_prompt(QUESTION_TOKENS) for _ in range(2))
        for seconds, prompt in zip(waits.values(), (first, second, first), strict=True):
            (prefill, _), (text,) = client.measure([prompt], 16)
            seconds.append(len(prompt) / prefill)
            texts.append(text)
        if texts[0] != texts[2]:
            raise IngotError("A cached prefix changed the answer.")
    for name, seconds in waits.items():
        print(f"{name}: first token after {median(seconds):.3f} s; speed-up {ratio(waits['new prefix'], seconds)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.1b", help="default: %(default)s")
    parser.add_argument(
        "--peer", action="store_true", help="also time llama.cpp's batches, as `make bench` installs it"
    )
    for name, default in {"streams": 8, "threads": 2, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with report_errors(), served(random_build(options.shape), options.shape, options.threads) as client:
        compare_streams(client, options)
        compare_prefixes(client, options.rounds)


if __name__ == "__main__":
    main()
