"""`ingot experts`."""

import argparse
import json
import sys
from typing import Any

from aot.methods.experts import picture, pruning
from runtime import IngotError
from runtime.format.builds import add_export_options, export, flags, is_build, whole_number
from runtime.format.manifest import ALLOCATION_FILE, PICTURE_FILE, PRUNING_FILE, Manifest
from runtime.system.files import read_json, user_path
from ui.commands import calibration
from ui.commands.common import add_command, export_options
from ui.terminal.output import printable


def add_commands(commands: Any) -> None:
    meaning = "Show a Mixtral's bit widths, or find when it can skip an expert."
    actions = commands.add_parser("experts", help=meaning, description=meaning).add_subparsers(
        required=True, metavar="ACTION"
    )
    show = add_command(actions, "show", _show)
    show.add_argument("model", metavar="MODEL", help="a build's folder, or a model to build with the export options")
    show.set_defaults(export_options=add_export_options(show))

    parser = add_command(actions, "calibrate", _calibrate)
    calibration.add_options(parser, PRUNING_FILE)
    add = parser.add_argument
    meaning = "of tokens whose second expert weighs too little to run (default: %(default)s, the median)"
    add("--share", type=_share, default=0.5, metavar="X", help=meaning)
    meaning = "the share of tokens, those with the largest inputs, that keep every expert (default: %(default)s)"
    add("--protect", type=_share, default=0.02, metavar="X", help=meaning)
    add(
        "--layers",
        type=whole_number(1, 4096),
        metavar="N",
        help="prune only the N that it changes least (default: all)",
    )


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.5")


def _show(options: argparse.Namespace) -> None:
    """Show how many bits each expert has, and where a picture of that is."""
    chosen = export_options(options)
    folder = user_path(options.model) if is_build(options.model) else export(options.model, flags(chosen))
    (manifest := Manifest.load(folder)).verify(folder)
    if ALLOCATION_FILE not in manifest.files:
        raise IngotError(f"{manifest.label} has no width for each expert. Export a Mixtral with --expert-bits.")
    print(printable(picture.as_text(read_json(folder / ALLOCATION_FILE)["bits"], sys.stdout.isatty())))
    print(printable(str(folder / PICTURE_FILE)))


def _calibrate(options: argparse.Namespace) -> None:
    """Find, for each layer, when a token's second expert weighs too little to run."""
    output, sample = calibration.checked_place(options, PRUNING_FILE), calibration.Sample(options)
    pruning.check_prunable(config := sample.model.config, options.model)
    if (layers := options.layers or config.num_hidden_layers) > config.num_hidden_layers:
        raise IngotError(
            f"--layers is {layers}, but {options.model} has {config.num_hidden_layers}. Give at most that."
        )

    from aot.methods.experts.calibration import calibrate

    outcome = calibrate(config, *sample.read(), options.share, options.protect, layers)
    pruning.save(outcome.rules, output)
    if options.json:
        judgement = {"experts_skipped": outcome.skipped, "kl": outcome.kl, "top_1_agreement": outcome.agreement}
        print(json.dumps({"file": str(output), **judgement, **sample.fields}))
        return
    print(sample.heading(f"{layers} of {config.num_hidden_layers} layers"))
    print(f"  experts skipped: {outcome.skipped:.1%}")
    print(f"  mean KL from the whole model: {outcome.kl:.3g}\n  the same likeliest token: {outcome.agreement:.1%}")
    print(f"Use it with --prune-experts.\n{printable(str(output))}")
