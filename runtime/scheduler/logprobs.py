"""Log-probabilities of tokens, and a compact list of them."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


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


class ScoreList:
    """Scores in 8 bytes for each token that they name, which is a tenth of what Python's objects take.

    All have the same number of likeliest tokens.
    """

    def __init__(self) -> None:
        self.tokens = array("i")
        self._logprobs = array("f")
        self._top_tokens = array("i")
        self._top_logprobs = array("f")

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, score: Score) -> None:
        self._top_tokens.extend(token for token, _ in score.likeliest)
        self._top_logprobs.extend(logprob for _, logprob in score.likeliest)
        self._logprobs.append(score.logprob)
        self.tokens.append(score.token)

    def extend(self, other: "ScoreList") -> None:
        self._top_tokens += other._top_tokens
        self._top_logprobs += other._top_logprobs
        self._logprobs += other._logprobs
        self.tokens += other.tokens

    def __iter__(self) -> Iterator[Score]:
        width = len(self._top_tokens) // max(len(self), 1)
        for number, (token, logprob) in enumerate(zip(self.tokens, self._logprobs, strict=True)):
            top = slice(number * width, (number + 1) * width)
            yield Score(token, logprob, list(zip(self._top_tokens[top], self._top_logprobs[top], strict=True)))
