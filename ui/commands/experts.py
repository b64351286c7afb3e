"""`ingot experts`: shows the experts' bit widths, and calibrates their pruning."""

import argparse
import json
import sys
from contextlib import suppress
from typing import Any

from aot.methods.experts import picture, pruning
from runtime import IngotError
from runtime.format.builds import add_export_options, export, flags, is_build, whole_number
from runtime.format.manifest import ALLOCATION_FILE, PICTURE_FILE, PRUNING_FILE, Manifest
from runtime.system.files import read_json, user_path
from ui.commands import calibration
from ui.commands.common import add_command, add_command_group, export_options
from ui.terminal.output import show


def add_commands(commands: Any) -> None:
    actions = add_command_group(commands, "experts", "Show the experts' bit widths, or find when one can be skipped.")
    parser = add_command(actions, "show", _show)
    parser.add_argument("model", metavar="MODEL", help="a build's folder, or a model to build with the export options")
    parser.set_defaults(export_options=add_export_options(parser))

    parser = add_command(actions, "calibrate", _calibrate, has_json=True)
    calibration.add_options(parser, PRUNING_FILE)
    add = parser.add_argument
    help_text = "of tokens whose second expert weighs too little to run (default: %(default)s, the median)"
    add("--share", type=_share, default=0.5, metavar="X", help=help_text)
    help_text = "the share of tokens, those with the largest inputs, that keep every expert (default: %(default)s)"
    add("--protect", type=_share, default=0.02, metavar="X", help=help_text)
    help_text = "prune only the N that it changes least (default: all)"
    add("--layers", type=whole_number(1, 4096), metavar="N", help=help_text)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.5")


def _show(options: argparse.Namespace) -> None:
    """Show how many bits each expert has, and where a picture of that is."""
    chosen = export_options(options)
    folder = user_path(options.model) if is_build(options.model) else export(options.model, flags(chosen))
    manifest = Manifest.load(folder)
    manifest.verify(folder)
    if ALLOCATION_FILE not in manifest.files:
        raise IngotError(
            f"{manifest.label} has no width for each expert. Export a model that has experts, with --expert-bits."
        )
    show(picture.as_text(read_json(folder / ALLOCATION_FILE)["bits"], sys.stdout.isatty()))
    show(folder / PICTURE_FILE)


def _calibrate(options: argparse.Namespace) -> None:
    """Find, for each layer, when a token's second expert weighs too little to run."""
    output = calibration.checked_output(options, PRUNING_FILE)
    inputs = calibration.CalibrationInputs(options)
    spec = inputs.model.spec
    pruning.check_prunable(spec, options.model)
    total = len(spec.layers)
    layers = options.layers or total
    if layers > total:
        raise IngotError(f"--layers is {layers}, but {options.model} has {total}. Give at most that.")
    from aot.methods.experts.calibration import calibrate

    outcome = calibrate(spec, *inputs.read(), options.share, options.protect, layers)
    pruning.save(outcome.rules, output)
    if options.json:
        quality = {"experts_skipped": outcome.skipped, "kl": outcome.kl, "top_1_agreement": outcome.agreement}
        print(json.dumps({"file": str(output), **quality, **inputs.fields}))
        return
    print(inputs.heading(f"{layers} of {total} layers"))
    print(f"  experts skipped: {outcome.skipped:.1%}")
    print(f"  mean KL from the whole model: {outcome.kl:.3g}\n  the same likeliest token: {outcome.agreement:.1%}")
    show(f"Use it with --prune-experts.\n{output}")
