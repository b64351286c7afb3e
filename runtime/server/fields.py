"""What a request may hold. A setting that is not here is refused, since ignoring it might change the answer.

Clients also keep notes of their own on messages and tools, such as an id or a time. Those are ignored.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from runtime.scheduler.sampling import UNFILTERED, Sampling

MOST_CHOICES = 64  # In one request, over all its prompts.
MOST_MESSAGES = 10_000
MOST_TOOLS = 128


def _whole(value: object) -> object:
    """JSON does not tell 100.0 from 100."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _integer(low: int, high: int) -> Any:
    return Annotated[int, Field(ge=low, le=high), BeforeValidator(_whole)]


Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Listing a million faults would hold up every other request.
Count: Any = _integer(0, 2**31 - 1)
Positive: Any = _integer(1, 2**31 - 1)
Choices: Any = _integer(1, MOST_CHOICES)
Likeliest: Any = _integer(0, 20)
Seed: Any = _integer(-(2**63), 2**64 - 1)
TopK: Any = _integer(-1, 2**31 - 1)
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Factor = Annotated[float, Field(ge=0.01, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Bias = Annotated[
    dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(json_schema_extra={"additionalProperties": False})
]
Harmless = Annotated[Any, Field(description="Accepted, and without effect. It would not change the answer.")]
Scoping = Annotated[Any, Field(description="Requests share cached prompts only if this is the same in both.")]
Unsupported = Annotated[None, Field(description="Refused unless null.")]
Unused = Annotated[None, BeforeValidator(lambda value: value or None), Field(description="Refused unless empty.")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Lenient(BaseModel):
    model_config = ConfigDict(extra="ignore", strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Harmless = None


class Common(_Strict):
    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Choices | None = None
    stop: Annotated[Items[Stop], Field(max_length=64)] | Stop | None = None
    seed: Seed | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Bias | None = None
    user: Scoping = None
    safety_identifier: Scoping = None
    prompt_cache_key: Scoping = None
    prompt_cache_options: Harmless = None
    prompt_cache_retention: Harmless = None
    metadata: Harmless = None
    service_tier: Harmless = None
    store: Harmless = None
    # Other local servers have these, and so do their clients.
    top_k: TopK | None = None
    min_p: Share | None = None
    repetition_penalty: Factor | None = None
    repeat_penalty: Factor | None = None
    ignore_eos: bool | None = None
    cache_salt: Scoping = None
    cache_prompt: bool | None = None
    keep_alive: Harmless = None
    id: Harmless = None
    chat_id: Harmless = None
    request_id: Harmless = None
    session_id: Harmless = None

    @property
    def per_prompt(self) -> int:
        return self.n or 1

    @property
    def choices(self) -> int:
        return self.per_prompt

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens come with each logprob. None if no logprobs are wanted."""
        raise NotImplementedError

    def sampling(self, choice: int, defaults: Mapping[str, float]) -> Sampling:
        """Return the request's settings over the model's `defaults`. Those that neither states filter nothing."""
        asked = Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k and max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed is None else (self.seed + choice) % 2**64,
        )
        return Sampling(**{**UNFILTERED.named, **defaults, **asked.named})

    def reply_options(self) -> Mapping[str, Any]:
        bias = {int(token): value for token, value in (self.logit_bias or {}).items()}
        return {"stop": self.stop or (), "ignore_eos": bool(self.ignore_eos), "bias": bias}


Tokens = Annotated[Items[Count], Field(min_length=1)]


class CompletionRequest(Common):
    prompt: str | Tokens | Annotated[Items[str | Tokens], Field(min_length=1, max_length=MOST_CHOICES)]
    max_tokens: Count | None = None
    logprobs: Likeliest | None = None
    echo: bool | None = None
    best_of: Positive | None = None
    suffix: Literal[""] | None = None

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.per_prompt

    @property
    def top_count(self) -> int | None:
        return self.logprobs


def _only_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") in ("image_url", "input_audio", "file"):
        raise ValueError(f"the model reads only text. Leave out the {part['type']} part")
    if isinstance(part, dict) and part.get("type") == "refusal":  # What the assistant said, like any other text.
        return {"type": "text", "text": part.get("refusal")}
    return part


class _TextPart(_Lenient):
    type: Literal["text"]
    text: str


class PastFunction(_Lenient):
    name: str
    arguments: str


class PastCall(_Lenient):
    id: str
    type: Literal["function"] | None = None
    function: PastFunction


class Message(_Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Annotated[_TextPart, BeforeValidator(_only_text)]] | str | None = None
    name: str | None = None
    tool_calls: Items[PastCall] | None = None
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


class Function(_Strict):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    cache_control: Harmless = None


class Tool(_Lenient):
    type: Literal["function"]
    function: Function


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


class ChatRequest(Common):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Likeliest | None = None
    response_format: ResponseFormat | None = None
    tools: Annotated[Items[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | _AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    prediction: Harmless = None
    audio: Unsupported = None
    function_call: Unsupported = None
    functions: Unsupported = None
    moderation: Unsupported = None
    reasoning_effort: Unsupported = None
    web_search_options: Unsupported = None

    @property
    def top_count(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    def callable_tools(self) -> tuple[list[str], bool]:
        """The names of those that the reply may call, and whether it must call one."""
        match self.tool_choice:
            case _NamedTool(function=function):
                return [function.name], True
            case _AllowedChoice(allowed_tools=allowed):
                return [each.function.name for each in allowed.tools], allowed.mode == "required"
            case "none":
                return [], False
        return [each.function.name for each in self.tools or ()], self.tool_choice == "required"

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(self.tool_choice, _NamedTool)
