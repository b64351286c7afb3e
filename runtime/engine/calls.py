"""Tools and schemas in the Python API: reading `Engine.chat`'s arguments, and collecting a reply's calls."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from runtime.constraints.call_parser import CallParser
from runtime.constraints.schemas import Schema, enforceable
from runtime.constraints.tools import (
    ChatMessage,
    Tool,
    ToolCall,
    ToolChoice,
    argument_schemas,
    template_call,
    template_messages,
    template_tool,
)
from runtime.engine.grammars import AnswerFormat
from runtime.system.errors import BadRequest
from runtime.text.template import Message, Tools


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # Of a tool,
    arguments: dict[str, Any] | str = ""  # or of a call.
    strict: bool | None = None


class _Wrapped(BaseModel):
    type: Literal["function"] = "function"
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: str
    content: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Wrapped] | None = None
    tool_call_id: str = ""


_TOOLS, _MESSAGES = TypeAdapter(list[_Wrapped]), TypeAdapter(list[_Message])


def read_format(schema: object, tools: object, tool_choice: str) -> tuple[AnswerFormat, Tools]:
    """Return the answer's format, and the tools that the chat template is to show."""
    functions = [each.function for each in _validated(_TOOLS, "tools", _plain("tools", tools or []))]
    defined = [
        Tool(each.name, each.description, each.parameters, bool(each.strict), f"tools[{number}].function")
        for number, each in enumerate(functions)
    ]
    names = [each.name for each in defined]
    choices = {"auto": ToolChoice(names), "none": ToolChoice(), "required": ToolChoice(names, required=True)}
    if not isinstance(tool_choice, str):
        raise BadRequest(f"tool_choice is {tool_choice!r}. Give auto, none, required or a tool's name.")
    choice = choices.get(tool_choice, ToolChoice([tool_choice], required=True, parallel=False))
    if not isinstance(schema := _plain("schema", schema), dict | None):
        raise BadRequest("schema must be a JSON Schema, as a dict. Of a pydantic model, give its model_json_schema().")
    content = None if schema is None else enforceable(Schema(schema, "The schema"))
    form = AnswerFormat(content, argument_schemas(defined, choice), choice)
    return form, [*map(template_tool, defined)] if choice.names else None


def with_calls(messages: Sequence[Message]) -> list[Message]:
    """Return messages that have calls and their results, as a chat template reads them."""

    def call(given: _Wrapped) -> ToolCall:
        arguments = given.function.arguments
        return ToolCall(
            given.id, given.function.name, json.dumps(arguments) if isinstance(arguments, dict) else arguments
        )

    def message(given: _Message) -> ChatMessage:
        calls = [*map(call, given.tool_calls or ())]
        return ChatMessage(
            given.role, given.content or "", given.name, given.reasoning_content, calls, given.tool_call_id
        )

    return template_messages([*map(message, _validated(_MESSAGES, "messages", _plain("messages", messages)))])


def _plain(name: str, value: object) -> Any:
    """Return a copy that holds only JSON's own types."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"{name} must hold only what JSON can ({error}).") from None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a {type(value).__name__}")
    return dict(value)


def _validated(kind: TypeAdapter[Any], name: str, value: object) -> Any:
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in first["loc"][:5])
        raise BadRequest(f"{name}{place}: {first['msg']}. Write it as OpenAI's chat API does.") from None


class CallCollector:
    """Takes the calls out of a reply's text as it comes."""

    def __init__(self, parser: CallParser) -> None:
        self._parser = parser
        self._calls: list[tuple[str, list[str]]] = []

    def content_of(self, piece: str, is_last: bool) -> str:
        content = ""
        for kind, text in self._parser.push(piece, is_last):
            if kind == "name":
                self._calls.append((text, []))
            elif kind == "arguments":
                self._calls[-1][1].append(text)
            else:
                content += text
        return content

    def calls(self) -> list[dict[str, Any]]:
        return [template_call(ToolCall(secrets.token_hex(8), name, "".join(parts))) for name, parts in self._calls]
