"""Which guesses, and which calls of the head, are worth their time.

Time is valued at the tokens that it has lately been yielding, so a guess pays if its chance is more than the tokens
that its row's time would otherwise have made.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from runtime.scheduler.speculation.costs import Costs

_SLOPES = {True: 0.15, False: 0.03}  # What a row is first taken to add to a step, on a CPU and on a GPU.
_MARGIN = 0.02  # Tokens. A smaller gain is lost in the noise of the timings.
_PACE = 0.1  # The weight of one step in the recent gain.


class Choice(NamedTuple):
    size: int  # How many of the likeliest guesses.
    least: float  # The chance of the last.
    profit: float  # In tokens.


class Budget:
    def __init__(self, is_cpu: bool) -> None:
        self.model, self.head = Costs(_SLOPES[is_cpu]), Costs(_SLOPES[is_cpu])
        self._tokens = self._time = 1.0  # Of recent steps, in units of a plain one.

    def choose(self, rows: int, chances: Iterable[float]) -> Choice:
        """Of guesses with these chances, in a step that has so many rows without them."""
        falling = [1.0, *sorted(chances, reverse=True)]
        if len(falling) == 1 or not self.model.is_ready:
            return Choice(0, 1, 0)
        boldest = 2 * max(self.model.largest, rows) + 2  # Far from what has been timed, a cost could be very wrong.
        seconds = self.model.seconds(rows, min(len(falling), boldest - rows + 1))
        profits = np.cumsum(falling[: len(seconds)]) - 1 - self._worth(rows) * (seconds - seconds[0])
        size = int(profits.argmax())
        return Choice(size, falling[size], profits[size]) if profits[size] > _MARGIN else Choice(0, 1, 0)

    def price_of_head(self, rows: int, head_rows: int) -> float:
        """In tokens. Until it has been timed it is free, so that it is."""
        return self._worth(rows) * float(self.head.seconds(head_rows)[0]) if self.head.is_ready else 0.0

    def settle(self, rows: int, chances: list[float], drafting_seconds: float) -> None:
        """A step is to check guesses with these chances."""
        if self.model.is_ready:
            seconds = self.model.seconds(rows, len(chances) + 1)
            self._tokens += _PACE * (1 + sum(chances) / rows - self._tokens)
            self._time += _PACE * ((seconds[-1] + drafting_seconds) / seconds[0] - self._time)

    def _worth(self, rows: int) -> float:
        """Tokens per second."""
        return max(self._tokens / self._time, 1) * rows / float(self.model.seconds(rows)[0])
