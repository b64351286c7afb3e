"""Finds or makes a model's build for the devices that a user names."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from runtime.format.builds import FOR_DEVICE, REFRESH, check_options, chosen, export, flags, is_build
from runtime.format.split import expert_layers
from runtime.placement.footprint import measure
from runtime.placement.planner import Planner
from runtime.system import gpu_memory, hardware
from runtime.system.files import user_path
from runtime.system.hardware import Hardware

_BY_PREFERENCE = ("cuda", "rocm", "metal", "vulkan")
_STEPS = 16  # Free memory counts in these parts of the whole, so that a few more windows do not mean another build.


def find_build(
    model: str,
    device: str | None,
    options: Mapping[str, Any],
    *,
    tokens: int | None = None,
    held: Mapping[str, int] | None = None,
    refresh: bool = False,
    **how: Any,
) -> Path:
    """Return a build that runs here. `options` are the export's, None if not chosen; `how` goes to `export`.

    Several devices with no `layers` share them by their free memory: `tokens` is as in `Planner`, and `held` as in
    `free_memory`.
    """
    given = chosen(options)
    if is_build(model):
        check_options(user_path(model), given)
        return user_path(model)
    if not (device or "backend" in given):
        return export(model, flags(given) + [REFRESH] * refresh, **how)
    backends = given.setdefault("backend", hardware.backends_of(device or "cpu")).split(",")
    devices = hardware.find_devices(backends, device)  # If one is not here, say so before the build rather than after.
    if len(devices) > 1 and "layers" not in given:
        planner = Planner(measure(model, given, refresh=refresh, **how), free_memory(devices, held), tokens)
        on_cpu = expert_layers(given.get("experts"), planner.footprint.counts.with_experts)
        given["layers"] = planner.split(devices, on_cpu).placement.options()["layers"]
    return export(model, [*flags(given), f"{FOR_DEVICE}={hardware.addresses_of(devices)}", *[REFRESH] * refresh], **how)


def free_memory(devices: Iterable[Hardware], held: Mapping[str, int] | None = None) -> dict[str, int]:
    """Return the bytes to plan with, by address. `held` has those of models that will be unloaded first."""
    found = {}
    for each in devices:
        free = hardware.host_memory() if each.backend == "cpu" else gpu_memory.free_before_opening(each)
        free = min(free + (held or {}).get(each.address, 0), each.memory or free)
        step = (each.memory or free) // _STEPS or 1
        found[each.address] = free // step * step
    return found


def real_gpus() -> list[Sequence[Hardware]]:
    """Return the sets of GPUs that a model could be split over, the most promising first. None is in software.

    A maker's own driver goes before Vulkan. A GPU that shares the host's memory is tried last, and alone.
    """
    found = [[each for each in hardware.devices(backend) if not each.is_software] for backend in _BY_PREFERENCE]
    own = [[each for each in gpus if not each.shares_memory][: hardware.MAX_DEVICES - 1] for gpus in found]
    return [*filter(None, own), *([each] for gpus in found for each in gpus if each.shares_memory)]
