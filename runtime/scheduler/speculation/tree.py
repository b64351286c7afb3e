"""A tree of draft tokens. Its root is the last sampled token, which the model is about to compute."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from runtime.format.batch import DraftToken
from runtime.scheduler.sampling import Floats


@dataclass(eq=False, slots=True)
class DraftNode:
    token: int
    parent: "DraftNode | None" = None
    depth: int = 0
    children: dict[int, "DraftNode"] = field(default_factory=dict)
    match_length: int = 0  # If the n-gram proposer gave it, the length of the match before it.
    draft_prob: float = 0.0  # The draft's probability for it, given its parent.
    hidden_state: Floats | None = None  # What the draft goes on from, once it has expanded this node.
    acceptance_rate: float = 1.0  # The probability that it is accepted if its parent is.
    path_prob: float = 1.0  # The probability that it is accepted: the product of the rates from the root down.
    path: tuple[int, ...] = ()  # The slots of its ancestors below the root, and its own.

    def assign_slot(self, slot: int) -> DraftToken:
        """Return the node as an input in `slot`. Its parent must already have a slot."""
        assert self.parent
        self.path = (*self.parent.path, slot)
        return DraftToken(self.token, self.path)


class DraftTree:
    def __init__(self, token: int, max_depth: int) -> None:
        self.root = DraftNode(token)
        self.max_depth = max_depth
        self.nodes: list[DraftNode] = []  # In order of creation, so a parent comes before its children.
        self.rows: dict[DraftNode, int] = {}  # The nodes to verify, each with its row of logits after the root's.
        self.draft_tokens: list[DraftToken] = []  # The same nodes, as the model's input.

    def get_or_add_child(self, parent: DraftNode, token: int) -> DraftNode:
        if token not in parent.children:
            parent.children[token] = DraftNode(token, parent, parent.depth + 1)
            self.nodes.append(parent.children[token])
        return parent.children[token]

    def update_path_probs(self) -> None:
        for node in self.nodes:
            assert node.parent
            node.path_prob = node.parent.path_prob * node.acceptance_rate

    def schedule(self, node: DraftNode, slot: int) -> None:
        self.draft_tokens.append(node.assign_slot(slot))
        self.rows[node] = len(self.draft_tokens)

    def scheduled_children(self, node: DraftNode) -> dict[int, DraftNode]:
        return {token: each for token, each in node.children.items() if each in self.rows}


def by_path_prob(nodes: Iterable[DraftNode]) -> list[DraftNode]:
    """Sort nodes, most probable first. The sort is stable and no child beats its parent, so any prefix is a tree."""
    return sorted(nodes, key=lambda each: -each.path_prob)
