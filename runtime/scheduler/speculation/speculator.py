"""Proposes a draft tree for each decoding request of a step, and chooses which of their tokens the model verifies."""

import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from math import inf

import numpy as np

from runtime.executor.delta_buffers import BASE
from runtime.format.batch import Chunk
from runtime.scheduler.limits import Limits
from runtime.scheduler.prefix_cache import LookaheadSlots
from runtime.scheduler.request import GenerationRequest, Request
from runtime.scheduler.sampling import Floats
from runtime.scheduler.speculation.acceptance import AcceptanceEstimator
from runtime.scheduler.speculation.budget import DraftBudget
from runtime.scheduler.speculation.drafter import Drafter, DraftInput
from runtime.scheduler.speculation.tree import DraftNode, DraftTree, by_path_prob
from runtime.system.errors import IngotError

# In steps. A drafter that does not pay is still probed, as the text may change, but must then prefill what it missed.
_PROBE_INTERVAL, _LONG_PROBE_INTERVAL = 32, 256
_POOR_DRAFTER_RATE = 0.25  # A drafter whose top token is accepted less often than this gets the long interval.
_TEMPERATURE_EDGES = (0.3, 1.1)  # Acceptance is estimated by temperature, and apart for tenants: both lower it.
_MAX_NGRAM_TOKENS, _MIN_PROB = 31, 0.02  # An adaptive tree has no longer n-gram chain, and no less probable token.
_SPREAD = 5  # Nats below the top token. Those further down are left out of an adaptive tree's probabilities.
_PREFILLED_PER_TOKEN = 64  # A small model reads a prompt only once the reply is long enough to be likely to repay that.


class Draft:
    """One request's draft tree for one step: a chain from the n-gram proposer, and levels that the drafter adds."""

    def __init__(
        self, request: GenerationRequest, chunk: Chunk, max_depth: int, estimator: AcceptanceEstimator
    ) -> None:
        self.request, self.chunk, self.estimator = request, chunk, estimator
        self.settings = request.params.speculation
        self.tree = DraftTree(chunk.tokens[0], max_depth)
        self.start = len(request.tokens)  # The position of the tree's first level.
        self.frontier: list[DraftNode] = []  # The nodes that the drafter may expand next.

    def add_ngram_chain(self) -> None:
        count = _MAX_NGRAM_TOKENS if self.settings.is_adaptive else self.settings.total_token - 1
        proposed = self.request.ngram_proposer.propose(self.request.tokens)
        parent = self.tree.root
        for token, match_length in islice(proposed, min(count, self.tree.max_depth)):
            child = self.tree.get_or_add_child(parent, token)
            child.match_length = match_length
            self.estimator.estimate_children(parent)
            child.path_prob = parent.path_prob * child.acceptance_rate
            if self.settings.is_adaptive and child.path_prob < _MIN_PROB:
                return
            parent = child

    def expected_children(self) -> dict[DraftNode, list[float]]:
        """Estimate the path probabilities of the top two children that the drafter would add to each frontier node."""
        priors, expected = self.estimator.drafter_priors(self.frontier[0]) if self.frontier else [], {}
        for node in self.frontier:
            remaining = node.path_prob * max(1 - sum([each.acceptance_rate for each in node.children.values()]), 0)
            expected[node] = [remaining * each for each in priors]
        return expected

    def drafter_input(self, drafter: Drafter, lookahead: LookaheadSlots) -> DraftInput | None:
        """Return the frontier as the drafter's input. It is cut to the nodes that get a slot."""
        if self.frontier == [self.tree.root]:
            self.chunk, states = drafter.catch_up(self.chunk, self.request.tokens)
            return self.chunk, states
        slots = lookahead.allocate_up_to(len(self.frontier))
        del self.frontier[len(slots) :]
        draft_tokens = [node.assign_slot(slot) for node, slot in zip(self.frontier, slots, strict=True)]
        states = np.array([node.parent and node.parent.hidden_state for node in self.frontier])
        return (replace(self.chunk, tokens=(), num_logits=0, draft_tokens=draft_tokens), states) if slots else None

    def expand(self, drafter: Drafter, logits: Floats, states: Floats) -> None:
        """Add the drafter's top tokens below each node of the frontier. The most probable become the next frontier."""
        settings = self.settings
        level: list[DraftNode] = []
        spread, noise = _SPREAD if settings.is_adaptive else inf, self.request.sampler.noise(self.frontier[0].depth)
        for parent, row, state in zip(self.frontier, logits, states, strict=True):
            parent.hidden_state = state
            for token, prob in drafter.top_tokens(row, settings.top_k, spread, noise):
                if not settings.is_adaptive or prob >= _MIN_PROB or token in parent.children:
                    child = self.tree.get_or_add_child(parent, token)
                    child.draft_prob = child.acceptance_rate = prob
            if settings.is_adaptive or settings.method != "eagle":  # Otherwise the tree is exactly EAGLE-2's.
                self.estimator.estimate_children(parent)
            level += parent.children.values()
        self.tree.update_path_probs()
        may_deepen = level and level[0].depth <= min(settings.depth, self.tree.max_depth - 1)
        self.frontier = by_path_prob(level)[: settings.top_k] if may_deepen else []


class Speculator:
    """Drafts for a whole batch, under one budget. Only the thread that is running the step may use it."""

    def __init__(self, limits: Limits, drafter: Drafter | None) -> None:
        self.drafter = drafter
        self.budget = DraftBudget(limits.uses_cpu)
        self._limits = limits
        self._estimators = defaultdict[tuple[int, bool], AcceptanceEstimator](AcceptanceEstimator)
        self._steps_since_drafter = 0
        self._drafter_seconds = 0.0  # In this step.

    def propose(self, chunks: Mapping[Request, Chunk], lookahead: LookaheadSlots) -> dict[Request, Draft]:
        """Return each request's draft, with slots for the tokens to verify. If slots are short, the trees shrink."""
        has_prefill = any(len(chunk.tokens) > 1 for chunk in chunks.values())
        drafts = [draft for request, chunk in chunks.items() if (draft := self._new_draft(request, chunk, has_prefill))]
        if not drafts:
            return {}
        adaptive = [each for each in drafts if each.settings.is_adaptive]
        fixed = [each for each in drafts if not each.settings.is_adaptive]
        batch_size = len(chunks) + sum(each.settings.total_token - 1 for each in fixed)
        self._steps_since_drafter += 1
        self._drafter_seconds = 0.0
        while expanding := self._drafts_to_expand(fixed, adaptive, batch_size):
            try:
                self._call_drafter(expanding, lookahead)
            except IngotError as error:
                for each in expanding:
                    each.request.fail(IngotError(f"In the draft, {error} --speculate ngram does without it."))
                return {}
        nodes = [node for each in fixed for node in by_path_prob(each.tree.nodes)[: each.settings.total_token - 1]]
        if adaptive:
            ranked = by_path_prob(node for each in adaptive for node in each.tree.nodes)[: self._limits.max_drafts]
            chosen = ranked[: self.budget.plan(batch_size, (each.path_prob for each in ranked)).num_tokens]
            self.budget.update_throughput(batch_size, [each.path_prob for each in chosen], self._drafter_seconds)
            nodes += chosen
        tree_of = {node: each.tree for each in drafts for node in each.tree.nodes} if nodes else {}
        lookahead.release(kept := {each.path[-1] for each in nodes if each.path})  # The draft has its entries there.
        free = iter(lookahead.allocate_up_to(len(nodes) - len(kept)))
        for node in nodes:
            if (slot := node.path[-1] if node.path else next(free, None)) is None:
                break
            tree_of[node].schedule(node, slot)
        return {each.request: each for each in drafts}

    def observe(self, drafts: Mapping[Request, Draft]) -> None:
        """Update the acceptance rates from the tokens that the step sampled, and keep the draft's entries for them."""
        for request, draft in drafts.items():
            draft.estimator.observe(draft.tree.root, request.tokens[draft.start :])
            if self.drafter and draft.tree.root.hidden_state is not None:
                expanded = [] if self.drafter.is_head else [x for x in draft.tree.rows if x.hidden_state is not None]
                self.drafter.keep([draft.chunk.slots[-1], *(each.path[-1] for each in expanded)])

    def _new_draft(self, request: Request, chunk: Chunk, has_prefill: bool) -> Draft | None:
        if not (isinstance(request, GenerationRequest) and request.is_decoding(chunk)):
            return None
        settings = request.params.speculation
        if settings.method == "off" or settings.total_token == 1 or (settings.is_adaptive and has_prefill):
            return None
        max_depth, limits = request.tokens_left - 1, self._limits
        if limits.attention_window:  # The root must stay within each node's attention window.
            max_depth = min(max_depth, limits.attention_window - chunk.sinks - 1)
        if limits.long_after and not chunk.is_long:  # A longer text would need other keys.
            max_depth = min(max_depth, limits.long_after - len(request.tokens))
        if max_depth <= 0:
            return None
        kind = bisect(_TEMPERATURE_EDGES, request.sampler.settings.temperature), chunk.tenant == BASE
        draft = Draft(request, chunk, max_depth, self._estimators[kind])
        if settings.method != "eagle":
            draft.add_ngram_chain()
        if settings.method != "ngram" and self.drafter and len(chunk.slots) > 1:
            unread = min(request.prompt_length - (request.cached_tokens or 0), self.drafter.window)
            is_due = len(request.tokens) - request.prompt_length >= unread // _PREFILLED_PER_TOKEN
            draft.frontier = [draft.tree.root] if is_due or self.drafter.is_head or not settings.is_adaptive else []
        return draft

    def _drafts_to_expand(self, fixed: list[Draft], adaptive: list[Draft], batch_size: int) -> list[Draft]:
        """Return the drafts that get another level. An adaptive frontier is first cut to the nodes that should pay."""
        rates = [each.estimator.drafter_priors(each.tree.root)[0] for each in adaptive if each.frontier]
        interval = _PROBE_INTERVAL if rates and max(rates) >= _POOR_DRAFTER_RATE else _LONG_PROBE_INTERVAL
        if rates and self._steps_since_drafter < interval:
            probs = [node.path_prob for each in adaptive for node in each.tree.nodes]
            expected = dict(pair for each in adaptive for pair in each.expected_children().items())
            plan = self.budget.plan(batch_size, probs + [prob for each in expected.values() for prob in each])
            promising = {node for node, children in expected.items() if children[0] >= plan.min_prob}
            gain = plan.gain - self.budget.plan(batch_size, probs).gain if promising else 0
            pays = gain > 0 and gain > self.budget.drafter_cost(batch_size, len(promising))
            for each in adaptive:
                each.frontier = [node for node in each.frontier if pays and node in promising]
        return [each for each in (*fixed, *adaptive) if each.frontier]

    def _call_drafter(self, drafts: list[Draft], lookahead: LookaheadSlots) -> None:
        """Expand the frontiers of all these drafts in one batch."""
        assert self.drafter
        inputs = {each: given for each in drafts if (given := each.drafter_input(self.drafter, lookahead))}
        if not inputs:
            return
        began = time.perf_counter()
        logits, states = self.drafter.forward(list(inputs.values()))
        end = 0
        for each in inputs:
            start, end = end, end + len(each.frontier)
            each.expand(self.drafter, logits[start:end], states[start:end])
        self.budget.drafter_latency.record(end, time.perf_counter() - began)
        self._steps_since_drafter = 0
        self._drafter_seconds += self.budget.drafter_latency.seconds(end)[0]
