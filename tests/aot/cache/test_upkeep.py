"""`ingot cache`."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from aot.cache import keys, store, upkeep
from runtime import Engine
from runtime.format.manifest import Manifest
from tests.conftest import EXACT, export
from ui.cli import main
from ui.terminal.inventory import BUILD_HEADINGS, build_cells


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
    with store.lock_cache(tmp_path), pytest.raises(SystemExit, match="An export is using"):
        ingot_cache("remove", cache[0].name)
    assert entries(tmp_path) == before


@pytest.fixture
def finals(llama_build, checkpoint, artifacts, tmp_path, monkeypatch):
    """The builds of A/final and B/final, in a cache of their own."""
    for part in Manifest.load(llama_build).parts:
        if not part.startswith("weights"):
            shutil.copytree(artifacts / part, tmp_path / "cache" / part)
    monkeypatch.setenv("INGOT_ARTIFACTS", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return [export(shutil.copytree(checkpoint("llama"), f"{each}/final")) for each in "AB"]


@pytest.mark.parametrize("name", ["A/final", "./A/final/", "B/../A/final", "link", "deleted"])
def test_a_model_is_known_by_its_resolved_path(finals, ingot_cache, tmp_path, name):
    (tmp_path / "link").symlink_to("A/final")
    if name == "deleted":
        shutil.rmtree(name := "A/final")
    assert ingot_cache("remove", name).startswith(f"Removed {finals[0].name}\nFreed")
    assert entries(tmp_path / "cache") == kept_for(finals[1])
    with pytest.raises(SystemExit, match="has no build or model"):
        ingot_cache("remove", name)


def test_an_ambiguous_name_is_refused(finals, ingot_cache, tmp_path):
    with pytest.raises(SystemExit, match=f"ambiguous: it could mean {tmp_path}/A/final or {tmp_path}/B/final"):
        ingot_cache("remove", "final")
    hub_build = shutil.copytree(finals[0], finals[0].with_name(f"{finals[0].name}-{'1' * 10}"))
    replace(Manifest.load(hub_build), model="A/final", revision="1" * 40).save(hub_build)
    shutil.rmtree("A")
    with pytest.raises(SystemExit, match=f"ambiguous: it could mean {tmp_path}/A/final or A/final"):
        ingot_cache("remove", "A/final")
    ingot_cache("remove", tmp_path / "A/final")
    assert entries(tmp_path / "cache") == kept_for(finals[1], hub_build)
    ingot_cache("remove", "A/final")
    assert entries(tmp_path / "cache") == kept_for(finals[1])


def test_the_lists_tell_builds_apart_and_a_build_carries_no_path(finals, ingot_cache, tmp_path):
    other = export("A/final", "--external-weights=safetensors")
    expected = {
        finals[0].name: [f"{tmp_path}/A/final"],
        other.name: [f"{tmp_path}/A/final", "--external-weights=safetensors"],
        finals[1].name: [f"{tmp_path}/B/final"],
    }
    assert {line.split()[0]: line.split()[6:] for line in ingot_cache("list").splitlines()[1:4]} == expected
    rows = [
        dict(zip(BUILD_HEADINGS, build_cells(each, each.name), strict=True))
        for each in upkeep.builds(tmp_path / "cache")
    ]
    assert {each["Name"]: [each["Source"], *each["Options"].split()] for each in rows} == expected
    assert not any(bytes(tmp_path) in path.read_bytes() for path in finals[0].iterdir())


@pytest.mark.parametrize("record", [None, "{", "[]", '{"format_version": 2, "sources": ["A/final"]}'])
def test_a_build_without_a_record_is_never_taken_for_a_folders(finals, ingot_cache, tmp_path, record):
    """The release kept no records."""
    for path in (tmp_path / "cache/sources").iterdir():
        path.write_text(record) if record else path.unlink()
    assert ingot_cache("list").count("final (path not recorded)") == 2
    for name, advice in [("A/final", "Give the name of each build"), ("final", "is ambiguous")]:
        with pytest.raises(SystemExit, match=advice) as refusal:
            ingot_cache("remove", name)
        assert all(each.name in str(refusal.value) for each in finals)
    export("A/final", "--external-weights=safetensors")
    assert ingot_cache("remove", "A/final").count("path is not recorded") == 2
    ingot_cache("remove", finals[0].name)
    assert entries(tmp_path / "cache") == kept_for(finals[1])
    ingot_cache("remove", "final")
    assert entries(tmp_path / "cache") == set()


def test_an_absent_cache_is_empty(ingot_cache, tmp_path):
    assert ingot_cache("list", "--artifacts", tmp_path / "none").startswith("No builds.")
    assert ingot_cache("--artifacts", tmp_path / "none", "prune") == "Freed 0.0 MB.\n"
    assert not (tmp_path / "none").exists()
