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
from runtime.server.metrics import EngineMetrics, process_metrics
from runtime.server.model import ServedModel
from runtime.server.preprocess import prepare
from runtime.server.protocol import MAX_CHOICES, BaseRequest, EmbeddingRequest, RequestGroup, SamplingRequest, Started
from runtime.server.service import EventBatches, ModelCard, ServiceOptions, check_alias, model_not_found

_SWEEP_SECONDS = 0.5


def prepare_process() -> None:
    """Set up the process for serving. Call it before any thread is started."""
    threading.stack_size(32 * 2**20)  # Compiling a schema recurses in native code, and some defaults are small.
    share_heap()


class LocalService:
    def __init__(self, load: Callable[[], Engine], options: ServiceOptions) -> None:
        prepare_process()
        self.engine = load()
        self._metrics = EngineMetrics(self.engine)
        self._loop = EngineLoop(self.engine.scheduler, self._metrics)
        self.running, self.abort_all = self._loop.running, self._loop.abort_all
        self._served: dict[Tenant, ServedModel] = {}
        self._options, self._replies = options, 0
        check_alias(options.name, self.engine.tenants)
        # Preparing a long prompt takes many times what it then holds. So they take turns, and hold up no short one.
        self._large_requests = ThreadPoolExecutor(1, "large")
        self._tenants_lock = asyncio.Lock()
        self._sweeping: asyncio.Task[None] | None = None

    @property
    def busy_since(self) -> float | None:
        return self._loop.busy_since

    async def model_cards(self) -> list[ModelCard]:
        return [model.card for model in self._models().values()]

    async def generate(self, group: RequestGroup, reservation: Reservation) -> EventBatches:
        arrival_time = time.monotonic()
        models = {name: self._model(name) for name in group.models}
        with self._admitted(sum(map(self._count, group.requests))), ExitStack() as tenants:
            for model in models.values():
                tenants.enter_context(model.tenant.held())
            executor = self._large_requests if reservation.is_large else None
            loop = asyncio.get_running_loop()
            choices, ready = await loop.run_in_executor(executor, prepare, group, models, reservation)
            first = group.models[0]
            started = Started(first, models[first].fingerprint, sum(each.usage().prompt_tokens for each in choices))
            if not choices:
                yield [started, *ready]
                return
            job = Job(choices, group.stream, reservation, arrival_time)
            async with aclosing(self._loop.generate(job, started)) as batches:
                async for events in batches:
                    yield events

    def rename(self, name: str) -> None:
        base = next(iter(self._models().values()))
        base.card = base.card._replace(name=name)

    async def add_tenant(self, name: str, source: DeltaSource) -> ModelCard:
        check_alias(self._options.name, [name])
        await self._change_tenants(partial(self.engine.registry.add, {name: source}))
        return self._model(name).card

    async def remove_tenant(self, name: str) -> None:
        await self._change_tenants(partial(self.engine.registry.remove, self._model(name).tenant.name))

    async def check_health(self) -> None:
        """Do nothing, since the engine was loaded before the first request."""

    async def metrics(self) -> list[Metric]:
        return [*process_metrics(), *await self.engine_metrics()]

    async def engine_metrics(self) -> list[Metric]:
        return await asyncio.to_thread(lambda: list(self._metrics.registry.collect()))

    def _models(self) -> dict[str, ServedModel]:
        """Return the models by name, with the base first."""
        tenants = [self.engine.registry.base, *self.engine.registry.named.values()]
        self._served = {
            each: self._served.get(each) or ServedModel(self.engine, each, self._options) for each in tenants
        }
        return {model.card.name: model for model in self._served.values()}

    def _count(self, request: BaseRequest) -> int:
        """Return how many of the queue's places a request takes. Only so many of its inputs are embedded at once."""
        if isinstance(request, EmbeddingRequest):
            return min(len(request.inputs), MAX_CHOICES, self._options.max_replies)
        return request.n if isinstance(request, SamplingRequest) else 1

    def _model(self, name: str) -> ServedModel:
        models = self._models()
        if name not in models:  # Another thread has just removed the tenant.
            raise model_not_found(name, models)
        return models[name]

    @contextmanager
    def _admitted(self, count: int) -> Iterator[None]:
        """Count so many more replies as running or waiting, or raise if the queue has no room for them."""
        limit = min(MAX_CHOICES, self._options.max_replies)
        if count > limit:
            raise ApiError(f"The request asks for {count} choices, but may have {limit}. Lower n, or split it.", "n")
        if self._replies + count > self._options.max_replies:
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
