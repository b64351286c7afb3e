"""`ingot calibrate`, and what `ingot experts calibrate` shares with it."""

from __future__ import annotations

import argparse
import json
import math
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aot.methods.sparse import thresholds
from aot.methods.sparse.targets import DEFAULT_TARGETS, METHODS, format_targets, parse_targets
from runtime import IngotError
from runtime.format.builds import whole_number
from runtime.format.manifest import THRESHOLDS_FILE, rules_file
from runtime.format.sparsity import KINDS
from runtime.system.files import user_path
from ui.commands import common
from ui.terminal.output import show

if TYPE_CHECKING:
    from aot.calibration.passages import Passage
    from aot.model.reference import Tensors

USUAL_PASSAGES, MAX_PASSAGES = 32, 256


def add_commands(commands: Any) -> None:
    parser = common.add_command(commands, "calibrate", _calibrate, has_json=True)
    add_options(parser, THRESHOLDS_FILE)
    add = parser.add_argument
    help_text = f"triples of {'|'.join(KINDS)}, {'|'.join(METHODS)} and a share (default: %(default)s)"
    add("--sparsity", default=DEFAULT_TARGETS, metavar="TARGETS", help=help_text)
    add("--max-kl", type=common.positive_number, metavar="X", help="scale --sparsity as high as this mean KL allows")


def add_options(parser: argparse.ArgumentParser, output: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=common.CHECKPOINT_HELP)
    add("-o", "--output", type=Path, default=output, metavar="FILE", help="default: %(default)s")
    help_text = "plain text, or token ids as .npy; with auto the model writes its own (default: %(default)s)"
    add("--calibration", default="auto", metavar="FILE|auto", help=help_text)
    help_text = "of up to 256 tokens each (default: %(default)s)"
    add("--passages", type=whole_number(1, MAX_PASSAGES), default=USUAL_PASSAGES, metavar="N", help=help_text)
    add("--random-weights", action="store_true", help="for benchmarks: those of such an export, on random tokens")
    common.add_writer_options(parser)
    add("--force", action="store_true", help="replace a file that is there")


def checked_output(options: argparse.Namespace, usual_name: str) -> Path:
    """Return the output's path. A bad one is refused now, before the long work."""
    path = rules_file(user_path(options.output).resolve(), usual_name)
    if path.exists() and not (options.force and path.is_file()):
        raise IngotError(f"{path} is there already. Give --force to replace a file, or -o for another place.")
    nearest = next(each for each in path.parents if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise IngotError(f"Cannot write in {nearest}. Give -o another place.")
    return path


class CalibrationInputs:
    """The model and the text that a calibration works on."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._text = None if options.calibration == "auto" else user_path(options.calibration)
        if self._text and not self._text.is_file():
            raise IngotError(f"There is no file {self._text}. Give --calibration a text file, or auto.")
        from aot.checkpoint.source_model import SourceModel

        common.limit_torch(options)
        self.model = SourceModel(options.model)
        self.fields: dict[str, Any] = {}  # For a JSON report. `read` sets them.

    def read(self) -> tuple[Tensors, list[Passage], list[Passage]]:
        """Return the weights, the passages to calibrate on, and those to evaluate on."""
        from aot.calibration.passages import MAX_HELD_OUT, split_held_out
        from aot.model import tensors

        options, spec = self._options, self.model.spec
        spare = min(MAX_HELD_OUT, math.ceil(options.passages / 4))
        passages, held_out = split_held_out(self._passages(options.passages + spare), options.passages)
        evaluated = held_out or passages[:spare]
        self.fields = {
            "held_out": bool(held_out),
            "calibration_tokens": sum(len(each.tokens) for each in passages),
            "judged_tokens": sum(len(each.tokens) - each.prompt_length for each in evaluated),
            "random_weights": options.random_weights,
        }
        if options.random_weights:
            return tensors.RandomTensors(spec, options.quantization), passages, evaluated
        return tensors.CheckpointTensors(spec, self.model.checkpoint), passages, evaluated

    def heading(self, subject: str) -> str:
        fields = self.fields
        warning = ", with RANDOM WEIGHTS: for benchmarks only" if self._options.random_weights else ""
        evaluated = "held-out tokens" if fields["held_out"] else "of them, as none were to spare"
        calibrated = f"Calibrated {subject} on {fields['calibration_tokens']:,} tokens{warning}."
        return f"{calibrated}\nOn {fields['judged_tokens']:,} {evaluated}:"

    def _passages(self, count: int) -> list[Passage]:
        from aot.calibration import passages

        options, model = self._options, self.model
        if self._text:
            return passages.from_file(self._text, model.folder, model.spec, count)
        if options.random_weights:
            return passages.at_random(model.spec, count)
        folder, device, _ = common.writer_build(options)
        return passages.generate(folder, model.spec, count, device, options.threads)


def _calibrate(options: argparse.Namespace) -> None:
    """Find thresholds below which a model skips activations, and so decodes faster."""
    targets = parse_targets(options.sparsity)
    output = checked_output(options, THRESHOLDS_FILE)
    inputs = CalibrationInputs(options)
    from aot.methods.sparse.calibration import calibrate, search_within_kl

    attempt = partial(calibrate, inputs.model.spec, *inputs.read())
    outcome = search_within_kl(options.max_kl, targets, attempt) if options.max_kl else attempt(targets)
    thresholds.save(outcome.rules, outcome.targets, output)
    if options.json:
        fields = {"file": str(output), "targets": format_targets(outcome.targets), "sparsity": asdict(outcome.reached)}
        print(json.dumps({**fields, "kl": outcome.kl, "top_1_agreement": outcome.agreement, **inputs.fields}))
        return
    print(f"{inputs.heading(format_targets(outcome.targets))}\n  sparsity reached: {outcome.reached}")
    print(f"  mean KL from the dense model: {outcome.kl:.3g}\n  the same likeliest token: {outcome.agreement:.1%}")
    show(f"Use it with --thresholds.\n{output}")
