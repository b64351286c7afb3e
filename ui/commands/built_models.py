"""The models that `ingot serve` offers when it is given none: the builds in the cache that run on this machine."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from aot.cache import upkeep
from aot.cache.store import BUILDS
from aot.catalog import read_rows
from runtime.executor.device import target_mismatch
from runtime.format.manifest import MANIFEST_FILE
from runtime.server.pool import BuiltModel
from runtime.system import hardware
from runtime.system.digests import file_state


def finder(artifacts: Path, device: str | None) -> Callable[[], list[BuiltModel]]:
    """Return a function that lists the builds as they are then: for this device, or each for its backend's best."""
    rows = read_rows()
    only = device and hardware.find_device(hardware.parse_address(device)[0], device)

    @cache
    def device_for(backend: str) -> hardware.Hardware | None:
        if only:
            return only if only.backend == backend else None
        return next(iter(hardware.devices(backend)), None)

    @lru_cache(1)  # Every request asks, and reading the manifests takes tens of milliseconds.
    def find(_state: object) -> list[BuiltModel]:
        """A model's name goes to its newest build, with real weights and devices first. Others go by their own."""
        usable = []
        for build in upkeep.builds(artifacts):
            manifest = build.manifest
            if manifest and (runs_on := device_for(manifest.backend)) and not target_mismatch(manifest, runs_on):
                with suppress(OSError):  # It is being removed.
                    age = -(build.folder / MANIFEST_FILE).stat().st_mtime
                    usable.append(((manifest.random_weights, runs_on.is_software, age), build, manifest, runs_on))
        found: dict[str, BuiltModel] = {}
        for _, build, manifest, runs_on in sorted(usable, key=lambda each: each[0]):
            name, aliases = build.name, list[str]()
            if manifest.model not in found:
                short_names = [each for each, row in rows.items() if row.hf_model_name == build.source]
                name, aliases = manifest.model, [build.name, *short_names]
            found[name] = BuiltModel(name, tuple(aliases), build.folder, manifest, runs_on)
        return list(found.values())

    return lambda: find(_state_of(artifacts))


def _state_of(artifacts: Path) -> frozenset[object]:
    state: set[object] = set()
    for path in (artifacts / BUILDS).glob(f"*/{MANIFEST_FILE}"):
        with suppress(OSError):
            state.add((path, file_state(path)))
    return frozenset(state)
