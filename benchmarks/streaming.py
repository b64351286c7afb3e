"""Stream a long text through a small window: does the cost stay flat, and the model as good as on a fresh window?"""

import argparse
import os
import sys
import time
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.memory import memory
from runtime import Engine, IngotError
from runtime.format.builds import export
from runtime.scheduler.kv_cache import CachedSequence
from runtime.system.errors import report_errors
from runtime.system.files import read_text

STRETCHES = 100
SCORED = 64  # Tokens in a stretch.
TIMED = 24  # Tokens before each stretch that are decoded one at a time.
BINS = 10


@dataclass(frozen=True)
class Sample:
    position: int
    megabytes: float
    seconds: float  # Of a decode step.
    young_seconds: float  # Of a step that fills a window from which nothing was ever evicted.
    loss: float
    loss_without_sinks: float
    loss_afresh: float


def _loss(logits: NDArray[np.float32], following: list[int]) -> float:
    shifted = logits - logits.max(1, keepdims=True)
    return float(np.mean(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(following)), following]))


def measure(build: Path, tokens: list[int], window: int) -> list[Sample]:
    """All but the last token go through both streams."""
    scheduler, plain = Engine(build, window=window).scheduler, Engine(build).scheduler
    stream, control, young = scheduler.new_sequence(), scheduler.new_sequence(), scheduler.new_sequence()
    control.sinks = 0
    scheduler.prefill(young, tokens[:window], num_logits=0)

    def step(sequence: CachedSequence) -> float:
        began, at = time.perf_counter(), len(sequence.tokens)
        scheduler.prefill(sequence, tokens[at : at + 1], num_logits=1)
        return time.perf_counter() - began

    samples = []
    for end in np.linspace(0, len(tokens) - 1, STRETCHES + 1, dtype=int)[1:].tolist():
        start, following = end - SCORED, tokens[end - SCORED + 1 : end + 1]
        scheduler.prefill(stream, tokens[len(stream.tokens) : start - TIMED], num_logits=0)
        times = []
        for _ in range(TIMED):
            young.truncate(window - 1)
            times.append((step(stream), step(young)))
        losses = [
            _loss(scheduler.prefill(each, tokens[len(each.tokens) : end], SCORED), following)
            for each in (stream, control)
        ]
        # The first scored token has a whole window behind it and the later ones more, which favours this peer.
        fresh = plain.new_sequence()
        losses.append(_loss(plain.prefill(fresh, tokens[start + 1 - window : end], SCORED), following))
        plain.free(fresh)
        samples.append(Sample(end, memory(os.getpid(), "RssAnon") / 2**20, *np.median(times, 0).tolist(), *losses))
        print(samples[-1], file=sys.stderr)
    return samples


def report(samples: list[Sample], plot: Path | None) -> None:
    positions, megabytes, seconds, young, *losses = np.array(list(map(astuple, samples))).T.reshape(7, BINS, -1)
    names = ["4 sinks", "no sinks", "window read afresh"]
    for name, each in zip(names, losses, strict=True):
        print(
            f"perplexity, {name}: {np.exp(each.mean()):.2f} ({np.exp(each.mean() - losses[-1].mean()):.3f} of afresh)"
        )
    cost = np.median(seconds / young, 1)
    print(f"private memory: {megabytes.min():.0f} to {megabytes.max():.0f} MB")
    print(f"time per token over a young window's, by tenth: {cost.min():.3f} to {cost.max():.3f}")
    print(f"milliseconds per token, by tenth: {np.round(np.median(seconds, 1) * 1000, 1).tolist()}")
    if not plot:
        return
    from matplotlib.figure import Figure

    figure, ends = Figure(figsize=(11, 3.2), layout="constrained"), positions[:, -1] / 1000
    quality, speed, size = panels = figure.subplots(1, 3)
    for name, each, style in zip(names, losses, ["o-", "s-", "k--"], strict=True):
        quality.plot(ends, np.exp(each.mean(1)), style, label=name, markersize=4)
    quality.set(title="Perplexity", ylim=(0, None))
    quality.legend(frameon=False, loc="lower right")
    speed.plot(positions.ravel() / 1000, (seconds / young).ravel(), ".", color="silver")
    speed.plot(ends, cost, "o-", markersize=4)
    speed.set(title="Time per token, over a young window's", ylim=(0, 1.5))
    size.plot(positions.ravel() / 1000, megabytes.ravel())
    size.set(title="Private memory, MB", ylim=(0, megabytes.max() * 1.5))
    for panel in panels:
        panel.set(xlabel="Thousands of tokens read", xlim=(0, None))
    figure.savefig(plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, such as WikiText-2's validation split")
    parser.add_argument("--model", default="smollm2_135m", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--window", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="needs matplotlib")
    options = parser.parse_args()
    with report_errors():
        if options.tokens < (least := STRETCHES * (options.window + SCORED + TIMED)):
            raise IngotError(f"Every stretch must follow a full window. Give --tokens {least} or more.")
        text, build = read_text(options.text), export(options.model, ["--quantization=int4", "--calibration=none"])
        prompts = Engine(build, window=options.window).prompts  # Without a window, it would refuse so long a text.
        if len(tokens := prompts.text(text, add_special=True)) <= options.tokens:
            raise IngotError(f"The text has {len(tokens)} tokens. Give one with more than {options.tokens}.")
        report(measure(build, tokens[: options.tokens + 1], options.window), options.plot)


if __name__ == "__main__":
    main()
