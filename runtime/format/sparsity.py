"""How a step is told which tokens to prune, and tells how much of them it pruned.

Both go in the sparsity stats, f32 `[tokens, STATS_WIDTH]`. For thresholds a row has a flag, and then a count of inputs
over all layers for each of `KINDS`. For experts it has another flag, and a count of those that were skipped.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runtime.format.layout import ROUTER, is_router

KINDS = ("q", "k", "v", "o", "gate", "up", "down")  # Of projection, in the order of a layer's.
IS_SPARSE, FIRST_COUNT = 0, 1
MAY_SKIP, SKIPPED, STATS_WIDTH = (FIRST_COUNT + len(KINDS) + each for each in range(3))
_OF_EXPERTS = {"w1": "gate", "w3": "up", "w2": "down"}


def kind_of(projection: str) -> str:
    """Return the kind of a projection such as `model.layers.0.mlp.up_proj`."""
    last = projection.rpartition(".")[2]
    return ROUTER if is_router(projection) else _OF_EXPERTS.get(last, last.removesuffix("_proj"))


@dataclass(frozen=True)
class Thresholds:
    """What a build's thresholds apply to, by kind of projection."""

    inputs: dict[str, float]  # Of one token, over all layers that have a threshold for that kind.
    rows: dict[str, int]  # The weights that one of those inputs has.


@dataclass(frozen=True)
class Skipping:
    """The settings of a build that prunes experts."""

    protected_tokens: int  # So many at the start of a sequence skip none.
    choices: int  # Of experts, that a token makes in all layers.

    def share(self, stats: Sequence[float]) -> float | None:
        """Return the share of their experts that the unprotected tokens skipped, from their summed stats."""
        return stats[SKIPPED] / (stats[MAY_SKIP] * self.choices) if stats[MAY_SKIP] else None


@dataclass(frozen=True)
class Sparsity:
    """The share of inputs that were pruned in each kind of projection, and the share of all their weights."""

    kinds: dict[str, float]
    overall: float

    @staticmethod
    def of(stats: Sequence[float], thresholds: Thresholds | None) -> "Sparsity | None":
        """Return the sparsity that some tokens reached, from their summed stats, if any of them was sparse."""
        if not (thresholds and stats[IS_SPARSE]):
            return None
        pruned = dict(zip(KINDS, stats[FIRST_COUNT:MAY_SKIP], strict=True))
        return Sparsity.of_counts(pruned, stats[IS_SPARSE], thresholds)

    @staticmethod
    def of_counts(pruned: Mapping[str, float], tokens: float, thresholds: Thresholds) -> "Sparsity":
        inputs, rows = {kind: count * tokens for kind, count in thresholds.inputs.items()}, thresholds.rows
        skipped, weights = (sum(counts[kind] * rows[kind] for kind in inputs) for counts in (pruned, inputs))
        return Sparsity({kind: pruned[kind] / count for kind, count in inputs.items()}, skipped / weights)

    def __str__(self) -> str:
        return f"{self.overall:.1%} ({', '.join(f'{kind} {share:.1%}' for kind, share in self.kinds.items())})"
