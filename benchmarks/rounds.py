"""Interleaved timing. A machine's speed drifts, so only contenders of one round are compared."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from runtime.bench.speed import speeds

if TYPE_CHECKING:
    from runtime import Reply

Speeds = tuple[float, float]  # Prefill and decode tokens per second.


def in_turn(names: list[str], number: int) -> list[str]:
    """Each round starts with a different contender."""
    return names[number % len(names) :] + names[: number % len(names)]


def interleave(contenders: Mapping[str, Callable[[], Speeds]], rounds: int) -> dict[str, list[Speeds]]:
    """The first round only warms up."""
    names, results = list(contenders), {name: list[Speeds]() for name in contenders}
    for number in range(rounds + 1):
        for name in in_turn(names, number):
            time.sleep(0.2)  # Lets the last contender's threads stop spinning.
            _note(number, name, result := contenders[name]())
            if number:
                results[name].append(result)
    return results


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def in_step(contenders: Mapping[str, Callable[[], Reply]], rounds: int) -> dict[str, list[Reply]]:
    """For small differences between builds: their replies take turns token by token, so all meet the same drift."""
    names = list(contenders)
    results: dict[str, list[Reply]] = {name: [] for name in names}
    for number in range(rounds + 1):
        replies = {name: contenders[name]() for name in in_turn(names, number)}
        for _ in zip_longest(*(each.pieces() for each in replies.values())):
            pass
        for name, reply in replies.items():
            _note(number, name, speeds(reply))
            if number:
                results[name].append(reply)
    return results


def _note(number: int, name: str, result: Speeds) -> None:
    print(f"round {number} {name}: prefill {result[0]:.1f}, decode {result[1]:.1f}", file=sys.stderr)
