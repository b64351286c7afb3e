"""The portable lowering of a whole int4 model compiles for every kind of GPU. Compiled, not run."""

import pytest
import torch

from aot.backends import compile_module
from aot.config import read_config
from aot.model import Model
from aot.trace import trace

GPUS = {
    "vulkan": ("--iree-vulkan-target=rdna3", b"vulkan-spirv"),
    "cuda": ("--iree-cuda-target=sm_80", b".target sm_80"),
    "hip": ("--iree-rocm-target=gfx1100", b"gfx1100"),
    "metal": ("--iree-metal-compile-to-metallib=false", b"metal_stdlib"),
}


@pytest.fixture(scope="module")
def mlir(checkpoint, tmp_path_factory):
    with torch.device("meta"):
        model = Model(read_config(checkpoint("llama")), "int4", "f16", "portable")
    trace(model, path := tmp_path_factory.mktemp("portable") / "model.mlir")
    return path


@pytest.mark.parametrize("device", GPUS)
def test_it_compiles(mlir, device, tmp_path):
    flag, mark = GPUS[device]
    compile_module(mlir, tmp_path / "model.vmfb", [f"--iree-hal-target-device={device}", flag])
    assert mark in (tmp_path / "model.vmfb").read_bytes()
