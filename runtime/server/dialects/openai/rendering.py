"""OpenAI's response bodies, from which the OpenAPI document is made, and the rendering of events as them.

Long lists are rendered as iterators, for `json_pieces` to write lazily.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Literal, NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot read typing's.

from runtime.server.dialects.blocks import Json
from runtime.server.dialects.openai.requests import ChatBody, CommonBody, CompletionBody
from runtime.server.errors import ApiError
from runtime.server.lazy_json import ASCII, json_pieces
from runtime.server.protocol import (
    Event,
    Finished,
    Logprobs,
    PromptEcho,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolCallDelta,
    Usage,
)
from runtime.server.response import EVENT_STREAM
from runtime.server.service import ModelCard

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorInfo(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: ErrorInfo


class ModelObject(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    random_weights: bool
    info: dict[str, dict[str, dict[str, bool]]]


class Deleted(TypedDict):
    id: str
    object: Literal["model"]
    deleted: bool


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelObject]


class PromptDetails(TypedDict):
    cached_tokens: int


class CompletionDetails(TypedDict):
    reasoning_tokens: int


class UsageInfo(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails
    evicted_tokens: NotRequired[int]


class _Head(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: UsageInfo


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ResponseCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ResponseMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ResponseCall]]


class ChatCompletionChoice(TypedDict):
    index: int
    message: ResponseMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class ChatCompletion(_Head):
    object: Literal["chat.completion"]
    choices: list[ChatCompletionChoice]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None


class Completion(_Head):
    object: Literal["text_completion"]
    choices: list[TextChoice]


def error_body(error: ApiError) -> ErrorBody:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def model_object(card: ModelCard) -> ModelObject:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "ingot",
        "max_model_len": card.max_model_len,
        "random_weights": card.random_weights,
        # Unless this says not to, Open WebUI sends tools of its own with every chat.
        "info": {"meta": {"capabilities": {"builtin_tools": "tools" in card.capabilities, "vision": False}}},
    }


class OpenAiRenderer(ABC):
    """Renders one response, as server-sent events or whole. A subclass gives the entries of `choices`."""

    media_type, keep_alive = EVENT_STREAM, ":\n\n"

    def __init__(self, body: CommonBody, id_prefix: str, kind: str) -> None:
        self._head: Json = {"id": f"{id_prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._usages: list[Usage] = []

    def render(self, event: Event) -> Iterator[str]:
        self._record(event)
        usage = {"usage": None} if self._include_usage else {}
        for entry in self._chunk_entries(event):
            yield "data: "
            yield from json_pieces({**self._head, "choices": [entry], **usage}, ASCII)
            yield "\n\n"

    def end(self, error: ApiError | None) -> str:
        if error:
            return f"data: {ASCII.encode(error_body(error))}\n\n"
        chunk = ASCII.encode({**self._head, "choices": [], "usage": self._usage()})
        return f"data: {chunk}\n\ndata: [DONE]\n\n" if self._include_usage else "data: [DONE]\n\n"

    def render_whole(self, events: Sequence[Event]) -> Json:
        by_choice: dict[int, list[Event]] = {}
        for event in events:
            self._record(event)
            if isinstance(event, PromptEcho | ReasoningDelta | TextDelta | ToolCallDelta | Finished):
                by_choice.setdefault(event.choice, []).append(event)
        entries = (self._whole_entry(by_choice[choice]) for choice in sorted(by_choice))
        return {**self._head, "choices": entries, "usage": self._usage()}

    @abstractmethod
    def _chunk_entries(self, event: Event) -> list[Json]:
        """Return the entries that a stream sends for the event, each in a chunk of its own."""

    @abstractmethod
    def _whole_entry(self, events: Sequence[Event]) -> Json: ...

    def _record(self, event: Event) -> None:
        if isinstance(event, Started):
            self._head |= {"model": event.model, "system_fingerprint": event.fingerprint}
        elif isinstance(event, Finished):
            self._usages.append(event.usage)

    def _usage(self) -> UsageInfo:
        prompt_tokens = sum(each.prompt_tokens for each in self._usages)
        completion_tokens = sum(each.completion_tokens for each in self._usages)
        usage: UsageInfo = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self._usages)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in self._usages)},
        }
        if evicted := [each.evicted_tokens for each in self._usages if each.evicted_tokens is not None]:
            usage["evicted_tokens"] = sum(evicted)
        return usage


class ChatRenderer(OpenAiRenderer):
    def __init__(self, body: ChatBody) -> None:
        super().__init__(body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        self._body = body

    def _chunk_entries(self, event: Event) -> list[Json]:
        def entry(choice: int, delta: Json, logprobs: Logprobs | None = None, reason: str | None = None) -> Json:
            scores = logprobs and _chat_logprobs(logprobs)
            return {"index": choice, "delta": delta, "logprobs": scores, "finish_reason": reason}

        match event:
            case Started():
                return [entry(choice, {"role": "assistant", "content": ""}) for choice in range(self._body.n or 1)]
            case TextDelta() if event.text or event.logprobs:
                return [entry(event.choice, {"content": event.text} if event.text else {}, event.logprobs)]
            case ReasoningDelta():
                return [entry(event.choice, {"reasoning_content": event.text})]
            case ToolCallDelta():
                call = _new_call(event.name) if event.name else {"function": {"arguments": event.arguments}}
                return [entry(event.choice, {"tool_calls": [{"index": event.call, **call}]}, event.logprobs)]
            case Finished():
                return [entry(event.choice, {}, reason=event.reason)]
        return []

    def _whole_entry(self, events: Sequence[Event]) -> Json:
        first, finished = next(each for each in events if isinstance(each, TextDelta | ToolCallDelta)), events[-1]
        assert isinstance(finished, Finished)
        content = "".join(event.text for event in events if isinstance(event, TextDelta))
        calls = []
        for event in events:
            if isinstance(event, ToolCallDelta):
                if event.name:
                    calls.append(_new_call(event.name))
                calls[-1]["function"]["arguments"] += event.arguments
        message: ResponseMessage = {"role": "assistant", "content": content, "refusal": None}
        if isinstance(events[0], ReasoningDelta):
            message["reasoning_content"] = events[0].text
        if calls:
            message.update({"content": content or None, "tool_calls": calls})
        logprobs = _chat_logprobs(first.logprobs) if self._body.logprobs else None
        return {"index": finished.choice, "message": message, "logprobs": logprobs, "finish_reason": finished.reason}


def _new_call(name: str) -> ResponseCall:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": {"name": name, "arguments": ""}}


def _chat_logprobs(logprobs: Logprobs | None) -> Json:
    scores, bytes_of = logprobs or ((), bytes)

    def describe(token: int, logprob: float) -> TopLogprob:
        data = bytes_of(token)
        return {"token": _token_text(data), "logprob": logprob, "bytes": list(data)}

    content = (
        {**describe(token, logprob), "top_logprobs": [describe(*each) for each in top]}
        for token, logprob, top in scores
    )
    return {"content": content, "refusal": None}


class CompletionRenderer(OpenAiRenderer):
    """Renders a text completion. An echo shares the first delta's entry, and the finish reason the last one's."""

    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body, "cmpl", "text_completion")
        self._body = body
        self._echoes: dict[int, PromptEcho] = {}
        self._offsets: dict[int, int] = {}  # In each choice's text, of the next token that gets a logprob.
        self._last: TextDelta

    def _chunk_entries(self, event: Event) -> list[Json]:
        match event:
            case PromptEcho():
                self._offsets[event.choice] = event.length
                if self._body.echo:
                    self._echoes[event.choice] = event
            case TextDelta(is_last=True):
                self._last = event
            case TextDelta() if event.text or event.logprobs or event.choice in self._echoes:
                return [self._entry(event, None)]
            case Finished():
                return [self._entry(self._last, event.reason)]
        return []

    def _whole_entry(self, events: Sequence[Event]) -> Json:
        (entry,) = chain.from_iterable(map(self._chunk_entries, events))
        return entry

    def _entry(self, delta: TextDelta, reason: str | None) -> Json:
        echo = self._echoes.pop(delta.choice, None)
        text = echo.text + delta.text if echo else delta.text
        logprobs = None if self._body.logprobs is None else self._logprobs(echo, delta)
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, echo: PromptEcho | None, delta: TextDelta) -> Json:
        first = [echo.first_token] if echo else []  # It has no logprob.
        runs = [each.logprobs for each in (echo, delta) if each and each.logprobs]
        count = len(first) + sum(len(run.scores) for run in runs)

        def tokens() -> Iterator[bytes]:
            return chain(first, *(map(run.bytes_of, run.scores.tokens) for run in runs))

        # Offsets are counted back from the end, as the tokenizer may have put a token or a space before the prompt.
        if delta.logprobs:
            generated = map(delta.logprobs.bytes_of, delta.logprobs.scores.tokens)
            self._offsets[delta.choice] += sum(map(_characters, generated))
        start = self._offsets[delta.choice] - sum(map(_characters, tokens()))
        offsets = islice(accumulate(map(_characters, tokens()), initial=start), count)
        top_logprobs = (
            {_token_text(bytes_of(each)): value for each, value in [*top, (token, logprob)]}
            for scores, bytes_of in runs
            for token, logprob, top in scores
        )
        return {
            "tokens": map(_token_text, tokens()),
            "token_logprobs": chain([None] * len(first), (score.logprob for run in runs for score in run.scores)),
            "top_logprobs": chain([None] * len(first), top_logprobs),
            "text_offset": (max(offset, 0) for offset in offsets),
        }


def _token_text(token: bytes) -> str:
    """Decode a token. Bytes that are only part of a character are escaped."""
    return token.decode(errors="backslashreplace")


def _characters(token: bytes) -> int:
    """Return how many characters start in the token."""
    return sum(byte & 0xC0 != 0x80 for byte in token)
