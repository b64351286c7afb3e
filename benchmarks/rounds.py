"""Interleaved timing. A machine's speed drifts, so only contenders of one round are compared."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence

Speeds = tuple[float, float]  # Prefill and decode tokens per second.


def interleave(contenders: Mapping[str, Callable[[], Speeds]], rounds: int) -> dict[str, list[Speeds]]:
    """The first round only warms up, and each round starts with a different contender."""
    names, results = list(contenders), {name: list[Speeds]() for name in contenders}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            time.sleep(0.2)  # Lets the last contender's threads stop spinning.
            prefill, decode = speeds = contenders[name]()
            print(f"round {number} {name}: prefill {prefill:.1f}, decode {decode:.1f}", file=sys.stderr)
            if number:
                results[name].append(speeds)
    return results


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
