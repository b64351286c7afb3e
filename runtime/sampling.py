"""From logits to a token: bias, penalties and a grammar, then temperature, top-k, top-p and min-p."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runtime.errors import IngotError

_RANGES: dict[str, tuple[Any, float, float]] = {
    "temperature": (Real, 0, 100),
    "top_k": (Integral, 0, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, 0, 2**64 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.7  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 0.95
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # On tokens of the prompt and the reply, as in transformers.
    presence_penalty: float = 0.0  # These two count only the reply, as in OpenAI's API.
    frequency_penalty: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, kind) and low <= value <= high) and (name, value) != ("seed", None):
                meaning = "a whole number" if kind is Integral else "a number"
                raise IngotError(f"{name} is {value!r}, but must be {meaning} from {low} to {high}.")


def is_greedy(settings: Sampling) -> bool:
    return settings.temperature <= 1e-5


class Score(NamedTuple):
    """The model's own log-probabilities, before any setting has changed them."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


def score(logits: NDArray[np.float32], token: int, count: int) -> Score:
    shifted = logits - logits.max()
    logprobs, count = shifted - np.log(np.exp(shifted).sum()), min(count, len(logits))
    likeliest = sorted(np.argpartition(logprobs, -count)[-count:].tolist() if count else [])
    likeliest.sort(key=lambda each: -logprobs[each])
    return Score(token, float(logprobs[token]), [(each, float(logprobs[each])) for each in likeliest])


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_]:
        """Of each token, whether it may come next."""

    def accept(self, token: int) -> None: ...


class Sampler:
    """One reply's sampling state. It uses one random number per token, so a seed fixes the reply."""

    def __init__(
        self,
        settings: Sampling,
        prompt: Iterable[int],
        bias: Mapping[int, float] | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.settings, self._random = settings, np.random.default_rng(settings.seed)
        self._seen, self._counts = set(prompt), Counter[int]()
        self._bias, self._constraint = bias, constraint

    def draw(self, logits: NDArray[np.float32]) -> int:
        tokens, weights = self.candidates(logits)
        totals = np.cumsum(weights, dtype=np.float64)
        token = int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])
        self._seen.add(token)
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)
        return token

    def candidates(self, logits: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The tokens that may be drawn, and their relative weights."""
        settings, logits = self.settings, self._penalize(logits)
        if self._constraint:
            logits[~self._constraint.allowed()] = -np.inf
        if is_greedy(settings):
            return logits.argmax(0, keepdims=True), np.ones(1, np.float32)
        weights = np.exp((logits - logits.max()) * (1 / settings.temperature))
        if 0 < settings.top_k < len(weights):
            weights[logits < np.partition(logits, -settings.top_k)[-settings.top_k]] = 0
        floor = settings.min_p
        if settings.top_p < 1:
            floor = max(floor, _nucleus_floor(weights, settings.top_p))
        tokens = np.flatnonzero(weights >= floor if floor else weights)
        return tokens, weights[tokens]

    def _penalize(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        settings, logits = self.settings, logits.copy()
        if self._bias:
            logits[list(self._bias)] += list(self._bias.values())
        if (penalty := settings.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            drawn = np.fromiter(self._counts, np.intp)
            logits[drawn] -= settings.presence_penalty + settings.frequency_penalty * counts
        return logits


def _nucleus_floor(weights: NDArray[np.float32], top_p: float) -> float:
    """The least weight that top-p keeps. Weights too small to be in the nucleus even all together are not sorted."""
    total = float(weights.sum())
    falling = np.sort(weights[weights >= (1 - top_p) * total / len(weights) / 2])[::-1]
    last = np.searchsorted(np.cumsum(falling, dtype=np.float64), top_p * total)
    return float(falling[min(int(last), len(falling) - 1)])
