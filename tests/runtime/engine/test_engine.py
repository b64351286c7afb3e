"""The Python API, on compiled builds."""

import shutil

import pytest
import transformers

from runtime import Engine, IngotError, Sampling
from runtime.executor.step import Step
from tests.conftest import GREEDY, PARROT_SCRIPT, PARROT_TEXT, export, generate_ids, random_tokens, shared
from tests.support import tiny

HI = [{"role": "user", "content": "hi"}]
PUBLISHED_TEMPLATES = [
    "llama-2-default",
    "llama-3.1-instruct",
    "mistral-7b-instruct-v0.1",
    "mistral-nemo-instruct-2407",
    "mixtral-8x7b-instruct-v0.1",
    "zephyr",
]


def test_a_reply_streams_whole_characters_and_hides_its_stop_token(parrot, parrot_build):
    reply = Engine(parrot_build).chat(HI, GREEDY)
    pieces = list(reply)
    assert pieces[:4] == ["ab", "c<E", "ND>d", "🦙"]
    assert "".join(pieces) == reply.text == PARROT_TEXT
    assert (reply.finish_reason, reply.steps, reply.token_ids[-1]) == ("stop", len(PARROT_SCRIPT), 2)
    expected = transformers.AutoTokenizer.from_pretrained(parrot).apply_chat_template(HI, add_generation_prompt=True)
    assert reply.prompt_tokens == len(expected.input_ids)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "<END>"}, "abc", "stop"),
        ({"stop": ["never", "🦙"]}, "abc<END>d", "stop"),
        ({"stop": "<END>", "max_tokens": 2}, "abc<E", "length"),
        ({"max_tokens": 1}, "ab", "length"),
    ],
)
def test_endings(parrot_build, options, text, reason):
    reply = Engine(parrot_build).chat(HI, GREEDY, **options).finish()
    assert (reply.text, reply.finish_reason) == (text, reason)


@pytest.mark.parametrize(("piece", "text"), [("c<E", "ab"), ("ND>d", "abc<E")])
@pytest.mark.parametrize("place", ["generation_config.json", "config.json", "tokenizer_config.json"])
def test_stop_tokens_are_gathered_from_every_file(parrot, parrot_build, tmp_path, place, piece, text):
    folder = shutil.copytree(parrot, tmp_path / "copy")
    token = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(piece)
    listed = [token, 399] if text == "ab" else [399, token]
    tiny.edit_json(folder / place, **{"eos_token": piece} if "tokenizer" in place else {"eos_token_id": listed})
    engine = Engine(export(folder))
    assert engine.chat(HI, GREEDY).finish().text == text
    assert engine.chat(HI, GREEDY, max_tokens=3, ignore_eos=True).finish().text == "abc<END>d"


@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES)
def test_hi_gives_the_ids_that_transformers_does(llama_build, llama_copy, name, monkeypatch):
    """This tokenizer adds a start token to plain text, and most of the templates write one too."""
    shutil.copy(shared(f"data/chat-templates/{name}.jinja"), llama_copy / "chat_template.jinja")
    engine = Engine(export(llama_copy))
    monkeypatch.setattr(engine, "reply", lambda _, prompt, __, **___: prompt.tokens)
    expected = transformers.AutoTokenizer.from_pretrained(llama_copy).apply_chat_template(
        HI, add_generation_prompt=True
    )
    assert engine.chat(HI) == expected.input_ids


@pytest.mark.parametrize("named", [False, True])
def test_a_template_in_the_tokenizers_config(parrot, parrot_build, tmp_path, named):
    folder = shutil.copytree(parrot, tmp_path / "copy")
    (folder / "chat_template.jinja").unlink()
    choices = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": tiny.TEMPLATE}]
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=choices if named else tiny.TEMPLATE)
    assert Engine(export(folder)).chat(HI, GREEDY).finish().text == PARROT_TEXT


@pytest.mark.parametrize("as_files", [False, True])
def test_a_second_template_for_tools(llama_build, llama_copy, as_files):
    tokenizer, tools = transformers.AutoTokenizer.from_pretrained(llama_copy), [{"name": "f"}]
    listing = "\n{% macro name(tool) %}{{ tool.name }}{% endmacro %}{{ name(tools[0]) }}? " + tiny.TEMPLATE + "\n"
    tokenizer.chat_template = {"default": tiny.TEMPLATE, "tool_use": listing}
    (llama_copy / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(llama_copy, save_jinja_files=as_files)
    prompts = Engine(export(llama_copy)).prompts
    for given in (None, tools):
        assert prompts.chat(HI, given) == tokenizer.apply_chat_template(HI, given, add_generation_prompt=True).input_ids


def test_a_seed_fixes_the_reply(llama_build):
    engine = Engine(llama_build)
    first, again, other = (generate_ids(engine, [5, 6], Sampling(temperature=1, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_long_prompt_is_prefilled_in_chunks(llama_build, calls):
    generate_ids(Engine(llama_build), random_tokens(300), count=3)
    assert calls == [256, 44, 1, 1]


def test_the_next_turn_prefills_only_what_is_new(llama_build, calls):
    engine, prompt = Engine(llama_build), random_tokens(30)
    prompt += [*generate_ids(engine, prompt), 7, 8]
    calls.clear()
    reused = generate_ids(engine, prompt)
    assert calls[0] == 3
    assert reused == generate_ids(Engine(llama_build), prompt)


def test_abandoned_replies_give_their_slots_back(llama_build):
    engine = Engine(llama_build, cache_slots=64)
    for seed in range(20):
        next(iter(engine.generate(random_tokens(40, seed), ignore_eos=True)))
    assert engine.logits(random_tokens(64)).shape == (64, 400)


def test_an_interrupted_step_leaves_nothing_to_reuse(llama_build, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine, prompt = Engine(llama_build), random_tokens(30)
    with monkeypatch.context() as patch:
        patch.setattr(Step, "__call__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            generate_ids(engine, prompt)
    assert generate_ids(engine, prompt) == generate_ids(Engine(llama_build), prompt)


@pytest.mark.parametrize(("length", "new"), [(60, 5), (63, 2), (64, 1)])
def test_a_reply_ends_when_the_context_is_full(llama_build, length, new):
    reply = Engine(llama_build, cache_slots=64).generate(random_tokens(length), ignore_eos=True).finish()
    assert (len(reply.token_ids), reply.finish_reason) == (new, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([3] * 65, {}, "65 tokens, but the cache holds 64.*cache_slots"),
        ([3] * 500, {}, "500 tokens, but the cache holds 64"),
        ([400], {}, "400 is not a token id"),
        ([-1], {}, "-1 is not a token id"),
        ([1.5], {}, "1.5 is not a token id"),
        ("\udc80", {}, "UTF-8"),
        ("hi", {"max_tokens": 0}, "max_tokens is 0"),
        ("hi", {"stop": [""]}, "stop string is empty"),
    ],
)
def test_bad_requests_are_refused_before_any_work(llama_build, calls, prompt, options, cause):
    with pytest.raises(IngotError, match=cause):
        Engine(llama_build, cache_slots=64).generate(prompt, **options)
    assert calls == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "vulkan"}, "cannot run on 'vulkan'"),
        ({"threads": 0}, "at least 1"),
        ({"cache_slots": 0}, "at least 1"),
        ({"cache_slots": 10**12}, "does not fit"),
    ],
)
def test_bad_engine_options(llama_build, options, cause):
    with pytest.raises(IngotError, match=cause):
        Engine(llama_build, **options)
