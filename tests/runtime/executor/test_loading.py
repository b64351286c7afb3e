"""What is checked when a build is opened. A fault that got past would kill the test's process with a signal."""

import os
import re
import shutil
from dataclasses import asdict, replace

import pytest

from runtime import Engine, IngotError
from runtime.format.manifest import Manifest, Shape
from runtime.system import digests
from tests.conftest import EXACT, export
from tests.support import tiny

FILES = ["model.vmfb", "weights.irpa", "tokenizer.json", "answer.json", "manifest.json"]
DAMAGE = {
    "cut": lambda data: data[:-10],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[: (at := len(data) // 2)] + bytes([data[at] ^ 1]) + data[at + 1 :],
    "foreign": lambda data: b'{"name": "a web app", "icons": []}',
}


@pytest.fixture
def build_copy(llama_build, tmp_path):
    return shutil.copytree(llama_build, tmp_path / "möved build")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named(build_copy, name, damage):
    (build_copy / name).write_bytes(damage((build_copy / name).read_bytes()))
    with pytest.raises(IngotError, match=f"{re.escape(str(build_copy / name))}.*export the model again"):
        Engine(build_copy)


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(build_copy, name):
    (build_copy / name).unlink()
    with pytest.raises(IngotError, match=name):
        Engine(build_copy)


@pytest.mark.parametrize("name", ["model.vmfb", "weights.irpa", "answer.json", "manifest.json"])
def test_a_file_of_the_f32_build_in_the_f16_one_is_named(checkpoint, tmp_path, name):
    folder = shutil.copytree(export(checkpoint("llama"), "--quantization=none"), tmp_path / "f16")
    shutil.copy(export(checkpoint("llama"), *EXACT) / name, folder)
    with pytest.raises(IngotError, match=name):
        Engine(folder)


def test_a_large_file_is_hashed_again_only_when_touched(build_copy, parrot_build, monkeypatch):
    """The other model's weights have the same size, and here the same modification time too."""
    read, read_sha256, path = [], digests._read_sha256, build_copy / "weights.irpa"
    monkeypatch.setattr(digests, "_QUICK_TO_HASH", 0)
    monkeypatch.setattr(digests, "_read_sha256", lambda each: read.append(each.name) or read_sha256(each))
    Engine(build_copy), Engine(build_copy)
    assert read.count(str(path)) == 1
    status = path.stat()
    shutil.copyfile(parrot_build / path.name, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(IngotError, match=r"weights\.irpa has other contents"):
        Engine(build_copy)


def test_parameter_sizes_are_checked_even_if_the_manifest_vouches_for_the_file(checkpoint, build_copy):
    shutil.copy(export(checkpoint("llama"), *EXACT) / "weights.irpa", build_copy)
    manifest = Manifest.load(build_copy)
    (build_copy / "manifest.json").unlink()
    replace(manifest, files=digests.digest_files(build_copy)).save(build_copy)
    with pytest.raises(IngotError, match=r"weights\.irpa has 106496 bytes of embed_tokens\.weight, but .* reads 13312"):
        Engine(build_copy)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99}, "format 99"),
        ({"cpu_features": ["teleport"]}, "lacks teleport"),
        ({"machine": "riscv64"}, "lacks riscv64"),
        ({"cpu_features": 5}, "damaged"),
        ({"backend": "tpu"}, "damaged"),
        ({"shape": None}, "damaged"),
        ({"shape": asdict(Shape(2, 1, 16, 10**9, None, 64))}, "has been changed"),
        ({"files": {}}, "has been changed"),
    ],
)
def test_a_foreign_manifest_is_refused(build_copy, change, cause):
    tiny.edit_json(build_copy / "manifest.json", **change)
    with pytest.raises(IngotError, match=cause):
        Engine(build_copy)


def test_a_manifest_that_an_editor_saved_again_is_unchanged(llama_build, build_copy):
    text = (path := build_copy / "manifest.json").read_text()
    path.write_bytes(f"\n{text}\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert Engine(build_copy).manifest == Manifest.load(llama_build)


def test_a_build_runs_where_no_receipt_can_be_kept(llama_build, build_copy, tmp_path, monkeypatch):
    expected = Engine(llama_build).logits([5])
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    assert (Engine(build_copy).logits([5]) == expected).all()
