"""Prepares a `ChatRequest` for the engine: its messages and tools for the chat template, and its grammar."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any

from pydantic_core import from_json

from runtime.engine.reply import Reply
from runtime.server.budget import Reservation
from runtime.server.choice import Choice, choice_bytes
from runtime.server.constraints.call_parser import CallParser
from runtime.server.constraints.grammar import Grammar
from runtime.server.constraints.schemas import ANY_OBJECT, json_rule, loose_rule
from runtime.server.errors import ApiError
from runtime.server.model import ServedModel
from runtime.server.protocol import ChatMessage, ChatRequest, Event, Logprobs, TextDelta, Tool, ToolCall, ToolCallDelta
from runtime.text.template import Message

_NO_PARAMETERS = {"type": "object", "properties": {}}


def prepare_chat(model: ServedModel, request: ChatRequest, scope: str, reservation: Reservation) -> list[Choice]:
    """Render and tokenize the chat, and return its choices. Whatever is wrong with the request is raised here."""
    messages = template_messages(request.messages)
    names, required, _ = request.tool_choice
    if names or any(message.tool_calls for message in request.messages):
        model.need_call_format()  # Without one, the template would drop earlier calls without a word.
    call_format = model.call_format if names else None
    grammar = _grammar(model, request)
    tools = [_template_tool(tool) for tool in request.tools] if names else None
    prompt = model.engine.chat_prompt(model.tenant, messages, tools)
    shown: Collection[int] = call_format.special_tokens(model.vocabulary) if call_format else []
    if not request.skip_special_tokens:
        shown = model.prompts.need_tokenizer().get_added_tokens_decoder()
    reservation.add(request.n * (choice_bytes(len(prompt.tokens)) + (grammar.copy_bytes if grammar else 0)))
    choices: list[Choice] = []
    for number in range(request.n):
        constraint = grammar.copy() if grammar else None
        reply = model.reply(request, number, prompt, scope=scope, spelled=shown, constraint=constraint)
        parser = CallParser(call_format, names, required) if call_format else None
        choices.append(_ChatChoice(model, request, reply, number == 0, parser))
    return choices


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
                raise ApiError(f"{param} must have the tool_call_id of an assistant's call.", f"{param}.tool_call_id")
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
    parameters = tool.parameters or _NO_PARAMETERS  # Templates count on these, and on a description.
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _grammar(model: ServedModel, request: ChatRequest) -> Grammar | None:
    names, required, parallel = request.tool_choice
    content_rule = json_rule(*request.response_schema) if request.response_schema else ""
    if not (names or required or content_rule):
        return None
    if request.ignore_eos or not model.prompts.settings.stop_tokens:
        raise ApiError("Tools and response_format need a stop token to end on. Leave them out, or ignore_eos.")
    if not (names or required):
        return Grammar.compile(f"start: {model.vocabulary.lead}content\ncontent: {content_rule}", model.vocabulary)

    def compile_calls(rules: dict[str, str]) -> Grammar:
        lark = model.need_call_format().grammar(model.vocabulary, rules, parallel, None if required else content_rule)
        return Grammar.compile(lark, model.vocabulary)

    rules = _argument_rules(request.tools, names)
    try:
        return compile_calls(rules)
    except ApiError:  # The schemas are too complex together. Enforce only the strict ones.
        strict = {tool.name for tool in request.tools if tool.strict}
        return compile_calls({name: rule if name in strict else ANY_OBJECT for name, rule in rules.items()})


def _argument_rules(tools: Sequence[Tool], names: Sequence[str]) -> dict[str, str]:
    """Check all the tools, and return a grammar rule for the arguments of each one in `names`."""
    rules, seen = {}, set()
    for tool in tools:
        if tool.name in seen:
            raise ApiError(f"Two tools are named {tool.name}. Rename one.", f"{tool.param}.name")
        seen.add(tool.name)
        param = f"{tool.param}.parameters"
        schema = tool.parameters or _NO_PARAMETERS | {"additionalProperties": False}
        if schema.get("type", "object") != "object":
            raise ApiError(f'{param} must have the type "object".', param)
        if tool.name in names:
            schema = {**schema, "type": "object"}
            rules[tool.name] = json_rule(schema, param) if tool.strict else loose_rule(schema)
    if not names or set(names) - seen:
        raise ApiError("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    return rules


class _ChatChoice(Choice):
    def __init__(
        self, model: ServedModel, request: ChatRequest, reply: Reply, is_first: bool, parser: CallParser | None
    ) -> None:
        super().__init__(model, request, reply, is_first)
        self._parser = parser
        self._calls = 0

    def _deltas(self, index: int, text: str, logprobs: Logprobs | None, stream: bool) -> list[Event]:
        is_last = bool(self.reply.finish_reason)
        deltas: list[Event] = []
        for kind, piece in self._parser.push(text, is_last) if self._parser else [("content", text)]:
            if kind == "content":
                deltas.append(TextDelta(index, piece, is_last, logprobs))
            elif kind == "name":
                deltas.append(ToolCallDelta(index, self._calls, name=piece, logprobs=logprobs))
                self._calls += 1
            else:
                deltas.append(ToolCallDelta(index, self._calls - 1, arguments=piece, logprobs=logprobs))
            logprobs = None  # They go with the first delta.
        return deltas or [TextDelta(index, "", is_last, logprobs)]

    def _finish_reason(self) -> str:
        # Calls that a stop string or the limit has cut off are not ready to be made.
        is_complete = self._calls and self.reply.token_ids[-1] in self.reply.request.stop_tokens
        return "tool_calls" if is_complete else super()._finish_reason()
