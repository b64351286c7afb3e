"""The OpenAI API, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers

from runtime import Engine, Sampling
from tests.conftest import EXACT, GREEDY, PARROT_SCRIPT, PARROT_TEXT, export, random_tokens
from tests.support import tiny
from tests.support.serving import HI, alone_and_in_replicas, serving

NO_END = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module", params=alone_and_in_replicas(pytest.mark.slow))
def server(roomy, request):
    with serving(export(roomy, *EXACT), *request.param) as running:
        yield running


@pytest.fixture(scope="module")
def parrot_server(parrot_build):
    with serving(parrot_build) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(roomy):
    return transformers.AutoTokenizer.from_pretrained(roomy)


@pytest.fixture(scope="module")
def engine(roomy):
    return Engine(export(roomy, *EXACT))


def reference_logprobs(folder, tokens):
    return torch.tensor(tiny.reference_logits(folder, tokens)).log_softmax(1).numpy()


def test_the_model_is_listed_by_its_folders_name(server):
    assert server.http.get("/health").json() == {"status": "ok"}
    assert [each.id for each in server.client.models.list()] == ["roomy"]
    card = server.client.models.retrieve("roomy")
    assert (card.max_model_len, card.info["meta"]["capabilities"]["builtin_tools"]) == (4096, False)
    with pytest.raises(openai.NotFoundError, match="Ask for 'roomy'") as raised:
        server.client.chat.completions.create(model="gpt-4", messages=HI)
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_a_chat_is_what_transformers_generates(server, roomy, tokenizer):
    parts = [{"type": "text", "text": "The quick"}, {"type": "text", "text": "brown fox"}]
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The quick\nbrown fox"}]
    prompt = tokenizer.apply_chat_template(meant, add_generation_prompt=True).input_ids
    expected = tiny.continuation(transformers.AutoModelForCausalLM.from_pretrained(roomy), prompt, 12, 4096)
    response = server.chat(sent, temperature=0, max_completion_tokens=12, user="someone", store=False, **NO_END)
    (choice,), usage = response.choices, response.usage
    assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert (choice.finish_reason, response.model) == ("length", "roomy")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(prompt), 12, len(prompt) + 12)


@pytest.mark.parametrize(
    ("options", "text", "reason", "count"),
    [
        ({}, PARROT_TEXT, "stop", len(PARROT_SCRIPT) + 1),
        ({"stop": "<END>"}, "abc", "stop", 3),
        ({"stop": ["<END>"], "max_tokens": 2}, "abc<E", "length", 2),
        ({"max_tokens": 10**6}, PARROT_TEXT, "stop", len(PARROT_SCRIPT) + 1),
    ],
)
def test_endings_streamed_and_not(parrot_server, options, text, reason, count):
    whole = parrot_server.chat(temperature=0, **options)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, reason)
    *chunks, last = parrot_server.chat(temperature=0, stream=True, stream_options={"include_usage": True}, **options)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text
    assert [each.choices[0].finish_reason for each in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert (last.choices, last.usage.completion_tokens, whole.usage.completion_tokens) == ([], count, count)
    assert len({each.id for each in [*chunks, last]}) == 1

    completion = parrot_server.complete(":", temperature=0, **{"max_tokens": 99} | options).choices[0]
    assert (completion.text, completion.finish_reason) == (text, reason)
    lines = parrot_server.post("completions", prompt=":", temperature=0, stream=True, **{"max_tokens": 99} | options)
    *events, done, _ = lines.text.split("\n\n")
    choices = [json.loads(each.removeprefix("data: "))["choices"][0] for each in events]
    assert ("".join(each["text"] for each in choices), choices[-1]["finish_reason"]) == (text, reason)
    assert (done, lines.headers["content-type"]) == ("data: [DONE]", "text/event-stream; charset=utf-8")


def test_choices_differ_and_a_seed_repeats_them(server):
    options = {"n": 3, "seed": -7, "max_tokens": 20, "logprobs": True, **NO_END}
    response = server.chat(**options)
    texts = [each.message.content for each in response.choices]
    assert (len(set(texts)), response.usage.completion_tokens) == (3, 60)
    assert response.usage.prompt_tokens == server.chat(max_tokens=1).usage.prompt_tokens
    with server.client.chat.completions.stream(model=server.model, messages=HI, **options) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot.choices
    assert [each.message.content for each in streamed] == texts
    assert [each.logprobs.content for each in streamed] == [each.logprobs.content for each in response.choices]


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"temperature": 0.3},
        {"top_p": 0.2},
        {"top_k": 3},
        {"min_p": 0.5},
        {"repetition_penalty": 5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
    ],
    ids=str,
)
def test_each_sampling_field_is_honoured(server, engine, setting):
    plain, expected = (
        engine.generate("hi", Sampling(**{"temperature": 1, "top_p": 1, "seed": 5} | each), max_tokens=80).finish().text
        for each in ({}, setting)
    )
    assert server.complete("hi", seed=5, max_tokens=80, extra_body=setting).choices[0].text == expected
    assert (expected == plain) == (not setting)


def test_chat_logprobs_are_the_models_own(server, roomy, tokenizer):
    letter = tokenizer.convert_tokens_to_ids("x")
    choice = server.chat(max_tokens=3, logprobs=True, top_logprobs=4, logit_bias={letter: 100}).choices[0]
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True).input_ids
    expected, entries = reference_logprobs(roomy, [*prompt, letter, letter])[-3:], choice.logprobs.content
    assert (choice.message.content, [(each.token, each.bytes) for each in entries]) == ("xxx", [("x", [120])] * 3)
    np.testing.assert_allclose([each.logprob for each in entries], expected[:, letter], atol=1e-3)
    top_logprobs = [[top.logprob for top in each.top_logprobs] for each in entries]
    np.testing.assert_allclose(top_logprobs, np.sort(expected)[:, :-5:-1], atol=1e-3)


def test_the_bytes_of_logprobs_join_to_the_content(parrot_server):
    entries = parrot_server.chat(temperature=0, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(each.bytes) for each in entries).decode() == PARROT_TEXT


@pytest.mark.parametrize("new", [0, 2])
def test_an_echo_scores_the_prompt(server, roomy, tokenizer, new):
    text, letter = "The quick café " * 6, tokenizer.convert_tokens_to_ids("x")
    server.complete(text, max_tokens=1)  # What is cached must be scored all the same.
    response = server.post("completions", prompt=text, max_tokens=new, echo=True, logprobs=1, logit_bias={letter: 100})
    choice, tokens = response.json()["choices"][0], tokenizer.encode(text) + [letter] * new
    scores, expected = choice["logprobs"], reference_logprobs(roomy, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    assert (choice["text"], response.json()["usage"]["completion_tokens"]) == (text + "x" * new, new)
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    np.testing.assert_allclose(scores["token_logprobs"][1:], expected, atol=1e-3)
    placed = [*zip(scores["tokens"], scores["text_offset"], strict=True)][1:]
    assert all(choice["text"].startswith(token, at) for token, at in placed if "\\" not in token)


def test_several_prompts_as_text_or_tokens(server, tokenizer):
    texts = ["The quick", "def f(x):"]
    alone = [server.complete(each, temperature=0, **NO_END).choices[0].text for each in texts]
    for prompts in (texts, [tokenizer.encode(each) for each in texts]):
        response = server.complete(prompts, temperature=0, n=2, **NO_END)
        assert [(each.index, each.text) for each in response.choices] == [*enumerate([alone[0]] * 2 + [alone[1]] * 2)]
        assert response.usage.completion_tokens == 4 * 16


def test_a_repeated_prefix_is_cached_and_changes_nothing(server, engine):
    prefix = random_tokens(1000)
    answers = [server.complete([*prefix, last], temperature=0, **NO_END) for last in (5, 6, 5)]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in answers] == [0, 992, 1000]
    assert answers[0].choices == answers[2].choices
    assert answers[1].choices[0].text == engine.generate([*prefix, 6], GREEDY, max_tokens=16).finish().text


@pytest.mark.parametrize("options", [(), EXACT], ids=["int4", "f32"])
def test_sixteen_at_once_return_what_each_returns_alone(roomy, options):
    """To the last bit of every logprob. Those at once have a scope of their own, so nothing is cached for them."""

    def ask(seed, user):
        prompt = random_tokens(50) + random_tokens(1 + 9 * seed, seed)
        return running.complete(prompt, temperature=0, max_tokens=150, logprobs=0, user=user, **NO_END).choices[0]

    with serving(export(roomy, *options)) as running, ThreadPoolExecutor(16) as pool:
        alone = [ask(seed, "alone") for seed in range(16)]
        steps = running.metric("ingot_steps_total")
        assert list(pool.map(lambda seed: ask(seed, "together"), range(16))) == alone
        assert running.metric("ingot_steps_total") - steps < 16 * 150 / 2


def test_a_special_tokens_spelling_stays_text(server, tokenizer):
    plain, spelled = (server.chat([{"role": "user", "content": each}], max_tokens=1) for each in ("[/s]", "</s>"))
    assert spelled.usage.prompt_tokens == plain.usage.prompt_tokens


class Colour(Enum):
    red, blue = "red", "bleu é"


class Paint(pydantic.BaseModel):
    colour: Colour
    litres: int = pydantic.Field(ge=1, le=50)


class Order(pydantic.BaseModel):
    paints: list[Paint] = pydantic.Field(min_length=1, max_length=3)
    note: str | None = pydantic.Field(max_length=8)


def test_even_a_random_model_keeps_to_a_schema(server):
    response = server.client.chat.completions.parse(model=server.model, messages=HI, response_format=Order, n=8, seed=0)
    assert all(isinstance(each.message.parsed, Order) and each.finish_reason == "stop" for each in response.choices)
    assert len({each.message.content for each in response.choices}) > 4
    for each in response.choices:
        jsonschema.validate(json.loads(each.message.content), Order.model_json_schema())


def test_json_mode(server, tokenizer):
    bias = dict.fromkeys(tokenizer.convert_tokens_to_ids(['"', "}"]), 6)
    response = server.chat(response_format={"type": "json_object"}, logit_bias=bias, n=4, seed=0)
    assert [type(json.loads(each.message.content)) for each in response.choices] == [dict] * 4


def test_a_window_reports_what_it_evicted_and_a_build_needs_no_tokenizer(llama_copy):
    for path in llama_copy.glob("tokenizer*"):
        path.unlink()
    with serving(build := export(llama_copy, "--random-weights"), "--window=32") as running:
        response = running.complete(random_tokens(600), temperature=0, max_tokens=5, **NO_END)
        expected = Engine(build, window=32).generate(random_tokens(600), GREEDY, max_tokens=5, ignore_eos=True).finish()
        assert response.choices[0].text == ",".join(map(str, expected.token_ids))
        assert response.usage.evicted_tokens == 604 - 32
        assert running.client.models.list().data[0].random_weights
        assert "RANDOM WEIGHTS" in running.log()
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            running.chat()
