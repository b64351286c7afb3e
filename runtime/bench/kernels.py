"""Times each kernel of a CPU's step. IREE does that only in its own tools, so the step is replayed in one."""

import json
import os
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import iree.runtime as rt
import numpy as np

from runtime.engine.engine import Engine
from runtime.executor.device import ELEMENTS, DeviceArray, worker_flags
from runtime.format.batch import Batch
from runtime.format.layout import round_up
from runtime.format.manifest import GENERAL_ENTRY, MODULE_FILE, NOMINAL_LENGTH, PAGE, PARAMETER_SCOPE, PREFILL_ENTRY
from runtime.format.split import CACHE, READ_SLOTS
from runtime.system.cpu import tool
from runtime.system.errors import IngotError


class KernelTime(NamedTuple):
    name: str
    calls: int  # Per step, as is the time.
    seconds: float


def time_kernels(engine: Engine, batch: Batch, threads: int | None, repeats: int) -> list[KernelTime]:
    """Return each kernel's median time, slowest first. The cache holds zeros, which changes no kernel's work."""
    step, manifest = engine.step, engine.manifest
    caches = [each.of(round_up(len(batch.read_slots), PAGE), manifest.cache_type) for each in manifest.shape.caches]
    caches += [(NOMINAL_LENGTH, each, "f32") for each in manifest.shape.recurrent_sizes]
    tenants = [step.delta_buffers.entry(each).tenant_index for each in batch.owners]
    (entry, values), (segment,) = step.arguments(batch, tenants), manifest.segments
    entry = GENERAL_ENTRY if entry == PREFILL_ENTRY else entry
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "build").symlink_to(step.folder.resolve())  # The tool would take an @ in its path for a separator.
        values[READ_SLOTS] = np.resize(values[READ_SLOTS], max(len(values[READ_SLOTS]), NOMINAL_LENGTH))
        inputs = []
        for number, each in enumerate(values[name] for name in segment.passed):
            if isinstance(each, DeviceArray):
                each = each.buffer.map().asarray(each.view.shape, np.dtype("i4"))
            np.save(folder / f"{number}.npy", each)
            inputs.append(f"@{number}.npy")
        first = segment.inputs.index(CACHE.format(0))
        inputs[first:first] = [f"{rows}x{width}x{element}=0" for rows, width, element in caches]
        nominal = {at: (ELEMENTS[element][0], width) for at, (_, width, element) in enumerate(caches, first)}
        results = len(segment.results) + len(caches)
        text = _caller(entry, len(inputs), results, {1: (rt.HalElementType.INT_32, 0)} | nominal)
        (folder / "replay.vmasm").write_text(text)
        _run(folder, "iree-as-module", "--output=replay.vmfb", "replay.vmasm")
        _run(
            folder,
            "iree-benchmark-module",
            *("--device=local-task", *worker_flags(threads), f"--module=build/{MODULE_FILE}"),
            *(f"--parameters={PARAMETER_SCOPE}=build/{each.name}" for each in step.weights),
            *("--module=replay.vmfb", "--function=step", *(f"--input={each}" for each in inputs)),
            f"--benchmark_min_time={repeats}x",
            *("--device_profiling_mode=host-execution,executable-metadata", "--device_profiling_output=profile"),
        )
        return _summary(_run(folder, "iree-profile", "dispatch", "--format=jsonl", "--dispatch_events", "profile"))


def _caller(entry: str, count: int, results: int, nominal: Mapping[int, tuple[rt.HalElementType, int]]) -> str:
    """Return a module that gives the slots (argument 1) and the caches their nominal shapes, as the tools cannot."""
    views = ""
    for index, (element, width) in nominal.items():
        rank, shape = (1, "%i4") if index == 1 else (2, "%i4, %i6")
        segments = f"segments[{'65535, ' * 5}{rank}]"
        views += f"""  %i1 = vm.const.i32 {int(element)}
  %i6:7 = vm.const.i64 {width}
  %r{count} = vm.call @hal.buffer_view.buffer(%r{index})
  %i8:9 = vm.call @hal.buffer.length(%r{count})
  %r{index} = vm.call.variadic @hal.buffer_view.create {segments}(%r{count}, %i2, %i8, %i1, %i0, {shape})
"""
    registers = [f"%r{each}" for each in range(count + results)]  # The arguments, and then the results.
    return f"""vm.module @replay version 0
vm.type i32
vm.type i64
vm.type !hal.buffer
vm.type !hal.buffer_view
vm.import @module.{entry} cconv "0{"r" * count}_{"r" * results}"
vm.import @hal.buffer_view.buffer cconv "0r_r"
vm.import @hal.buffer.length cconv "0r_I"
vm.import @hal.buffer_view.create cconv "0rIIiiCID_r"
vm.export @step
vm.func @step({", ".join(f"{each}: !vm.ref<?>" for each in registers[:count])}) -> () {{
^bb0:
  %i0 = vm.const.i32 1
  %i2:3 = vm.const.i64.zero
  %i4:5 = vm.const.i64 {NOMINAL_LENGTH}
{views}
  {", ".join(registers[count:])} = vm.call @module.{entry}({", ".join(registers[:count])})
  vm.return
}}
"""


def _run(folder: Path, name: str, *arguments: str) -> str:
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # Huge pages, as the engine's weights have.
    result = subprocess.run([tool(name), *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().partition("\n")[0] or "it was killed, and needs memory for a copy of the weights"
        raise IngotError(f"{name} could not time the kernels ({cause}). Leave out --profile.")
    return result.stdout


def _summary(lines: str) -> list[KernelTime]:
    steps, calls = defaultdict[int, Counter[str]](Counter), Counter[str]()
    for event in map(json.loads, lines.splitlines()):
        if event["type"] == "host_dispatch_event":
            name = re.sub(r"_[0-9a-f]{8}_kernel$", "", event["key"])
            steps[event["submission_id"]][name] += event["duration_ns"]
            calls[name] += 1
    times = {name: median(each[name] for each in steps.values()) / 1e9 for name in calls}
    kernels = [KernelTime(name, calls[name] // len(steps), times[name]) for name in calls]
    return sorted(kernels, key=lambda each: -each.seconds)
