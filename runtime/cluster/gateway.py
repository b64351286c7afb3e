"""The `Service` of all the replicas together. It keeps the list of tenants, so that no replica's death loses any."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from runtime.cluster.call import MAX_UNACKNOWLEDGED, GenerateCall, ReplicaOutput
from runtime.cluster.prefix_hashes import prefix_hashes
from runtime.cluster.replay import Diverged, Replay, with_seeds
from runtime.cluster.settings import ClusterSettings, StoredTenant
from runtime.cluster.store import fetch, publish_tenant
from runtime.cluster.upkeep import prune_store
from runtime.engine.tenant_registry import check_removal, check_sources
from runtime.format.delta_source import DeltaSource
from runtime.format.manifest import MANIFEST_FILE, TOKENIZER_FILE, Manifest
from runtime.server.budget import Reservation
from runtime.server.errors import SHUTTING_DOWN, ApiError
from runtime.server.metrics import labelled
from runtime.server.protocol import Event, RequestGroup
from runtime.server.response import ends_before
from runtime.server.service import EventBatches, ModelCard, check_alias
from runtime.system.errors import first_line

_WAIT_SECONDS = 120  # For a replica to take a call, which is long enough to start another.
_STATUS_SECONDS = 3  # For a replica to say how it is.
_TRIES, _LISTING_TRIES = 3, 20
_PRUNE_SECONDS = 600
_LOST = "replica_lost"


class Gateway:
    def __init__(self, replicas: DeploymentHandle, settings: ClusterSettings) -> None:
        self._replicas, self._settings = replicas, settings
        self._hold = ExitStack()
        self._build = fetch(settings.builds[0], MANIFEST_FILE, [TOKENIZER_FILE], self._hold)
        self._manifest = Manifest.load(self._build)
        self._cards: dict[str, ModelCard] = {}
        self._tenants: dict[str, StoredTenant] = {}
        self._tenants_lock = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._published = {each.delta.url for each in settings.tenants.values()}  # Since the last pruning.
        self._leaving = set[str]()

    async def start(self, running: int = 1) -> None:
        """Wait for a replica, and register the tenants that the settings name.

        The router hears of replicas a moment after they are `running`, so it is given a while to learn of them all.
        """
        base = await self._replicas.describe.remote()
        for _ in range(_LISTING_TRIES):
            if len(await _broadcast(self._replicas, "describe")) >= running:
                break
            await asyncio.sleep(0.1)
        self._cards[base.name] = base
        for name, tenant in self._settings.tenants.items():
            await self._register(name, tenant)

    @contextmanager
    def running(self) -> Iterator[None]:
        pruning = asyncio.create_task(self._prune_store())
        try:
            yield
        finally:
            pruning.cancel()

    async def model_cards(self) -> list[ModelCard]:
        return list(self._cards.values())

    async def generate(self, group: RequestGroup, reservation: Reservation) -> EventBatches:
        """Yield a replica's events. If it is lost, another takes over from the start.

        So events that are not streamed are kept until the end. Memory is reserved for all beyond `MAX_UNACKNOWLEDGED`.
        """
        tenants = {name: self._tenants[name] for name in group.models if name in self._tenants}
        routing = prefix_hashes(group), next(iter(tenants.values())) if len(tenants) == 1 else None
        call = GenerateCall(with_seeds(group), tenants, list(self._tenants), *routing, reservation.size)
        covered, replay = MAX_UNACKNOWLEDGED, Replay()
        for tries_left in reversed(range(_TRIES)):
            kept: list[Event] = []
            size, has_started = 0, False
            replay.restart()
            try:
                async with aclosing(self._outputs(call)) as outputs:
                    async for output in outputs:
                        has_started = True
                        kept += replay.new(output.events) if group.stream else output.events
                        size += output.size
                        if size > covered:
                            reservation.add(size - covered)
                            covered = size
                        if group.stream or (output.is_last and not output.error):
                            yield kept
                            kept, size = [], 0
                return
            except Diverged:
                raise _lost("the next one's tokens differed") from None
            except ApiError as error:
                if not tries_left:
                    raise
                if error.status == 429 and not has_started and (call.hashes or call.routed_by):
                    call = replace(call, hashes=None, routed_by=None)  # Another replica may have room.
                elif error.code != _LOST:
                    raise

    async def add_tenant(self, name: str, source: DeltaSource) -> ModelCard:
        assert self._settings.store
        async with self._tenants_lock:
            check_alias(self._settings.alias, [name])
            check_sources({name: source}, self._tenants, self._manifest)
            tenant = await asyncio.to_thread(publish_tenant, source, self._build, self._settings.store)
            self._published.add(tenant.delta.url)
            return await self._register(name, tenant)

    async def remove_tenant(self, name: str) -> None:
        check_removal(self._manifest.model if name == self._settings.alias else name, self._manifest)
        async with self._tenants_lock:
            self._tenants.pop(name, None)
            self._cards.pop(name, None)
            await _broadcast(self._replicas, "keep_only", list(self._tenants))

    async def check_health(self) -> None:
        try:
            await _result(self._replicas.describe.remote(), _STATUS_SECONDS)
        except ApiError:  # That may have gone to one that has just died.
            if not await _broadcast(self._replicas, "describe"):
                raise

    async def metrics(self) -> list[Metric]:
        reports = await _broadcast(self._replicas, "report")
        count = GaugeMetricFamily("ingot_replicas", "Those that answered just now.", len(reports))
        return [count, *labelled(reports, "replica")]

    def abort_all(self) -> None:
        self._stopping.set()

    async def _prune_store(self) -> None:
        """Keep the store tidy. A removed tenant's delta stays for one more round, since open calls may name it."""
        while store := self._settings.store:
            async with self._tenants_lock:
                current = {each.delta.url for each in self._tenants.values()}
                needed = {each.url for each in self._settings.builds} | current | self._published
                try:
                    await asyncio.to_thread(prune_store, store, needed, self._leaving - needed)
                except Exception as error:  # Each store's library has errors of its own.
                    logging.getLogger("ingot").warning(f"warning: cannot prune {store} ({first_line(error)}).")
                self._leaving, self._published = needed - current, current
            await asyncio.sleep(_PRUNE_SECONDS)

    async def _register(self, name: str, tenant: StoredTenant) -> ModelCard:
        """List the tenant once one replica has loaded it. The others load it when they are first asked for it."""
        trial = self._replicas.try_tenant
        card: ModelCard = await _result(trial.remote(name, tenant, list(self._tenants)), _WAIT_SECONDS)
        self._tenants[name], self._cards[name] = tenant, card
        return card

    async def _outputs(self, call: GenerateCall) -> AsyncGenerator[ReplicaOutput, None]:
        """Send the call to one replica, and yield its outputs from `Started` on. Raise any error that it ends with."""
        method = self._replicas.options(method_name="generate", stream=True)
        stream: Any = method.remote(call)
        consumed = acknowledged = 0  # Bytes.

        async def receive(has_arrived: bool) -> ReplicaOutput:
            nonlocal acknowledged
            if consumed - acknowledged >= MAX_UNACKNOWLEDGED // 2:
                acknowledged = consumed
                await _broadcast(self._replicas, "acknowledge", call.id, consumed)  # Serve can only tell them all.
            try:
                async with asyncio.timeout(self._settings.hang_seconds if has_arrived else _WAIT_SECONDS):
                    output = await anext(stream)
            except TimeoutError:
                if has_arrived:
                    raise _lost("it fell silent") from None
                raise
            for line in output.log:
                logging.getLogger("ingot").warning(line)
            if output.is_last:
                await anext(stream, None)  # So that the router hears of the end before the client's next request.
                unless_ended.pop_all()
            return output

        with _as_api_errors(), ExitStack() as unless_ended:
            unless_ended.callback(stream.cancel)
            output = None
            while not (output and output.is_last):
                receiving = asyncio.create_task(receive(bool(output)))
                if not await ends_before(receiving, self._stopping.wait()):
                    raise ApiError(SHUTTING_DOWN, status=503)
                output = receiving.result()
                consumed += output.size
                if consumed:
                    yield output
            if output.error:
                raise output.error


async def _result(response: Any, seconds: float) -> Any:
    """Wait for what a replica returns, and raise it if it is an error."""
    try:
        with _as_api_errors():
            result = await asyncio.wait_for(response, seconds)
    finally:
        response.cancel()
    if isinstance(result, ApiError):
        raise result
    return result


@contextmanager
def _as_api_errors() -> Iterator[None]:
    """Turn Ray's errors from a call to a replica into `ApiError`s."""
    try:
        yield
    except BackPressureError:
        message = "The queue is full. Try again soon, or raise --queue."
        raise ApiError(message, status=429, code="rate_limit_exceeded") from None
    except (TimeoutError, DeploymentUnavailableError):
        raise ApiError("No replica is running. Try again once one has started.", status=503) from None
    except RayError as error:  # Its text may quote a prompt.
        raise _lost(type(error).__name__) from None


def _lost(cause: str) -> ApiError:
    logging.getLogger("ingot").warning(f"warning: a replica was lost during a request ({cause}).")
    return ApiError("The replica that was answering has stopped. Send the request again.", status=503, code=_LOST)


async def _broadcast(replicas: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """Call every replica, and return the live ones' results. Serve's async form gives up on all if one is dead."""
    with suppress(ApiError), _as_api_errors():
        responses = replicas.broadcast(method, *arguments)
        results = await asyncio.to_thread(responses.results, timeout_s=_STATUS_SECONDS, return_exceptions=True)
        return [each for each in results if not isinstance(each, Exception)]
    return []
