"""A model's own sampling settings apply wherever the caller names none."""

import json
import shutil

import pytest
import transformers

from aot.checkpoint.generation_config import read_sampling
from runtime import Engine, IngotError, Sampling
from runtime.scheduler.sampling import UNFILTERED
from tests.conftest import INGOT, export, run
from tests.support import tiny
from tests.support.serving import HI, serving

RECOMMENDED = {"temperature": 0.4, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("recommending") / "model")
    transformers.GenerationConfig(do_sample=True, **RECOMMENDED).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def reply_with(llama_build):
    """The text that the same weights give with exactly these settings."""
    engine = Engine(llama_build)
    return lambda **settings: (
        engine.chat(HI, Sampling(**UNFILTERED.named | settings, seed=1), max_tokens=30, ignore_eos=True).finish().text
    )


def test_every_front_end_follows_the_checkpoint(model, reply_with, chats):
    build, expected, warmer = export(model), reply_with(**RECOMMENDED), reply_with(**RECOMMENDED | {"temperature": 2})
    assert len({expected, warmer, reply_with(), reply_with(temperature=0.7, top_p=0.95)}) == 4
    assert Engine(build).chat(HI, Sampling(seed=1), max_tokens=30, ignore_eos=True).finish().text == expected
    printed = run([*INGOT, "generate", build, "hi", "--seed=1", "--max-tokens=30", "--ignore-eos", "--json"], input="")
    assert json.loads(printed.stdout)["text"] == expected
    told = run([*INGOT, "chat", build, "--top-p=0.5"], input="/set\n/set top_p default\n").stderr
    assert [each in told for each in ("0.4, top_k 3, top_p 0.5,", "0.4, top_k 3, top_p 0.9,")] == [True, True]
    with serving(build) as server:
        options = {"seed": 1, "max_tokens": 30, "extra_body": {"ignore_eos": True}}
        answers = [server.chat(**options | each).choices[0].message.content for each in ({}, {"temperature": 2})]
    assert answers == [expected, warmer]


def test_a_row_replaces_what_it_states(model, user_map):
    user_map.write_text(f"mine: {{hf_model_name: '{model}', sampling: {{top_k: 7}}}}")
    assert Engine(export("mine")).manifest.text.sampling == RECOMMENDED | {"top_k": 7}


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("generation_config.json", {"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ("generation_config.json", {"top_k": -1, "top_p": None, "max_length": 20}, {"top_k": 0}),
        ("config.json", {"do_sample": True, "top_p": 0.5}, {"top_p": 0.5}),
        ("config.json", {"do_sample": False, "temperature": 1.0, "top_k": 50}, {}),
    ],
)
def test_settings_as_checkpoints_state_them(tmp_path, name, fields, expected):
    (tmp_path / name).write_text(json.dumps(fields))
    assert read_sampling(tmp_path) == expected


def test_a_setting_out_of_range_is_named_with_its_file(llama_copy):
    tiny.edit_json(llama_copy / "generation_config.json", top_p=7)
    with pytest.raises(IngotError, match=r"generation_config\.json: top_p is 7"):
        read_sampling(llama_copy)
