"""The window and the caches follow from the model and from the memory, and never exceed that."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aot.architectures.registry import parse_spec
from aot.build.parts import shape_of
from benchmarks.published import PUBLISHED
from benchmarks.shapes import SHAPES
from runtime import Engine, IngotError
from runtime.executor.device import Device
from runtime.format.manifest import Manifest
from runtime.scheduler import cache_sizes
from runtime.scheduler.cache_sizes import DeviceMemory
from runtime.scheduler.limits import Limits
from runtime.system import hardware, vulkan
from runtime.system.errors import TooLarge
from tests.conftest import export, need_device
from tests.support import tiny, tuning

GB = 10**9
CONFIGS = PUBLISHED | {
    "7b": SHAPES["7b"] | {"model_type": "llama"},
    "mistral": SHAPES["7b"] | {"model_type": "mistral"},
}


@pytest.fixture(scope="module")
def manifest_of(llama_build):
    def make(name, weights=3 * GB, context=131072, **fields):
        spec = parse_spec(CONFIGS[name], name)
        shape = shape_of(spec, spec.sliding_window)
        return replace(
            Manifest.load(llama_build), shape=shape, max_tokens=context, parameters={"all": weights}, **fields
        )

    return make


@pytest.fixture
def machine(monkeypatch):
    for name in ("host_memory", "whole_memory"):
        monkeypatch.setattr(cache_sizes, name, lambda: 23 * GB)


def test_a_chats_window_is_the_context_as_far_as_memory_allows(manifest_of, machine):
    hybrid = Limits(manifest_of("qwen3.5_4b", context=262144), None, "auto")
    assert hybrid.window > 200_000
    assert Limits(manifest_of("gemma3_4b"), None, "auto").window == 131072
    assert Limits(manifest_of("mistral"), None, "auto").window == 4096, "it never looks further back"
    cut, in_int8 = (Limits(manifest_of("7b", kv_cache=each), None, "auto") for each in (None, "int8"))
    assert cut.window == pytest.approx(10 * GB / 2**19, rel=0.02)
    assert in_int8.window == pytest.approx(1.94 * cut.window, rel=0.02)
    assert f"holds {cut.window:,} tokens, as memory does not allow the model's 131,072" in str(cut)
    assert ("--kv-cache int8" in str(cut), "--kv-cache int8" in str(in_int8)) == (True, False)


@pytest.mark.parametrize(("slots", "window", "option"), [(125_000, None, "cache_slots"), (None, 125_000, "window")])
def test_a_cache_that_the_machine_cannot_hold_is_refused_with_one_that_it_can(
    manifest_of, machine, slots, window, option
):
    with pytest.raises(TooLarge, match=rf"takes 65\.\d GB.* 20\.0 GB of memory.* Lower {option} to \d+ ") as refusal:
        Limits(manifest_of("7b"), slots, window)
    most = int(str(refusal.value).partition(f"{option} to ")[2].split()[0])
    assert 19.9 * GB < Limits(manifest_of("7b"), slots and most, window and most).cache_bytes <= 20 * GB


def test_weights_that_fill_a_gpu_are_refused(manifest_of):
    with pytest.raises(TooLarge, match="fewer bits or a smaller model"):
        Limits(manifest_of("7b", backend="cuda"), None, None, [DeviceMemory(3 * GB)])


@settings(max_examples=300)
@given(
    st.sampled_from([*CONFIGS]),
    st.booleans(),
    st.integers(4, 100),
    st.sampled_from([None, "auto", 2048]),
    st.sampled_from([None, "int8"]),
)
def test_no_plan_exceeds_the_memory_or_a_buffer(manifest_of, name, is_cpu, gigabytes, window, kv_cache):
    manifest, memory = (
        manifest_of(name, weights=GB, kv_cache=kv_cache, backend="cpu" if is_cpu else "cuda"),
        gigabytes * GB,
    )
    limits, shape = Limits(manifest, None, window, [DeviceMemory(memory, 2**31)]), manifest.shape
    layers = [
        (limits.window_capacity if each.is_windowed else limits.capacity) * each.token_bytes(manifest.cache_type)
        for each in shape.caches
    ]
    layers += [4 * each * limits.recurrent_states for each in shape.recurrent_sizes]
    assert max(layers) <= 2**31
    assert sum(layers) <= limits.cache_bytes <= memory - GB
    assert limits.per_sequence >= 1024
    assert min(limits.max_running, limits.max_drafts) >= 1


def test_a_gpus_cache_follows_its_free_memory(checkpoint, monkeypatch):
    need_device("vulkan")
    build = export(checkpoint("llama"), "--backend=vulkan")
    assert Engine(build).limits.slots == 4 * 512
    manifest = Manifest.load(build)
    monkeypatch.setattr(Device, "free_memory", lambda _: manifest.weight_bytes + 640 * manifest.slot_bytes)
    assert (Engine(build).max_tokens, Engine(build, window="auto").window) == (320, 64)
    assert Engine(build, gpu_memory=manifest.weight_bytes + 128 * manifest.slot_bytes).max_tokens == 64
    with pytest.raises(IngotError, match="Lower cache_slots to 640"):
        Engine(build, cache_slots=641)


def test_vulkan_tells_what_is_free():
    need_device("vulkan")
    device = hardware.devices("vulkan")[0]
    free = vulkan.free_memory(device.uuid, is_discrete=True)
    if free is None:
        pytest.skip("not run: this driver has no VK_EXT_memory_budget")
    assert 2**20 < free <= device.memory


def test_a_chat_remembers_more_than_4096_tokens_and_says_so(tmp_path, capsys, monkeypatch):
    folder = tiny.save(tiny.random_model("llama", max_position_embeddings=40_000), tmp_path)
    assert Engine(export(folder), window="auto").window == 40_000
    monkeypatch.setattr(cache_sizes, "whole_memory", lambda: 2**22)
    tuning.ingot("generate", export(folder), "Hi", "--max-tokens=1")
    assert "as memory does not allow the model's 40,000" in capsys.readouterr().err
