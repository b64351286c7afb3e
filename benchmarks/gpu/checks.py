"""Gives the same steps to a build on a GPU and on the CPU, and compares their logits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from benchmarks.gpu.cases import CHECKS, TIMED_TOLERANCES, build_folder, shape_and_check
from benchmarks.shapes import random_delta
from runtime import Engine, IngotError, Sampling, Speculation
from runtime.bench.speed import random_prompt
from runtime.format.batch import Batch, Chunk, DraftToken
from runtime.format.delta import TENSORS_FILE, DeltaMetadata
from runtime.scheduler.speculation.drafter import Drafter

Logits = dict[str, NDArray[np.float32]]  # The rows of each kind of step.

_SLOTS = 1024
# One text is read in steps of these sizes, so that each kind meets both a short context and one of several hundred.
_STEPS = (1, 1, 1, 2, 7, 70, 200, 64, 33, 32, 17, 8, 3, 1, 1, 1, 1, 1, 1)
_MAX_LOGITS = 70
_RANK = 8
_USUAL_ROUTES = 0.8  # At least this share of the tokens take the same experts on any device.


def compare(root: Path, name: str, target: str, cpu: str) -> dict[str, Any]:
    """Return each kind of step's error on the target, and whether all are within the tolerance."""
    saved = root / f"{name}.npz"
    if not saved.exists():  # A large model takes the CPU seconds, so all targets share its logits.
        with TemporaryDirectory(dir=root) as folder:
            arrays: dict[str, Any] = logits(build_folder(root, cpu, name), 1 if name in CHECKS else None)
            np.savez(Path(folder, saved.name), **arrays)
            Path(folder, saved.name).replace(saved)
    with np.load(saved) as expected:
        return judge(name, logits(build_folder(root, target, name)), dict(expected))


def judge(name: str, found: Logits, expected: Logits) -> dict[str, Any]:
    """A row's error is the length of its difference from the CPU's row, over the length of that."""
    tolerance = CHECKS[name].tolerance if name in CHECKS else TIMED_TOLERANCES[shape_and_check(name)[1]]
    norm = partial(np.linalg.norm, axis=1)
    rows = {kind: norm(found[kind] - each) / norm(each) for kind, each in expected.items()}
    if name.endswith("experts"):  # Rounding sends a few tokens to another expert, and then right kernels are far off.
        errors = {kind: float(np.median(each)) for kind, each in rows.items()}
        errors["all"] = float(np.quantile(np.concatenate([*rows.values()]), _USUAL_ROUTES))
    else:
        errors = {kind: float(each.max()) for kind, each in rows.items()}
    status = "ok" if all(each <= tolerance for each in errors.values()) else "wrong"
    return {"status": status, "tolerance": tolerance, "errors": errors}


def logits(build: Path, threads: int | None = None) -> Logits:
    engine = Engine(build, threads=threads, cache_slots=_SLOTS)
    rows = defaultdict[str, list[NDArray[np.float32]]](list)
    if engine.manifest.draft:
        _check_speculation(engine)
        rows["draft head"] += _head_logits(engine)
    states = dict[int, int]()
    for kind, batch in _batches(engine.manifest.shape.vocab_size, _add_tenants(engine), states):
        rows[kind].append(engine.step(batch.with_states(states) if engine.limits.recurrent_states else batch).copy())
    return {kind: np.concatenate(each) for kind, each in rows.items()}


def _batches(vocab_size: int, tenants: Sequence[int], states: dict[int, int]) -> Iterator[tuple[str, Batch]]:
    """Yield each step with its kind. Tenants take turns, and thresholds prune all but the largest steps.

    `states` gets a row for each slot after which a hybrid's state is needed.
    """
    random, turns = np.random.default_rng(0), cycle(tenants)
    free = random.permutation(_SLOTS).tolist()  # Scattered, as they are in a cache that has been in use.

    def chunk(slots: list[int], count: int, **options: Any) -> Chunk:
        slots += [free.pop() for _ in range(count)]
        for slot in [*slots[99:100], slots[-1], *(each.path[-1] for each in options.get("draft_tokens", ()))]:
            states.setdefault(slot, len(states))
        tokens, generated = random.integers(vocab_size, size=count).tolist(), count * (count <= _MAX_LOGITS)
        return Chunk(tokens, list(slots), min(count, _MAX_LOGITS), tenant=next(turns), generated=generated, **options)

    text: list[int] = []
    for count in _STEPS:
        size = "1 token" if count == 1 else "2 to 32" if count <= 32 else "33 to 64" if count <= 64 else "over 64"
        yield size, Batch.causal([chunk(text, count)])
    texts = [text[:100], text[:5], list(text), []]
    for counts in [(1, 1, 1, 1), (1, 9, 2, 40)]:
        yield "batching", Batch.causal([chunk(*each) for each in zip(texts, counts, strict=True)])
    a, b, c, d, e = (free.pop() for _ in range(5))
    tree = [DraftToken(token, path) for token, path in enumerate([[a], [b], [a, c], [a, d], [a, c, e]])]
    yield "draft tree", Batch.causal([chunk(list(text), 1, draft_tokens=tree)])
    kept = text[:4] + text[-60:]
    for count in (1, 1, 1, 12):
        yield "eviction", Batch.causal([chunk(kept, count, sinks=4, evicted=len(text) - 64)], window=64)


def _add_tenants(engine: Engine) -> list[int]:
    """Add a tenant of signs and one of low-rank pairs, if there is room. Return the keys of all, with the base's."""
    if base := engine.manifest.base:
        random, pairs = np.random.default_rng(0), {}
        for name, (rows, inputs) in base.spec.projection_shapes.items():
            pairs[f"{name}.A"] = random.normal(0, inputs**-0.5, (inputs, _RANK)).astype(np.float32)
            pairs[f"{name}.B"] = random.normal(0, 0.1, (_RANK, rows)).astype(np.float32)
        with TemporaryDirectory() as folder:
            save_file(pairs, Path(folder, TENSORS_FILE))
            DeltaMetadata().save(Path(folder))
            engine.add_tenant("lora", folder)
            DeltaMetadata().tied_to(base).save(signs := random_delta(base, Path(folder, "signs")))
            engine.add_tenant("signs", signs)
    return [engine.registry.find(each).key for each in (*engine.tenants, None)]


def _check_speculation(engine: Engine) -> None:
    """Raise unless a greedy reply that verifies the head's trees has the best tokens, or ones that nearly tie."""
    prompt, speculation = random_prompt(engine.manifest.shape.vocab_size, 20), Speculation(total_token=8, depth=2)
    reply = engine.generate(prompt, Sampling(temperature=0), max_tokens=8, ignore_eos=True, speculation=speculation)
    tokens = reply.finish().token_ids
    rows = engine.logits(prompt + tokens[:-1])[-len(tokens) :]
    if not any(reply.drafted):
        raise IngotError("The draft head proposed no tokens.")
    if (rows.max(1) - rows[range(len(tokens)), tokens]).max() > 2 * CHECKS["draft"].tolerance * rows.std():
        raise IngotError("A greedy reply with speculation has a token that is not the best.")


def _head_logits(engine: Engine) -> Iterator[NDArray[np.float32]]:
    """Call the head itself, since its faults change no reply."""
    manifest, random, held = engine.manifest, np.random.default_rng(0), 0
    head, width = Drafter(engine.step), engine.step.keep_states().shape[1]
    for count in (70, 10, 1):
        held += count
        chunk = Chunk(random_prompt(manifest.shape.vocab_size, count), range(held), count)
        yield head.forward([(chunk, random.standard_normal((count, width), np.float32))])[0].copy()
