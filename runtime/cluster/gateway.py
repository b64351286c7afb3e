"""The `Service` of all the replicas together. It keeps the list of tenants, so that no replica's death loses any."""

import asyncio
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from ray.serve.handle import DeploymentHandle

from runtime.cluster.call import GenerateCall
from runtime.cluster.prefix_hashes import prefix_hashes
from runtime.cluster.relay import STATUS_SECONDS, WAIT_SECONDS, as_api_errors, broadcast, relay
from runtime.cluster.settings import ClusterSettings, StoredTenant
from runtime.cluster.store import fetch, publish_tenant
from runtime.engine.tenant_registry import check_offers, check_removal
from runtime.format.delta_source import Offer
from runtime.format.manifest import MANIFEST_FILE, TOKENIZER_FILE, Manifest
from runtime.server.budget import Reservation
from runtime.server.errors import ApiError
from runtime.server.protocol import RequestGroup
from runtime.server.service import EventBatches, ModelCard


class Gateway:
    def __init__(self, replicas: DeploymentHandle, settings: ClusterSettings) -> None:
        self._replicas, self._settings = replicas, settings
        self._build = fetch(settings.builds[0], MANIFEST_FILE, only=[TOKENIZER_FILE])
        self._manifest = Manifest.load(self._build)
        self._cards: dict[str, ModelCard] = {}
        self._tenants: dict[str, StoredTenant] = {}
        self._tenants_lock = asyncio.Lock()
        self._stopping = asyncio.Event()

    async def start(self) -> None:
        """Wait for the first replica, and register the tenants that the settings name."""
        self._cards[self._manifest.model] = await self._replicas.describe.remote()
        for name, tenant in self._settings.tenants.items():
            await self._register(name, tenant)

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def model_cards(self) -> list[ModelCard]:
        return list(self._cards.values())

    def generate(self, group: RequestGroup, reservation: Reservation) -> EventBatches:
        tenants = {name: self._tenants[name] for name in group.models if name in self._tenants}
        call = GenerateCall(group, tenants, list(self._tenants), prefix_hashes(group), reservation.size)
        return relay(self._replicas, call, reservation, self._stopping)

    async def add_tenant(self, name: str, source: Offer) -> ModelCard:
        assert self._settings.store
        async with self._tenants_lock:
            check_offers({name: source}, self._tenants, self._manifest)
            tenant = await asyncio.to_thread(publish_tenant, source, self._build, self._settings.store)
            return await self._register(name, tenant)

    async def remove_tenant(self, name: str) -> None:
        check_removal(name, self._manifest)
        async with self._tenants_lock:
            self._tenants.pop(name, None)
            self._cards.pop(name, None)
            await broadcast(self._replicas, "keep_only", list(self._tenants))

    async def check_health(self) -> None:
        try:
            await _result(self._replicas.describe.remote(), STATUS_SECONDS)
        except ApiError:  # That may have gone to one that has just died.
            if not await broadcast(self._replicas, "describe"):
                raise

    async def metrics(self) -> list[Metric]:
        reports = await broadcast(self._replicas, "report")
        merged: dict[str, Metric] = {}
        for replica, families in reports:
            for each in families:
                family = merged.setdefault(each.name, Metric(each.name, each.documentation, each.type))
                family.samples += [one._replace(labels={**one.labels, "replica": replica}) for one in each.samples]
        return [GaugeMetricFamily("ingot_replicas", "Those that answered just now.", len(reports)), *merged.values()]

    def abort_all(self) -> None:
        self._stopping.set()

    async def _register(self, name: str, tenant: StoredTenant) -> ModelCard:
        """List the tenant once one replica has loaded it. The others load it when they are first asked for it."""
        trial = self._replicas.options(method_name="try_tenant", multiplexed_model_id=tenant.delta_id)
        card: ModelCard = await _result(trial.remote(name, tenant, list(self._tenants)), WAIT_SECONDS)
        self._tenants[name], self._cards[name] = tenant, card
        return card


async def _result(response: Any, seconds: float) -> Any:
    """Wait for what a replica returns, and raise it if it is an error."""
    try:
        with as_api_errors():
            result = await asyncio.wait_for(response, seconds)
    finally:
        response.cancel()
    if isinstance(result, ApiError):
        raise result
    return result
