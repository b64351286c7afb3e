"""A calibration takes hours, so it is made once, goes on after a stop, and is removed only by name."""

import json
import os
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from aot.build import parts, pipeline
from aot.cache import keys, store, upkeep
from aot.methods.gptq import calibration, keying, text
from aot.methods.saving import ResumeState
from runtime.format.manifest import Manifest
from tests.conftest import ROOT, export, export_error
from tests.support import tiny
from tests.support.releases import run_released
from tests.support.tuning import ingot


@pytest.fixture
def cache(llama_build, artifacts, tmp_path, monkeypatch):
    """A cache of the test's own, which starts with the tiny Llama's module."""
    for part in Manifest.load(llama_build).parts:
        if not part.startswith("weights"):
            shutil.copytree(artifacts / part, tmp_path / "cache" / part)
    monkeypatch.setenv("INGOT_ARTIFACTS", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def notes(tmp_path):
    words = random.Random(0).choices(" ".join(tiny.CORPUS).split(), k=2500)
    (tmp_path / "notes.txt").write_text(" ".join(words), encoding="utf-8")
    return tmp_path / "notes.txt"


class Layers(list):
    """The numbers of the layers that were rounded. `before` maps such a list to what happens when it is reached."""

    def __init__(self):
        self.before = {}


@pytest.fixture
def layers(monkeypatch):
    def noted(model, number, *others, call=calibration.through_layer):
        done.append(number)
        done.before.get(tuple(done), lambda: None)()
        call(model, number, *others)

    done = Layers()
    monkeypatch.setattr(calibration, "through_layer", noted)
    return done


@pytest.fixture
def little_text(monkeypatch):
    monkeypatch.setattr(text, "LENGTH", 64)


def stop(*_):
    raise KeyboardInterrupt


def stopped_export(*arguments):
    with pytest.raises(SystemExit, match="130"):
        export(*arguments)


def double_weights(folder):
    path = folder / "model.safetensors"
    doubled = {name: tensor * 2 for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(doubled, path, {"format": "pt"})


def test_only_other_contents_start_a_calibration_again(
    cache, llama_copy, notes, layers, little_text, tmp_path, monkeypatch
):
    first = export(llama_copy, "--calibration", notes)
    (llama_copy / "model.safetensors").chmod(0o600)
    os.utime(notes, (0, 0))
    moved = shutil.copytree(llama_copy, tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.setattr(keys, "_ROOT", source := tmp_path / "source")
        for package in ("aot", "runtime"):
            shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
        for path in (source / "aot/methods/gptq").glob("*.py"):
            path.write_text(path.read_text() + "# A comment.\n")
        again = [export(each, "--calibration", notes) for each in (llama_copy, moved)]
    assert layers == [0, 1]
    assert first not in again
    assert {(each / "weights.irpa").read_bytes() for each in again} == {(first / "weights.irpa").read_bytes()}

    notes.write_text("Other words. " + notes.read_text())
    export(moved, "--calibration", notes)
    double_weights(moved)
    export(moved, "--calibration", notes)
    monkeypatch.setattr(keying, "VERSION", keying.VERSION + 1)
    export(moved, "--calibration", notes, "--external-weights=safetensors")
    assert layers == [0, 1] * 4


def test_a_models_own_text_survives_a_stop_and_new_sampling_settings(
    cache, llama_copy, layers, little_text, monkeypatch
):
    def write_and_stop(state, name, tensors, write=ResumeState.write):
        write(state, name, tensors)
        if len(tensors["tokens"]) == 5:
            stop()

    with monkeypatch.context() as patch:
        patch.setattr(ResumeState, "write", write_and_stop)
        stopped_export(llama_copy, "--calibration=auto")
    (folder,) = cache.glob("calibrations/*")
    begun = ResumeState(folder).read("written")["tokens"]
    layers.before[0, 1] = stop
    stopped_export(llama_copy, "--calibration=auto")
    whole = ResumeState(folder).read("text")["tokens"]
    assert torch.equal(ResumeState(folder).read("written")["tokens"][:5], begun)
    assert torch.equal(whole[4], begun[4]), "the first four have the built-in text"
    assert len(whole.unique(dim=0)) == 16

    tiny.edit_json(llama_copy / "generation_config.json", do_sample=True, temperature=0.3)
    assert Manifest.load(export(llama_copy, "--calibration=auto")).text.sampling == {"temperature": 0.3}
    assert layers == [0, 1, 1]


def test_a_stop_while_a_finished_calibration_is_hashed_loses_nothing(
    cache, llama_copy, notes, layers, little_text, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(store, "digest_files", stop)
        stopped_export(llama_copy, "--calibration", notes)
    export(llama_copy, "--calibration", notes)
    assert layers == [0, 1]


def test_work_on_weights_that_were_replaced_meanwhile_is_not_kept(
    cache, checkpoint, llama_copy, notes, layers, little_text
):
    layers.before[0,] = lambda: (llama_copy / "model.safetensors").chmod(0o600)
    layers.before[0, 1] = lambda: double_weights(llama_copy)
    assert "changed during the calibration" in export_error(llama_copy, "--calibration", notes)
    export(checkpoint("llama"), "--calibration", notes)
    assert layers == [0, 1, 1]


def test_pruning_keeps_calibrations_and_says_so(cache, llama_copy, notes, layers, little_text, monkeypatch):
    """One is stopped, and the other is finished but has no build."""
    layers.before[0, 1] = stop
    stopped_export(llama_copy, "--calibration", notes)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "write_weights", stop)
        stopped_export(llama_copy, "--calibration", notes, "--quantization=int8")
    (cache / "weights" / f"{'0' * 16}.partial-x").mkdir()
    listed = {each["state"]: each for each in json.loads(ingot("cache", "list", "--json"))["calibrations"]}
    assert listed["finished"]["options"] == f"--calibration={notes} --quantization=int8"

    said = ingot("cache", "prune", "--outdated")
    assert f"Removed the unused weights/{'0' * 16}.partial-x\n" in said
    for state in ("finished", "unfinished"):
        assert f"Kept the {state} calibration {listed[state]['name']} (" in said
    assert said.count(f" of {llama_copy}. `ingot cache remove ") == 2
    assert "Removed the finished calibration" in ingot("cache", "remove", listed["finished"]["name"])
    assert [each.name for each in upkeep.calibrations(cache)] == [listed["unfinished"]["name"]]
    assert "Removed the unfinished calibration" in ingot("cache", "remove", llama_copy)
    assert [each.name for each in cache.glob("*/*")] == ["cache.lock"]


def test_removing_a_model_leaves_anothers_calibration(cache, checkpoint, notes, little_text, tmp_path):
    """C is a copy of B, so they share one."""
    a, b = (shutil.copytree(checkpoint("llama"), tmp_path / each / "final") for each in "AB")
    double_weights(b)
    c = shutil.copytree(b, tmp_path / "C/final")
    built = {each: export(each, "--calibration", notes) for each in (a, b, c)}
    assert len(upkeep.calibrations(cache)) == 2
    assert "Removed the finished calibration" in ingot("cache", "remove", a)
    assert "Kept the finished calibration" in ingot("cache", "remove", b)
    assert [each.folder for each in upkeep.builds(cache)] == [built[c]]
    assert "Kept the finished calibration" in ingot("cache", "remove", built[c].name)
    assert [each.sources for each in upkeep.calibrations(cache)] == [{str(b), str(c)}]
    ingot("cache", "remove", b, c)
    assert not upkeep.calibrations(cache)


# Stops its first export in the second layer, and the other once its calibration is finished.
RELEASED_EXPORTS = """
import sys
from contextlib import suppress
from aot import build, export
from aot.gptq import calibration

def stop(*_):
    raise KeyboardInterrupt

def attempt(*options):
    with suppress(SystemExit):
        export.main(["--model", model, *options])

model, notes = sys.argv[1:]
through_layer = calibration.through_layer
calibration.through_layer = lambda *given: stop() if given[2] else through_layer(*given)
attempt("--calibration", notes)
calibration.through_layer, build.write_weights = through_layer, stop
attempt("--calibration", notes, "--bits=6")
"""


def test_the_releases_calibrations_stay_until_they_are_named(released, cache, llama_copy, notes, layers, monkeypatch):
    """They have no input scales, so they would make a build that is worse than the default."""
    tiny.edit_json(llama_copy / "config.json", max_position_embeddings=128)
    run_released(released, "-c", RELEASED_EXPORTS, llama_copy, notes, env={"OMP_NUM_THREADS": "1"})
    old = upkeep.calibrations(cache)
    assert sorted(each.state for each in old) == ["finished", "unfinished"]
    monkeypatch.setattr(pipeline, "trace", lambda _, path, __: path.touch())
    monkeypatch.setattr(parts, "compile_module", lambda _, path, __: path.touch())
    export(llama_copy, "--calibration", notes)
    assert layers == [0, 1]
    assert ingot("cache", "prune", "--outdated").count("calibration ") == 3
    ingot("cache", "remove", *(each.name for each in old))
    assert [each.sources for each in upkeep.calibrations(cache)] == [{str(llama_copy)}]
