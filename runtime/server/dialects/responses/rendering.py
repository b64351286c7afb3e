"""Renders events as a response, whole or as a stream."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from runtime.server.dialects.blocks import Block, Blocks, Json, named_event
from runtime.server.dialects.responses.requests import OWN_THOUGHT, REASONING_ID, ResponseBody, functions_of
from runtime.server.errors import ApiError
from runtime.server.protocol import Event, Started
from runtime.server.response import EVENT_STREAM

_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "tool_choice", "tools"}


class ResponseRenderer:
    """A thought is a reasoning item's content. If the client asks for a summary, it is that too."""

    media_type = EVENT_STREAM

    def __init__(self, body: ResponseBody) -> None:
        self._blocks, self._functions, self._numbers = Blocks(), dict(functions_of(body)), count()
        self._has_summary = bool(body.reasoning and body.reasoning.summary not in (None, "none"))
        self._has_encrypted = body.store is False or "reasoning.encrypted_content" in (body.include or ())
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "tool_choice": "auto",
            "tools": [],
            **body.model_dump(include=_ECHOED, exclude_none=True, by_alias=True),
        }

    @property
    def keep_alive(self) -> str:
        """An event, since Codex gives up after five minutes without one, and a CPU may prefill for longer."""
        brief: Json = self._response("in_progress") | {"output": [], "tools": [], "instructions": None}
        return self._event("in_progress", response=brief)

    def render(self, event: Event) -> Iterator[str]:
        for change, block, text in self._blocks.push(event):
            if change == "start":
                yield self._event("output_item.added", output_index=block.index, item=self._item(block, is_new=True))
            yield from self._inner_events(change, block, text)
            if change == "end":
                yield self._event("output_item.done", output_index=block.index, item=self._item(block))
        if isinstance(event, Started):
            for kind in ("created", "in_progress"):
                yield self._event(kind, response=self._response("in_progress"))

    def end(self, error: ApiError | None) -> str:
        if error:
            failure = {"code": "rate_limit_exceeded" if error.status == 429 else "server_error", "message": str(error)}
            return self._event("failed", response=self._response("failed") | {"error": failure})
        return self._event(self._status, response=self._response(self._status))

    def render_whole(self, events: list[Event]) -> Json:
        self._blocks.push_all(events)
        return self._response(self._status)

    @property
    def _status(self) -> str:
        return "incomplete" if self._blocks.finished.reason == "length" else "completed"

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _inner_events(self, change: str, block: Block, text: str) -> Iterator[str]:
        """Yield the events that fill an item, or its parts."""
        item = self._item(block, is_new=change != "end")
        place = {"item_id": item["id"], "output_index": block.index}
        if item["type"] == "custom_tool_call":  # Its text is known only once its JSON is whole.
            if change == "end":
                yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
                yield self._event("custom_tool_call_input.done", **place, input=item["input"])
        elif block.kind == "call":
            if change == "delta":
                yield self._event("function_call_arguments.delta", **place, delta=text)
            elif change == "end":
                yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text)
        else:
            for kind, part_events, text_events, at in self._parts(block):
                more: Json = {"logprobs": []} if kind == "output_text" else {}
                if change == "delta":
                    yield self._event(f"{text_events}.delta", **place, **at, delta=text, **more)
                    continue
                if change == "end":
                    yield self._event(f"{text_events}.done", **place, **at, text=block.text, **more)
                ending = "done" if change == "end" else "added"
                yield self._event(f"{part_events}.{ending}", **place, **at, part=_part(kind, block))

    def _parts(self, block: Block) -> list[tuple[str, str, str, Json]]:
        """Return each part's type, the names of the events for it and for its text, and its index."""
        if block.kind == "text":
            return [("output_text", "content_part", "output_text", {"content_index": 0})]
        summary = "summary_text", "reasoning_summary_part", "reasoning_summary_text", {"summary_index": 0}
        return [("reasoning_text", "content_part", "reasoning_text", {"content_index": 0})] + [
            summary
        ] * self._has_summary

    def _item(self, block: Block, is_new: bool = False) -> Json:
        is_cut = block is self._blocks.all[-1] and self._blocks.finished.reason == "length"
        status = {"status": "in_progress" if is_new else "incomplete" if is_cut else "completed"}
        if block.kind == "text":
            content = [] if is_new else [_part("output_text", block)]
            return {"id": f"msg_{block.id}", "type": "message", "role": "assistant", "content": content, **status}
        if block.kind == "thought":
            content, summary = ([] if is_new else [_part(each, block)] for each in ("reasoning_text", "summary_text"))
            parts: Json = {"content": content, "summary": summary * self._has_summary}
            parts |= {"encrypted_content": OWN_THOUGHT + block.text} if self._has_encrypted and not is_new else {}
            return {"id": f"{REASONING_ID}{block.id}", "type": "reasoning", **parts, **status}
        tool, namespace, _ = self._functions[block.name]
        call = {"id": f"fc_{block.id}", "call_id": f"call_{block.id}", "name": tool.name, **status}
        call |= {"namespace": namespace} if namespace else {}
        if tool.type == "custom":
            return {
                **call,
                "type": "custom_tool_call",
                "input": "" if is_new else (block.arguments or {}).get("input", ""),
            }
        return {**call, "type": "function_call", "arguments": "" if is_new else block.text}

    def _response(self, status: str) -> Json:
        started, usage = self._blocks.started, self._blocks.finished.usage
        counts = {
            "input_tokens": started.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": started.prompt_tokens + usage.completion_tokens,
        }
        return {
            **self._head,
            "model": started.model,
            "status": status,
            "output": [*map(self._item, self._blocks.all)],
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": counts if self._blocks.finished.reason else None,
        }


def _part(kind: str, block: Block) -> Json:
    return {"type": kind, "text": block.text} | ({"annotations": [], "logprobs": []} if kind == "output_text" else {})
