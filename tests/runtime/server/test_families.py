"""Thoughts and tool calls as each family writes them, on its published template."""

import json
import re

import jsonschema
import openai
import pytest

from runtime import Thinking
from tests.support.acting import acting, dressed_as
from tests.support.serving import HI

THOUGHT, ANSWER = "Is it {cold}?\n\nI wonder, é.", "It snows.\n\n  Take a <coat>."
ARGUMENTS = {"city": 'Zürich "Nord"\n{1}', "days": 3, "metric": True, "where": {"at": [1.5, None], "name": "x"}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name."},
        "days": {"type": "integer", "minimum": 1, "description": "How many."},
        "metric": {"type": "boolean", "description": "Whether so."},
        "where": {"type": "object", "description": "A place."},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "Gets.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get-time", "description": "Takes no arguments."}},
]
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
XML = (
    '<tool_call>\n<function=get>\n<parameter=city>\nZürich "Nord"\n{1}\n</parameter>\n'
    "<parameter=days>\n3\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n"
    '<parameter=where>\n{"at": [1.5, null], "name": "x"}\n</parameter>\n'
    "</function>\n</tool_call>"
)
HERMES = f'<tool_call>\n{{"name": "get", "arguments": {JSON}}}\n</tool_call>'
GEMMA = '{city:<|"|>Zürich "Nord"\n{1}<|"|>,days:3,metric:true,where:{at:[1.5,null],name:<|"|>x<|"|>}}'
TYPED = {"type": "function", "name": "get", "parameters": ARGUMENTS}
TO, FINAL = " to=functions.get", "<|channel|>final<|message|>"
# What goes before a thought and after it, what goes before an answer, and the ways to write the call.
WAYS = {
    "qwen3": ("<think>\n", "\n</think>\n\n", "", [HERMES]),
    "qwen3.5": ("", "\n</think>\n\n", "", [XML]),
    "qwen3-coder": (None, None, "", [XML, XML.replace("True", "true")]),
    "qwq": ("", "\n</think>\n\n", "", [HERMES]),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        FINAL,
        [
            f"<|channel|>commentary{TO} <|constrain|>json<|message|>{JSON}<|call|>",
            f"{TO}<|channel|>commentary json<|message|>{JSON}<|call|>",
            f"<|channel|>analysis{TO} code<|message|>{JSON}<|call|>",
        ],
    ),
    "gemma4": ("<|channel>thought\n", "\n<channel|>", "", [f"<|tool_call>call:get{GEMMA}<tool_call|><|tool_response>"]),
    "llama3": (
        None,
        None,
        "",
        [
            f'{{"name": "get", "parameters": {JSON}}}',
            f'<|python_tag|>{{"name": "get", "parameters": {JSON}}}<|eom_id|>',
            json.dumps(TYPED, ensure_ascii=False),
            json.dumps(TYPED, ensure_ascii=False, separators=(",", ":")),
            "<|python_tag|>" + json.dumps(TYPED, ensure_ascii=False, indent=4),
        ],
    ),
    "ministral": ("[THINK]", "[/THINK]", "", [f"[TOOL_CALLS]get[ARGS]{JSON}"]),
    "mistral-small": (None, None, "", [f"[TOOL_CALLS]get[CALL_ID]a1B2c3D4e[ARGS]{JSON}"]),
    "granite": ("<think>\n", "\n</think>", "", [f'<|tool_call|>[{{"name": "get", "arguments": {JSON}}}]']),
}


@pytest.fixture(scope="module", params=WAYS)
def model(request, roomy, tmp_path_factory):
    folder, tokenizer = dressed_as(request.param, roomy, tmp_path_factory.mktemp("family"))
    with acting(folder) as api:
        opening, closing, api.header, api.calls = WAYS[request.param]
        api.family, api.tokenizer, api.thinks = request.param, tokenizer, opening is not None
        api.thinking = lambda thought=THOUGHT: f"{opening}{thought}{closing}" if api.thinks else ""
        yield api


def ask(model, script, messages=HI, **options):
    """Return the thought, the content, the calls and the whole response. A stream must give the same."""
    options = {"reasoning_effort": "medium", **options}
    model.actor.will_say(script, script)
    response = model.chat(messages, **options)
    (choice,) = response.choices
    deltas = [chunk.choices[0].delta for chunk in model.chat(messages, stream=True, **options)]
    thought, content = getattr(choice.message, "reasoning_content", ""), choice.message.content or ""
    calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == thought
    assert "".join(each.content or "" for each in deltas) == content
    streamed = [call.function for each in deltas for call in each.tool_calls or ()]
    assert "".join((each.name or "") + each.arguments for each in streamed) == "".join(map("".join, calls))
    return thought, content, [(name, json.loads(arguments)) for name, arguments in calls], response


def needs_a_thought(model):
    if not model.thinks:
        pytest.skip("this family does not think")


@pytest.mark.parametrize("tools", [openai.omit, TOOLS], ids=["alone", "with tools"])
def test_a_thought_comes_apart_from_the_answer(model, tools):
    *said, response = ask(model, model.thinking() + model.header + ANSWER, tools=tools)
    assert (said, model.actor.refused) == ([THOUGHT * model.thinks, ANSWER, []], [])
    counted, written = response.usage.completion_tokens_details.reasoning_tokens, len(model.tokenizer.tokenize(THOUGHT))
    assert written * model.thinks <= counted <= (written + 1) * model.thinks  # A line break before it counts.


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_every_way_to_write_a_call(model, choice):
    for call in model.calls:
        *said, response = ask(model, model.thinking() + call, tools=TOOLS, tool_choice=choice)
        assert (said, model.actor.refused) == ([THOUGHT * model.thinks, "", [("get", ARGUMENTS)]], [])
        assert response.choices[0].finish_reason == "tool_calls"


def test_text_before_a_call(model):
    if model.family == "llama3":
        pytest.skip("its call is the whole reply")
    remark = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" if model.header else "Wait.\n"
    *said, response = ask(model, model.thinking() + remark + model.calls[0], tools=TOOLS)
    assert (said, model.actor.refused) == ([THOUGHT * model.thinks, "Wait.", [("get", ARGUMENTS)]], [])

    message = response.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow."}
    model.actor.will_say("")
    model.chat([*HI, message.model_dump(exclude_none=True), result], tools=TOOLS, max_tokens=1)
    assert re.search(
        r"(?s)Wait\..*Nord.*Snow\.", model.actor.prompts[0]
    )  # Gemma's own order would end the model's turn.


def test_arguments_are_held_to_their_schema(model):
    wrong = model.calls[0].replace("3", "0").replace("a1B2c0D4e", "a1B2c3D4e")
    model.actor.will_say(model.thinking() + wrong)
    model.chat(tools=TOOLS, reasoning_effort="low", max_tokens=len(wrong) + 60)
    assert model.actor.refused[0].lstrip().startswith("0")


def test_a_call_and_a_stop_string_in_a_thought_are_only_thought(model):
    needs_a_thought(model)
    musing = f"STOP, or {HERMES if model.header else model.calls[0].removesuffix('<|tool_response>')} maybe"
    thought, *said, _ = ask(model, model.thinking(musing) + model.header + "No. STOP here", tools=TOOLS, stop="STOP")
    assert (thought[:9], thought[-6:], said) == ("STOP, or ", " maybe", ["No. ", []])


def test_a_schema_starts_after_the_thought(model):
    schema = {"type": "object", "properties": {"days": {"enum": [3]}}, "required": ["days"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    *said, _ = ask(model, model.thinking() + model.header + '{"days": 3}', response_format=wanted)
    assert (said, model.actor.refused) == ([THOUGHT * model.thinks, '{"days": 3}', []], [])
    model.actor.will_say(model.thinking().removesuffix("\n\n") + model.header + 'Sure: {"days": 3}')
    jsonschema.validate(
        json.loads(model.chat(response_format=wanted, reasoning_effort="low").choices[0].message.content), schema
    )


def test_a_budget_ends_the_thought(model):
    needs_a_thought(model)
    script = model.thinking("x" * 99) + model.header + ANSWER
    thought, content, _, response = ask(model, script, extra_body={"thinking_token_budget": 9})
    assert (thought in ("x" * 8, "x" * 9), content) == (True, ANSWER)
    assert response.usage.completion_tokens_details.reasoning_tokens == 9
    closing = model.tokenizer.tokenize(model.thinking("@").partition("@")[2].rstrip())  # With any line break before it.
    assert response.usage.completion_tokens >= 9 + len(closing) + len(model.tokenizer.tokenize(ANSWER))


def test_no_effort_is_no_thought_with_or_without_a_switch_in_the_template(model):
    needs_a_thought(model)
    has_switch = model.family in ("qwen3", "qwen3.5", "qwq", "gemma4")
    script = ANSWER if has_switch else model.thinking() + model.header + ANSWER
    assert ask(model, script, reasoning_effort="none")[:2] == ("", ANSWER)


def test_a_thought_that_is_cut_off_is_no_answer(model):
    needs_a_thought(model)
    thought, content, _, response = ask(model, model.thinking("x" * 99), max_tokens=40)
    assert (set(thought), content, response.choices[0].finish_reason) == ({"x"}, "", "length")


@pytest.mark.parametrize(
    ("effort", "variables"), [("high", {"enable_thinking": True}), ("low", {"enable_thinking": False})]
)
def test_the_template_gets_what_transformers_gives_it(model, effort, variables):
    model.actor.will_say("")
    model.chat(reasoning_effort=effort, extra_body={"chat_template_kwargs": variables}, max_tokens=1)
    given = {"reasoning_effort": effort, "thinking": variables["enable_thinking"], **variables}
    assert model.actor.prompts == [
        model.tokenizer.apply_chat_template(HI, add_generation_prompt=True, tokenize=False, **given)
    ]


@pytest.mark.parametrize("effort", ["medium", "none"])
def test_the_second_turn_of_a_tool_loop_reuses_the_first_prompt(model, effort):
    options = {"tools": TOOLS, "reasoning_effort": effort, "user": f"loop {effort}"}
    thinking = model.thinking() * (effort != "none")
    model.actor.will_say(thinking + model.calls[0], model.header + "Cold.")
    first = model.chat(**options)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow."}
    second = model.chat([*HI, message.model_dump(exclude_none=True), result], max_tokens=1, **options)
    before, after = model.actor.prompts
    assert "Snow." in after
    assert "Nord" in after
    assert (THOUGHT in after) == (
        effort != "none" and model.family in ("qwen3", "qwen3.5", "gpt-oss", "gemma4", "ministral", "granite")
    )
    # A template may take back the marks with which it opened or closed the thought.
    lost = model.tokenizer.tokenize(before[len(before.partition("<think>\n")[0].partition("<|channel>thought")[0]) :])
    lost = [] if after.startswith(before) else lost
    assert len(lost) < 12
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - len(lost)


def test_a_last_message_is_continued_as_in_transformers(model):
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    assert ask(model, " cold.", messages, extra_body={"continue_final_message": True})[:2] == ("", " cold.")
    options = {"reasoning_effort": "medium", "enable_thinking": True, "thinking": True}
    expected = model.tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False, **options)
    assert model.actor.prompts[0] == expected


def test_a_thought_is_continued(model):
    needs_a_thought(model)
    messages = [*HI, {"role": "assistant", "content": "", "reasoning_content": "Is it"}]
    script = model.thinking("@ cold?").partition("@")[2] + model.header + "Yes."
    assert ask(model, script, messages, extra_body={"continue_final_message": True})[:2] == (" cold?", "Yes.")
    assert model.actor.prompts[0].endswith(model.thinking("Is it@").partition("@")[0])


def test_the_python_api_makes_calls_and_takes_their_results_as_the_server_does(model):
    thinking = Thinking.of_effort("medium")
    model.actor.will_say(model.thinking() + model.calls[0])
    reply = model.engine.chat(HI, tools=TOOLS, thinking=thinking)
    assert ("".join(reply), reply.reasoning_content) == ("", THOUGHT * model.thinks)
    (call,) = reply.tool_calls
    assert (reply.finish_reason, call["function"]) == ("tool_calls", {"name": "get", "arguments": ARGUMENTS})

    result = {"role": "tool", "tool_call_id": call["id"], "content": "Snow."}
    model.actor.will_say(*[model.thinking() + model.header + ANSWER] * 2)
    history = [*HI, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    reply = model.engine.chat(history, tools=TOOLS, thinking=thinking).finish()
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (ANSWER, [], "stop")
    call["function"]["arguments"] = JSON
    model.chat(history, tools=TOOLS, reasoning_effort="medium")
    assert model.actor.prompts[0] == model.actor.prompts[1]

    model.actor.will_say(model.calls[0])
    cut = model.engine.chat(
        HI, tools=TOOLS, tool_choice="get", thinking=Thinking(enabled=False), max_tokens=40
    ).finish()
    assert (cut.finish_reason, cut.tool_calls) == ("length", [])
