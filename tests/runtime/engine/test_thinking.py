"""A chat with a thinking model: what later turns keep of a thought, and what a long one may evict."""

import pytest

from runtime import Engine, Speculation, Thinking
from runtime.engine.conversation import Conversation
from runtime.text.template import exchange
from tests.conftest import ANSWER, GREEDY, THOUGHT, export
from tests.support.acting import Actor, dressed_as

# A reply with a thought and one without, as each family writes them.
REPLIES = {
    "qwen3": ("<think>\nHm.\n</think>\n\nYes.", "Yes."),
    "qwen3.5": ("Hm.\n</think>\n\nYes.", "Yes."),
    "gemma4": ("<|channel>thought\nHm.\n<channel|>Yes.", "Yes."),
    "ministral": ("[THINK]Hm.[/THINK]Yes.", "Yes."),
    "smollm3": ("<think>\nHm.\n</think>\nYes.", "Yes."),
    "gpt-oss": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        "<|channel|>final<|message|>Yes.",
    ),
}


@pytest.mark.parametrize("family", REPLIES)
def test_later_turns_are_what_transformers_makes_of_the_chat(roomy, tmp_path, monkeypatch, family):
    """Two of the templates keep a thought, and the others drop it. One reply is stopped before it has begun."""
    folder, tokenizer = dressed_as(family, roomy, tmp_path)
    engine = Engine(export(folder))
    actor, chat, messages = Actor(engine, monkeypatch), Conversation(engine), []
    for number, enabled in enumerate([True, False, True, True, False]):
        actor.will_say(REPLIES[family][not enabled])
        messages += exchange(f"Question {number}")
        reply = chat.say(messages[-1]["content"], thinking=Thinking(enabled=enabled))
        variables = Thinking(enabled=enabled).template_variables
        assert actor.prompts == [
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
        ]
        if number == 2 and family != "ministral":  # Its template refuses an empty reply.
            messages.append({"role": "assistant", "content": ""})
            continue
        assert (reply.finish().reasoning_content, reply.text) == ("Hm." * enabled, "Yes.")
        messages.append(
            {
                "role": "assistant",
                "content": REPLIES[family][not enabled] if family in ("ministral", "smollm3") else "Yes.",
            }
        )


@pytest.fixture(scope="module")
def qwen(roomy, tmp_path_factory):
    return export(dressed_as("qwen3", roomy, tmp_path_factory.mktemp("qwen"))[0])


def held_text(chat):
    tokens, sinks = list(chat.sequence.tokens), chat.sequence.sinks
    return chat.engine.prompts.tokenizer.decode(tokens[:sinks] + tokens[sinks + chat.sequence.evicted :])


def test_no_thought_evicts_its_question_and_few_turns_are_prefilled_afresh(qwen, monkeypatch):
    engine = Engine(qwen, window=400)
    actor, chat, prefilled = Actor(engine, monkeypatch), Conversation(engine, "Be brief."), []
    for number in range(20):
        thought = "z" * (500 if number % 7 == 0 else 5)
        actor.will_say(f"<think>{thought}</think>Yes.")
        reply = chat.say(f"Question {number}?").finish()
        assert (reply.reasoning_content, reply.text, reply.notice) == (thought, "Yes.", None)
        assert all(each in held_text(chat) for each in ("Be brief.", f"Question {number}?", "Yes."))
        kept = chat.kept()
        assert (kept[-2:], sorted(kept), len(kept)) == ([1, 1], kept, 2 * number + 2)
        assert [f"Question {each}?" in actor.prompts[0] for each in range(number + 1)] == [
            bool(each) for each in kept[::2]
        ]
        prefilled.append(reply.progress.prefilled)
    assert 0 < sum(each > 60 for each in prefilled[1:]) <= 4
    actor.will_say("No.", "No.")
    assert chat.say("Edited", turn=kept.index(1) // 2).finish().text == "No."
    assert chat.kept().count(1) > 2  # Turns that had been left out are back.
    assert chat.say("Edited", turn=1).finish().text == "No."
    assert "Question 0?" in actor.prompts[1]


def test_beside_a_message_that_nearly_fills_the_window_a_thought_is_cut_short(qwen, monkeypatch):
    engine = Engine(qwen, window=200)
    actor, chat = Actor(engine, monkeypatch), Conversation(engine)
    actor.will_say(f"<think>{'z' * 500}</think>Yes.")
    reply = chat.say("y" * 150).finish()
    assert (reply.text, chat.kept()) == ("Yes.", [1, 1])
    assert f"a thought of {reply.reasoning_tokens} tokens" in reply.notice


def test_an_answer_may_mention_the_marks(qwen, monkeypatch):
    engine = Engine(qwen)
    Actor(engine, monkeypatch).will_say("<think>Hm.</think>I write <think>, then </think>.")
    assert engine.chat(exchange("How?")).finish().text == "I write <think>, then </think>."


def test_the_python_api(thinker_build):
    engine, hi = Engine(thinker_build, window=16), exchange("a")
    reply = engine.chat(hi, GREEDY, stop="me")
    assert ("".join(reply), reply.reasoning_content, reply.reasoning_tokens) == (ANSWER, THOUGHT, 3)
    assert engine.generate(":", GREEDY).finish().text.startswith("<think>")
    off = engine.chat(hi, chat_template_kwargs={"enable_thinking": False})
    assert (
        off.prompt_tokens == engine.chat(hi, thinking=Thinking(effort="none")).prompt_tokens == reply.prompt_tokens + 2
    )
    assert engine.chat(exchange("a", "Yes"), GREEDY, continue_final_message=True).finish().text == "!!"


def test_a_budget_gives_the_same_reply_with_speculation(thinker_build):
    messages = exchange(f"<think>{THOUGHT}", f"<think>{THOUGHT}</think>", "Again")  # So the whole thought is drafted.
    engine = Engine(thinker_build, speculation=Speculation(method="ngram", total_token=6))
    reply = engine.chat(messages, GREEDY, thinking=Thinking(budget=2)).finish()
    assert (reply.reasoning_content, reply.text, any(reply.drafted)) == (THOUGHT.removesuffix("see"), ANSWER, True)
