"""What a call takes for each number of rows, learnt from the calls that are made anyway."""

from collections import defaultdict, deque
from statistics import median, median_low

import numpy as np
from numpy.typing import NDArray

MOST_ROWS = 256
_ENOUGH, _KEPT = 3, 31  # Timings of one size.
_DOUBT = 0.3  # Over their count: how much cheaper a size is taken to be. One that seems dear is never timed again.
_PACE = 0.15  # The weight of one call in the level.
_LIFETIME = 512  # In calls. A size that was once timed badly gets another chance.
_REFIT = 16  # Calls between fits.


class Costs:
    """A time is a level, which follows the machine's load and the context's length, times a shape.

    The shape starts as a line, on which each further row adds `slope`. Sizes that have been timed
    often enough bend it, and beyond them the sizes that have been timed at all vote on the slope.

    """

    def __init__(self, slope: float) -> None:
        self._line = self._shape = 1 + slope * np.arange(-1, MOST_ROWS)
        self._level, self._calls = 0.0, 0
        self.largest = 0  # Of the sizes that have been timed.
        self._timings = defaultdict[int, deque[tuple[int, float]]](lambda: deque(maxlen=_KEPT))

    @property
    def is_ready(self) -> bool:
        return self._calls >= _ENOUGH

    def seconds(self, rows: int, count: int = 1) -> NDArray[np.float64]:
        """For `rows` and the next sizes: `count` in all, unless that passes the largest."""
        return self._level * self._shape[min(rows, MOST_ROWS) : rows + count]

    def add(self, rows: int, seconds: float) -> None:
        if rows > MOST_ROWS:
            return
        timings, level = self._timings[rows], seconds / self._shape[rows]
        if not self.is_ready:  # The first calls also bring the weights into memory.
            self._level = min(self._level or level, level)
        timings.append((self._calls, seconds / self._level if self.is_ready else self._shape[rows]))
        if len(timings) > _ENOUGH:
            self._level *= min(max(level / self._level, 0.7), 1.4) ** _PACE
        self._calls, self.largest = self._calls + 1, max(self.largest, rows)
        if len(timings) <= _ENOUGH or not self._calls % _REFIT:
            self._fit()

    def _fit(self) -> None:
        for timings in self._timings.values():
            while timings and timings[0][0] < self._calls - _LIFETIME:
                timings.popleft()
        timed = {
            size: median(each for _, each in timings) * (1 - _DOUBT / max(len(timings), _ENOUGH))
            for size, timings in self._timings.items()
            if timings
        }
        if not (sizes := sorted(each for each in timed if len(self._timings[each]) >= _ENOUGH)):
            return
        rows, line, last = np.arange(len(self._line)), self._line, sizes[-1]
        shape = np.interp(rows, sizes, [timed[each] for each in sizes]) * np.minimum(line / line[sizes[0]], 1)
        slopes = [(timed[each] - timed[last]) / (each - last) for each in timed if each > last]
        shape += median_low([timed[last] * (line[2] - line[1]) / line[last], *slopes]) * np.maximum(rows - last, 0)
        self._shape = np.maximum(shape, shape[1] * line**0.25)  # Noise must not make a row seem free.
