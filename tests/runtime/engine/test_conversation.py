"""A chat that keeps its place in the cache."""

import shutil
from dataclasses import replace

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from aot.catalog import read_rows
from runtime import Engine, IngotError
from runtime.engine.conversation import Conversation
from runtime.engine.prompts import Prompts
from runtime.text.template import exchange, system_messages
from tests.conftest import GREEDY, PARROT_SCRIPT, PARROT_TEXT, export, shared
from tests.support import tiny

FOLLOW_UP = "\nuser: {}\nassistant:"  # In the tiny checkpoints' template.


def say(conversation, message, **options):
    return conversation.say(message, GREEDY, **options).finish()


@pytest.mark.parametrize("tokenizer", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
@pytest.mark.parametrize(
    "name", ["ours", "llama-3.1-instruct", "mistral-7b-instruct-v0.1", "mistral-nemo-instruct-2407", "zephyr"]
)
def test_turn_by_turn_gives_the_ids_that_transformers_does(llama_build, tmp_path, name, tokenizer):
    path = f"data/chat-templates/{name}.jinja"
    template = read_rows()["llama2_7b"].chat_template if name == "ours" else shared(path).read_text(encoding="utf-8")
    manifest, tokenizer = Engine(llama_build).manifest, tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompts = Prompts.of_build(tmp_path, replace(manifest, text=replace(manifest.text, chat_template=template)))
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    expected = reference.apply_chat_template(
        exchange("a b", "bc é.\n  a", "你好 🦙"), chat_template=template, add_generation_prompt=True
    )
    assert (
        prompts.chat(exchange("a b")) + prompts.assistant_turn("bc é.\n  a") + prompts.follow_up("你好 🦙")
        == expected.input_ids
    )


def test_each_turn_prefills_only_its_own_tokens_and_none_hits_a_wall(parrot, parrot_build, calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(parrot)
    conversation = Conversation(Engine(parrot_build, window=64))
    say(conversation, "hi")
    for number in range(40):
        calls.clear()
        reply = say(conversation, f"turn {number}")
        new = tokenizer.encode(FOLLOW_UP.format(f"turn {number}"), add_special_tokens=False)
        assert (reply.text, calls) == (PARROT_TEXT, [len(new)] + [1] * len(PARROT_SCRIPT))
    assert reply.evicted_tokens == reply.prompt_tokens + reply.steps - 64 > 512
    assert conversation.kept()[:-6] == [0] * 76
    assert conversation.kept()[-3:] == [1, 1, 1]


def test_a_stop_string_is_not_left_in_the_history(parrot_build):
    conversation = Conversation(Engine(parrot_build))
    say(conversation, "hi", stop="<END>")
    say(conversation, "again", max_tokens=1)
    read = conversation.engine.prompts.tokenizer.decode(conversation.sequence.tokens)
    assert read == "user: hi\nassistant: abc" + FOLLOW_UP.format("again")


def test_going_back_prefills_little_and_reopening_prefills_one_window(parrot_build, calls):
    engine = Engine(parrot_build, window=128)
    conversation = Conversation(engine, turns=[("hi", "there")] * 200)
    for turn, read in [(None, [4, 124]), (200, [1]), (100, [124])]:  # Reopened, retried, and edited far back.
        calls.clear()
        say(conversation, "again", turn=turn)
        assert calls == read + [1] * len(PARROT_SCRIPT)
    assert conversation.turns == [("hi", "there")] * 100 + [("again", PARROT_TEXT)]


def test_a_long_message_that_was_stopped_is_not_prefilled_to_its_end(parrot_build, calls):
    conversation = Conversation(Engine(parrot_build, window=64))
    pieces = conversation.say("x" * 5000).pieces()
    next(pieces), next(pieces)
    calls.clear()
    assert say(conversation, "hi").text == PARROT_TEXT
    assert calls[0] <= 64


def test_with_streaming_off_overflow_gives_both_sizes_and_loses_nothing(parrot_build):
    conversation = Conversation(Engine(parrot_build))
    say(conversation, "one"), say(conversation, "two")
    with pytest.raises(IngotError, match=r"has 6\d\d tokens, but the model holds 512.*window="):
        conversation.say("x" * 600, turn=1)
    say(conversation, "three")
    assert conversation.turns == [(each, PARROT_TEXT) for each in ("one", "two", "three")]


def test_a_template_that_forgets_replies_is_refused(parrot, parrot_build, tmp_path):
    folder = shutil.copytree(parrot, tmp_path / "copy")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}:")
    conversation = Conversation(Engine(export(folder)))
    assert say(conversation, "hi").text == PARROT_TEXT
    with pytest.raises(IngotError, match="leaves out earlier replies"):
        conversation.say("again")


moves = st.tuples(
    st.integers(0, 2),  # Which of three chats, in a cache with room for about one.
    st.sampled_from(["say", "say", "say", "edit", "abandon", "reopen", "system"]),
    st.sampled_from(["hi", "the lazy dog 🦙", "x y" * 30, "z" * 300]),
    st.integers(1, 40),
)


@settings(max_examples=25)
@given(st.lists(moves, min_size=6, max_size=14))
def test_every_reply_is_what_transformers_gives_on_the_tokens_kept(one_layer, one_layer_build, script):
    engine = Engine(one_layer_build, window=48, cache_slots=48)
    chats = [Conversation(engine) for _ in range(3)]
    for number, move, message, size in script:
        chat = chats[number]
        if move == "reopen":
            chat = chats[number] = Conversation(engine, chat.system, chat.turns)
        if move == "system":
            chat.system = "fox " * (size % 4)
        turn = size % len(chat.turns) if move == "edit" and chat.turns else None
        reply = chat.say(message, GREEDY, turn=turn, max_tokens=size, ignore_eos=True)
        if move == "abandon":
            next(reply.pieces())
            continue
        reply.finish()
        tokens, sinks = list(chat.sequence.tokens), reply.progress.sinks
        first = engine.prompts.chat([*system_messages(chat.system), *exchange(chat.turns[0][0])])
        assert tokens[: len(first)] == first
        assert min(len(tokens), 24) <= reply.progress.held <= 48
        held = tokens[:sinks] + tokens[sinks + reply.evicted_tokens :]
        assert reply.token_ids[-1] == tiny.next_logits(one_layer[0], held).argmax()
