"""What every request passes first: the API key, its origin, and the limits on its body."""

import asyncio
import codecs
import re
import secrets

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.errors import IngotError
from runtime.server import heap
from runtime.server.errors import Refusal
from runtime.server.metrics import Traffic

MOST_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 60
_LARGE_BODY_BYTES = 2**15
HAS_LARGE_BODY = "ingot.has_large_body"  # In a scope. Whichever process reads such a request trims its heap afterwards.
# Pages of this machine, and desktop apps, which have schemes of their own.
LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\]|tauri\.localhost)(:\d+)?|(app|tauri|vscode-\w+)://.*"


def checked_key(api_key: str | None) -> str | None:
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key := api_key.strip()):
        raise IngotError("The API key is empty or could not be sent in a header. Use ASCII, with no spaces.")
    return api_key


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, traffic: Traffic) -> None:
        self._app, self._api_key, self._traffic = app, api_key, traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started = False

        async def counting_send(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started, route = True, getattr(scope.get("route"), "path", "other")
                self._traffic.requests.labels(route, message["status"]).inc()
            await send(message)

        try:
            self._check_sender(scope["path"], Headers(scope=scope))
            if scope["method"] in ("POST", "PUT"):
                body = await _json_body(Request(scope, receive))
                receive, scope[HAS_LARGE_BODY] = _replaying(body, receive), len(body) > _LARGE_BODY_BYTES
                MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` says that it is a form.
            await self._app(scope, receive, counting_send)
        except ClientDisconnect:
            self._traffic.dropped.inc()
        except Exception as error:
            refusal = Refusal.of(error)
            if not has_started:
                await refusal.response()(scope, receive, counting_send)
        if scope.get(HAS_LARGE_BODY):
            asyncio.get_running_loop().call_soon(heap.trim)

    def _check_sender(self, path: str, headers: Headers) -> None:
        if self._api_key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.strip().encode(), self._api_key.encode()):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise Refusal(message, status=401, code="invalid_api_key")
        elif not self._api_key and "origin" in headers and not re.fullmatch(LOCAL_ORIGINS, headers["origin"]):
            raise Refusal("Other sites' pages may use this server only if it has an API key. Give one.", status=403)


async def _json_body(request: Request) -> bytes:
    too_large = Refusal(f"The body is larger than {MOST_BODY_BYTES:,} bytes. Shorten the prompt.", status=413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    received = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                received += chunk
                if len(received) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"The body did not arrive within {BODY_SECONDS} seconds. Send it again.", status=408) from None
    body = bytes(received).removeprefix(codecs.BOM_UTF8)
    try:  # Python's own parser, which FastAPI uses, lets through NaN, half characters and any depth.
        from_json(body or b"null", allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"The body is not valid JSON in UTF-8: {error}.") from None
    return body


def _replaying(body: bytes, receive: Receive) -> Receive:
    messages = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return messages.pop() if messages else await receive()

    return replay
