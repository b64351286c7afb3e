"""Finding devices, and choosing a target for them."""

import json
import os
import sys

import pytest

from aot.compiler.driver import check_target
from aot.targets import choose_target
from runtime import IngotError
from runtime.system import cpu, hardware
from tests.conftest import INGOT, PARROT_TEXT, assert_refused, export, export_error, need_device, run
from tests.support.tuning import ingot


@pytest.mark.parametrize(
    ("backend", "details", "name", "flag"),
    [
        ("cuda", "\n- gpu-compute-capability: 8.6", "sm_86", "--iree-cuda-target=sm_86"),
        ("cuda", "\n- gpu-compute-capability: 9.0", "sm_90", "--iree-cuda-target=sm_80"),
        ("cuda", "\n- gpu-compute-capability: 10.3", "sm_103", "--iree-cuda-target=sm_80"),
        (
            "rocm",
            "- gpu-compute-capability: 9.4\n- gpu-arch-name: gfx942:sramecc+",
            "gfx942",
            "--iree-rocm-target=gfx942",
        ),
    ],
)
def test_a_gpu_that_is_here_decides_the_target(pretend_gpus, backend, details, name, flag):
    pretend_gpus(details)
    target, remark = choose_target(backend, None)
    assert (target.name, remark) == (name, None)
    assert flag in target.flags
    check_target(target)


@pytest.mark.parametrize(("backend", "name"), [("vulkan", "portable"), ("cuda", "sm_60"), ("rocm", "gfx1100")])
def test_an_assumed_target_is_announced(pretend_gpus, backend, name):
    pretend_gpus()
    target, remark = choose_target(backend, None)
    assert target.name == name
    assert f"Taking the target {name}" in remark
    assert choose_target(backend, name) == (target, None)


@pytest.mark.parametrize(
    ("backend", "target", "way_out"),
    [
        ("cpu", "sm_80", "x86-64-v3"),
        ("cuda", "gfx1100", "sm_80"),
        ("cuda", "sm_52", "sm_60 or a later"),
        ("rocm", "gfx9999", "gfx942"),
        ("vulkan", "z80", "portable"),
        ("vulkan", "../x", "portable"),
        ("metal", "m9", "portable"),
    ],
)
def test_an_unknown_target_is_refused_before_any_work(checkpoint, tmp_path, backend, target, way_out):
    message = export_error(checkpoint("llama"), "--backend", backend, "--target", target, "--artifacts", tmp_path)
    assert repr(target) in message
    assert way_out in message
    assert not any(tmp_path.iterdir())


def test_a_real_gpu_comes_before_an_imitation(pretend_gpus):
    pretend_gpus("type: cpu", "type: integrated-gpu", "type: discrete-gpu\n  [0] size=5000 flags=0x00000001")
    assert [each.index for each in hardware.devices("vulkan")] == [2, 1, 0]
    assert hardware.find_device("vulkan", None).memory == 5000
    assert hardware.find_device("vulkan", "vulkan://0").is_software


@pytest.mark.parametrize(
    ("address", "cause"),
    [("gpu", "ingot devices"), ("vulkan://x", "such as"), ("vulkan://1", "has vulkan://0"), ("hip", "--backend rocm")],
)
def test_a_wrong_device_is_refused(pretend_gpus, address, cause):
    pretend_gpus("type: cpu")
    with pytest.raises(IngotError, match=cause):
        hardware.find_device("vulkan", address)


def test_devices_lists_what_is_here():
    listed = json.loads(ingot("devices", "--json"))["devices"]
    assert (listed[0]["device"], listed[0]["target"]) == ("cpu", choose_target("cpu", None)[0].name)
    lines = ingot("devices").splitlines()
    assert [line.split()[0] for line in lines[1 : len(listed) + 1]] == [each["device"] for each in listed]
    absent = [backend for backend in hardware.DRIVERS if not hardware.devices(backend)]
    assert [line.split()[1] for line in lines[len(listed) + 1 :]] == absent


def test_the_device_chooses_the_backend(parrot):
    need_device("vulkan")
    export(parrot, "--backend=vulkan")
    result = run([*INGOT, "generate", parrot, "hi", "--device=vulkan"])
    assert result.stdout == PARROT_TEXT + "\n"
    assert f"int4 mix, vulkan {choose_target('vulkan', None)[0].name}" in result.stderr
    assert ("imitates a GPU" in result.stderr) == hardware.find_device("vulkan", None).is_software


def test_a_missing_device_is_refused_before_the_build(parrot, tmp_path):
    absent = next(backend for backend in reversed(hardware.DRIVERS) if not hardware.devices(backend))
    result = run([*INGOT, "generate", parrot, "hi", "--backend", absent, "--artifacts", tmp_path])
    assert_refused(result, f"no {absent} device")
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count their cores with psutil")
def test_cores_are_counted_without_sys_or_psutil(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {10**6})
    monkeypatch.setitem(sys.modules, "psutil", None)
    assert cpu._visible_cores() == os.cpu_count()
