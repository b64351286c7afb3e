"""Ordinary machines that differ from a developer's: spaces in paths, read-only mounts, and a container's limits."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import iree.runtime as rt
import pytest
from iree.compiler.tools import binaries

from aot.compiler.driver import compile_module
from aot.targets import choose_target
from runtime import Engine
from runtime.bench.kernels import time_kernels
from runtime.executor.device import worker_flags
from runtime.format.batch import Batch, Chunk
from runtime.format.manifest import Manifest
from runtime.scheduler.limits import Limits
from runtime.system import cgroups, cpu, hardware
from runtime.system.errors import PromptTooLong
from tests.conftest import export, export_error, run
from tests.integration.test_faults import SMALL_MLIR
from tests.support.toolchain import COMPILER
from tests.support.tuning import ingot, ingot_error

AWKWARD = "Jo's $HOME (new); é@work"


def cache_with_module(folder, llama_build):
    for part in Manifest.load(llama_build).parts:
        shutil.copytree(llama_build.parent.parent / part, folder / part)
    return folder


@pytest.mark.parametrize("temp_exists", [True, False])
def test_the_compiler_links_whatever_its_own_and_the_temporary_folder_are_called(tmp_path, monkeypatch, temp_exists):
    (folder := tmp_path / AWKWARD).mkdir()
    (folder / "venv").symlink_to(COMPILER.parent)
    monkeypatch.setattr(binaries, "find_tool", lambda name: str(folder / "venv" / name))
    monkeypatch.setenv("TMPDIR", str(folder if temp_exists else folder / "absent"))
    monkeypatch.chdir(tmp_path)
    (folder / "small.mlir").write_text(SMALL_MLIR)
    compile_module(Path(AWKWARD, "small.mlir"), Path("small.vmfb"), choose_target("cpu", None)[0].flags)
    assert "f" in rt.VmModule.copy_buffer(rt.VmInstance(), (tmp_path / "small.vmfb").read_bytes()).function_names


def test_a_checkpoint_a_cache_and_a_home_may_have_any_name(checkpoint, llama_build, tmp_path, monkeypatch):
    home = tmp_path / AWKWARD
    shutil.copytree(checkpoint("llama"), home / "my model [1]")
    cache_with_module(home / "my cache [1]", llama_build)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("tempfile.tempdir", str(home))
    engine = Engine(folder := export("~/my model [1]", "--artifacts", "~/my cache [1]"))
    assert (engine.logits([5, 6]) == Engine(llama_build).logits([5, 6])).all()
    assert time_kernels(engine, Batch.causal([Chunk([5], range(1), 1)], None), 1, 1)
    assert folder.name in ingot("cache", "remove", "~/my model [1]", "--artifacts", "~/my cache [1]")


@pytest.fixture
def make_read_only():
    """Root ignores permissions, so for root the folder is mounted again."""
    mounted, protected = [], []

    def protect(folder):
        if os.geteuid():
            protected.append(folder)
            run(["chmod", "-R", "a-w", folder], check=True)
        elif sys.platform != "linux" or run(["mount", "--bind", "-o", "ro", folder, folder]).returncode:
            pytest.skip("as root, it needs Linux and the right to mount a folder")
        else:
            mounted.append(folder)

    yield protect
    for folder in mounted:
        run(["umount", "--lazy", folder], check=True)
    for folder in protected:
        run(["chmod", "-R", "u+w", folder], check=True)


@pytest.mark.parametrize("maps", ["", "1"])
def test_a_read_only_cache_gives_and_runs_its_builds(
    checkpoint, llama_build, make_read_only, tmp_path, monkeypatch, maps
):
    expected, cache = Engine(llama_build).logits([5, 6]), cache_with_module(tmp_path / "cache", llama_build)
    monkeypatch.setenv("INGOT_ARTIFACTS", str(cache))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache / "user"))
    monkeypatch.setenv("INGOT_MAP_WEIGHTS", maps)
    folder = export(checkpoint("llama"))
    make_read_only(cache)
    assert export(checkpoint("llama")) == folder
    assert (Engine(folder).logits([5, 6]) == expected).all()
    assert folder.name in ingot("cache", "list")
    assert "give --artifacts another cache" in export_error(checkpoint("llama"), "--precision=f32")
    assert "Nothing was removed" in ingot_error("cache", "remove", folder)


GB = 2**30
V2 = "30 24 0:26 / {0}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """33 24 0:29 {1} {0}/cpu,cpuacct rw shared:8 - cgroup cgroup rw,cpu,cpuacct
34 24 0:30 {1} {0}/cpuset rw - cgroup cgroup rw,cpuset
35 24 0:31 {1} {0}/memory rw - cgroup cgroup rw,memory"""
# What /proc/self/cgroup says, the mounts, the cgroup at the root of v1's, the files, and the quota and limit.
CONTAINERS = {
    "v2, in its own namespace": (
        "0::/",
        V2,
        "",
        {"unified/cpu.max": "150000 100000", "unified/memory.max": GB},
        1.5,
        GB,
    ),
    "v2, under a stricter parent": (
        "0::/a.slice/b.service",
        V2,
        "",
        {"unified/a.slice/cpu.max": "200000 100000", "unified/a.slice/b.service/cpu.max": "400000 100000"}
        | {"unified/a.slice/memory.high": GB, "unified/a.slice/b.service/memory.max": "max"}
        | {"unified/other/cpu.max": "1000 100000"},
        2,
        GB,
    ),
    "v2, without limits": ("0::/", V2, "", {"unified/cpu.max": "max 100000", "unified/memory.max": "max"}, None, None),
    "v1, with only its own part mounted": (
        "5:cpuset:/\n4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f",
        V1,
        "/docker/1f",
        {"cpu,cpuacct/cpu.cfs_quota_us": 25000, "cpu,cpuacct/cpu.cfs_period_us": 50000}
        | {"memory/memory.limit_in_bytes": GB},
        0.5,
        GB,
    ),
    "v1, nested and beside v2": (
        "4:memory:/jobs/1\n3:cpu,cpuacct:/jobs/1\n0::/",
        f"{V1}\n{V2}",
        "/",
        {"cpu,cpuacct/jobs/cpu.cfs_quota_us": 300000, "cpu,cpuacct/jobs/cpu.cfs_period_us": 100000}
        | {"cpu,cpuacct/jobs/1/cpu.cfs_quota_us": -1, "cpu,cpuacct/jobs/1/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/jobs/1/memory.limit_in_bytes": GB},
        3,
        GB,
    ),
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process in one of CONTAINERS, on a machine with 64 cores."""

    def enter(name):
        memberships, mounts, root, files = CONTAINERS[name][:4]
        (tmp_path / "cgroup").write_text(memberships + "\n")
        mount_point = str(tmp_path / "sys fs").replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(f"24 1 8:1 / / rw - ext4 /dev/sda rw\n{mounts.format(mount_point, root)}\n")
        for path, value in files.items():
            (tmp_path / "sys fs" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "sys fs" / path).write_text(f"{value}\n")

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(cpu, "_visible_cores", lambda: 64)
    return enter


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_are_found(container, name):
    assert (cgroups.cpu_quota(), cgroups.memory_limit()) == (None, None)
    container(name)
    assert (cgroups.cpu_quota(), cgroups.memory_limit()) == CONTAINERS[name][4:]


def test_threads_and_memory_keep_to_a_containers_limits(container, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    container("v2, without limits")
    cpu.keep_to_quota()
    assert (cpu.cores(), worker_flags(None)[1:], os.environ) == (64, [], {})
    container("v2, in its own namespace")
    cpu.keep_to_quota()
    assert (cpu.cores(), hardware.host_memory(), os.environ) == (2, GB, {"OMP_NUM_THREADS": "2"})
    for threads, workers in [(None, 2), (8, 2), (1, 1)]:
        assert worker_flags(threads)[1:] == [f"--task_topology_group_count={workers}"]


def test_a_prompt_that_a_containers_memory_cannot_hold_is_refused(container, llama_build):
    """The model has a context of 512 tokens."""
    container("v2, in its own namespace")
    manifest = Manifest.load(llama_build)
    large = replace(manifest, shape=replace(manifest.shape, layers=2**14), parameters={})
    limits = Limits(large, cache_slots=None, window=None)
    assert limits.capacity * large.slot_bytes == GB // 2
    with pytest.raises(PromptTooLong, match=r"the cache holds 256.*More cache_slots"):
        limits.max_new_tokens(257)
    assert Limits(large, cache_slots=512, window=None).max_new_tokens(257) == 256
