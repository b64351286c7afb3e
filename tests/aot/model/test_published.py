"""Published models' shapes, cut to two layers or to one of each kind, in int4. Compiled, not run."""

import re
import subprocess
from dataclasses import replace
from itertools import product

import pytest
from iree.compiler.tools.binaries import find_tool

from aot.architectures.registry import parse_spec, read_spec
from aot.build import pipeline
from aot.build.request import ExportRequest
from aot.cache import store
from aot.catalog import Row
from aot.model.linears import Storage
from aot.targets import choose_target
from benchmarks.published import PUBLISHED
from tests.conftest import shared

CONFIGS = [
    "Llama-2-7b",
    "Llama-2-7b-chat",
    "Llama-3.1-8B-Instruct",
    "Llama-3.2-1B-Instruct",
    "Mistral-7B-v0.1",
    "Mistral-Nemo-Instruct-2407",
    "Mixtral-8x7B",
    "TinyLlama-1.1B-Chat-v1.0",
]
TARGETS = [("cpu", None), ("vulkan", None), ("cuda", "sm_80"), ("rocm", "gfx1100"), ("rocm", "gfx942")]
RECENT = [("qwen3.5_35b_a3b", "vulkan")]


def few_layers(name):
    if name not in PUBLISHED:
        config = read_spec(shared(f"data/configs/{name}"))
        return replace(config, layers=config.layers[:2])
    fields = PUBLISHED[name] | {"num_hidden_layers": 2, "sliding_window_pattern": 2, "full_attention_interval": 2}
    fields |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2} if "num_kv_shared_layers" in fields else {}
    return parse_spec(fields, name)


def compiled(name, target, artifacts):
    config = few_layers(name)
    experts = [each.name for each in config.matrices.values() if each.expert is not None and "gpt_oss" in name]
    request = ExportRequest(Row(name), target, "int4", "f16", True, artifacts)
    with store.lock_cache(artifacts):
        return pipeline.module(request, config, dict.fromkeys(experts, Storage("mxfp4")))


def cases():
    """The one that the README exports takes each backend, and a Mixtral takes one. Any other pair is slow."""
    for name, target in product(CONFIGS, TARGETS):
        is_usual = name == "Llama-2-7b" if target[1] != "gfx942" else name == "Mixtral-8x7B"
        yield pytest.param(name, *target, marks=[] if is_usual else [pytest.mark.slow])
    for name, target in product(PUBLISHED, TARGETS[:4]):
        yield pytest.param(name, *target, marks=[] if (name, target[0]) in RECENT else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "backend", "target"), list(cases()))
def test_it_compiles(name, backend, target, artifacts):
    module = (compiled(name, choose_target(backend, target)[0], artifacts)[1] / "model.vmfb").read_bytes()
    assert b"matmul_int4" in module
    assert (target or {"cpu": "embedded-elf", "vulkan": "vulkan-spirv"}[backend]).encode() in module


def test_a_gpu_decode_step_is_spread_out_and_writes_no_matrix(artifacts):
    target, _ = choose_target("cuda", "sm_80")
    source = compiled("Llama-2-7b", target, artifacts)[0] / "model.mlir"
    command = [find_tool("iree-compile"), source, *target.flags, "--compile-to=stream"]
    program = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    step = program[program.index("util.func public @run_forward$async") : program.index("public @run_prefill$async")]

    # Six dispatches a layer. Beside RoPE, two copies and the embedding come first, and the head and two more last.
    kernels = re.findall(r"stream\.cmd\.dispatch @([a-z]+)", step)
    kernels.remove("rotations")
    assert kernels[3:-4] == ["matmul", "attend", "merge", "matmul", "matmul", "matmul"] * 2
    # A workgroup for every 16 rows of o and down, qkv, gate and up, and the head, and 17 for each head's keys.
    grids = re.findall(r"export public @([a-z]+)_\w+ workgroups.*?stream\.return %\w+, %c(\d+),", program, re.DOTALL)
    assert sorted({16 * int(size) for name, size in grids if name == "matmul"}) == [4096, 3 * 4096, 2 * 11008, 32000]
    assert ("attend", str(17 * 32)) in grids
    # Its memory is a copy of the slots, the logits, some activations and attention's parts. A matrix has 16M weights.
    (size,) = re.findall(r"stream\.resource\.alloca .*?resource<\w+>\{(%\w+)}", step)
    assert int(re.search(rf"{size} = arith\.addi %\w+, %c(\d+)", step)[1]) < 600_000
    assert "stream.cmd.copy" not in program, "the KV cache and the results must be written in place"
