"""The Python API, on compiled builds."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from runtime import Engine, IngotError, Sampling
from runtime.step import Step
from tests import tiny
from tests.conftest import PARROT_SCRIPT, PARROT_TEXT, export, random_tokens, run

GREEDY = Sampling(temperature=0)
HI = [{"role": "user", "content": "hi"}]


def draw(engine, prompt, sampling=GREEDY, count=20):
    return engine.generate(prompt, sampling, max_tokens=count, ignore_eos=True).finish().token_ids


@pytest.fixture
def calls(monkeypatch):
    """How many tokens each call of the step read."""
    sizes, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda step, batch: sizes.append(len(batch.table)) or call(step, batch))
    return sizes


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


def test_stop_tokens_come_from_the_generation_config_too(parrot, tmp_path):
    folder = shutil.copytree(parrot, tmp_path / "copy")
    token = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("ND>d")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[399, token])
    engine = Engine(export(folder))
    assert engine.chat(HI, GREEDY).finish().text == "abc<E"
    assert engine.chat(HI, GREEDY, max_tokens=3, ignore_eos=True).finish().text == "abc<END>d"


def test_a_seed_fixes_the_reply(llama_build):
    engine = Engine(llama_build)
    first, again, other = (draw(engine, [5, 6], Sampling(temperature=1, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_long_prompt_is_read_in_chunks(llama_build, calls):
    draw(Engine(llama_build), random_tokens(300), count=3)
    assert calls == [256, 44, 1, 1]


def test_the_next_turn_reads_only_what_is_new(llama_build, calls):
    engine, prompt = Engine(llama_build), random_tokens(30)
    prompt += [*draw(engine, prompt), 7, 8]
    calls.clear()
    reused = draw(engine, prompt)
    assert calls[0] == 3
    assert reused == draw(Engine(llama_build), prompt)


def test_threads_share_an_engine(llama_build):
    engine, prompts = Engine(llama_build), [[9] * 10 + random_tokens(10, seed) for seed in range(8)]
    alone = [draw(Engine(llama_build), prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: draw(engine, prompt), prompts)) == alone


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
            draw(engine, prompt)
    assert draw(engine, prompt) == draw(Engine(llama_build), prompt)


@pytest.mark.parametrize(("length", "new"), [(60, 5), (63, 2), (64, 1)])
def test_a_reply_ends_when_the_context_is_full(llama_build, length, new):
    reply = Engine(llama_build, cache_slots=64).generate(random_tokens(length), ignore_eos=True).finish()
    assert (len(reply.token_ids), reply.finish_reason) == (new, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([3] * 65, {}, "65 tokens, but the cache holds 64.*--cache-slots"),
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


@pytest.fixture
def build_copy(llama_build, tmp_path):
    return shutil.copytree(llama_build, tmp_path / "möved build")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99}, "format 99"),
        ({"cpu_features": ["teleport"]}, "lacks teleport"),
        ({"machine": "riscv64"}, "lacks riscv64"),
        ({"shape": None}, "damaged"),
    ],
)
def test_a_foreign_manifest_is_refused(build_copy, change, cause):
    tiny.edit_json(build_copy / "manifest.json", **change)
    with pytest.raises(IngotError, match=cause):
        Engine(build_copy)


@pytest.mark.parametrize("name", ["model.vmfb", "weights.irpa", "tokenizer.json", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-10], lambda data: bytes(len(data))], ids=["cut", "zeroed"])
def test_a_damaged_build_is_refused(build_copy, name, damage):
    (build_copy / name).write_bytes(damage((build_copy / name).read_bytes()))
    with pytest.raises(IngotError, match=r"xport the model again"):
        Engine(build_copy)


def test_a_copied_build_runs_without_torch_or_the_compiler(build_copy):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "iree.compiler", "iree.turbine", "aot", "gradio"]))
from runtime import Engine, Sampling
print(Engine(sys.argv[1], threads=1).chat({HI}, Sampling(temperature=0), max_tokens=8).finish().token_ids)
"""
    result = run([sys.executable, "-c", script, build_copy])
    assert result.stderr == ""
    assert json.loads(result.stdout) == Engine(build_copy).chat(HI, GREEDY, max_tokens=8).finish().token_ids
