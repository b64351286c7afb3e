"""A message that spells a special token says so in text."""

from dataclasses import replace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from runtime.engine.prompts import Prompts
from runtime.format.manifest import Manifest
from runtime.text.template import exchange
from tests.support import tiny

TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}"
    "{{ eos_token }}{% endfor %}<|turn|>assistant {# A reply may start with <think>. #}"
)
texts = st.lists(st.sampled_from(["<s>", "</s>", "<|turn|>", "<unk>", "<", "/s>", "a", " b", "é", "\n"]), max_size=6)


@pytest.fixture(scope="module", params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def prompts(llama_build, tmp_path_factory, kind):
    folder, manifest, tokenizer = tmp_path_factory.mktemp("quoting"), Manifest.load(llama_build), kind()
    tokenizer.add_special_tokens(["<|turn|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Prompts.of_build(folder, replace(manifest, text=replace(manifest.text, chat_template=TEMPLATE)))


@given(texts, texts)
def test_only_the_template_writes_special_tokens(prompts, kind, first, second):
    """Between them stands what transformers makes of the text when told to split such spellings."""
    first, second = "a" + "".join(first), "b" + "".join(second)
    plain = transformers.PreTrainedTokenizerFast(tokenizer_object=kind(), split_special_tokens=True)
    turn = prompts.tokenizer.token_to_id("<|turn|>")
    user, reply, again, start = (
        [turn, *plain.encode(each, add_special_tokens=False)]
        for each in (f"user {first}", f"assistant {second}", f"user {second}", "assistant ")
    )
    assert prompts.chat(exchange(first, second, second)) == [1, *user, 2, *reply, 2, *again, 2, *start]
    assert prompts.follow_up(second) == [2, *again, 2, *start]
    assert 2 not in prompts.assistant_turn(second)


def test_a_tag_is_a_token_only_in_the_models_own_turn(prompts):
    think = prompts.tokenizer.token_to_id("<think>")
    tokens = prompts.chat(exchange("<think>", "<think>", "a"), tools=[{"<think>": ["</s>"]}])
    assert (tokens.count(think), tokens.count(2)) == (1, 3)
    assert prompts.tokenizer.decode(tokens).count("<think>") == 3


def test_plain_text_may_still_spell_them(prompts):
    assert prompts.text("a</s>")[-1] == 2
