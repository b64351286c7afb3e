"""`ingot bench --profile`, and how the runtime holds weights and calls the step."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from runtime import Engine
from runtime.executor import memory
from runtime.executor.build_file import BuildFile
from runtime.executor.device import call_as_batch_thread
from runtime.system.cpu import tool
from runtime.system.digests import digest_files
from tests.conftest import PLAIN, export, need_device, random_tokens
from tests.support import tuning
from tests.support.pruning import save_thresholds
from tests.support.tuning import ingot

SIZES = ("--prompt-tokens=40", "--new-tokens=8")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this")


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setattr("runtime.bench.bandwidth._SIZE", 2**24)


def test_a_profile_names_each_kernel_and_counts_the_bytes(checkpoint, llama_build):
    plain = export(checkpoint("llama"), *PLAIN)
    found = json.loads(ingot("bench", plain, "--profile", "--json", *SIZES))["profile"]
    matmuls = {"int4_128x64": 2, "int4_64x64": 2, "int4_320x64": 2, "int4_64x160": 2, "int8_416x64": 1}
    for kernels in (found["decode_kernels"], found["prefill_kernels"]):
        calls, seconds = {each["name"]: each["calls"] for each in kernels}, [each["seconds"] for each in kernels]
        assert calls.items() >= {"attend": 2, **{f"matmul_{name}": count for name, count in matmuls.items()}}.items()
        assert seconds == sorted(seconds, reverse=True)
        assert seconds[-1] > 0
    layers, head, norms = 2 * 64 * (128 + 64 + 320 + 160) * 4.5 / 8, 416 * 64 * 8.5 / 8, 5 * 64 * 4
    assert found["bytes_per_token"] == layers + head + norms + 8 * 4 + 44 * (2 * 2 * 2 * 16 * 2)  # RoPE, and the cache.
    assert min(found[name] for name in ("host_seconds_per_token", "memory_bytes_per_second", "bandwidth_share")) > 0
    assert "Kernels in a decode step" in ingot("bench", llama_build, "--profile", *SIZES)


def test_a_profile_of_a_build_with_tenants_and_thresholds(one_layer, tmp_path):
    model, base = one_layer
    delta = tuning.save_delta(base, tuning.tuned(model, 1), tmp_path / "delta")
    rules = {f"mlp.{each}_proj": (0, 0.4) for each in ("gate", "up", "down")}
    options = (
        "--thresholds",
        save_thresholds(tmp_path / "t.json", rules, layers=[0]),
        "--tenants=1",
        "--quantization=int4",
    )
    export(base, *options)  # The command then finds it in the cache, and starts no second torch.
    printed = ingot("bench", base, "--profile", *options, f"--delta=tuned={delta}", "--tenant=tuned", *SIZES)
    assert [each for each in ("the bytes read vary", "sparse_int4", "prepare_delta") if each not in printed] == []


def test_a_gpu_has_only_the_hosts_time(checkpoint):
    need_device("vulkan")
    printed = ingot("bench", export(checkpoint("llama"), "--backend=vulkan"), "--profile", *SIZES)
    assert "host work" in printed
    assert "timed only on a CPU" in printed


def test_a_decode_steps_commands_are_recorded_once(llama_build):
    command = [tool("iree-dump-module"), "--output=disassembly", llama_build / "model.vmfb"]
    program = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    functions = {text.partition("(")[0]: text for text in program.split("\nvm.func @")}
    assert "hal.command_buffer.dispatch" in functions["run_initialize$async"]
    assert "hal.device.queue.execute" in functions["run_forward$async"]
    assert "hal.command_buffer.dispatch" not in functions["run_forward$async"]


@on_linux
@pytest.mark.parametrize(("setting", "is_copied"), [("", True), ("1", False)])
def test_weights_in_huge_pages_are_held_once_and_give_the_same_logits(llama_build, monkeypatch, setting, is_copied):
    expected, reserve, copies = Engine(llama_build).logits(random_tokens(70)), memory.reserve, []
    monkeypatch.setattr(memory, "_MIN_FOR_HUGE_PAGES", 0)
    monkeypatch.setattr(memory, "_has_huge_pages", lambda: True)
    monkeypatch.setattr(
        memory, "reserve", lambda size, small_until: copies.append(size - small_until) or reserve(size, small_until)
    )
    monkeypatch.setenv("INGOT_MAP_WEIGHTS", setting)
    for engine in [Engine(llama_build), Engine(llama_build)] * 2:
        np.testing.assert_array_equal(engine.logits(random_tokens(70)), expected)
    assert list(filter(None, copies)) == [Path(llama_build, "weights.irpa").stat().st_size] * is_copied
    assert not memory.should_copy(memory.host_memory() // 2)


@on_linux
def test_a_long_text_keeps_only_a_few_rows_of_the_embedding_resident(tmp_path):
    rng, start, size, path = np.random.default_rng(0), 4160, 16 * 1000, tmp_path / "weights"
    path.write_bytes(data := rng.bytes(start + 2000 * size))
    rows = memory._LazyEmbedding(BuildFile(path, digest_files(tmp_path)[path.name]), start, 2000 * size, 2000 * 16 - 3)
    for _ in range(40):
        rows.load(blocks := {1999, *rng.integers(0, 2000, 10).tolist()})
        for at in (each * size for each in blocks):
            assert rows.memory[at : at + size] == data[start + at : start + at + size]
    rows.load({1999, 2000, 2003})  # A tenant's added tokens lie past the base's rows.
    pages = np.zeros(-(-len(rows.memory) // mmap.PAGESIZE), np.uint8)
    address = np.frombuffer(rows.memory, np.uint8).ctypes.data_as(ctypes.c_void_p)
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(rows.memory)), pages.ctypes) == 0
    assert 0 < np.count_nonzero(pages) * mmap.PAGESIZE < 80 * (size + 2 * mmap.PAGESIZE)


@on_linux
def test_a_thread_gets_its_policy_back_after_a_fault():
    seen, before = [], os.sched_getscheduler(0)

    def fail():
        seen.append(os.sched_getscheduler(0))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call_as_batch_thread(fail)
    assert [*seen, os.sched_getscheduler(0)] == [os.SCHED_BATCH if before == os.SCHED_OTHER else before, before]
