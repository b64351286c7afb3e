"""Compiles a few ops for a target and runs them: natively, under QEMU, or with VNNI's intrinsics emulated."""

import os
import shlex
import subprocess
from dataclasses import replace
from functools import cache
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from iree.turbine import aot

from aot.compiler.driver import compile_module
from aot.kernels.cpu.isa import ISAS, X86, AvxVnni, Dot, Vnni
from aot.kernels.cpu.lowering import CpuLowering
from aot.kernels.registry import LOWERINGS
from aot.kernels.vectors import joined
from aot.targets import CPU_TARGETS, GPU_BACKENDS, choose_target, runs_here
from runtime.format.manifest import FEW_TOKENS
from runtime.system.hardware import DRIVERS
from tests.support.marks import with_slow
from tests.support.ptx import child

ARM_RUNNER = "INGOT_TEST_ARM_RUNNER"  # A command that stands for an aarch64 `iree-run-module`; .ci/run sets it.
SPIRV_VAL = "INGOT_TEST_SPIRV_VAL"  # The path of `spirv-val`, likewise.
_NATIVE_RUNNER = distribution("iree-base-runtime").locate_file("iree/_runtime_libs/iree-run-module")
HOST = choose_target("cpu", None)[0]


class EmulatedVnni(Vnni):
    """`vpshufb` and `vpdpbusd` as Intel's manual defines them, under the real offsets, corrections and tiling."""

    def look_up(self, tables, codes):
        """The shuffle works within each 16 bytes, so two of AVX2's make it. They compile far faster than selects."""
        if "avx2" not in HOST.features:
            return Dot.look_up(self, tables, codes)
        return joined([X86.look_up(self, *halves) for halves in zip(tables.split(2), codes.split(2), strict=True)])

    def add(self, sums, weight, word):
        for shift in (0, 8, 16, 24):
            unsigned = weight.view("i32") >> shift & 255
            sums += unsigned * word.view("i32").apply("arith.shli", 24 - shift).apply("arith.shrsi", 24)
        return sums


class EmulatedAvxVnni(AvxVnni):
    add = EmulatedVnni.add


VARIANTS = CPU_TARGETS | {backend: choose_target(backend, None)[0] for backend in GPU_BACKENDS}
VARIANTS["vulkan-portable"] = choose_target("vulkan", "portable")[0]
if not runs_here(VARIANTS["cuda"]):
    VARIANTS["cuda"] = choose_target("cuda", "sm_80")[0]
if not runs_here(CPU_TARGETS["x86-64-v4-vnni"]):
    VARIANTS["emulated-vnni"] = replace(HOST, name="emulated-vnni", lowering="emulated-vnni")
if "avx2" in HOST.features:
    VARIANTS["emulated-avxvnni"] = replace(HOST, name="emulated-avxvnni", lowering="emulated-avxvnni")
LOWERINGS["emulated-avxvnni"] = CpuLowering(replace(ISAS["avxvnni"], dot=EmulatedAvxVnni))
LOWERINGS["emulated-vnni"] = CpuLowering(replace(ISAS["avx512vnni"], dot=EmulatedVnni))
VERIFIED = (
    "x86-64-v3",
    "vulkan",
)  # The compiler's check of each pass doubles its time, so one CPU and one GPU have it.


USUAL = (HOST.name, "x86-64-v3", "aarch64-i8mm", "vulkan", "vulkan-portable", "cuda", "emulated-vnni")


def targets_except(*names, slow=()):
    """Those beyond USUAL differ from one of them only in their dot product, or are not run here, so they are slow."""
    targets = [each for each in VARIANTS if each not in names]
    return with_slow(targets, *(each for each in targets if each not in USUAL or each in slow))


def _lowered(function, lowering):
    return lambda _, tensors: function(lowering, *tensors)


def check_spirv(folder):
    """Validate the kernels that the compiler dumped there, and return how many. Needs SPIRV-Tools of 2024 or later."""
    if not (tool := os.environ.get(SPIRV_VAL)):
        return 0
    for path in (paths := list(folder.glob("*.spv"))):
        subprocess.run([tool, "--target-env", "vulkan1.3", path], check=True)
    return len(paths)


@cache
def _traced(function, inputs, dynamic, lowering, entries):
    """Return the MLIR and the count of outputs. Targets that share a lowering share the trace."""
    examples = inputs(5)
    dynamic += (None,) * (len(examples) - len(dynamic))
    dims = {name: torch.export.Dim(name) for name in dynamic if name}
    one = [each[:1] if name == "tokens" else each for each, name in zip(examples, dynamic, strict=True)]
    programs = aot.FxProgramsBuilder(torch.nn.Module())
    for entry in entries:
        tensors, fixed = (one, "tokens") if entry == "one" else (examples, None)
        shapes = [None if name in (None, fixed) else {0: dims[name]} for name in dynamic]
        with aot.extend_aot_decompositions(from_current=False):
            step = _lowered(function, LOWERINGS[lowering].for_prefill if entry == "prefill" else lowering)
            programs.export_program(step, name=entry, args=(tensors,), dynamic_shapes=(shapes,), strict=False)
    return str(aot.export(programs).mlir_module), len(function(lowering, *examples))


class Compiled:
    """`function(lowering, *inputs(tokens)) -> tensors`, compiled for any number of tokens and for one.

    `dynamic` names the first axes that may vary, of as many tensors as it has. `name` is one of VARIANTS, or a target.
    A target with other kernels for a prefill gets those too, and takes them for as many tokens as a step would.
    """

    def __init__(self, function, inputs, dynamic, name, folder, entries=("many", "one"), verify=True, flags=()):
        self.target, self._folder = VARIANTS.get(name, name), folder
        if "many" in entries and LOWERINGS[self.target.lowering].for_prefill:
            entries = (*entries, "prefill")
        self._entries = entries
        mlir, self._outputs = _traced(function, inputs, tuple(dynamic), self.target.lowering, tuple(entries))
        (folder / "ops.mlir").write_text(mlir)
        flags = [*self.target.flags, f"--verify={int(verify and name in VERIFIED)}", *flags]
        flags += [f"--iree-hal-dump-executable-binaries-to={folder}"] * (self.target.backend == "vulkan")
        compile_module(folder / "ops.mlir", folder / "ops.vmfb", flags)
        self.validated = check_spirv(folder)

    def run(self, tensors, environment=None):
        """Given an `environment`, the caller vouches that the target runs in it."""
        target = self.target
        if environment or runs_here(target):
            command = [_NATIVE_RUNNER]
        elif target.machine == "aarch64" and ARM_RUNNER in os.environ:
            command = shlex.split(os.environ[ARM_RUNNER])
        elif target.backend == "cuda":
            command = child.run_module()
        else:
            pytest.skip(f"compiled, not run: this machine cannot run {target.backend} {target.name}")
        entry = "one" if len(tensors[0]) == 1 else "many"
        entry = "prefill" if "prefill" in self._entries and len(tensors[0]) > FEW_TOKENS else entry
        command += [f"--device={DRIVERS[target.backend]}", "--module=ops.vmfb", f"--function={entry}"]
        for i, tensor in enumerate(tensors):
            np.save(self._folder / f"in{i}.npy", tensor.numpy())
            command.append(f"--input=@in{i}.npy")
        command += [f"--output=@out{i}.npy" for i in range(self._outputs)]
        subprocess.run(command, cwd=self._folder, check=True, env=os.environ | (environment or {}))
        return [torch.from_numpy(np.load(self._folder / f"out{i}.npy")) for i in range(self._outputs)]
