"""The models that a user can pick, each with its size and whether it fits this machine."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from aot import catalog, ollama_store
from aot.cache import names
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
    device, size = names.device_for(model.manifest), model.manifest.size
    return Offer(model.name, "", size, _fits(size, device.memory) if device else False)


def unbuilt(built_names: Collection[str], memory: int | None = None) -> list[Offer]:
    """Return Ollama's models and the rows of the model maps, for a device with so much memory, or else the CPU."""
    sizes: dict[str, tuple[str, int | None]] = {}
    for each in ollama_store.models():
        with suppress(IngotError, OSError):
            sizes[each.name] = OLLAMA, each.weights().stat().st_size
    for name, row in catalog.read_rows().items():
        sizes[name] = row.hf_model_name, int(row.billions * 1e9 * _USUAL_BITS / 8) if row.billions else None
    memory = memory or hardware.host_memory()
    offers = (Offer(name, origin, size, _fits(size, memory)) for name, (origin, size) in sizes.items())
    return [each for each in offers if each.name not in built_names]


def _fits(size: int | None, memory: int | None) -> bool | None:
    return size <= _WEIGHTS_SHARE * memory if size and memory else None
