"""What tests/support/toolchain.py puts around the compiler and lavapipe changes only the time that they take."""

import os
import sys

import pytest

from aot.compiler.driver import compile_module
from aot.targets import choose_target
from runtime.format.manifest import Manifest
from tests.conftest import need_device, run

IDLE_DEVICE = """
import time
import iree.runtime
device = iree.runtime.get_device("vulkan")
start = time.process_time()
time.sleep(1)
print(time.process_time() - start)
"""


def test_the_compiler_writes_the_same_module_when_it_runs_as_for_a_user(llama_build, artifacts, tmp_path, monkeypatch):
    monkeypatch.delenv("IREE_TOOL_PATH")
    (mlir,) = (part for part in Manifest.load(llama_build).parts if part.startswith("mlir"))
    flags = ["--verify=false", *choose_target("cpu", None)[0].flags]
    compile_module(artifacts.resolve() / mlir / "model.mlir", tmp_path / "model.vmfb", flags)
    assert (tmp_path / "model.vmfb").read_bytes() == (llama_build / "model.vmfb").read_bytes()


def test_an_idle_vulkan_device_leaves_the_cores_to_other_tests():
    need_device("vulkan")
    if "VK_ADD_DRIVER_FILES" not in os.environ:
        pytest.skip("needs lavapipe and a C compiler")
    assert float(run([sys.executable, "-c", IDLE_DEVICE], check=True).stdout) < 0.2
