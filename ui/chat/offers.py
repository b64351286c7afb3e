"""The models that a user can pick, each with its size and whether it fits this machine."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from aot import catalog, ollama_store
from aot.cache import names
from runtime.placement.builds import real_gpus
from runtime.system import hardware
from runtime.system.disk import readable_size
from runtime.system.errors import IngotError

_USUAL_BITS = 4.9  # For each weight of a default build.
_WEIGHTS_SHARE = 0.8  # Of a device's memory. The rest is for the cache and for other programs.
OLLAMA = "Ollama"


class Offer(NamedTuple):
    name: str
    origin: str  # Where it would come from. Empty if it is built.
    size: int | None  # Of its weights. An estimate, unless it is built.
    fits: bool | None

    @property
    def remark(self) -> str:
        if self.size is None:
            return ""
        verdict = {True: ", fits", False: ", does not fit", None: ""}[self.fits]
        return f"{'about ' * bool(self.origin)}{readable_size(self.size)}{verdict}"


def built(model: names.NamedBuild) -> Offer:
    manifest, devices = model.manifest, names.devices_for(model.manifest)
    verdicts = {_fits(manifest.shard_bytes(at), each.memory) for at, each in enumerate(devices or ())} or {False}
    return Offer(model.name, "", manifest.size, next(each for each in (False, None, True) if each in verdicts))


def unbuilt(built_names: Collection[str], device: str | None = None) -> list[Offer]:
    """Return Ollama's models and the rows of the model maps, for these devices, or else for all that are here."""
    sizes: dict[str, tuple[str, int | None]] = {}
    for each in ollama_store.models():
        with suppress(IngotError, OSError):
            sizes[each.name] = OLLAMA, each.weights().stat().st_size
    for name, row in catalog.read_rows().items():
        sizes[name] = row.hf_model_name, int(row.billions * 1e9 * _USUAL_BITS / 8) if row.billions else None
    gpus = [each for gpus in real_gpus()[:1] for each in gpus if not each.shares_memory] if not device else []
    devices = hardware.named_devices(device) if device else [*gpus, hardware.find_device("cpu", None)]
    memory = sum({each.address: each.memory or hardware.host_memory() for each in devices}.values())
    offers = (Offer(name, origin, size, _fits(size, memory)) for name, (origin, size) in sizes.items())
    return [each for each in offers if each.name not in built_names]


def _fits(size: int | None, memory: int | None) -> bool | None:
    return size <= _WEIGHTS_SHARE * memory if size and memory else None
