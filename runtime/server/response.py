"""Sends an answer, whole or as server-sent events, and gives it up as soon as the client leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from runtime.server.answer import Answer, OpenAiAnswer
from runtime.server.driver import Driver, Job
from runtime.server.errors import Refusal
from runtime.server.metrics import Traffic
from runtime.tenants.roster import Tenant

STREAMED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}  # For the OpenAPI document.
_KEEP_ALIVE_SECONDS = 15  # Proxies close a stream that stays silent while a long prompt is read.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class AnswerResponse(Response):
    """Starlette's own responses notice a lost client only when they next write to it."""

    def __init__(
        self, driver: Driver, traffic: Traffic, tenants: Sequence[Tenant], choices: int, prepare: Callable[[], Answer]
    ) -> None:
        super().__init__()
        self._driver, self._traffic, self._choices, self._prepare = driver, traffic, choices, prepare
        self._tenants = tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.monotonic()
        with self._driver.seats(self._choices), ExitStack() as holds:
            for tenant in self._tenants:
                holds.enter_context(tenant.held())
            answer = await asyncio.to_thread(self._prepare)
            with self._driver.work_on(answer, arrived) as job:
                work = _stream(job, send) if answer.is_streamed else _whole(job, scope, receive, send)
                if not await ends_before(work, receive()):  # The body has been read, so this is the disconnect.
                    self._traffic.dropped.inc()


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
    response = ending.response() if isinstance(ending, Refusal) else JSONResponse(job.answer.whole())
    await response(scope, receive, send)


async def _stream(job: Job, send: Send) -> None:
    answer = job.answer

    async def write(text: str, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await write(answer.opening())
    while True:
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                event = await job.events.get()
        except TimeoutError:
            await write(answer.keep_alive)
            continue
        if event is None or isinstance(event, Refusal):
            return await write(answer.ending(event), is_last=True)
        await write(answer.written(event))
