"""Every failure, as an HTTP status and OpenAI's error object."""

import logging
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from runtime.server.shapes import ErrorBody
from runtime.system.errors import IngotError, PromptTooLong

SHUTTING_DOWN = "The server is shutting down. Try again once it is back."
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(IngotError):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @staticmethod
    def of(error: Exception, status: int = 400) -> "Refusal":
        """`status` is for an `IngotError`: the client's fault before any work, and the server's after."""
        trace, error.__traceback__ = error.__traceback__, None  # Its frames hold the whole request, in a cycle.
        if isinstance(error, Refusal):
            return error
        if isinstance(error, IngotError):
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            return Refusal(str(error), status=status, code=code)
        if isinstance(error, MemoryError):
            return Refusal("The server ran out of memory. Try again soon, or give it more.", status=503)
        # The exception's own message is left out, since it may quote a prompt.
        frames = "".join(traceback.format_tb(trace))
        logging.getLogger("ingot").error(f"error: a request failed with {type(error).__name__} at\n{frames}")
        return Refusal("Ingot has hit a fault of its own. The server's log shows where.", status=500)

    @staticmethod
    def of_invalid(errors: Sequence[Mapping[str, Any]], body: str) -> "Refusal":
        """From pydantic's errors, and what the `body` should be.

        Where a field has several forms, the one that got furthest says most.
        """
        errors = [each for each in errors if each["loc"][:2] == errors[0]["loc"][:2]]
        error = max(errors, key=lambda each: len(_path(each)))
        steps = (f"[{each}]" if isinstance(each, int) else f".{each[:64]}" for each in _path(error))
        if not (param := "".join(steps).lstrip(".")):
            return Refusal(f"The body must be {body}.")
        if error["type"] in ("extra_forbidden", "none_required"):
            return Refusal(f"Ingot does not support {param}. Leave it out.", param, code="unsupported_parameter")
        causes = dict.fromkeys(each["msg"] for each in errors if _path(each) == _path(error))
        cause = " or ".join(causes).replace(" or Input should be", " or").removeprefix("Value error, ")
        return Refusal(f"{param}: {cause[:300]}.", param, code="invalid_value")

    @property
    def body(self) -> ErrorBody:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body, self.status, headers or _HEADERS.get(self.status))


def _path(error: Mapping[str, Any]) -> list[str | int]:
    """Of the field, without the names that pydantic puts in for a union's types."""
    field, inner = error["loc"][1:2], error["loc"][2:]
    return [*field, *(each for each in inner if not re.match(r"str$|constrained-|_[A-Z]|.*\[", str(each)))]
