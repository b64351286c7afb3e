"""Every failure as an HTTP status and a message. Each dialect puts those in its own error body."""

import logging
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.system.errors import BadRequest, IngotError, PromptTooLong

SHUTTING_DOWN = "The server is shutting down. Try again once it is back."


class ApiError(IngotError):
    model: str | None = None  # The one that could not take the prompt, if that is the cause.

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        reason: str | None = None,
    ) -> None:
        """`reason` is for the log. By default it is the message up to where that may quote a client or a file."""
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.reason = reason or re.split(r"""(?:^| )['"(/]|: """, message, maxsplit=1)[0]

    @staticmethod
    def of(error: Exception, status: int = 400) -> "ApiError":
        """Convert any exception. An `IngotError` gets `status`: it is the client's fault only before work starts."""
        trace = error.__traceback__
        error.__traceback__ = None  # Its frames hold the whole request, in a cycle.
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BadRequest):
            return ApiError(str(error), error.param, code=error.code)
        if isinstance(error, IngotError):
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            return ApiError(str(error), status=status, code=code)
        if isinstance(error, MemoryError):
            return ApiError("The server ran out of memory. Try again soon, or give it more.", status=503)
        # The exception's own message is left out, since it may quote a prompt.
        frames = "".join(traceback.format_tb(trace))
        logging.getLogger("ingot").error(f"error: a request failed with {type(error).__name__} at\n{frames}")
        return ApiError("Ingot has hit a fault of its own. The server's log shows where.", status=500)

    @staticmethod
    def of_validation(errors: Sequence[Mapping[str, Any]], expected_body: str) -> "ApiError":
        """Convert pydantic's errors. Of a union's types, the one that got furthest into the field is reported."""
        errors = [each for each in errors if each["loc"][:2] == errors[0]["loc"][:2]]
        error = max(errors, key=lambda each: len(_path(each)))
        steps = (f"[{each}]" if isinstance(each, int) else f".{each[:64]}" for each in _path(error))
        if not (param := "".join(steps).lstrip(".")):
            return ApiError(f"The body must be {expected_body}.")
        field = (
            top if re.fullmatch(r"[a-z_]{1,40}", top := str(_path(error)[0])) else "a field"
        )  # A key may be any text.
        if error["type"] in ("extra_forbidden", "none_required"):
            reason = f"Ingot does not support {field if field == param else f'a part of {field}'}."
            message = f"Ingot does not support {param}. Leave it out."
            return ApiError(message, param, code="unsupported_parameter", reason=reason)
        causes = dict.fromkeys(each["msg"] for each in errors if _path(each) == _path(error))
        cause = " or ".join(causes).replace(" or Input should be", " or").removeprefix("Value error, ")
        return ApiError(f"{param}: {cause[:300]}.", param, code="invalid_value", reason=f"Bad value in {field}.")


def _path(error: Mapping[str, Any]) -> list[str | int]:
    """Return the field's path, without the names that pydantic puts in for a union's types."""
    field, inner = error["loc"][1:2], error["loc"][2:]
    return [*field, *(each for each in inner if not re.match(r"str$|constrained-|_[A-Z]|.*\[", str(each)))]
