"""Turns a client's JSON Schema into a grammar rule."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher

from runtime.server.constraints.grammar import LIMITS
from runtime.server.errors import ApiError
from runtime.system.errors import first_line

MAX_DEPTH = 48  # Of JSON, in which a nested object's schema takes two levels.
MAX_CHARACTERS = 100_000
# llguidance 1.9 overflows the stack on a long chain of $refs, and takes minutes on many properties or a long pattern.
MAX_OBJECTS = 1000
MAX_PATTERN = 1000

_WHITE_SPACE = r"( |\n[ \t]{0,32})"  # Given a free hand, a small model can write it without end.
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_LISTING = {"properties", "required"}
_OPENING = {"additionalProperties", "minProperties", "patternProperties", "unevaluatedProperties"}


def json_rule(schema: Mapping[str, Any], param: str, is_strict: bool = True) -> str:
    """Return the rule for a schema, or refuse one that cannot be enforced. Unless strict, some keywords are ignored."""
    _check_size(schema, param)
    if not any(_is_composed(each) for _, each in _objects(schema)):
        schema = _closed(schema)
    rule = _rule(schema, is_strict)
    is_error, errors = LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=LIMITS)
    if is_error:
        cause = first_line(re.sub(r".*compile JSON schema: ", "", errors[0]))
        raise ApiError(f"{param} cannot be enforced ({cause}). Change or remove that part.", param)
    return rule


def loose_rule(schema: Mapping[str, Any]) -> str:
    """Return the rule for the arguments of a tool that is not strict. What cannot be enforced is left to the model."""
    with suppress(ApiError):
        return json_rule(schema, "", is_strict=False)
    with suppress(ApiError):
        return json_rule(_without_bad_patterns(schema), "", is_strict=False)
    return ANY_OBJECT


def _rule(schema: Mapping[str, Any], is_strict: bool) -> str:
    options = {"whitespace_pattern": _WHITE_SPACE, "lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


ANY_OBJECT = _rule({"type": "object"}, is_strict=True)


def _without_bad_patterns(value: Any) -> Any:
    """Drop each `pattern` that llguidance cannot take, such as one with a look-ahead or a back-reference."""
    if isinstance(value, list):
        return [_without_bad_patterns(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: each if key in ("const", "enum") else _without_bad_patterns(each)
        for key, each in value.items()
        if not (key == "pattern" and isinstance(each, str) and _is_bad_pattern(each))
    }


def _is_bad_pattern(pattern: str) -> bool:
    if len(pattern) > MAX_PATTERN:
        return True
    rule = _rule({"type": "string", "pattern": pattern}, is_strict=True)
    return LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=LIMITS)[0]


def _is_composed(schema: Mapping[str, Any]) -> bool:
    """Whether an object's properties may come from several schemas. Closing one would then bar the others'."""
    combining = _COMBINING & schema.keys()
    return "allOf" in schema or len(combining) > 1 or bool(combining and (_LISTING | _OPENING) & schema.keys())


def _check_size(schema: Mapping[str, Any], param: str) -> None:
    objects = list(_objects(schema))
    patterns = [text for _, each in objects for text in [each.get("pattern"), *each] if isinstance(text, str)]
    for what, size, limit in [
        ("levels of JSON", max(depth for depth, _ in objects), MAX_DEPTH),
        ("characters", len(json.dumps(schema)), MAX_CHARACTERS),
        ("objects", len(objects), MAX_OBJECTS),
        ("characters in one pattern or key", max(map(len, patterns), default=0), MAX_PATTERN),
    ]:
        if size > limit:
            raise ApiError(f"{param} has {size:,} {what}, but may have {limit:,}. Simplify it.", param)


def _objects(value: object, depth: int = 1) -> Iterator[tuple[int, Mapping[str, Any]]]:
    if isinstance(value, Mapping):
        yield depth, value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _objects(each, depth + 1)


def _closed(schema: Any) -> Any:
    """Forbid other properties wherever an object lists some and is silent on the rest. Small models make them up."""
    if not isinstance(schema, Mapping):
        return schema
    closed = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), Mapping):
            closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = listed and isinstance(listed, Mapping) and isinstance(required, list)
    if is_plain and not (_COMBINING | _OPENING) & schema.keys() and set(map(str, required)) <= set(listed or ()):
        closed["additionalProperties"] = False
    return closed
