"""Gives a replica the engine for its node: the build that suits it, and the cores or the GPU that Ray reserved."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import ray

from runtime.cluster.settings import ClusterSettings, StoredFolder
from runtime.cluster.store import fetch
from runtime.engine.engine import Engine
from runtime.format.manifest import MANIFEST_FILE, Manifest
from runtime.system import hardware
from runtime.system.errors import IngotError


def load_engine(settings: ClusterSettings, hold: ExitStack) -> Engine:
    """Its build's files stay on the node until `hold` is closed."""
    here = ray.get_runtime_context().get_node_id()
    cores = next(each["Resources"]["CPU"] for each in ray.nodes() if each["NodeID"] == here)
    hardware.share_machine(settings.threads / cores)
    device = reserved_devices(settings.backend, ray.get_gpu_ids())
    return Engine(
        fetch_best(settings.builds, device, hold),
        device=device,
        threads=settings.threads,
        cache_slots=settings.cache_slots,
        window=settings.window,
        speculation=settings.speculation,
    )


def reserved_devices(backend: str, gpu_ids: Sequence[object]) -> str:
    """Return a --device for the GPUs that Ray reserved. From CUDA and ROCm, Ray hides the others itself."""
    found = hardware.devices("vulkan") if "vulkan" in backend else []
    given = (found[int(each)].address for each in map(str, gpu_ids) if each.isdecimal() and int(each) < len(found))
    return ",".join(next(given, each) if each == "vulkan" else each for each in backend.split(","))


def fetch_best(builds: list[StoredFolder], device: str, hold: ExitStack | None = None) -> Path:
    """Fetch the build that uses most of the devices' features, of those that run on them."""
    manifests = {each: Manifest.load(fetch(each, MANIFEST_FILE, only=())) for each in builds}
    devices = manifests[builds[0]].find_devices(device)
    usable = [each for each, manifest in manifests.items() if not manifest.mismatch(devices)]
    if not usable:
        offered = ", ".join(" with ".join(shard.target for shard in each.shards) for each in manifests.values())
        raise IngotError(
            f"A node with {' and '.join(each.architecture or each.name for each in devices)} can run no build that it"
            f" was offered: {offered}. Name the model, and add its target to --target."
        )

    def demands(build: StoredFolder) -> tuple[int, int]:
        shards = manifests[build].shards
        exact = sum(shard.target == each.architecture for shard, each in zip(shards, devices, strict=True))
        return exact, sum(len(each.cpu_features) for each in shards)

    return fetch(max(usable, key=demands), MANIFEST_FILE, hold=hold)
