"""The artifact cache: what its keys cover, and what it survives."""

import json
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from aot.architectures.registry import read_spec
from aot.build import parts, pipeline, resources
from aot.build.request import ExportRequest
from aot.cache import keys
from aot.catalog import Row
from aot.checkpoint.source import CheckpointSource
from aot.model.decoder import Model
from aot.targets import choose_target
from benchmarks.shapes import SHAPES
from runtime import Engine, IngotError
from runtime.format.manifest import Manifest
from tests.conftest import EXACT, ROOT, export, export_error, run
from tests.support import exporters, tiny

STAGES = ["write_weights", "compute_answer", "trace", "compile_module"]


def forbid(monkeypatch, *stages):
    for stage in stages:
        monkeypatch.setattr(exporters.home_of(stage), stage, lambda *_, stage=stage: pytest.fail(f"{stage} ran again"))


@pytest.fixture
def stages(monkeypatch):
    """Notes which of the slow stages an export asks for. Tracing and compiling only leave a file."""
    ran, write_weights = [], pipeline.write_weights
    monkeypatch.setattr(pipeline, "write_weights", lambda *given: ran.append("weights") or write_weights(*given))
    monkeypatch.setattr(pipeline, "trace", lambda _, path, __: ran.append("mlir") or path.touch())
    monkeypatch.setattr(parts, "compile_module", lambda _, path, __: ran.append("vmfb") or path.touch())
    return ran


def test_a_second_export_does_not_even_load_the_toolchain(checkpoint, llama_build):
    script = "import sys; sys.modules.update(torch=None, numpy=None, iree=None); from aot.export import main; main()"
    result = run([sys.executable, "-c", script, "--model", checkpoint("llama"), "--backend", "cpu"])
    assert result.stdout == f"{llama_build}\n"
    assert result.stderr.startswith("Using the cached build")


def test_each_change_remakes_just_what_it_shapes(llama_copy, tmp_path, stages, monkeypatch):
    seen = set()

    def remade(*options):
        stages.clear()
        folder = export(llama_copy, "--artifacts", tmp_path / "cache", "--target=x86-64", *options)
        assert folder not in seen
        seen.add(folder)
        return " ".join(stages)

    assert remade() == "weights mlir vmfb"
    assert remade("--target=armv8.0") == "vmfb"
    assert remade("--target=aarch64") == "mlir vmfb"
    assert remade("--backend=rocm", "--target=gfx942") == "mlir vmfb"
    assert remade("--backend=rocm", "--target=gfx950") == "vmfb"
    assert remade("--backend=rocm", "--target=gfx1100-portable") == "mlir vmfb"
    assert remade("--backend=cuda", "--target=sm_60") == "vmfb"
    assert remade("--precision=f32") == "mlir vmfb"
    assert remade("--quantization=int8") == remade("--quantization=none") == remade(*EXACT) == "weights mlir vmfb"
    assert remade("--random-weights") == "weights"
    (llama_copy / "chat_template.jinja").write_text("{{ messages }}")
    assert remade() == ""
    tiny.edit_json(llama_copy / "config.json", rms_norm_eps=0.01)
    assert remade() == "weights mlir vmfb"

    toolchain = keys.toolchain()
    monkeypatch.setattr(keys, "toolchain", lambda: toolchain | {"iree-base-compiler": "99"})
    assert remade() == "mlir vmfb"
    monkeypatch.setattr(keys, "_ROOT", source := tmp_path / "source")
    for package in ("aot", "runtime"):
        shutil.copytree(ROOT / package, source / package)
    changes = {"kernels/gpu/norm.py": "mlir vmfb", "checkpoint/reader.py": "weights", "catalog.py": ""}
    for name, expected in changes.items():
        (source / "aot" / name).write_text("changed")
        assert remade() == expected


def test_a_key_cannot_cover_source_that_is_not_there():
    with pytest.raises(IngotError, match="aot/moved is missing"):
        keys.code_version("aot/cache", "aot/moved")


@pytest.mark.parametrize("name", ["tokenizer.model", "added_tokens.json", "vocab.json", "merges.txt"])
def test_every_tokenizer_file_is_part_of_a_builds_name(llama_copy, artifacts, name):
    def folder():
        return ExportRequest(
            Row(str(llama_copy)), choose_target("cpu", None)[0], "int4", "f16", False, artifacts
        ).cached_folder()

    before = folder()
    (llama_copy / "notes.txt").touch()
    assert folder() == before
    (llama_copy / name).touch()
    assert folder() != before


def test_new_weights_are_noticed_under_the_old_size_and_time(llama_build, llama_copy, monkeypatch):
    forbid(monkeypatch, "trace", "compile_module")
    before, status = Engine(export(llama_copy)).logits([5, 6]), (path := llama_copy / "model.safetensors").stat()
    save_file({name: tensor * 2 for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert (before == Engine(llama_build).logits([5, 6])).all()
    assert (before != Engine(export(llama_copy)).logits([5, 6])).all()


def test_only_the_damaged_part_is_made_again(llama_build, llama_copy, monkeypatch):
    forbid(monkeypatch, "trace", "compile_module")
    folder = export(llama_copy)
    with (folder / "weights.irpa").open("r+b") as file:  # The cache's part is the same file.
        file.seek(-9000, os.SEEK_END)
        file.write(b"other bytes")
    assert export(llama_copy) == folder
    assert (Engine(folder).logits([5]) == Engine(llama_build).logits([5])).all()
    forbid(monkeypatch, *STAGES)
    (folder / "manifest.json").write_text("{")
    assert export(llama_copy) == folder
    Manifest.load(folder).verify(folder)


@pytest.mark.parametrize(("fault", "message"), [(KeyboardInterrupt, "130"), (OSError(28, "No space left"), "is full")])
def test_a_failed_export_leaves_nothing(llama_copy, tmp_path, monkeypatch, fault, message):
    def fail(_, __, path, packed):
        path.write_bytes(b"half")
        raise fault

    monkeypatch.setattr(pipeline, "write_weights", fail)
    with pytest.raises(SystemExit, match=message):
        export(llama_copy, "--artifacts", tmp_path / "cache")
    assert {path.parent.name for path in (tmp_path / "cache").glob("*/*")} == {"locks"}


def assert_good(folder, checkpoint):
    """The files are, to the bit, those of an undisturbed export."""
    manifest, expected = Manifest.load(folder), Manifest.load(export(checkpoint("llama"), *exporters.TARGET))
    manifest.verify(folder)
    assert [manifest.files[name] == expected.files[name] for name in expected.files if name != "model.vmfb"] == [
        True
    ] * 3
    assert not list(folder.parent.parent.glob("*/*.partial-*"))


def test_an_export_killed_at_each_stage_is_finished_by_the_next(checkpoint, tmp_path, monkeypatch):
    for stage in [*STAGES, "digest_files"]:
        (process := exporters.start(checkpoint("llama"), tmp_path / "cache", tmp_path / "log", stage)).join()
        assert process.exitcode == -signal.SIGKILL, (tmp_path / "log").read_text()
        assert "Built" not in (tmp_path / "log").read_text()
        assert [".partial-" in path.name for path in (tmp_path / "cache/builds").iterdir()] == [True]
    with monkeypatch.context() as patch:
        forbid(patch, *STAGES)
        folder = export(checkpoint("llama"), *exporters.TARGET, "--artifacts", tmp_path / "cache")
    assert_good(folder, checkpoint)


def test_exports_at_once_do_the_work_once(checkpoint, llama_copy, tmp_path):
    """Two want the same build, and a third wants their module for other weights."""
    models, logs = [checkpoint("llama"), checkpoint("llama"), llama_copy], [tmp_path / f"{i}.log" for i in range(3)]
    for process in [exporters.start(model, tmp_path / "cache", log) for model, log in zip(models, logs, strict=True)]:
        process.join()
        assert process.exitcode == 0
    said = [log.read_text() for log in logs]
    assert [sum(stage in each for each in said) for stage in ("Packing", "Tracing", "Compiling")] == [2, 1, 1]
    first, second, third = (tmp_path / each.splitlines()[-1] for each in said)
    assert first == second != third
    for folder in (first, third):
        assert_good(folder, checkpoint)


def test_too_little_disk_is_refused_before_writing(llama_copy, monkeypatch):
    forbid(monkeypatch, *STAGES)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: SimpleNamespace(free=2e6))
    assert "MB of disk, and the cache's has 2.0 MB free" in export_error(llama_copy)


def test_a_download_that_will_not_fit_is_warned_of(tmp_path, monkeypatch, capsys):
    """13.5 GB of f16 weights and 4 GB of packed ones, on one disk."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPES["7b"]}))
    with torch.device("meta"):
        model = Model(read_spec(tmp_path), "int4", "f16", "gpu")
    for free, warning in [(18e9, ""), (17e9, "warning: the download is about 13.5 GB, and only 13.0 GB")]:
        monkeypatch.setattr(resources.shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        resources.check_disk(model, tmp_path, CheckpointSource("owner/name", tmp_path, "1" * 40))
        assert capsys.readouterr().err.partition(" of disk")[0] == warning


def test_too_little_memory_is_warned_of_first(llama_build, llama_copy, monkeypatch, capsys):
    monkeypatch.setattr(resources.hardware, "host_memory", lambda: 100_000)
    capsys.readouterr()
    assert export(llama_copy).is_dir()
    assert capsys.readouterr().err.startswith("warning: with a cache of 512 tokens this build needs 0.2 MB of memory")
