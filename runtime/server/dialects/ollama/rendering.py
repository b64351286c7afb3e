"""Renders events and model cards in Ollama's shapes. A stream is a line of JSON for each piece."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from typing_extensions import TypedDict

from runtime.server.dialects.blocks import Block, Blocks, Json, embedded
from runtime.server.errors import ApiError
from runtime.server.lazy_json import ASCII
from runtime.server.protocol import BaseRequest, Event
from runtime.server.service import ModelCard

VERSION = "0.15.0"  # That of Ollama's API. Clients look at it to tell what they may send.
NDJSON = "application/x-ndjson"
_FAMILY = "ingot"
_NEVER = 2**33  # In the year 2242. Ollama too gives a far date for a model that stays.


class ErrorBody(TypedDict):
    error: str


def error_body(error: ApiError) -> ErrorBody:
    return {"error": str(error)}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, _NEVER), UTC).isoformat().replace("+00:00", "Z")


def _nanoseconds(seconds: float) -> int:
    return max(int(seconds * 1e9), 1)  # Clients divide by them.


def _details(card: ModelCard) -> Json:
    family = {"family": _FAMILY, "families": [_FAMILY]}
    return {"parent_model": "", "format": "vmfb", **family, "parameter_size": "", "quantization_level": card.weights}


def listed(card: ModelCard) -> Json:
    names = {"name": card.name, "model": card.name, "digest": card.checksum}
    return {**names, "modified_at": _timestamp(card.created), "size": card.size, "details": _details(card)}


def running(card: ModelCard) -> Json:
    memory = {"size_vram": card.size * card.on_gpu, "context_length": card.max_model_len}
    return {**listed(card), "expires_at": _timestamp(card.expires or 0), **memory}


def shown(card: ModelCard) -> Json:
    info = {
        "general.architecture": _FAMILY,
        "general.basename": card.name,
        f"{_FAMILY}.context_length": card.max_model_len,
        f"{_FAMILY}.embedding_length": card.hidden_size,
    }
    texts = {"template": card.chat_template or "", "modelfile": "", "parameters": "", "license": ""}
    facts = {"details": _details(card), "model_info": info, "capabilities": card.capabilities}
    return {**texts, **facts, "modified_at": _timestamp(card.created)}


def render_embeddings(began: float, events: list[Event]) -> Json:
    started, vectors = embedded(events)
    counts = {"total_duration": _nanoseconds(time.monotonic() - began), "prompt_eval_count": started.prompt_tokens}
    return {"model": started.model, "embeddings": (each.tolist() for each in vectors), **counts}


def render_one_embedding(events: list[Event]) -> Json:
    _, vectors = embedded(events)
    return {"embedding": vectors[0].tolist() if vectors else []}


class OllamaRenderer:
    """Renders a chat's reply as `message`, and that of `/api/generate` as `response`."""

    media_type = NDJSON

    def __init__(self, request: BaseRequest, is_chat: bool) -> None:
        self._blocks, self._is_chat, self._began = Blocks(), is_chat, time.monotonic()
        self._idle_reason = "unload" if request.keep_alive == 0 else "load"  # If it asks for no reply.

    @property
    def keep_alive(self) -> str:
        return _line(self._body())

    def render(self, event: Event) -> Iterator[str]:
        for change, block, text in self._blocks.push(event):
            if change == "delta" and block.kind != "call":
                yield _line(self._body(text) if block.kind == "text" else self._body(thought=text))
            elif change == "end" and (calls := _calls([block])):  # Ollama sends a call whole.
                yield _line(self._body(calls=calls))

    def end(self, error: ApiError | None) -> str:
        return _line(error_body(error) if error else self._body() | self._ending())

    def render_whole(self, events: list[Event]) -> Json:
        self._blocks.push_all(events)
        texts = {each.kind: each.text for each in self._blocks.all if each.kind != "call"}
        return self._body(texts.get("text", ""), texts.get("thought", ""), _calls(self._blocks.all)) | self._ending()

    def _body(self, text: str = "", thought: str = "", calls: list[Json] | None = None) -> Json:
        more = {name: value for name, value in (("thinking", thought), ("tool_calls", calls)) if value}
        reply = (
            {"message": {"role": "assistant", "content": text, **more}} if self._is_chat else {"response": text, **more}
        )
        return {"model": self._blocks.started.model, "created_at": _timestamp(time.time()), **reply, "done": False}

    def _ending(self) -> Json:
        finished, total = self._blocks.finished, time.monotonic() - self._began
        if not finished.reason:
            return {"done": True, "done_reason": self._idle_reason}
        return {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            "total_duration": _nanoseconds(total),
            "load_duration": _nanoseconds(total - finished.prefill_seconds - finished.decode_seconds),
            "prompt_eval_count": finished.usage.prompt_tokens,
            "prompt_eval_cached_count": finished.usage.cached_tokens,
            "prompt_eval_duration": _nanoseconds(finished.prefill_seconds),
            "eval_count": finished.usage.completion_tokens,
            "eval_duration": _nanoseconds(finished.decode_seconds),
        }


def _line(body: object) -> str:
    return f"{ASCII.encode(body)}\n"


def _calls(blocks: list[Block]) -> list[Json]:
    """Return the calls among the blocks. One that was cut off has no shape here, and is left out."""
    whole = [(each, each.arguments) for each in blocks if each.kind == "call"]
    return [
        {"id": f"call_{each.id}", "function": {"name": each.name, "arguments": arguments}}
        for each, arguments in whole
        if arguments is not None
    ]
