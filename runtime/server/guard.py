"""What every request passes first: the API key, its host and origin, and the limits on its body."""

import asyncio
import codecs
import ipaddress
import os
import re
import secrets
import socket

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.server.budget import HOLD, Hold, MemoryBudget
from runtime.server.errors import Refusal
from runtime.server.metrics import Traffic
from runtime.server.scopes import bearer_key
from runtime.system.errors import IngotError

MOST_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 60
# Pages of this machine, and desktop apps, which have schemes of their own.
LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\]|tauri\.localhost)(:\d+)?|(app|tauri|vscode-\w+)://.*"
# No public DNS can give these names an address. The second kind has a container's names for its host.
_LOCAL_HOSTS = r"(.+\.)?localhost|.+\.internal"


def checked_key(given: str | None = None) -> str | None:
    """Return the key that clients must send: the one given, else INGOT_API_KEY, else None.

    An empty one is a secret that failed to arrive, so it must not mean that none is wanted.
    """
    key = os.environ.get("INGOT_API_KEY") if given is None else given
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        source = "Set INGOT_API_KEY to" if given is None else "Give --api-key"
        raise IngotError(
            f"The API key is empty or could not be sent in a header. {source} ASCII text with no spaces."
            " To serve without a key, unset it."
        )
    return key


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, host: str, traffic: Traffic, budget: MemoryBudget) -> None:
        self._app, self._api_key, self._traffic, self._budget = app, api_key, traffic, budget
        self._own_names = {host.lower(), socket.gethostname().lower()}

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
            with self._budget.hold() as scope[HOLD]:
                if scope["method"] in ("POST", "PUT"):
                    receive = _replaying(await _json_body(Request(scope, receive), scope[HOLD]), receive)
                    MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` calls it a form.
                await self._app(scope, receive, counting_send)
        except ClientDisconnect:
            self._traffic.dropped.inc()
        except Exception as error:
            refusal = Refusal.of(error)
            if not has_started:
                await refusal.response()(scope, receive, counting_send)

    def _check_sender(self, path: str, headers: Headers) -> None:
        if self._api_key:
            if path != "/health" and not secrets.compare_digest(bearer_key(headers).encode(), self._api_key.encode()):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise Refusal(message, status=401, code="invalid_api_key")
        elif "origin" in headers and not re.fullmatch(LOCAL_ORIGINS, headers["origin"]):
            raise Refusal("Other sites' pages may use this server only if it has an API key. Give one.", status=403)
        elif not self._is_own(headers.get("host", "")):
            raise Refusal(
                "Without an API key, this server answers only to localhost, its own name or an IP address. Use one of"
                " those, or start it with INGOT_API_KEY.",
                status=403,
            )

    def _is_own(self, host: str) -> bool:
        """Any site can point a name of its own at this machine, and its pages then send no foreign Origin."""
        name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._own_names or bool(re.fullmatch(_LOCAL_HOSTS, name))
        return True


def _parsed_bytes(body: bytes) -> int:
    """Estimate from above what parsing adds: a text may take four bytes a character, and an object many more."""
    return 4 * len(body) + 600 * body.count(b"{") + 100 * body.count(b"[") + 48 * body.count(b",")


async def _json_body(request: Request, hold: Hold) -> bytes:
    too_large = Refusal(f"The body is larger than {MOST_BODY_BYTES:,} bytes. Shorten the prompt.", status=413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    received = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                hold.add(len(chunk))
                received += chunk
                if len(received) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"The body did not arrive within {BODY_SECONDS} seconds. Send it again.", status=408) from None
    body = bytes(received).removeprefix(codecs.BOM_UTF8)
    hold.add(_parsed_bytes(body))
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
