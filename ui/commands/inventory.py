"""`ingot devices` and `ingot cache`: what this machine has, and what is kept on it."""

import argparse
from pathlib import Path
from typing import Any

from aot.cache import pulled, upkeep
from aot.cache.store import artifacts_folder
from ui.commands.common import add_command
from ui.terminal.inventory import free, print_builds, print_devices, remove_entries
from ui.terminal.output import show


def add_commands(commands: Any) -> None:
    add_command(commands, "devices", _devices, has_json=True)
    cache = commands.add_parser("cache", help="Show or free the space that builds take.")
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    listing = add_command(actions, "list", _list, has_json=True)
    remove = add_command(actions, "remove", _remove)
    help_text = "a build or calibration as listed, or a model's path or id for all its own"
    remove.add_argument("names", nargs="+", metavar="NAME", help=help_text)
    prune = add_command(actions, "prune", _prune)
    prune.add_argument(
        "--outdated", action="store_true", help="also builds that another version of Ingot made, unless pulled"
    )
    for each in (cache, listing, remove, prune):
        default = None if each is cache else argparse.SUPPRESS
        each.add_argument("--artifacts", type=Path, metavar="DIR", default=default, help="also INGOT_ARTIFACTS")


def _devices(options: argparse.Namespace) -> None:
    """List the devices that builds can run on."""
    print_devices(options.json)


def _list(options: argparse.Namespace) -> None:
    """List the cached builds and calibrations, and their sizes."""
    print_builds(artifacts_folder(options.artifacts), options.json)


def _remove(options: argparse.Namespace) -> None:
    """Remove builds or calibrations, or all those of a model."""
    show("\n".join(remove_entries(artifacts_folder(options.artifacts), options.names)))


def _prune(options: argparse.Namespace) -> None:
    """Remove damaged builds, what killed exports left, and the parts that no build uses. Calibrations are kept."""
    artifacts = artifacts_folder(options.artifacts)
    states = ("damaged", "outdated") if options.outdated else ("damaged",)
    named = pulled.builds(artifacts)  # Their names would go with them.
    selected = [each for each in upkeep.builds(artifacts) if each.state in states]
    selected = [each for each in selected if each.state == "damaged" or each.name not in named]
    show("\n".join(free(artifacts, selected, upkeep.calibrations(artifacts), with_leftovers=True)))
