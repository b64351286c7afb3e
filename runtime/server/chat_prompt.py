"""Turns a `ChatRequest` into what a chat template reads, and so into a prompt."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from runtime.engine.prompts import Prompts
from runtime.server.errors import ApiError
from runtime.server.model import ServedModel
from runtime.server.protocol import ChatMessage, ChatRequest, Tool, ToolCall
from runtime.text.template import Message, Tools
from runtime.text.thoughts import Thinking

NO_PARAMETERS = {"type": "object", "properties": {}}


def thinking_of(model: ServedModel, request: ChatRequest) -> Thinking:
    """Return the request's settings over the server's. A template's own switch in its variables counts as well."""
    switch = request.chat_template_kwargs.get("enable_thinking", request.chat_template_kwargs.get("thinking"))
    asked = replace(request.thinking, enabled=switch) if isinstance(switch, bool) else request.thinking
    return asked.with_defaults(model.thinking)


def template_inputs(model: ServedModel, request: ChatRequest, prompts: Prompts) -> tuple[Prompts, list[Message], Tools]:
    """Return the prompts with the request's variables, and its messages and tools."""
    messages, names = template_messages(request.messages), request.tool_choice.names
    if names or any(message.tool_calls for message in request.messages):
        model.need_call_format()  # Without one, the template would drop earlier calls without a word.
    variables = thinking_of(model, request).template_variables | {**request.chat_template_kwargs}
    return prompts.with_variables(variables), messages, [*map(_template_tool, request.tools)] if names else None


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
            turn["tool_calls"] = [_template_call(call) for call in message.tool_calls]
            calls = defaultdict[str | None, deque[str]](deque)
            for call in message.tool_calls:
                calls[call.id].append(call.name)
            unanswered |= calls
        if message.role == "tool":
            if not (names := unanswered.get(message.tool_call_id)):
                param = f"messages[{number}]"
                advice = f"{param} is a tool's result, so it must have the id of an assistant's call before it."
                raise ApiError(advice, f"{param}.tool_call_id")
            turn["tool_call_id"] = _short_id(str(message.tool_call_id))
            turn["name"] = names.popleft() if len(names) > 1 else names[0]
        turns.append(turn)
    return turns


def _template_call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments or "{}")
    except ValueError:  # A call that was cut off stays text, so that the chat can go on.
        arguments = call.arguments
    return {"id": _short_id(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _short_id(call_id: str) -> str:
    """Return an id of nine letters and digits, which is all that Mistral's templates take."""
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _template_tool(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or NO_PARAMETERS  # Templates count on these, and on a description.
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}
