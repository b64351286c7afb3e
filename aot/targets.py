"""Targets, and the compiler call. A target says which lowering the ops take, and how the compiler is told of it."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime.system import cpu, hardware
from runtime.system.errors import IngotError

_LINKER_FLAG = "--iree-llvmcpu-embedded-linker-path"


@dataclass(frozen=True)
class Target:
    backend: str
    name: str
    lowering: str  # A key of `aot.kernels.registry.LOWERINGS`.
    flags: tuple[str, ...]
    machine: str | None = None  # With `features`, what a CPU must have.
    features: tuple[str, ...] = ()


def _cpu(name: str, lowering: str, machine: str, llvm_cpu: str, features: tuple[str, ...] = ()) -> Target:
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={machine}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={llvm_cpu}",
        "--iree-llvmcpu-stack-allocation-limit=131072",  # All that a worker has. Attention takes up to 90 KB.
        f"--iree-llvmcpu-target-cpu-features={','.join('+' + each for each in features)}",
    )
    return Target("cpu", name, lowering, flags, machine, features)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw")
_FASTEST_FIRST = (
    _cpu("x86-64-v4-vnni", "avx512vnni", "x86_64", "x86-64-v4", (*_AVX512, "avx512vnni")),
    _cpu("x86-64-v4", "avx512", "x86_64", "x86-64-v4", _AVX512),
    _cpu("x86-64-v3", "avx2", "x86_64", "x86-64-v3", _AVX2),
    _cpu("x86-64", "generic", "x86_64", "x86-64"),
    _cpu("aarch64", "neon", "aarch64", "generic", ("dotprod",)),
    _cpu("armv8.0", "generic", "aarch64", "generic"),
)
CPU_TARGETS = {target.name: target for target in _FASTEST_FIRST}

# The least that Vulkan promises, plus 8- and 16-bit types. Without those, IREE 3.14 silently gets such data wrong.
_PORTABLE_VULKAN = """
#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {
  iree_codegen.target_info = #iree_gpu.target<arch = "portable", features = "spirv:v1.3,cap:Shader", wgp = <
    compute = fp32|fp16|int32|int16|int8, storage = b32|b16|b8, subgroup = none, subgroup_size_choices = [64],
    max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128,
    max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]>>}>]>
"""
# Each operand keeps a binding of its own, at an offset that any device accepts. Fused bindings need offsets in the
# kernels' types, for want of which IREE 3.14 fails for SPIR-V and silently drops them for CUDA and ROCm.
_GPU_FLAGS = ("--iree-scheduling-optimize-bindings=false", "--iree-stream-resource-min-offset-alignment=256")
_KNOWN_SM = (60, 61, 70, 75, 80, 86, 87, 89, 120, 121)  # To IREE 3.14, which lacks Hopper's 90, for one.
_NVIDIA = r"sm_([6-9]\d|1\d\d)|pascal|volta|turing|ampere|ada"
# The device compiles Metal's source when it loads a build, so no machine needs Xcode.
_METAL = ["metal", "--iree-metal-compile-to-metallib=false"]


def _vulkan(target: str) -> list[str]:
    return ["".join(_PORTABLE_VULKAN.split())] if target == "portable" else ["vulkan", f"--iree-vulkan-target={target}"]


def _cuda(target: str) -> list[str]:
    if re.fullmatch(r"sm_\d+", target) and int(target[3:]) not in _KNOWN_SM:
        # The build holds PTX, which a later GPU's driver compiles.
        target = f"sm_{min(int(target[3:]) // 10 * 10, 80)}"
    return ["cuda", f"--iree-cuda-target={target}"]


@dataclass(frozen=True)
class GpuBackend:
    flags: Callable[[str], list[str]]  # IREE's name for the device, then further flags.
    default: str  # Taken if no device tells its architecture.
    reach: str  # Where the default runs.
    names: str  # A pattern of the targets that are worth asking the compiler for.
    examples: str


GPU_BACKENDS = {
    "vulkan": GpuBackend(_vulkan, "portable", "any Vulkan device", r"\w+", "portable, rdna3 or ampere"),
    "cuda": GpuBackend(_cuda, "sm_60", "NVIDIA GPUs from Pascal on", _NVIDIA, "sm_60 or a later one, such as sm_80"),
    "rocm": GpuBackend(
        lambda target: ["hip", f"--iree-rocm-target={target}"],
        "gfx1100",
        "the Radeon RX 7900 alone, as ROCm has no portable target",
        r"\w+",
        "gfx90a, gfx942, gfx1100 or gfx1201; --backend vulkan reaches older Radeons",
    ),
    "metal": GpuBackend(lambda _: _METAL, "portable", "Apple silicon", "portable", "portable"),
}


def runs_here(target: Target) -> bool:
    return not cpu.lacks(target.machine, target.features) if target.machine else bool(hardware.devices(target.backend))


def choose_target(backend: str, name: str | None) -> tuple[Target, str | None]:
    """Return the target, and what to tell the user if no device here named it."""
    name = None if name == "host" else name
    remark = None
    if backend == "cpu":
        name = name or next((target.name for target in CPU_TARGETS.values() if runs_here(target)), cpu.machine())
        if name not in CPU_TARGETS:
            raise _no_such_target(backend, name)
        return CPU_TARGETS[name], None
    row = GPU_BACKENDS[backend]
    if name is None and row.default != "portable":  # Where all take one target, asking the driver would only be slow.
        name = next((each.architecture for each in hardware.devices(backend)), None)
        remark = None if name else f"No {backend} device is here. "
    if name is None:
        name = row.default
        remark = f"{remark or ''}Taking the target {row.default}, for {row.reach}."
    if not re.fullmatch(row.names, name, re.ASCII):
        raise _no_such_target(backend, name)
    device, *flags = row.flags(name)
    return Target(backend, name, "gpu", (f"--iree-hal-target-device={device}", *flags, *_GPU_FLAGS)), remark


def _no_such_target(backend: str, name: str) -> IngotError:
    cpus = f"one of {', '.join(CPU_TARGETS)}, or name a GPU's --backend"
    known = cpus if backend == "cpu" else GPU_BACKENDS[backend].examples
    return IngotError(f"There is no {backend} target {name!r}. Give --target {known}.")


def check_target(target: Target) -> None:
    """Refuse a misspelt GPU before any long work, by compiling an empty function for it."""
    if target.backend != "cpu" and _compile("-", "-", target.flags, b"func.func @f() { return }").returncode:
        raise _no_such_target(target.backend, target.name)


def compile_module(source: Path, output: Path, flags: Sequence[str]) -> None:
    result = _compile(str(source.absolute()), str(output.absolute()), flags)
    if result.returncode:
        lines = "\n".join(line[:300] for line in result.stderr.decode(errors="replace").splitlines()[:6])
        said = f"It said:\n{lines}" if lines else "It was killed: is there enough free memory?"
        raise IngotError(f"The compiler failed. Check --target, and any compile_flags in model_map.yaml. {said}")


def _compile(source: str, output: str, flags: Sequence[str], text: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    from iree.compiler.tools.binaries import find_tool  # A cache hit must not pay for this import.

    compiler = os.path.abspath(find_tool("iree-compile"))
    command = [compiler, source, "-o", output, *flags]
    # IREE 3.14 starts its linker through a shell, and quotes neither the linker's path nor those of its scratch files.
    linker = str(Path(compiler).with_name("iree-lld"))
    if shlex.quote(linker) != linker and not any(flag.startswith(_LINKER_FLAG) for flag in flags):
        command.append(f"{_LINKER_FLAG}={shlex.quote(linker)}")
    temp, folder = str(temp_folder()), None
    if shlex.quote(temp) != temp:
        temp, folder = ".", temp
    return subprocess.run(command, input=text, capture_output=True, cwd=folder, env=os.environ | {"TMPDIR": temp})


def temp_folder() -> Path:
    """Return the folder that the compiler links in."""
    given = os.environ.get("TMPDIR", "")
    return Path(given if os.path.isdir(given) and os.access(given, os.W_OK) else tempfile.gettempdir())
