"""Chat templates against transformers' rendering."""

from contextlib import suppress
from itertools import product

import jinja2
import pytest
import transformers

from aot.catalog import read_rows
from runtime import IngotError
from runtime.format.manifest import TextSettings
from runtime.text.prompt_formats import find_format
from runtime.text.template import ChatTemplate, exchange
from tests.conftest import shared
from tests.support import tiny

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [
    {"role": "user", "content": "hi <b> {{ 1 + 1 }}"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "é?"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "A function.", "parameters": {}}}]
TOKENIZER = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.byte_level_tokenizer(), **SPECIAL)
NEMO = "mistral-nemo-instruct-2407"
PUBLISHED = [
    *("llama-2-default", "llama-3.1-instruct", "zephyr"),
    *("mistral-7b-instruct-v0.1", "mixtral-8x7b-instruct-v0.1", NEMO),
]
NO_EMPTY_REPLIES = (  # Like Ministral 3's, it also wants an answer between any two questions.
    "{% for m in messages if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}"
    "{{ raise_exception('Take turns') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ raise_exception('Say something') if m.role == 'assistant' and not m.content }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %};{% endfor %}"
)
OURS = {
    "no empty replies": NO_EMPTY_REPLIES,
    "llama2_7b": read_rows()["llama2_7b"].chat_template,
    "fastchat": find_format("mistral").chat_template,
    "no system": "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.role }}: {{ m.content }}{% endfor %}",
    "by role": "{% for m in messages %}{{ {'user': 'Q', 'assistant': 'A'}[m.role] + m.content }}{% endfor %}",
}


def render(template, messages, system_prompt=None, tools=None):
    return ChatTemplate(TextSettings(template, SPECIAL, [], system_prompt)).render(messages, tools)


def reference(template, messages, tools=None):
    return TOKENIZER.apply_chat_template(messages, tools, None, template, tokenize=False, add_generation_prompt=True)


def published(name):
    return shared(f"data/chat-templates/{name}.jinja").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["llama-2-default", "llama-3.1-instruct", "mistral-nemo-instruct-2407", "zephyr"])
@pytest.mark.parametrize("messages", [TURNS, [SYSTEM, *TURNS]], ids=["plain", "system"])
def test_published_templates(name, messages):
    assert render(published(name), messages) == reference(published(name), messages)


@pytest.mark.parametrize("name", ["mistral-7b-instruct-v0.1", "mixtral-8x7b-instruct-v0.1"])
def test_a_system_message_joins_the_first_turn_where_there_is_no_such_role(name):
    joined = {"role": "user", "content": f"Be brief.\n\n{TURNS[0]['content']}"}
    assert render(published(name), [SYSTEM, *TURNS]) == reference(published(name), [joined, *TURNS[1:]])


def test_runs_of_one_role_are_joined_where_roles_must_alternate():
    template = published("mistral-7b-instruct-v0.1")
    joined = {"role": "user", "content": f"Be brief.\n\nBe brief.\n\né?\n\n{TURNS[0]['content']}"}
    assert render(template, [SYSTEM, SYSTEM, TURNS[2], *TURNS]) == reference(template, [joined, *TURNS[1:]])


@pytest.mark.parametrize("messages", [TURNS, [SYSTEM, *TURNS]], ids=["plain", "system"])
def test_our_llama2_template_is_the_published_format(messages):
    assert render(read_rows()["llama2_7b"].chat_template, messages) == reference(published("llama-2-default"), messages)


def test_extensions_that_transformers_offers():
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% continue %}!{% endfor %}"
    )
    assert render(template, TURNS) == reference(template, TURNS)


def test_a_rows_system_prompt_yields_to_the_users():
    assert render(tiny.TEMPLATE, TURNS[2:], "Row.") == "<s>system: Row.\nuser: é?\nassistant:"
    assert render(tiny.TEMPLATE, [SYSTEM, TURNS[2]], "Row.") == "<s>system: Be brief.\nuser: é?\nassistant:"


def test_an_empty_system_prompt_is_none_at_all():
    messages = [{"role": "system", "content": ""}, TURNS[2]]
    assert render(tiny.TEMPLATE, messages, "Row.") == "<s>user: é?\nassistant:"
    insistent = "{% if messages[0].role != 'system' %}system: You are a llama.\n{% endif %}" + tiny.TEMPLATE
    assert "llama" not in render(insistent, messages)


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (None, TURNS, "no chat template"),
        ("{% if %}", TURNS, "template is broken"),
        ("{{ raise_exception('Roles must alternate') }}", TURNS, "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", TURNS, "unsafe"),
        ("{{ messages[-1].content }}", TURNS, "leaves out a message"),
        (OURS["no system"], [{"role": "usr", "content": "hi"}], "leaves out a message.*'usr'"),
        (tiny.TEMPLATE, [{**TURNS[0], "tool_calls": "f"}], "Give tool_calls as"),
        (tiny.TEMPLATE, [], "empty"),
        (tiny.TEMPLATE, [{"role": "user", "content": " \n"}], "empty"),
        (tiny.TEMPLATE, "hi", "Give each message as"),
    ],
)
def test_refusals(template, messages, cause):
    with pytest.raises(IngotError, match=cause):
        render(template, messages)


def history(kinds):
    """Messages and their texts. s, u and a are roles; c is a call and its result, t one with text, and p two."""
    messages, texts = [], []
    for number, kind in enumerate(kinds):
        text = f"<{kind}{number}>" if kind in "suat" else ""
        message = {"role": {"s": "system", "u": "user"}.get(kind, "assistant"), "content": text}
        ids = [f"{number:08}{each}" for each in {"c": "x", "t": "x", "p": "xy"}.get(kind, "")]
        if ids:
            message["tool_calls"] = [{"id": each, "function": {"name": f"f{each}", "arguments": {}}} for each in ids]
        messages += [message, *({"role": "tool", "content": f"r{each}", "tool_call_id": each} for each in ids)]
        texts += [*filter(None, [text]), *(start + each for each in ids for start in "fr")]
    return messages, texts


@pytest.mark.parametrize("name", [*PUBLISHED, *OURS])
def test_every_history_reaches_the_model_whole_and_as_transformers_has_it_if_that_is_whole(name):
    source = OURS.get(name) or published(name)
    template, compared = ChatTemplate(TextSettings(source, SPECIAL, [], None)), 0
    for length, tools in product((1, 2, 3), (None, TOOLS)):
        for kinds in product("suactp", repeat=length):
            messages, texts = history(kinds)
            prompt = template.render(messages, tools)
            assert [prompt.count(each) for each in texts] == [1] * len(texts), kinds
            spoken = [prompt.index(each) for each in texts if each[:2] in ("<u", "<a", "<t") or each[0] == "r"]
            assert spoken == sorted(spoken), kinds
            with suppress(jinja2.TemplateError):
                expected = reference(source, messages, tools)
                if all(each in expected for each in texts):
                    assert prompt == expected, kinds
                    compared += 1
    assert compared


def test_nemo_gets_its_system_prompt_in_the_last_question_after_a_tools_result():
    (system, *turns), _ = history("suauc")
    assert "<s0>" not in reference(published(NEMO), [system, *turns], TOOLS)
    asked = reference(published(NEMO), [system, *turns[:3]], TOOLS)
    prompt = render(published(NEMO), [system, *turns], tools=TOOLS)
    assert prompt.startswith(asked + "[TOOL_CALLS]")
    assert render(published(NEMO), turns, "<s0>", TOOLS) == prompt


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("au", "<s>[INST]  [/INST]<a0></s>[INST] <u1> [/INST]"),
        ("sau", "<s>[INST] <s0> [/INST]<a1></s>[INST] <u2> [/INST]"),
        ("uasu", "<s>[INST] <u0> [/INST]<a1></s>[INST] <s2>\n\n<u3> [/INST]"),
        ("s", "<s>[INST] <s0> [/INST]"),
        ("uc", '<s>[INST] <u0> [/INST]{"name": "f00000001x", "arguments": {}}</s>[INST] r00000001x [/INST]'),
    ],
)
def test_how_a_history_is_put_to_a_strict_template(kinds, expected):
    assert render(published("mixtral-8x7b-instruct-v0.1"), history(kinds)[0]) == expected


def test_an_empty_reply_is_a_space_only_where_it_is_refused():
    messages = [SYSTEM, *exchange("a", "", "b")]
    assert render(NO_EMPTY_REPLIES, messages) == "system:Be brief.;user:a;assistant: ;user:b;"
    assert render(NO_EMPTY_REPLIES, history("ucu")[0]).endswith(":f00000001x;tool:r00000001x;assistant: ;user:<u2>;")
    assert render(tiny.TEMPLATE, messages) == reference(tiny.TEMPLATE, messages)


@pytest.mark.parametrize("calls", [[], None])
def test_a_reply_with_no_calls_is_a_plain_one(calls):
    template = "{% for m in messages %}{{ m.tool_calls[0].name if 'tool_calls' in m else m.content }}{% endfor %}"
    assert render(template, [TURNS[0], {**TURNS[1], "tool_calls": calls}, TURNS[2]]) == reference(template, TURNS)


@pytest.mark.parametrize("typo", ["m.contnet", "'S: ' + m.contnet", "m.content.stirp()", "m.content | trmi", "sytem"])
def test_a_typo_in_the_system_branch_is_not_taken_for_a_missing_role(typo):
    template = "{% for m in messages %}{% if m.role == 'system' %}{{ TYPO }}{% else %}{{ m.content }}{% endif %}"
    template = template.replace("TYPO", typo) + "{% endfor %}"
    assert render(template, TURNS[2:]) == "é?"
    with pytest.raises(IngotError, match=r"chat template.*(contnet|stirp|trmi|sytem)"):
        render(template, [SYSTEM, *TURNS])


def test_a_template_may_still_drop_the_reasoning_of_earlier_replies():
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] | upper }} {% endfor %}"
    messages = [TURNS[2], {"role": "assistant", "content": "<think>Hm.</think>Yes."}, TURNS[2]]
    assert render(template, messages) == "É? YES. É? "


def test_a_longer_history_is_rendered_no_more_often(monkeypatch):
    def renders(repeats):
        sizes = []
        with monkeypatch.context() as patch:
            real = jinja2.Template.render
            patch.setattr(jinja2.Template, "render", lambda *args, **names: sizes.append(0) or real(*args, **names))
            render(published(NEMO), history("sa" + "uustpua" * repeats + "c")[0], tools=TOOLS)
        return len(sizes)

    assert renders(2) == renders(100)
