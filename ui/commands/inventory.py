"""`ingot devices` and `ingot cache`: what this machine has, and what is kept on it."""

import argparse
from pathlib import Path
from typing import Any

from aot.cache import upkeep
from aot.cache.store import artifacts_folder
from ui.commands.common import add_command
from ui.terminal.inventory import free, print_builds, print_devices, remove_entries
from ui.terminal.output import printable


def add_commands(commands: Any) -> None:
    devices = add_command(commands, "devices", _devices)
    cache = commands.add_parser("cache", help="Show or free the space that builds take.")
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    listing, remove, prune = (add_command(actions, name, run) for name, run in _CACHE_ACTIONS.items())
    remove.add_argument(
        "names",
        nargs="+",
        metavar="NAME",
        help="a build or calibration as listed, or a model's path or id for all its own",
    )
    prune.add_argument("--outdated", action="store_true", help="also builds that another version of Ingot made")
    for each in (devices, listing):
        each.add_argument("--json", action="store_true", help="print one JSON object")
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
    for line in remove_entries(artifacts_folder(options.artifacts), options.names):
        print(printable(line))


def _prune(options: argparse.Namespace) -> None:
    """Remove damaged builds, what killed exports left, and the parts that no build uses. Calibrations are kept."""
    artifacts, states = artifacts_folder(options.artifacts), {"damaged", "outdated" if options.outdated else ""}
    doomed = [each for each in upkeep.builds(artifacts) if each.state in states]
    for line in free(artifacts, doomed, upkeep.calibrations(artifacts), with_leftovers=True):
        print(printable(line))


_CACHE_ACTIONS = {"list": _list, "remove": _remove, "prune": _prune}
