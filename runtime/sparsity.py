"""How a step is told which tokens are sparse, and tells how many of their inputs it pruned.

Both go in the tally, f32 `[tokens, TALLY_WIDTH]`: a flag, and then a count over all layers for each of `KINDS`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

KINDS = ("q", "k", "v", "o", "gate", "up", "down")  # Of projection, in the order of a layer's.
IS_SPARSE, FIRST_COUNT = 0, 1
TALLY_WIDTH = FIRST_COUNT + len(KINDS)


def kind_of(projection: str) -> str:
    """From a name such as `model.layers.0.mlp.up_proj`."""
    return projection.rpartition(".")[2].removesuffix("_proj")


@dataclass(frozen=True)
class Thresholds:
    """What a build's thresholds apply to, by kind of projection."""

    inputs: dict[str, int]  # Of one token, over all layers that have a threshold for that kind.
    rows: dict[str, int]  # The weights that one of those inputs has.


@dataclass(frozen=True)
class Sparsity:
    """The share of inputs that were pruned in each kind of projection, and the share of all their weights."""

    kinds: dict[str, float]
    overall: float

    @staticmethod
    def of(tally: Sequence[float], thresholds: Thresholds | None) -> "Sparsity | None":
        """From the sum of some tokens' rows, if any of them was sparse."""
        if not (thresholds and tally[IS_SPARSE]):
            return None
        return Sparsity.of_counts(dict(zip(KINDS, tally[FIRST_COUNT:], strict=True)), tally[IS_SPARSE], thresholds)

    @staticmethod
    def of_counts(pruned: Mapping[str, float], tokens: float, thresholds: Thresholds) -> "Sparsity":
        inputs, rows = {kind: count * tokens for kind, count in thresholds.inputs.items()}, thresholds.rows
        skipped, weights = (sum(counts[kind] * rows[kind] for kind in inputs) for counts in (pruned, inputs))
        return Sparsity({kind: pruned[kind] / count for kind, count in inputs.items()}, skipped / weights)

    def __str__(self) -> str:
        return f"{self.overall:.1%} ({', '.join(f'{kind} {share:.1%}' for kind, share in self.kinds.items())})"
