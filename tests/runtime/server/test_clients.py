"""The Responses, Messages and Ollama APIs through their official clients, on Qwen 3's template."""

import asyncio
import json
import time

import agents
import anthropic
import ollama
import openai
import pydantic
import pytest

from runtime import IngotError
from runtime.executor.step import Step
from tests.support.acting import acting, dressed_as
from tests.support.serving import HI

KEY = "open-sesame"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": CITY}
CLAUDES_TOOL = {"name": "weather", "description": "Tells it.", "input_schema": CITY}


def thinking(thought):
    return f"<think>\n{thought}\n</think>\n\n"


def calling(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


LOOP = thinking("Ask.") + f"Wait.\n{calling(city='Oslo')}\n{calling(city='Rome')}", thinking("Got it.") + "Cold."


class Forecast(pydantic.BaseModel):
    degrees: int


@pytest.fixture(scope="module")
def model(roomy, tmp_path_factory):
    folder, tokenizer = dressed_as("qwen3", roomy, tmp_path_factory.mktemp("clients"))
    with acting(folder, key=KEY) as api:
        api.tokenizer = tokenizer
        yield api


def assert_the_loop_went_through_the_template(model, system=()):
    calls = [{"function": {"name": "weather", "arguments": {"city": each}}} for each in ("Oslo", "Rome")]
    turn = {"role": "assistant", "content": "Wait.", "reasoning_content": "Ask.", "tool_calls": calls}
    messages = [*system, *HI, turn, *({"role": "tool", "content": f"Snow in {each}."} for each in ("Oslo", "Rome"))]
    expected = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    first, second = model.actor.prompts
    assert second.startswith(first + LOOP[0])
    assert second.endswith(expected[expected.index("<|im_start|>user") :])
    assert model.actor.refused == []


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk(model, kind, is_streamed):
    @agents.function_tool
    def weather(city: str) -> str:
        """Tells it."""
        return f"Snow in {city}."

    async def run():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{model.url}/v1", api_key=KEY, http_client=direct) as client:
            agent = agents.Agent(
                "Forecaster", instructions="Be brief.", tools=[weather], model=kind(model.model, client)
            )
            settings = agents.RunConfig(tracing_disabled=True)
            if not is_streamed:
                return await agents.Runner.run(agent, "hi", run_config=settings)
            result = agents.Runner.run_streamed(agent, "hi", run_config=settings)
            async for _ in result.stream_events():
                pass
            return result

    model.actor.will_say(*LOOP)
    result = asyncio.run(run())
    first, second = (each.usage for each in result.raw_responses)
    assert result.final_output == "Cold."
    if kind is agents.OpenAIResponsesModel:  # The other keeps thoughts to itself, and asks for no usage in a stream.
        assert_the_loop_went_through_the_template(model)
        assert second.input_tokens_details.cached_tokens >= first.input_tokens + first.output_tokens - 1
        assert first.output_tokens_details.reasoning_tokens > 0


def test_a_response_is_the_same_whole_and_streamed(model):
    options = {"model": model.model, "input": "hi", "tools": [{"type": "function", **FUNCTION, "strict": False}]}
    model.actor.will_say(LOOP[0], LOOP[0], LOOP[0])
    whole = model.client.responses.create(**options, reasoning={"summary": "auto"})
    thought, _, *calls = whole.output
    assert (thought.content[0].text, thought.summary[0].text, whole.output_text) == ("Ask.", "Ask.", "Wait.")
    assert [(each.name, json.loads(each.arguments)["city"]) for each in calls] == [
        ("weather", "Oslo"),
        ("weather", "Rome"),
    ]
    with model.client.responses.stream(**options, reasoning={"summary": "auto"}) as stream:
        events = list(stream)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.item.type for each in events if each.type == "response.output_item.done"] == [
        each.type for each in whole.output
    ]
    for kind, said in [("reasoning_text", "Ask."), ("reasoning_summary_text", "Ask."), ("output_text", "Wait.")]:
        assert "".join(each.delta for each in events if each.type == f"response.{kind}.delta") == said
    assert events[-1].response.usage.output_tokens == whole.usage.output_tokens
    cut = model.client.responses.create(**options, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.output[0].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )


def test_json_output_in_every_dialect(model):
    model.actor.will_say(*[thinking("Hm.") + 'Well: {"degrees": 3}'] * 3)
    claudes = model.claude.messages.parse(model=model.model, messages=HI, max_tokens=99, output_format=Forecast)
    ollamas = model.ollama.chat(model.model, HI, format=Forecast.model_json_schema())
    openais = model.client.responses.parse(model=model.model, input="hi", text_format=Forecast)
    assert (
        claudes.parsed_output
        == Forecast.model_validate_json(ollamas.message.content)
        == openais.output_parsed
        == Forecast(degrees=3)
    )
    assert claudes.content[0].thinking == ollamas.message.thinking == openais.output[0].content[0].text == "Hm."


def test_what_codex_sends(model):
    """The fields are those of Codex CLI 0.177."""

    def said(role, text):
        return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}

    patch = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    group = {
        "type": "namespace",
        "name": "goals",
        "description": "",
        "tools": [{"type": "function", "strict": False, **FUNCTION}],
    }
    body = {
        "input": [said("developer", "One."), said("developer", "Two."), said("user", "<cwd>"), said("user", "hi")],
        "tools": [patch, group, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": "1"},
    }
    model.actor.will_say(
        thinking("Do.") + calling("goals__weather", city="Oslo") + "\n" + calling("apply_patch", input="+a\n"), "Done."
    )
    first = model.post("responses", **body).json()
    _, call, custom = first["output"]
    assert (call["name"], call["namespace"], custom["type"], custom["input"]) == (
        "weather",
        "goals",
        "custom_tool_call",
        "+a\n",
    )
    picture = [{"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": f"{each['type']}_output", "call_id": each["call_id"], "output": picture} for each in (call, custom)
    ]
    second = model.post("responses", **body | {"input": body["input"] + first["output"] + results}).json()
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1
    assert model.actor.prompts[1].startswith("<|im_start|>system\nOne.\n\nTwo.")
    assert "reads only text" in model.actor.prompts[1]


def test_what_vercels_sdk_sends_back(model):
    """It refers to stored items by default, and with `store` off it keeps only a thought's encrypted content."""
    model.actor.will_say(LOOP[0], "Cold.", "Cold.")
    thought, text, call, _ = model.post(
        "responses", input=HI, tools=[{"type": "function", **FUNCTION}], include=["reasoning.encrypted_content"]
    ).json()["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Snow."}
    references = [{"type": "item_reference", "id": each["id"]} for each in (thought, text)]
    for items in (
        references,
        [{"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}],
    ):
        assert model.post("responses", input=[*HI, *items, call, result]).json()["status"] == "completed"
    assert ["<think>\nAsk.\n</think>" in each for each in model.actor.prompts] == [False, False, True]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"tools": [{"type": "file_search"}]}, "tools[0]"),
    ],
)
def test_what_needs_stored_state_is_refused_by_name(model, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        model.client.responses.create(**{"model": model.model, "input": "hi"} | fields)
    assert raised.value.param == param
    assert param in raised.value.message


@pytest.mark.parametrize("is_streamed", [False, True])
def test_anthropics_client(model, is_streamed):
    def create(messages):
        options = {"model": model.model, "messages": messages, "system": "Be brief.", "tools": [CLAUDES_TOOL]}
        count = model.claude.messages.count_tokens(**options).input_tokens
        options |= {"max_tokens": 999, "metadata": {"user_id": str(is_streamed)}}
        if is_streamed:
            with model.claude.messages.stream(**options) as stream:
                message = stream.get_final_message()
        else:
            message = model.claude.messages.create(**options)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
        return message

    model.actor.will_say(*LOOP)
    first = create(HI)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Ask.", "Wait.", "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": each.id, "content": f"Snow in {each.input['city']}."} for each in calls
    ]
    second = create([*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}])
    assert (second.content[1].text, second.stop_reason) == ("Cold.", "end_turn")
    assert_the_loop_went_through_the_template(model)
    assert first.usage.cache_read_input_tokens == 0
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.output_tokens - 1


def test_a_message_is_continued_by_default_and_says_what_stopped_it(model):
    model.actor.will_say(" cold. END", "Yes.", thinking("x" * 50) + "Yes.")
    options = {"model": model.model, "max_tokens": 99}
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    message = model.claude.messages.create(messages=messages, stop_sequences=["END"], **options)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" cold. ", "stop_sequence", "END")
    model.claude.messages.create(messages=HI, thinking={"type": "disabled"}, **options)
    assert [each[-15:] for each in model.actor.prompts] == ["</think>\n\nIt is", "nk>\n\n</think>\n\n"]
    message = model.claude.messages.create(messages=HI, thinking={"type": "enabled", "budget_tokens": 5}, **options)
    assert (message.usage.output_tokens_details.thinking_tokens, message.content[1].text) == (5, "Yes.")


def test_what_claude_code_sends(model):
    """The fields are those of Claude Code 2.1."""

    def ask(note, *more):
        kept = {"cache_control": {"type": "ephemeral"}}
        body = {
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: {note};"},
                {"type": "text", "text": "Act.", **kept},
            ],
            "messages": [
                *HI,
                {"role": "system", "content": [{"type": "text", "text": "# Environment", **kept}]},
                *more,
            ],
            "tools": [CLAUDES_TOOL, {**CLAUDES_TOOL, "name": "Later", "defer_loading": True}],
            "metadata": {"user_id": '{"session_id":"1"}'},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }
        return model.post("messages?beta=true", **body).json()

    model.actor.will_say(thinking("Ask.") + calling(city="Oslo"), "Cold.", "Cold.")
    first = ask("cch=1")
    turn, result = (
        {"role": "assistant", "content": first["content"]},
        {"type": "tool_result", "tool_use_id": first["content"][1]["id"]},
    )
    second = ask("cch=2", turn, {"role": "user", "content": [result | {"content": "Snow."}]})
    assert second["usage"]["cache_read_input_tokens"] >= first["usage"]["input_tokens"]
    ask(
        "cch=3",
        turn,
        {"role": "user", "content": [result | {"content": [{"type": "tool_reference", "tool_name": "Later"}]}]},
    )
    assert ['"name": "Later"' in each for each in model.actor.prompts] == [False, False, True]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_ollamas_client(model, is_streamed):
    def weather(city: str) -> str:
        """Tells it."""
        return f"Snow in {city}."

    def chat(messages):
        reply = model.ollama.chat(
            f"{model.model}:latest", messages, tools=[weather], stream=is_streamed, options={"num_ctx": 9}
        )
        parts = list(reply) if is_streamed else [reply]
        assert [each.done for each in parts] == [False] * (len(parts) - 1) + [True]
        assert (parts[-1].done_reason, parts[-1].eval_count > 0, parts[-1].eval_duration > 0) == ("stop", True, True)
        texts = {name: "".join(each.message.get(name) or "" for each in parts) for name in ("content", "thinking")}
        return {
            "role": "assistant",
            **texts,
            "tool_calls": [call for each in parts for call in each.message.tool_calls or ()],
        }

    model.actor.will_say(*LOOP)
    turn = chat(HI)
    results = [
        {"role": "tool", "tool_name": "weather", "content": weather(**each.function.arguments)}
        for each in turn["tool_calls"]
    ]
    assert chat([*HI, turn, *results]) == {
        "role": "assistant",
        "content": "Cold.",
        "thinking": "Got it.",
        "tool_calls": [],
    }
    assert_the_loop_went_through_the_template(model)


def test_ollamas_generate_and_a_suffix(model):
    model.actor.will_say(thinking("Hm.") + "Yes.", "No.", "a + b<|fim_pad|>more", "a + b<|fim_pad|>more", "{}")
    reply = model.ollama.generate(model.model, "hi", system="Be brief.", options={"seed": -1, "num_predict": -1})
    assert (reply.thinking, reply.response) == ("Hm.", "Yes.")
    assert (
        "".join(each.response for each in model.ollama.generate(model.model, "hi", think=False, stream=True)) == "No."
    )
    assert model.ollama.generate(model.model, "return ", suffix="\n").response == "a + b"
    assert model.complete("return ", suffix="\n").choices[0].text == "a + b"
    assert model.ollama.generate(model.model, "raw", raw=True, format="json").response == "{}"
    assert model.actor.prompts[2:] == ["<s><|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|>"] * 2 + ["<s>raw"]
    assert model.ollama.generate(model.model).done_reason == "load"


def test_ollamas_listings(model):
    assert (
        [each.model for each in model.ollama.list().models]
        == [each.model for each in model.ollama.ps().models]
        == ["qwen3"]
    )
    shown = model.ollama.show("qwen3")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert model.http.get("/api/version").json() == {"version": "0.15.0"}
    assert model.http.head("/").status_code == 200


def test_tokenize_and_detokenize(model):
    def post(route, **body):
        return model.http.post(route, json=body).json()

    text = "The quick 🦙<think>" * 2000  # It is longer than the context.
    tokens = post("/tokenize", content=text)["tokens"]
    assert tokens == model.tokenizer.encode(text, add_special_tokens=False)
    assert post("/detokenize", tokens=tokens) == {"content": text, "prompt": text}
    assert post("/tokenize", prompt="a") == {"tokens": model.tokenizer.encode("a"), "count": 2, "max_model_len": 4096}
    assert [each["piece"] for each in post("/tokenize", content="a鬱", with_pieces=True)["tokens"]] == [
        "a",
        [233],
        [172],
        [177],
    ]
    expected = model.tokenizer.apply_chat_template(HI, add_generation_prompt=True, enable_thinking=False).input_ids
    assert post("/tokenize", messages=HI, reasoning_effort="none")["tokens"] == expected
    assert post("/tokenize", content="")["tokens"] == []
    assert "not a token id" in post("/detokenize", tokens=[400])["error"]["message"]


def test_each_dialect_has_its_own_key_and_errors(model):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        model.claude.with_options(api_key="open").messages.create(model=model.model, messages=HI, max_tokens=1)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        model.claude.messages.create(
            model=model.model, messages=[{"role": "user", "content": "z" * 5000}], max_tokens=1
        )
    with pytest.raises(anthropic.BadRequestError, match="only text"):
        model.claude.messages.create(
            model=model.model, messages=[{"role": "user", "content": [{"type": "image"}]}], max_tokens=1
        )
    with pytest.raises(ollama.ResponseError, match=r"^The API key") as raised:
        ollama.Client(model.url, trust_env=False).list()
    assert raised.value.status_code == 401
    with pytest.raises(ollama.ResponseError, match=r"^There is no model 'other'") as raised:
        list(model.ollama.chat("other", HI, stream=True))
    assert raised.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="not an embedding model"):
        model.ollama.embed(model.model, "hi")


def test_a_cache_scope_is_the_same_in_every_dialect(model):
    messages = [{"role": "user", "content": "A question of scope. " * 9}]
    model.actor.will_say(*"aaaa")

    def claudes(user):
        options = {"model": model.model, "messages": messages, "max_tokens": 1, "metadata": {"user_id": user}}
        return model.claude.messages.create(**options).usage.cache_read_input_tokens

    length = model.chat(messages, user="one", max_tokens=1).usage.prompt_tokens
    assert [claudes("one"), claudes("two")] == [length - 1, 0]
    assert (
        model.post("responses", input=messages, user="two").json()["usage"]["input_tokens_details"]["cached_tokens"]
        == length - 1
    )


def streamed_texts(model):
    """Return a function for each dialect that streams an answer through its client."""

    def openais():
        with model.client.responses.stream(model=model.model, input="hi") as stream:
            return stream.get_final_response().output_text

    def claudes():
        with model.claude.messages.stream(model=model.model, messages=HI, max_tokens=99) as stream:
            return stream.get_final_text()

    return (
        openais,
        claudes,
        lambda: "".join(each.message.content for each in model.ollama.chat(model.model, HI, stream=True)),
    )


def test_each_client_passes_over_what_keeps_a_stream_alive(model, monkeypatch):
    call = Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *arguments: time.sleep(0.02) or call(*arguments))
    monkeypatch.setattr("runtime.server.engine_loop.MAX_SILENCE_SECONDS", 0.005)
    model.actor.will_say(*[thinking("Hm.") + "Yes."] * 4)
    assert [each() for each in streamed_texts(model)] == ["Yes."] * 3
    assert "event: ping" in model.post("messages", messages=HI, stream=True).text


def test_an_error_in_mid_stream_reaches_each_client(model, monkeypatch):
    def fail(*_):
        raise IngotError("It broke.")

    monkeypatch.setattr(Step, "__call__", fail)
    model.actor.will_say(*"aaa")
    *_, last = model.client.responses.create(model=model.model, input="hi", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "It broke.")
    for ask, kind in zip(streamed_texts(model)[1:], (anthropic.APIStatusError, ollama.ResponseError), strict=True):
        with pytest.raises(kind, match="It broke"):
            ask()
