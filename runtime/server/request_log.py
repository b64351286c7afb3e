"""Logs a line for each request. It holds nothing that a client wrote: no text, no key, and no address but our own."""

import logging
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.server.errors import ApiError
from runtime.server.protocol import Event, Finished, Started

_OUTCOME = "ingot.outcome"  # The key of a request's `Outcome` in its ASGI scope.
_CLIENT_LEFT = 499  # As nginx has it.
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

_logger = logging.getLogger("ingot.requests")
_logger.propagate = False
_logger.setLevel(logging.INFO)
_logger.addHandler(_handler := logging.StreamHandler(sys.stderr))
_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))


@dataclass
class Outcome:
    """What the log is told of a request while it is answered."""

    model: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    error: ApiError | None = None

    @staticmethod
    def of(scope: Scope) -> "Outcome":
        outcome: Outcome = scope.setdefault(_OUTCOME, Outcome())
        return outcome

    def record(self, event: Event) -> None:
        if isinstance(event, Started):
            self.model, self.prompt_tokens = event.model, event.prompt_tokens
        elif isinstance(event, Finished):
            self.cached_tokens += event.usage.cached_tokens
            self.completion_tokens += event.usage.completion_tokens

    def __str__(self) -> str:
        tokens = f"{self.prompt_tokens} tokens in ({self.cached_tokens} cached), {self.completion_tokens} out"
        reason = "".join(filter(str.isprintable, self.error.reason[:300])) if self.error else ""
        return " ".join(filter(None, [self.model, tokens if self.prompt_tokens else "", reason]))


class RequestLog:
    """The outermost middleware. `paths` are those of the routes, for a request that is refused before it is routed."""

    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        self._app, self._paths = app, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, outcome = time.monotonic(), Outcome.of(scope)
        status, is_logged = 0, False

        def log(status: int, remark: str = "") -> None:
            nonlocal is_logged
            is_logged = True
            known = scope["path"] if scope["path"] in self._paths else "(unknown path)"
            method = scope["method"] if scope["method"] in _METHODS else "OTHER"
            path, seconds = getattr(scope.get("route"), "path_format", known), time.monotonic() - began
            _logger.info(" ".join(filter(None, [f"{method} {path} {status} {seconds:.2f}s", str(outcome), remark])))

        async def logging_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                log(status)
            await send(message)

        try:
            await self._app(scope, receive, logging_send)
        finally:
            if not is_logged and outcome.error:
                log(outcome.error.status)
            elif not is_logged:
                log(_CLIENT_LEFT, "The client left before the end.")
