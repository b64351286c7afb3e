"""Tools, their calls and their results, and how a chat template is given them."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from runtime.constraints.schemas import Schema, enforceable
from runtime.system.errors import BadRequest
from runtime.text.template import Message

NO_PARAMETERS = {"type": "object", "properties": {}}


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, unless the call was cut off.


class ChatMessage(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool".
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None


class Tool(NamedTuple):
    name: str
    description: str | None
    parameters: Mapping[str, Any] | None
    strict: bool  # Whether a schema that cannot be enforced is an error.
    param: str  # Where the client's body has it, for errors,
    schema_field: str = "parameters"  # and where that has its schema.


class ToolChoice(NamedTuple):
    names: Sequence[str] = ()  # Of the tools that may be called. With none, the model is shown no tools.
    required: bool = False
    parallel: bool = True


def argument_schemas(tools: Sequence[Tool], choice: ToolChoice) -> dict[str, Schema]:
    """Check all the tools, and return what can be enforced of the arguments of each one that may be called."""
    schemas, seen = {}, set()
    for tool in tools if choice.names else ():
        if tool.name in seen:
            raise BadRequest(f"Two tools are named {tool.name!r}. Rename one.", f"{tool.param}.name")
        seen.add(tool.name)
        param = f"{tool.param}.{tool.schema_field}"
        schema = tool.parameters or NO_PARAMETERS | {"additionalProperties": False}
        if schema.get("type", "object") != "object":
            raise BadRequest(f'{param} must have the type "object".', param)
        if tool.name in choice.names:
            schemas[tool.name] = enforceable(Schema({**schema, "type": "object"}, param, tool.strict))
    if (choice.required and not choice.names) or set(choice.names) - seen:
        raise BadRequest("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    return schemas


def template_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    """Return the messages as transformers' chat templates read them.

    A tool's result takes its name from the nearest earlier call with its id, since some clients reuse ids.
    """
    turns: list[Message] = []
    unanswered: dict[str | None, deque[str]] = {}  # The functions' names, by id. The last stays for any further result.
    for number, message in enumerate(messages):
        fields = ("role", "content", "name", "reasoning_content")
        turn = {name: value for name in fields if (value := getattr(message, name)) is not None}
        if message.tool_calls:
            turn["tool_calls"] = [template_call(call) for call in message.tool_calls]
            calls = defaultdict[str | None, deque[str]](deque)
            for call in message.tool_calls:
                calls[call.id].append(call.name)
            unanswered |= calls
        if message.role == "tool":
            if not (names := unanswered.get(message.tool_call_id)):
                param = f"messages[{number}]"
                advice = f"{param} is a tool's result, so it must have the id of an assistant's call before it."
                raise BadRequest(advice, f"{param}.tool_call_id")
            turn["tool_call_id"] = _short_id(str(message.tool_call_id))
            turn["name"] = names.popleft() if len(names) > 1 else names[0]
        turns.append(turn)
    return turns


def template_call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments or "{}")
    except ValueError:  # A call that was cut off stays text, so that the chat can go on.
        arguments = call.arguments
    return {"id": _short_id(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _short_id(call_id: str) -> str:
    """Return an id of nine letters and digits, which is all that Mistral's templates take."""
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def template_tool(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or NO_PARAMETERS  # Templates count on these, and on a description.
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}
