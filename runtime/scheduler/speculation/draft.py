"""One request's tree for one step, while it grows."""

from dataclasses import replace
from itertools import islice

import numpy as np

from runtime.format.batch import Run
from runtime.scheduler.request import Drawing
from runtime.scheduler.speculation.acceptance import Odds
from runtime.scheduler.speculation.eagle import Floats, Head
from runtime.scheduler.speculation.tree import Node, Tree, likeliest

_LONGEST_COPY = 31  # In a measured tree, which also leaves out guesses that are
_HOPELESS = 0.02  # less likely than this.


class Draft:
    def __init__(self, request: Drawing, run: Run, deepest: int, odds: Odds, head: Head | None) -> None:
        self.request, self.settings, self.odds, self._run = request, request.speculation, odds, run
        self.tree, self.start = Tree(run.tokens[0], deepest), len(request.tokens)
        self._head = head if self.settings.method != "ngram" else None
        # The nodes that the head may read next.
        self.frontier = [self.tree.root] if self._head and len(run.slots) > 1 else []
        if self.settings.method != "eagle":
            self._copy()

    def hopes(self, node: Node) -> list[float]:
        """The chances of the children that the head would add to it."""
        left = node.chance * max(1 - sum(each.rate for each in node.children.values()), 0)
        return [left * each for each in self.odds.hopes(node)]

    def root_part(self) -> tuple[Run, Floats]:
        assert self._head
        self._run, states = self._head.catch_up(self._run, self.request.tokens)
        return self._run, states

    def frontier_part(self, slots: list[int]) -> tuple[Run, Floats]:
        branches = [node.place(slot) for node, slot in zip(self.frontier, slots, strict=True)]
        states = [each.parent.state for each in self.frontier if each.parent and each.parent.state is not None]
        return replace(self._run, tokens=(), wanted=0, branches=branches), np.array(states)

    def grow(self, logits: Floats, states: Floats) -> None:
        """The head has read the frontier, which gets children. The best of those are the next."""
        assert self._head
        settings, level = self.settings, list[Node]()
        for parent, row, state in zip(self.frontier, logits, states, strict=True):
            parent.state = state
            for token, likelihood in self._head.likeliest(row, settings.top_k):
                if not settings.is_measured or likelihood >= _HOPELESS or token in parent.children:
                    child = self.tree.child(parent, token)
                    child.likelihood = child.rate = likelihood
            if settings.is_measured or settings.method != "eagle":  # Otherwise it is the original's tree.
                self.odds.rate(parent)
            level += parent.children.values()
        self.tree.spread_chances()
        may_grow = level and level[0].depth <= min(settings.depth, self.tree.deepest - 1)
        self.frontier = likeliest(level)[: settings.top_k] if may_grow else []

    def _copy(self) -> None:
        settings, parent = self.settings, self.tree.root
        most = min(_LONGEST_COPY if settings.is_measured else settings.total_token - 1, self.tree.deepest)
        for token, match in islice(self.request.copier.guesses(self.request.tokens), most):
            child = self.tree.child(parent, token)
            child.match = match
            self.odds.rate(parent)
            child.chance, parent = parent.chance * child.rate, child
            if settings.is_measured and child.chance < _HOPELESS:
                return
