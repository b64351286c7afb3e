"""Decides how many draft tokens to verify, and whether to call the drafter, from latencies measured online."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import accumulate
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

MAX_BATCH = 256  # Tokens. Larger batches are not modelled.
_CPU_SLOPE, _GPU_SLOPE = 0.15, 0.03  # The share that one more token is first assumed to add to a step.
_MIN_TIMINGS, _MAX_TIMINGS = 3, 31  # For one batch size.
_ENOUGH_FOR_A_MEDIAN = 8  # With fewer, one stall of the machine may have slowed most of them.
_OPTIMISM = 0.3  # A size is assumed cheaper by this over its count of timings. One that seems slow is never retried.
_LEVEL_WEIGHT, _THROUGHPUT_WEIGHT = 0.15, 0.1  # Of the latest call, in these two moving averages.
_TIMING_LIFETIME = 512  # In calls. A size that was once timed badly gets another chance.
_REFIT_INTERVAL = 16  # In calls.
_MIN_GAIN = 0.02  # Tokens. A smaller gain is lost in the noise of the timings.


class LatencyModel:
    """Predicts a call's time by batch size: a level, which follows the load and the context's length, times a curve.

    The curve starts as a line, on which each further token adds `slope`. Sizes that have been timed often enough bend
    it, and beyond them the sizes that have been timed at all vote on the slope.
    """

    def __init__(self, slope: float) -> None:
        self._line = 1 + slope * np.arange(-1, MAX_BATCH)
        self._curve: list[float] = self._line.tolist()  # Each step reads a few, for which NumPy is the slower way.
        self._level = 0.0
        self._calls = self.largest_timed = 0
        self._timings = defaultdict[int, deque[tuple[int, float]]](lambda: deque(maxlen=_MAX_TIMINGS))

    @property
    def is_ready(self) -> bool:
        return self._calls >= _MIN_TIMINGS

    def seconds(self, size: int, count: int = 1) -> list[float]:
        """Return the times of `count` consecutive batch sizes from `size` on, up to `MAX_BATCH`."""
        return [self._level * each for each in self._curve[min(size, MAX_BATCH) : size + count]]

    def record(self, size: int, seconds: float) -> None:
        if size > MAX_BATCH:
            return
        level = seconds / self._curve[size]
        if not self.is_ready:  # The first calls also bring the weights into memory.
            self._level = min(self._level or level, level)
        timings = self._timings[size]
        timings.append((self._calls, seconds / self._level if self.is_ready else self._curve[size]))
        if len(timings) > _MIN_TIMINGS:
            self._level *= min(max(level / self._level, 0.7), 1.4) ** _LEVEL_WEIGHT
        self._calls += 1
        self.largest_timed = max(self.largest_timed, size)
        if len(timings) <= _MIN_TIMINGS or not self._calls % _REFIT_INTERVAL:
            self._fit()

    def _fit(self) -> None:
        timed = {}
        for size, timings in self._timings.items():
            while timings and timings[0][0] < self._calls - _TIMING_LIFETIME:
                timings.popleft()
            if timings:
                known = sorted(each for _, each in timings)
                usual = known[len(known) // 4] if len(known) < _ENOUGH_FOR_A_MEDIAN else median(known)
                timed[size] = usual * (1 - _OPTIMISM / max(len(timings), _MIN_TIMINGS))
        if not (trusted := sorted(each for each in timed if len(self._timings[each]) >= _MIN_TIMINGS)):
            return
        line, last = self._line, trusted[-1]
        sizes = np.arange(len(line))
        curve = np.interp(sizes, trusted, [timed[each] for each in trusted]) * np.minimum(line / line[trusted[0]], 1)
        slopes = [(timed[each] - timed[last]) / (each - last) for each in timed if each > last]
        curve += median_low([timed[last] * (line[2] - line[1]) / line[last], *slopes]) * np.maximum(sizes - last, 0)
        self._curve = np.maximum(curve, curve[1] * line**0.25).tolist()  # Noise must not make a token seem free.


class DraftPlan(NamedTuple):
    num_tokens: int = 0  # How many of the most probable draft tokens to verify.
    min_prob: float = 1  # The path probability of the last of them.
    gain: float = 0  # Expected accepted tokens, less those that the extra time would otherwise have generated.


class DraftBudget:
    """Prices time in tokens, at the recent throughput. A draft token pays if its probability is above its price."""

    def __init__(self, is_cpu: bool) -> None:
        self.model_latency = LatencyModel(_CPU_SLOPE if is_cpu else _GPU_SLOPE)
        self.drafter_latency = LatencyModel(_CPU_SLOPE if is_cpu else _GPU_SLOPE)
        self._tokens = self._time = 1.0  # Moving averages for a step, relative to a step without speculation.

    def plan(self, batch_size: int, path_probs: Iterable[float]) -> DraftPlan:
        """Choose how many draft tokens with these probabilities to add to a batch of `batch_size` tokens."""
        probs = [1.0, *sorted(path_probs, reverse=True)]
        if len(probs) == 1 or not self.model_latency.is_ready:
            return DraftPlan()
        max_size = 2 * max(self.model_latency.largest_timed, batch_size) + 2  # Beyond it, a prediction may be far off.
        seconds = self.model_latency.seconds(batch_size, min(len(probs), max_size - batch_size + 1))
        price = self._tokens_per_second(batch_size)
        gains = [
            total - 1 - price * (each - seconds[0]) for total, each in zip(accumulate(probs), seconds, strict=False)
        ]
        best = gains.index(max(gains))
        return DraftPlan(best, probs[best], gains[best]) if gains[best] > _MIN_GAIN else DraftPlan()

    def drafter_cost(self, batch_size: int, num_nodes: int) -> float:
        """Return the price in tokens of expanding so many nodes."""
        if not self.drafter_latency.is_ready:  # The drafter is free until it has been timed, so that it is timed.
            return 0.0
        return self._tokens_per_second(batch_size) * self.drafter_latency.seconds(num_nodes)[0]

    def update_throughput(self, batch_size: int, scheduled_probs: list[float], drafting_seconds: float) -> None:
        if self.model_latency.is_ready:
            seconds = self.model_latency.seconds(batch_size, len(scheduled_probs) + 1)
            self._tokens += _THROUGHPUT_WEIGHT * (1 + sum(scheduled_probs) / batch_size - self._tokens)
            self._time += _THROUGHPUT_WEIGHT * ((seconds[-1] + drafting_seconds) / seconds[0] - self._time)

    def _tokens_per_second(self, batch_size: int) -> float:
        return max(self._tokens / self._time, 1) * batch_size / self.model_latency.seconds(batch_size)[0]
