"""Guesses at how a sequence goes on. The root is its last token, which the model is about to read."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from runtime.format.batch import Branch


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None" = None
    depth: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)
    match: int = 0  # If it is copied from earlier text, how many tokens before it agree with that text.
    likelihood: float = 0.0  # The head's, given its parent.
    state: NDArray[np.float32] | None = None  # The head's estimate of the model's, once the head has read it.
    rate: float = 1.0  # How often it is drawn if its parent is.
    chance: float = 1.0  # How often it is drawn.
    path: tuple[int, ...] = ()  # The slots of its ancestors below the root, and its own.

    def place(self, slot: int) -> Branch:
        """Its parent must have been placed."""
        assert self.parent
        self.path = (*self.parent.path, slot)
        return Branch(self.token, self.path)


class Tree:
    def __init__(self, token: int, deepest: int) -> None:
        self.root, self.deepest = Node(token), deepest
        self.nodes: list[Node] = []  # In order of creation, so a parent comes before its children.
        self.rows: dict[Node, int] = {}  # The nodes that the model checks, and where their logits are.
        self.branches: list[Branch] = []

    def child(self, parent: Node, token: int) -> Node:
        if token not in parent.children:
            parent.children[token] = Node(token, parent, parent.depth + 1)
            self.nodes.append(parent.children[token])
        return parent.children[token]

    def spread_chances(self) -> None:
        for node in self.nodes:
            assert node.parent
            node.chance = node.parent.chance * node.rate

    def check(self, node: Node, slot: int) -> None:
        """Has the model read it. Its parent must have come first."""
        self.branches.append(node.place(slot))
        self.rows[node] = len(self.branches)

    def guesses(self, node: Node) -> dict[int, Node]:
        """Its children that the model has read."""
        return {token: each for token, each in node.children.items() if each in self.rows}


def likeliest(nodes: Iterable[Node]) -> list[Node]:
    """Ties go to the earlier node, and no child is likelier than its parent. So any start of the list is a tree."""
    return sorted(nodes, key=lambda each: -each.chance)
