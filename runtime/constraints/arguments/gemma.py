"""Gemma 4's arguments: as JSON, but with bare keys in alphabetical order, a token for a quote, and no escapes."""

import json
import re
from typing import Any

from runtime.constraints.arguments.kinds import Kind, kinds_of, properties_of, root_of
from runtime.constraints.arguments.syntax import Arguments
from runtime.constraints.grammar import Rules, repeated
from runtime.constraints.schemas import Schema, schema_rule
from runtime.text.detokenizer import safe_length

_QUOTE = '<|"|>'
_WORD = r"[^:,{}\[\]<]+"  # A key, a number, or a word such as true.
_OUTSIDE_STRINGS = re.compile(rf"({_WORD})(?=([:,}}\]]))|[:,{{}}\[\]]|{re.escape(_QUOTE)}")
_WORDS = {"boolean": ("true", "false"), "null": ("null", "None")}
_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


class GemmaArguments(Arguments):
    example = f"{{probe_key:{_QUOTE}probe_value{_QUOTE}}}"
    _depth = 0  # Of braces.
    _in_string = False

    @staticmethod
    def rule(rules: Rules, schema: Schema) -> str:
        return _Grammar(rules, schema).of(root_of(schema))

    def read(self, text: str) -> tuple[str, int]:
        if self._in_string:
            part, quote, _ = text.partition(_QUOTE)
            part = part if quote else text[: safe_length(text, [_QUOTE])]
            self._in_string = not quote
            return json.dumps(part, ensure_ascii=False)[1 : None if quote else -1], len(part) + len(quote)
        if not (found := _OUTSIDE_STRINGS.match(text)):
            return "", 0
        if word := found[1]:
            is_key = found[2] == ":"
            return json.dumps(word, ensure_ascii=False) if is_key else word.replace("None", "null"), found.end()
        self._in_string = found[0] == _QUOTE
        self._depth += (found[0] == "{") - (found[0] == "}")
        self.is_complete = not self._depth
        return {_QUOTE: '"', ":": ": ", ",": ", "}.get(found[0], found[0]), found.end()


class _Grammar:
    """Writes a schema's rules. It may refer to itself, so objects and arrays are named before they are written."""

    def __init__(self, rules: Rules, schema: Schema) -> None:
        self._rules, self._schema = rules, schema
        self._names: dict[object, str] = {}
        self._unwritten: list[tuple[str, Kind]] = []

    def of(self, root: Kind) -> str:
        start = self._terms(root)
        while self._unwritten:
            name, kind = self._unwritten.pop()
            self._rules.define(name, self._object(kind) if kind.type == "object" else self._array(kind))
        return start

    def _value(self, node: Any) -> str:
        return self._rules.one_of(map(self._terms, kinds_of(node, self._schema)))

    def _terms(self, kind: Kind) -> str:
        rules = self._rules
        if kind.type == "const":
            return rules.one_of(map(rules.terms, _WORDS["null"] if kind.node is None else [_written(kind.node)]))
        kind.check(self._schema)
        if kind.type in _WORDS:
            return rules.one_of(map(rules.terms, _WORDS[kind.type]))
        if kind.type == "string":
            lengths = kind.repeats("Length")
            return f"{rules.terms(_QUOTE)} {rules.until(_QUOTE, f'(?s:.{repeated(*lengths)})', lengths[0])}"
        if kind.type not in ("object", "array"):
            limits = {name: kind.node[name] for name in _LIMITS if name in kind.node}
            return rules.add(schema_rule(self._schema.part({"type": kind.type, **limits})))
        key = kind.type, bool(kind.node) and id(kind.node)
        if key not in self._names:
            self._names[key] = rules.reserve()
            self._unwritten.append((self._names[key], kind))
        return self._names[key]

    def _array(self, kind: Kind) -> str:
        least, most = kind.repeats("Items")
        if most == 0 or kind.node.get("items") is False:
            return '"[" "]"'
        item = self._value(kind.node.get("items"))
        more = "" if most == 1 else f'("," {item}){repeated(max(least - 1, 0), most and most - 1)}'
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _object(self, kind: Kind) -> str:
        rules = self._rules
        properties = sorted(properties_of(kind.node), key=lambda each: each[0].lower())
        if not properties and (others := kind.node.get("additionalProperties", True)):
            pair = rules.add(f'{rules.lexeme(f"/{_WORD}/")} ":" {self._value(others)}')
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        first = later = '"}"'  # The rest of the object: before any property has been written, and after one.
        for name, node, is_required in reversed(properties):
            pair = rules.add(f'{rules.terms(_key(name))} ":" {self._value(node)} {later}')
            first = pair if is_required else rules.one_of([pair, first])
            later = rules.one_of([f'"," {pair}', *([] if is_required else [later])])
        return f'"{{" {first}'


def _key(name: str) -> str:
    return name if re.fullmatch(_WORD, name) else f"{_QUOTE}{name}{_QUOTE}"


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{_key(name)}:{_written(each)}' for name, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else json.dumps(value)
