"""Compiles a few ops for a target and runs them: natively, under QEMU, or with AVX-512's two intrinsics emulated."""

import os
import shlex
import subprocess
from dataclasses import replace
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from iree.turbine import aot

from aot.kernels.cpu.isa import ISAS, Dot, Vnni
from aot.targets import CPU_TARGETS, GPU_BACKENDS, choose_target, compile_module, runs_here
from runtime.system.hardware import DRIVERS

ARM_RUNNER = "INGOT_TEST_ARM_RUNNER"  # A command that stands for an aarch64 `iree-run-module`; .ci/run sets it.
_NATIVE_RUNNER = distribution("iree-base-runtime").locate_file("iree/_runtime_libs/iree-run-module")


class EmulatedVnni(Vnni):
    """`vpshufb` and `vpdpbusd` as Intel's manual defines them, under the real offsets, corrections and tiling."""

    look_up = Dot.look_up

    def add(self, sums, weight, word):
        for shift in (0, 8, 16, 24):
            unsigned = weight.view("i32") >> shift & 255
            sums += unsigned * word.view("i32").apply("arith.shli", 24 - shift).apply("arith.shrsi", 24)
        return sums


VARIANTS = {
    **CPU_TARGETS,
    "emulated-vnni": replace(choose_target("cpu", None)[0], name="emulated-vnni", lowering="emulated-vnni"),
    **{backend: choose_target(backend, None)[0] for backend in GPU_BACKENDS},
}
EXTRA_ISAS = {"emulated-vnni": replace(ISAS["avx512vnni"], dot=EmulatedVnni)}


class Compiled:
    """`function(*tensors) -> tensors`, for any number of tokens and for one. Axes named in `dynamic` may vary."""

    def __init__(self, function, examples, dynamic, flags, folder, entries=("many", "one")):
        self._folder, self._outputs = folder, len(function(*examples))
        dims = {name: torch.export.Dim(name) for name in dynamic if name}
        one = [each[:1] if name == "tokens" else each for each, name in zip(examples, dynamic, strict=True)]
        programs = aot.FxProgramsBuilder(torch.nn.Module())
        for entry, tensors, fixed in [("many", examples, None), ("one", one, "tokens")]:
            if entry not in entries:
                continue
            shapes = [None if name in (None, fixed) else {0: dims[name]} for name in dynamic]
            with aot.extend_aot_decompositions(from_current=False):
                programs.export_program(
                    lambda _, x: function(*x), name=entry, args=(tensors,), dynamic_shapes=(shapes,), strict=False
                )
        aot.export(programs).save_mlir(folder / "ops.mlir")
        dump = f"--iree-hal-dump-executable-intermediates-to={folder}"
        compile_module(folder / "ops.mlir", folder / "ops.vmfb", [*flags, dump])

    @property
    def assembly(self):
        return "".join(path.read_text() for path in self._folder.glob("*.s"))

    def run(self, target, tensors):
        if runs_here(target):
            command = [_NATIVE_RUNNER]
        elif target.machine == "aarch64" and ARM_RUNNER in os.environ:
            command = shlex.split(os.environ[ARM_RUNNER])
        else:
            pytest.skip(f"compiled, not run: this machine cannot run {target.backend} {target.name}")
        entry = "one" if len(tensors[0]) == 1 else "many"
        command += [f"--device={DRIVERS[target.backend]}", "--module=ops.vmfb", f"--function={entry}"]
        for i, tensor in enumerate(tensors):
            np.save(self._folder / f"in{i}.npy", tensor.numpy())
            command.append(f"--input=@in{i}.npy")
        command += [f"--output=@out{i}.npy" for i in range(self._outputs)]
        subprocess.run(command, cwd=self._folder, check=True)
        return [torch.from_numpy(np.load(self._folder / f"out{i}.npy")) for i in range(self._outputs)]
