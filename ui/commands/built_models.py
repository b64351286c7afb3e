"""The models that `ingot serve` offers when it is given none: the builds in the cache that run on this machine."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from aot.cache import names, upkeep
from runtime.format.manifest import Manifest
from runtime.server.pool import BuiltModel
from runtime.system import hardware


def finder(artifacts: Path, device: str | None) -> Callable[[], list[BuiltModel]]:
    """Return a function that lists the builds as they are then: for this device, or each for its backend's best."""
    only = device and hardware.find_device(hardware.parse_address(device)[0], device)

    def device_for(manifest: Manifest) -> hardware.Hardware | None:
        if only:
            return only if only.backend == manifest.backend and not manifest.mismatch(only) else None
        return names.device_for(manifest)

    @lru_cache(1)  # Every request asks, and reading the manifests takes tens of milliseconds.
    def find(_state: object) -> list[BuiltModel]:
        """Each has the name that `ingot list` shows. A model's own names go to the first of its builds."""
        found: dict[Path, BuiltModel] = {}
        usual = names.usual_names(artifacts)
        for each in names.listed(artifacts):
            for name, build in [(each.name, each.build), *((older.name, older) for older in each.older)]:
                manifest, first = build.manifest, found.get(build.folder)
                if first and build is each.build:  # It was pulled under several names.
                    found[build.folder] = first._replace(aliases=(*first.aliases, name))
                elif manifest and (runs_on := device_for(manifest)):
                    aliases = (build.name, usual.get(build.folder, name), manifest.model)
                    found.setdefault(build.folder, BuiltModel(name, aliases, build.folder, manifest, runs_on))
        return sorted(found.values(), key=lambda each: (each.manifest.random_weights, each.device.is_software))

    return lambda: find(upkeep.state(artifacts))
