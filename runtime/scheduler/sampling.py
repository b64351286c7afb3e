"""Samples a token from logits: bias, penalties and a grammar, then temperature, top-k, top-p and min-p.

Sampling is a race, as in the Gumbel-max trick. The vocabulary is dealt out to columns, each column draws an exponential
time, and the least time over probability wins. A draft that knows the times can then guess the winner more often.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runtime.format.sampling_ranges import check_setting

_COLUMNS = 1024  # A token's column is its id modulo this. Two likely tokens seldom share one.
_DRAWN_AT_ONCE = 8  # Samples' times. Each step leaves the processor's caches cold, so calls cost more than numbers.

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]


class SamplingParams(NamedTuple):
    """A value for every sampling setting. The defaults are for a model that states none."""

    temperature: float = 0.7  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 0.95
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # On tokens of the prompt and the reply, as in transformers.
    presence_penalty: float = 0.0  # These two count only the reply, as in OpenAI's API.
    frequency_penalty: float = 0.0
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling settings that a caller names. Any that is None takes the model's default."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.named.items():
            check_setting(name, value)

    @property
    def named(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def resolve(self, defaults: Mapping[str, float]) -> SamplingParams:
        """Fill in the settings that are not named from a model's `defaults`, and the rest from Ingot's."""
        return SamplingParams(**{**defaults, **self.named})


# The model's own probabilities. Every setting is named, so none of its defaults applies.
UNFILTERED = Sampling(
    temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0
)


def is_greedy(settings: SamplingParams) -> bool:
    return settings.temperature <= 1e-5


class Constraint(Protocol):
    def allowed(self) -> Mask | None:
        """Return a mask of the tokens that may come next, as a grammar decides, or None if all may."""

    def accept(self, token: int) -> None: ...


class AnswerConstraint(Constraint, Protocol):
    def copy(self) -> "AnswerConstraint":
        """Return one in the same state. The original can then start the answer again, after a thought."""


class Noise(NamedTuple):
    """The random numbers of one token's sample."""

    times: NDArray[np.float64]  # For each column.
    temperature: float

    def of(self, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return what the race adds to these tokens' logits."""
        return np.log(self.times[tokens % _COLUMNS]) * -self.temperature


class Weights(NamedTuple):
    values: Floats  # Probabilities, scaled to a maximum of 1,
    sums: NDArray[Any]  # and their sum in each column.
    nucleus: float  # The mass that top-p keeps.
    tokens: NDArray[np.intp] | None  # Those that the values are of, unless they are of all.


class Sampler:
    """One request's sampling state. A seed fixes its tokens."""

    def __init__(
        self,
        settings: SamplingParams,
        prompt: Iterable[int],
        bias: Mapping[int, float] | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.settings = settings
        # The times have a generator of their own, so that looking ahead changes no number.
        self._time_source, self._random = np.random.default_rng(settings.seed).spawn(2)
        self._coming_times = deque[NDArray[np.float64]]()
        self._prompt = np.unique(np.fromiter(prompt if settings.repetition_penalty != 1 else (), np.int32))
        self._output_counts = Counter[int]()
        self._bias, self._constraint = bias, constraint
        penalties = (settings.repetition_penalty - 1, settings.presence_penalty, settings.frequency_penalty)
        self._has_processors = bool(bias or constraint or any(penalties))
        self._memory = np.empty(0, np.float32)  # For the weights. Fresh pages would cost more than the arithmetic.

    def noise(self, ahead: int) -> Noise | None:
        """Return the noise of the sample that follows `ahead` others, or None if it is greedy."""
        if is_greedy(self.settings):
            return None
        while len(self._coming_times) <= ahead:
            self._coming_times.extend(self._time_source.standard_exponential((_DRAWN_AT_ONCE, _COLUMNS)))
        return Noise(self._coming_times[ahead], self.settings.temperature)

    def sample(self, logits: Floats) -> int:
        if noise := self.noise(0):
            self._coming_times.popleft()
            token = self._race(self.weights(logits), noise.times)
        else:
            token = int(self._process_logits(logits).argmax())
        self._output_counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)
        return token

    def weights(self, logits: Floats) -> Weights:
        """Return what is left after top-k and min-p. The next call overwrites it."""
        settings, tokens = self.settings, None
        logits = self._process_logits(logits)
        if 0 < settings.top_k <= _COLUMNS < len(logits) // 4:
            peaks = logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(0)
            tokens = np.flatnonzero(logits >= np.partition(peaks, -settings.top_k)[-settings.top_k])
            logits = logits[tokens]
        if len(self._memory) < len(logits):
            self._memory = np.empty(len(logits), np.float32)
        weights = np.subtract(logits, logits.max(), out=self._memory[: len(logits)])
        np.exp(np.multiply(weights, 1 / settings.temperature, out=weights), out=weights)
        if 0 < settings.top_k < len(weights):
            weights *= logits >= np.partition(logits, -settings.top_k)[-settings.top_k]
        sums = _column_sums(weights, tokens)
        nucleus = settings.top_p * float(sums.sum()) if settings.top_p < 1 else inf
        if settings.min_p:
            weights *= weights >= settings.min_p
            sums = _column_sums(weights, tokens)
        return Weights(weights, sums, nucleus, tokens)

    def _race(self, start: Weights, times: NDArray[np.float64]) -> int:
        """Sample with no sort. A winner outside the nucleus rules out all that are no likelier; the rest run on."""
        weights, sums, nucleus, tokens = start
        while True:
            column = int((sums / times).argmax())
            place = self._within(column, weights, tokens)
            is_sure = weights[place] > sums.sum() - nucleus  # All the others together do not fill the nucleus.
            if is_sure or (remaining := reject_outside_nucleus(weights, place, nucleus)) is None:
                return place if tokens is None else int(tokens[place])
            times = times - sums * (times[column] / sums[column])  # What is left of each is exponential too.
            times[column] = self._random.standard_exponential()
            weights, sums = remaining, _column_sums(remaining, tokens)

    def _within(self, column: int, weights: Floats, tokens: NDArray[np.intp] | None) -> int:
        """Sample among a column's tokens, and return the place in `weights`."""
        places = (
            np.arange(column, len(weights), _COLUMNS) if tokens is None else np.flatnonzero(tokens % _COLUMNS == column)
        )
        totals = list(accumulate(weights[places].tolist()))
        return int(places[bisect_left(totals, (1 - self._random.random()) * totals[-1])])

    def _process_logits(self, logits: Floats) -> Floats:
        if not self._has_processors:
            return logits
        logits = logits.copy()
        if self._bias:
            logits[list(self._bias)] += list(self._bias.values())
        if (penalty := self.settings.repetition_penalty) != 1:
            seen = np.concatenate([self._prompt, np.fromiter(self._output_counts, np.int32)])
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self.settings.presence_penalty or self.settings.frequency_penalty:
            counts = np.fromiter(self._output_counts.values(), np.float32)
            sampled = np.fromiter(self._output_counts, np.intp)
            logits[sampled] -= self.settings.presence_penalty + self.settings.frequency_penalty * counts
        if self._constraint and (allowed := self._constraint.allowed()) is not None:
            logits[~allowed] = -inf
        return logits


def _column_sums(weights: Floats, tokens: NDArray[np.intp] | None) -> NDArray[Any]:
    if tokens is not None:
        return np.bincount(tokens % _COLUMNS, weights, _COLUMNS)
    whole = len(weights) // _COLUMNS * _COLUMNS
    sums: Floats = np.add.reduce(weights[:whole].reshape(-1, _COLUMNS))
    if whole < len(weights):
        sums[: len(weights) - whole] += weights[whole:]
    return sums


def reject_outside_nucleus(weights: Floats, token: int, nucleus: float) -> Floats | None:
    """Return None if `token` is in the top-p nucleus, and else the weights of only the more probable tokens."""
    if nucleus == inf or weights[token] == 1:
        return None
    more_probable = weights * (weights > weights[token])
    return more_probable if more_probable.sum() >= nucleus else None
