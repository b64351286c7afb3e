"""Gives a replica the engine for its node: the build that suits it, and the cores or the GPU that Ray reserved."""

from pathlib import Path

import ray

from runtime.cluster.settings import ClusterSettings, StoredFolder
from runtime.cluster.store import fetch
from runtime.engine.engine import Engine
from runtime.format.manifest import MANIFEST_FILE, Manifest
from runtime.system import hardware
from runtime.system.errors import IngotError


def load_engine(settings: ClusterSettings) -> Engine:
    here = ray.get_runtime_context().get_node_id()
    cores = next(each["Resources"]["CPU"] for each in ray.nodes() if each["NodeID"] == here)
    hardware.share_machine(settings.threads / cores)
    device = _device(settings.backend)
    return Engine(
        fetch_best(settings.builds, hardware.find_device(settings.backend, device)),
        device=device,
        threads=settings.threads,
        cache_slots=settings.cache_slots,
        window=settings.window,
        speculation=settings.speculation,
    )


def _device(backend: str) -> str | None:
    """Return the address of the Vulkan GPU that Ray reserved. From CUDA and ROCm, Ray hides the others itself."""
    if backend != "vulkan":
        return None
    found = hardware.devices(backend)
    given = str(next(iter(ray.get_gpu_ids()), ""))
    return found[int(given)].address if given.isdecimal() and int(given) < len(found) else None


def fetch_best(builds: list[StoredFolder], device: hardware.Hardware) -> Path:
    """Fetch the build that uses most of the device's features, of those that run on it."""
    manifests = {each: Manifest.load(fetch(each, MANIFEST_FILE, only=())) for each in builds}
    usable = [each for each, manifest in manifests.items() if not manifest.mismatch(device)]
    if not usable:
        raise IngotError(
            f"A node with {device.architecture or device.name} can run no build that it was offered:"
            f" {', '.join(each.target for each in manifests.values())}. Name the model, and add its target to --target."
        )

    def demands(build: StoredFolder) -> tuple[bool, int]:
        return manifests[build].target == device.architecture, len(manifests[build].cpu_features)

    return fetch(max(usable, key=demands), MANIFEST_FILE)
