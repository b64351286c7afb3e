"""Models by name: `ingot pull`, `run`, `list`, `show`, `rm` and `ps`, Ollama's store, and a user's own map."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import transformers
from tokenizers import Tokenizer

from aot.cache import names, pulled
from aot.catalog import Row, find_row
from aot.checkpoint.source_model import SourceModel
from runtime import Engine, IngotError, LanguageModel
from runtime.format import builds
from runtime.format.manifest import Manifest
from tests.conftest import PARROT_TEXT, assert_refused, export, export_error
from tests.support import packing, tiny
from tests.support.commands import ingot
from tests.support.serving import HI, serving
from ui.commands import models


@pytest.fixture(autouse=True)
def exports_here(monkeypatch):
    """Exports run in this process, which has torch already."""

    def in_process(model, options=(), **_):
        try:
            return export(model, *options)
        except SystemExit as refusal:
            raise IngotError(str(refusal).removeprefix("error: ")) from None

    monkeypatch.setattr(builds, "export", in_process)
    monkeypatch.setattr(models, "export", in_process)


@pytest.fixture(scope="module")
def int8_build(parrot):
    return export(parrot, "--quantization=int8")


@pytest.fixture
def model(parrot, parrot_build, int8_build, own_cache, tmp_path):
    return shutil.copytree(parrot, tmp_path / "runs/polly")


def printed(*arguments):
    result = ingot(*arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def listed():
    return {each["name"]: each for each in printed("list", "--json")["models"]}


def test_a_pulled_name_works_wherever_a_model_does_until_it_is_removed(model, own_cache):
    assert printed("pull", model, "--name=mine", "--quantization=int8") == "mine\n"
    header, line = printed("list").splitlines()
    assert (header.split()[0], line.split()[:3]) == ("NAME", ["mine", "int8", "cpu"])
    folder = Path(listed()["mine"]["folder"])
    assert SourceModel("mine").folder == model
    assert Manifest.load(export("mine", "--quantization=int4", "--random-weights")).quantization == "int4"
    printed("rm", "polly:int4-random")
    shutil.rmtree(model)
    assert (
        printed("run", "mine:latest", "no", "quotes") == ingot("run", "mine", piped="hi").stdout == PARROT_TEXT + "\n"
    )
    assert (export("mine"), LanguageModel("mine").build_folder) == (folder, folder)
    assert Engine("mine").chat(HI).finish().text == PARROT_TEXT
    assert "Its source is gone" in export_error("mine", "--quantization=int4")
    shown = printed("show", "mine", "--json")
    assert (shown["source"], shown["context_length"], shown["capabilities"]) == (str(model), 512, ["completion"])
    assert printed("show", "mine", "--template") == tiny.TEMPLATE + "\n"
    assert "context length" in printed("show", "mine")
    for command in (["show", "mien"], ["rm", "mine", "mien"], ["run", "mien", "hi"]):
        assert_refused(ingot(*command), "Did you mean mine?")
    assert_refused(ingot("rm", "polly:int8"), "listed as mine")
    printed("pull", "mine", "--name=copy")
    assert printed("list", "CO").splitlines()[1].startswith("copy ")
    assert printed("rm", "mine", "copy").startswith("Removed mine\nRemoved copy\nFreed")
    assert (listed(), list(own_cache.glob("[bw]*/*")), pulled.read(own_cache)) == ({}, [], {})
    for name, advice in [
        ("mine", "no model 'mine' here"),
        ("./mine", "no folder mine"),
        ("smollm2_135m", "ingot pull"),
    ]:
        with pytest.raises(IngotError, match=advice):
            Engine(name)


def test_every_build_has_a_name_of_its_own(model, own_cache, tmp_path):
    first, wide = export(model), export(model, "--quantization=int8")
    assert {name: Path(each["folder"]) for name, each in listed().items()} == {"polly": first, "polly:int8": wide}
    assert (export("polly"), export("polly:int8"), export("polly", "--quantization=int8")) == (first, wide, wide)
    second = export(tiny.save_parrot(tmp_path / "other/polly", ["Other"]))
    found = {Path(each["folder"]): name for name, each in listed().items()}
    assert len(found) == 3
    assert [printed("run", found[each], "hi") for each in (first, second)] == [PARROT_TEXT + "\n", "Other\n"]
    assert_refused(ingot("run", "polly", "hi"), "Did you mean polly-")
    for source in (own_cache / "sources").iterdir():  # As 0.1.0 left its builds.
        source.unlink()
    assert len(listed()) == 3
    assert_refused(ingot("rm", shutil.copytree(first, tmp_path / "copy")), "outside the cache")


def test_two_names_share_a_build_and_a_name_follows_its_files(model, own_cache, monkeypatch):
    folder = str(export(model))
    printed("pull", "polly", "--name=team/bird:v1")
    assert {name: each["folder"] for name, each in listed().items()} == {"polly": folder, "team/bird:v1": folder}
    assert "Its build stays, as polly" in printed("rm", "team/bird:v1")
    for name, advice in [("-x", "cannot be a name"), ("a b", "cannot be a name"), ("mistral_7b", "another model's")]:
        assert_refused(ingot("pull", model, f"--name={name}"), advice)
    with monkeypatch.context() as upgraded:
        upgraded.setattr("aot.cache.keys.builder_version", lambda: {"ingot": "later"})
        printed("cache", "prune", "--outdated")
        assert str(export("polly")) == listed()["polly"]["folder"]
    tiny.save_parrot(model, ["Retrained"])
    assert printed("run", "polly", "hi") == "Retrained\n"
    (own_cache / "names.json").write_text('{"format_version": 2}')
    assert_refused(ingot("list"), "a later Ingot")


def test_ps_and_the_server_have_the_names_of_list(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    printed("pull", model, "--name=mine")
    with serving(None) as server:
        assert [each.model for each in server.ollama.list().models] == ["mine"]
        assert printed("ps", "--json") == {"models": []}
        assert server.ollama.chat("mine:latest", HI, options={"temperature": 0}).message.content == PARROT_TEXT
        (loaded,) = printed("ps", "--json")["models"]
        assert (loaded["name"], loaded["device"], loaded["pid"]) == ("mine", "cpu", server.process.pid)
        assert "5 minutes from now" in printed("ps")
    script = "import os; from runtime import Engine; engine = Engine('mine'); os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (printed("ps", "--json"), list((tmp_path / "user").glob("*/loaded/*"))) == ({"models": []}, [])


@pytest.fixture
def save_gguf(parrot):
    model = transformers.AutoModelForCausalLM.from_pretrained(parrot)
    tokenizer = Tokenizer.from_file(str(parrot / "tokenizer.json"))

    def save(path, name=None, **options):
        def describe(writer):
            if name:
                writer.add_name(name)
            writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

        packing.save_gguf(model, tokenizer, path, lambda _: "F16", edit=describe, **options)
        return path

    return save


def store_in_ollama(store, name, **layers):
    """Write a model as `ollama create` does."""
    listing = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        listing.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (path := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": listing}))


def test_a_model_of_ollamas_comes_with_its_name_and_settings(model, save_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    weights = save_gguf(tmp_path / "a.gguf", "Tiny Parrot 1.0").read_bytes()
    params = json.dumps({"temperature": 0.25, "repeat_penalty": 1.5, "top_k": -1, "num_ctx": 9}).encode()
    store_in_ollama(store, "ollama.test/library/bird/2b", model=weights, system=b"Squawk.", params=params)
    for name in ("ollama.test/library/plain/latest", "ollama.test/me/own/latest", "hf.co/me/repo/Q8_0"):
        store_in_ollama(store, name, model=weights)
    store_in_ollama(store, "ollama.test/library/tuned/latest", model=weights, adapter=b"x")
    offered = [each["name"] for each in printed("list", "--all", "--json")["available"] if each["origin"] == "Ollama"]
    assert sorted(offered) == ["bird:2b", "hf.co/me/repo:Q8_0", "me/own:latest", "plain"]
    assert [find_row(each).is_local for each in [*offered, "Plain:latest", "me/own"]] == [True] * 5 + [False]
    assert_refused(ingot("pull", "tuned"), "has its own adapter")
    assert_refused(ingot("pull", "bird"), "Did you mean bird:2b?")

    assert printed("pull", "bird:2b") == "bird:2b\n"
    assert printed("pull", find_row("plain").hf_model_name) == "Tiny-Parrot-1.0:F16\n"
    shutil.rmtree(store)
    text = Engine("bird:2b").manifest.text
    assert (text.system_prompt, text.sampling) == ("Squawk.", {"temperature": 0.25, "repetition_penalty": 1.5})
    assert [printed("run", name, "hi", "--max-tokens=1") for name in listed()] == ["ab\n"] * 2


def test_a_template_for_a_file_that_lacks_one(model, save_gguf, tmp_path):
    file, template = save_gguf(tmp_path / "bare.gguf", template=""), tmp_path / "chat.jinja"
    assert_refused(ingot("run", export(file), "hi"), "--chat-template FILE")
    assert "There is no file" in export_error(file, "--chat-template", template)
    for text, advice in [("{{ .Prompt }}", "not a template in Jinja"), ("Hello", "never reads"), (" ", "is empty")]:
        template.write_text(text)
        assert advice in export_error(file, "--chat-template", template)
    template.write_text(tiny.TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    printed("pull", file, "--chat-template", template, "--name=dressed")
    template.unlink()
    assert printed("run", "dressed", "hi") == PARROT_TEXT + "\n"
    template.write_text(own := "{{ messages[0].content }}!" + tiny.TEMPLATE)
    assert Manifest.load(export(model, "--chat-template", template)).text.chat_template == own
    assert {*listed()} == {"bare.gguf", "dressed", "polly:template"}


def test_a_users_rows_add_to_ours_and_replace_them(model, user_map, own_cache):
    user_map.write_text("# None yet.\n")
    ours = find_row("mistral_7b")
    user_map.write_text(f"""
        pirate: {{hf_model_name: {os.path.relpath(model, user_map.parent)}, system_prompt: Arr.}}
        terse: {{hf_model_name: {ours.hf_model_name}, system_prompt: Be brief.}}
        smollm2_135m: {{hf_model_name: "hf.co/me/repo:Q8_0"}}
    """)
    assert (find_row(ours.hf_model_name), find_row("smollm2_135m").hf_model_name) == (ours, "me/repo:Q8_0")
    export(model), export("pirate")
    prompts = {each.name: each.manifest.text.system_prompt for each in names.listed(own_cache)}
    assert prompts == {"pirate": "Arr.", "polly": None}
    printed("pull", "pirate")
    user_map.write_text(user_map.read_text().replace("Arr.", "Ahoy."))
    assert Manifest.load(export("pirate")).text.system_prompt == "Ahoy."


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("hf.co/me/repo", Row("me/repo")),
        ("https://huggingface.co/me/repo:Q8_0", Row("me/repo:Q8_0")),
        ("me/repo:a-f16.gguf", Row("me/repo:a-f16.gguf")),
        ("me/repo:latest", Row("me/repo")),
        *(
            (each, "There is no folder")
            for each in ("./absent", "/absent", "~/absent", "a/b/c", "absent/", "C:\\absent")
        ),
        ("models/absent.gguf", "There is no file"),
        ("smollm2:360m", r"Did you mean smollm2_360m\?"),
        ("qwen3.5", "Did you mean qwen3.5_"),
    ],
)
def test_what_a_name_means(name, meant):
    if isinstance(meant, Row):
        assert find_row(name) == meant
    else:
        with pytest.raises(IngotError, match=meant):
            find_row(name)
