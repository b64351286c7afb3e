"""Takes a JSON Schema apart, for the syntaxes that are not JSON and so cannot leave that to llguidance."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from runtime.constraints.schemas import COMBINING, Schema, cannot_enforce, is_json_pointer

TYPES = ("string", "object", "array", "number", "boolean", "null")
_BEYOND_US = {  # By type. In JSON they can be enforced.
    "string": ("pattern", "format"),
    "array": ("prefixItems", "additionalItems"),
    "object": ("patternProperties", "minProperties", "maxProperties"),
}
_BESIDE_A_CHOICE = ("properties", "required", "items", "minimum", "maximum", "minLength", "maxLength")


class Kind(NamedTuple):
    """One form that a value may take: a JSON type and the part of the schema that describes it, or else a constant."""

    type: str
    node: Any

    @property
    def is_text(self) -> bool:
        return self.type == "string" or (self.type == "const" and isinstance(self.node, str))

    def repeats(self, noun: str) -> tuple[int, int | None]:
        """Return the least and the most of "Items" or "Length"."""
        least, most = (self.node.get(f"{each}{noun}") for each in ("min", "max"))
        return int(least or 0), None if most is None or most >= 2**31 else int(most)

    def check(self, schema: Schema) -> None:
        _refuse(schema, self.node, _BEYOND_US.get(self.type, ()))


def kinds_of(node: Any, schema: Schema) -> list[Kind]:
    """Return all the forms that a part of the schema allows."""
    kinds, pending, seen = [], [node], set()
    while pending:
        node = pending.pop(0)
        if id(node) in seen or node is False:
            continue
        seen.add(id(node))
        node = node if isinstance(node, Mapping) else {}
        choices = [*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())[:1]]
        choices += [_referred(node["$ref"], schema)] if "$ref" in node else []
        if len(node.get("allOf", ())) > 1 or len(COMBINING & node.keys()) > 1:
            _refuse(schema, node, ("allOf", "anyOf", "oneOf"))
            choices = [True]
        if "const" in node or "enum" in node:
            kinds += [Kind("const", each) for each in ([node["const"]] if "const" in node else node["enum"])]
        elif choices:
            _refuse(schema, node, _BESIDE_A_CHOICE)
            if "properties" in node:  # They are spread over several schemas.
                kinds.append(Kind("object", {}))
            else:
                pending += choices
        else:
            types = node.get("type", TYPES)
            kinds += [Kind(each, node) for each in ([types] if isinstance(types, str) else types)]
    return kinds or [Kind(each, {}) for each in TYPES]


def properties_of(node: Mapping[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """Yield each property's name and schema, and whether it is required."""
    required = dict.fromkeys(node.get("required", ()), node.get("additionalProperties", True))
    listed = {**node.get("properties", {})}
    for name, each in (listed | {name: each for name, each in required.items() if name not in listed}).items():
        if each is not False:
            yield name, each, name in required


def root_of(schema: Schema) -> Kind:
    """Return the object that a tool's arguments are. If there is a choice of them, it is any object."""
    objects = [each for each in kinds_of(schema.value, schema) if each.type == "object"]
    if len(objects) != 1:
        _refuse(schema, schema.value, ("anyOf", "oneOf", "$ref", "enum", "const"))
    return objects[0] if len(objects) == 1 else Kind("object", {})


def _refuse(schema: Schema, node: Any, keywords: tuple[str, ...]) -> None:
    if schema.is_strict and (found := [each for each in keywords if each in node]):
        raise cannot_enforce(schema.param, f"{found[0]}, in this model's format of calls")


def _referred(pointer: str, schema: Schema) -> Any:
    node: Any = schema.value
    try:
        for step in unquote(pointer).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError, TypeError):
        node = None
    if node is None or not is_json_pointer(pointer):
        _refuse(schema, ["$ref"], ("$ref",))
        return True
    return node
