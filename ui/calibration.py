"""`ingot calibrate`."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aot.sparse import thresholds
from aot.sparse.targets import METHODS, USUAL, parse_targets, spelled
from runtime import IngotError
from runtime.builds import whole_number
from runtime.manifest import THRESHOLDS_FILE, thresholds_file
from runtime.sparsity import KINDS
from ui import writer
from ui.inventory import add_command, positive_number
from ui.terminal import printable

if TYPE_CHECKING:
    from aot.origin import Opened
    from aot.sparse.calibration import Outcome, Passage

USUAL_PASSAGES, MOST_PASSAGES = 32, 256


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "calibrate", _calibrate)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a row of model_map.yaml, a Hugging Face id, or a checkpoint's folder")
    add("-o", "--output", type=Path, default=THRESHOLDS_FILE, metavar="FILE", help="default: %(default)s")
    meaning = f"triples of {'|'.join(KINDS)}, {'|'.join(METHODS)} and a share (default: %(default)s)"
    add("--sparsity", default=USUAL, metavar="TARGETS", help=meaning)
    add("--max-kl", type=positive_number, metavar="X", help="scale --sparsity as high as this mean KL allows")
    meaning = "plain text, or token ids as .npy; with auto the model writes its own (default: %(default)s)"
    add("--calibration", default="auto", metavar="FILE|auto", help=meaning)
    meaning = "of up to 256 tokens each (default: %(default)s)"
    add("--passages", type=whole_number(1, MOST_PASSAGES), default=USUAL_PASSAGES, metavar="N", help=meaning)
    add(
        "--random-weights",
        action="store_true",
        help="for benchmarks: those of such an export, on random tokens",
    )
    writer.add_options(parser)
    add("--force", action="store_true", help="replace a file that is there")
    add("--json", action="store_true", help="print one JSON object")


def _calibrate(options: argparse.Namespace) -> None:
    """Find thresholds below which a model skips activations, and so decodes faster."""
    targets, output = parse_targets(options.sparsity), _checked_place(options.output, options.force)
    text = None if options.calibration == "auto" else Path(options.calibration).expanduser()
    if text and not text.is_file():
        raise IngotError(f"There is no file {text}. Give --calibration a text file, or auto.")
    from aot import tensors
    from aot.origin import Opened
    from aot.sparse.calibration import calibrate, within
    from aot.sparse.passages import JUDGED, divide

    writer.limit_torch(options)
    model, spare = Opened(options.model), min(JUDGED, -(-options.passages // 4))
    passages, held_out = divide(_passages(options, model, text, options.passages + spare), options.passages)
    if options.random_weights:
        weights: tensors.Random | tensors.Stored = tensors.Random(model.config, options.quantization)
    else:
        weights = tensors.Stored(model.config, model.checkpoint)
    attempt = partial(calibrate, model.config, weights, passages, judged := held_out or passages[:spare])
    outcome = within(options.max_kl, targets, attempt) if options.max_kl else attempt(targets)
    thresholds.save(outcome.rules, outcome.targets, output)
    counts = {
        "calibration_tokens": sum(len(each.tokens) for each in passages),
        "judged_tokens": sum(len(each.tokens) - each.prompt_length for each in judged),
    }
    _report(outcome, counts, bool(held_out), output, options)


def _checked_place(given: Path, force: bool) -> Path:
    """Before the long work."""
    path = thresholds_file(given.expanduser().resolve())
    if path.exists() and not (force and path.is_file()):
        raise IngotError(f"{path} is there already. Give --force to replace a file, or -o for another place.")
    nearest = next(each for each in path.parents if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise IngotError(f"Cannot write in {nearest}. Give -o another place.")
    return path


def _passages(options: argparse.Namespace, model: Opened, text: Path | None, count: int) -> list[Passage]:
    from aot.sparse import passages

    if text:
        return passages.from_file(text, model.folder, model.config, count)
    if options.random_weights:
        return passages.at_random(model.config, count)
    return passages.written(writer.build(options), model.config, count, options.device, options.threads)


def _report(
    outcome: Outcome, counts: dict[str, int], is_held_out: bool, path: Path, options: argparse.Namespace
) -> None:
    if options.json:
        fields = {"file": str(path), "targets": spelled(outcome.targets), "sparsity": asdict(outcome.reached)}
        judgement = {"kl": outcome.kl, "top_1_agreement": outcome.agreement, "held_out": is_held_out}
        print(json.dumps({**fields, **judgement, **counts, "random_weights": options.random_weights}))
        return
    warning = ", with RANDOM WEIGHTS: for benchmarks only" * options.random_weights
    print(f"Calibrated {spelled(outcome.targets)} on {counts['calibration_tokens']:,} tokens{warning}.")
    print(f"On {counts['judged_tokens']:,} {'held-out tokens' if is_held_out else 'of them, as none were to spare'}:")
    print(f"  sparsity reached: {outcome.reached}")
    print(f"  mean KL from the dense model: {outcome.kl:.3g}\n  the same likeliest token: {outcome.agreement:.1%}")
    print(f"Use it with --thresholds.\n{printable(str(path))}")
