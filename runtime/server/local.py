"""The `Service` of one engine in this process."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial

from prometheus_client import Metric

from runtime.engine.engine import Engine
from runtime.engine.tenant_registry import Tenant
from runtime.format.delta_source import DeltaSource
from runtime.server.budget import Reservation, share_heap, trim_heap
from runtime.server.engine_loop import EngineLoop, Job
from runtime.server.errors import ApiError
from runtime.server.metrics import EngineMetrics
from runtime.server.model import ServedModel
from runtime.server.preprocess import prepare
from runtime.server.protocol import MAX_CHOICES, RequestGroup, Started
from runtime.server.service import EventBatches, ModelCard, model_not_found

_SWEEP_SECONDS = 0.5


class LocalService:
    def __init__(self, load: Callable[[], Engine], max_replies: int) -> None:
        threading.stack_size(32 * 2**20)  # Compiling a schema recurses in native code, and some defaults are small.
        share_heap()
        self.engine = load()
        self._metrics = EngineMetrics(self.engine)
        self._loop = EngineLoop(self.engine.scheduler, self._metrics)
        self.running, self.abort_all = self._loop.running, self._loop.abort_all
        self._served: dict[Tenant, ServedModel] = {}
        self._replies, self._max_replies = 0, max_replies
        # Preparing a long prompt takes many times what it then holds. So they take turns, and hold up no short one.
        self._large_requests = ThreadPoolExecutor(1, "large")
        self._tenants_lock = asyncio.Lock()
        self._sweeping: asyncio.Task[None] | None = None

    def model_cards(self) -> list[ModelCard]:
        return [model.card for model in self._models().values()]

    async def generate(self, group: RequestGroup, reservation: Reservation) -> EventBatches:
        arrival_time = time.monotonic()
        models = {name: self._model(name) for name in group.models}
        with self._admitted(sum(request.n for request in group.requests)), ExitStack() as tenants:
            for model in models.values():
                tenants.enter_context(model.tenant.held())
            executor = self._large_requests if reservation.is_large else None
            choices = await asyncio.get_running_loop().run_in_executor(executor, prepare, group, models, reservation)
            job = Job(choices, group.stream, reservation, arrival_time)
            first = group.models[0]
            async with aclosing(self._loop.generate(job, Started(first, models[first].fingerprint))) as batches:
                async for events in batches:
                    yield events

    async def add_tenant(self, name: str, source: DeltaSource) -> ModelCard:
        await self._change_tenants(partial(self.engine.registry.add, {name: source}))
        return self._model(name).card

    async def remove_tenant(self, name: str) -> None:
        await self._change_tenants(partial(self.engine.registry.remove, name))

    async def check_health(self) -> None:
        """Do nothing, since the engine was loaded before the first request."""

    async def metrics(self) -> list[Metric]:
        return await asyncio.to_thread(lambda: list(self._metrics.registry.collect()))

    def _models(self) -> dict[str, ServedModel]:
        """Return the models by name, with the base first."""
        tenants = [self.engine.registry.base, *self.engine.registry.named.values()]
        self._served = {each: self._served.get(each) or ServedModel(self.engine, each) for each in tenants}
        return {tenant.name: model for tenant, model in self._served.items()}

    def _model(self, name: str) -> ServedModel:
        models = self._models()
        if name not in models:  # Another thread has just removed the tenant.
            raise model_not_found(name, models)
        return models[name]

    @contextmanager
    def _admitted(self, count: int) -> Iterator[None]:
        """Count so many more replies as running or waiting, or raise if the queue has no room for them."""
        limit = min(MAX_CHOICES, self._max_replies)
        if count > limit:
            raise ApiError(f"The request asks for {count} choices, but may have {limit}. Lower n, or split it.", "n")
        if self._replies + count > self._max_replies:
            message = f"The queue is full, with {self._replies} replies. Try again soon, or raise --queue."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._replies += count
        try:
            yield
        finally:
            self._replies -= count

    async def _change_tenants(self, change: Callable[[], None]) -> None:
        async with self._tenants_lock:  # Changes that wait must not take up the threads that prepare requests.
            await asyncio.to_thread(change)
        trim_heap()
        if self.engine.registry.leaving and not self._sweeping:
            self._sweeping = asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        """Free each removed tenant once its last reply has ended."""
        try:
            while self.engine.registry.leaving:
                await asyncio.sleep(_SWEEP_SECONDS)
                await self._change_tenants(self.engine.registry.sweep)
        finally:
            self._sweeping = None
