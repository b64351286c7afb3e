"""Ollama's request bodies, and their parsing. As in Ollama, an option that is not known is ignored."""

import json
import re
from dataclasses import replace
from math import inf
from typing import Annotated, Any, Literal

from pydantic import Field

from runtime.constraints.tools import ChatMessage, Tool, ToolCall, ToolChoice
from runtime.scheduler.sampling import Sampling
from runtime.server import protocol
from runtime.server.dialects.fields import (
    Effort,
    Ignored,
    Items,
    Lenient,
    Name,
    Positive,
    SamplingFields,
    ScopedBody,
    Stops,
    Unused,
    integer,
)
from runtime.server.errors import ApiError
from runtime.text.thoughts import Thinking

_OLLAMAS_SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.9)
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = r"([0-9]{1,12}(?:\.[0-9]{1,12})?)(ms|s|m|h)"
Duration = Annotated[str, Field(pattern=rf"^-?(?:(?:{_SPAN}){{1,4}}|[0-9]{{1,12}})$")]
Neutral = Annotated[float, Field(ge=1, le=1)] | None
NumPredict: Any = integer(-2)


class Options(Lenient, SamplingFields):
    num_predict: NumPredict | None = None
    stop: Stops | None = None
    mirostat: Unused = None
    tfs_z: Neutral = None
    typical_p: Neutral = None


class OllamaBody(ScopedBody):
    keep_alive: float | Duration | None = None
    options: Options | None = None


class ReplyBody(OllamaBody):
    stream: bool | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | Effort | None = None
    shift: Ignored = None
    truncate: Ignored = None
    logprobs: Unused = None
    top_logprobs: Unused = None


class OllamaFunction(Lenient):
    name: str
    arguments: dict[str, Any] | None = None


class OllamaCall(Lenient):
    id: str | None = None
    function: OllamaFunction


class OllamaMessage(Lenient):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    tool_calls: Items[OllamaCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    images: Unused = None


class OllamaDefinition(Lenient):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class OllamaTool(Lenient):
    function: OllamaDefinition


class OllamaChatBody(ReplyBody):
    messages: Annotated[Items[OllamaMessage], Field(max_length=protocol.MAX_MESSAGES)] | None = None
    tools: Annotated[Items[OllamaTool], Field(max_length=protocol.MAX_TOOLS)] | None = None


class GenerateBody(ReplyBody):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: Unused = None
    images: Unused = None
    template: Unused = None


class EmbedBody(OllamaBody):
    input: str | Annotated[Items[str], Field(max_length=protocol.MAX_INPUTS)] | None = None
    truncate: bool | None = None
    dimensions: Positive | None = None


class OlderEmbedBody(OllamaBody):
    prompt: str


class ShowBody(Lenient):
    model: str | None = None
    name: str | None = None  # Its earlier name.


def parse_chat(body: OllamaChatBody, model: str) -> protocol.BaseRequest:
    """With no messages, a request only loads or unloads the model. A last message by the assistant is continued."""
    if not body.messages:
        return protocol.BaseRequest(**_base_fields(body, model))
    functions = [each.function for each in body.tools or ()]
    tools = [
        Tool(each.name, each.description, each.parameters, False, f"tools[{number}].function")
        for number, each in enumerate(functions)
    ]
    last = body.messages[-1]
    return protocol.ChatRequest(
        messages=_messages(body.messages),
        tools=tools,
        tool_choice=ToolChoice([each.name for each in tools]),
        thinking=_thinking(body),
        continue_final_message=last.role == "assistant" and not last.tool_calls,
        **_reply_fields(body, model),
    )


def parse_generate(body: GenerateBody, model: str) -> protocol.BaseRequest:
    if not (body.prompt or body.suffix):
        return protocol.BaseRequest(**_base_fields(body, model))
    prompt, fields = body.prompt or "", _reply_fields(body, model)
    if body.raw or body.suffix:
        return protocol.CompletionRequest(prompt=prompt, suffix=body.suffix or "", **fields)
    system = [ChatMessage("system", body.system)] if body.system else []
    return protocol.ChatRequest(messages=[*system, ChatMessage("user", prompt)], thinking=_thinking(body), **fields)


def parse_embed(body: EmbedBody, model: str) -> protocol.EmbeddingRequest:
    inputs = [body.input] if body.input and isinstance(body.input, str) else body.input or []
    truncate = body.truncate is not False
    return protocol.EmbeddingRequest(
        inputs=inputs, dimensions=body.dimensions, truncate=truncate, **_base_fields(body, model)
    )


def _base_fields(body: OllamaBody, model: str) -> dict[str, Any]:
    seconds: Any = body.keep_alive
    if isinstance(seconds, str):
        spans = [float(number) * _UNITS[unit] for number, unit in re.findall(_SPAN, seconds)]
        seconds = (-1 if seconds.startswith("-") else 1) * sum(spans) if spans else float(seconds)
    return dict(model=model, keep_alive=inf if (seconds or 0) < 0 else seconds, **body.scope())


def _reply_fields(body: ReplyBody, model: str) -> dict[str, Any]:
    options, schema = body.options or Options(), {"type": "object"} if body.format == "json" else body.format
    return dict(
        sampling=replace(options.sampling(), seed=None) if options.seed == -1 else options.sampling(),
        api_sampling=_OLLAMAS_SAMPLING,
        max_tokens=max(options.num_predict or 0, 0) or None,
        stop=options.stop or (),
        response_schema=protocol.ResponseSchema(schema, "format") if isinstance(schema, dict) else None,
        **_base_fields(body, model),
    )


def _thinking(body: ReplyBody) -> Thinking:
    return Thinking.of_effort(body.think) if isinstance(body.think, str) else Thinking(enabled=body.think)


def _messages(given: list[OllamaMessage]) -> list[ChatMessage]:
    """Calls need have no ids. A result then answers the first open call of its `tool_name`, or else the first."""
    messages, unanswered, last = [], dict[str, str](), None
    for number, message in enumerate(given):
        calls = [
            ToolCall(each.id or f"{number}-{at}", each.function.name, json.dumps(each.function.arguments or {}))
            for at, each in enumerate(message.tool_calls or ())
        ]
        if calls and message.role != "assistant":
            raise ApiError(f"messages[{number}] is not the assistant's, so it cannot have tool_calls.")
        role: str = message.role
        if calls:
            unanswered = {call.id: call.name for call in calls[: protocol.MAX_TOOLS]}
        elif role == "tool":
            named = (each for each, name in unanswered.items() if name == message.tool_name)
            last = (
                message.tool_call_id
                if message.tool_call_id in unanswered
                else next(named, next(iter(unanswered), last))
            )
            unanswered.pop(last or "", None)
            role = role if last else "user"  # Ollama takes a result that answers no call.
        answered = last if role == "tool" else None
        messages.append(ChatMessage(role, message.content or "", None, message.thinking, calls, answered))
    return messages
