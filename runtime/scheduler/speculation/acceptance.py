"""Estimates acceptance rates online, from how similar draft tokens fared, whether the model verified them or not."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from runtime.scheduler.speculation.tree import DraftNode

# Draft tokens are bucketed by these edges. The first level counts apart, as a head has true hidden states there.
_MATCH_EDGES = (1, 2, 3, 4, 6, 9, 16)
_DRAFT_PROB_EDGES = (0.04, 0.1, 0.2, 0.35, 0.6, 0.85)
_NGRAM_PRIORS = (0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.88)  # Acceptance rates in chats, by the match's bucket.
_DRAFTER_PRIORS = (0.5, 0.12)  # And those of a drafter's top two tokens.
_PRIOR_WEIGHT, _HORIZON = 2.0, 30.0  # In expected hits: the weight of a prior, and how long a bucket remembers.
_FIRST_LEVEL_BONUS = 1.25  # That level beats its mean rates: its unlikely tokens go unverified, and likely ones grow.
_MAX_RATE = 0.99


class _Bucket:
    """Decaying counts of accepted tokens and of those that the prior expected. Their ratio corrects the prior."""

    _hits = _expected = 0.0

    def corrected(self, prior: float) -> float:
        return min(prior * (self._hits + _PRIOR_WEIGHT) / (self._expected + _PRIOR_WEIGHT), _MAX_RATE)

    def record(self, prior: float, is_hit: bool) -> None:
        decay = 1 - max(prior, is_hit) / _HORIZON
        self._hits = self._hits * decay + is_hit
        self._expected = self._expected * decay + prior


class AcceptanceEstimator:
    def __init__(self) -> None:
        self._buckets = defaultdict[tuple[int, ...], _Bucket](_Bucket)
        self._pooled = _Bucket()  # Of all the drafter's tokens, so that a poor drafter is not learnt bucket by bucket.
        self._by_rank = defaultdict[tuple[bool, int], _Bucket](_Bucket)

    def drafter_priors(self, parent: DraftNode) -> list[float]:
        """Estimate the acceptance rates of the drafter's top two tokens after `parent`, without running the drafter."""
        rates = (self._by_rank[parent.depth > 0, rank].corrected(prior) for rank, prior in enumerate(_DRAFTER_PRIORS))
        return [min(each * (1 if parent.depth else _FIRST_LEVEL_BONUS), _MAX_RATE) for each in rates]

    def estimate_children(self, parent: DraftNode) -> None:
        for child, bucket, prior in self._priors(parent):
            child.acceptance_rate = bucket.corrected(prior)

    def observe(self, root: DraftNode, sampled: Sequence[int]) -> None:
        """Follow the sampled tokens down a tree, and record a hit or a miss for each child along the way."""
        node: DraftNode | None = root
        for token in sampled:
            if not node:
                return
            for child, bucket, prior in list(self._priors(node)):
                bucket.record(prior, child.token == token)
            if node.hidden_state is not None:
                ranked = sorted(node.children.values(), key=lambda each: -each.draft_prob)
                for each in ranked:
                    self._pooled.record(each.draft_prob, each.token == token)
                for rank, prior in enumerate(_DRAFTER_PRIORS):
                    is_hit = rank < len(ranked) and ranked[rank].token == token
                    self._by_rank[node.depth > 0, rank].record(prior, is_hit)
            node = node.children.get(token)

    def _priors(self, parent: DraftNode) -> Iterator[tuple[DraftNode, _Bucket, float]]:
        """Yield each child, its bucket and its prior. An n-gram's comes first, and the others share the rest."""
        remaining = 1.0
        for child in parent.children.values():
            match = bisect(_MATCH_EDGES, child.match_length)
            if parent.hidden_state is None:
                yield child, self._buckets[match,], _NGRAM_PRIORS[match]
                continue
            draft_prob = self._pooled.corrected(child.draft_prob)
            bucket = self._buckets[match, bisect(_DRAFT_PROB_EDGES, child.draft_prob), parent.depth > 0]
            prior = min(remaining * draft_prob + (1 - draft_prob) * _NGRAM_PRIORS[match] ** 2, 1)
            yield child, bucket, prior
            if match:
                remaining = (1 - bucket.corrected(prior)) / (1 - draft_prob)
