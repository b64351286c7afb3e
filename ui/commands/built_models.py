"""The models that `ingot serve` offers when it is given none: the builds in the cache that run on this machine."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from aot.cache import names, upkeep
from runtime.format.manifest import Manifest
from runtime.server.pool import BuiltModel
from runtime.system import hardware


def _rank(model: BuiltModel) -> tuple[bool, ...]:
    """Of one model's builds, one on a real GPU goes first."""
    return model.manifest.random_weights, any(each.is_software for each in model.devices), not model.manifest.uses_gpu


def finder(artifacts: Path, device: str | None) -> Callable[[], list[BuiltModel]]:
    """Return a function that lists the builds as they are then: for this device, or each for its backend's best."""
    only = hardware.named_devices(device) if device else []

    def devices_for(manifest: Manifest) -> list[hardware.Hardware] | None:
        if not device:
            return names.devices_for(manifest)
        if manifest.placement.backend != hardware.backends_of(device):
            return None
        found = manifest.placement.of_shards(only, hardware.find_device("cpu", None))
        return None if manifest.mismatch(found) else found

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
                elif manifest and (runs_on := devices_for(manifest)):
                    aliases = (build.name, usual.get(build.folder, name), manifest.model)
                    found.setdefault(build.folder, BuiltModel(name, aliases, build.folder, manifest, runs_on))
        return sorted(found.values(), key=_rank)

    return lambda: find(upkeep.state(artifacts))
