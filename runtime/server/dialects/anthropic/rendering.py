"""Renders events as a message, whole or as a stream, and errors in Anthropic's shape."""

import secrets
from collections.abc import Iterator
from typing import Literal

from typing_extensions import TypedDict

from runtime.server.dialects.blocks import Block, Blocks, Json, named_event, tokenized
from runtime.server.errors import ApiError
from runtime.server.protocol import Event, Started
from runtime.server.response import EVENT_STREAM

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class AnthropicError(TypedDict):
    type: str
    message: str


class ErrorBody(TypedDict):
    type: Literal["error"]
    error: AnthropicError


def error_body(error: ApiError) -> ErrorBody:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    lead = "prompt is too long: " * (error.code == "context_length_exceeded")  # Claude Code compacts at these words.
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}"}}


def render_count(events: list[Event]) -> Json:
    return {"input_tokens": len(tokenized(events).tokens)}


class MessageRenderer:
    media_type, keep_alive = EVENT_STREAM, named_event("ping")

    def __init__(self) -> None:
        self._id, self._blocks = f"msg_{secrets.token_hex(12)}", Blocks()

    def render(self, event: Event) -> Iterator[str]:
        for change, block, text in self._blocks.push(event):
            kind, field = _DELTAS[block.kind]
            if change == "start":
                yield named_event("content_block_start", index=block.index, content_block=_content(block))
            elif change == "delta":
                yield named_event("content_block_delta", index=block.index, delta={"type": kind, field: text})
            else:
                if block.kind == "thought":
                    signature = {"type": "signature_delta", "signature": block.id}
                    yield named_event("content_block_delta", index=block.index, delta=signature)
                yield named_event("content_block_stop", index=block.index)
        if isinstance(event, Started):
            yield named_event("message_start", message=self._message())

    def end(self, error: ApiError | None) -> str:
        if error:
            return named_event("error", error=error_body(error)["error"])
        return named_event("message_delta", delta=self._ending(), usage=self._usage()) + named_event("message_stop")

    def render_whole(self, events: list[Event]) -> Json:
        self._blocks.push_all(events)
        return self._message()

    def _message(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._blocks.started.model}
        return {**head, "content": [*map(_content, self._blocks.all)], **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        finished = self._blocks.finished
        reason = "stop_sequence" if finished.stop_string else _STOP_REASONS.get(finished.reason)
        return {"stop_reason": reason, "stop_sequence": finished.stop_string}

    def _usage(self) -> Json:
        usage = self._blocks.finished.usage
        return {
            "input_tokens": self._blocks.started.prompt_tokens - usage.cached_tokens,  # Clients add the two up.
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": block.arguments or {}}
    if block.kind == "thought":  # Clients drop one that has no signature. Ours signs nothing.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.pieces else ""}
    return {"type": "text", "text": block.text}
