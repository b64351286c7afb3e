"""Time two one-core replicas against one, and against a server without Ray. Needs Linux and two cores."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.memory import memory
from benchmarks.rounds import in_turn, ratio
from benchmarks.serving import Client, served
from benchmarks.shapes import SHAPES, random_build
from runtime import IngotError
from runtime.system.errors import report_errors

TOKENS, TURNS = 64, 4  # Of a prompt and of a reply; and of a conversation.
BURST_TOKENS, BURST_REPLY = 512, 4
TWO = "2 replicas"
CONTENDERS = {  # Threads, and further options.
    TWO: (1, ["--replicas=2"]),
    "1 replica": (1, ["--replicas=1"]),
    "no Ray, 1 thread": (1, []),
    "no Ray, 2 threads": (2, []),
}


@dataclass(frozen=True)
class Result:
    start_seconds: float
    speed: float  # Tokens generated in a second, from the first request to the last token.
    private_mb: float
    texts: list[str]


def measure(build: Path, shape: str, name: str, streams: int) -> Result:
    """Measure on a new server, since an idle Ray takes some of the others' time."""
    began = time.perf_counter()
    with served(build, shape, CONTENDERS[name][0], *CONTENDERS[name][1]) as client, ThreadPoolExecutor(streams) as pool:
        start_seconds = time.perf_counter() - began
        list(pool.map(lambda each: client.stream(each, 4), [client.new_prompt(8) for _ in range(4)]))
        prompts, began = [client.new_prompt(TOKENS) for _ in range(streams)], time.perf_counter()
        answers = list(pool.map(lambda each: client.stream(each, TOKENS), prompts))
        speed = streams * TOKENS / (time.perf_counter() - began)
        texts = ["".join(text for _, text in each) for each in answers]
        return Result(start_seconds, speed, memory(client.server, "RssAnon") / 1e6, texts)


def follow_ups(client: Client, streams: int) -> list[bool]:
    """Return whether each follow-up found all of the turn before it in the cache."""

    def converse(turns: list[list[int]]) -> list[bool]:
        prompt, found = list[int](), []
        for turn in turns:
            found.append(client.cached_tokens(prompt + turn, 8) >= len(prompt))
            prompt += turn
        return found[1:]

    conversations = [[client.new_prompt(32) for _ in range(TURNS)] for _ in range(3 * streams)]
    with ThreadPoolExecutor(streams) as pool:
        return [each for found in pool.map(converse, conversations) for each in found]


def burst(build: Path, shape: str, replicas: int, streams: int) -> tuple[float, list[int]]:
    """Send long prompts at once to a server that has just started. Return the seconds, and each replica's prompts."""
    with served(build, shape, 1, f"--replicas={replicas}") as client, ThreadPoolExecutor(streams) as pool:
        prompts, began = [client.new_prompt(BURST_TOKENS) for _ in range(streams)], time.perf_counter()
        list(pool.map(lambda each: client.stream(each, BURST_REPLY), prompts))
        seconds = time.perf_counter() - began
        return seconds, sorted(round(each / BURST_TOKENS) for each in client.counter("prompt_tokens"))


def compare_bursts(build: Path, options: argparse.Namespace) -> None:
    print("| Round | One replica, s | Two, s | Ratio | Prompts on each |\n| --- | --- | --- | --- | --- |")
    for number in range(options.rounds):
        found = {name: burst(build, options.shape, int(name), options.streams) for name in in_turn(["1", "2"], number)}
        (one, _), (two, shares) = found["1"], found["2"]
        print(f"| {number + 1} | {one:.1f} | {two:.1f} | {one / two:.2f} | {', '.join(map(str, shares))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.1b", help="default: %(default)s")
    for name, default in {"streams": 16, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--burst", action="store_true", help="instead, send long prompts just after the start")
    options = parser.parse_args()
    with report_errors():
        if options.burst:
            return compare_bursts(random_build(options.shape), options)
        build, results = random_build(options.shape), {name: list[Result]() for name in CONTENDERS}
        for number in range(options.rounds):
            for name in in_turn(list(CONTENDERS), number):
                results[name].append(measure(build, options.shape, name, options.streams))
        if any(each.texts != results[TWO][0].texts for rounds in results.values() for each in rounds):
            raise IngotError("The greedy answers differ between servers.")
        print(f"| Server | Tokens/s | {TWO} over it | Start, s | Private MB |\n| --- | --- | --- | --- | --- |")
        for name, rounds in results.items():
            speeds = [each.speed for each in rounds]
            start, size = median(each.start_seconds for each in rounds), median(each.private_mb for each in rounds)
            gain = ratio([each.speed for each in results[TWO]], speeds)
            print(f"| {name} | {median(speeds):.1f} | {gain} | {start:.0f} | {size:,.0f} |")
        with served(build, options.shape, 1, "--replicas=2") as client:
            found = follow_ups(client, options.streams)
        print(f"Every greedy answer was the same. {sum(found)} of {len(found)} follow-ups found their prefix.")


if __name__ == "__main__":
    main()
