"""`ingot cache`."""

import json
import os
import shutil

import pytest

from aot import keys, store
from runtime import Engine
from runtime.manifest import Manifest
from tests.conftest import EXACT, export
from ui.cli import main


@pytest.fixture
def cache(checkpoint, parrot, artifacts, tmp_path, monkeypatch):
    """Three builds in a cache of their own. The first and the last have one module."""
    wanted = [(checkpoint("llama"),), (checkpoint("llama"), *EXACT), (parrot,)]
    for part in {part for each in wanted for part in Manifest.load(export(*each)).parts}:
        shutil.copytree(artifacts / part, tmp_path / part)
    monkeypatch.setenv("INGOT_ARTIFACTS", str(tmp_path))
    return [export(*each) for each in wanted]


@pytest.fixture
def ingot_cache(capsys):
    def command(*arguments):
        capsys.readouterr()
        main(["cache", *map(str, arguments)])
        return capsys.readouterr().out

    return command


def entries(folder):
    return {path.relative_to(folder).as_posix() for path in folder.glob("*/*") if path.is_dir()}


def kept_for(*builds):
    return {name for each in builds for name in [f"builds/{each.name}", *Manifest.load(each).parts]}


def test_list_shows_sizes_and_counts_shared_files_once(cache, ingot_cache, tmp_path):
    listed = json.loads(ingot_cache("list", "--json"))
    sizes = {str(each): sum(path.stat().st_size for path in each.iterdir()) for each in cache}
    assert {each["folder"]: each["size"] for each in listed["builds"]} == sizes
    files = [path.stat() for name in entries(tmp_path) for path in (tmp_path / name).iterdir()]
    assert listed["size"] == pytest.approx(sum(each.st_size / each.st_nlink for each in files))
    line = next(line for line in ingot_cache("list").splitlines() if line.startswith(cache[1].name))
    assert line.split()[1:4] == [f"{sizes[str(cache[1])] / 1e6:.1f}", "MB", "current"]


def test_remove_keeps_what_other_builds_use(cache, ingot_cache, checkpoint, parrot, tmp_path):
    running = Engine(cache[0])
    before = running.logits([5, 6])
    assert ingot_cache("remove", cache[0].name).startswith(f"Removed {cache[0].name}\nFreed 0.")
    assert entries(tmp_path) == kept_for(*cache[1:])
    assert (running.logits([5, 6]) == before).all()
    ingot_cache("remove", checkpoint("llama"))
    assert entries(tmp_path) == kept_for(cache[2])
    ingot_cache("remove", cache[2])
    assert entries(tmp_path) == set()


def test_prune_takes_only_what_is_of_no_use(cache, ingot_cache, tmp_path, monkeypatch):
    os.truncate(cache[1] / "model.vmfb", 5)
    for name in (f"weights/{'0' * 16}", f"vmfb/{'1' * 16}.partial-x", "weights/my own", "builds/my own"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_bytes(bytes(10**6))
    assert "would free 2.0 MB" in ingot_cache("list")
    monkeypatch.setattr(keys, "toolchain", dict)
    ingot_cache("prune")
    assert entries(tmp_path) == kept_for(cache[0], cache[2]) | {"weights/my own", "builds/my own"}
    ingot_cache("prune", "--outdated")
    assert entries(tmp_path) == {"weights/my own", "builds/my own"}


def test_nothing_is_removed_on_a_wrong_name_or_during_an_export(cache, ingot_cache, llama_build, tmp_path):
    before = entries(tmp_path)
    for name in ("nope", "", "..", tmp_path / "builds", llama_build):
        with pytest.raises(SystemExit, match="has no build or model"):
            ingot_cache("remove", cache[0].name, name)
    with store.holding(tmp_path), pytest.raises(SystemExit, match="An export is using"):
        ingot_cache("remove", cache[0].name)
    assert entries(tmp_path) == before


def test_an_absent_cache_is_empty(ingot_cache, tmp_path):
    assert ingot_cache("list", "--artifacts", tmp_path / "none").startswith("No builds.")
    assert ingot_cache("--artifacts", tmp_path / "none", "prune") == "Freed 0.0 MB.\n"
    assert not (tmp_path / "none").exists()
