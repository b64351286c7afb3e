"""The response bodies, as OpenAI's API reference defines it. The OpenAPI document is made from these."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot read typing's.


class ErrorInfo(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: ErrorInfo


class ModelObject(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    random_weights: bool
    info: dict[str, dict[str, dict[str, bool]]]


class Deleted(TypedDict):
    id: str
    object: Literal["model"]
    deleted: bool


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelObject]


class PromptDetails(TypedDict):
    cached_tokens: int


class UsageInfo(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    evicted_tokens: NotRequired[int]


class _Head(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: UsageInfo


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ResponseCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ResponseMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: NotRequired[list[ResponseCall]]


class ChatChoice(TypedDict):
    index: int
    message: ResponseMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class ChatCompletion(_Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None


class Completion(_Head):
    object: Literal["text_completion"]
    choices: list[TextChoice]
