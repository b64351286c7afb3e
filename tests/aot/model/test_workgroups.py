"""From 1B on, what reads weights or the cache in a decode step has work for 32 cores, by the compiler's own output."""

import re
import subprocess

import pytest
import torch

from aot.architectures.registry import parse_spec
from aot.model.decoder import Model
from aot.model.trace import trace
from benchmarks.shapes import SHAPES
from tests.support.targets import HOST
from tests.support.toolchain import COMPILER

FEW_HEADS = dict(num_attention_heads=16, num_key_value_heads=4, head_dim=256)
SPARSE = ("layers.1.gate_up_proj", "layers.1.down_proj")


@pytest.mark.parametrize("shape", [SHAPES["1.1b"], SHAPES["7b"] | FEW_HEADS], ids=["1.1b", "7b with 16 heads"])
def test_a_decode_step(shape, tmp_path):
    with torch.device("meta"):
        spec = parse_spec(shape | dict(model_type="llama", num_hidden_layers=2), "it")
        model = Model(spec, "int4", "f16", HOST.lowering, SPARSE)
    trace(model, tmp_path / "model.mlir", has_tenants=False)
    command = [COMPILER, tmp_path / "model.mlir", *HOST.flags, "--verify=false", "--compile-to=stream"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    decode = re.search(r"func public @run_forward\$async.*?^  }$", text, re.DOTALL | re.MULTILINE)[0]
    counts = {}
    for kernel in set(re.findall(r"cmd\.dispatch @\w+::@((?:matmul|sparse|attend)\w+)", decode)):
        grid = re.search(rf"export public @{kernel} workgroups.*?stream\.return ([^:]+)", text, re.DOTALL)[1]
        counts[kernel] = max(map(int, re.findall(r"%c(\d+)", grid)))  # The other axis is the tokens'.
    assert {name.partition("_")[0] for name in counts} == {"matmul", "sparse", "attend"}
    assert min(counts.values()) >= 32, counts
