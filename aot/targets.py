"""A target says which lowering the ops take, and how the compiler is told of it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple

from runtime.system import cpu, hardware, vulkan
from runtime.system.errors import IngotError


@dataclass(frozen=True)
class Target:
    backend: str
    name: str
    lowering: str  # A key of `aot.kernels.registry.LOWERINGS`.
    flags: tuple[str, ...]
    machine: str | None = None  # Of a CPU.
    features: tuple[str, ...] = ()  # That the processor must have. A GPU's portable target has none.

    @property
    def is_fast_gpu(self) -> bool:
        return not self.machine and bool(self.features)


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
    _cpu("x86-64-v3-vnni", "avxvnni", "x86_64", "x86-64-v3", (*_AVX2, "avxvnni")),
    _cpu("x86-64-v3", "avx2", "x86_64", "x86-64-v3", _AVX2),
    _cpu("x86-64", "generic", "x86_64", "x86-64"),
    _cpu("aarch64-i8mm", "i8mm", "aarch64", "generic", ("dotprod", "i8mm")),
    _cpu("aarch64", "neon", "aarch64", "generic", ("dotprod",)),
    _cpu("armv8.0", "generic", "aarch64", "generic"),
)
CPU_TARGETS = {target.name: target for target in _FASTEST_FIRST}

PORTABLE = "portable"
# The least that Vulkan promises, plus 8- and 16-bit types. Without those, IREE 3.14 silently gets such data wrong.
_PORTABLE_VULKAN = """
#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {
  iree_codegen.target_info = #iree_gpu.target<arch = "portable", features = "spirv:v1.3,cap:Shader", wgp = <
    compute = fp32|fp16|int32|int16|int8, storage = b32|b16|b8, subgroup = none, subgroup_size_choices = [64],
    max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128,
    max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]>>}>]>
"""
# Kernels are given their buffers' addresses. IREE then keeps the driver's own record of a step, as it cannot with
# descriptors, and no buffer is bound by maxStorageBufferRange.
_FAST_VULKAN = """
#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-bda-v1", {{
  iree_codegen.target_info = #iree_gpu.target<arch = "subgroups", features = "spirv:v1.6,cap:Shader,cap:Int64,
      cap:PhysicalStorageBufferAddresses,ext:SPV_KHR_physical_storage_buffer{matrices}", wgp = <
    compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle, dot = dp4xi8toi32,
    subgroup_size_choices = [{subgroup}], max_workgroup_sizes = [{threads}, 128, 64],
    max_thread_count_per_workgroup = {threads}, max_workgroup_memory_bytes = {shared},
    max_workgroup_counts = [65535, 65535, 65535]>>}}>]>
"""
_VULKAN_MATRICES = ",cap:CooperativeMatrixKHR,ext:SPV_KHR_cooperative_matrix"
# By name, each target's subgroup size and that of any cooperative matrices.
_VULKAN_SIZES = {
    vulkan.target_name(*each): each
    for each in [*((size, 0) for size in vulkan.SUBGROUP_SIZES), *vulkan.COOPERATIVE_SIZES.items()]
}
_VULKAN_SIZES |= dict.fromkeys(["turing", "ampere", "ada", "rdna3", "rdna4"], (32, 16))
# Each operand keeps a binding of its own, at an offset that any device accepts. Fused bindings need offsets in the
# kernels' types, for want of which IREE 3.14 fails for SPIR-V and silently drops them for CUDA and ROCm.
_GPU_FLAGS = ("--iree-scheduling-optimize-bindings=false", "--iree-stream-resource-min-offset-alignment=256")
_KNOWN_SM = (60, 61, 70, 75, 80, 86, 87, 89, 120, 121)  # To IREE 3.14, which lacks Hopper's 90, for one.
_NVIDIA_NAMES = {"pascal": 60, "volta": 70, "turing": 75, "ampere": 80, "ada": 89}
_NVIDIA = rf"(sm_([6-9]\d|1\d\d)|{'|'.join(_NVIDIA_NAMES)})(-{PORTABLE})?"
# By a pattern of the architecture: the lowering, the size of a wave, and the matrix instruction.
_AMD = {
    r"gfx11\d\d": ("rdna3", 32, "wmma"),
    r"gfx120\d": ("rdna4", 32, "wmma"),
    "gfx908|gfx90a": ("cdna2", 64, "mfma"),
    "gfx942|gfx950": ("cdna3", 64, "mfma"),
}
# The device compiles Metal's source when it loads a build, so no machine needs Xcode.
_METAL = ["metal", "--iree-metal-compile-to-metallib=false"]


class GpuCode(NamedTuple):
    flags: list[str]  # IREE's name for the device, then further flags.
    lowering: str = "gpu"
    features: tuple[str, ...] = ()


def _vulkan(target: str) -> GpuCode:
    if target == PORTABLE:
        return GpuCode(["".join(_PORTABLE_VULKAN.split())])
    if target not in _VULKAN_SIZES:
        return GpuCode(["vulkan", f"--iree-vulkan-target={target}"])
    subgroup, cooperative = sizes = _VULKAN_SIZES[target]
    limits = {"subgroup": subgroup, "threads": vulkan.THREADS, "shared": vulkan.SHARED_MEMORY}
    device = _FAST_VULKAN.format(matrices=_VULKAN_MATRICES * bool(cooperative), **limits)
    return GpuCode(["".join(device.split())], vulkan.target_name(*sizes), vulkan.target_features(*sizes))


def _cuda(target: str) -> GpuCode:
    architecture, _, portable = target.partition("-")
    number = _NVIDIA_NAMES.get(architecture) or int(architecture[3:])
    if number not in _KNOWN_SM:  # The build holds PTX, which a later GPU's driver compiles.
        number = min(number // 10 * 10, 80)
    flags = ["cuda", f"--iree-cuda-target=sm_{number}"]
    if portable or number < 61:
        return GpuCode(flags)
    features = (vulkan.INT8_DOT, "subgroup32")
    return GpuCode(flags, "mma", (*features, "mma")) if number >= 80 else GpuCode(flags, "dp4a", features)


def _rocm(target: str) -> GpuCode:
    flags = ["hip", f"--iree-rocm-target={target.partition('-')[0]}"]
    for pattern, (lowering, wave, instruction) in _AMD.items():
        if re.fullmatch(pattern, target):
            return GpuCode(flags, lowering, (vulkan.INT8_DOT, f"subgroup{wave}", instruction))
    return GpuCode(flags)


@dataclass(frozen=True)
class GpuBackend:
    code: Callable[[str], GpuCode]
    default: str  # Taken if no device tells its architecture.
    reach: str  # Where the default runs.
    names: str  # A pattern of the targets that are worth asking the compiler for.
    examples: str


GPU_BACKENDS = {
    "vulkan": GpuBackend(
        _vulkan,
        PORTABLE,
        "any Vulkan device, with the slower kernels",
        r"[\w-]+",
        "portable, subgroup32, or subgroup32-coop16 for recent GeForces and Radeons",
    ),
    "cuda": GpuBackend(
        _cuda,
        "sm_60",
        "NVIDIA GPUs from Pascal on, with the slower kernels",
        _NVIDIA,
        "sm_60 or a later one, such as sm_80",
    ),
    "rocm": GpuBackend(
        _rocm,
        "gfx1100",
        "the Radeon RX 7900 alone, as a ROCm build runs on one architecture",
        rf"\w+(-{PORTABLE})?",
        "gfx90a, gfx942, gfx1100 or gfx1201; --backend vulkan reaches older Radeons",
    ),
    "metal": GpuBackend(lambda _: GpuCode(_METAL), PORTABLE, "Apple silicon", PORTABLE, PORTABLE),
}


def runs_here(target: Target) -> bool:
    if target.machine:
        return not cpu.lacks(target.machine, target.features)
    return any(not each.mismatch(target.name, target.features) for each in hardware.devices(target.backend)[:1])


def choose_target(backend: str, name: str | None, address: str | None = None) -> tuple[Target, str | None]:
    """Return the target, and what to tell the user if no device named it: that at `address`, or the default one."""
    name = None if name == "host" else name
    remark = None
    if backend == "cpu":
        name = name or next((target.name for target in CPU_TARGETS.values() if runs_here(target)), cpu.machine())
        if name not in CPU_TARGETS:
            raise no_such_target(backend, name)
        return CPU_TARGETS[name], None
    row = GPU_BACKENDS[backend]
    if name == PORTABLE and row.default != PORTABLE:  # These backends need an architecture all the same.
        target, remark = choose_target(backend, None, address)
        return portable_twin(target), remark
    if name is None and row.names != PORTABLE:  # Where all take one target, asking the driver would only be slow.
        found = [hardware.find_device(backend, address)] if address else hardware.devices(backend)
        name, remark = (found[0].architecture, None) if found else (None, f"No {backend} device is here. ")
    if name is None:
        name = row.default
        remark = f"{remark or ''}Taking the target {row.default}, for {row.reach}."
    if not re.fullmatch(row.names, name, re.ASCII):
        raise no_such_target(backend, name)
    (device, *flags), lowering, features = row.code(name)
    flags = [f"--iree-hal-target-device={device}", *flags, *_GPU_FLAGS]
    return Target(backend, name, lowering, tuple(flags), features=features), remark


def choose_targets(backends: Sequence[str], names: str | None, address: str | None) -> list[tuple[Target, str | None]]:
    """Do as `choose_target` for each range of a split model, and then for the CPU.

    `names` may have a CPU's target, and those of the GPUs in order, of which the last goes for any further GPU.
    """
    given = [each for each in (names or "host").split(",") if each != "host"]
    for_cpu, for_gpus = (
        [each for each in given if each in CPU_TARGETS],
        [each for each in given if each not in CPU_TARGETS],
    )
    if len(for_cpu) > 1 or len(for_gpus) > sum(each != "cpu" for each in backends):
        raise IngotError(f"--target {names} has more than {','.join(backends)} can use. Give one for each device.")
    addresses: list[str | None] = [None] * len(backends)
    if address:
        addresses = [each.address for each in hardware.find_devices(backends, address)]
    on_cpu, left = choose_target("cpu", next(iter(for_cpu), None)), chain(for_gpus, repeat([None, *for_gpus][-1]))
    pairs = zip(backends, addresses, strict=True)
    return [*(on_cpu if backend == "cpu" else choose_target(backend, next(left), at) for backend, at in pairs), on_cpu]


def portable_twin(target: Target) -> Target:
    """Return the target that has the portable kernels for the same GPU."""
    if not target.is_fast_gpu:
        return target
    return choose_target(target.backend, PORTABLE if target.backend == "vulkan" else f"{target.name}-{PORTABLE}")[0]


def no_such_target(backend: str, name: str) -> IngotError:
    cpus = f"one of {', '.join(CPU_TARGETS)}, or name a GPU's --backend"
    known = cpus if backend == "cpu" else GPU_BACKENDS[backend].examples
    return IngotError(f"There is no {backend} target {name!r}. Give --target {known}.")
