"""A replica: one engine, which loads each tenant when it is first asked for it."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing, suppress
from itertools import count
from logging.handlers import QueueHandler
from queue import SimpleQueue

from prometheus_client import Metric
from ray import serve

from runtime.cluster.call import MAX_UNACKNOWLEDGED, GenerateCall, ReplicaOutput
from runtime.cluster.patches import keep_to_loopback
from runtime.cluster.placement import load_engine
from runtime.cluster.settings import ClusterSettings, StoredTenant
from runtime.cluster.store import fetch
from runtime.cluster.watchdog import watch
from runtime.format.delta import DELTA_FILE
from runtime.format.delta_source import DeltaSource
from runtime.server.budget import MemoryBudget
from runtime.server.connections import STALL_SECONDS
from runtime.server.errors import ApiError
from runtime.server.local import LocalService
from runtime.server.protocol import (
    Embedding,
    Event,
    Finished,
    Logprobs,
    ReasoningDelta,
    Started,
    Tokenized,
    ToolCallDelta,
)
from runtime.server.service import ModelCard
from runtime.system import advice

# Ray takes about a millisecond of a core to pass an output on. So a stream's events gather, for so many seconds for
# each open call. Its arrival, its start, its first token and its end do not wait.
_PAUSE, _MAX_PAUSE, _UNPAUSED_OUTPUTS = 0.015, 0.15, 2
_HEARTBEATS = 4  # The least outputs of a call in the time after which the gateway gives a silent replica up.


def portable(event: Event) -> tuple[Event, int]:
    """Return the event with its own tokens' bytes in place of the vocabulary, and an estimate of its memory."""
    if isinstance(event, Started | Finished):
        return event, 200
    if isinstance(event, Embedding):
        return event, 200 + event.vector.nbytes
    size = 200 + sys.getsizeof(event.arguments if isinstance(event, ToolCallDelta) else event.text)
    if isinstance(event, Tokenized):
        return event, size + 40 * (len(event.tokens) + len(event.pieces))
    if isinstance(event, ReasoningDelta) or not event.logprobs:
        return event, size
    scores, bytes_of = event.logprobs
    tokens = set(scores.tokens)
    for _, _, top in scores:
        tokens.update(token for token, _ in top)
        size += 8 * (1 + len(top))
    table = {token: bytes_of(token) for token in tokens}
    return event._replace(logprobs=Logprobs(scores, table.__getitem__)), size + 100 * len(table)


class _Outbox:
    """The events of one call that wait for the gateway. `put` waits while the client is far behind."""

    def __init__(self) -> None:
        self.has_update = asyncio.Event()
        self._events: list[Event] = []
        self._produced = self._taken = self._acknowledged = 0  # Bytes.
        self._has_room = asyncio.Event()

    async def put(self, events: list[Event]) -> None:
        for event, size in map(portable, events):
            while self._produced - self._acknowledged > MAX_UNACKNOWLEDGED:
                self._has_room.clear()
                try:
                    await asyncio.wait_for(self._has_room.wait(), STALL_SECONDS)
                except TimeoutError:  # A replica that is being scaled away hears nothing, and must still finish.
                    self._acknowledged = self._produced
            self._events.append(event)
            self._produced += size
            self.has_update.set()
        self.has_update.set()  # An empty list keeps the client's stream alive.

    def take(self) -> tuple[list[Event], int]:
        taken = self._events, self._produced - self._taken
        self._events, self._taken = [], self._produced
        self.has_update.clear()
        return taken

    def acknowledge(self, size: int) -> None:
        self._acknowledged = max(self._acknowledged, size)
        self._has_room.set()


class Replica:
    async def __init__(self, settings: ClusterSettings) -> None:  # type: ignore[misc]  # Serve awaits it, in our loop.
        keep_to_loopback()
        advice.in_command = True
        self._log = SimpleQueue[logging.LogRecord]()
        logging.getLogger("ingot").addHandler(QueueHandler(self._log))
        self._lifetime = ExitStack()
        self._service = LocalService(lambda: load_engine(settings, self._lifetime), settings.service_options)
        self._lifetime.enter_context(self._service.running())
        self._watchdog = asyncio.create_task(watch(lambda: self._service.busy_since, settings.hang_seconds))
        self._heartbeat = settings.hang_seconds / _HEARTBEATS
        self._budget = MemoryBudget()
        self._loaded: dict[str, StoredTenant | None] = {}  # None while it changes, or after that failed.
        self._tenants_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[ApiError | None]] = set()
        self._outboxes: dict[str, _Outbox] = {}  # By the id of each open call.

    async def describe(self) -> ModelCard:
        return (await self._service.model_cards())[0]

    async def generate(self, call: GenerateCall) -> AsyncIterator[ReplicaOutput]:
        """Yield the call's outputs. The first is empty, and says that the call has arrived."""
        outbox = self._outboxes[call.id] = _Outbox()
        closed = asyncio.get_running_loop().create_future()

        async def fill_outbox() -> ApiError | None:
            try:
                await self._load(call.tenants, call.all_tenants)
            except Exception as error:  # They have loaded once, so this is no fault of the client's.
                return ApiError.of(error, 503)
            closed.add_done_callback(lambda _: task.cancel())  # Any sooner, it could cut a change of tenants short.
            try:
                with self._budget.reserve() as reservation:
                    reservation.add(call.reserved)
                    async with aclosing(self._service.generate(call.group, reservation)) as batches:
                        async for events in batches:
                            await outbox.put(events)
            except Exception as error:
                return ApiError.of(error)
            return None

        task = asyncio.create_task(fill_outbox())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: outbox.has_update.set())
        try:
            for number in count():
                is_last = task.done()
                log = [self._log.get().getMessage() for _ in range(self._log.qsize())]
                yield ReplicaOutput(*outbox.take(), log, is_last, task.result() if is_last else None)
                if is_last:
                    return
                if number >= _UNPAUSED_OUTPUTS:
                    await asyncio.wait([task], timeout=min(_PAUSE * len(self._tasks), _MAX_PAUSE))
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._heartbeat):
                        await outbox.has_update.wait()
        finally:
            closed.set_result(None)
            self._outboxes.pop(call.id, None)

    async def acknowledge(self, call_id: str, size: int) -> None:
        """Note that the gateway has consumed so many bytes of a call's events, if this replica has that call."""
        if outbox := self._outboxes.get(call_id):
            outbox.acknowledge(size)

    async def try_tenant(self, name: str, tenant: StoredTenant, all_tenants: list[str]) -> ModelCard | ApiError:
        async def load() -> ModelCard | ApiError:
            try:
                await self._load({name: tenant}, all_tenants)
            except Exception as error:
                return ApiError.of(error)
            return next(card for card in await self._service.model_cards() if card.name == name)

        return await asyncio.shield(load())

    async def keep_only(self, names: list[str]) -> None:
        async with self._tenants_lock:
            await self._drop_others(names)

    async def report(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, await self._service.metrics()

    async def _load(self, wanted: Mapping[str, StoredTenant], all_tenants: Collection[str]) -> None:
        """Give the engine just these versions of the tenants. It keeps them at least until the caller next awaits."""
        if all(self._loaded.get(name) == tenant for name, tenant in wanted.items()):
            return
        async with AsyncExitStack() as stack:
            hold, folders = stack.enter_context(ExitStack()), {}
            for name, tenant in wanted.items():
                folders[name] = await asyncio.to_thread(fetch, tenant.delta, DELTA_FILE, hold=hold)
            await stack.enter_async_context(self._tenants_lock)
            await self._drop_others({*all_tenants, *wanted})
            for name, tenant in wanted.items():
                if self._loaded.get(name) != tenant:
                    self._loaded[name] = None
                    source = DeltaSource(folders[name], None, tenant.conv_template, tenant.system_prompt)
                    await self._service.add_tenant(name, source)
                    self._loaded[name] = tenant

    async def _drop_others(self, kept: Collection[str]) -> None:
        for name in [each for each in self._loaded if each not in kept]:
            del self._loaded[name]
            if name in self._service.engine.tenants:
                await self._service.remove_tenant(name)
