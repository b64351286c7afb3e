"""Restores a dataclass from JSON, with each field checked against its annotation."""

from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

_annotations = cache(get_type_hints)


def restore(kind: Any, value: Any, name: str = "it") -> Any:
    """Return `value` as a `kind`, or raise ValueError or TypeError. The only unions are those with None."""
    container, items = get_origin(kind), get_args(kind)
    if container is UnionType:
        return None if value is None and NoneType in items else restore(items[0], value, name)
    if container is list and type(value) is list:
        return [restore(items[0], each, name) for each in value]
    if container is dict and type(value) is dict:
        return {key: restore(items[1], each, name) for key, each in value.items()}
    if isinstance(kind, type) and (is_dataclass(kind) or is_typeddict(kind)) and type(value) is dict:
        fields = _annotations(kind)
        if odd := (value.keys() ^ fields.keys()) if is_typeddict(kind) else (value.keys() - fields.keys()):
            raise ValueError(f"{name} has the wrong fields, such as {min(odd)!r}")
        return kind(**{key: restore(fields[key], each, key) for key, each in value.items()})
    if kind is Any or type(value) is kind or (kind is float and type(value) is int and abs(value) < 2**63):
        return value
    raise TypeError(f"{name} has the wrong type")
