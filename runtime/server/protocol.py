"""The requests and events that all HTTP APIs share, and that the gateway and its replicas exchange.

A *dialect*, such as OpenAI's API, parses a body into these requests, and renders the events that a `Service` generates
for them. Only `app.py` imports a dialect.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runtime.constraints.tools import ChatMessage, Tool, ToolChoice
from runtime.scheduler.logprobs import LogprobList
from runtime.scheduler.sampling import UNFILTERED, Floats, Sampling
from runtime.text.thoughts import Thinking

MAX_CHOICES = 64  # In one `RequestGroup`.
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_INPUTS = 2048  # To embed, in one request.


class ResponseSchema(NamedTuple):
    schema: Mapping[str, Any]
    param: str  # Where the client's body has it, for errors.


@dataclass(frozen=True, kw_only=True)
class BaseRequest:
    """On its own, it only has the model loaded."""

    model: str  # The name on a model card.
    cache_salt: Any = None  # Any JSON. Requests share cached prompts only if it and their API key are the same.
    cache_prompt: bool = True
    keep_alive: float | None = None  # In a server of many models, the seconds for which this one then stays loaded.


@dataclass(frozen=True, kw_only=True)
class SamplingRequest(BaseRequest):
    sampling: Sampling = field(default_factory=Sampling)  # Choice `i` uses `seed + i`.
    api_sampling: Sampling = UNFILTERED  # For what neither the request nor the model sets.
    max_tokens: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    n: int = 1
    logprobs: int | None = None  # How many top logprobs come with each token's own. None for no logprobs at all.
    response_schema: ResponseSchema | None = None


@dataclass(frozen=True, kw_only=True)
class ChatRequest(SamplingRequest):
    messages: Sequence[ChatMessage]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: Thinking = field(default_factory=Thinking)
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    skip_special_tokens: bool = True


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(SamplingRequest):
    prompt: str | list[int]
    suffix: str = ""  # With one, the model fills the gap between the prompt and it.
    echo: bool = False  # With `max_tokens` at 0, this scores a text.


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequest(BaseRequest):
    """Each input is a choice, whose events are an `Embedding` and a `Finished`."""

    inputs: Sequence[str | list[int]]
    dimensions: int | None = None
    truncate: bool = False  # Whether an input that is too long is cut, or refused.


@dataclass(frozen=True, kw_only=True)
class TokenizeRequest(BaseRequest):
    """It gives one `Tokenized`: a text's or a chat's tokens, or the text of tokens."""

    prompt: str | list[int] | ChatRequest
    add_special_tokens: bool = False
    with_pieces: bool = False


class RequestGroup(NamedTuple):
    """The requests of one HTTP call. They are admitted together, and get one client's share of the scheduler.

    Events number the choices through all of them, in order.
    """

    requests: Sequence[BaseRequest]
    scope: str  # Only groups with the same one share cached prompts.
    stream: bool  # If so, every token gives at least one delta. If not, a choice's deltas all come at its end.

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(request.model for request in self.requests))


class Logprobs(NamedTuple):
    """The logprobs of a run of tokens. They stay packed until they are rendered, as their JSON is ten times as big."""

    scores: LogprobList
    bytes_of: Callable[[int], bytes]  # Of any token that they name.


class Usage(NamedTuple):
    """One choice's token counts. Only a request's first choice counts the prompt, so that these can be summed."""

    completion_tokens: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    evicted_tokens: int | None = None  # None without a window.
    reasoning_tokens: int = 0  # They are among the completion's.


class Started(NamedTuple):
    """The first event. The requests are valid and admitted, so a stream may send its headers."""

    model: str  # Of the first request.
    fingerprint: str  # Of that model's weights.
    prompt_tokens: int = 0  # Of all the requests.


class PromptEcho(NamedTuple):
    """A completion's prompt, before the choice's first delta, if it asks for `echo` or `logprobs`."""

    choice: int
    length: int  # In characters. Without `echo`, it is all that is given.
    text: str = ""
    first_token: bytes = b""  # It has no logprob, since nothing comes before it.
    logprobs: Logprobs | None = None  # Of the other tokens.


class TextDelta(NamedTuple):
    choice: int
    text: str  # Empty while the token's text is held back.
    is_last: bool  # Whether it ends at the choice's last token.
    logprobs: Logprobs | None = None


class ReasoningDelta(NamedTuple):
    """More of the thought, which comes before all of the choice's text and calls."""

    choice: int
    text: str


class ToolCallDelta(NamedTuple):
    choice: int
    call: int  # Its index among the choice's calls.
    name: str = ""  # A call's first delta has this, and its later ones have `arguments`.
    arguments: str = ""
    logprobs: Logprobs | None = None


class Finished(NamedTuple):
    """The end of a choice. It comes straight after the choice's last delta."""

    choice: int
    reason: str  # "stop", "length" or "tool_calls".
    usage: Usage
    stop_string: str | None = None  # The request's own that ended it.
    prefill_seconds: float = 0.0  # From its start to its first token,
    decode_seconds: float = 0.0  # and from there to its last.


class Embedding(NamedTuple):
    choice: int
    vector: Floats


class Tokenized(NamedTuple):
    tokens: list[int]
    text: str = ""  # If tokens were given.
    pieces: Sequence[bytes] = ()  # Each token's bytes, if they were asked for.


Event = Started | PromptEcho | ReasoningDelta | TextDelta | ToolCallDelta | Finished | Embedding | Tokenized
