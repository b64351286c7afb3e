"""The service that replicas give together. It keeps the list of tenants, so that no replica's death loses any."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response

from runtime.cluster.call import Call, delta_id
from runtime.cluster.deltas import publish_tenant
from runtime.cluster.marks import marks
from runtime.cluster.relay import ANSWER_SECONDS, WAIT_SECONDS, Relay, as_refusals, ask_all
from runtime.cluster.settings import Settings, StoredTenant
from runtime.cluster.store import fetch
from runtime.engine.tenant_registry import check_offers, check_removal
from runtime.format.delta_source import Offer
from runtime.format.manifest import MANIFEST_FILE, TOKENIZER_FILE, Manifest
from runtime.server.budget import MemoryBudget
from runtime.server.errors import Refusal
from runtime.server.metrics import Traffic
from runtime.server.service import Question
from runtime.server.shapes import Model


class Gateway:
    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        self.traffic, self._replicas, self._settings = Traffic(), replicas, settings
        self.budget = MemoryBudget()
        self._build = fetch(settings.builds[0], MANIFEST_FILE, only=[TOKENIZER_FILE])
        self._manifest = Manifest.load(self._build)
        self._cards: dict[str, Model] = {}
        self._tenants: dict[str, StoredTenant] = {}
        self._changing, self._stopping = asyncio.Lock(), asyncio.Event()

    async def start(self) -> None:
        """Waits for the first replica."""
        self._cards[self._manifest.model] = await self._replicas.describe.remote()
        for name, tenant in self._settings.tenants.items():
            await self._list(name, tenant)

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def cards(self) -> list[Model]:
        return list(self._cards.values())

    def respond(self, question: Question, names: Sequence[str], scope: str) -> Response:
        tenants = {name: self._tenants[name] for name in names if name in self._tenants}
        call = Call(question, list(names), tenants, list(self._tenants), scope, marks(question, names, scope))
        return Relay(self._replicas, call, self.traffic, self._stopping)

    async def add_tenant(self, name: str, offer: Offer) -> Model:
        assert self._settings.store
        async with self._changing:
            check_offers({name: offer}, self._tenants, self._manifest)
            tenant = await asyncio.to_thread(publish_tenant, offer, self._build, self._settings.store)
            return await self._list(name, tenant)

    async def remove_tenant(self, name: str) -> None:
        check_removal(name, self._manifest)
        async with self._changing:
            self._tenants.pop(name, None)
            self._cards.pop(name, None)
            await ask_all(self._replicas, "keep_only", list(self._tenants))

    async def check_health(self) -> None:
        try:
            await self._ask(self._replicas.describe.remote(), ANSWER_SECONDS)
        except Refusal:  # That may have gone to one that has just died.
            if not await ask_all(self._replicas, "describe"):
                raise

    async def metrics(self) -> list[Metric]:
        reports, families = await ask_all(self._replicas, "report"), dict[str, Metric]()
        for replica, its_families in reports:
            for each in its_families:
                family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
                family.samples += [one._replace(labels={**one.labels, "replica": replica}) for one in each.samples]
        return [GaugeMetricFamily("ingot_replicas", "Those that answered just now.", len(reports)), *families.values()]

    def cut_off(self) -> None:
        self._stopping.set()

    async def _list(self, name: str, tenant: StoredTenant) -> Model:
        """Once one replica has loaded it. The others do when they are first asked for it."""
        trial = self._replicas.options(method_name="try_tenant", multiplexed_model_id=delta_id(tenant))
        card: Model = await self._ask(trial.remote(name, tenant, list(self._tenants)), WAIT_SECONDS)
        self._tenants[name], self._cards[name] = tenant, card
        return card

    async def _ask(self, response: Any, seconds: float) -> Any:
        try:
            with as_refusals():
                answer = await asyncio.wait_for(response, seconds)
        finally:
            response.cancel()
        if isinstance(answer, Refusal):
            raise answer
        return answer
