"""From OpenAI's messages and tools to those that transformers' chat templates read."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from runtime.server import fields
from runtime.server.errors import Refusal
from runtime.text.template import Message, Tools

NO_PARAMETERS = {"type": "object", "properties": {}}


def template_messages(messages: Sequence[fields.Message]) -> list[Message]:
    """A tool's result takes its name from the nearest earlier call with its id, since some clients reuse ids."""
    turns: list[Message] = []
    unanswered: dict[str | None, deque[str]] = {}  # The functions' names, by id. The last stays for any further result.
    for number, message in enumerate(messages):
        turn = _message(message, param := f"messages[{number}]")
        calls = defaultdict[str | None, deque[str]](deque)
        for call in message.tool_calls or ():
            calls[call.id].append(call.function.name)
        unanswered |= calls
        if message.role == "tool":
            if not (names := unanswered.get(message.tool_call_id)):
                raise Refusal(f"{param} must have the tool_call_id of an assistant's call.", f"{param}.tool_call_id")
            turn["tool_call_id"] = _short_id(str(message.tool_call_id))
            turn["name"] = names.popleft() if len(names) > 1 else names[0]
        turns.append(turn)
    return turns


def template_tools(tools: Sequence[fields.Tool]) -> Tools:
    """Templates count on a description and parameters."""
    functions = [
        {"name": each.name, "description": each.description or "", "parameters": each.parameters or NO_PARAMETERS}
        for each in (tool.function for tool in tools)
    ]
    return [{"type": "function", "function": each} for each in functions]


def _message(message: fields.Message, param: str) -> dict[str, Any]:
    content, role = message.content, "system" if message.role == "developer" else message.role
    if content is None and role != "assistant":
        raise Refusal(f"{param} has no content. Give it some text.", f"{param}.content")
    if message.tool_calls and role != "assistant":
        raise Refusal(f"{param} is not the assistant's, so it cannot have tool_calls.", f"{param}.tool_calls")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or message.refusal or ""
    turn = {
        "role": role,
        "content": text,
        **message.model_dump(include={"name", "reasoning_content"}, exclude_none=True),
    }
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": _short_id(call.id),
                "type": "function",
                "function": {"name": call.function.name, "arguments": _arguments(call.function.arguments)},
            }
            for call in message.tool_calls
        ]
    return turn


def _short_id(given: str) -> str:
    """Mistral's templates take only nine letters and digits."""
    return given if re.fullmatch("[A-Za-z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _arguments(text: str) -> Any:
    """A call that was cut off stays text, so that the chat can go on."""
    try:
        return from_json(text or "{}")
    except ValueError:
        return text
