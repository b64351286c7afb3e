"""A full disk, SIGTERM and a failed step: each gives a clear message, and leaves its cache whole."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import numpy as np
import openai
import pytest
import torch

from aot.build import parts, pipeline
from aot.cache import store
from aot.checkpoint import hub
from aot.methods.saving import ResumeState
from runtime import Engine, IngotError
from runtime.executor import module
from runtime.format.batch import Batch
from runtime.format.manifest import Column, Manifest
from runtime.scheduler.request import Prompt
from runtime.system import child
from tests.conftest import GREEDY, INGOT, export, export_error, random_tokens, run
from tests.support import tiny
from tests.support.serving import ENDLESS, serving
from tests.support.tuning import ingot, ingot_error, tuned

# It compiles in a moment, and still has a kernel to link.
SMALL_MLIR = """func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = arith.mulf %x, %x : tensor<8xf32>
  return %y : tensor<8xf32>
}"""
POISON = 399  # A token whose keys and values overflow f16.


class Disk:
    def __init__(self, folder):
        self.folder, self._filler = folder, folder / "filler"

    def fill(self, left=0):
        """If the bytes `left` are None, it takes no more names either."""
        self._filler.mkdir()
        with (self._filler / "bytes").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.folder).free - (left or 0))
        with suppress(OSError):
            for number in count() if left is None else ():
                (self._filler / str(number)).touch()

    def fill_before(self, patch, owner, name, left=0):
        def fill_and_call(*arguments, call=getattr(owner, name), **options):  # noqa: B008
            if not self._filler.exists():
                self.fill(left)
            return call(*arguments, **options)

        patch.setattr(owner, name, fill_and_call)

    def make_room(self):
        shutil.rmtree(self._filler)


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if sys.platform != "linux" or run(["mount", "-t", "tmpfs", "-o", "size=64m,nr_inodes=200", "-", folder]).returncode:
        pytest.skip("needs Linux and the right to mount a small tmpfs, which root has")
    yield Disk(folder)
    run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS) * 60)
    return path


def seeded(cache, llama_build, *kinds):
    """With these of the build's parts."""
    for part in Manifest.load(llama_build).parts:
        if part.startswith(kinds):
            shutil.copytree(llama_build.parent.parent / part, cache / part)
    return cache


def assert_whole(cache):
    """A calibration's progress is kept on purpose."""
    assert [each.name for each in cache.glob("*/*.partial-*") if not each.name.endswith("-kept")] == []
    for folder in cache.glob("builds/*"):
        Manifest.load(folder).verify(folder)
    assert all(store._is_whole_part(each) for kind in store.PARTS for each in cache.glob(f"{kind}/{'?' * 16}"))


def small_module(patch):
    patch.setattr(pipeline, "trace", lambda _, path, __: path.write_text(SMALL_MLIR))


# Where the disk fills, the bytes that it has left, and the export's options. Another precision needs another module.
STAGES = {
    "locks": (store, "lock_cache", None, []),
    "weights": (pipeline, "write_weights", 0, []),
    "half the weights": (pipeline, "write_weights", 16384, []),
    "safetensors": (pipeline, "write_weights", 16384, ["--external-weights=safetensors"]),
    "known answer": (pipeline, "compute_answer", 0, []),
    "calibration": (ResumeState, "by_layer", 4096, ["--calibration=text.txt"]),
    "mlir": (pipeline, "trace", 8192, ["--precision=f32"]),
    "vmfb": (parts, "compile_module", 4096, ["--precision=f32"]),
    "links": (store, "link", None, []),
    "tokenizer": (store, "link", 0, []),
    "manifest": (pipeline, "digest_files", 0, []),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_disk_that_fills_during_an_export(disk, stage, llama_build, checkpoint, llama_copy, text, monkeypatch):
    owner, name, left, options = STAGES[stage]
    cache = seeded(disk.folder / "cache", llama_build, "mlir", "vmfb")
    earlier, options = export(checkpoint("llama"), "--artifacts", cache), [*options, "--artifacts", cache]
    monkeypatch.chdir(text.parent)
    with monkeypatch.context() as patch:
        if stage != "mlir":
            small_module(patch)
        disk.fill_before(patch, owner, name, left)
        assert export_error(llama_copy, *options) == f"error: The disk that holds {cache} is full. {store.MORE_ROOM}"
    assert list(cache.glob("builds/*")) == [earlier]
    assert_whole(cache)
    disk.make_room()
    small_module(monkeypatch)
    assert export(llama_copy, *options).is_dir()
    assert_whole(cache)


def test_the_compiler_is_not_blamed_for_a_full_temporary_folder(disk, llama_copy, tmp_path, monkeypatch):
    small_module(monkeypatch)
    monkeypatch.setenv("TMPDIR", str(disk.folder))
    disk.fill()
    message = export_error(llama_copy, "--artifacts", tmp_path / "cache")
    assert message.startswith(f"error: The disk that holds {disk.folder} is full. Make room, or set TMPDIR")
    assert_whole(tmp_path / "cache")


def test_the_network_is_not_blamed_for_a_download_that_fills_the_disk(monkeypatch):
    def download(*_, **__):
        raise RuntimeError("Data processing error: No space left on device (os error 28)")

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert "is full. Make room, or set HF_HOME" in export_error("owner/name")


def test_a_child_is_heard_with_no_temporary_folder(monkeypatch):
    """It says more than a pipe holds."""
    monkeypatch.setattr("tempfile.tempdir", os.devnull)
    for watch in (None, lambda _: None):
        assert child.run([sys.executable, "-Sc", "print('x' * 99999)"], os.environ, watch) == (0, "x" * 99999 + "\n")


def test_a_build_can_be_removed_from_a_full_disk(disk, llama_build, checkpoint):
    cache = seeded(disk.folder / "cache", llama_build, "mlir", "vmfb")
    folder = export(checkpoint("llama"), "--artifacts", cache)
    disk.fill(None)
    ingot("cache", "remove", folder, "--artifacts", cache)
    assert [each.name for each in cache.glob("*/*")] == ["cache.lock"]


@pytest.mark.parametrize(
    "command",
    [
        "delta create --base MODEL --finetune TUNED --steps=0 --calibration TEXT",
        "calibrate MODEL --calibration TEXT",
        pytest.param("draft train MODEL --minutes=0.05", marks=pytest.mark.slow),
    ],
)
def test_a_full_disk_leaves_no_half_output(disk, command, checkpoint, text, tmp_path):
    finetune = tiny.save(tuned(tiny.random_model("llama"), seed=1), tmp_path / "tuned")
    names = {"MODEL": checkpoint("llama"), "TUNED": finetune, "TEXT": text}
    words = [*(names.get(each, each) for each in command.split()), "-o", output := disk.folder / "output"]
    disk.fill()
    assert ingot_error(*words).startswith(f"error: The disk that holds {output} is full. Make room")
    assert not [each for each in disk.folder.glob("output*") if not (each / "unfinished").exists()]
    disk.make_room()
    assert str(output) in ingot(*words)


def members(group):
    """The living processes of a group, by name."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = path.read_text().partition("(")[2].rpartition(")")
            state, _, own_group = rest.split()[:3]
            found |= {name: int(path.parent.name)} if int(own_group) == group and state != "Z" else {}
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the compiler in /proc")
@pytest.mark.parametrize(
    "command",
    [
        pytest.param([*INGOT, "bench"], id="parent"),
        pytest.param([sys.executable, "-m", "aot.export", "--model"], id="export", marks=pytest.mark.slow),
    ],
)
def test_sigterm_ends_an_export_and_its_compiler(command, llama_build, checkpoint, tmp_path):
    """The compiler is held still, so that it cannot finish first."""
    cache = seeded(tmp_path / "cache", llama_build, "mlir")
    words = [*command, checkpoint("llama"), "--artifacts", cache]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            while not (compiler := members(process.pid).get("iree-compile")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            os.kill(compiler, signal.SIGSTOP)
            process.terminate()
            assert (process.wait(60), members(process.pid)) == (143, {})
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        said = process.stderr.read()
    assert said.endswith("\nStopped by SIGTERM.\n")
    assert said.count("SIGTERM") == 1
    assert_whole(cache)
    assert [each.parent.name for each in sorted(cache.glob("*/*")) if each.is_dir()] == ["mlir", "weights"]


def test_a_second_sigterm_does_not_cut_the_tidying_short(llama_copy, tmp_path, monkeypatch):
    def write_half(_, __, path, packed):
        try:
            path.write_bytes(b"half")
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            (tmp_path / "tidied").touch()

    monkeypatch.setattr(pipeline, "write_weights", write_half)
    with pytest.raises(SystemExit, match="143"):
        export(llama_copy, "--artifacts", tmp_path / "cache")
    assert (tmp_path / "tidied").exists()
    assert {each.parent.name for each in (tmp_path / "cache").glob("*/*")} == {"locks"}
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_sigterm_to_a_server_with_replies_running_and_waiting(roomy, is_cut_off):
    """One connection takes 60 of the 64 places, and soon the cache. So none of eight clients ends before it leaves."""
    length = 4000 if is_cut_off else 400

    def ask(seed):
        options = {"max_tokens": length, "extra_body": {"ignore_eos": True}}
        try:
            if seed % 2:
                return server.complete(random_tokens(9, seed), **options).usage.completion_tokens
            stream = server.chat(stream=True, stream_options={"include_usage": True}, **options)
            return list(stream)[-1].usage.completion_tokens
        except openai.APIError as error:
            return error.body["message"]

    with ThreadPoolExecutor(8) as pool, serving(folder := export(roomy)) as server, ExitStack() as crowd:
        crowd.enter_context(server.open(prompt="hi", n=60, **ENDLESS))
        server.wait_for_replies(60)
        endings = pool.map(ask, range(8))
        server.wait_for_replies(68)
        server.process.terminate()
        if is_cut_off:
            server.process.send_signal(signal.SIGINT)  # Two of a kind might arrive as one.
        else:
            crowd.close()
        assert set(endings) == {"The server is shutting down. Try again once it is back." if is_cut_off else length}
        assert (server.process.wait(60), server.log()) == (0, "")
    Manifest.load(folder).verify(folder)


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Only one token has the first feature, and the first layer makes far too much of it."""
    model = tiny.random_model("llama")
    with torch.no_grad():
        embedding, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
        embedding[:, 0], embedding[POISON, 0] = 0, 100
        attention.k_proj.weight[:, 0] = attention.v_proj.weight[:, 0] = 50_000
    return export(tiny.save(model, tmp_path_factory.mktemp("overflowing")))


def raising(error):
    """From the call of a batch that has the token, once its slots have been written."""

    def spoil(patch):
        def causal(*arguments, make=Batch.causal):
            tables.append((batch := make(*arguments)).metadata)
            return batch

        def call(*arguments, invoke=module.call_as_batch_thread):
            invoke(*arguments)
            if POISON in tables[-1][:, Column.TOKEN]:
                raise error

        tables = []
        patch.setattr(Batch, "causal", causal)
        patch.setattr(module, "call_as_batch_thread", call)

    return spoil


def too_large(patch):
    def causal(runs, reach, make=Batch.causal):
        return np.empty(2**60, np.uint8) if any(POISON in each.tokens for each in runs) else make(runs, reach)

    patch.setattr(Batch, "causal", causal)


FAULTS = {
    "overflow": (lambda _: None, "not finite. f16 may have overflowed"),
    "IREE": (raising(RuntimeError("hal.c:12: INTERNAL; device lost")), r"in a step \(INTERNAL; device lost\). Export"),
    "memory in the call": (raising(MemoryError()), r"in a step \(MemoryError\). It is out of memory"),
    "memory for the batch": (too_large, "ran out of memory in a step. Free some"),
}


@pytest.mark.parametrize("window", [None, 48])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_step_harms_no_other_reply_and_no_later_one(overflowing, fault, window, monkeypatch):
    """The cache is small, so later replies get the slots that the failed ones filled with infinities."""

    def replies(engine, *prompts):
        sinks, options = engine.limits.sinks(), {"max_tokens": 20, "ignore_eos": True, "logprobs": 1}
        started = [engine.reply(engine.registry.base, Prompt(each, sinks), GREEDY, **options) for each in prompts]
        streams = [each.pieces() for each in started]
        assert [next(each) for each in streams] == [""] * len(prompts)
        return streams, started

    def outcome(stream, reply):
        return [(reply.progress.token, reply.progress.logprob) for _ in stream if reply.progress.token is not None]

    def fresh(prompt):
        (stream,), (reply,) = replies(Engine(overflowing, window=window), prompt)
        return outcome(stream, reply)

    spoil, message = FAULTS[fault]
    prefix, other = [each % POISON for each in random_tokens(30)], [5, 6]
    bad, later = [[*prefix, POISON, *range(3, 12)], [POISON] * 9], [[*prefix, 7], [8], other]
    expected, engine = list(map(fresh, later)), Engine(overflowing, window=window, cache_slots=128)
    with monkeypatch.context() as patch:
        spoil(patch)
        (good, *failing), (reply, *_) = replies(engine, other, *bad)
        assert outcome(good, reply) == expected[-1]
        for stream in failing:
            with pytest.raises(IngotError, match=message):
                list(stream)
    assert engine.scheduler.stats()[:3] == (0, 0, 0)
    streams, started = replies(engine, *later)
    assert list(map(outcome, streams, started)) == expected
    assert started[0].cached_tokens > 0
    assert engine.scheduler.stats()[:3] == (0, 0, 0)
    engine.scheduler._prefix_cache.evict_lru(0)
    assert engine.scheduler.stats().slots_cached == 0
