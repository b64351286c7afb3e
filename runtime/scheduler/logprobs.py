"""Log-probabilities of tokens, and a compact list of them."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from runtime.scheduler.sampling import Floats


class Logprob(NamedTuple):
    """A token's log-probability and the top ones at its position, from the raw logits: no setting changes them."""

    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]


def compute_logprob(logits: Floats, token: int, num_top: int) -> Logprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    num_top = min(num_top, len(logits))
    top = sorted(np.argpartition(logprobs, -num_top)[-num_top:].tolist() if num_top else [])
    top.sort(key=lambda each: -logprobs[each])
    return Logprob(token, float(logprobs[token]), [(each, float(logprobs[each])) for each in top])


class LogprobList:
    """A list of `Logprob`s with equally many top logprobs, in 8 bytes a token: a tenth of what objects would take."""

    def __init__(self) -> None:
        self.tokens, self._logprobs = array("i"), array("f")
        self._top_tokens, self._top_logprobs = array("i"), array("f")

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, entry: Logprob) -> None:
        self._top_tokens.extend(token for token, _ in entry.top_logprobs)
        self._top_logprobs.extend(logprob for _, logprob in entry.top_logprobs)
        self._logprobs.append(entry.logprob)
        self.tokens.append(entry.token)

    def extend(self, other: "LogprobList") -> None:
        self._top_tokens += other._top_tokens
        self._top_logprobs += other._top_logprobs
        self._logprobs += other._logprobs
        self.tokens += other.tokens

    def __iter__(self) -> Iterator[Logprob]:
        width = len(self._top_tokens) // max(len(self), 1)
        for index, (token, logprob) in enumerate(zip(self.tokens, self._logprobs, strict=True)):
            top = slice(index * width, (index + 1) * width)
            yield Logprob(token, logprob, list(zip(self._top_tokens[top], self._top_logprobs[top], strict=True)))
