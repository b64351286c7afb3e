"""HTTP responses that generate what they send, whole or as a stream, and abort as soon as the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from itertools import chain
from typing import Any, Protocol

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime.server.errors import ApiError
from runtime.server.guard import RESERVATION, cache_scope
from runtime.server.lazy_json import COMPACT, json_pieces
from runtime.server.protocol import ChatRequest, CompletionRequest, Event, RequestGroup
from runtime.server.service import EventBatches, Service

STREAMED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}  # For the OpenAPI document.
_CHUNK = 2**15  # Characters that are written before other requests get a turn.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

Requests = Sequence[ChatRequest | CompletionRequest]


class StreamRenderer(Protocol):
    """A dialect's text for one stream. It does no I/O, and keeps only what one event must tell a later one."""

    keep_alive: str

    def render(self, event: Event) -> Iterable[str]: ...

    def end(self, error: ApiError | None) -> str: ...


class _GeneratedResponse(Response, ABC):
    """A response that watches for a disconnect. Starlette's own notice one only when they next write."""

    def __init__(self, service: Service, requests: Requests, stream: bool) -> None:
        super().__init__()
        self._service, self._requests, self._stream = service, requests, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        group = RequestGroup(self._requests, cache_scope(Headers(scope=scope), self._requests[0]), self._stream)

        async def respond() -> None:
            async with aclosing(self._service.generate(group, scope[RESERVATION])) as batches:
                await self._send(batches, send)

        if not await ends_before(respond(), receive()):  # The body has been read, so only a disconnect can come.
            raise ClientDisconnect

    @abstractmethod
    async def _send(self, batches: EventBatches, send: Send) -> None: ...


class StreamedResponse(_GeneratedResponse):
    def __init__(self, service: Service, requests: Requests, renderer: StreamRenderer) -> None:
        super().__init__(service, requests, stream=True)
        self._renderer = renderer

    async def _send(self, batches: EventBatches, send: Send) -> None:
        events: list[Event] | None = await anext(batches)  # An error here still gets its own status.
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        renderer, failure = self._renderer, None
        try:
            while events is not None:
                pieces = chain.from_iterable(map(renderer.render, events)) if events else [renderer.keep_alive]
                await _write(send, _chunks(pieces))
                events = await anext(batches, None)
        except ApiError as error:
            failure = ApiError.of(error)
        await send({"type": "http.response.body", "body": renderer.end(failure).encode()})


class WholeResponse(_GeneratedResponse):
    """A JSON response. `render` gets all the events, and may put iterators in place of long lists."""

    def __init__(self, service: Service, requests: Requests, render: Callable[[list[Event]], object]) -> None:
        super().__init__(service, requests, stream=False)
        self._render = render

    async def _send(self, batches: EventBatches, send: Send) -> None:
        events = [event async for batch in batches for event in batch]
        chunks = _chunks(json_pieces(self._render(events), COMPACT))
        first, second = next(chunks), next(chunks, b"")
        headers = [] if second else [(b"content-length", b"%d" % len(first))]
        headers.append((b"content-type", b"application/json"))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if second:
            await _write(send, chain([first, second], chunks))
        await send({"type": "http.response.body", "body": b"" if second else first})


async def ends_before(work: Awaitable[object], interruption: Awaitable[object]) -> bool:
    """Run both until one ends, and cancel the other. Return whether `work` ended, or raise its error."""
    working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        waiting.cancel()
    if working.done():
        working.result()
    return working.done()


def _chunks(pieces: Iterable[str]) -> Iterator[bytes]:
    """Join small pieces, so that each write is worth its cost."""
    gathered, size = [], 0
    for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= _CHUNK:
            yield "".join(gathered).encode()
            gathered, size = [], 0
    if size:
        yield "".join(gathered).encode()


async def _write(send: Send, chunks: Iterable[bytes]) -> None:
    """Send the chunks. `send` waits while the client is behind, and the next chunk is not made until then."""
    for number, chunk in enumerate(chunks):
        if number:
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
