"""Where a MODEL runs, be it a name that stands for a build or a source that the devices are chosen for."""

from pathlib import Path
from typing import Any

from aot.cache import names
from aot.cache.store import artifacts_folder
from runtime.format.builds import chosen, is_build
from runtime.format.manifest import Manifest
from runtime.placement.builds import free_memory, real_gpus
from runtime.placement.choice import Choice, choose_build, is_left_open, label
from runtime.system import hardware

_LEAST_TOKENS = 2048  # A build whose cache would hold fewer has outgrown its GPUs.


def with_backend(device: str | None, options: names.Options) -> dict[str, Any]:
    """Return the export options, with the backend that a --device stands for."""
    return {**options, "backend": options.get("backend") or (device and hardware.backends_of(device))}


def tokens_asked(engine_options: names.Options) -> int | None:
    """Return how many tokens a user has asked the cache to hold."""
    return engine_options.get("cache_slots") or (
        window if isinstance(window := engine_options.get("window"), int) else None
    )


def choose(model: str, device: str | None, options: names.Options, **how: Any) -> Choice:
    """Do as `choose_build`. A name keeps its build, unless that was chosen for GPUs that now cannot hold it."""
    artifacts, wanted = artifacts_folder(options.get("artifacts")), chosen(with_backend(device, options))
    meant, merged = names.resolve(artifacts, model, wanted)
    if is_build(meant) and meant != model and has_outgrown(artifacts, model, wanted, how.get("held")):
        meant, merged = names.recipe(artifacts, model, wanted)
    return choose_build(meant, device, options if is_build(meant) else merged, **how)


def has_outgrown(artifacts: Path, name: str, options: names.Options, held: dict[str, int] | None = None) -> bool:
    """Tell whether a name's GPUs are gone or too full, and it could be built for others, since no user named them."""
    manifest = names.find(artifacts, name).manifest
    if not manifest.uses_gpu:
        return False
    source, merged = names.recipe(artifacts, name, options)
    if is_build(source) or not is_left_open(None, merged):
        return False
    if not (devices := names.devices_for(manifest)):
        return True
    free, cache = free_memory(devices, held), manifest.read_bytes(min(_LEAST_TOKENS, manifest.max_tokens))
    caches = sum(len(each.caches) for each in manifest.shards)
    return any(
        manifest.shard_bytes(at) + cache * len(shard.caches) // caches > free[device.address]
        for at, (shard, device) in enumerate(zip(manifest.shards, devices, strict=True))
        if not shard.is_cpu
    )


def where(manifest: Manifest) -> str | None:
    """Say what of a build goes on each device, if it can run here."""
    devices, placement = names.devices_for(manifest), manifest.placement
    return placement.describe([label(devices[each]) for each in placement.range_shards]) if devices else None


def remark_on_name(name: str, manifest: Manifest) -> str | None:
    advice = f" `ingot pull {name}` chooses again." if not manifest.uses_gpu and real_gpus() else ""
    return f"Using {found}, as {name} was built for that.{advice}" if (found := where(manifest)) else None
