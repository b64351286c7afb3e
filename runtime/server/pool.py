"""The `Service` of every model that has been built. Each is loaded when it is asked for, and unloaded to make room."""

import asyncio
import gc
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from runtime.engine.engine import Engine
from runtime.engine.grammars import Grammars
from runtime.engine.prompts import Prompts
from runtime.format.delta_source import DeltaSource
from runtime.format.manifest import MANIFEST_FILE, Manifest
from runtime.scheduler.cache_sizes import DeviceMemory
from runtime.scheduler.limits import Limits
from runtime.server.budget import Reservation, trim_heap
from runtime.server.errors import SHUTTING_DOWN, ApiError
from runtime.server.local import LocalService, prepare_process
from runtime.server.metrics import labelled, process_metrics
from runtime.server.model import base_card
from runtime.server.protocol import BaseRequest, RequestGroup, Started
from runtime.server.service import EventBatches, ModelCard, ServiceOptions, model_not_found
from runtime.system.errors import IngotError
from runtime.system.hardware import Hardware, host_memory

_log = logging.getLogger("ingot").warning

_LEAST_GPU_CACHE = 4 * 2**30


class BuiltModel(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    folder: Path
    manifest: Manifest
    devices: list[Hardware]  # Of each shard.


class _Entry(NamedTuple):
    """A model that can be loaded."""

    built: BuiltModel
    card: ModelCard
    memory: Counter[str]  # By device: the bytes of its weights, and of as much cache as it keeps.
    gpu_memory: int | None  # That its engine may plan with.


@dataclass(eq=False)
class _Loaded:
    entry: _Entry
    service: LocalService
    lifetime: ExitStack
    users: int = 0
    is_leaving: bool = False  # If so it takes no new request, since another model waits for its memory.
    is_idle: asyncio.Event = field(default_factory=asyncio.Event)
    used_at: float = 0.0
    expires: float = inf


class PoolService:
    """`find_builds` is the only source of names, so no request can name a path or start a download.

    The models on a device may take `max_memory` bytes together, or else most of what it has.
    """

    def __init__(
        self,
        find_builds: Callable[[], Sequence[BuiltModel]],
        engine_options: dict[str, Any],
        options: ServiceOptions,
        keep_alive: float,
        max_memory: int | None = None,
    ) -> None:
        prepare_process()
        self._find_builds, self._engine_options, self._options = find_builds, engine_options, options
        self._keep_alive, self._max_memory = keep_alive, max_memory
        self._described: dict[tuple[Path, str], _Entry | None] = {}
        self._entries = self._scan()  # By name.
        self._loaded: dict[Path, _Loaded] = {}
        self._scan_lock, self._load_lock = asyncio.Lock(), asyncio.Lock()
        self._loading: asyncio.Task[None] | None = None
        self._waiting = 0
        self._is_stopping = False

    @contextmanager
    def running(self) -> Iterator[None]:
        sweeping = asyncio.create_task(self._unload_expired())
        try:
            yield
        finally:
            sweeping.cancel()
            for model in self._loaded.values():
                model.lifetime.close()

    async def model_cards(self) -> list[ModelCard]:
        async with self._scan_lock:
            self._entries = await asyncio.to_thread(self._scan)
        expiries = {folder: inf if each.users else each.expires for folder, each in self._loaded.items()}
        return [each.card._replace(expires=expiries.get(each.built.folder)) for each in self._entries.values()]

    async def generate(self, group: RequestGroup, reservation: Reservation) -> EventBatches:
        (name,), request = group.models, group.requests[0]
        if not (entry := self._entries.get(name)):
            raise model_not_found(name, self._entries)
        if type(request) is BaseRequest and request.keep_alive == 0 and entry.built.folder not in self._loaded:
            yield [Started(name, "")]  # It asks only that the model be unloaded.
            return
        async with self._using(
            entry, self._keep_alive if request.keep_alive is None else request.keep_alive
        ) as service:
            service.rename(name)  # A later build may have taken the name that it was loaded under.
            async with aclosing(service.generate(group, reservation)) as batches:
                async for events in batches:
                    yield events

    async def add_tenant(self, name: str, source: DeltaSource) -> ModelCard:
        raise ApiError("A server of many models has no tenants. Serve their base by name.", status=403)

    async def remove_tenant(self, name: str) -> None:
        await self.add_tenant(name, DeltaSource(""))

    async def check_health(self) -> None:
        """Do nothing, since a model that fails to load fails only its own requests."""

    async def metrics(self) -> list[Metric]:
        reports = [(each.entry.card.name, await each.service.engine_metrics()) for each in [*self._loaded.values()]]
        count = GaugeMetricFamily("ingot_models_loaded", "Those that are in memory now.", len(reports))
        return [*process_metrics(), count, *labelled(reports, "model")]

    def abort_all(self) -> None:
        self._is_stopping = True
        for model in self._loaded.values():
            model.service.abort_all()

    def _scan(self) -> dict[str, _Entry]:
        """List the models. Each build is read once, as its card needs its tokenizer."""
        builds = {(each.folder, each.manifest.checksum): each for each in self._find_builds()}
        known = self._described
        self._described = {key: known[key] if key in known else self._describe(each) for key, each in builds.items()}
        return {
            built.name: entry._replace(built=built, card=entry.card._replace(name=built.name, aliases=built.aliases))
            for key, built in builds.items()
            if (entry := self._described[key])
        }

    def _describe(self, built: BuiltModel) -> _Entry | None:
        manifest, options = built.manifest, self._engine_options
        memories = [DeviceMemory()] * len(built.devices)
        for at, device in enumerate(built.devices):
            if (
                device.backend != "cpu"
                and not (options["cache_slots"] or isinstance(options["window"], int))
                and (whole := device.memory)
            ):
                # A cache that took all of it would leave no room for a second model.
                memories[at] = DeviceMemory(min(whole, manifest.shard_bytes(at) + max(whole // 4, _LEAST_GPU_CACHE)))
        try:
            limits = Limits(manifest, options["cache_slots"], options["window"], memories)
            prompts = Prompts.of_build(built.folder, manifest)
            created = int((built.folder / MANIFEST_FILE).stat().st_mtime)
        except Exception as error:  # The tokenizer's library raises nothing narrower.
            _log(f"warning: {built.name} is not served. {error}")
            return None
        card = base_card(manifest, prompts, limits.per_sequence, Grammars(prompts, built.name))
        taken = Counter({built.devices[0].address: card.size - manifest.weight_bytes})  # Its code and tokenizer.
        for at, device in enumerate(built.devices):
            taken[device.address] += manifest.shard_bytes(at) + limits.usual_bytes[at]
        return _Entry(built, card._replace(created=created), taken, max(each.size or 0 for each in memories) or None)

    @asynccontextmanager
    async def _using(self, entry: _Entry, keep_alive: float) -> AsyncIterator[LocalService]:
        model = self._loaded.get(entry.built.folder)
        if not model or model.is_leaving:
            model = await self._wait_for_load(entry)
        model.users += 1
        model.is_idle.clear()
        try:
            yield model.service
        finally:
            model.users -= 1
            model.used_at, model.expires = time.monotonic(), time.time() + keep_alive
            if not model.users:
                model.service.engine.listing.set_expiry(model.expires if keep_alive < inf else None)
                model.is_idle.set()

    async def _wait_for_load(self, entry: _Entry) -> _Loaded:
        """Load a model, in the order of asking. It cannot be unloaded before the caller next awaits."""
        if self._waiting >= self._options.max_replies:
            message = "The queue is full of requests that wait for a model. Try again soon, or raise --queue."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._waiting += 1
        try:
            async with self._load_lock:
                if self._loading:  # Its client may have left, but a load cannot be stopped.
                    await asyncio.wait([self._loading])
                if entry.built.folder not in self._loaded:
                    for device in entry.built.devices:
                        await self._make_room(entry, device)
                    self._loading = asyncio.create_task(self._load(entry))
                    await asyncio.wait([self._loading])
                if self._is_stopping:
                    raise ApiError(SHUTTING_DOWN, status=503)
                if not (model := self._loaded.get(entry.built.folder)):
                    raise ApiError(f"{entry.card.name} could not be loaded. The server's log says why.", status=500)
                return model
        finally:
            self._waiting -= 1

    async def _make_room(self, entry: _Entry, device: Hardware) -> None:
        """Unload the least recently used models of the device until this one fits, each once its replies have ended."""
        total = host_memory() * 3 // 4 if device.backend == "cpu" or device.is_software else (device.memory or 0) * 0.9
        while others := [each for each in self._loaded.values() if device.address in each.entry.memory]:
            if sum(each.memory[device.address] for each in [entry, *(each.entry for each in others)]) <= (
                self._max_memory or total
            ):
                return
            victim = min(others, key=lambda each: (bool(each.users), each.used_at))
            del others
            victim.is_leaving = True
            try:
                await victim.is_idle.wait()
            finally:
                victim.is_leaving = False
            folder = victim.entry.built.folder
            del victim
            await self._unload(folder)

    async def _load(self, entry: _Entry) -> None:
        built, began = entry.built, time.monotonic()
        options = {
            **self._engine_options,
            "device": built.manifest.address(built.devices),
            "gpu_memory": entry.gpu_memory,
        }

        def load() -> LocalService:
            return LocalService(lambda: Engine(built.folder, **options), self._options._replace(name=built.name))

        try:
            service = await asyncio.to_thread(load)
        except Exception as error:
            _log(f"error: {built.name} could not be loaded. {error if isinstance(error, IngotError) else repr(error)}")
            return
        model = self._loaded[built.folder] = _Loaded(
            entry, service, ExitStack(), expires=time.time() + self._keep_alive
        )
        model.lifetime.enter_context(service.running())
        model.is_idle.set()
        _log(f"Loaded {built.manifest.label} in {time.monotonic() - began:.1f} s. {service.engine.limits}")

    async def _unload(self, folder: Path) -> None:
        model = self._loaded.pop(folder)
        name, lifetime = model.entry.card.name, model.lifetime
        del model
        await asyncio.to_thread(lifetime.close)  # It waits for any step that an aborted request left running.
        gc.collect()  # An engine's parts refer to each other.
        trim_heap()
        _log(f"Unloaded {name}")

    async def _unload_expired(self) -> None:
        def expired() -> list[Path]:
            return [folder for folder, each in self._loaded.items() if not each.users and each.expires <= time.time()]

        while True:
            await asyncio.sleep(0.25)
            if expired():
                async with self._load_lock:
                    while folders := expired():
                        await self._unload(folders[0])
