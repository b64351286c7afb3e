"""What `ingot show` says of a model that is not built: its size, whether it fits this machine, and where."""

from typing import Any

from runtime.placement.builds import free_memory, real_gpus
from runtime.placement.choice import candidates
from runtime.placement.footprint import Footprint, measure
from runtime.placement.planner import Plan, Planner
from runtime.system import hardware
from runtime.system.disk import readable_size


def describe(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the fields to show. Only the model's settings are downloaded, and none of its weights."""
    footprint, cpu = measure(model, options, may_download=False), hardware.find_device("cpu", None)
    on_gpus = next((each for each in candidates(footprint, real_gpus(), options) if each.plan), None)
    planner = Planner(footprint, free_memory([cpu]))
    plan = on_gpus.plan if on_gpus and on_gpus.plan else planner.split([cpu])
    where = _share(plan, planner.needed) if footprint.is_rough and on_gpus else on_gpus.where if on_gpus else "the CPU"
    return {
        "name": model,
        "built": False,
        "size": footprint.weights,
        **_shape(footprint),
        "memory": planner.needed,
        "fits": plan.on_cpu <= planner.free[cpu.address],
        "device": hardware.addresses_of(plan.devices),
        "runs_on": where,
        "host_memory": plan.on_cpu,
    }


def readable(fields: dict[str, Any]) -> dict[str, Any]:
    needed, here = (readable_size(each) for each in (fields["host_memory"], hardware.host_memory()))
    verdict = f"no: it needs {needed} of this machine's {here}, and would be read from the disk. Try fewer --bits"
    return {name: value for name, value in fields.items() if name not in ("device", "host_memory")} | {
        "built": f"no: `ingot pull {fields['name']}` builds it",
        "size": f"about {readable_size(fields['size'])}",
        "memory": f"about {readable_size(fields['memory'])}, with its cache",
        "fits": "yes" if fields["fits"] else verdict,
    }


def _shape(footprint: Footprint) -> dict[str, int]:
    return {} if footprint.is_rough else {"layers": len(footprint.layers), "context_length": footprint.context}


def _share(plan: Plan, needed: int) -> str:
    gpus = " and ".join(each.name for each in plan.devices if each.backend != "cpu")
    return gpus if plan.is_whole_on_gpus else f"{gpus}, with about {plan.on_cpu / needed:.0%} on the CPU"
