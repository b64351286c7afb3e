"""Each dispatch's share of a step, by the device's own clock."""

import json
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import iree.runtime as rt
import numpy as np

from benchmarks.gpu.cases import LONG_CONTEXT, PROMPT_TOKENS, SHORT_CONTEXT
from benchmarks.gpu.timing import CACHE_SLOTS, fill, steps_after
from runtime import Engine, IngotError
from runtime.bench.speed import random_prompt
from runtime.executor.device import open_devices
from runtime.format.batch import Batch, Chunk
from runtime.format.manifest import MODULE_FILE, PARAMETER_SCOPE, Manifest
from runtime.scheduler.limits import PREFILL_CHUNK
from runtime.system.cpu import tool

Event = tuple[str, float]  # A dispatch's name, and its microseconds.

_REPEATS = 5
_TYPES = {"INT_8": "i8", "INT_32": "i32", "INT_64": "i64", "FLOAT_16": "f16", "FLOAT_32": "f32"}
_CACHE_BYTES = 2**18  # A larger argument of floats is a cache, and zeros there change no kernel's work.


def shares(build: Path) -> dict[str, Any]:
    manifest = Manifest.load(build)
    if manifest.backend == "vulkan":
        return {"method": "iree-profile", "steps": _replayed(build, manifest)}
    # IREE's other drivers have no profiler, but torch's sees every kernel that the process launches.
    with suppress(ImportError):
        import torch

        if manifest.backend == ("rocm" if torch.version.hip else "cuda") and torch.cuda.is_available():
            return {"method": "torch.profiler", "steps": _traced(build)}
    return {"status": "unavailable", "reason": f"It needs a torch that can use {manifest.backend}."}


def summarize(events: Iterable[Event], steps: int) -> list[dict[str, Any]]:
    """Return each kernel's calls and median time in a step, slowest first. A name's hash tells its shapes apart."""
    calls = defaultdict[str, list[float]](list)
    for name, microseconds in events:
        calls[name.removesuffix("_kernel")].append(microseconds)
    times = {name: float(np.median([*map(np.sum, np.array_split(each, steps))])) for name, each in calls.items()}
    if not (total := sum(times.values())):
        raise IngotError("The profiler saw no dispatch.")
    return [
        {"name": name, "calls": len(calls[name]) / steps, "us": each, "share": each / total}
        for name, each in sorted(times.items(), key=lambda item: -item[1])
    ]


def trace_events(trace: Path) -> Iterator[Event]:
    """Yield the device's kernels and copies from a trace that torch wrote."""
    for event in json.loads(trace.read_bytes())["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            yield event["name"], event["dur"]


def _steps(engine: Engine) -> dict[str, Batch]:
    last_chunk = random_prompt(engine.manifest.shape.vocab_size, min(PREFILL_CHUNK, PROMPT_TOKENS))
    return {
        "decode": next(iter(steps_after(engine, 1, SHORT_CONTEXT))),
        "decode_long": next(iter(steps_after(engine, 1, LONG_CONTEXT))),
        "prefill": Batch.causal([Chunk(last_chunk, range(PROMPT_TOKENS), 1)]),
    }


def _traced(build: Path) -> dict[str, Any]:
    import torch

    torch.cuda.init()
    engine, found = Engine(build, cache_slots=CACHE_SLOTS), {}
    fill(engine)
    for kind, batch in _steps(engine).items():
        engine.step(batch)  # Warms up.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in range(_REPEATS):
                engine.step(batch)
        with TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
            found[kind] = summarize(trace_events(trace), _REPEATS)
    return found


def _replayed(build: Path, manifest: Manifest) -> dict[str, Any]:
    """Replay each step in IREE's own tool. Its Python bindings can start a profile, but cannot give it a file."""
    engine, (device,), found = Engine(build, cache_slots=CACHE_SLOTS), open_devices(manifest), {}
    path = device.hardware.details.splitlines()[0]  # The tool takes no index.
    options = [f"--device=vulkan://{path}", f"--module={build / MODULE_FILE}"]
    options += [f"--parameters={PARAMETER_SCOPE}={each}" for each in engine.step.weights]
    options += [f"--benchmark_min_time={_REPEATS}x", "--device_profiling_mode=dispatch-events,executable-metadata"]
    with TemporaryDirectory() as folder:
        calls = {kind: _call(engine, device.hal, batch, Path(folder, kind)) for kind, batch in _steps(engine).items()}
        del engine  # The tool needs the device's memory.
        for kind, call in calls.items():
            _run("iree-benchmark-module", *options, *call, f"--device_profiling_output={folder}/profile")
            lines = _run("iree-profile", "dispatch", "--format=jsonl", "--dispatch_events", f"{folder}/profile")
            events = [each for each in map(json.loads, lines.splitlines()) if each["type"] == "dispatch_event"]
            found[kind] = summarize(((each["key"], each["duration_ns"] / 1000) for each in events), _REPEATS)
    return found


class _Intercepted(Exception):
    """Carries the function and the arguments of a call into IREE, in place of making it."""


def _call(engine: Engine, hal: rt.HalDevice, batch: Batch, stem: Path) -> list[str]:
    """Return the tool's options for the call that the step makes, whatever its entry point and arguments."""
    invoke = rt.VmContext.invoke

    def intercept(context: rt.VmContext, function: rt.VmFunction, inputs: rt.VmVariantList, outputs: object) -> None:
        if "$" in function.name:  # The compiler added it, to tell a size.
            return invoke(context, function, inputs, outputs)
        given = [f"--input={_input(hal, inputs.get_as_ref(at), Path(f'{stem}-{at}.bin'))}" for at in range(len(inputs))]
        raise _Intercepted(f"--function={function.name}", *given)

    try:
        with patch.object(rt.VmContext, "invoke", intercept):
            engine.step(batch)
    except _Intercepted as call:
        return list(call.args)
    raise IngotError("The step did not call VmContext.invoke.")


def _input(hal: rt.HalDevice, argument: rt.VmRef, path: Path) -> str:
    if argument.isinstance(rt.HalBuffer):  # Memory for the step's own use.
        return f"&{argument.deref(rt.HalBuffer).byte_length()}xi8=0"
    view = argument.deref(rt.HalBufferView)
    element = next(
        short for name, short in _TYPES.items() if int(getattr(rt.HalElementType, name)) == view.element_type
    )
    kind, source = "x".join([*map(str, view.shape), element]), view.get_buffer()
    if element.startswith("f") and view.byte_length > _CACHE_BYTES:
        return f"{kind}=0"
    memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
    usage = rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED
    copy, done = hal.allocator.allocate_buffer(int(memory), int(usage), source.byte_length()), hal.create_semaphore(0)
    hal.queue_copy(source, copy, [(done, 0)], [(done, 1)])
    done.wait(1)
    copy.map().asarray([view.byte_length], np.dtype(np.uint8)).tofile(path)
    return f"{kind}=@{path}"


def _run(name: str, *arguments: str) -> str:
    result = subprocess.run([tool(name), *arguments], capture_output=True, text=True)
    if result.returncode:
        raise IngotError(f"{name} ended with status {result.returncode}: {result.stderr.strip()[:1000]}")
    return result.stdout
