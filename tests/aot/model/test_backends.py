"""Whole models on each GPU backend. Every one is compiled; each is run if this machine has its device."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from aot import targets
from runtime import Engine, IngotError, Sampling
from runtime.format.manifest import Manifest
from runtime.system import hardware
from tests.conftest import EXACT, export, need_device, random_tokens
from tests.support import tiny

MARKS = {"vulkan": b"vulkan-spirv", "cuda": b".target sm_", "rocm": b"rocm-hsaco", "metal": b"metal_stdlib"}
GREEDY = Sampling(temperature=0)


@pytest.mark.parametrize("backend", MARKS)
def test_int4_agrees_with_the_cpu(checkpoint, backend):
    """How activations are rounded to int8, if at all, is all that may differ."""
    folder, tokens = export(checkpoint("llama"), "--backend", backend), random_tokens(40)
    assert MARKS[backend] in (folder / "model.vmfb").read_bytes()
    on_cpu = export(checkpoint("llama"))
    assert (folder / "weights.irpa").samefile(on_cpu / "weights.irpa")
    need_device(backend)
    actual, expected = Engine(folder).logits(tokens), Engine(on_cpu).logits(tokens)
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.05


@pytest.mark.parametrize("backend", MARKS)
def test_f32_matches_transformers(checkpoint, backend):
    """The prompt takes two chunks, of which the first wants no logits. A chat's replies come from other threads."""
    need_device(backend)
    engine, prompt = Engine(export(checkpoint("qwen3"), *EXACT, "--backend", backend)), random_tokens(270)
    with ThreadPoolExecutor(1) as other:
        new = other.submit(engine.generate(prompt, GREEDY, max_tokens=10, ignore_eos=True).finish).result().token_ids
    expected = tiny.reference_logits(checkpoint("qwen3"), prompt + new[:-1])
    assert new == expected[-10:].argmax(1).tolist()
    np.testing.assert_allclose(engine.logits(prompt), expected[:270], rtol=0, atol=1e-4)


def test_a_target_that_gives_wrong_numbers_is_caught(checkpoint, monkeypatch):
    """IREE's default Vulkan target lacks 8- and 16-bit types, and on lavapipe its code misreads them."""
    if not (software := [each.address for each in hardware.devices("vulkan") if each.is_software]):
        pytest.skip("needs lavapipe")
    row = replace(targets.GPU_BACKENDS["vulkan"], code=lambda _: targets.GpuCode(["vulkan"]))
    monkeypatch.setitem(targets.GPU_BACKENDS, "vulkan", row)
    folder = export(checkpoint("llama"), "--backend=vulkan")
    for _ in range(2):  # A failure is not remembered as a pass.
        with pytest.raises(IngotError, match="fails its known answer"):
            Engine(folder, device=software[0])


def test_the_known_answer_is_checked_once_on_each_device(llama_copy, calls, monkeypatch):
    folder = export(llama_copy)
    Engine(folder, cache_slots=1), Engine(folder)
    assert calls == [8, 1]
    other = replace(hardware.find_device("cpu", None), details="another")
    monkeypatch.setattr(Manifest, "find_devices", lambda *_: [other])
    Engine(folder), Engine(folder)
    assert calls == [8, 1, 8, 1]


def test_a_gpu_holds_a_very_long_context_if_its_memory_does(llama_copy):
    need_device("vulkan")
    tiny.edit_json(llama_copy / "config.json", max_position_embeddings=131072)
    folder = export(llama_copy, "--backend=vulkan")
    assert (Engine(folder).max_tokens, Engine(folder, cache_slots=9000).max_tokens) == (131072, 9000)
    assert Engine(export(llama_copy)).max_tokens == 131072


@pytest.mark.parametrize(
    ("backend", "found", "cause"),
    [
        ("cuda", [], r"no cuda device.*libcuda.*ingot devices"),
        ("cuda", ["gpu-compute-capability: 5.2"], "is for sm_.*A GPU is sm_52"),
        ("rocm", ["gpu-arch-name: gfx803:xnack-"], "is for gfx.*A GPU is gfx803"),
    ],
)
def test_a_build_never_runs_on_the_wrong_device(checkpoint, pretend_gpus, backend, found, cause):
    folder = export(checkpoint("llama"), "--backend", backend)
    pretend_gpus(*found)
    with pytest.raises(IngotError, match=cause):
        Engine(folder)
    with pytest.raises(IngotError, match=f"build for {Manifest.load(folder).backend} cannot run on 'cpu'"):
        Engine(folder, device="cpu")
