"""The body of a request for a response, and its parsing. A client sends the whole conversation each time."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from runtime.constraints.tools import ChatMessage, Tool, ToolCall, ToolChoice
from runtime.server import protocol
from runtime.server.dialects.fields import (
    NO_PICTURE,
    Effort,
    Ignored,
    Items,
    Lenient,
    Name,
    ReplyTokens,
    SamplingFields,
    ScopedBody,
    Strict,
    Unlimited,
    Unused,
    limit,
    only_text,
)
from runtime.server.errors import ApiError
from runtime.text.thoughts import Thinking

REASONING_ID = "rs_"
OWN_THOUGHT = "plain:"  # It starts our `encrypted_content`, which is all that some clients send back of a thought.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STATELESS = "Ingot stores no responses"


class TextContent(Lenient):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalContent(Lenient):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class MediaContent(Lenient):
    type: Literal["input_image", "input_file"]
    text: Annotated[str, BeforeValidator(lambda _: NO_PICTURE)] = NO_PICTURE


Content = Annotated[
    TextContent | RefusalContent, Field(discriminator="type"), only_text("input_image", "input_file", "input_audio")
]


class MessageItem(Lenient):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Items[Content] | str


class ReasoningItem(Lenient):
    type: Literal["reasoning"]
    content: Items[TextContent] | None = None
    summary: Items[TextContent] | None = None
    encrypted_content: str | None = None

    @property
    def thought(self) -> str:
        if self.encrypted_content and self.encrypted_content.startswith(OWN_THOUGHT):
            return self.encrypted_content.removeprefix(OWN_THOUGHT)
        return _text(self.content or self.summary)


class CallItem(Lenient):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""  # A custom tool's.


class CallOutputItem(Lenient):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Items[Annotated[TextContent | MediaContent, Field(discriminator="type")]] | str


class ItemReference(Lenient):
    type: Literal["item_reference"]
    id: str


def _with_type(item: object) -> object:
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class FunctionTool(Lenient):
    """A function, or a custom tool, which takes free text. The model calls that as a function with one argument."""

    type: Literal["function", "custom"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None


class NamespaceTool(Lenient):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[Items[FunctionTool], Field(max_length=protocol.MAX_TOOLS)]


class WebSearchTool(Lenient):
    """Codex sends it with every request. The model is not told of it."""

    type: Literal["web_search", "web_search_preview"]


AnyTool = Annotated[FunctionTool | NamespaceTool | WebSearchTool, Field(discriminator="type")]


class _NamedFunction(Lenient):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None


class _AllowedFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Items[_NamedFunction], Field(min_length=1)]


class TextFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")


class TextParam(Strict):
    format: TextFormat | None = None
    verbosity: Ignored = None


class ReasoningParam(Lenient):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class ResponseBody(ScopedBody, SamplingFields):
    input: Annotated[Items[InputItem], Field(max_length=protocol.MAX_MESSAGES)] | str = ""
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: ReplyTokens | None = None
    tools: Annotated[Items[AnyTool], Field(max_length=protocol.MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | _NamedFunction | _AllowedFunctions | None = None
    parallel_tool_calls: bool | None = None
    text: TextParam | None = None
    reasoning: ReasoningParam | None = None
    thinking_token_budget: Unlimited | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    include: Items[str] | None = None
    previous_response_id: Any = None
    conversation: Any = None
    client_metadata: Ignored = None
    max_tool_calls: Ignored = None  # It limits only built-in tools.
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None
    stream_options: Ignored = None
    truncation: Ignored = None
    background: Unused = None
    context_management: Unused = None
    prompt: Unused = None
    top_logprobs: Unused = None


class Function(NamedTuple):
    """A tool that the model may call, and where the body has it."""

    tool: FunctionTool
    namespace: str | None
    param: str


def flat_name(name: str, namespace: str | None) -> str:
    """Return the name by which the model knows a function. No chat template has namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def functions_of(body: ResponseBody) -> Iterator[tuple[str, Function]]:
    for number, tool in enumerate(body.tools or ()):
        if isinstance(tool, FunctionTool):
            yield tool.name, Function(tool, None, f"tools[{number}]")
        elif isinstance(tool, NamespaceTool):
            for inner, each in enumerate(tool.tools):
                yield flat_name(each.name, tool.name), Function(each, tool.name, f"tools[{number}].tools[{inner}]")


def parse_response(body: ResponseBody, model: str) -> protocol.ChatRequest:
    for name in ("previous_response_id", "conversation"):
        if getattr(body, name):
            message = f"{_STATELESS}, so it does not support {name}. Send the whole conversation as input."
            raise ApiError(message, name, code="unsupported_parameter")
    tools = [_tool(name, function) for name, function in functions_of(body)]
    if len(tools) > protocol.MAX_TOOLS:
        raise ApiError(f"There are {len(tools)} tools, but there may be {protocol.MAX_TOOLS}. Send fewer.", "tools")
    effort = body.reasoning.effort if body.reasoning else None
    return protocol.ChatRequest(
        model=model,
        messages=_messages(body),
        tools=tools,
        tool_choice=_tool_choice(body, tools),
        thinking=Thinking.of_effort(effort, budget=limit(body.thinking_token_budget)),
        chat_template_kwargs=body.chat_template_kwargs or {},
        response_schema=_response_schema(body.text.format if body.text else None),
        sampling=body.sampling(),
        max_tokens=limit(body.max_output_tokens),
        **body.scope(),
    )


def _text(content: Sequence[TextContent | RefusalContent | MediaContent] | str | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


def _messages(body: ResponseBody) -> list[ChatMessage]:
    """Return the items as messages. A thought, a text and the calls that follow them are one turn."""
    items = (
        [MessageItem(type="message", role="user", content=body.input)] if isinstance(body.input, str) else body.input
    )
    system, messages = [body.instructions] if body.instructions else [], list[ChatMessage]()

    def turn(may_join: bool = True) -> ChatMessage:
        """Take out the assistant's turn that is under way, or start one."""
        is_open = messages and messages[-1].role == "assistant" and may_join
        return messages.pop() if is_open else ChatMessage("assistant", "", tool_calls=[])

    for number, item in enumerate(items):
        match item:
            case MessageItem(role="system" | "developer") if not messages:
                system.append(_text(item.content))
            case MessageItem(role="assistant"):
                may_join = bool(messages) and not messages[-1].content
                messages.append(turn(may_join)._replace(content=_text(item.content)))
            case MessageItem():
                messages.append(ChatMessage("user" if item.role == "user" else "system", _text(item.content)))
            case ReasoningItem(thought=thought) if thought:
                messages.append(turn(may_join=False)._replace(reasoning_content=thought))
            case CallItem():
                arguments = item.arguments if item.type == "function_call" else json.dumps({"input": item.input})
                messages.append(turn())
                calls = messages[-1].tool_calls
                assert isinstance(calls, list)
                calls.append(ToolCall(item.call_id, flat_name(item.name, item.namespace), arguments))
            case CallOutputItem():
                messages.append(ChatMessage("tool", _text(item.output), tool_call_id=item.call_id))
            case ItemReference():  # The model can do without an old thought, or its remark before a call.
                following = items[number + 1 : number + 2]
                if item.id.startswith(REASONING_ID) or any(isinstance(each, CallItem) for each in following):
                    continue
                message = f"{_STATELESS}, so input[{number}] cannot refer to one. Have the client set store to false."
                raise ApiError(message, f"input[{number}]", code="unsupported_parameter")
    return [ChatMessage("system", "\n\n".join(system)), *messages] if system else messages


def _tool(name: str, function: Function) -> Tool:
    tool = function.tool
    if tool.type == "function":
        return Tool(name, tool.description, tool.parameters, bool(tool.strict), function.param)
    grammar = (tool.format or {}).get("definition")
    description = "\n".join(filter(None, [tool.description, grammar and f"The input's grammar:\n{grammar}"]))
    return Tool(name, description, _FREE_TEXT, False, function.param)


def _tool_choice(body: ResponseBody, tools: Sequence[Tool]) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls is not False
    if choice is None or isinstance(choice, str):
        return ToolChoice([each.name for each in tools if choice != "none"], choice == "required", parallel)
    if isinstance(choice, _NamedFunction):
        return ToolChoice([flat_name(choice.name, choice.namespace)], required=True, parallel=False)
    names = [flat_name(each.name, each.namespace) for each in choice.tools]
    return ToolChoice(names, choice.mode == "required", parallel)


def _response_schema(form: TextFormat | None) -> protocol.ResponseSchema | None:
    if not form or form.type == "text":
        return None
    if form.type == "json_schema" and form.definition is None:
        raise ApiError('text.format has the type "json_schema", so it needs a schema.', "text.format.schema")
    return protocol.ResponseSchema(form.definition or {"type": "object"}, "text.format.schema")
