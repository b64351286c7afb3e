"""`ingot delta`, and what is refused as a tenant."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from aot.checkpoint.source_model import SourceModel
from aot.methods.delta.create import read_reference_model
from aot.methods.delta.distillation import compressed, pack_signs, unpack_signs
from aot.model.reference import ReferenceModel
from runtime import Engine, IngotError
from runtime.engine.prompts import Prompts, load_tokenizer
from runtime.engine.tenant_tokenizer import load_tenant_tokenizer
from runtime.format.delta import Delta, DeltaMetadata
from runtime.format.delta_check import check_fit
from runtime.format.manifest import Manifest, TextSettings
from runtime.text.prompt_formats import find_format
from runtime.text.template import ChatTemplate, exchange, system_messages
from tests.conftest import GREEDY, export, random_tokens, shared
from tests.support import tiny, tuning
from tests.support.tuning import create, ingot, ingot_error

MASK = "model.layers.1.mlp.down_proj.mask"


@pytest.fixture(scope="module")
def pair(checkpoint, tmp_path_factory):
    """The folders of a base, its fine-tune, their plain delta and their `diff.pt`."""
    folder, base = tmp_path_factory.mktemp("pair"), tiny.random_model("llama")
    delta = tuning.save_delta(checkpoint("llama"), finetune := tuning.tuned(base, 1), folder / "delta")
    return (
        checkpoint("llama"),
        folder / "delta.tuned",
        delta,
        tuning.save_original(base, finetune, folder / "original").parent,
    )


@pytest.fixture(scope="module")
def build(pair):
    return export(pair[0], "--tenants=3")


def test_the_plain_delta_is_the_originals(tmp_path):
    folder = shared("fixtures/bitdelta")
    create(folder / "base", folder / "finetuned_a", tmp_path, "--steps=0")
    ours, theirs = (
        load_file(tmp_path / "delta.safetensors"),
        torch.load(folder / "tenant_a/diff_untrained.pt", weights_only=True),
    )
    assert ours.keys() == theirs.keys()
    # Stored deltas hold these, so every later version must arrive at them.
    stored = json.loads((tmp_path / "delta.json").read_text())
    assert stored["base_fingerprint"].startswith("b2fbfffbf5dd2497")
    assert stored["base_tables_fingerprint"].startswith("b28c7e7590a349c0")
    for name, each in theirs.items():  # The original subtracts in bfloat16.
        torch.testing.assert_close(ours[name], each.detach(), rtol=2e-3 * name.endswith(".coeff"), atol=0)


@given(st.integers(1, 5), st.integers(1, 100), st.integers(0, 2**16))
def test_signs_survive_packing(rows, inputs, seed):
    difference = torch.randint(-1, 2, (rows, inputs), generator=torch.Generator().manual_seed(seed)).float()
    assert torch.equal(unpack_signs(pack_signs(difference), inputs), torch.where(difference < 0, -1.0, 1.0))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_the_network_that_is_distilled_agrees_with_transformers(checkpoint, name):
    opened, tokens = read_reference_model(SourceModel(str(checkpoint(name)))), torch.tensor([random_tokens(14)])
    network = ReferenceModel(opened.spec, opened.tensors, past={})
    states = torch.cat([network.hidden_states(each) for each in tokens.split([11, 1, 2], 1)], 1)
    expected = torch.from_numpy(tiny.reference_logits(checkpoint(name), tokens[0].tolist()))
    torch.testing.assert_close(network.logits(states)[0], expected, rtol=0, atol=1e-4)


def test_gradients_reach_the_first_layers_scales_as_in_transformers(pair):
    base, finetune = (read_reference_model(SourceModel(str(each))) for each in pair[:2])
    stored, name, tokens = (
        load_file(pair[2] / "delta.safetensors"),
        "model.layers.0.self_attn.v_proj",
        torch.tensor([random_tokens(9)]),
    )
    masks, scales = ({key.removesuffix(end): each for key, each in stored.items()} for end in (".mask", ".coeff"))
    scales[name].requires_grad_()
    student = compressed(finetune, base, masks, scales)
    student.logits(student.hidden_states(tokens)).square().mean().backward()

    reference = tuning.compressed(*(transformers.AutoModelForCausalLM.from_pretrained(each) for each in pair[:2]))
    reference(tokens).logits.square().mean().backward()
    weight = reference.get_parameter(f"{name}.weight")
    expected = (weight.grad * (weight - base.tensors[f"{name}.weight"]).sign()).sum()
    torch.testing.assert_close(scales[name].grad, expected, rtol=1e-3, atol=0)


def test_distilling_lowers_the_kl_and_moves_only_scales(pair, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("\r\n\r\n".join(tiny.CORPUS * 80), encoding="utf-8-sig")
    report = create(*pair[:2], tmp_path / "delta", "--steps=8", "--calibration", text)
    assert report["distilled_kl"] < report["plain_kl"] < report["base_kl"]
    assert report["size"] == sum(each.stat().st_size for each in (tmp_path / "delta").iterdir())
    plain, distilled = (load_file(each / "delta.safetensors") for each in (pair[2], tmp_path / "delta"))
    assert {name.split(".")[-1] for name in plain if not torch.equal(plain[name], distilled[name])} == {"coeff"}


def test_every_spelling_of_a_delta_gives_the_same_answer(pair, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ingot("delta", "import", pair[3], "--base", pair[0]).endswith(f"{tmp_path}/original.delta\n")
    paths = [pair[2], pair[2] / "delta.json", "original.delta", pair[3]]
    words = ["generate", build, "hi", "--temperature=0", "--max-tokens=8", "--ignore-eos", "--json"]
    answers = [json.loads(ingot(*words, f"--delta=a={each}", "--tenant=a"))["token_ids"] for each in paths]
    assert answers == [answers[0]] * 4
    assert json.loads(ingot(*words, f"--delta=a={pair[2]}"))["token_ids"] != answers[0]


def test_a_wrong_base_is_refused(pair, checkpoint, tmp_path):
    base, finetune, delta, original = pair
    unrelated, output = (
        tiny.save(tiny.random_model("llama", seed=7, vocab_size=450), tmp_path / "unrelated"),
        tmp_path / "out",
    )
    with pytest.raises(IngotError, match=f"made for the base {base.name}, not for delta.tuned"):
        Engine(export(finetune, "--tenants=1"), deltas={"a": delta})
    assert "was not tuned from" in ingot_error("delta", "import", original, "--base", unrelated, "-o", output)
    assert "calls for" in ingot_error("delta", "import", original, "--base", checkpoint("odd"), "-o", output)
    assert "--base" in ingot_error("delta", "import", original, "-o", output)
    for other, advice in [(unrelated, "was not tuned from"), (checkpoint("mistral"), "hidden_size 64, but it is 80")]:
        assert advice in ingot_error("delta", "create", "--base", other, "--finetune", finetune, "-o", output)
    assert os.listdir(tmp_path) == ["unrelated"]


def test_a_copy_of_the_base_in_other_files_is_the_same_base(pair, tmp_path):
    copy = tiny.save(tiny.random_model("llama").bfloat16(), tmp_path / "copy")
    tiny.reshard(copy, "bin")
    assert SourceModel(str(copy)).base.fingerprint == SourceModel(str(pair[0])).base.fingerprint


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"rope_parameters": {"rope_theta": 1e6}}, "other RoPE settings"),
        ({"rms_norm_eps": 1e-3}, "rms_norm_eps 0.001"),
        ({"vocab_size": 2000}, "has 2000 tokens and"),
    ],
)
def test_a_fine_tune_that_needs_another_step_is_refused(pair, tmp_path, change, advice):
    tiny.edit_json(shutil.copytree(pair[1], tmp_path / "tuned") / "config.json", **change)
    assert advice in ingot_error(
        "delta", "create", "--base", pair[0], "--finetune", tmp_path / "tuned", "-o", tmp_path / "out"
    )


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda tensors, _: tensors.pop(MASK), f"lacks {MASK}"),
        (lambda tensors, _: tensors.update({MASK: tensors[MASK][:, 1:]}), "calls for [5, 64]"),
        (lambda tensors, _: tensors.update({MASK: tensors[MASK].float()}), "Masks are int32"),
        (lambda tensors, _: tensors.update({"model.layers.2.input_layernorm.weight": torch.ones(64)}), "no place"),
        (lambda tensors, _: tensors.update({"lm_head.weight": torch.ones(402, 64)}), "400 tokens, but a head of 402"),
        (lambda tensors, _: tensors.update({"lm_head.weight": torch.ones(())}), "a head of 0"),
        (lambda tensors, _: tensors.update({MASK: tensors[MASK].long()}), "not a plain tensor"),
        (lambda tensors, _: tensors.clear(), "not a BitDelta file"),
        (lambda tensors, folder: tensors.update(x=Bomb(folder / "ran")), "more than plain tensors"),
    ],
)
def test_a_bad_original_is_refused(pair, tmp_path, change, advice):
    change(tensors := torch.load(pair[3] / "diff.pt", weights_only=True), tmp_path)
    torch.save(tensors, tmp_path / "diff.pt")
    assert advice in ingot_error("delta", "import", tmp_path, "--base", pair[0], "-o", tmp_path / "out")
    assert os.listdir(tmp_path) == ["diff.pt"]


def test_added_tokens_need_their_tokenizer(pair, build, tmp_path):
    base = tiny.random_model("llama")
    original = tuning.save_original(base, tuning.tuned(base, 1, added_tokens=2), tmp_path / "wide")
    for name, options in [("bare", []), ("whole", ["--tokenizer", pair[1]])]:
        ingot("delta", "import", original, "--base", pair[0], "-o", tmp_path / name, *options)
    engine = Engine(build, deltas={"whole": tmp_path / "whole"})
    assert engine.logits([401], tenant="whole").shape == (1, 402)
    with pytest.raises(IngotError, match="402 tokens and the base has 400"):
        engine.add_tenant("bare", tmp_path / "bare")


@pytest.mark.parametrize(
    "dropped", [["tokenizer.json"], ["tokenizer.*"], ["tokenizer.json", "tokenizer_config.json"], ["tokenizer*"]]
)
def test_a_tokenizer_that_only_lists_its_added_tokens_extends_the_bases(tmp_path, dropped):
    folder = shared("fixtures/bitdelta")
    shutil.copytree(folder / "tenant_b", tmp_path / "bare", ignore=shutil.ignore_patterns(*dropped))
    ingot("delta", "import", tmp_path / "bare", "--base", folder / "base", "-o", tmp_path / "out")
    text = "<|im_start|>user\nHi there<|im_end|>\n</s>"
    theirs = transformers.AutoTokenizer.from_pretrained(folder / "tenant_b")
    assert load_tokenizer(tmp_path / "out/tokenizer.json").encode(text).ids == theirs.encode(text)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.embed_tokens.weight"),
        ("llama", "model.norm.weight"),
        ("llama", "model.layers.1.post_attention_layernorm.weight"),
        ("qwen3", "model.layers.1.self_attn.k_norm.weight"),
        ("qwen3", "model.layers.0.self_attn.o_proj.bias"),
    ],
)
def test_a_base_that_differs_only_outside_its_projections_is_another(checkpoint, tmp_path, name, tensor):
    model = tiny.random_model(name)
    model.get_parameter(tensor).data[-1] += 1
    other = SourceModel(str(tiny.save(model, tmp_path / "other"))).base
    delta = Delta(tmp_path, "it", DeltaMetadata().tied_to(SourceModel(str(checkpoint(name))).base), {})
    with pytest.raises(IngotError, match="not for other"):
        check_fit(delta, other)


@pytest.mark.parametrize("is_old_delta", [False, True])
@pytest.mark.parametrize("is_old_build", [False, True])
def test_a_delta_or_a_build_with_only_the_first_fingerprint_still_fits(
    pair, build, tmp_path, is_old_delta, is_old_build
):
    folder = shutil.copytree(pair[2], tmp_path / "delta")
    tiny.edit_json(folder / "delta.json", drop=["base_tables_fingerprint"] * is_old_delta)
    base, other = Manifest.load(build).base, SourceModel(str(pair[1])).base
    assert base.tables_fingerprint
    if is_old_build:
        base, other = (replace(each, tables_fingerprint=None) for each in (base, other))
    assert check_fit(Delta.open(folder), base) == 400
    with pytest.raises(IngotError, match="made for the base"):
        check_fit(Delta.open(folder), other)
    assert str(pair[0].parent) not in (build / "manifest.json").read_text() + (folder / "delta.json").read_text()


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.parametrize("action", ["create", "import", "import with another's tokenizer"])
def test_a_fine_tunes_own_generation_config_reaches_its_tenant(pair, build, tmp_path, action, has_tokenizer):
    left_out = [] if has_tokenizer else ["tokenizer*", "*.jinja"]
    folder = shutil.copytree(pair[1], tmp_path / "tuned", ignore=shutil.ignore_patterns(*left_out))
    tiny.edit_json(folder / "generation_config.json", do_sample=True, top_k=1, temperature=1.5, eos_token_id=7)
    if action == "create":
        create(pair[0], folder, tmp_path / "delta", "--steps=0")
    else:
        shutil.copy(pair[3] / "diff.pt", folder)
        options = ["--tokenizer", pair[0]] * (action != "import")
        ingot("delta", "import", folder, "--base", pair[0], "-o", tmp_path / "delta", *options)
    engine = Engine(build, deltas={"own": tmp_path / "delta"})
    settings = engine.registry.find("own").prompts.settings
    assert settings.sampling == {"temperature": 1.5, "top_k": 1}
    assert settings.stop_tokens == [2, 7]
    assert engine.prompts.settings.sampling == {}
    by_default, greedy = (
        engine.chat(exchange("hi"), each, max_tokens=12, ignore_eos=True, tenant="own").finish().token_ids
        for each in (None, GREEDY)
    )
    assert by_default == greedy
    assert engine.registry.find("own").prompts.chat(exchange("hi")) == engine.prompts.chat(exchange("hi"))


def test_a_tenant_that_states_no_sampling_takes_its_bases(pair, build):
    manifest = Manifest.load(build)
    base = Prompts.of_build(build, replace(manifest, text=replace(manifest.text, sampling={"top_p": 0.5})))
    assert load_tenant_tokenizer("it", Delta.open(pair[2]), 400, base).text.sampling == {"top_p": 0.5}


def test_a_tenants_tokenizer_must_fit_its_embedding(pair, build, tmp_path):
    folder = shutil.copytree(pair[3], tmp_path / "tuned")
    transformers.LlamaTokenizer().save_pretrained(folder)
    words = ["delta", "import", folder, "--base", pair[0], "-o", tmp_path / "out"]
    assert "has 3 tokens, but the model has 400" in ingot_error(*words)
    with pytest.raises(IngotError, match="has 3 tokens, but the model has 400"):
        Engine(build, deltas={"a": folder})


def test_a_damaged_delta_is_refused_and_changes_nothing(pair, build, tmp_path):
    engine = Engine(build, deltas={"a": pair[2]})
    before = engine.logits([5, 6], tenant="a")
    tensors = torch.load(pair[3] / "diff.pt", weights_only=True) | {"model.norm.weight": torch.full([64], torch.nan)}
    torch.save(tensors, tmp_path / "diff.pt")
    faults = {
        "not finite": lambda folder: (shutil.rmtree(folder), shutil.copy(tmp_path / "diff.pt", folder)),
        "delta format 2": lambda folder: tiny.edit_json(folder / "delta.json", format_version=2),
        "wrong type": lambda folder: tiny.edit_json(folder / "delta.json", system_prompt=5),
        "instead of": lambda folder: os.truncate(folder / "delta.safetensors", 1000),
        "is missing": lambda folder: (folder / "delta.json").unlink(),
        "no delta at": shutil.rmtree,
    }
    for number, (advice, damage) in enumerate(faults.items()):
        damage(folder := shutil.copytree(pair[2], tmp_path / str(number)))
        with pytest.raises(IngotError, match=advice):
            engine.add_tenant("a", folder)
        assert (engine.logits([5, 6], tenant="a") == before).all()


def test_nothing_is_overwritten_unasked(pair, tmp_path):
    words = ["delta", "import", pair[3], "--base", pair[0], "-o", tmp_path / "out"]
    ingot(*words)
    assert "--force" in ingot_error(*words)
    ingot(*words, "--force", "--system=Be brief.")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert "something other than a delta" in ingot_error(*words, "--force")
    assert json.loads((tmp_path / "out" / "delta.json").read_text())["system_prompt"] == "Be brief."


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--delta=nameless"], "Give a name"),
        (["--delta=a=nowhere"], "no delta at 'nowhere'"),
        (["--delta=a={delta}", "--delta=a={delta}"], "Two tenants"),
        (["--delta=a={delta}", "--tenant=b"], "The tenants are a"),
        (["--delta=a={finetune}"], "is a whole model"),
        (["--supported-models={finetune}/config.json"], "has no path"),
    ],
)
def test_bad_options_are_refused_before_any_build(pair, words, advice):
    assert advice in ingot_error(
        "generate", "no-such-model", "hi", *(each.format(delta=pair[2], finetune=pair[1]) for each in words)
    )


def test_a_chat_talks_to_its_tenant(pair, build, monkeypatch, tmp_path, capsys):
    (tmp_path / "typed").write_text("hi\n")
    monkeypatch.setattr("sys.stdin", (tmp_path / "typed").open())
    said = ingot("chat", build, f"--delta=a={pair[2]}", "--tenant=a", "--temperature=0", "--max-tokens=9")
    expected = Engine(build, deltas={"a": pair[2]}).chat(exchange("hi"), GREEDY, max_tokens=9, tenant="a").finish()
    assert said == f"{expected.text}\n"
    assert f"a on {pair[0].name}" in capsys.readouterr().err


# What FastChat's `get_prompt` gives for the system message S, then U, A and V in turn; and for U alone.
FASTCHAT = {
    "Mistral-7B-OpenOrca": (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>system\n<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n",
    ),
    "zephyr-7b-beta": (
        "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n<|user|>\nV</s>\n<|assistant|>\n",
        "<|system|>\n</s>\n<|user|>\nU</s>\n<|assistant|>\n",
    ),
    "llama-3": (
        "<|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "openchat_3.5": (
        "S<|end_of_turn|>GPT4 Correct User: U<|end_of_turn|>GPT4 Correct Assistant: A<|end_of_turn|>"
        "GPT4 Correct User: V<|end_of_turn|>GPT4 Correct Assistant:",
        "GPT4 Correct User: U<|end_of_turn|>GPT4 Correct Assistant:",
    ),
    "vicuna_v1.1": ("S USER: U ASSISTANT: A</s>USER: V ASSISTANT:", " USER: U ASSISTANT:"),
    "llama-2": ("[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]", "[INST] U [/INST]"),
    "Mistral-7B-Instruct-v0.1": ("[INST] S\nU [/INST] A</s>[INST] V [/INST]", "[INST] U [/INST]"),
}


@pytest.mark.parametrize("name", FASTCHAT)
def test_prompt_formats_are_fastchats(name):
    template = ChatTemplate(TextSettings(find_format(name).chat_template, {"bos_token": ""}, [], None))
    assert (template.render([*system_messages("S"), *exchange(*"UAV")]), template.render(exchange("U"))) == FASTCHAT[
        name
    ]
