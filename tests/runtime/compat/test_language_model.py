"""SHARK-Studio's interface."""

import inspect
import json
import shutil
import subprocess

import iree.runtime as rt
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from aot.model import archive
from runtime import Engine, IngotError, LanguageModel
from runtime.format.manifest import Manifest
from tests.conftest import PARROT_SCRIPT, PARROT_TEXT, export, need_device, random_tokens
from tests.support import tiny


def answer(model, prompt, **options):
    return list(model.chat(prompt, **options))[-1][0]


def test_the_arguments_are_shark_studios():
    positional = [
        each for each in inspect.signature(LanguageModel).parameters.values() if each.kind != each.KEYWORD_ONLY
    ]
    assert [(each.name, each.default) for each in positional] == [
        ("model_name", inspect.Parameter.empty),
        ("hf_auth_token", None),
        ("device", None),
        ("quantization", "int4"),
        ("precision", ""),
        ("external_weights", None),
        ("use_system_prompt", True),
        ("streaming_llm", False),
    ]


def test_a_script_builds_and_chats(parrot, parrot_build, tmp_path, calls):
    folder = shutil.copytree(parrot, tmp_path / "new")
    model = LanguageModel(folder, None, "AMD Ryzen => cpu-task", "None", "fp32", "safetensors", streaming_llm=True)
    manifest = Manifest.load(model.build_folder)
    assert (manifest.quantization, manifest.precision) == ("none", "f32")
    assert [path.name for path in model.build_folder.glob("weights.*")] == ["weights.safetensors"]
    steps = list(model.chat("hi"))
    assert [text for text, _ in steps[:2]] == ["ab", "abc<E"]
    assert (len(steps), steps[-1][0]) == (len(PARROT_SCRIPT) + 1, PARROT_TEXT)
    assert min(seconds for _, seconds in steps) > 0
    held = model.session.get_seq_step()
    calls.clear()
    assert answer(model, "again") == PARROT_TEXT
    assert model.session.get_seq_step() == held + sum(calls)
    model.reset()
    assert (model.session.get_seq_step(), answer(model, "hi"), model.session.get_seq_step()) == (0, PARROT_TEXT, held)


def test_safetensors_weights_are_valid_aligned_and_the_same(checkpoint):
    """This model's small tensors leave gaps that need padding."""
    usual, other = export(checkpoint("odd")), export(checkpoint("odd"), "--external-weights=safetensors")
    tensors, irpa = load_file(other / "weights.safetensors"), (usual / "weights.irpa").read_bytes()
    assert any(name.endswith(".padding") for name in tensors)
    for name, start in archive.places(usual / "weights.irpa").items():
        assert tensors[name].tobytes() == irpa[start : start + tensors[name].nbytes]
        assert archive.places(other / "weights.safetensors")[name] % 64 == 0
    np.testing.assert_array_equal(Engine(other).logits([5, 6, 7]), Engine(usual).logits([5, 6, 7]))


def test_a_labelled_vulkan_device(parrot):
    need_device("vulkan")
    export(parrot, "--backend=vulkan")  # The model then finds it in the cache, and starts no second torch.
    model = LanguageModel(parrot, device="llvmpipe (cpu) => vulkan://0", streaming_llm=True, window=32)
    assert Manifest.load(model.build_folder).backend == "vulkan"
    assert [answer(model, "hi"), answer(model, "again"), model.session.get_seq_step()] == [PARROT_TEXT] * 2 + [32]


def test_turn_two_remembers_turn_one(one_layer, one_layer_build):
    reference, folder = one_layer
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), LanguageModel(folder, quantization="None")
    assert model.build_folder == one_layer_build
    tokens = tokenizer.encode("user: a\n b\nassistant:")
    for question in ("a\n b", "fox"):
        said = tiny.continuation(reference, tokens, 6, window=512)
        assert answer(model, question, max_tokens=6) == tokenizer.decode(said, skip_special_tokens=True)
        tokens += said + tokenizer.encode("\nuser: fox\nassistant:", add_special_tokens=False)


def test_a_history_is_prefilled_only_where_it_is_new(parrot_build, calls):
    model, plain = LanguageModel(parrot_build), LanguageModel(parrot_build)
    answer(model, [["hi", ""]]), answer(plain, "hi")
    calls.clear()
    answer(model, [["hi", PARROT_TEXT], ["again", None]]), answer(plain, "again")
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
    for wrong in ([], [["hi", "there"]], [["hi"]], [[1, 2], ["hi", ""]], None, 5):
        with pytest.raises(IngotError, match="as text, or as a history"):
            answer(model, wrong)


def test_the_system_prompt_can_be_set_or_left_out(parrot, parrot_build):
    tokenizer = transformers.AutoTokenizer.from_pretrained(parrot)
    for use, start in [(True, "system: Be brief.\n"), (False, "")]:
        model = LanguageModel(parrot_build, use_system_prompt=use, system_prompt="Be brief.")
        answer(model, "hi", max_tokens=1)
        assert model.session.get_seq_step() == len(tokenizer.encode(f"{start}user: hi\nassistant:"))


def test_a_session_follows_transformers(one_layer, one_layer_build):
    session, tokens = LanguageModel(one_layer_build, streaming_llm=True).session, random_tokens(400)

    def check(token, seen):
        assert (token.shape, token.dtype, session.get_seq_step()) == ((1, 1), np.int64, len(seen))
        assert int(token.to_host()[0][0]) == tiny.next_logits(one_layer[0], seen).argmax()
        return token

    session.run_initialize([7, 8, 9])
    check(session.run_initialize(rt.asdevicearray(rt.get_device("local-sync"), np.array([tokens[:50]]))), tokens[:50])
    token = check(session.run_cached_initialize(torch.tensor([tokens[50:]])), tokens)
    assert session.evict_kvcache_space() == 4 + 252
    seen = [*tiny.kept(tokens, 256), token.item()]
    check(session.run_forward(token), seen)
    check(session.run_cached_initialize(tokens), tiny.kept(seen + tokens, 512))


def test_a_session_refuses_bad_input_and_goes_on(one_layer_build):
    session = LanguageModel(one_layer_build).session
    session.run_initialize(random_tokens(512))
    for call, cause in [
        (lambda: session.run_forward([[5]]), "513 tokens, but the model holds 512"),
        (lambda: session.run_initialize([[5], [6]]), r"shape \[2, 1\]"),
        (lambda: session.run_initialize([[5], [6, 7]]), "a list or an array"),
        (lambda: session.run_initialize([]), "empty"),
        (lambda: session.run_initialize([400]), "400 is not a token id"),
        (session.evict_kvcache_space, "streaming_llm=True"),
    ]:
        with pytest.raises(IngotError, match=cause):
            call()
        assert session.get_seq_step() == 512
    session.run_initialize([5])
    with pytest.raises(IngotError, match="one token, not 2"):
        session.run_forward([5, 6])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Unknown model 'lama'"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"quantization": "int3"}, "one of auto, int4, int8, none"),
        ({"precision": "bf16"}, "one of f16, f32"),
        ({"external_weights": "gguf"}, "one of irpa, safetensors"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(IngotError, match=cause):
        LanguageModel("lama", **options)


def test_a_token_reaches_the_export_only_in_its_environment(parrot, parrot_build, monkeypatch):
    started, popen, token = [], subprocess.Popen, "hf_made_up"
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **o: started.append((a, o["env"])) or popen(*a, **o))
    model = LanguageModel(parrot, token)
    ((command, environment),) = started
    assert environment["HF_TOKEN"] == token
    assert token not in json.dumps([command, vars(model)], default=str)
