"""Times one round of a build: on a GPU, or on some of the CPU's threads."""

import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.gpu.cases import LONG_CONTEXT, NEW_TOKENS, PROMPT_TOKENS, SHORT_CONTEXT
from runtime import Engine, Sampling
from runtime.bench.speed import measure, random_prompt
from runtime.format.batch import Batch, Chunk

STEP_SIZES = (1, 2, 8, 16, 32, 33, 64)
CACHE_SLOTS = LONG_CONTEXT + 256
_GREEDY = Sampling(temperature=0)
_FILL_TOKENS = 256
_SECONDS, _LEAST = 0.3, 3  # A figure is the median of at least so many calls, and of all that fit in that time.


def gpu(build: Path) -> dict[str, Any]:
    engine = Engine(build, cache_slots=CACHE_SLOTS)
    measure(engine, PROMPT_TOKENS, 1, _GREEDY)  # Warms up.
    prefill = median(measure(engine, PROMPT_TOKENS, 1, _GREEDY)[0] for _ in range(_LEAST))
    reply = measure(engine, SHORT_CONTEXT, NEW_TOKENS, _GREEDY)[1]
    fill(engine)
    steps = {size: _seconds(engine, size, SHORT_CONTEXT) for size in STEP_SIZES}
    long = _seconds(engine, 1, LONG_CONTEXT)
    return {
        "prefill": prefill,
        "decode": 1 / steps[1],
        "decode_long": 1 / long,
        "long_over_short": steps[1] / long,
        "reply": reply,
        "step_ms": {size: 1000 * each for size, each in steps.items()},
    }


def cpu(build: Path, threads: int) -> dict[str, Any]:
    engine = Engine(build, threads=threads, cache_slots=CACHE_SLOTS)
    measure(engine, 8, 2, _GREEDY)  # Warms up.
    prefill, reply = measure(engine, SHORT_CONTEXT, NEW_TOKENS // 2, _GREEDY)
    return {"prefill": prefill, "reply": reply}


def crossing(whole: Path, split: Path) -> dict[str, Any]:
    """Time a tiny model's decode step on the GPU, and split with the CPU. Its own work is next to nothing."""
    engines, times = [Engine(each, cache_slots=CACHE_SLOTS) for each in (whole, split)], list[list[float]]()
    for each in engines:
        fill(each)
    for _ in range(_LEAST):
        times.append([_seconds(each, 1, SHORT_CONTEXT) for each in engines])
    alone, together = (1e6 * median(each) for each in zip(*times, strict=True))
    return {"whole_us": alone, "split_us": together, "calls": len(engines[1].manifest.segments)}


def fill(engine: Engine) -> None:
    """Write every slot, since a GPU's fresh memory may hold NaNs. Many short texts do that sooner than a long one."""
    tokens = random_prompt(engine.manifest.shape.vocab_size, _FILL_TOKENS)
    for start in range(0, CACHE_SLOTS, _FILL_TOKENS):
        engine.step(Batch.causal([Chunk(tokens, range(start, start + _FILL_TOKENS), 1)]))


def steps_after(engine: Engine, size: int, context: int) -> Iterable[Batch]:
    """Yield steps of generated tokens that all need logits. Each differs, so that no upload of another is reused."""
    for held in range(context, context + NEW_TOKENS + 1):
        tokens = random_prompt(engine.manifest.shape.vocab_size, size, seed=held)
        yield Batch.causal([Chunk(tokens, range(held + size), size, generated=size)])


def _seconds(engine: Engine, size: int, context: int) -> float:
    first, *batches = steps_after(engine, size, context)
    engine.step(first)  # Warms up.
    times: list[float] = []
    while batches and (len(times) < _LEAST or sum(times) < _SECONDS):
        began = time.perf_counter()
        engine.step(batches.pop(0))
        times.append(time.perf_counter() - began)
    return median(times)
