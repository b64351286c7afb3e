"""HTTP responses that generate what they send, whole or as a stream, and abort as soon as the client leaves."""

import asyncio
import time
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
from runtime.server.protocol import BaseRequest, Event, RequestGroup
from runtime.server.request_log import Outcome
from runtime.server.service import MAX_SILENCE_SECONDS, EventBatches, Service

STREAMED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}  # For the OpenAPI document.
EVENT_STREAM = "text/event-stream; charset=utf-8"
_CHUNK = 2**15  # Characters that are written before other requests get a turn.
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class StreamRenderer(Protocol):
    """A dialect's text for one stream. It does no I/O, and keeps only what one event must tell a later one."""

    media_type: str

    @property
    def keep_alive(self) -> str:
        """What it can send while there is nothing to say."""

    def render(self, event: Event) -> Iterable[str]: ...

    def end(self, error: ApiError | None) -> str: ...


WholeRenderer = Callable[[list[Event]], object]  # It returns JSON, with iterators in place of long lists.


class GeneratedResponse(Response):
    """A response that generates its body: as a stream if `renderer` is a `StreamRenderer`, and otherwise whole.

    It watches for a disconnect, which Starlette's responses notice only when they next write.
    """

    def __init__(
        self, service: Service, requests: Sequence[BaseRequest], renderer: StreamRenderer | WholeRenderer
    ) -> None:
        super().__init__()
        self._service, self._requests, self._renderer = service, requests, renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        renderer, requests = self._renderer, self._requests
        group = RequestGroup(requests, cache_scope(Headers(scope=scope), requests[0]), stream=not callable(renderer))

        async def respond() -> None:
            generated = self._service.generate(group, scope[RESERVATION])
            async with aclosing(generated), aclosing(_recorded(generated, Outcome.of(scope))) as batches:
                await (_whole(batches, renderer, send) if callable(renderer) else _stream(batches, renderer, send))

        if not await ends_before(respond(), receive()):  # The body has been read, so only a disconnect can come.
            raise ClientDisconnect


async def _recorded(batches: EventBatches, outcome: Outcome) -> EventBatches:
    try:
        async for events in batches:
            for event in events:
                outcome.record(event)
            yield events
    except ApiError as error:
        outcome.error = error
        raise


async def _stream(batches: EventBatches, renderer: StreamRenderer, send: Send) -> None:
    events: list[Event] | None = await anext(batches)  # An error here still gets its own status.
    headers = [(b"content-type", renderer.media_type.encode()), *_STREAM_HEADERS]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    failure = None
    written_at = time.monotonic()
    try:
        while events is not None:
            chunks = _chunks(chain.from_iterable(map(renderer.render, events)))
            first = next(chunks, b"")  # Tokens whose text is held back give none.
            if first or not events or time.monotonic() - written_at > MAX_SILENCE_SECONDS:
                await _write(send, chain([first or renderer.keep_alive.encode()], chunks))
                written_at = time.monotonic()
            events = await anext(batches, None)
    except ApiError as error:
        failure = ApiError.of(error)
    await send({"type": "http.response.body", "body": renderer.end(failure).encode()})


async def _whole(batches: EventBatches, render: WholeRenderer, send: Send) -> None:
    events = [event async for batch in batches for event in batch]
    chunks = _chunks(json_pieces(render(events), COMPACT))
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
        waiting.cancel()
        if is_interrupted := working.cancel():  # It must unwind before the caller takes away what it uses.
            await asyncio.wait([working])
    if not working.cancelled():
        working.result()
    return not is_interrupted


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
