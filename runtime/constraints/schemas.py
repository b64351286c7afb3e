"""Checks a client's JSON Schema, and turns it into a grammar rule."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from llguidance import LLMatcher

from runtime.constraints.grammar import LIMITS
from runtime.system.errors import BadRequest, first_line

MAX_DEPTH = 48  # Of JSON, in which a nested object's schema takes two levels.
MAX_CHARACTERS = 100_000
# llguidance 1.9 overflows the stack on a long chain of $refs, and takes minutes on many properties or a long pattern.
MAX_OBJECTS = 1000
MAX_PATTERN = 1000

_WHITE_SPACE = r"( |\n[ \t]{0,32})"  # Given a free hand, a small model can write it without end.
COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_LISTING = {"properties", "required"}
_OPENING = {"additionalProperties", "minProperties", "patternProperties", "unevaluatedProperties"}


class Schema(NamedTuple):
    value: Mapping[str, Any]
    param: str = ""  # Where the client's body has it, for errors.
    is_strict: bool = True  # If not, what cannot be enforced is left to the model.

    def part(self, node: Mapping[str, Any]) -> "Schema":
        """Return a part as a schema of its own. It takes the whole along if it refers to any of that."""
        if not any("$ref" in each for _, each in _objects(node)):
            return self._replace(value=node)
        return self._replace(value={**_rerooted(node), "$defs": {"whole": _rerooted(self.value)}})


ANY_OBJECT = Schema({"type": "object"}, is_strict=False)


def enforceable(schema: Schema) -> Schema:
    """Return as much of the schema as can be enforced. A strict one is refused unless that is all of it."""
    if schema.is_strict:
        return _checked(schema)
    with suppress(BadRequest):
        return _checked(schema)
    with suppress(BadRequest):
        return _checked(schema._replace(value=_without_bad_patterns(schema.value)))
    return ANY_OBJECT


def schema_rule(schema: Schema) -> str:
    is_loose = not schema.is_strict
    options = {"whitespace_pattern": _WHITE_SPACE, "lenient": is_loose, "coerce_one_of": is_loose}
    return f"%json {json.dumps({**schema.value, 'x-guidance': options})}"


def is_json_pointer(reference: str) -> bool:
    """Whether a `$ref` is a path from the schema's root, and does not go by an `$id` or an `$anchor`."""
    return reference == "#" or reference.startswith("#/")


def cannot_enforce(param: str, cause: str) -> BadRequest:
    return BadRequest(f"{param} cannot be enforced ({cause}). Change or remove that part.", param)


def _checked(schema: Schema) -> Schema:
    _check_size(schema.value, schema.param)
    if not any(_is_composed(each) for _, each in _objects(schema.value)):
        schema = schema._replace(value=_closed(schema.value))
    is_error, errors = LLMatcher.validate_grammar_with_warnings(f"start: {schema_rule(schema)}", limits=LIMITS)
    if is_error:
        raise cannot_enforce(schema.param, first_line(re.sub(r".*compile JSON schema: ", "", errors[0])))
    return schema


def _rerooted(value: Any) -> Any:
    """Point each reference at the copy of the whole schema that `Schema.part` adds."""
    if isinstance(value, list):
        return [_rerooted(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    moved = {key: _rerooted(each) for key, each in value.items() if not (key == "$id" and isinstance(each, str))}
    if isinstance(pointer := value.get("$ref"), str) and is_json_pointer(pointer):
        moved["$ref"] = f"#/$defs/whole{pointer[1:]}"
    return moved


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
    rule = schema_rule(Schema({"type": "string", "pattern": pattern}))
    return LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=LIMITS)[0]


def _is_composed(schema: Mapping[str, Any]) -> bool:
    """Whether an object's properties may come from several schemas. Closing one would then bar the others'."""
    combining = COMBINING & schema.keys()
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
            raise BadRequest(f"{param} has {size:,} {what}, but may have {limit:,}. Simplify it.", param)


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
    if is_plain and not (COMBINING | _OPENING) & schema.keys() and set(map(str, required)) <= set(listed or ()):
        closed["additionalProperties"] = False
    return closed
