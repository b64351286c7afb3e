"""What the cluster's nodes have, and how many replicas that makes room for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import ray

from runtime.cluster.settings import gpus_of
from runtime.system import cpu, hardware
from runtime.system.errors import IngotError

_DESCRIBE_SECONDS = 120


@dataclass(frozen=True)
class Node:
    name: str
    cores: int  # That Ray hands out.
    gpus: int
    machine: str
    features: frozenset[str]
    architectures: frozenset[str]  # Of its GPUs.
    shares_disk: bool


def list_nodes(backend: str, folder: str) -> list[Node]:
    """Describe the live nodes that could hold a replica. One that has `folder` shares this machine's disk."""
    wanted = {"CPU", "GPU"} if gpus_of(backend) else {"CPU"}
    nodes = []
    for each in [each for each in ray.nodes() if each["Alive"] and wanted <= set(each["Resources"])]:
        task = ray.remote(num_cpus=0, max_calls=1, label_selector={"ray.io/node-id": each["NodeID"]})(_describe)
        try:
            description = task.remote(each["NodeName"], each["Resources"], backend, folder)
            nodes.append(ray.get(description, timeout=_DESCRIBE_SECONDS))
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise IngotError(f"The node {each['NodeName']} did not run Ingot ({cause}). Is it installed?") from None
    return nodes


def _describe(name: str, resources: dict[str, float], backend: str, folder: str) -> Node:
    found = (each for name in gpus_of(backend)[:1] for each in hardware.devices(name))
    architectures = frozenset(filter(None, (each.architecture for each in found)))
    cores, gpus = (int(resources.get(each, 0)) for each in ("CPU", "GPU"))
    return Node(name, cores, gpus, cpu.machine(), cpu.features(), architectures, os.path.isdir(folder))


def replica_capacity(nodes: Sequence[Node], backend: str, threads: int) -> int:
    gpus = len(gpus_of(backend))
    return sum(min(each.cores // threads, each.gpus // gpus if gpus else each.cores) for each in nodes)


def threads_per_replica(
    nodes: Sequence[Node], backend: str, replicas: int, max_threads: int | None, cpu_experts: bool = False
) -> int:
    """Return the most threads that each of so many replicas can have. One is enough to drive a GPU."""
    uses_cpu = cpu_experts or "cpu" in backend.split(",")
    limit = max_threads or (max((each.cores for each in nodes), default=1) if uses_cpu else 1)
    counts = range(min(limit, 64), 0, -1)
    return next((threads for threads in counts if replica_capacity(nodes, backend, threads) >= replicas), 1)
