"""Tool calls, in the formats of published templates."""

import json
import shutil

import jsonschema
import openai
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from runtime.constraints.call_formats import CallFormat
from runtime.constraints.schemas import ANY_OBJECT
from runtime.constraints.tools import template_messages
from runtime.format.manifest import TextSettings
from runtime.server.dialects.openai.requests import ChatBody, parse_chat
from runtime.text.template import ChatTemplate
from tests.conftest import export, shared
from tests.support import tiny
from tests.support.calling import CallWriter
from tests.support.serving import HI, serving

# In the manner of Hermes and Qwen.
TAGGED = """{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}
{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ eos_token }}{% endfor %}assistant:"""
TOKENS = {
    "tagged": [],
    "tagged in tokens": [AddedToken(each, normalized=False) for each in ("<tool_call>", "</tool_call>", "<think>")],
    "llama-3.1-instruct": [AddedToken(each, special=True) for each in ("<|eot_id|>", "<|start_header_id|>")],
    "mistral-nemo-instruct-2407": [AddedToken(each, special=True) for each in ("[TOOL_CALLS]", "[INST]")],
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": CITY | {"additionalProperties": False}}},
    {"type": "function", "function": {"name": "get-time", "description": "Takes no arguments."}},
]


def template_of(name):
    return TAGGED if name.startswith("tagged") else shared(f"data/chat-templates/{name}.jinja").read_text("utf-8")


class Writer(CallWriter):
    def __init__(self, name, kind):
        tokenizer = kind()
        tokenizer.add_tokens(TOKENS[name])
        end = tokenizer.token_to_id("<|eot_id|>") or 2
        text = TextSettings(template_of(name), {"bos_token": "<s>", "eos_token": "</s>"}, [], None)
        call_format = CallFormat.of(ChatTemplate(text), [tokenizer.id_to_token(end)])
        super().__init__(tokenizer, end, call_format, {"get": ANY_OBJECT, "get-time": ANY_OBJECT})

    def calls(self, calls):
        form = self.call_format
        written = [f"{name}{form.middle}{json.dumps(arguments, ensure_ascii=False)}" for name, arguments in calls]
        return form.opening + (form.between or "").join(written) + form.closing if calls else ""


@pytest.fixture(
    scope="module",
    params=[(name, kind) for name in TOKENS for kind in (tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer)],
    ids=lambda each: f"{each[0]}-{each[1].__name__}",
)
def writer(request):
    return Writer(*request.param)


strings = st.lists(st.sampled_from([*'{}"\\ aé🦙\n', "<tool_call>", '{"name": "get']), max_size=4).map("".join)
values = st.recursive(
    strings | st.integers(0, 99), lambda inner: st.dictionaries(strings, inner, max_size=2), max_leaves=3
)
calls = st.lists(
    st.tuples(st.sampled_from(["get", "get-time"]), st.dictionaries(strings, values, max_size=2)), max_size=2
)


@settings(max_examples=20)
@given(st.sampled_from(["", "Let me see.", "<think>é<tool", '{"name": "Bob"}', "[TOOL a\n"]), calls)
def test_any_reply_comes_apart_into_its_content_and_its_calls(writer, content, wanted):
    wanted = wanted[: 2 if writer.call_format.between else 1]
    content = content if writer.call_format.tags or not wanted else ""
    assert writer.write(content + writer.calls(wanted)) == (content.rstrip() if wanted else content, wanted)
    if wanted:
        assert writer.write(writer.calls(wanted), otherwise=None) == ("", wanted)


def test_what_the_grammar_forbids(writer):
    one = [("get", {"a": 1})]
    assert writer.write(writer.calls([("get", [1])])) is None
    assert writer.write(writer.calls(one)[:-1]) is None
    assert writer.write(writer.calls([("put", {})]), otherwise=None) is None
    assert writer.write("No.", otherwise=None) is None
    assert writer.write(writer.calls(one * 2), parallel=False) is None


def test_a_reply_is_a_call_or_keeps_to_the_response_format(writer):
    rule, one = ANY_OBJECT, [("get-time", {})]
    assert writer.write(writer.calls(one), rule) == ("", one)
    assert writer.write('{"name": "Bob"}', rule) == ('{"name": "Bob"}', [])
    assert writer.write("Bob", rule) is None


@pytest.fixture(scope="module", params=list(TOKENS)[1:])
def served(request, roomy, tmp_path_factory):
    """The server, and transformers' tokenizer."""
    folder = shutil.copytree(roomy, tmp_path_factory.mktemp("tools") / "copy")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(TOKENS[request.param])
    tokenizer.chat_template = template_of(request.param)
    tokenizer.save_pretrained(folder)
    with serving(export(folder)) as server:
        yield server, tokenizer


def test_a_call_and_its_result_go_through_the_template(served):
    server, tokenizer = served
    named = {"type": "function", "function": {"name": "get"}}
    (choice,) = server.chat(tools=TOOLS, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "get")
    arguments = json.loads(call.function.arguments)
    assert arguments in ({"city": "Oslo"}, {"city": "Zürich"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow."}
    usage = server.chat([*HI, choice.message.model_dump(), result], tools=TOOLS[:1], max_tokens=1).usage
    past = {"id": "123456789", "type": "function", "function": {"name": "get", "arguments": arguments}}
    meant = [*HI, {"role": "assistant", "content": "", "tool_calls": [past]}, result | {"tool_call_id": "123456789"}]
    tools = [{"type": "function", "function": {"description": "", **TOOLS[0]["function"]}}]
    expected = tokenizer.apply_chat_template(meant, tools, add_generation_prompt=True).input_ids
    assert abs(usage.prompt_tokens - len(expected)) <= 2  # The id's letters may merge.


def test_streamed_calls_join_to_the_same(served):
    server, tokenizer = served
    ending = dict.fromkeys(tokenizer.convert_tokens_to_ids(["]", "</s>"]), 2)
    options = {"tools": TOOLS, "tool_choice": "required", "seed": 0, "n": 8, "logit_bias": ending}
    with server.client.chat.completions.stream(model=server.model, messages=HI, **options) as stream:
        streamed = stream.get_final_completion().choices
    whole, streamed = (
        [
            [(call.function.name, json.loads(call.function.arguments)) for call in each.message.tool_calls]
            for each in all
        ]
        for all in (server.chat(**options).choices, streamed)
    )
    assert whole == streamed
    assert ("get-time", {}) in [call for each in whole for call in each]
    assert (max(map(len, whole)) > 1) == ("single tool-calls" not in tokenizer.chat_template)


def test_the_model_chooses_unless_told_not_to(served):
    server, tokenizer = served
    tags = [token for name, token in tokenizer.get_added_vocab().items() if name in ("<tool_call>", "[TOOL_CALLS]")]
    eager = {"tools": TOOLS, "logit_bias": dict.fromkeys(tags, 100), "parallel_tool_calls": False, "seed": 0}
    assert len(server.chat(max_tokens=150, **eager).choices[0].message.tool_calls or []) == len(tags)
    assert server.chat(max_tokens=9, tool_choice="none", **eager).choices[0].message.tool_calls is None
    assert server.chat(max_tokens=9, tool_choice="required", **eager).choices[0].finish_reason == "length"
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "get-time"}}]}
    answer = server.chat(tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, n=4, **eager)
    assert {each.message.tool_calls[0].function.name for each in answer.choices} == {"get-time"}


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(served):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    assert served[0].chat(tools=[{"type": "function", "function": function}], max_tokens=1).choices
    with pytest.raises(openai.BadRequestError, match=r"tools\[0\].function.parameters cannot be enforced"):
        served[0].chat(tools=[{"type": "function", "function": function | {"strict": True}}])


EMAIL = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$"}  # With look-aheads, as zod's has.
FLAG = {"type": "boolean"}
BESIDE_A_REF = {
    "$defs": {"city": CITY},
    "$ref": "#/$defs/city",
    "properties": {"hot": FLAG},
    "required": ["hot"],
}
MANY_OPTIONAL = {"type": "object", "properties": {f"p{each}": FLAG for each in range(998)}}


def arguments_for(served, parameters, strict):
    server, tokenizer = served
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]
    ending = dict.fromkeys(tokenizer.convert_tokens_to_ids(['"', "}"]), 30)
    options = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": ending, "seed": 0}
    return json.loads(server.chat(tools=tools, **options).choices[0].message.tool_calls[0].function.arguments)


def test_a_pattern_that_cannot_be_enforced_leaves_the_rest_of_the_schema_in_force(served):
    schema = CITY | {"properties": CITY["properties"] | {"to": EMAIL}, "required": ["city", "to"]}
    arguments = arguments_for(served, schema, strict=False)
    assert (arguments["city"] in ("Oslo", "Zürich"), type(arguments["to"])) == (True, str)


@pytest.mark.parametrize("strict", [False, True])
def test_required_properties_beside_a_ref(served, strict):
    jsonschema.validate(arguments_for(served, BESIDE_A_REF, strict), BESIDE_A_REF)


def test_998_optional_properties(served):
    server, tokenizer = served
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": MANY_OPTIONAL}}
    bias = {tokenizer.convert_tokens_to_ids('"'): 30, tokenizer.convert_tokens_to_ids("9"): 20}
    answer = json.loads(server.chat(response_format=wanted, logit_bias=bias, seed=0).choices[0].message.content)
    assert answer
    jsonschema.validate(answer, MANY_OPTIONAL | {"additionalProperties": False})


def past_call(name):
    return {"role": "assistant", "tool_calls": [{"id": "call_0", "function": {"name": name, "arguments": "{}"}}]}


RESULT = {"role": "tool", "tool_call_id": "call_0", "content": "Snow."}


def test_a_reused_id_names_the_nearest_call():
    body = ChatBody(model="", messages=[*HI, past_call("get"), RESULT, past_call("get-time"), RESULT])
    request = parse_chat(body, "base")
    assert [each["name"] for each in template_messages(request.messages)[2::2]] == ["get", "get-time"]


def test_histories_that_openai_takes(served):
    server, system = served[0], {"role": "system", "content": "Always answer in verse. " * 4}

    def length(*messages):
        return server.chat(list(messages), tools=TOOLS, max_tokens=1).usage.prompt_tokens

    greeting = {"role": "assistant", "content": "How can I help you today?"}
    assert length(greeting, *HI) > length(*HI) + 10
    assert length(*HI, *HI) > length(*HI)
    assert length(system, *HI, past_call("get"), RESULT) > length(*HI, past_call("get"), RESULT) + 40
    assert length(HI[0] | {"id": "msg-1", "timestamp": 1, "images": []}) == length(*HI)
