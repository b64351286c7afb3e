"""Reduces the report's parts to medians and ratios, and prints them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from benchmarks.gpu.cases import LONG_CONTEXT, PEER
from benchmarks.gpu.parts import FAILURES, Part

_SPEEDS = ("prefill", "decode", "decode_long")


def timings(parts: Sequence[Part]) -> list[dict[str, Any]]:
    """Return a row for each build and target. A machine's speed drifts, so ratios are taken within each round."""
    rounds = defaultdict[tuple[str, str], dict[int, Part]](dict)
    for part in parts:
        if part["kind"] == "timing" and part["status"] == "ok":
            rounds[part["build"], part["target"]][part["round"]] = part
    rows = []
    for (build, target), own in sorted(rounds.items()):
        row: dict[str, Any] = {"build": build, "target": target, "rounds": len(own)}
        row |= {name: median(each[name] for each in own.values()) for name in (*_SPEEDS, "long_over_short")}
        if target != PEER:
            sizes = next(iter(own.values()))["step_ms"]
            row["step_ms"] = {size: median(each["step_ms"][size] for each in own.values()) for size in sizes}
            row["ratios"] = {
                other: {name: median(own[each][name] / theirs[each][name] for each in shared) for name in _SPEEDS}
                for (their_build, other), theirs in rounds.items()
                if their_build == build and _is_baseline(other, target) and (shared := own.keys() & theirs.keys())
            }
        rows.append(row)
    return rows


def _is_baseline(other: str, target: str) -> bool:
    is_portable = other.endswith("portable") and other.partition(":")[0] == target.partition(":")[0]
    return other == PEER or (is_portable and other != target)


def label(part: Part) -> str:
    details = [f"{name} {part[name]}" for name in ("round", "threads") if name in part]
    return " ".join([*(part[name] for name in ("kind", "build", "target") if name in part), *details])


def lines(parts: Sequence[Part]) -> Iterator[str]:
    checks = [each for each in parts if each["kind"] == "check"]
    for target in dict.fromkeys(each["target"] for each in checks):
        counts = Counter(each["status"] for each in checks if each["target"] == target)
        yield f"Checks on {target}: {', '.join(f'{count} {status}' for status, count in counts.items())}"
    if rows := timings(parts):
        yield f"\n{'Tokens/s':<42}{'Prefill':>10}{'Decode':>10}{f'At {LONG_CONTEXT}':>10}   Step in ms, by its tokens"
    for row in rows:
        steps = "  ".join(f"{size}: {each:.1f}" for size, each in row.get("step_ms", {}).items())
        yield f"{row['build']:<17}{row['target']:<25}{''.join(f'{row[name]:>10,.1f}' for name in _SPEEDS)}   {steps}"
        for other, ratios in row.get("ratios", {}).items():
            yield f"{'':<17}{f'  over {other}':<25}{''.join(f'{ratios[name]:>10.2f}' for name in _SPEEDS)}"
    yield ""
    for part in parts:
        if part["status"] == "wrong":
            wrong = (f"{kind} {each:.2g}" for kind, each in part["errors"].items() if each > part["tolerance"])
            yield f"{label(part)}: WRONG, over {part['tolerance']}: {', '.join(wrong)}"
        elif part["status"] in (*FAILURES, "unavailable"):
            yield f"{label(part)}: {part['status']}. {part['reason']:.300}"
        elif part["status"] == "ok" and part["kind"] == "threads":
            yield f"{label(part)}: prefill {part['prefill']:.1f}, decode {part['reply']:.1f} tokens/s"
        elif part["status"] == "ok" and part["kind"] == "crossing":
            yield f"{label(part)}: {part['split_us']:.0f} us in {part['calls']} calls, {part['whole_us']:.0f} in one"
        elif part["status"] == "ok" and part["kind"] == "dispatches":
            for step, kernels in part["steps"].items():
                slowest = (f"{each['share']:.0%} {each['name']}" for each in kernels[:3])
                yield f"{label(part)} {step}: {', '.join(slowest)}"
    for reason, count in Counter(each["reason"] for each in parts if each["status"] == "skipped").items():
        yield f"Skipped {count}: {reason}"
