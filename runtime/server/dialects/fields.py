"""The types of the fields that several dialects' bodies have."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from runtime.scheduler.sampling import Sampling
from runtime.system.validation import AS_INTEGER
from runtime.text.thoughts import EFFORTS

# In place of a picture that a tool returned. Refusing it would end an agent's session, as it is sent with every turn.
NO_PICTURE = "[An image or file was left out, since the model reads only text.]"
_EMPTY: list[Any] = [None, False, 0, "", [], {}]


def integer(low: int, high: int = 2**31 - 1) -> Any:
    return Annotated[int, Field(ge=low, le=high), AS_INTEGER]


def _not_zero(count: int) -> int:
    if not count:
        raise ValueError("it must be greater than or equal to 1, or -1 for no limit")
    return count


def only_text(*kinds: str) -> BeforeValidator:
    """Return a check that refuses the parts of these types by name."""

    def check(part: object) -> object:
        if isinstance(part, dict) and part.get("type") in kinds:
            raise ValueError(f"the model reads only text. Leave out the {part['type']} part")
        return part

    return BeforeValidator(check)


Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Listing a million faults would hold up every other request.
Count: Any = integer(0)
Positive: Any = integer(1)
Unlimited: Any = integer(-1)  # Where -1 is no limit.
ReplyTokens: Any = Annotated[Unlimited, AfterValidator(_not_zero)]
Seed: Any = integer(-(2**63), 2**64 - 1)
Temperature = Annotated[float, Field(ge=0, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Factor = Annotated[float, Field(ge=0.01, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[Items[Stop], Field(max_length=64)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Effort: Any = Literal[tuple(EFFORTS)]
Tokens = Annotated[Items[Count], Field(min_length=1)]
Ignored = Annotated[Any, Field(description="Accepted, and without effect. It would not change the answer.")]
CacheScope = Annotated[Any, Field(description="Requests share cached prompts only if this is the same in both.")]
Unsupported = Annotated[None, Field(description="Refused unless null.")]
Unused = Annotated[None, BeforeValidator(lambda value: value or None), WithJsonSchema({"enum": _EMPTY})]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Lenient(BaseModel):
    model_config = ConfigDict(extra="ignore", strict=True)


class ModelBody(Strict):
    model: str | None = None  # A server of one model needs none.


class ScopedBody(ModelBody):
    """A body with OpenAI's and other local servers' fields for the cache's scope."""

    user: CacheScope = None
    safety_identifier: CacheScope = None
    prompt_cache_key: CacheScope = None
    cache_salt: CacheScope = None
    cache_prompt: bool | None = None

    def scope(self, **more: Any) -> dict[str, Any]:
        """Return the request's `cache_salt` and `cache_prompt`. `more` overrides the body's own fields."""
        names = "user", "safety_identifier", "prompt_cache_key", "cache_salt"
        salt = without_nulls({name: getattr(self, name) for name in names}) | without_nulls(more)
        return dict(cache_salt=salt or None, cache_prompt=self.cache_prompt is not False)


class SamplingFields(BaseModel):
    """The sampling settings of OpenAI's API and of other local servers, which the dialects spell alike."""

    seed: Seed | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Unlimited | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Factor | None = None
    repeat_penalty: Factor | None = None

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k and max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed and self.seed % 2**64,
        )


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def each_prompt(given: str | list[Any]) -> list[str | list[int]]:
    """Return the prompts of a field that holds a text, token ids, or a list of either."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


def limit(count: int | None) -> int | None:
    """Return a limit, or None for a negative one."""
    return None if count is None or count < 0 else count
