"""`ingot serve --replicas`: builds for every kind of node, and starts the replicas or writes a config for them."""

from __future__ import annotations

import argparse
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from aot.targets import CPU_TARGETS
from runtime.cluster.connection import connected
from runtime.cluster.settings import ClusterSettings
from runtime.cluster.store import in_place, publish, publish_tenant, store_url
from runtime.engine.tenant_registry import check_sources
from runtime.format.builds import export, find_build, flags, is_build
from runtime.format.manifest import MANIFEST_FILE, Manifest
from runtime.scheduler.limits import Limits
from runtime.server.run import check_takes_tenants
from runtime.server.service import Service, check_alias
from runtime.system import cpu, hardware
from runtime.system.errors import IngotError
from runtime.system.files import user_path, write_output
from runtime.text.thoughts import Thinking
from ui.commands import thinking
from ui.commands.common import export_options
from ui.terminal.output import tell

if TYPE_CHECKING:  # Ray must not be imported before `connected` has set it up.
    from runtime.cluster.nodes import Node


def check(options: argparse.Namespace) -> None:
    """Refuse options that contradict each other, before any work."""
    if options.max_replicas and options.max_replicas < options.replicas:
        raise IngotError("--max-replicas is below --replicas, which is the least that run. Raise it.")
    if options.device and hardware.parse_address(options.device)[1] is not None:
        raise IngotError("Ray gives each replica its device. Leave the number out of --device.")
    if options.write_config and (options.api_key or options.ray_address):
        raise IngotError("A config holds neither --api-key nor --ray-address. Set INGOT_API_KEY on the cluster's head.")
    if options.write_config and not (options.store and (options.threads or _backend(options) != "cpu")):
        raise IngotError("--write-config needs --store, for nodes to fetch from, and --threads for each replica.")
    options.store = options.store and store_url(options.store)


@contextmanager
def deployed(options: argparse.Namespace) -> Iterator[Service]:
    backend = _backend(options)
    max_replicas = options.max_replicas or options.replicas
    if not options.ray_address:
        _check_room_here(backend, max_replicas)
    builds = [] if options.ray_address else [find_build(options.model, options.device, export_options(options))]
    with tempfile.TemporaryDirectory(prefix="ingot-") as scratch, connected(options.ray_address, backend):
        from runtime.cluster import app, nodes

        found = nodes.list_nodes(backend, scratch)
        remote = [each.name for each in found if not each.shares_disk]
        if remote and not options.store:
            raise IngotError(f"The node {remote[0]} is another machine. Give --store a place that every node can read.")
        threads = options.threads  # On this machine's own Ray, it is lowered to fit.
        if not (threads and options.ray_address):
            threads = nodes.threads_per_replica(found, backend, max_replicas, threads)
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
        return Manifest.load(user_path(options.model)).backend
    return options.backend or hardware.parse_address(options.device or "cpu")[0]


def _check_room_here(backend: str, replicas: int) -> None:
    room, kind = (cpu.cores(), "core") if backend == "cpu" else (len(hardware.devices(backend)), f"{backend} device")
    if replicas > room:
        raise IngotError(
            f"Each replica needs a {kind} of its own, and this machine has {room}."
            " Ask for fewer, or give the --ray-address of a cluster."
        )


def _builds(options: argparse.Namespace, nodes: Sequence[Node]) -> list[Path]:
    """Return a build for each kind of node. They share their weights, so a further one costs only its compiling."""
    given = export_options(options)
    if is_build(options.model):
        return [find_build(options.model, None, given)]
    given["backend"] = _backend(options)
    if options.target:
        targets = [each.strip() for each in options.target.split(",")]
    elif given["backend"] == "cpu":
        targets = [best_target(each) for each in nodes]
    else:
        targets = [each for node in nodes for each in sorted(node.architectures)]
    return [export(options.model, flags(given | {"target": each})) for each in dict.fromkeys(targets or ["host"])]


def best_target(node: Node) -> str:
    native = (each for each in CPU_TARGETS.values() if each.machine == node.machine)
    return next((each.name for each in native if node.features >= {*each.features}), node.machine)


def _settings(options: argparse.Namespace, builds: list[Path], threads: int, scratch: str) -> ClusterSettings:
    """Fill the store. Without one, the builds stay where they are, and the deltas are copied to `scratch`."""
    for each in builds:
        manifest = Manifest.load(each)
        manifest.verify(each)
    Limits(manifest, manifest.backend == "cpu", options.cache_slots, options.window, memory=2**62)  # Nodes differ.
    check_sources(options.deltas, (), manifest)
    check_alias(options.alias, options.deltas)
    if options.delta_dir:
        check_takes_tenants(manifest)
    if manifest.random_weights and is_build(options.model):
        tell(manifest.label)
    store = options.store or scratch
    if options.store:
        tell(f"Copying to {store}", faint=True)
    return ClusterSettings(
        name=options.given_model,
        backend=manifest.backend,
        builds=[
            publish(each, MANIFEST_FILE, store) if options.store else in_place(each, MANIFEST_FILE) for each in builds
        ],
        tenants={name: publish_tenant(source, builds[0], store) for name, source in options.deltas.items()},
        store=store,
        threads=threads,
        alias=options.alias,
        thinking=None if (asked := thinking.chosen(options)) == Thinking() else asked,
        **{name: getattr(options, name) for name in ("delta_dir", "queue", "cache_slots", "window", "speculation")},
    )
