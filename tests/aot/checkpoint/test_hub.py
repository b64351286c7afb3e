"""Downloads, through the real client, from a stand-in for Hugging Face on loopback."""

import hashlib
import json
import os
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file
from tokenizers import Tokenizer

from aot.checkpoint.source import CheckpointSource
from runtime import Engine, IngotError
from runtime.format.manifest import Manifest
from runtime.system import child
from tests.conftest import INGOT, run
from tests.support import packing, tiny

TOKEN = "hf_made_up_for_this_test"


class Hub(BaseHTTPRequestHandler):
    """Has one model, owner/gated. As on the real hub, its list of files is public and the files are not."""

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        name = unquote(path.split("/", 5)[-1])
        if "/owner/gated" not in path:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [dict(type="file", path=each, size=len(files[each]), oid=self.digest(each)) for each in files]
            self.answer(200, body=json.dumps(entries).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": each} for each in files]
            self.answer(
                200,
                body=json.dumps(
                    {"id": "owner/gated", "sha": self.server.revision, "siblings": siblings, **self.server.info}
                ).encode(),
            )
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self.answer(404, {} if self.server.is_mirror else {"X-Error-Code": "EntryNotFound"})
        else:
            self.server.fetched.add(name)
            self.answer(200, {"ETag": self.digest(name)}, files[name])

    do_HEAD = do_GET

    def digest(self, name):
        return hashlib.sha1(b"blob %d\0" % len(self.server.files[name]) + self.server.files[name]).hexdigest()

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": self.server.revision}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub(parrot, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in parrot.iterdir()}
        server.files |= {"pytorch_model.bin": b"a second copy", "modeling.py": b"code", "merges.txt": b"a b"}
        server.fetched, server.revision, server.is_mirror, server.info = set(), "1" * 40, False, {}
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "env", "advice"),
    [
        ("owner/gated", {}, "is gated. Accept its licence"),
        ("owner/gated", {"HF_TOKEN": "hf_wrong"}, "HF_TOKEN"),
        ("owner/misspelt", {}, "Check the spelling"),
        ("owner/gated", {"HF_HUB_OFFLINE": "1"}, "Check the network"),
    ],
)
def test_refusals(hub, model, env, advice):
    result = run([sys.executable, "-m", "aot.export", "--model", model], hub.env | env)
    assert (result.returncode, result.stdout) == (1, "")
    assert advice in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert "hf_wrong" not in result.stderr


def test_a_token_opens_a_gated_model_and_is_not_kept(hub, parrot_build, artifacts, tmp_path):
    command = [*INGOT, "generate", "owner/gated", "hi", "--max-tokens=1"]
    first = run(command, hub.env | {"HF_TOKEN": TOKEN})
    assert first.stdout == "ab\n", first.stderr
    assert not re.search("Fetching|econstruct|Download complete|[Ww]arning", first.stderr)
    assert hub.fetched == hub.files.keys() - {"pytorch_model.bin", "modeling.py", "merges.txt"}
    stored = [path for path in [*tmp_path.rglob("*"), *artifacts.glob("builds/gated-*/*")] if path.is_file()]
    assert not any(TOKEN.encode() in data for data in [first.stderr.encode(), *(path.read_bytes() for path in stored)])

    hub.shutdown()
    hub.server_close()
    assert run(command, hub.env).stdout == "ab\n"


def test_a_build_follows_the_revision_that_was_pulled(hub, llama_build, parrot_build, own_cache, checkpoint, tmp_path):
    """The second revision is sharded, beside a copy of the weights that is not needed."""
    environment, hub.revision = hub.env | {"HF_TOKEN": TOKEN}, "2" * 40
    command = [sys.executable, "-m", "aot.export", "--model", "owner/gated"]
    download = [Path(sys.executable).with_name("hf"), "download", "owner/gated", "config.json"]
    run(download, environment, check=True)
    first = run(command, environment).stdout
    tiny.reshard(folder := shutil.copytree(checkpoint("llama"), tmp_path / "next"), "safetensors")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"consolidated.safetensors": b"a copy"}
    hub.revision = "3" * 40
    assert run(command, environment).stdout == first
    assert run([*INGOT, "pull", "hf.co/owner/gated"], environment).stdout == "owner/gated\n"
    second = run(command, environment).stdout
    assert [Manifest.load(Path(each.strip())).revision for each in (first, second)] == ["2" * 40, "3" * 40]
    assert (Engine(second.strip()).logits([5, 6]) == Engine(llama_build).logits([5, 6])).all()
    assert "consolidated.safetensors" not in hub.fetched
    shutil.rmtree(tmp_path / "hub")
    assert run(command, hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == second


@pytest.fixture
def open_source(hub, monkeypatch):
    """Opens the stand-in's model in this process."""
    endpoint = hub.env["HF_ENDPOINT"]
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.env["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return lambda tag="": CheckpointSource.open(f"owner/gated{tag}")


def test_the_other_tokenizer_files_come_when_there_is_no_tokenizer_json(hub, open_source):
    others = dict.fromkeys(["tokenizer.model", "added_tokens.json", "vocab.json", "merges.txt"], b"{}")
    hub.files |= others
    del hub.files["tokenizer.json"]
    assert others.keys() <= {path.name for path in open_source().folder.iterdir()}


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("layout", ["one pickle", "pickled shards", "safetensors shards"])
def test_a_downloaded_model_opens_offline(hub, open_source, llama_copy, monkeypatch, layout, is_mirror):
    hub.is_mirror = is_mirror
    tensors = load_file(llama_copy / "model.safetensors")
    if layout == "one pickle":
        torch.save(tensors, llama_copy / "pytorch_model.bin")
        (llama_copy / "model.safetensors").unlink()
    else:
        tiny.reshard(llama_copy, "bin" if layout == "pickled shards" else "safetensors")
    hub.files = {path.name: path.read_bytes() for path in llama_copy.iterdir()}
    files = open_source().weight_files()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(open_source().checkpoint().read_raw("lm_head.weight"), tensors["lm_head.weight"])
    min(files).unlink()
    with pytest.raises(IngotError, match="Check the network"):
        open_source().checkpoint()


def test_a_stale_index_beside_the_weights_is_passed_over(hub, open_source):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    assert [path.name for path in open_source().weight_files()] == ["model.safetensors"]


def test_a_watcher_sees_the_download(hub):
    script = "from aot.checkpoint.source import CheckpointSource; CheckpointSource.open('owner/gated').weight_files()"
    seen, environment = [], os.environ | hub.env | {"HF_TOKEN": TOKEN}
    assert child.run([sys.executable, "-c", script], environment, seen.append) == (0, "")
    assert [each.fraction for each in seen if "model.safetensors: " in each.text][-1] == 1
    assert not any("|" in each.text or "0.00/" in each.text for each in seen)


@pytest.fixture
def ggufs(hub, parrot, tmp_path):
    """Makes the stand-in's model a repository of GGUF files, of which only Q4_K_M's, in several parts, are real."""
    model = transformers.AutoModelForCausalLM.from_pretrained(parrot)
    (folder := tmp_path / "split").mkdir()
    tokenizer = Tokenizer.from_file(str(parrot / "tokenizer.json"))
    packing.save_gguf(model, tokenizer, folder / "bird-q4_k_m.gguf", lambda _: "F16", split_max_tensors=8)
    parts = {f"Q4_K_M/{path.name}": path.read_bytes() for path in folder.iterdir()}
    others = ["bird-UD-Q4_K_XL.gguf", "bird.Q8_0.gguf", "a-f16.gguf", "b-f16.gguf", "mmproj-Q4_K_M.gguf"]
    hub.files = parts | dict.fromkeys(others, b"GGUF") | {"README.md": b"About"}
    assert len(parts) > 1
    return parts.keys()


def test_a_tag_picks_among_a_repositorys_gguf_files(hub, ggufs, open_source, monkeypatch):
    hub.info = {"gguf": {"architecture": "mamba"}}
    with pytest.raises(IngotError, match="architecture 'mamba'"):
        open_source()
    hub.info = {}
    for tag, advice in [
        (":Q4_K", r"has no Q4_K\. .*: q4_k_m, f16, UD-Q4_K_XL, Q8_0\.$"),
        (":F16", r"several files of F16\. .*: a-f16.gguf, b-f16.gguf\.$"),
    ]:
        with pytest.raises(IngotError, match=advice):
            open_source(tag)
    assert hub.fetched == set()
    assert len(open_source().gguf.paths) == len(ggufs)
    assert hub.fetched == ggufs
    for tag, name in [(":q8_0", "bird.Q8_0.gguf"), (":UD-Q4_K_XL", "bird-UD"), (":b-f16.gguf", "b-f16")]:
        with pytest.raises(IngotError, match=f"Cannot read .*{name}"):
            open_source(tag)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_source(":Q4_K_M").gguf.paths == open_source().gguf.paths
    with pytest.raises(IngotError, match="Check the network"):
        open_source(":Q5_0")


def test_a_repository_without_q4_k_m_lists_what_it_has(hub, open_source):
    with pytest.raises(IngotError, match="has no GGUF files"):
        open_source(":Q8_0")
    hub.files, hub.revision = {"config.json": b"{}", "x-Q8_0.gguf": b"", "x-IQ2_XS.gguf": b""}, "2" * 40
    with pytest.raises(IngotError, match=r"no Q4_K_M\. Give one of these, as in owner/gated:IQ2_XS: IQ2_XS, Q8_0"):
        open_source()


def test_a_pulled_gguf_runs_without_its_download(hub, ggufs, parrot_build, own_cache, tmp_path):
    pulled = run([*INGOT, "pull", "hf.co/owner/gated:Q4_K_M"], hub.env | {"HF_TOKEN": TOKEN})
    assert pulled.stdout == "owner/gated:Q4_K_M\n", pulled.stderr
    aside = shutil.move(tmp_path / "hub", tmp_path / "aside")
    assert run([*INGOT, "run", "hf.co/owner/gated:Q4_K_M", "hi", "--max-tokens=1"], hub.env).stdout == "ab\n"
    shutil.move(aside, tmp_path / "hub")
    assert "`hf cache rm model/owner/gated` frees it" in run([*INGOT, "rm", "owner/gated:Q4_K_M"], hub.env).stdout
