"""Describes this machine, and finds which targets its devices can run."""

import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from aot.cache.keys import code_version
from runtime.format.manifest import MANIFEST_FILE, Manifest
from runtime.system import cpu, hardware
from runtime.system.errors import IngotError


def describe() -> dict[str, Any]:
    """A backend's first device is the one that runs its builds."""
    found = [each for backend in hardware.DRIVERS for each in hardware.devices(backend)]
    fields = ("backend", "address", "name", "architecture", "memory", "is_software", "details")
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "iree": version("iree-base-runtime"),
        "processor": _line("/proc/cpuinfo", "model name").partition(": ")[2] or platform.processor(),
        "cores": cpu.cores(),
        "nvidia_driver": _line("/proc/driver/nvidia/version", "NVRM") or None,
        "devices": [{name: getattr(each, name) for name in fields} for each in found],
        "builder": builder(),
    }


def builder() -> str:
    """Return a hash of the code that shapes a build."""
    return code_version("aot", "runtime/format")


def own_targets(backends: list[str]) -> dict[str, Any]:
    """Return the best target of the CPU and of each backend here, and any portable one. It needs the compiler."""
    from aot.targets import choose_target

    targets = []
    for backend in ("cpu", *backends):
        best = choose_target(backend, hardware.devices(backend)[0].architecture)[0].name
        for name in dict.fromkeys([best, "portable" if backend == "vulkan" else f"{best}-portable"]):
            with suppress(IngotError):
                targets.append(f"{backend}:{choose_target(backend, name)[0].name}")
    return {"targets": targets}


def obstacles(root: Path) -> dict[str, Any]:
    """Return why each target that has builds cannot run here, or None if it can."""
    found = {}
    for path in sorted(root.glob(f"builds/*/*/{MANIFEST_FILE}")):
        manifest = Manifest.load(path.parent)
        if (target := path.parents[1].name.replace("_", ":", 1)) not in found:
            devices = hardware.devices(manifest.backend)
            found[target] = manifest.mismatch(devices[:1]) if devices else f"no {manifest.backend} device"
    return {"targets": found}


def _line(path: str, start: str) -> str:
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return next((each for each in lines if each.startswith(start)), "")
