"""`ingot devices` and `ingot cache`: what this machine has, and what is kept on it."""

import argparse
import json
from pathlib import Path
from typing import Any

from aot import upkeep
from aot.backends import choose_target
from aot.progress import readable_size
from aot.store import artifacts_folder
from runtime import hardware
from ui.commands import add_command, print_table
from ui.terminal import printable


def add_commands(commands: Any) -> None:
    devices = add_command(commands, "devices", _devices)
    cache = commands.add_parser("cache", help="Show or free the space that builds take.")
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    listing, remove, prune = (add_command(actions, name, run) for name, run in _CACHE_ACTIONS.items())
    remove.add_argument(
        "names", nargs="+", metavar="NAME", help="a build's name or folder, or a model for all its builds"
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


def print_devices(as_json: bool = False) -> None:
    found = {backend: hardware.devices(backend) for backend in hardware.DRIVERS}
    listed: list[dict[str, Any]] = [
        {
            "device": each.address,
            "backend": backend,
            "target": each.architecture or choose_target(backend, None)[0].name,
            "memory": each.memory,
            "name": each.name,
            "software": each.is_software,
        }
        for backend, devices in found.items()
        for each in devices
    ]
    if as_json:
        print(json.dumps({"devices": listed}))
        return
    rows = [("DEVICE", "TARGET", "MEMORY", "NAME")]
    for each in listed:
        name = each["name"] + ", in software on the CPU" * each["software"]
        rows.append((each["device"], each["target"], readable_size(each["memory"]) if each["memory"] else "", name))
    print_table(rows)
    for backend in (backend for backend, devices in found.items() if not devices):
        print(f"No {backend} device: that needs {hardware.NEEDS[backend]}.")


def _list(options: argparse.Namespace) -> None:
    """List the cached builds and their sizes."""
    print_builds(artifacts_folder(options.artifacts), options.json)


def print_builds(artifacts: Path, as_json: bool = False) -> None:
    builds, total = upkeep.builds(artifacts), upkeep.total_size(artifacts)
    listed: list[dict[str, Any]] = [
        {"name": each.folder.name, "folder": str(each.folder), "size": upkeep.size([each.folder]), "state": each.state}
        | {field: getattr(each.manifest, field, None) for field in ("model", "backend", "target", "random_weights")}
        for each in builds
    ]
    spare = upkeep.size(upkeep.leftovers(artifacts))
    if as_json:
        print(json.dumps({"builds": listed, "size": total, "prunable_size": spare}))
        return
    rows = [
        (each["name"], readable_size(each["size"]), each["state"], build.manifest.label if build.manifest else "")
        for each, build in zip(listed, builds, strict=True)
    ]
    print_table([("BUILD", "SIZE", "STATE", "MODEL"), *rows] if rows else [("No builds.",)])
    print(printable(f"{artifacts} holds {readable_size(total)}. Builds share files, and each is counted once."))
    if spare:
        print(f"`ingot cache prune` would free {readable_size(spare)}.")


def _remove(options: argparse.Namespace) -> None:
    """Remove builds, and the cached parts that only they use."""
    artifacts = artifacts_folder(options.artifacts)
    doomed = {each.folder: each for name in options.names for each in upkeep.find(artifacts, name)}
    _free(artifacts, list(doomed.values()), with_leftovers=False)


def _prune(options: argparse.Namespace) -> None:
    """Remove damaged builds, what killed exports left, and the cached parts that no build uses."""
    artifacts, states = artifacts_folder(options.artifacts), {"damaged", "outdated" if options.outdated else ""}
    _free(artifacts, [each for each in upkeep.builds(artifacts) if each.state in states], with_leftovers=True)


def _free(artifacts: Path, doomed: list[upkeep.CachedBuild], with_leftovers: bool) -> None:
    freed = upkeep.remove(artifacts, doomed, with_leftovers)
    for each in doomed:
        print(printable(f"Removed {each.folder.name}"))
    print(f"Freed {readable_size(freed)}.")


_CACHE_ACTIONS = {"list": _list, "remove": _remove, "prune": _prune}
