"""Plot a real model's decode speed and KL against its sparsity, through compiled builds."""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aot.calibration import passages
from aot.checkpoint.source_model import SourceModel
from aot.methods.sparse import thresholds
from aot.methods.sparse.calibration import calibrate
from aot.methods.sparse.targets import DEFAULT_TARGETS, parse_targets, scale_targets
from aot.model import tensors
from benchmarks.questions import read_questions
from benchmarks.rounds import in_step, ratio
from benchmarks.shapes import scratch_folder
from runtime import Engine, IngotError, Sampling
from runtime.bench.speed import speeds
from runtime.format.builds import export
from runtime.scheduler.speculation.settings import OFF
from runtime.system.errors import report_errors
from runtime.text.template import exchange

LEVELS = (0.25, 0.4, 0.55, 0.7)  # Of `down`. The others keep their usual proportion to it.
FORMATS = {"f16": "none", "int4": "int4"}
_PLAIN = "--calibration=none"
_PASSAGES, _EVERY, _NEW_TOKENS, _ROUNDS = 16, 4, 64, 7
_GREEDY = Sampling(temperature=0)


class Point(NamedTuple):
    sparsity: float
    speed: float
    kl: float


def calibrated(model: str) -> list[Path]:
    """On the model's own text."""
    opened, folder = SourceModel(model), scratch_folder() / "thresholds" / Path(model).name
    files = [folder / f"{level}.json" for level in LEVELS]
    if not all(each.exists() for each in files):
        text = passages.generate(export(model), opened.spec, _PASSAGES, None, None)
        for level, file in zip(LEVELS, files, strict=True):
            targets, weights = (
                scale_targets(parse_targets(DEFAULT_TARGETS), level),
                tensors.CheckpointTensors(opened.spec, opened.checkpoint),
            )
            thresholds.save(calibrate(opened.spec, weights, text, text[:1], targets).rules, targets, file)
    return files


def predictions(engine: Engine, chats: list[tuple[list[int], int]]) -> Tensor:
    """After each token of the replies. A chat is its tokens, and how many of the last are the reply's."""
    logits = [engine.logits(tokens, generated=count)[-count:] for tokens, count in chats]
    return torch.cat([torch.from_numpy(each) for each in logits]).log_softmax(1)


def measure(model: str, questions: list[str]) -> dict[str, list[Point]]:
    options = [[_PLAIN], *([_PLAIN, f"--thresholds={each}"] for each in calibrated(model))]
    builds = {
        name: [export(model, [f"--quantization={fmt}", *each]) for each in options] for name, fmt in FORMATS.items()
    }
    reference = Engine(builds["f16"][0])
    replies = [reference.chat(exchange(each), _GREEDY, max_tokens=_NEW_TOKENS).finish() for each in questions]
    chats = [(each.request.tokens.tolist(), len(each.token_ids)) for each in replies]
    expected, curves = predictions(reference, chats), {name: list[Point]() for name in builds}
    print("| Weights | Sparsity reached | Decode, tokens/s | Ratio (range) | Mean KL | Same likeliest token |")
    print("| --- " * 6 + "|")
    for name, folders in builds.items():
        engines = {str(each): Engine(each) for each in folders}
        asking: dict[str, Any] = {
            "max_tokens": _NEW_TOKENS,
            "ignore_eos": True,
            "reuse_prefix": False,
            "speculation": OFF,
        }
        contenders = {
            key: partial(each.chat, exchange(questions[0]), _GREEDY, **asking) for key, each in engines.items()
        }
        timed = in_step(contenders, _ROUNDS)
        rates = {key: [speeds(reply)[1] for reply in each] for key, each in timed.items()}
        for key, engine in engines.items():
            actual, reached, dense = predictions(engine, chats), timed[key][0].sparsity, rates[str(folders[0])]
            kl = float((expected.exp() * (expected - actual)).sum(1).mean())
            speed = median(ours / theirs for ours, theirs in zip(rates[key], dense, strict=True))
            curves[name].append(point := Point(reached.overall if reached else 0, speed, kl))
            cells = [name, f"{point.sparsity:.0%}", f"{median(rates[key]):.1f}", ratio(rates[key], dense), f"{kl:.3f}"]
            print(
                "|", " | ".join(cells), f"| {(actual.argmax(1) == expected.argmax(1)).float().mean():.0%} |", flush=True
            )
    return curves


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    speed, quality = panels = figure.subplots(1, 2)
    for (name, points), style in zip(curves.items(), ["s-", "o-"], strict=True):
        shares = [100 * each.sparsity for each in points]
        speed.plot(shares, [each.speed for each in points], style, label=name, markersize=4)
        quality.plot(shares, [each.kl for each in points], style, markersize=4)
    speed.axhline(1, color="silver", zorder=0)
    speed.set(title="Decode speed, over the dense build's")
    speed.legend(frameon=False)
    quality.set(title="Mean KL from the dense f16 build", ylim=(0, None))
    for panel in panels:
        panel.set(xlabel="Feed-forward weights skipped, %")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparsity_curve", description=__doc__)
    parser.add_argument("questions", type=Path, help="MT-Bench's question.jsonl")
    parser.add_argument("--model", default="smollm2_360m", help="default: %(default)s")
    parser.add_argument("--plot", type=Path, help="a picture to write; needs matplotlib")
    options = parser.parse_args()
    with report_errors():
        if options.plot and not find_spec("matplotlib"):
            raise IngotError("--plot needs matplotlib. Run `pip install matplotlib`.")
        curves = measure(options.model, read_questions(options.questions)[::_EVERY])
        if options.plot:
            plot(curves, options.plot)


if __name__ == "__main__":
    main()
