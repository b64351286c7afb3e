"""Chat templates against transformers' rendering."""

import pytest
import transformers

from aot.catalog import read_rows
from runtime import IngotError
from runtime.manifest import TextSettings
from runtime.template import ChatTemplate
from tests import tiny
from tests.conftest import shared

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [
    {"role": "user", "content": "hi <b> {{ 1 + 1 }}"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "é?"},
]


def render(template, messages, system_prompt=None):
    return ChatTemplate(TextSettings(template, SPECIAL, [], system_prompt)).render(messages)


def reference(template, messages):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.byte_level_tokenizer(), **SPECIAL)
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, add_generation_prompt=True)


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
    template = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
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
        (tiny.TEMPLATE, [], "empty"),
        (tiny.TEMPLATE, [{"role": "user", "content": " \n"}], "empty"),
        (tiny.TEMPLATE, "hi", "Give each message as"),
    ],
)
def test_refusals(template, messages, cause):
    with pytest.raises(IngotError, match=cause):
        render(template, messages)
