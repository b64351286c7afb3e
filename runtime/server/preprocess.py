"""Prepares requests for the engine: their chat templates, tokens and grammars. It runs on a worker thread."""

import hashlib
import re
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json
from tokenizers import Tokenizer

from runtime.scheduler.request import Prompt
from runtime.server.budget import Reservation
from runtime.server.choice import ChatChoice, Choice, CompletionChoice, choice_bytes, logprob_bytes
from runtime.server.constraints.grammar import Grammar
from runtime.server.constraints.schemas import ANY_OBJECT, json_rule, loose_rule
from runtime.server.constraints.tool_calls import CallParser
from runtime.server.errors import ApiError
from runtime.server.model import ServedModel
from runtime.server.protocol import ChatMessage, ChatRequest, CompletionRequest, RequestGroup, Tool, ToolCall
from runtime.system.errors import IngotError
from runtime.text.template import Message

_NO_PARAMETERS = {"type": "object", "properties": {}}


def prepare(group: RequestGroup, models: Mapping[str, ServedModel], reservation: Reservation) -> list[Choice]:
    """Return the choices of all the group's requests, not yet submitted. Whatever is wrong with one is raised here."""
    choices: list[Choice] = []
    for request in group.requests:
        try:
            if isinstance(request, ChatRequest):
                choices += _prepare_chat(models[request.model], request, group.scope, reservation)
            elif isinstance(request, CompletionRequest):
                choices += _prepare_completion(models[request.model], request, group.scope, reservation)
        except ApiError:
            raise
        except IngotError as error:
            failure = ApiError.of(error)
            failure.model = request.model
            raise failure from None
    return choices


def _prepare_chat(model: ServedModel, request: ChatRequest, scope: str, reservation: Reservation) -> Iterator[Choice]:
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
    for number in range(request.n):
        constraint = grammar.copy() if grammar else None
        reply = model.reply(request, number, prompt, scope=scope, spelled=shown, constraint=constraint)
        parser = CallParser(call_format, names, required) if call_format else None
        yield ChatChoice(model, request, reply, number == 0, parser)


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


def _prepare_completion(
    model: ServedModel, request: CompletionRequest, scope: str, reservation: Reservation
) -> Iterator[Choice]:
    if request.stop:
        model.prompts.need_tokenizer()
    if isinstance(request.prompt, str):
        text = request.prompt
        tokens = model.prompts.text(text, add_special=True)
    else:
        tokens = model.prompts.checked(request.prompt)
        text = _decode(tokens, model.prompts.tokenizer) if request.echo or request.logprobs is not None else ""
    reservation.add(request.n * choice_bytes(len(tokens)))
    if request.echo:
        reservation.add(request.n * (sys.getsizeof(text) + len(tokens) * logprob_bytes(request.logprobs)))
    prompt = Prompt(tokens, model.engine.limits.sinks())
    prompt_logprobs = request.echo and request.logprobs is not None
    for number in range(request.n):
        reply = model.reply(request, number, prompt, scope=scope, continued=tokens, prompt_logprobs=prompt_logprobs)
        yield CompletionChoice(model, request, reply, number == 0, text, request.echo)


def _decode(tokens: list[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else "".join(f"{each}," for each in tokens)
