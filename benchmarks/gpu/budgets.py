"""Hold the fast GPU kernels to their budgets, with no GPU: instructions, spills, dispatches and calls to the driver.

It needs `ptxas` and `nvdisasm` from NVIDIA's toolkit, a C compiler and lavapipe. It times nothing.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from aot.architectures.registry import read_spec
from aot.build import pipeline
from aot.build.planning import usual_plan
from aot.build.request import BUILTIN, ExportRequest
from aot.cache import store
from aot.catalog import Row
from aot.compiler.driver import compile_module
from aot.kernels.dispatch import Function
from aot.kernels.gpu import matmul as portable
from aot.kernels.gpu.fast import tiles
from aot.kernels.gpu.fast.isa import Nvidia
from aot.kernels.gpu.fast.matrix_units import Mma
from aot.kernels.gpu.fast.matvec import matvec
from aot.kernels.matmul import MatmulSpec
from aot.quant.formats import INT4, NATIVE_FORMATS, Format
from aot.targets import choose_target
from benchmarks.shapes import config_folder
from runtime.format.builds import export
from runtime.system.errors import IngotError, report_errors

ONE_TOKEN, MANY_TOKENS = 2.6, 0.3  # Instructions for each product.
DISPATCHES_PER_LAYER = 6
CALLS = {  # In a steady decode step. Any other call that allocates, frees, copies or records is over budget too.
    "cuda:sm_80": {"cuEventSynchronize": 1},
    "vulkan:subgroup8": {"vkQueueSubmit2": 1},
}
_COSTLY = re.compile("Synchronize|Submit|Alloc|Free|Memcpy|CreateBuffer|MapMemory|CommandBuffer|vkCmd|write_combined")
_PRODUCTS = {"FFMA": 1, "IDP": 4, "IMMA": 128}  # That an instruction makes in each thread.
_ROCM = ("gfx90a", "gfx942", "gfx1100", "gfx1201")


class Figure(NamedTuple):
    what: str
    value: float
    budget: float | None = None


class Assembly(NamedTuple):
    loops: list[Counter[str]]  # The instructions of each.
    registers: int
    spilled: int  # In bytes.


def dumped(source: Path, target: str, folder: Path, pattern: str) -> list[Path]:
    """Compile for a target such as `cuda:sm_80`, and return the compiler's files that match the pattern."""
    backend, name = target.split(":")
    flags = [*choose_target(backend, name)[0].flags, "--verify=false", f"--iree-hal-dump-executable-files-to={folder}"]
    compile_module(source, folder / "module.vmfb", flags)
    return sorted(folder.glob(pattern))


def assembled(ptx: Path) -> Assembly:
    """Return what NVIDIA's assembler makes of some kernels for Hopper. Registers are the most that any takes."""
    binary = ptx.with_suffix(".cubin")
    said = subprocess.run(["ptxas", "-v", "-arch=sm_90", ptx, "-o", binary], capture_output=True, text=True, check=True)
    text = subprocess.run(["nvdisasm", "-c", binary], capture_output=True, text=True, check=True).stdout
    jumps = [(text.find(f"\n{each[1]}:"), each.end()) for each in re.finditer(r"BRA.*`\((.*)\)", text)]
    loops = [Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z0-9]+)", text[start:end])) for start, end in jumps]
    registers, spilled = (map(int, re.findall(rf"(\d+) {each}", said.stderr)) for each in ("registers", "bytes spill"))
    return Assembly(loops, max(registers), sum(spilled))


def per_product(kernel: Function, instruction: str) -> float:
    """Return the instructions for each product in the kernel's main loop. What comes before and after is left out."""
    with TemporaryDirectory() as name:
        (source := Path(name, "kernel.mlir")).write_text(kernel.text.replace("util.func private", "util.func public"))
        loops = assembled(dumped(source, "cuda:sm_80", Path(name), "*.ptx")[0]).loops
    loop = max(loops, key=lambda each: (each[instruction], -each.total()))
    return round(loop.total() / loop[instruction] / _PRODUCTS[instruction], 2)


def instructions(fmt: Format) -> Iterator[Figure]:
    one, many = (MatmulSpec(fmt, tokens, 768, 128) for tokens in (1, "tokens"))  # Llama-2-7B's Q, K and V.
    isa, title = Nvidia(32), f"Instructions for each product, {fmt.name},"
    yield Figure(f"{title} one token", per_product(matvec(isa, one, (1e-5, 4096)), "IDP"), ONE_TOKEN)
    yield Figure(f"{title} many tokens", per_product(tiles.matmul(isa, Mma(), many), "IMMA"), MANY_TOKENS)
    if fmt == INT4:
        yield Figure(f"{title} eight tokens", per_product(matvec(isa, many), "IDP"))
        yield Figure(f"{title} one token, portable", per_product(portable.matmul(one), "FFMA"))
        yield Figure(f"{title} many tokens, portable", per_product(portable.matmul(many), "FFMA"))


def spills(shape: str, target: str) -> Iterator[Figure]:
    """Look at every kernel of a shape's default build."""
    backend, name = target.split(":")
    artifacts = store.artifacts_folder(None)
    request = ExportRequest(Row(shape), choose_target(backend, name)[0], "int4", "f16", True, artifacts)
    request, spec = replace(request, calibration=BUILTIN, is_mix=True), read_spec(config_folder(shape))
    with store.lock_cache(artifacts), TemporaryDirectory() as folder:
        source = pipeline.module(request, spec, usual_plan(request, spec))[0] / "model.mlir"
        if backend == "cuda":
            kernels = [assembled(each) for each in dumped(source, target, Path(folder), "*_nvptx_fb.ptx")]
            registers, spilled = [each.registers for each in kernels], [each.spilled for each in kernels]
        else:
            text = "".join(each.read_text() for each in dumped(source, target, Path(folder), "*.rocmasm"))
            registers, spilled = (
                [*map(int, re.findall(rf"\.vgpr_{x}: +(\d+)", text))] for x in ("count", "spill_count")
            )
    yield Figure(f"Spills, {shape}, {target}", sum(spilled), 0)
    yield Figure(f"Most registers, {shape}, {target}", max(registers))


def calls(target: str) -> Iterator[Figure]:
    """Count in a child process, since a counting driver must be loaded before any other."""
    backend, name = target.split(":")
    counts = []
    for layers in (1, 2):
        build = export(
            str(config_folder("135m", layers)), ["--random-weights", f"--backend={backend}", f"--target={name}"]
        )
        command = [sys.executable, "-m", "benchmarks.gpu.calls", str(build), "--steps=16"]
        counts.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    for call in sorted({*CALLS[target], *filter(_COSTLY.search, counts[1])}):
        yield Figure(f"{call} in a decode step, {target}", counts[1].get(call, 0), CALLS[target].get(call, 0))
    if backend == "cuda":
        one_layer, two_layers = (each["cuLaunchKernel"] for each in counts)
        yield Figure("Dispatches in a layer of a decode step", two_layers - one_layer, DISPATCHES_PER_LAYER)


def figures() -> Iterator[Figure]:
    for fmt in NATIVE_FORMATS:
        yield from instructions(fmt)
    for shape in ("1.1b", "7b"):
        for target in ("cuda:sm_80", *(f"rocm:{each}" for each in _ROCM)):
            yield from spills(shape, target)
    for target in CALLS:
        yield from calls(target)


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.gpu.budgets", description=__doc__).parse_args()
    if missing := [each for each in ("ptxas", "nvdisasm", "cc") if not shutil.which(each)]:
        raise IngotError(f"This needs {' and '.join(missing)} on the path. conda-forge has NVIDIA's two.")
    print("| Figure | Value | Budget |\n| --- | --- | --- |")
    over = []
    for what, value, budget in figures():
        print(f"| {what} | {value:g} | {'' if budget is None else budget} |", flush=True)
        over += [what] * (budget is not None and value > budget)
    if over:
        raise IngotError(f"Over budget: {'; '.join(over)}.")


if __name__ == "__main__":
    with report_errors():
        main()
