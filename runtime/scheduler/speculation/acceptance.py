"""How often a guess is right, learnt from how guesses like it have fared, whether the model checked them or not."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from runtime.scheduler.speculation.tree import Node

# Guesses are alike if they fall between the same edges. A head's first level counts apart, as it reads true states.
_MATCH_EDGES = (1, 2, 3, 4, 6, 9, 16)
_LIKELIHOOD_EDGES = (0.04, 0.1, 0.2, 0.35, 0.6)
_USUAL_COPIES = (0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.88)  # How often a copy is right in chats, by its match.
_USUAL_FIRSTS = (0.5, 0.12)  # And a head's first and second guess.
_TRUST, _MEMORY = 2.0, 30.0  # In expected hits: the weight of the usual rates, and how long a record lasts.
_PROMISE = 1.5  # The first level beats its mean rates: its unlikely guesses go unchecked, and its likely ones grow.
_MOST = 0.99


class _Record:
    """Hits, against how many were expected."""

    def __init__(self) -> None:
        self._hits = self._expected = 0.0

    def corrected(self, expected: float) -> float:
        return min(expected * (self._hits + _TRUST) / (self._expected + _TRUST), _MOST)

    def add(self, expected: float, is_hit: bool) -> None:
        kept = 1 - max(expected, is_hit) / _MEMORY
        self._hits, self._expected = self._hits * kept + is_hit, self._expected * kept + expected


class Odds:
    def __init__(self) -> None:
        self._records = defaultdict[tuple[int, ...], _Record](_Record)
        self._firsts = defaultdict[tuple[bool, int], _Record](_Record)

    def hopes(self, parent: Node) -> list[float]:
        """What a head's first two guesses are worth as rates, before it has made them."""
        rates = (self._firsts[parent.depth > 0, rank].corrected(usual) for rank, usual in enumerate(_USUAL_FIRSTS))
        return [min(each * (1 if parent.depth else _PROMISE), _MOST) for each in rates]

    def rate(self, parent: Node) -> None:
        """Sets its children's rates."""
        for child, record, expected in self._expectations(parent):
            child.rate = record.corrected(expected)

    def learn(self, root: Node, drawn: Sequence[int]) -> None:
        node: Node | None = root
        for token in drawn:
            if not node:
                return
            for child, record, expected in list(self._expectations(node)):
                record.add(expected, child.token == token)
            if node.state is not None:
                ranked = sorted(node.children.values(), key=lambda each: -each.likelihood)
                for rank, usual in enumerate(_USUAL_FIRSTS):
                    is_hit = any(each.token == token for each in ranked[rank : rank + 1])
                    self._firsts[node.depth > 0, rank].add(usual, is_hit)
            node = node.children.get(token)

    def _expectations(self, parent: Node) -> Iterator[tuple[Node, _Record, float]]:
        """A copy comes first among the children, and the head's guesses share what it leaves."""
        left = 1.0
        for child in parent.children.values():
            match, own = bisect(_MATCH_EDGES, child.match), min(child.likelihood, _MOST)
            if parent.state is None:
                yield child, self._records[match,], _USUAL_COPIES[match]
                continue
            record = self._records[match, bisect(_LIKELIHOOD_EDGES, own), parent.depth > 0]
            yield child, record, (expected := min(left * own + (1 - own) * _USUAL_COPIES[match] ** 2, 1))
            if match:
                left = (1 - record.corrected(expected)) / (1 - own)
