"""A replica: one engine, with the tenants that have been asked of it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import ExitStack
from itertools import count
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue

from prometheus_client import Metric
from ray import serve
from starlette.types import Message

from runtime.cluster.call import MOST_UNACKNOWLEDGED, Call, Part, Sent, delta_id, is_last
from runtime.cluster.patches import keep_to_loopback
from runtime.cluster.placement import load_engine
from runtime.cluster.settings import Settings, Stored, StoredTenant
from runtime.cluster.store import fetch
from runtime.format.delta import DELTA_FILE
from runtime.format.delta_source import Offer
from runtime.format.layout import MOST_TENANTS
from runtime.server.budget import HOLD
from runtime.server.connections import STALL_SECONDS
from runtime.server.errors import Refusal
from runtime.server.one_engine import OneEngine
from runtime.server.shapes import Model

# Ray takes about a millisecond of a core to pass a part on. So a stream's tokens gather, for so many seconds for each
# open call. Its arrival, its headers, its first token and its end do not wait.
_PAUSE, _LONGEST_PAUSE, _PROMPT_PARTS = 0.015, 0.15, 2


class _Outbox:
    """The messages of one answer that wait for the gateway. `send` waits while its client is far behind."""

    def __init__(self) -> None:
        self.queue = asyncio.Queue[Sent]()
        self._sent = self._acknowledged = 0  # Bytes.
        self._has_moved = asyncio.Event()

    async def send(self, message: Message) -> None:
        while self._sent - self._acknowledged > MOST_UNACKNOWLEDGED:
            self._has_moved.clear()
            try:
                await asyncio.wait_for(self._has_moved.wait(), STALL_SECONDS)
            except TimeoutError:  # A replica that is being scaled away hears nothing, and must still end its replies.
                self._acknowledged = self._sent
        self._sent += len(message.get("body", b""))
        self.queue.put_nowait(message)

    def acknowledge(self, size: int) -> None:
        self._acknowledged = max(self._acknowledged, size)
        self._has_moved.set()


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Serve awaits it, in our loop.
        keep_to_loopback()
        self._log = SimpleQueue[logging.LogRecord]()
        logging.getLogger("ingot").addHandler(QueueHandler(self._log))
        self._service, self._lifetime = OneEngine(lambda: load_engine(settings), settings.queue), ExitStack()
        self._lifetime.enter_context(self._service.running())
        self._held: dict[str, StoredTenant | None] = {}  # None while it changes, or after that failed.
        self._changing, self._answering = asyncio.Lock(), set[asyncio.Task[None]]()
        self._outboxes: dict[str, _Outbox] = {}  # By the id of each open call.

    async def describe(self) -> Model:
        return self._service.cards()[0]

    async def answer(self, call: Call) -> AsyncIterator[Part]:
        """The first part sends nothing, and says that the call has arrived."""
        outbox = self._outboxes[call.id] = _Outbox()
        sent, left = outbox.queue, asyncio.Event()

        async def receive() -> Message:
            await left.wait()
            return {"type": "http.disconnect"}

        async def respond() -> None:
            try:
                await self._hold(call.tenants, call.listed)
            except Exception as error:  # They have loaded once, so this is no fault of the client's.
                return sent.put_nowait(Refusal.of(error, 503))
            try:
                with self._service.budget.hold() as hold:
                    hold.add(call.held)
                    response = self._service.respond(call.question, call.names, call.scope)
                    await response({"type": "http", HOLD: hold}, receive, outbox.send)
            except Exception as error:
                sent.put_nowait(Refusal.of(error))

        self._answering.add(task := asyncio.create_task(respond()))
        task.add_done_callback(self._answering.discard)
        try:
            ready: list[Sent] = []
            for number in count():
                yield Part(ready, [self._log.get().getMessage() for _ in range(self._log.qsize())])
                if ready and is_last(ready[-1]):
                    return
                if number >= _PROMPT_PARTS:
                    await asyncio.wait([task], timeout=min(_PAUSE * len(self._answering), _LONGEST_PAUSE))
                ready = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
        finally:
            left.set()  # Cancelling the task could cut a change of tenants short.
            self._outboxes.pop(call.id, None)

    async def acknowledge(self, call_id: str, size: int) -> None:
        """The gateway has passed on so many bytes of that call's answer, if this replica has it."""
        if outbox := self._outboxes.get(call_id):
            outbox.acknowledge(size)

    async def try_tenant(self, name: str, tenant: StoredTenant, listed: list[str]) -> Model | Refusal:
        async def load() -> Model | Refusal:
            try:
                await self._hold({name: tenant}, listed)
            except Exception as error:
                return Refusal.of(error)
            return next(each for each in self._service.cards() if each["id"] == name)

        return await asyncio.shield(load())

    async def keep_only(self, listed: list[str]) -> None:
        async with self._changing:
            await self._drop_others(listed)

    async def report(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, await self._service.metrics()

    async def _hold(self, wanted: Mapping[str, StoredTenant], listed: Collection[str]) -> None:
        """On return the engine has just these versions, until the caller next awaits."""
        if all(self._held.get(name) == each for name, each in wanted.items()):
            return
        folders = {name: await self._delta(delta_id(each)) for name, each in wanted.items()}
        async with self._changing:
            await self._drop_others({*listed, *wanted})
            for name, each in wanted.items():
                if self._held.get(name) != each:
                    self._held[name] = None
                    await self._service.add_tenant(
                        name, Offer(folders[name], None, each.conv_template, each.system_prompt)
                    )
                    self._held[name] = each

    async def _drop_others(self, listed: Collection[str]) -> None:
        for name in [each for each in self._held if each not in listed]:
            del self._held[name]
            if name in self._service.engine.tenants:
                await self._service.remove_tenant(name)

    @serve.multiplexed(max_num_models_per_replica=MOST_TENANTS)
    async def _delta(self, model_id: str) -> Path:
        """Serve then tells the router that this replica has it."""
        sha256, _, url = model_id.partition("@")
        return await asyncio.to_thread(fetch, Stored(url=url, sha256=sha256), DELTA_FILE)
