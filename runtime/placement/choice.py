"""Chooses the devices for a model when a user names none: a GPU, with the CPU if that is too small, or else the CPU."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runtime.format.builds import chosen, is_build
from runtime.format.split import expert_layers, read_placement
from runtime.placement.builds import find_build, free_memory, real_gpus
from runtime.placement.footprint import Footprint, measure
from runtime.placement.planner import Plan, Planner
from runtime.placement.trial import passes_known_answer
from runtime.system import hardware
from runtime.system.disk import readable_size
from runtime.system.errors import IngotError, first_line
from runtime.system.hardware import Hardware

AUTO = "auto"
DEVICE_VARIABLE = "INGOT_DEVICE"  # Names the devices to take in place of choosing.


class Choice(NamedTuple):
    folder: Path
    device: str | None  # None is the build's default.
    remark: str | None = None  # What was chosen and why, unless the user chose.


class Candidate(NamedTuple):
    """What a set of GPUs could do with a model."""

    plan: Plan | None
    reason: str

    @property
    def where(self) -> str:
        assert self.plan
        return self.plan.placement.describe([*map(label, self.plan.devices)])


def parse_device(text: str) -> str | None:
    """Return what --device names, if anything."""
    return None if text.strip() == AUTO else text


def label(device: Hardware) -> str:
    return "the CPU" if device.backend == "cpu" else f"{device.name} ({device.address})"


def is_left_open(device: str | None, options: Mapping[str, Any]) -> bool:
    """Tell whether nothing that a user gave names a device."""
    return device is None and not chosen(options).keys() & {"backend", "target"}


def choose_build(
    model: str,
    device: str | None,
    options: Mapping[str, Any],
    *,
    tokens: int | None = None,
    held: Mapping[str, int] | None = None,
    replicas: int = 1,
    **how: Any,
) -> Choice:
    """Do as `find_build`, but choose the devices if none is named. One that is named is never swapped.

    With several `replicas`, each gets as many of the GPUs.
    """
    given, is_open = chosen(options), is_left_open(device, options) and not is_build(model)
    device = parse_device(os.environ.get(DEVICE_VARIABLE) or AUTO) if is_open else device
    if device or not is_open:
        remark = f"Using {device}, as {DEVICE_VARIABLE} says." if is_open else None
        return Choice(find_build(model, device, given, tokens=tokens, held=held, **how), device, remark)
    if "layers" in given:
        raise IngotError("--layers needs the devices to split over, as in --device vulkan,cpu --layers 20,12.")
    here = real_gpus()
    groups = [gpus[: len(gpus) // replicas] for gpus in here if len(gpus) >= replicas]
    reasons = ["there are fewer GPUs than replicas"] if here and not groups else []
    for each in candidates(measure(model, given, **how), groups, given, tokens, held) if groups else ():
        if not each.plan:
            reasons.append(each.reason)
            continue
        address = hardware.addresses_of(each.plan.devices)
        try:
            folder = find_build(model, address, given | each.plan.placement.options(), **how)
            if passes_known_answer(folder, each.plan.devices):
                return Choice(folder, address, f"Using {each.where}, as {' and '.join([*reasons, each.reason])}.")
            reasons.append(f"{label(each.plan.devices[0])} fails the known answer")
        except IngotError as error:  # If the fault is the model's, the CPU's build raises it again.
            reasons.append(f"{label(each.plan.devices[0])} cannot run it ({first_line(error).rstrip('.')})")
    remark = f"Using the CPU, as {' and '.join(reasons) or 'no GPU is here'}."
    return Choice(find_build(model, "cpu", given, **how), "cpu", remark)


def candidates(
    footprint: Footprint,
    groups: Sequence[Sequence[Hardware]],
    options: Mapping[str, Any],
    tokens: int | None = None,
    held: Mapping[str, int] | None = None,
) -> Iterator[Candidate]:
    """Yield the best plan for each of `real_gpus`."""
    cpu, experts = hardware.find_device("cpu", None), options.get("experts")
    read_placement("cpu", None, experts, footprint.counts, "The model")
    cpu_experts = expert_layers(experts, footprint.counts.with_experts) or None
    for gpus in groups:
        planner = Planner(footprint, free_memory([*gpus, cpu], held), tokens)
        plan = planner.best(gpus, cpu, cpu_experts)
        if plan and gpus[0].shares_memory and not (plan.is_whole_on_gpus or experts):  # A split would gain no room.
            plan = None
        used = [each for each in plan.devices if each != cpu] if plan else gpus
        free = readable_size(sum(planner.free[each.address] for each in used))
        needs = f"the weights and a cache of {planner.tokens:,} tokens take {readable_size(planner.needed)}"
        if plan:
            yield Candidate(plan, f"{needs}, and {free} of GPU memory is free")
        else:
            yield Candidate(None, f"{needs}, and {' and '.join(map(label, gpus))} can spare only {free}")
