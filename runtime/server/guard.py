"""What every request passes first: the API key, its host and origin, and the limits on its body and memory."""

import asyncio
import codecs
import hashlib
import ipaddress
import json
import os
import re
import secrets
import socket
from collections.abc import Callable

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.server.budget import MemoryBudget, Reservation
from runtime.server.errors import ApiError
from runtime.server.metrics import HttpMetrics
from runtime.server.protocol import BaseRequest
from runtime.server.request_log import Outcome
from runtime.system.errors import IngotError

MAX_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 60
RESERVATION = "ingot.reservation"  # The key of a request's `Reservation` in its ASGI scope.
# Pages of this machine, and desktop apps, which have schemes of their own.
LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\]|tauri\.localhost)(:\d+)?|(app|tauri|vscode-\w+)://.*"
# No public DNS can give these names an address. The second kind has a container's names for its host.
_LOCAL_HOSTS = r"(.+\.)?localhost|.+\.internal"

ErrorResponse = Callable[[Scope, ApiError], ASGIApp]  # In the shape of the dialect that was addressed.


def resolve_api_key(given: str | None = None) -> str | None:
    """Return the key that clients must send: the one given, else INGOT_API_KEY, else None.

    An empty one is a secret that failed to arrive, so it must not mean that none is wanted.
    """
    key = os.environ.get("INGOT_API_KEY") if given is None else given
    key = key and key.strip()
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        source = "Set INGOT_API_KEY to" if given is None else "Give --api-key"
        raise IngotError(
            f"The API key is empty or could not be sent in a header. {source} ASCII text with no spaces."
            " To serve without a key, unset it."
        )
    return key


def cache_scope(headers: Headers, request: BaseRequest) -> str:
    """Return a hash that is the same for requests that may share cached prompts.

    A client can tell what it shared, from `cached_tokens` or the delay. Its key counts even if none is asked for.
    """
    if not request.cache_prompt:
        return secrets.token_hex(32)
    return hashlib.sha256(json.dumps([_sent_keys(headers), request.cache_salt], sort_keys=True).encode()).hexdigest()


def _sent_keys(headers: Headers) -> list[str]:
    """Return the keys in OpenAI's header and in Anthropic's. Claude Code may fill both."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return sorted({each.strip() for each in keys} - {""})


class Guard:
    """The middleware that checks each request, reserves its memory, and turns any exception into a response."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, host: str, metrics: HttpMetrics, error_response: ErrorResponse
    ) -> None:
        self._app, self._api_key, self._metrics, self._error_response = app, api_key, metrics, error_response
        self._budget = MemoryBudget()
        self._own_names = {host.lower(), socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started = False

        async def counting_send(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        try:
            self._check_sender(scope["path"], Headers(scope=scope))
            with self._budget.reserve() as scope[RESERVATION]:
                if scope["method"] in ("POST", "PUT"):
                    body = await _json_body(Request(scope, receive), scope[RESERVATION])
                    receive = _replaying(body, receive)
                    MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` calls it a form.
                await self._app(scope, receive, counting_send)
        except ClientDisconnect:
            self._metrics.dropped.inc()
        except asyncio.CancelledError:  # Ray Serve cancels a lost client's handler, often before its disconnect comes.
            self._metrics.dropped.inc()
            raise
        except Exception as error:
            failure = Outcome.of(scope).error = ApiError.of(error)
            if not has_started:
                await self._error_response(scope, failure)(scope, receive, counting_send)

    def _check_sender(self, path: str, headers: Headers) -> None:
        if self._api_key:
            keys = [each.encode() for each in _sent_keys(headers)]
            if path != "/health" and not any(secrets.compare_digest(each, self._api_key.encode()) for each in keys):
                reason = "The API key is missing or wrong."
                message = f"{reason} Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                raise ApiError(message, status=401, code="invalid_api_key", reason=reason)
        elif "origin" in headers and not re.fullmatch(LOCAL_ORIGINS, headers["origin"]):
            raise ApiError("Other sites' pages may use this server only if it has an API key. Give one.", status=403)
        elif not self._is_own_host(headers.get("host", "")):
            raise ApiError(
                "Without an API key, this server answers only to localhost, its own name or an IP address. Use one of"
                " those, or start it with INGOT_API_KEY.",
                status=403,
            )

    def _is_own_host(self, host: str) -> bool:
        """Guard against DNS rebinding: a site that points its name at this machine sends no foreign Origin."""
        name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._own_names or bool(re.fullmatch(_LOCAL_HOSTS, name))
        return True


def _parsed_bytes(body: bytes) -> int:
    """Estimate from above what parsing adds: a text may take four bytes a character, and an object many more."""
    return 4 * len(body) + 600 * body.count(b"{") + 100 * body.count(b"[") + 48 * body.count(b",")


async def _json_body(request: Request, reservation: Reservation) -> bytes:
    too_large = ApiError(f"The body is larger than {MAX_BODY_BYTES:,} bytes. Shorten the prompt.", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    received = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                reservation.add(len(chunk))
                received += chunk
                if len(received) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {BODY_SECONDS} seconds. Send it again.", status=408) from None
    body = bytes(received).removeprefix(codecs.BOM_UTF8)
    reservation.add(_parsed_bytes(body))
    try:  # Python's own parser, which FastAPI uses, lets through NaN, half characters and any depth.
        from_json(body or b"null", allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}.") from None
    return body


def _replaying(body: bytes, receive: Receive) -> Receive:
    messages = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return messages.pop() if messages else await receive()

    return replay
