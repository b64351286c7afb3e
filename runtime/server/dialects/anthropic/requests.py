"""The body of a message request, and its parsing. A block's own notes, such as `cache_control`, are ignored."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from runtime.constraints.tools import ChatMessage, Tool, ToolCall, ToolChoice
from runtime.server import protocol
from runtime.server.dialects.fields import (
    NO_PICTURE,
    CacheScope,
    Count,
    Effort,
    Ignored,
    Items,
    Lenient,
    Name,
    ReplyTokens,
    SamplingFields,
    ScopedBody,
    Stops,
    Strict,
    Unused,
    limit,
    only_text,
)
from runtime.server.errors import ApiError
from runtime.text.thoughts import Thinking

# Claude Code starts its system prompt with this note for Anthropic's servers. It varies, and would spoil the cache.
_BILLING_NOTE = "x-anthropic-billing-header:"


class TextBlock(Lenient):
    type: Literal["text"]
    text: str


class ThinkingBlock(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MediaBlock(Lenient):
    type: Literal["image", "document"]


class ToolReference(Lenient):
    type: Literal["tool_reference"]
    tool_name: str = ""  # In a tool's result,
    name: str = ""  # and in a `ToolChange`.


class ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Items[Annotated[TextBlock | MediaBlock | ToolReference, Field(discriminator="type")]] | str | None = None
    is_error: bool | None = None


class ToolChange(Lenient):
    type: Literal["tool_addition", "tool_removal"]
    tool: ToolReference


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChange,
    Field(discriminator="type"),
    only_text("image", "document"),
]


class InputMessage(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Items[Block] | str


def _only_own(tool: object) -> object:
    if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
        raise ValueError(
            f"Ingot does not have the tool {tool['type']!r:.60}. Give only tools that have an input_schema"
        )
    return tool


class ClientTool(Lenient):
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoiceParam(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingParam(Lenient):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Lenient):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(Lenient):
    user_id: CacheScope = None


class MessagesBody(ScopedBody, SamplingFields):
    messages: Annotated[Items[InputMessage], Field(min_length=1, max_length=protocol.MAX_MESSAGES)]
    system: Items[TextBlock] | str | None = None
    max_tokens: ReplyTokens | None = None
    stream: bool | None = None
    stop_sequences: Stops | None = None
    tools: (
        Annotated[Items[Annotated[ClientTool, BeforeValidator(_only_own)]], Field(max_length=protocol.MAX_TOOLS)] | None
    ) = None
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingParam | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # Its earlier name.
    metadata: Metadata | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    cache_control: Ignored = None
    context_management: Ignored = None
    diagnostics: Ignored = None
    inference_geo: Ignored = None
    service_tier: Ignored = None
    speed: Ignored = None
    container: Unused = None
    mcp_servers: Unused = None


def parse_messages(body: MessagesBody, model: str) -> protocol.ChatRequest:
    system = [TextBlock(type="text", text=body.system)] if isinstance(body.system, str) else body.system or []
    texts = [each.text for each in system if not each.text.startswith(_BILLING_NOTE)]
    messages = [ChatMessage("system", "\n".join(texts))] if any(texts) else []
    for number, message in enumerate(body.messages):
        messages += _messages(message, f"messages[{number}]")
    config, thinking = body.output_config or OutputConfig(), body.thinking or ThinkingParam(type="adaptive")
    enabled = {"enabled": True, "disabled": False}.get(thinking.type)
    form, tools = config.format or body.output_format, _shown_tools(body)
    return protocol.ChatRequest(
        model=model,
        messages=messages,
        tools=tools,
        tool_choice=_tool_choice(body.tool_choice, tools),
        thinking=Thinking(enabled=enabled, effort=config.effort, budget=thinking.budget_tokens),
        chat_template_kwargs=body.chat_template_kwargs or {},
        continue_final_message=body.messages[-1].role == "assistant" and body.continue_final_message is not False,
        response_schema=protocol.ResponseSchema(form.definition, "output_config.format.schema") if form else None,
        sampling=body.sampling(),
        max_tokens=limit(body.max_tokens),
        stop=body.stop_sequences or (),
        **body.scope(user=body.metadata and body.metadata.user_id),
    )


def _messages(message: InputMessage, param: str) -> Iterator[ChatMessage]:
    """Yield a message for each tool result, and then one with the rest."""
    blocks = [TextBlock(type="text", text=message.content)] if isinstance(message.content, str) else message.content
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if isinstance(block, ToolUseBlock | ThinkingBlock) and message.role != "assistant":
            raise ApiError(f"{param} is not the assistant's, so it cannot have a {block.type} block.", param)
        match block:
            case TextBlock():
                texts.append(block.text)
            case ThinkingBlock():
                thoughts.append(block.thinking)
            case ToolUseBlock():
                calls.append(ToolCall(block.id, block.name, json.dumps(block.input)))
            case ToolResultBlock():
                yield ChatMessage("tool", _result(block), tool_call_id=block.tool_use_id)
    if texts or calls or message.role == "assistant" or not blocks:
        yield ChatMessage(message.role, "\n".join(texts), None, "\n".join(thoughts) or None, calls)


def _result(block: ToolResultBlock) -> str:
    def text(part: TextBlock | MediaBlock | ToolReference) -> str:
        if isinstance(part, ToolReference):
            return f"The tool {part.tool_name} can now be called."
        return part.text if isinstance(part, TextBlock) else NO_PICTURE

    content = "\n".join(map(text, block.content)) if isinstance(block.content, list) else block.content or ""
    return f"Error: {content}" if block.is_error else content


def _shown_tools(body: MessagesBody) -> list[Tool]:
    """Return the tools that the model knows of. A deferred one is left out until a message refers to it."""
    is_shown = {body.tool_choice.name: True} if body.tool_choice else {}
    for block in (each for message in body.messages if isinstance(message.content, list) for each in message.content):
        if isinstance(block, ToolChange):
            is_shown[block.tool.name] = block.type == "tool_addition"
        elif isinstance(block, ToolResultBlock) and isinstance(block.content, list):
            is_shown |= {each.tool_name: True for each in block.content if isinstance(each, ToolReference)}
    return [
        Tool(each.name, each.description, each.input_schema, bool(each.strict), f"tools[{at}]", "input_schema")
        for at, each in enumerate(body.tools or ())
        if is_shown.get(each.name, not each.defer_loading)
    ]


def _tool_choice(choice: ToolChoiceParam | None, tools: Sequence[Tool]) -> ToolChoice:
    choice = choice or ToolChoiceParam(type="auto")
    if choice.type == "tool":
        return ToolChoice([choice.name or ""], required=True, parallel=False)
    names = [] if choice.type == "none" else [each.name for each in tools]
    return ToolChoice(names, choice.type == "any", not choice.disable_parallel_tool_use)
