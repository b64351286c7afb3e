"""Checks parsed JSON or YAML against a strict pydantic model, and words the first fault for a user.

Importing this costs 0.1 s. Neither the runtime's start-up nor an export that hits the cache may do so.
"""

from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from runtime.system.files import BadFile

T = TypeVar("T")
# JSON does not tell 4 from 4.0.
AS_INTEGER = BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)
WholeNumber = Annotated[int, AS_INTEGER]


class StrictModel(BaseModel):
    """A model that converts no types and refuses unknown fields. A field's `description` says what it must be."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


def validate(kind: type[T], data: object, where: str, way_out: str = "") -> T:
    """Return `data` as `kind`, a StrictModel or a list or dict of them. Errors start with `where`, such as a path."""
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        raise BadFile(f"{where}: {_fault(kind, error.errors()[0])} {way_out}".rstrip()) from None


def _fault(kind: Any, error: ErrorDetails) -> str:
    place, meaning = "", None
    for part in error["loc"]:
        kind = _unwrapped(kind)
        if get_origin(kind) in (list, dict):
            place += f"[{part!r:.100}]"
            kind = get_args(kind)[-1]
        elif not hasattr(kind, "model_fields"):  # The rest names the members of a union.
            break
        elif field := kind.model_fields.get(part):
            place += f".{part}" if place else str(part)
            kind, meaning = field.annotation, field.description
        else:
            known = ", ".join(kind.model_fields)
            return f"{place or 'it'} has the unknown field {part!r:.100}. The fields are {known}."
    if error["type"] == "missing":
        return f"{place} is missing. Set it to {meaning}." if meaning else f"{place} is missing."
    if error["type"] == "value_error":  # A validator's own sentence.
        return f"{place}: {error['ctx']['error']}".removeprefix(": ")
    if error["type"] == "model_type":
        meaning = f"an object with the fields {', '.join(_unwrapped(kind).model_fields)}"
    meaning = meaning or error["msg"].removeprefix("Input should be ")
    return f"{place or 'it'} is {error['input']!r:.100}, but must be {meaning}."


def _unwrapped(kind: Any) -> Any:
    """Return the T of `Annotated[T, ...]` or of `T | None`."""
    members = [each for each in get_args(kind) if each is not NoneType]
    if get_origin(kind) is Annotated or (get_origin(kind) in (Union, UnionType) and len(members) == 1):
        return _unwrapped(members[0])
    return kind
