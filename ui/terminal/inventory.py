"""Lists the devices and the cached builds, and removes builds, for the commands and both chats."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from aot.cache import upkeep
from aot.targets import choose_target
from runtime.format.builds import flags
from runtime.system import hardware
from runtime.system.disk import readable_size
from ui.terminal.output import print_table, show

Entries = Sequence[upkeep.CacheEntry]
BUILD_HEADINGS = ("Name", "Source", "Weights", "Backend", "Target", "Options", "Size", "State", "Saved")
_HEADINGS = ("SIZE", "STATE", "SAVED", "MODEL", "OPTIONS")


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
        name = f"{each['name']}, in software on the CPU" if each["software"] else each["name"]
        rows.append((each["device"], each["target"], readable_size(each["memory"]) if each["memory"] else "", name))
    print_table(rows)
    for backend in (backend for backend, devices in found.items() if not devices):
        print(f"No {backend} device: that needs {hardware.NEEDS[backend]}.")


def print_builds(artifacts: Path, as_json: bool = False) -> None:
    builds, calibrations = upkeep.builds(artifacts), upkeep.calibrations(artifacts)
    total, prunable = upkeep.total_size(artifacts), upkeep.size(upkeep.leftovers(artifacts))
    if as_json:
        listed = {"builds": list(map(_as_json, builds)), "calibrations": list(map(_as_json, calibrations))}
        print(json.dumps(listed | {"size": total, "prunable_size": prunable}))
        return
    print_table([("BUILD", *_HEADINGS), *map(_line, builds)] if builds else [("No builds.",)])
    if calibrations:
        print()
        print_table([("CALIBRATION", *_HEADINGS), *map(_line, calibrations)])
    show(f"{artifacts} holds {readable_size(total)}. Builds share files, and each is counted once.")
    if prunable:
        print(f"`ingot cache prune` would free {readable_size(prunable)}.")


def build_cells(build: upkeep.CachedBuild, name: str) -> list[str]:
    """Return a build's row for the Builds tab, under BUILD_HEADINGS."""
    _, size, state, saved, model, options = _line(build)
    weights = backend = target = ""
    if manifest := build.manifest:
        weights = manifest.weights_label + (", RANDOM" if manifest.random_weights else "")
        backend, target = manifest.placement.backend, ",".join(each.target for each in manifest.shards)
    return [name, model, weights, backend, target, options, size, state, saved]


def remove_entries(artifacts: Path, names: Sequence[str]) -> list[str]:
    """Remove what the names stand for, and return the lines that say what was removed and what was kept."""
    return free(artifacts, *upkeep.find(artifacts, names), with_leftovers=False)


def free(artifacts: Path, selected: Entries, kept: Entries, with_leftovers: bool) -> list[str]:
    lines = [f"Removed {_described(each)}" for each in selected]
    leftovers = upkeep.leftovers(artifacts) if with_leftovers else []
    lines += [f"Removed the unused {path.relative_to(artifacts)}" for path in leftovers]
    freed = upkeep.remove(artifacts, selected, with_leftovers)
    for each in kept:
        reason = ", whose model's path is not recorded" if isinstance(each, upkeep.CachedBuild) else ""
        lines.append(f"Kept {_described(each)}{reason}. `ingot cache remove {each.name}` removes it.")
    return [*lines, f"Freed {readable_size(freed)}."]


def _described(entry: upkeep.CacheEntry) -> str:
    if isinstance(entry, upkeep.CachedBuild):
        return entry.name
    size = readable_size(upkeep.size([entry.folder]))
    return f"the {entry.state} calibration {entry.name} ({size}) of {_model(entry)}"


def _line(entry: upkeep.CacheEntry) -> tuple[str, ...]:
    """Return an entry's name, and its cells under _HEADINGS."""
    saved = ""
    with suppress(OSError):  # An export is renaming it.
        saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.folder.stat().st_mtime))
    return entry.name, readable_size(upkeep.size([entry.folder])), entry.state, saved, _model(entry), _options(entry)


def _model(entry: upkeep.CacheEntry) -> str:
    if isinstance(entry, upkeep.CachedBuild):
        return entry.source or (f"{entry.manifest.model} (path not recorded)" if entry.manifest else "")
    return ", ".join(sorted(filter(None, entry.sources)) or entry.builds) or "an unrecorded model"


def _options(entry: upkeep.CacheEntry) -> str:
    """Return the export's options, apart from defaults and those that are in a build's name."""
    if isinstance(entry, upkeep.CachedCalibration):
        return entry.options
    if not (manifest := entry.manifest):
        return ""
    names = ("bits", "expert_bits", "expert_allocation", "expert_rule", "tenants", "random_weights")
    is_calibrated_by_default = manifest.quantization == "int4" and not (manifest.imported or manifest.random_weights)
    calibration = manifest.calibration or "none" * is_calibrated_by_default
    options = {name: getattr(manifest, name) for name in names} | {
        "quantization": manifest.quantization == "int4" and not manifest.is_mix and "int4",
        "calibration": not (calibration == "builtin" and is_calibrated_by_default) and calibration,
        "kv_cache": manifest.kv_cache,
        "precision": manifest.precision != "f16" and manifest.precision,
        "external_weights": manifest.external_weights != "irpa" and manifest.external_weights,
        "draft": manifest.draft and manifest.draft.name,
        "thresholds": bool(manifest.thresholds),
        "prune_experts": bool(manifest.skipping),
    }
    return " ".join(flags({name: value or None for name, value in options.items()}))


def _as_json(entry: upkeep.CacheEntry) -> dict[str, Any]:
    fields = {
        "name": entry.name,
        "folder": str(entry.folder),
        "size": upkeep.size([entry.folder]),
        "state": entry.state,
        "options": _options(entry),
    }
    if isinstance(entry, upkeep.CachedCalibration):
        return fields | {"sources": sorted(filter(None, entry.sources)), "builds": entry.builds}
    stated = {name: getattr(entry.manifest, name, None) for name in ("model", "backend", "target", "random_weights")}
    return fields | stated | {"source": entry.source}
