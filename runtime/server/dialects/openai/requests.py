"""OpenAI's request bodies, and their parsing into the server's own requests.

A setting that is not here is refused, since ignoring it might change the response. Clients also keep notes of their own
on messages and tools, such as an id or a time. Those are ignored.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from runtime.constraints.tools import ChatMessage, Tool, ToolCall, ToolChoice
from runtime.server import protocol
from runtime.server.dialects.fields import (
    Effort,
    Ignored,
    Items,
    Lenient,
    Name,
    Positive,
    ReplyTokens,
    SamplingFields,
    ScopedBody,
    Stop,
    Stops,
    Strict,
    Tokens,
    Unlimited,
    Unsupported,
    Unused,
    each_prompt,
    integer,
    limit,
    only_text,
)
from runtime.server.errors import ApiError
from runtime.text.thoughts import Thinking

_DEFAULT_MAX_TOKENS = 16  # Of a completion, as in OpenAI's API.

Choices: Any = integer(1, protocol.MAX_CHOICES)
TopLogprobs: Any = integer(0, 20)
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Bias = Annotated[
    dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(json_schema_extra={"additionalProperties": False})
]


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Ignored = None


class CommonBody(ScopedBody, SamplingFields):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Choices | None = None
    stop: Stops | Stop | None = None
    logit_bias: Bias | None = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    metadata: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None
    # Other local servers have these, and so do their clients.
    ignore_eos: bool | None = None
    keep_alive: Ignored = None
    id: Ignored = None
    chat_id: Ignored = None
    request_id: Ignored = None
    session_id: Ignored = None


class CompletionBody(CommonBody):
    prompt: str | Tokens | Annotated[Items[str | Tokens], Field(min_length=1, max_length=protocol.MAX_CHOICES)]
    max_tokens: Unlimited | None = None
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    best_of: Positive | None = None
    suffix: str | None = None


def _refusal_as_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") == "refusal":  # What the assistant said, like any other text.
        return {"type": "text", "text": part.get("refusal")}
    return part


class _TextPart(Lenient):
    type: Literal["text"]
    text: str


TextPart = Annotated[_TextPart, BeforeValidator(_refusal_as_text), only_text("image_url", "input_audio", "file")]


class FunctionCallParam(Lenient):
    name: str
    arguments: str


class ToolCallParam(Lenient):
    id: str
    type: Literal["function"] | None = None
    function: FunctionCallParam


class MessageParam(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] | str | None = None
    name: str | None = None
    tool_calls: Items[ToolCallParam] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's and OpenRouter's name for it.
    # Under these names, other APIs take more for the model to read, or a reply for it to continue.
    attachments: Unused = None
    audio: Unused = None
    documents: Unused = None
    experimental_attachments: Unused = None
    files: Unused = None
    function_call: Unused = None
    images: Unused = None
    partial: Unused = None
    prefix: Unused = None
    videos: Unused = None


class FunctionDefinition(Strict):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    cache_control: Ignored = None


class ToolParam(Lenient):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionName(Strict):
    name: Name


class _NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[_NamedTool], Field(min_length=1)]


class _AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


Messages = Annotated[Items[MessageParam], Field(min_length=1, max_length=protocol.MAX_MESSAGES)]


class ChatFields(BaseModel):
    """What shapes a chat's prompt, beside its messages."""

    tools: Annotated[Items[ToolParam], Field(max_length=protocol.MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | _AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: Unlimited | None = None  # vLLM's name,
    thinking_budget_tokens: Unlimited | None = None  # and llama-server's.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class ChatBody(CommonBody, ChatFields):
    messages: Messages
    max_completion_tokens: ReplyTokens | None = None
    max_tokens: ReplyTokens | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    prediction: Ignored = None
    audio: Unsupported = None
    function_call: Unsupported = None
    functions: Unsupported = None
    moderation: Unsupported = None
    web_search_options: Unsupported = None


class TenantBody(Strict):
    """A tenant to add, as an entry of `supported_models.json` has it."""

    path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1024)]
    conv_template: Annotated[str, Field(max_length=256)] | None = None
    system_prompt: str | None = None


def parse_chat(body: ChatBody, model: str) -> protocol.ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return protocol.ChatRequest(
        model=model,
        response_schema=_response_schema(body),
        max_tokens=limit(body.max_completion_tokens or body.max_tokens),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        **chat_fields(body, body.messages),
        **_common_fields(body),
    )


def chat_fields(body: ChatFields, messages: list[MessageParam]) -> dict[str, Any]:
    """Return the fields of a `ChatRequest` that shape its prompt."""
    continues = bool(body.continue_final_message)
    if body.add_generation_prompt is continues:
        advice = "add_generation_prompt must be false with continue_final_message, and only then. Leave it out."
        raise ApiError(advice, "add_generation_prompt")
    budget = body.thinking_budget_tokens if body.thinking_token_budget is None else body.thinking_token_budget
    return dict(
        messages=[_message(message, f"messages[{number}]") for number, message in enumerate(messages)],
        tools=[
            Tool(each.name, each.description, each.parameters, bool(each.strict), f"tools[{number}].function")
            for number, each in enumerate(tool.function for tool in body.tools or ())
        ],
        tool_choice=_tool_choice(body),
        thinking=Thinking.of_effort(body.reasoning_effort, budget=limit(budget)),
        chat_template_kwargs=body.chat_template_kwargs or {},
        continue_final_message=continues,
    )


def parse_completion(body: CompletionBody, model: str) -> list[protocol.CompletionRequest]:
    """Return one request for each prompt."""
    if (body.best_of or 1) > (body.n or 1):
        raise ApiError("Ingot does not support best_of above n. Raise n, and pick by logprobs.", "best_of")
    prompts = each_prompt(body.prompt)
    if body.suffix and (body.echo or not all(isinstance(each, str) for each in prompts)):
        raise ApiError("suffix needs a prompt that is text, and no echo.", "suffix")
    max_tokens = _DEFAULT_MAX_TOKENS if body.max_tokens is None else limit(body.max_tokens)
    fields = _common_fields(body)
    fields.update(max_tokens=max_tokens, logprobs=body.logprobs, echo=bool(body.echo), suffix=body.suffix or "")
    return [protocol.CompletionRequest(model=model, prompt=prompt, **fields) for prompt in prompts]


def _common_fields(body: CommonBody) -> dict[str, Any]:
    return dict(
        sampling=body.sampling(),
        stop=body.stop or (),
        ignore_eos=bool(body.ignore_eos),
        logit_bias={int(token): bias for token, bias in (body.logit_bias or {}).items()},
        n=body.n or 1,
        **body.scope(),
    )


def _message(message: MessageParam, param: str) -> ChatMessage:
    role = "system" if message.role == "developer" else message.role
    content = message.content
    if content is None and role != "assistant":
        raise ApiError(f"{param} has no content. Give it some text.", f"{param}.content")
    if message.tool_calls and role != "assistant":
        raise ApiError(f"{param} is not the assistant's, so it cannot have tool_calls.", f"{param}.tool_calls")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or message.refusal or ""
    called = message.tool_calls or ()
    calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in called]
    thought = message.reasoning_content or (message.reasoning if isinstance(message.reasoning, str) else None)
    return ChatMessage(role, text, message.name, thought, calls, message.tool_call_id)


def _tool_choice(body: ChatFields) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls is not False
    if choice == "none":
        return ToolChoice()
    if choice is None or isinstance(choice, str):
        return ToolChoice([tool.function.name for tool in body.tools or ()], choice == "required", parallel)
    if choice.type == "function":
        return ToolChoice([choice.function.name], required=True, parallel=False)
    allowed = choice.allowed_tools
    return ToolChoice([tool.function.name for tool in allowed.tools], allowed.mode == "required", parallel)


def _response_schema(body: ChatBody) -> protocol.ResponseSchema | None:
    wanted = body.response_format
    if wanted and (wanted.type == "json_schema") != bool(wanted.json_schema):
        message = 'response_format needs json_schema with the type "json_schema", and only then.'
        raise ApiError(message, "response_format")
    if not wanted or wanted.type == "text":
        return None
    schema = wanted.json_schema.definition if wanted.json_schema else None
    param = "response_format.json_schema.schema"
    return protocol.ResponseSchema({"type": "object"} if schema is None else schema, param)
