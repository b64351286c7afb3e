"""The arguments of Qwen 3.5 and Qwen3-Coder: a tag for each parameter, around plain text or else JSON."""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from runtime.constraints.arguments.kinds import Kind, kinds_of, properties_of, root_of
from runtime.constraints.arguments.syntax import Arguments
from runtime.constraints.grammar import Rules, repeated
from runtime.constraints.schemas import Schema, schema_rule
from runtime.text.detokenizer import safe_length

_END_OF_VALUE, _END = "\n</parameter>", "</function>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # The templates write these.
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_CLASSES: dict[str, Any] = dict(object=[dict], array=[list], number=[int, float], integer=[int], boolean=[bool])


class XmlArguments(Arguments):
    example = f"<parameter=probe_key>\nprobe_value{_END_OF_VALUE}\n{_END}"
    _kinds: list[Kind] | None = None  # Of the value that is being read.
    _count = 0
    _is_at_start = False  # Of a value, whose first line break is not its own.

    @staticmethod
    def rule(rules: Rules, schema: Schema) -> str:
        root = root_of(schema)
        root.check(schema)
        parts = []
        for name, node, is_required in properties_of(root.node):
            parts.append(
                f"({rules.terms(f'<parameter={name}>')} {_value(rules, node, schema)}){'?' * (not is_required)}"
            )
        if not parts and (others := root.node.get("additionalProperties", True)):
            key = rules.lexeme(r"/[^<>\n]+/")
            parts.append(f'({rules.terms("<parameter=")} {key} ">" {_value(rules, others, schema)})*')
        return rules.add(f"{' '.join(parts)} {rules.terms(_END)}")

    def read(self, text: str) -> tuple[str, int]:
        if self._kinds is None:
            return self._read_tag(text)
        is_text = all(each.is_text for each in self._kinds)
        value, end, _ = text.partition(_END_OF_VALUE)
        if not end:
            value = text[: safe_length(text, [_END_OF_VALUE])] if is_text else ""
        length = len(value) + len(end)
        if length and self._is_at_start:
            value, self._is_at_start = value[1:], False
        piece = json.dumps(value, ensure_ascii=False)[1:-1]
        if end:
            piece, self._kinds = piece + '"' if is_text else _typed(value, self._kinds), None
        return piece, length

    def _read_tag(self, text: str) -> tuple[str, int]:
        if not (tag := re.match(rf"\s*(?:<parameter=(.*?)>(?=\n)|{_END})", text, re.DOTALL)):
            return "", 0
        if tag[1] is None:
            self.is_complete = True
            return "}" if self._count else "{}", tag.end()
        root = root_of(self.schema).node
        node = root.get("properties", {}).get(tag[1], root.get("additionalProperties", True))
        self._kinds, self._is_at_start = kinds_of(node, self.schema), True
        self._count += 1
        quote = '"' * all(each.is_text for each in self._kinds)
        return f"{'{' if self._count == 1 else ', '}{json.dumps(tag[1], ensure_ascii=False)}: {quote}", tag.end()


def _value(rules: Rules, node: Any, schema: Schema) -> str:
    """Return the terms from the line break after a parameter's tag to the one after its end."""
    kinds = kinds_of(node, schema)
    if strings := [each for each in kinds if each.type == "string"]:  # Any other value could be written as one.
        strings[0].check(schema)
        lengths, null = strings[0].repeats("Length"), "|null|None" * any(each.type == "null" for each in kinds)
        text = rf"\n(?s:.{repeated(*lengths)}{null})"
        return rules.until(_END_OF_VALUE, text if lengths[0] else f"(?:{text})?", lengths[0] + 1) + ' "\\n"'
    choices: list[str] = []
    for kind in kinds:
        if kind.type == "const":
            written = [kind.node] if kind.is_text else [json.dumps(kind.node, ensure_ascii=False)]
            written += [str(kind.node)] if isinstance(kind.node, bool | None) else []
            choices += map(rules.terms, written)
        elif kind.type in _WORDS:
            choices += map(rules.terms, _WORDS[kind.type])
        else:
            choices.append(rules.add(schema_rule(schema.part({**kind.node, "type": kind.type}))))
    return f'"\\n" {rules.one_of(choices)} {rules.terms(_END_OF_VALUE)} "\\n"'


def _typed(text: str, kinds: list[Kind]) -> str:
    """Return a value as JSON. It is a string unless it spells something else that the schema allows."""
    as_json = _PYTHON_WORDS.get(text, text)
    with suppress(ValueError):
        value = from_json(as_json, allow_inf_nan=False)
        for kind in kinds:
            if kind.type == "const" and not kind.is_text:
                fits = kind.node == value
            else:
                fits = type(value) in _CLASSES.get(kind.type, ()) or (value is None and kind.type == "null")
            if fits or not any(each.is_text for each in kinds):
                return as_json
    return json.dumps(text, ensure_ascii=False)
