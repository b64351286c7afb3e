"""The service that an engine in this process gives."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from prometheus_client import Metric
from starlette.responses import Response

from runtime.engine.engine import Engine
from runtime.format.delta_source import Offer
from runtime.server import heap
from runtime.server.answer import Answer
from runtime.server.budget import Hold, MemoryBudget
from runtime.server.chat import answer_chat
from runtime.server.completions import answer_completion
from runtime.server.demo import DemoRequest, answer_all
from runtime.server.driver import Driver
from runtime.server.fields import ChatRequest
from runtime.server.metrics import Metrics, Traffic
from runtime.server.model import ServedModels
from runtime.server.response import AnswerResponse
from runtime.server.service import Question
from runtime.server.shapes import Model

_SWEEP_SECONDS = 0.5


class OneEngine:
    def __init__(self, load: Callable[[], Engine], queue: int) -> None:
        threading.stack_size(32 * 2**20)  # Compiling a schema recurses in native code, and some defaults are small.
        heap.share_between_threads()
        self.engine = engine = load()
        self.traffic, self._metrics, self._models = Traffic(), Metrics(engine), ServedModels(engine)
        self._driver = Driver(engine.scheduler, self._metrics, queue)
        self.running, self.cut_off = self._driver.running, self._driver.cut_off
        self.budget = MemoryBudget()
        # Preparing a long prompt takes many times what it then holds. So they take turns, and hold up no short one.
        self._for_large = ThreadPoolExecutor(1, "large")
        self._changing = asyncio.Lock()
        self._sweeping: asyncio.Task[None] | None = None

    def cards(self) -> list[Model]:
        return [each.card for each in self._models.all().values()]

    def respond(self, question: Question, names: Sequence[str], scope: str) -> Response:
        models = self._models.named(names)
        tenants = [each.tenant for each in models]

        def answer(hold: Hold) -> Answer:
            if isinstance(question, DemoRequest):
                return answer_all(self.engine, tenants, question, scope, hold)
            if isinstance(question, ChatRequest):
                return answer_chat(models[0], question, scope, hold)
            return answer_completion(models[0], question, scope, hold)

        def prepare(hold: Hold) -> Awaitable[Answer]:
            return asyncio.get_running_loop().run_in_executor(self._for_large if hold.is_large else None, answer, hold)

        choices = len(tenants) if isinstance(question, DemoRequest) else question.choices
        return AnswerResponse(self._driver, self.traffic, tenants, choices, prepare)

    async def add_tenant(self, name: str, offer: Offer) -> Model:
        await self._change(partial(self.engine.roster.add, {name: offer}))
        return self._models.named([name])[0].card

    async def remove_tenant(self, name: str) -> None:
        await self._change(partial(self.engine.roster.remove, name))

    async def check_health(self) -> None:
        """The engine was loaded before the first request."""

    async def metrics(self) -> list[Metric]:
        return await asyncio.to_thread(lambda: list(self._metrics.registry.collect()))

    async def _change(self, work: Callable[[], None]) -> None:
        async with self._changing:  # Changes that wait must not take up the threads that prepare replies.
            await asyncio.to_thread(work)
        heap.trim()
        if self.engine.roster.leaving and not self._sweeping:
            self._sweeping = asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        try:
            while self.engine.roster.leaving:
                await asyncio.sleep(_SWEEP_SECONDS)
                await self._change(self.engine.roster.sweep)
        finally:
            self._sweeping = None
