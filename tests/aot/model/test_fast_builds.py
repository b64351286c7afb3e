"""Builds with the fast GPU kernels: how they are chosen, checked and called."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

from aot.kernels.gpu.fast import attention, tiles
from aot.targets import choose_target, portable_twin
from runtime import Engine, IngotError
from runtime.format.batch import Batch, Chunk
from runtime.format.known_answer import KnownAnswer
from runtime.format.manifest import FEW_TOKENS, Column, Manifest
from runtime.placement import trial
from runtime.system import hardware
from runtime.system.vulkan import Capabilities
from tests.conftest import EXACT, INGOT, PARROT_TEXT, ROOT, export, random_tokens, run

LIMITS = (2**27, 2**31)
SLOW = pytest.mark.slow


@pytest.fixture
def lavapipe():
    if not (found := [each for each in hardware.devices("vulkan")[:1] if each.is_software]):
        pytest.skip("not run: it needs lavapipe as the default device")
    return found[0]


@pytest.fixture
def fast_build(checkpoint, lavapipe):
    return export(checkpoint("llama"), "--backend=vulkan")


def pretend_vulkan(monkeypatch, *capabilities):
    records = [{"name": "A GPU", "path": "", "device_id": 1, "capabilities": each} for each in capabilities]
    monkeypatch.setattr(hardware, "_query", lambda _: [(each, "type: discrete-gpu") for each in records])


@pytest.mark.parametrize(
    ("capabilities", "name"),
    [
        (Capabilities(*LIMITS, 32, 16, True), "subgroup32-coop16"),
        (Capabilities(*LIMITS, 64, 0, True), "subgroup32"),
        (Capabilities(*LIMITS, 8, 0, True), "subgroup8"),
        (Capabilities(*LIMITS, 32, 0, False), "portable"),
        (Capabilities(*LIMITS), "portable"),
    ],
)
def test_a_vulkan_devices_features_choose_the_target(monkeypatch, capabilities, name):
    pretend_vulkan(monkeypatch, Capabilities(*LIMITS, 16, 0, True), capabilities)
    target, _ = choose_target("vulkan", None, "vulkan://1")
    assert (target.name, choose_target("vulkan", None)[0].name) == (name, "subgroup16")
    assert hardware.find_device("vulkan", "vulkan://1").mismatch(name, target.features) is None


@pytest.mark.parametrize(
    ("backend", "name", "lowering", "twin"),
    [
        ("cuda", "sm_60", "gpu", "sm_60"),
        ("cuda", "sm_62", "gpu", "sm_62"),  # Its PTX is sm_60's, which lacks dp4a.
        ("cuda", "turing", "dp4a", "turing-portable"),
        ("cuda", "sm_90", "mma", "sm_90-portable"),
        ("rocm", "gfx1151", "rdna3", "gfx1151-portable"),
        ("rocm", "gfx950", "cdna3", "gfx950-portable"),
        ("vulkan", "rdna3", "subgroup32-coop16", "portable"),
        ("vulkan", "valhall4", "gpu", "valhall4"),
    ],
)
def test_each_target_has_its_kernels_and_a_portable_twin(backend, name, lowering, twin):
    target = choose_target(backend, name)[0]
    assert (target.lowering, portable_twin(target).name, portable_twin(target).lowering) == (lowering, twin, "gpu")


def test_portable_on_cuda_takes_the_devices_architecture(pretend_gpus):
    pretend_gpus("gpu-compute-capability: 8.6")
    assert choose_target("cuda", "portable")[0].name == "sm_86-portable"
    assert "sm_86" in hardware.find_device("cuda", None).mismatch("sm_89-portable", ())


def test_the_manifest_records_the_features_and_a_device_must_have_them(fast_build, lavapipe, monkeypatch):
    manifest = Manifest.load(fast_build)
    assert (manifest.target, manifest.gpu_features) == (lavapipe.architecture, ["int8-dot", lavapipe.architecture])
    assert lavapipe.capabilities[:2] == LIMITS
    pretend_vulkan(monkeypatch, Capabilities(*LIMITS))
    with pytest.raises(IngotError, match=rf"A GPU lacks int8-dot, {manifest.target}\. Build the model on this"):
        Engine(fast_build)


@pytest.mark.parametrize("name", ["llama", "mistral"])  # The second has a sliding window.
def test_the_known_answer_reaches_every_kernel(checkpoint, name):
    """Its further batches are right for any kernels, so the CPU's must pass them too."""
    engine, batches = Engine(folder := export(checkpoint(name), *EXACT)), []
    manifest = replace(engine.manifest, gpu_features=["int8-dot"])
    assert KnownAnswer.load(folder).error(lambda batch: batches.append(batch) or engine.step(batch), manifest) < 1e-4
    sizes = [(each.longest_chunk, each.metadata[:, Column.LENGTH].max()) for each in batches]
    assert any(1 < tokens <= FEW_TOKENS for tokens, _ in sizes)
    assert any(tokens > tiles.TOKENS and keys > 32 for tokens, keys in sizes)
    assert any(tokens == 1 and keys > 900 for tokens, keys in sizes)
    assert any(each.metadata[:, Column.SINKS].any() and each.metadata[:, Column.TAIL_LENGTH].any() for each in batches)


@SLOW
@pytest.mark.parametrize("fault", ["the end of a tile", "the last split", "a run's keys"])
def test_the_known_answer_catches_a_fault_in(fault, one_layer, lavapipe, monkeypatch, tmp_path):
    if fault == "the end of a tile":
        monkeypatch.setattr(tiles.Tile, "token", lambda tile, place: (tile.first + place).min(tile.last - 1) % 63)
    elif fault == "the last split":
        monkeypatch.setattr(attention, "key_splits", lambda *_: 2)
        monkeypatch.setattr(attention, "total", lambda values: sum(values[2:], values[0]))
    else:
        monkeypatch.setattr(attention._Attention, "run", lambda self, first, end: (end - first, self.spans(first)))
    generators = (tiles.matmul, attention.split, attention.merge, attention.tiled)
    try:
        for each in generators:
            each.cache_clear()
        build = export(one_layer[1], "--backend=vulkan", f"--target={lavapipe.architecture}", "--artifacts", tmp_path)
    finally:
        for each in generators:
            each.cache_clear()
    with pytest.raises(IngotError, match="fails its known answer"):
        Engine(build)


@SLOW
def test_a_driver_with_wrong_shuffles_gets_the_portable_build(parrot, lavapipe):
    """At this width lavapipe claims subgroups of 32, and shuffles wrongly."""
    result = run([*INGOT, "generate", parrot, "hi", "--device=vulkan"], {"LP_NATIVE_VECTOR_WIDTH": "1024"})
    assert result.stdout == PARROT_TEXT + "\n"
    assert "warning: the build for subgroup32 fails its known answer" in result.stderr
    assert "int4, vulkan portable" in result.stderr


@pytest.mark.parametrize(
    ("outcome", "target", "tries"),
    [((0, "failed\n"), "portable", 1), ((-11, ""), "portable", 1), ((1, "It is out of memory."), None, 2)],
)
def test_only_a_failed_trial_brings_the_portable_build(
    checkpoint, fast_build, monkeypatch, tmp_path, capsys, outcome, target, tries
):
    fast, trials = Manifest.load(fast_build).target, []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trial, "run_module", lambda *_: trials.append(1) or outcome)
    for _ in range(2):
        assert Manifest.load(export(checkpoint("llama"), "--backend=vulkan")).target == (target or fast)
        assert ("fails its known answer" in capsys.readouterr().err) == bool(target)
    assert export(checkpoint("llama"), "--backend=vulkan", f"--target={fast}") == fast_build, "a named one stays"
    assert len(trials) == tries


def test_a_copied_build_takes_any_cache_and_a_text_that_outgrows_its_record(fast_build, llama_build, tmp_path):
    copy, tokens = shutil.copytree(fast_build, tmp_path / "copy"), random_tokens(3)
    for slots in (32, 3000):
        engines = Engine(copy, cache_slots=slots), Engine(llama_build, cache_slots=slots)
        last = [slots - 1, slots - 2, slots - 3]
        chunks = [Chunk(tokens[at : at + 1], last[: at + 1], 1) for at in range(3)]
        chunks += [Chunk(tokens[2:], last[:2] * 600 + last[2:], 1), chunks[2]]
        for batch in (Batch.causal([each]) for each in chunks):
            actual, expected = (each.step(batch) for each in engines)
            assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_a_decode_step_on_vulkan_is_one_submission_of_what_was_recorded(fast_build):
    if not shutil.which("cc"):
        pytest.skip("not run: counting needs a C compiler, `cc`")
    result = run([sys.executable, "-m", "benchmarks.gpu.calls", fast_build, "--steps=8"], cwd=ROOT, check=True)
    calls = {name: count for name, count in json.loads(result.stdout).items() if "Semaphore" not in name}
    assert calls == {"vkQueueSubmit2": 1}


LOAD_AND_DROP = """
import gc, sys
from benchmarks.gpu.vulkan_calls import CountingLavapipe

driver = CountingLavapipe()
from runtime import Engine

def leftovers():
    engine = Engine(sys.argv[1], cache_slots=300_000)  # Each layer's takes a slab of its own in IREE's pool.
    engine.logits([5]), engine.logits([5, 6])
    del engine
    gc.collect()
    calls = driver.take_calls()
    memories = calls["vkAllocateMemory"] - calls["vkFreeMemory"]
    return memories, calls["vkCreateComputePipelines"] - calls["vkDestroyPipeline"]

leftovers()
print(leftovers())
other = Engine(sys.argv[1])  # It keeps the device open, with the driver's records of every step.
driver.take_calls()
print(leftovers()[1])
"""


def test_an_engine_that_is_dropped_leaves_nothing_on_the_device(fast_build):
    if not shutil.which("cc"):
        pytest.skip("not run: counting needs a C compiler, `cc`")
    assert run([sys.executable, "-c", LOAD_AND_DROP, fast_build], cwd=ROOT, check=True).stdout == "(0, 0)\n0\n"


def test_no_buffer_exceeds_the_devices_limits(checkpoint, fast_build, lavapipe, monkeypatch):
    """A slot takes 128 bytes of a layer's cache. Only the portable build binds its buffers."""
    portable = export(checkpoint("llama"), "--backend=vulkan", "--target=portable")
    with pytest.raises(IngotError, match=r"no buffer over 134\.2 MB.* holds 1048576 slots.*cache_slots"):
        Engine(portable, cache_slots=2**20 + 1)

    def limit(*sizes):
        limited = replace(lavapipe, capabilities=lavapipe.capabilities._make([*sizes, *lavapipe.capabilities[2:]]))
        monkeypatch.setattr(Manifest, "find_devices", lambda *_: [limited])

    limit(320 * 128, 2**31)
    assert (Engine(portable).max_tokens, Engine(portable, window="auto").window) == (320, 64)
    assert Engine(fast_build).max_tokens == 512
    with pytest.raises(IngotError, match="logits of 30 tokens"):
        Engine(portable).logits(random_tokens(30))
    limit(10_000, 2**31)
    with pytest.raises(IngotError, match=f"in one buffer. Export it with --target {lavapipe.architecture}"):
        Engine(portable)
    limit(2**31, 10_000)
    with pytest.raises(IngotError, match=r"in one buffer\. Use fewer bits"):
        Engine(fast_build)
