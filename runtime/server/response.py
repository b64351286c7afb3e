"""Sends an answer, whole or as server-sent events, and gives it up as soon as the client leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime.engine.tenant_registry import Tenant
from runtime.server.answer import Answer, OpenAiAnswer
from runtime.server.budget import HOLD, Hold
from runtime.server.driver import Driver, Event, Job, is_ending
from runtime.server.errors import Refusal
from runtime.server.lazy_json import COMPACT, json_pieces
from runtime.server.metrics import Traffic

STREAMED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}  # For the OpenAPI document.
_KEEP_ALIVE_SECONDS = 15  # Proxies close a stream that stays silent while a long prompt is read.
_CHUNK = 2**15  # Characters that are written before other requests get a turn.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class AnswerResponse(Response):
    """Starlette's own responses notice a lost client only when they next write to it."""

    def __init__(
        self,
        driver: Driver,
        traffic: Traffic,
        tenants: Sequence[Tenant],
        choices: int,
        prepare: Callable[[Hold], Awaitable[Answer]],
    ) -> None:
        super().__init__()
        self._driver, self._traffic, self._choices, self._prepare = driver, traffic, choices, prepare
        self._tenants = tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._driver.seats(self._choices), ExitStack() as holds:
            for tenant in self._tenants:
                holds.enter_context(tenant.held())
            # The body has been read, so what is received next is the disconnect.
            if not await ends_before(self._answer(scope, receive, send, holds), receive()):
                self._traffic.dropped.inc()

    async def _answer(self, scope: Scope, receive: Receive, send: Send, holds: ExitStack) -> None:
        arrived, hold = time.monotonic(), scope[HOLD]
        answer = await self._prepare(hold)
        job = holds.enter_context(self._driver.work_on(answer, hold, arrived))
        await (self._stream(job, send) if answer.is_streamed else _whole(job, scope, receive, send))

    async def _stream(self, job: Job, send: Send) -> None:
        answer = job.answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _write(send, [answer.opening()])
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    events = [await job.events.get()]
            except TimeoutError:
                await _write(send, [answer.keep_alive])
                continue
            while not is_ending(events[-1]) and not job.events.empty():
                events.append(job.events.get_nowait())
            await _write(send, _chunks(_text_of(answer, events)), is_last=is_ending(events[-1]))
            if is_ending(events[-1]):
                return
            self._driver.note_sent(job, len(events))


async def ends_before(work: Awaitable[None], *interruptions: Awaitable[object]) -> bool:
    """Whatever has not ended is cancelled."""
    tasks = working, *_ = [asyncio.ensure_future(each) for each in (work, *interruptions)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if working.done():
        working.result()
    return working.done()


async def _whole(job: Job, scope: Scope, receive: Receive, send: Send) -> None:
    assert isinstance(job.answer, OpenAiAnswer)
    ending = await job.events.get()
    if isinstance(ending, Refusal):
        return await ending.response()(scope, receive, send)
    chunks = _chunks(json_pieces(job.answer.whole(), COMPACT))
    first, second = next(chunks), next(chunks, None)
    if second is None:
        return await Response(first, media_type="application/json")(scope, receive, send)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    await _write(send, chain([first, second], chunks), is_last=True)


def _text_of(answer: Answer, events: Iterable[Event]) -> Iterator[str]:
    for event in events:
        if event is None or isinstance(event, Refusal):
            yield answer.ending(event)
        else:
            yield from answer.written(event)


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Join small pieces, so that each write is worth its cost."""
    gathered, size = [], 0
    for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= _CHUNK:
            yield "".join(gathered)
            gathered, size = [], 0
    if gathered:
        yield "".join(gathered)


async def _write(send: Send, chunks: Iterable[str], is_last: bool = False) -> None:
    """`send` waits while the client is behind. The next chunk is not made until then."""
    for number, chunk in enumerate(chunks):
        if number:
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": chunk.encode(), "more_body": True})
    if is_last:
        await send({"type": "http.response.body", "body": b""})
