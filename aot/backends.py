"""Targets, and the compiler call. A target is a row: which lowering the ops take, and what the device must have."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime import cpu
from runtime.errors import IngotError


@dataclass(frozen=True)
class Target:
    name: str
    lowering: str  # A key of `kernels.isa.ISAS`, or "portable".
    machine: str
    llvm_cpu: str
    features: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        return [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={self.machine}-unknown-unknown-eabi-elf",
            f"--iree-llvmcpu-target-cpu={self.llvm_cpu}",
            f"--iree-llvmcpu-target-cpu-features={','.join('+' + each for each in self.features)}",
        ]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw", "avx512vnni")
TARGETS = {  # Fastest first.
    target.name: target
    for target in (
        Target("x86-64-v4-vnni", "avx512vnni", "x86_64", "x86-64-v4", _AVX512),
        Target("x86-64-v3", "avx2", "x86_64", "x86-64-v3", _AVX2),
        Target("x86-64", "generic", "x86_64", "x86-64"),
        Target("aarch64", "neon", "aarch64", "generic", ("dotprod",)),
        Target("armv8.0", "generic", "aarch64", "generic"),
    )
}


def runs_here(target: Target) -> bool:
    return not cpu.lacks(target.machine, target.features)


def choose_target(backend: str, name: str | None) -> Target:
    if backend != "cpu":
        raise IngotError(f"This version of Ingot cannot build for {backend}. Use --backend cpu.")
    if name in (None, "host"):
        name = next((target.name for target in TARGETS.values() if runs_here(target)), cpu.machine())
    if name not in TARGETS:
        raise IngotError(f"There is no CPU target {name!r}. Give --target one of: {', '.join(TARGETS)}.")
    return TARGETS[name]


def compile_module(source: Path, output: Path, flags: Sequence[str]) -> None:
    from iree.compiler.tools.binaries import find_tool  # A cache hit must not pay for this import.

    command = [find_tool("iree-compile"), str(source), "-o", str(output), *flags]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = "\n".join(line[:300] for line in result.stderr.splitlines()[:6])
        raise IngotError(f"The compiler failed. Check any compile_flags in model_map.yaml. It said:\n{lines}")
