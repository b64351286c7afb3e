"""OpenAI's request bodies, and their parsing into the server's own requests.

A setting that is not here is refused, since ignoring it might change the response. Clients also keep notes of their own
on messages and tools, such as an id or a time. Those are ignored.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from runtime.scheduler.sampling import Sampling
from runtime.server import protocol
from runtime.server.errors import ApiError

MAX_TOOLS = 128
_DEFAULT_MAX_TOKENS = 16  # Of a completion, as in OpenAI's API.
_SCOPE_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


def _as_integer(value: object) -> object:
    """Return 100.0 as 100, since JSON does not tell them apart."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _integer(low: int, high: int) -> Any:
    return Annotated[int, Field(ge=low, le=high), BeforeValidator(_as_integer)]


Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Listing a million faults would hold up every other request.
Count: Any = _integer(0, 2**31 - 1)
Positive: Any = _integer(1, 2**31 - 1)
Choices: Any = _integer(1, protocol.MAX_CHOICES)
TopLogprobs: Any = _integer(0, 20)
Seed: Any = _integer(-(2**63), 2**64 - 1)
TopK: Any = _integer(-1, 2**31 - 1)
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Factor = Annotated[float, Field(ge=0.01, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Bias = Annotated[
    dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(json_schema_extra={"additionalProperties": False})
]
Ignored = Annotated[Any, Field(description="Accepted, and without effect. It would not change the answer.")]
CacheScope = Annotated[Any, Field(description="Requests share cached prompts only if this is the same in both.")]
Unsupported = Annotated[None, Field(description="Refused unless null.")]
Unused = Annotated[None, BeforeValidator(lambda value: value or None), Field(description="Refused unless empty.")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Lenient(BaseModel):
    model_config = ConfigDict(extra="ignore", strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Ignored = None


class CommonBody(_Strict):
    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Choices | None = None
    stop: Annotated[Items[Stop], Field(max_length=64)] | Stop | None = None
    seed: Seed | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Bias | None = None
    user: CacheScope = None
    safety_identifier: CacheScope = None
    prompt_cache_key: CacheScope = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    metadata: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None
    # Other local servers have these, and so do their clients.
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: Factor | None = None
    repeat_penalty: Factor | None = None
    ignore_eos: bool | None = None
    cache_salt: CacheScope = None
    cache_prompt: bool | None = None
    keep_alive: Ignored = None
    id: Ignored = None
    chat_id: Ignored = None
    request_id: Ignored = None
    session_id: Ignored = None


Tokens = Annotated[Items[Count], Field(min_length=1)]


class CompletionBody(CommonBody):
    prompt: str | Tokens | Annotated[Items[str | Tokens], Field(min_length=1, max_length=protocol.MAX_CHOICES)]
    max_tokens: Count | None = None
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    best_of: Positive | None = None
    suffix: Literal[""] | None = None


def _only_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") in ("image_url", "input_audio", "file"):
        raise ValueError(f"the model reads only text. Leave out the {part['type']} part")
    if isinstance(part, dict) and part.get("type") == "refusal":  # What the assistant said, like any other text.
        return {"type": "text", "text": part.get("refusal")}
    return part


class _TextPart(_Lenient):
    type: Literal["text"]
    text: str


class FunctionCallParam(_Lenient):
    name: str
    arguments: str


class ToolCallParam(_Lenient):
    id: str
    type: Literal["function"] | None = None
    function: FunctionCallParam


class MessageParam(_Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Annotated[_TextPart, BeforeValidator(_only_text)]] | str | None = None
    name: str | None = None
    tool_calls: Items[ToolCallParam] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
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


class FunctionDefinition(_Strict):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    cache_control: Ignored = None


class ToolParam(_Lenient):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionName(_Strict):
    name: Name


class _NamedTool(_Strict):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(_Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[_NamedTool], Field(min_length=1)]


class _AllowedChoice(_Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class JsonSchema(_Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatBody(CommonBody):
    messages: Annotated[Items[MessageParam], Field(min_length=1, max_length=protocol.MAX_MESSAGES)]
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None
    tools: Annotated[Items[ToolParam], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | _AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    prediction: Ignored = None
    audio: Unsupported = None
    function_call: Unsupported = None
    functions: Unsupported = None
    moderation: Unsupported = None
    reasoning_effort: Unsupported = None
    web_search_options: Unsupported = None


class TenantBody(_Strict):
    """A tenant to add, as an entry of `supported_models.json` has it."""

    path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1024)]
    conv_template: Annotated[str, Field(max_length=256)] | None = None
    system_prompt: str | None = None


def parse_chat(body: ChatBody, model: str) -> protocol.ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    functions = [tool.function for tool in body.tools or ()]
    return protocol.ChatRequest(
        model=model,
        messages=[_message(message, f"messages[{number}]") for number, message in enumerate(body.messages)],
        tools=[
            protocol.Tool(each.name, each.description, each.parameters, bool(each.strict), f"tools[{number}].function")
            for number, each in enumerate(functions)
        ],
        tool_choice=_tool_choice(body),
        response_schema=_response_schema(body),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        **_common_fields(body),
    )


def parse_completion(body: CompletionBody, model: str) -> list[protocol.CompletionRequest]:
    """Return one request for each prompt."""
    if (body.best_of or 1) > (body.n or 1):
        raise ApiError("Ingot does not support best_of above n. Raise n, and pick by logprobs.", "best_of")
    prompts: Any = [body.prompt] if isinstance(body.prompt, str) or isinstance(body.prompt[0], int) else body.prompt
    max_tokens = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    fields = _common_fields(body)
    fields.update(max_tokens=max_tokens, logprobs=body.logprobs, echo=bool(body.echo))
    return [protocol.CompletionRequest(model=model, prompt=prompt, **fields) for prompt in prompts]


def _common_fields(body: CommonBody) -> dict[str, Any]:
    sampling = Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k and max(body.top_k, 0),
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty or body.repeat_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        seed=body.seed and body.seed % 2**64,
    )
    salt = {name: getattr(body, name) for name in _SCOPE_FIELDS if getattr(body, name) is not None}
    return dict(
        sampling=sampling,
        stop=body.stop or (),
        ignore_eos=bool(body.ignore_eos),
        logit_bias={int(token): bias for token, bias in (body.logit_bias or {}).items()},
        n=body.n or 1,
        cache_salt=salt or None,
        cache_prompt=body.cache_prompt is not False,
    )


def _message(message: MessageParam, param: str) -> protocol.ChatMessage:
    role = "system" if message.role == "developer" else message.role
    content = message.content
    if content is None and role != "assistant":
        raise ApiError(f"{param} has no content. Give it some text.", f"{param}.content")
    if message.tool_calls and role != "assistant":
        raise ApiError(f"{param} is not the assistant's, so it cannot have tool_calls.", f"{param}.tool_calls")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or message.refusal or ""
    called = message.tool_calls or ()
    calls = [protocol.ToolCall(call.id, call.function.name, call.function.arguments) for call in called]
    return protocol.ChatMessage(role, text, message.name, message.reasoning_content, calls, message.tool_call_id)


def _tool_choice(body: ChatBody) -> protocol.ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls is not False
    if choice == "none":
        return protocol.ToolChoice()
    if choice is None or isinstance(choice, str):
        return protocol.ToolChoice([tool.function.name for tool in body.tools or ()], choice == "required", parallel)
    if choice.type == "function":
        return protocol.ToolChoice([choice.function.name], required=True, parallel=False)
    allowed = choice.allowed_tools
    return protocol.ToolChoice([tool.function.name for tool in allowed.tools], allowed.mode == "required", parallel)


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
