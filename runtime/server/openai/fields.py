"""The request bodies. A setting that is not here is refused, since ignoring it might change the answer.

Clients also keep notes of their own on messages and tools, such as an id or a time. Those are ignored.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from runtime.server.protocol import MAX_CHOICES, MAX_MESSAGES

MAX_TOOLS = 128


def _as_integer(value: object) -> object:
    """Return 100.0 as 100, since JSON does not tell them apart."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _integer(low: int, high: int) -> Any:
    return Annotated[int, Field(ge=low, le=high), BeforeValidator(_as_integer)]


Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Listing a million faults would hold up every other request.
Count: Any = _integer(0, 2**31 - 1)
Positive: Any = _integer(1, 2**31 - 1)
Choices: Any = _integer(1, MAX_CHOICES)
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
    prompt: str | Tokens | Annotated[Items[str | Tokens], Field(min_length=1, max_length=MAX_CHOICES)]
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
    messages: Annotated[Items[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES)]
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
