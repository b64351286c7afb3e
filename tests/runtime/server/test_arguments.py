"""Arguments that are not JSON: whatever the template writes is read back, and whatever the grammar allows is valid."""

import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from runtime.constraints.call_formats import CallFormat
from runtime.constraints.schemas import Schema, enforceable
from runtime.format.manifest import TextSettings
from runtime.system.errors import BadRequest
from runtime.text.template import ChatTemplate, exchange
from tests.support import tiny
from tests.support.acting import FAMILIES, published_template
from tests.support.calling import CallWriter

TEXT, FLAG = {"type": "string"}, {"type": "boolean"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}, "name": TEXT}}
SCHEMA = {
    "type": "object",
    "$defs": {"tree": TREE, "unit": {"enum": ["°C", "12", 7, True, None]}},
    "properties": {
        "code": {"type": "string", "maxLength": 524288},  # As one of Claude Code's tools has it.
        "count": {"type": "integer", "minimum": -5, "maximum": 50},
        "flags": {"type": "array", "items": FLAG, "minItems": 1, "maxItems": 2},
        "key: odd": {"type": "number"},
        "map": {"type": "object", "additionalProperties": {"type": "integer"}},
        "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 3}, {"type": "null"}]},
        "tree": {"$ref": "#/$defs/tree"},
        "unit": {"$ref": "#/$defs/unit"},
    },
    "required": ["count", "note"],
}


@pytest.fixture(scope="module", params=[("qwen3-coder", True), ("gemma4", True), ("gemma4", False)], ids=str)
def writer_of(request):
    """A function from a schema to a writer for it. The family's marks are tokens, or else plain text."""
    (name, special, others), tokenizer = FAMILIES[request.param[0]], tiny.byte_level_tokenizer()
    if request.param[1]:
        tokenizer.add_tokens([AddedToken(each, special=True) for each in special.split()] + others.split())
    template = ChatTemplate(TextSettings(published_template(name), {"bos_token": ""}, [], None))
    form = CallFormat.of(template, [])

    def writer_of(schema, is_strict=True):
        writer = CallWriter(tokenizer, 2, form, {"f": enforceable(Schema(schema, "parameters", is_strict))})
        writer.template = template
        return writer

    return writer_of


def as_the_template_writes(writer, *arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in arguments]
    text = writer.template.render_turns(
        [*exchange("Hi"), {"role": "assistant", "content": "", "tool_calls": calls}, *exchange("?")]
    )
    form = writer.call_format
    return text[text.index(form.opening) : text.rindex(form.closing) + len(form.closing)]


texts = st.lists(st.sampled_from([*'{}[]"\\:, a1é🦙\n\t<', "</parameter>", "true", '<|"']), max_size=5).map("".join)
texts = texts.filter(lambda text: "\n</parameter>" not in f"\n{text}")  # No way to write that exists.
trees = st.recursive(
    st.just({}),
    lambda inner: st.builds(lambda kids, name: {"kids": kids, "name": name}, st.lists(inner, max_size=2), texts),
    max_leaves=3,
)
arguments = st.fixed_dictionaries(
    {"count": st.integers(-5, 50), "note": st.sampled_from(["a", "1", " \n ", None])},
    optional={
        "code": texts,
        "flags": st.lists(st.booleans(), min_size=1, max_size=2),
        "map": st.dictionaries(st.sampled_from(["a", "b c", "é"]), st.integers(0, 99), max_size=2),
        "tree": trees,
        "unit": st.sampled_from(SCHEMA["$defs"]["unit"]["enum"]),
    },
).map(lambda each: dict(sorted(each.items())))


@settings(max_examples=25)
@given(st.lists(arguments, min_size=1, max_size=2))
def test_what_the_template_writes_is_read_back(writer_of, wanted):
    writer = writer_of(SCHEMA)
    assert writer.write(as_the_template_writes(writer, *wanted)) == ("", [("f", each) for each in wanted])


ENDINGS = ['<|"|>', "\n</parameter>", *'":,]}']


def is_allowed(grammar, tokens):
    return all(grammar.allowed()[token] and not grammar.accept(token) for token in tokens)


def test_a_model_that_writes_at_random_keeps_to_the_schema(writer_of):
    writer, rng = writer_of(SCHEMA), random.Random(0)
    start, seen = writer.grammar(otherwise=None, parallel=False), set()
    for _ in range(12):
        grammar, tokens = start.copy(), []
        while writer.end not in (allowed := grammar.allowed().nonzero()[0].tolist()):
            assert len(tokens) < 3000
            # Left to chance, it would hardly ever end a string or a number.
            choices = [writer.tokenizer.encode(each, add_special_tokens=False).ids for each in ENDINGS]
            choices = [each for each in choices if rng.random() < 0.4 and is_allowed(grammar.copy(), each)]
            for token in rng.choice(choices or [[each] for each in allowed]):
                tokens.append(token)
                grammar.accept(token)
        ((_, written),) = writer.read(tokens, required=True)[1]
        jsonschema.validate(written, SCHEMA)
        seen |= written.keys()
    assert len(seen) > 5


@pytest.mark.parametrize(
    "wrong",
    [{"count": 51}, {"count": "x"}, {"note": "four"}, {"note": ""}, {"flags": []}, {"unit": "K"}, {"zip": 1}],
    ids=str,
)
def test_what_the_schema_forbids(writer_of, wrong):
    writer = writer_of(SCHEMA)
    assert (
        writer.write(as_the_template_writes(writer, dict(sorted({"count": 1, "note": "a", **wrong}.items())))) is None
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"type": "string", "pattern": "^x+$"}}},
        {"properties": {"a": {"allOf": [TEXT, {"minLength": 1}]}}},
        {"anyOf": [{"properties": {"a": TEXT}}, {"properties": {"b": TEXT}}]},
        {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"b": FLAG}}}, "properties": {"a": TEXT}},
    ],
)
def test_what_only_json_can_enforce_is_refused_if_strict_and_else_left_to_the_model(writer_of, schema):
    with pytest.raises(BadRequest, match="parameters cannot be enforced"):
        writer_of({"type": "object", **schema}).grammar()
    writer = writer_of({"type": "object", **schema}, is_strict=False)
    assert writer.write(as_the_template_writes(writer, {"a": "xx"})) == ("", [("f", {"a": "xx"})])


def test_no_arguments_and_998_optional_ones(writer_of):
    for properties, given_ones in [
        ({}, {}),
        ({f"p{each:03}": FLAG for each in range(998)}, {"p007": True, "p997": False}),
    ]:
        writer = writer_of({"type": "object", "properties": properties, "additionalProperties": False})
        assert writer.write(as_the_template_writes(writer, given_ones)) == ("", [("f", given_ones)])


KEYWORDS = "type properties required items anyOf oneOf allOf enum const $ref additionalProperties minItems maxLength a"
leaves = st.sampled_from(
    ["object", "array", "string", "integer", "#", "#/properties/a", "a", 0, 2, 1.5, True, False, None]
)
odd_schemas = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(odd_schemas)
def test_any_schema_gives_a_grammar_or_a_refusal(writer_of, part):
    for schema in ({"properties": {"a": part}}, part if isinstance(part, dict) else {}):
        try:
            assert writer_of({**schema, "type": "object"}, is_strict=False).grammar(otherwise=None).allowed().any()
        except BadRequest as error:
            assert "Simplify" in str(error)  # noqa: PT017
