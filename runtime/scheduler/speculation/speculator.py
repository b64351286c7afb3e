"""Grows the trees of a step's requests together, and chooses what the model checks of each."""

import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping

from runtime.executor.delta_buffers import BASE
from runtime.format.batch import Run
from runtime.scheduler.limits import Limits
from runtime.scheduler.prefix_cache import Loan
from runtime.scheduler.request import Drawing, Request
from runtime.scheduler.speculation.acceptance import Odds
from runtime.scheduler.speculation.budget import Budget
from runtime.scheduler.speculation.draft import Draft
from runtime.scheduler.speculation.eagle import Head
from runtime.scheduler.speculation.tree import Node, likeliest
from runtime.system.errors import IngotError

# In steps. A head that does not pay is still tried, in case the text has changed, but must then read all it missed.
_REST, _LONG_REST = 32, 256
_FAINT = 0.25  # A smaller hope for its first guess earns the long rest.
_TEMPERATURE_EDGES = (0.3, 1.1)


class Speculator:
    """For the thread that is running the step."""

    def __init__(self, limits: Limits, head: Head | None, is_cpu: bool) -> None:
        self.head, self.budget, self._limits = head, Budget(is_cpu), limits
        self._odds = defaultdict[tuple[int, bool], Odds](Odds)  # Sampling and tenants make guesses worse.
        self._rested, self._head_seconds = 0, 0.0

    def propose(self, runs: Mapping[Request, Run], loan: Loan) -> dict[Request, Draft]:
        """The nodes that are to be checked get slots from the loan. If the cache is short of them, trees shrink."""
        has_prompt = any(len(run.tokens) > 1 for run in runs.values())
        drafts = [draft for request, run in runs.items() if (draft := self._begin(request, run, has_prompt))]
        if not drafts:
            return {}
        measured = [each for each in drafts if each.settings.is_measured]
        fixed = [each for each in drafts if not each.settings.is_measured]
        rows = len(runs) + sum(each.settings.total_token - 1 for each in fixed)
        self._rested, self._head_seconds = self._rested + 1, 0.0
        while growing := self._growing(fixed, measured, rows):
            try:
                self._grow(growing, loan)
            except IngotError as error:
                for each in growing:
                    each.request.fail(IngotError(f"In the draft head, {error} --speculate ngram does without it."))
                return {}
        loan.repay()
        nodes = [node for each in fixed for node in likeliest(each.tree.nodes)[: each.settings.total_token - 1]]
        nodes += self._worth_checking(measured, rows) if measured else []
        trees = {node: each.tree for each in drafts for node in each.tree.nodes} if nodes else {}
        for node, slot in zip(nodes, loan.take(len(nodes)), strict=False):
            trees[node].check(node, slot)
        return {each.request: each for each in drafts}

    def learn(self, drafts: Mapping[Request, Draft]) -> None:
        """From the tokens that the step drew."""
        for request, draft in drafts.items():
            draft.odds.learn(draft.tree.root, request.tokens[draft.start :])

    def _begin(self, request: Request, run: Run, has_prompt: bool) -> Draft | None:
        if not (isinstance(request, Drawing) and request.is_decoding(run)):
            return None
        settings, reach = request.speculation, self._limits.reach
        if settings.method == "off" or settings.total_token == 1 or (settings.is_measured and has_prompt):
            return None
        deepest = min(request.left, reach - run.sinks if reach else request.left) - 1  # A node must see the root.
        odds = self._odds[bisect(_TEMPERATURE_EDGES, request.temperature), run.tenant == BASE]
        return Draft(request, run, deepest, odds, self.head) if deepest > 0 else None

    def _growing(self, fixed: list[Draft], measured: list[Draft], rows: int) -> list[Draft]:
        """Those whose frontiers the head reads next. A measured one's is cut to the nodes that are worth it."""
        promises = [each.odds.hopes(each.tree.root)[0] for each in measured if each.frontier]
        if promises and self._rested < (_LONG_REST if max(promises) < _FAINT else _REST):
            chances = [node.chance for each in measured for node in each.tree.nodes]
            hopes = {node: each.hopes(node) for each in measured for node in each.frontier}
            choice = self.budget.choose(rows, chances + [chance for each in hopes.values() for chance in each])
            worthy = {node for node, (first, *_) in hopes.items() if first >= choice.least}
            gain = choice.profit - self.budget.choose(rows, chances).profit if worthy else 0
            pays = gain > 0 and gain > self.budget.price_of_head(rows, len(worthy))
            for each in measured:
                each.frontier = [node for node in each.frontier if pays and node in worthy]
        return [each for each in (*fixed, *measured) if each.frontier]

    def _grow(self, drafts: list[Draft], loan: Loan) -> None:
        assert self.head
        parts = {}
        for each in drafts:
            if each.frontier == [each.tree.root]:
                parts[each] = each.root_part()
            else:
                slots = loan.take(len(each.frontier))
                each.frontier = each.frontier[: len(slots)]
                parts |= {each: each.frontier_part(slots)} if slots else {}
        if not parts:
            return
        began, rows = time.perf_counter(), sum(len(each.frontier) for each in parts)
        logits, states = self.head.read(list(parts.values()))
        for each in parts:
            count = len(each.frontier)
            each.grow(logits[:count], states[:count])
            logits, states = logits[count:], states[count:]
        self.budget.head.add(rows, time.perf_counter() - began)
        self._rested, self._head_seconds = 0, self._head_seconds + self.budget.head.seconds(rows)[0]

    def _worth_checking(self, drafts: list[Draft], rows: int) -> list[Node]:
        nodes = likeliest(node for each in drafts for node in each.tree.nodes)
        del nodes[self.budget.choose(rows, (each.chance for each in nodes)).size :]
        self.budget.settle(rows, [each.chance for each in nodes], self._head_seconds)
        return nodes
