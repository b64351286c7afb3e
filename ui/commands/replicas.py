"""`ingot serve --replicas`: builds for every kind of node, and starts the replicas or writes a config for them."""

from __future__ import annotations

import argparse
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from aot.targets import CPU_TARGETS, choose_target
from runtime.cluster.connection import connected
from runtime.cluster.settings import ClusterSettings, gpus_of
from runtime.cluster.store import in_place, publish, publish_tenant, store_url
from runtime.engine.tenant_registry import check_sources
from runtime.format.builds import export, flags, is_build
from runtime.format.manifest import MANIFEST_FILE, Manifest
from runtime.placement.builds import find_build
from runtime.scheduler.cache_sizes import DeviceMemory
from runtime.scheduler.limits import Limits
from runtime.server.budget import share_heap
from runtime.server.run import check_takes_tenants
from runtime.server.service import Service, check_alias
from runtime.system import cpu, hardware
from runtime.system.errors import IngotError
from runtime.system.files import user_path, write_output
from runtime.text.thoughts import Thinking
from ui.commands import thinking
from ui.commands.common import choose_build, export_options
from ui.terminal.output import tell

if TYPE_CHECKING:  # Ray must not be imported before `connected` has set it up.
    from runtime.cluster.nodes import Node

_LEAST_TIMEOUT = 2


def check(options: argparse.Namespace) -> None:
    """Refuse options that contradict each other, before any work."""
    if options.max_replicas and options.max_replicas < options.replicas:
        raise IngotError("--max-replicas is below --replicas, which is the least that run. Raise it.")
    if options.device and any(index is not None for _, index in hardware.parse_addresses(options.device)):
        raise IngotError("Ray gives each replica its device. Leave the number out of --device.")
    if len({*gpus_of(_backend(options))}) > 1:
        raise IngotError("Ray counts all of a node's GPUs as one kind. Give a replica those of one backend.")
    if options.step_timeout and options.step_timeout < _LEAST_TIMEOUT:
        raise IngotError(f"--step-timeout must be at least {_LEAST_TIMEOUT} seconds, or sound replicas would be ended.")
    if options.write_config and (options.api_key or options.ray_address):
        raise IngotError("A config holds neither --api-key nor --ray-address. Set INGOT_API_KEY on the cluster's head.")
    if options.write_config and not (options.store and (options.threads or not _uses_cpu(options))):
        raise IngotError("--write-config needs --store, for nodes to fetch from, and --threads for each replica.")
    options.store = options.store and store_url(options.store)


@contextmanager
def deployed(options: argparse.Namespace) -> Iterator[Service]:
    share_heap()
    backend, cpu_experts, builds = _backend(options), _uses_cpu(options), []
    max_replicas = options.max_replicas or options.replicas
    if not options.ray_address:
        _check_room_here(backend, max_replicas)
        builds = [choose_build(options, options.model, export_options(options), replicas=max_replicas).folder]
        placement = Manifest.load(builds[0]).placement
        backend, cpu_experts = placement.backend, bool(placement.cpu_experts)
    gpus = sum(len(hardware.devices(each)) for each in {*gpus_of(backend)})
    with tempfile.TemporaryDirectory(prefix="ingot-") as scratch, connected(options.ray_address, gpus):
        from runtime.cluster import app, nodes

        found = nodes.list_nodes(backend, scratch)
        remote = [each.name for each in found if not each.shares_disk]
        if remote and not options.store:
            raise IngotError(f"The node {remote[0]} is another machine. Give --store a place that every node can read.")
        threads = options.threads  # On this machine's own Ray, it is lowered to fit.
        if not (threads and options.ray_address):
            threads = nodes.threads_per_replica(found, backend, max_replicas, threads, cpu_experts)
        settings = _settings(options, builds or _builds(options, found), threads, scratch)
        if (room := nodes.replica_capacity(found, backend, threads)) < options.replicas:
            tell(f"warning: the cluster has room for {room} of these replicas. Add nodes, or ask for fewer.")
        name = f"ingot-{socket.gethostname()}-{options.port or Path(scratch).name}"
        try:
            yield app.deploy(settings, name, options.replicas, options.max_replicas)
        finally:
            if options.ray_address:
                app.undeploy(name)


def write_config(options: argparse.Namespace) -> None:
    from runtime.cluster.app import config

    settings = _settings(options, _builds(options, []), options.threads or 1, options.store)
    text = config(settings, options.host, options.port, options.replicas, options.max_replicas)
    write_output(user_path(options.write_config), text)
    print(options.write_config)


def _backend(options: argparse.Namespace) -> str:
    if is_build(options.model):
        return Manifest.load(user_path(options.model)).placement.backend
    return options.backend or hardware.backends_of(options.device or "cpu")


def _uses_cpu(options: argparse.Namespace) -> bool:
    if is_build(options.model):
        return Manifest.load(user_path(options.model)).uses_cpu
    return bool(options.experts) or "cpu" in _backend(options).split(",")


def _check_room_here(backend: str, replicas: int) -> None:
    gpus = gpus_of(backend)
    room, needs = (len(hardware.devices(gpus[0])), f"a {gpus[0]} device") if gpus else (cpu.cores(), "a core")
    if replicas * max(len(gpus), 1) > room:
        needs = f"{len(gpus)} {gpus[0]} devices" if len(gpus) > 1 else needs
        raise IngotError(
            f"Each replica needs {needs} of its own, and this machine has {room}."
            " Ask for fewer, or give the --ray-address of a cluster."
        )


def _builds(options: argparse.Namespace, nodes: Sequence[Node]) -> list[Path]:
    """Return a build for each kind of node. They share their weights, so a further one costs only its compiling."""
    given = export_options(options)
    if is_build(options.model):
        return [find_build(options.model, None, given)]
    given["backend"] = _backend(options)
    named = [each.strip() for each in options.target.split(",")] if options.target else []
    for_gpus = [each for node in nodes for each in sorted(node.architectures)]
    for_cpus = [best_target(each) for each in nodes]
    if not (gpus_of(given["backend"]) and _uses_cpu(options)):
        targets = named or (for_gpus if gpus_of(given["backend"]) else for_cpus)
    else:  # A split model needs a build for each pair of a GPU's target and a CPU's.
        for_gpus = [each for each in named if each not in CPU_TARGETS] or for_gpus or ["host"]
        for_cpus = [each for each in named if each in CPU_TARGETS] or for_cpus or [choose_target("cpu", None)[0].name]
        targets = [*map(",".join, product(for_gpus, for_cpus))]
    return [export(options.model, flags(given | {"target": each})) for each in dict.fromkeys(targets or ["host"])]


def best_target(node: Node) -> str:
    native = (each for each in CPU_TARGETS.values() if each.machine == node.machine)
    return next((each.name for each in native if node.features >= {*each.features}), node.machine)


def _settings(options: argparse.Namespace, builds: list[Path], threads: int, scratch: str) -> ClusterSettings:
    """Fill the store. Without one, the builds stay where they are, and the deltas are copied to `scratch`."""
    for each in builds:
        manifest = Manifest.load(each)
        manifest.verify(each)
    Limits(manifest, options.cache_slots, options.window, [DeviceMemory(2**62)] * len(manifest.shards))  # Nodes differ.
    check_sources(options.deltas, (), manifest)
    check_alias(options.alias, options.deltas)
    if options.delta_dir:
        check_takes_tenants(manifest)
    if manifest.random_weights and is_build(options.model):
        tell(manifest.label)
    store, for_good = options.store or scratch, bool(options.write_config)
    if options.store:
        tell(f"Copying to {store}", faint=True)
    return ClusterSettings(
        name=options.given_model,
        backend=manifest.placement.backend,
        builds=[
            publish(each, MANIFEST_FILE, store, for_good) if options.store else in_place(each, MANIFEST_FILE)
            for each in builds
        ],
        tenants={name: publish_tenant(source, builds[0], store, for_good) for name, source in options.deltas.items()},
        store=store,
        threads=threads,
        alias=options.alias,
        thinking=None if (asked := thinking.chosen(options)) == Thinking() else asked,
        **{
            name: getattr(options, name)
            for name in ("delta_dir", "queue", "cache_slots", "window", "speculation", "step_timeout")
        },
    )
