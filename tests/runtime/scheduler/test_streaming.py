"""StreamingLLM. With one layer a key does not depend on what preceded it, so evicting equals never having seen."""

import numpy as np
import pytest
import torch
import transformers

from runtime import Engine, IngotError
from runtime.system.hardware import DRIVERS
from runtime.text.template import exchange, system_messages
from tests.conftest import EXACT, GREEDY, export, generate_ids, need_device, random_tokens
from tests.support import tiny
from tests.support.tiny import continuation, kept


def window_logits(model, tokens, window, sinks=4):
    """transformers' logits after each token, given only the tokens that are kept by then."""
    later = [kept(tokens[:end], window, sinks) for end in range(window + 1, len(tokens) + 1)]
    with torch.no_grad():
        last = model(torch.tensor(later), logits_to_keep=1).logits[:, 0]
    return np.concatenate([tiny.logits(model, tokens[:window]), last])


@pytest.mark.parametrize("backend", DRIVERS)
def test_logits_are_transformers_on_the_kept_tokens(one_layer, backend):
    """Past the model's own context of 512, and in three chunks. Then one token at a time."""
    need_device(backend)
    (model, folder), tokens = one_layer, random_tokens(600)
    engine = Engine(export(folder, *EXACT, "--backend", backend), window=72)
    expected = window_logits(model, tokens, 72)
    np.testing.assert_allclose(engine.logits(tokens), expected, rtol=0, atol=1e-4)
    sequence = engine.scheduler.new_sequence()
    engine.scheduler.prefill(sequence, tokens[:66], num_logits=0)
    decoded = [engine.scheduler.prefill(sequence, [token], num_logits=1)[0] for token in tokens[66:90]]
    np.testing.assert_allclose(decoded, expected[66:90], rtol=0, atol=1e-4)
    assert len(sequence.slots) == 72


@pytest.mark.parametrize("length", [63, 64, 65, 500])
def test_a_long_prompt_is_prefilled_and_what_it_drops_is_reported(one_layer, one_layer_build, length):
    tokens = random_tokens(length)
    engine = Engine(one_layer_build, window=64, cache_slots=64)
    reply = engine.generate(tokens, GREEDY, max_tokens=9, ignore_eos=True).finish()
    assert reply.token_ids == continuation(one_layer[0], tokens, 9, 64)
    assert reply.evicted_tokens == length + 8 - 64
    if length > 64:
        assert f"{length} tokens, and the window holds 64. It dropped {length - 64} (" in reply.notice
    else:
        assert reply.notice is None


def test_the_system_prompt_stays_with_the_sinks(one_layer, one_layer_build):
    (model, folder), messages = one_layer, [*system_messages("The quick brown fox."), *exchange("hi " * 90)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    reply = Engine(one_layer_build, window=64).chat(messages, GREEDY, max_tokens=20, ignore_eos=True).finish()
    assert tokenizer.decode(tokens[: reply.progress.sinks]).strip() == "<s>system: The quick brown fox.\nuser:"
    assert reply.token_ids == continuation(model, tokens, 20, 64, reply.progress.sinks)


def test_a_window_that_is_not_reached_changes_no_bit(llama_build):
    tokens = random_tokens(64)
    np.testing.assert_array_equal(Engine(llama_build, window=64).logits(tokens), Engine(llama_build).logits(tokens))


@pytest.mark.parametrize(("back", "prefilled"), [(0, 3), (2, 3), (3, 69), (60, 12)])
def test_reuse_after_an_eviction_changes_no_token(llama_build, calls, back, prefilled):
    """Going back further than a token would leave a short window, so all but that prompt's sinks is recomputed."""
    engine, prompt = Engine(llama_build, window=32), random_tokens(50)
    prompt += generate_ids(engine, prompt)
    prompt = prompt[: len(prompt) - back] + [7] * (2 if not back else 3) + [8] * 3 * (back > 2)
    calls.clear()
    reused = generate_ids(engine, prompt)
    assert calls[0] == prefilled
    assert reused == generate_ids(Engine(llama_build, window=32), prompt)


def test_a_model_with_a_shorter_window_of_its_own_keeps_to_that(checkpoint):
    """Two layers with a window of 8 see 15 tokens. transformers gets only those, as its far angles are too coarse."""
    folder, tokens = checkpoint("mistral"), random_tokens(600)
    build = export(folder, *EXACT)
    actual = Engine(build, window=64).logits(tokens)
    expected = window_logits(tiny.random_model("mistral"), tokens, 15, sinks=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_a_reply_outgrows_the_context_only_if_asked(llama_build):
    engine = Engine(llama_build, window=16, cache_slots=16)
    assert len(generate_ids(engine, random_tokens(600), count=None)) == 512
    assert len(generate_ids(engine, [5], count=700)) == 700


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 7}, "is 7, but must be from 8 to 512"),
        ({"window": 513}, "is 513, .* 512 tokens, which is what the model holds"),
        ({"window": 65, "cache_slots": 64}, "is 65, .* 64 tokens, .*cache_slots"),
        ({"window": "all"}, "is 'all'"),
        ({"window": 16}, r"system prompt takes \d+ tokens, but a window of 16 can keep 12"),
    ],
)
def test_bad_windows(llama_build, options, cause):
    with pytest.raises(IngotError, match=cause):
        Engine(llama_build, **options).check_chat(system_messages("Be as brief as you can."))


def test_a_huge_system_prompt_is_refused_on_its_start(llama_build):
    with pytest.raises(IngotError, match=r"takes over \d{5,6} tokens, but a window of 64 can keep 48"):
        Engine(llama_build, window=64).check_chat(system_messages("Be brief. " * 400_000))
