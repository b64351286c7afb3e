"""A build's files change under a loaded model. It gives the same answers or an error, and is never killed."""

import fcntl
import gc
import os
import shutil
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest

from runtime import Engine, IngotError
from runtime.executor import build_file, memory, module
from runtime.format.batch import Chunk
from tests.conftest import export, random_tokens
from tests.support.drafting import save_head

CHANGED = "was changed while the model was loaded"
TOKENS = list(range(400))  # Every row of the embedding.


def overwrite(path):
    """In place, and under the old size and modification time."""
    status = path.stat()
    time.sleep(0.02)  # Past the tick of the clock that stamps files.
    with path.open("r+b") as file:
        file.write(np.random.default_rng(0).bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


@pytest.fixture(params=["copied", "huge pages", "mapped"])
def holding(request, monkeypatch):
    """How the weights are held."""
    monkeypatch.setenv("INGOT_MAP_WEIGHTS", "1" if request.param == "mapped" else "")
    if request.param == "huge pages":
        monkeypatch.setattr(memory, "_MIN_FOR_HUGE_PAGES", 0)
        monkeypatch.setattr(memory, "_has_huge_pages", lambda: True)
    return request.param


@pytest.fixture(scope="module")
def drafted(checkpoint, tmp_path_factory):
    return export(checkpoint("llama"), "--draft", save_head(tmp_path_factory.mktemp("head")))


@pytest.fixture
def copy(drafted, tmp_path):
    return shutil.copytree(drafted, tmp_path / "build")


def model_logits(engine):
    return engine.logits(TOKENS)


def head_logits(engine):
    states = np.ones((400, 64), np.float32)
    return engine.scheduler.speculator.drafter.forward([(Chunk(TOKENS, range(400), 400), states)])[0].copy()


@pytest.mark.parametrize("change", [overwrite, truncate])
@pytest.mark.parametrize(("name", "logits"), [("weights.irpa", model_logits), ("draft.irpa", head_logits)])
def test_changed_weights_never_change_an_answer(drafted, copy, holding, change, name, logits):
    expected, engine = logits(Engine(drafted)), Engine(copy)
    change(copy / name)
    if holding == "copied":
        np.testing.assert_array_equal(logits(engine), expected)
        return
    for _ in range(2):
        with pytest.raises(IngotError, match=f"{name} {CHANGED}"):
            logits(engine)
    shutil.copyfile(drafted / name, copy / name)
    np.testing.assert_array_equal(logits(engine), expected)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_no_other_file_is_read_after_the_load(drafted, copy, holding, change):
    engine, untouched = Engine(copy), Engine(drafted)
    for path in copy.iterdir():
        if path.suffix != ".irpa":
            change(path)
    for logits in (model_logits, head_logits):
        np.testing.assert_array_equal(logits(engine), logits(untouched))
    assert engine.prompts.text("The fox", add_special=True) == untouched.prompts.text("The fox", add_special=True)


def test_what_leaves_the_contents_alone_disturbs_nothing(llama_build, copy, holding, tmp_path, monkeypatch):
    engine, expected, path = Engine(copy), model_logits(Engine(llama_build)), copy / "weights.irpa"
    os.utime(path, (0, 0))
    np.testing.assert_array_equal(model_logits(engine), expected)
    monkeypatch.setattr(build_file, "opened_sha256", lambda _: pytest.fail("The file was hashed again."))
    (tmp_path / "other").write_bytes(b"other")
    for change in [
        lambda: path.chmod(0o400),
        lambda: (tmp_path / "link").hardlink_to(path),
        lambda: (tmp_path / "other").replace(path),
    ]:
        change()
        np.testing.assert_array_equal(model_logits(engine), expected)


def test_a_file_that_changes_between_its_check_and_its_load_is_refused(copy, holding, monkeypatch):
    def change_and_load(*arguments, load=module.Parameters):
        overwrite(copy / "weights.irpa")
        return load(*arguments)

    monkeypatch.setattr(module, "Parameters", change_and_load)
    with pytest.raises(IngotError, match=CHANGED):
        Engine(copy)


def test_a_step_is_not_trusted_if_the_file_changed_within_it(copy, monkeypatch):
    """As where there are no leases."""
    monkeypatch.setenv("INGOT_MAP_WEIGHTS", "1")
    monkeypatch.setattr(build_file.BuildFile, "_lease", lambda _: False)
    engine, call = Engine(copy), module.call_as_batch_thread
    monkeypatch.setattr(module, "call_as_batch_thread", lambda *given: overwrite(copy / "weights.irpa") or call(*given))
    with pytest.raises(IngotError, match=CHANGED):
        engine.logits([5])


def test_a_writer_waits_for_the_running_step(llama_build, copy, monkeypatch):
    """Cutting a mapped file short under a kernel would kill this process."""
    monkeypatch.setenv("INGOT_MAP_WEIGHTS", "1")
    engine, tokens, path, writers = Engine(copy), random_tokens(9), copy / "weights.irpa", []
    expected, (file,) = Engine(llama_build).logits(tokens), engine.step._modules[0]._parameters._mapped
    if not file._was_leased:
        pytest.skip("this file system gives no leases")

    def call_once_a_writer_waits(*arguments, call=module.call_as_batch_thread):
        writers.append(subprocess.Popen([sys.executable, "-Sc", "import sys; open(sys.argv[1], 'w')", path]))
        while writers[0].poll() is None and fcntl.fcntl(file._file, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            time.sleep(0.01)
        assert path.stat().st_size
        call(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(module, "call_as_batch_thread", call_once_a_writer_waits)
        np.testing.assert_array_equal(engine.logits(tokens), expected)
    assert writers[0].wait(30) == 0
    with pytest.raises(IngotError, match=CHANGED):
        engine.logits(tokens)


def test_weights_are_freed_with_their_engine_even_if_iree_still_has_their_handle(copy, holding, monkeypatch):
    """As one of its workers may, just after a step. Were that worker to free them, it would do so without the GIL."""
    monkeypatch.setattr(memory, "_copies", weakref.WeakValueDictionary())  # No other engine shares them.
    engine = Engine(copy)
    model_logits(engine)
    index = engine.step._modules[0]._parameters.index
    memories = list(map(weakref.ref, engine.step._modules[0]._parameters._memories))
    assert {each() is None for each in memories} == {False}
    del engine
    gc.collect()
    assert {each() is None for each in memories} == {True}
    assert len(index)
