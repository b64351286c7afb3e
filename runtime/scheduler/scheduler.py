"""The one loop. Each step reads some tokens of every request that has room in the cache, in one call of the model."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.executor.delta_buffers import BASE
from runtime.executor.step import Step
from runtime.format.batch import Batch, Run
from runtime.format.sparsity import Sparsity
from runtime.scheduler.fairness import fair_ranks, token_shares
from runtime.scheduler.kv_cache import CachedSequence, SlotPool, common_length
from runtime.scheduler.limits import MOST_RUNNING, PREFILL_CHUNK, Limits
from runtime.scheduler.prefix_cache import IdleSequences, Loan
from runtime.scheduler.request import Reading, Request
from runtime.scheduler.speculation.draft import Draft
from runtime.scheduler.speculation.speculator import Speculator
from runtime.scheduler.speculation.tree import Tree
from runtime.system.errors import IngotError

_WORTH_WAITING = 16  # Tokens of its prompt that another request is about to read.


class Load(NamedTuple):
    running: int
    waiting: int
    slots_in_use: int  # By running requests.
    slots_idle: int


class Scheduler:
    """It has no thread of its own: whoever needs a result runs the next step, for everyone.

    The model is called outside the lock. That is safe because requests get and share slots only between steps.
    """

    def __init__(self, step: Step, limits: Limits, speculator: Speculator) -> None:
        self.steps = self.preemptions = self.accepted = 0  # The last counts guesses.
        self._step, self._limits, self.speculator = step, limits, speculator
        self._pool = SlotPool(limits.capacity)
        self._idle = IdleSequences(self._pool)
        self._requests: list[Request] = []  # Oldest first.
        self._lock, self._is_stepping = threading.Condition(), False
        self._loan = Loan(self._pool, self._idle, limits.kept, self._lock)

    def sparsity(self, request: Request) -> Sparsity | None:
        return Sparsity.of(request.tally.tolist(), self._step.thresholds)

    def experts_skipped(self, request: Request) -> float | None:
        return self._step.skipping.share(request.tally.tolist()) if self._step.skipping else None

    def new_sequence(self, tenant: int = BASE, has_owner: bool = True, scope: str | None = None) -> CachedSequence:
        return CachedSequence(self._pool, self._limits.sinks(), has_owner, tenant, scope)

    def forget(self, tenant: int) -> bool:
        """Drops a tenant from the step and the cache, unless a request is using it. Gives whether it did."""
        with self._lock:
            if not self._is_stepping:
                self._retire()
            if any(each.sequence.tenant == tenant for each in self._requests):
                return False
            self._idle.forget(tenant)
            self._step.arenas.drop(tenant)
            return True

    def clear(self, sequence: CachedSequence) -> None:
        with self._lock:
            self._idle.clear(sequence)

    def evict(self, sequence: CachedSequence, keep: int) -> None:
        with self._lock:
            sequence.evict(keep)

    def read(
        self, sequence: CachedSequence, tokens: Sequence[int], wanted: int, generated: int = 0
    ) -> NDArray[np.float32]:
        """Append tokens to a sequence, and give the logits of the last `wanted`. The last `generated` are sparse."""
        request = Reading(sequence, tokens, wanted, generated)
        try:
            self.submit([request])
            while not request.is_over:
                self.step()
        finally:
            request.is_over = True
        if request.error:
            raise request.error
        return np.concatenate(request.logits)

    def submit(self, requests: Sequence[Request]) -> None:
        """Add requests as one group, such as a client's `n` choices. Groups share the batch and the cache evenly."""
        group = object()
        for request in requests:
            request.group = group
        with self._lock:
            self._requests += requests
            if requests and not self._is_stepping:
                self._admit()

    def step(self, expects_more: bool = False) -> None:
        """Call the model once, or wait for the call that another thread is making.

        A prompt that is alone is read in large chunks, unless more requests are expected.
        """
        with self._lock:
            if self._is_stepping:
                self._lock.wait()
                return
            self._is_stepping = True
        runs, written = dict[Request, Run](), list[int]()
        try:
            with self._lock:
                self._plan(runs, expects_more)
                written = [slot for run in runs.values() for slot in run.slots[-len(run.tokens) :]]
                self._pool.share(written)  # If their owner clears them meanwhile, no guess may borrow them.
            if runs:
                drafts = self.speculator.propose(runs, self._loan)
                self._call(runs, list(runs), drafts)
                self.speculator.learn(drafts)
        finally:
            with self._lock:
                self._loan.repay()
                self._pool.release(written)
                for request, run in runs.items():  # After a fault or Ctrl-C, these slots may not have been written.
                    request.sequence.truncate(len(run.slots) + run.evicted - len(run.tokens))
                self._is_stepping = False
                self._retire()
                self._lock.notify_all()

    def load(self) -> Load:
        with self._lock:
            if not self._is_stepping:
                self._retire()
            running = [each for each in self._requests if each.is_running]
            in_use = int(self._slots_of([each.sequence for each in running]).sum())
            return Load(len(running), len(self._requests) - len(running), in_use, self._pool.used - in_use)

    def _retire(self) -> None:
        for request in [each for each in self._requests if each.is_over]:
            self._requests.remove(request)
            if request.is_running and request.leaves_sequence_idle:
                request.sequence.mark_end(len(request.sequence.tokens))
                self._idle.add(request.sequence)
            request.leader = None
        if self._idle.pinned:
            self._idle.unpin_except({each.group for each in self._requests})

    def _admit(self) -> list[Request]:
        """Start waiting requests in a fair order, for as long as their prompts fit. Return those that take a step."""
        self._retire()
        ranks = fair_ranks(each for each in self._requests if not each.is_paused)
        running, has_room = [each for each in ranks if each.is_running], True
        for place, (request, rank) in enumerate(ranks.items()):
            if request.is_running:
                continue
            has_room = has_room and place < MOST_RUNNING
            if has_room and self._is_behind(request, running):
                continue
            # Those of a higher rank are preempted for it if need be.
            if has_room := has_room and self._start(request, [each for each in running if ranks[each] <= rank]):
                running.append(request)
            else:
                request.note()
        return [each for each in ranks if each.is_running][:MOST_RUNNING]

    @staticmethod
    def _is_behind(request: Request, running: list[Request]) -> bool:
        """Whether another is about to read a start of its prompt, which the two can then share."""
        if request.leader:  # Comparing long prompts again at each step would cost more than the steps.
            leader, length = request.leader
            if leader in running and len(leader.sequence.tokens) < length:
                return True
            request.leader = None
        for each in running if request.reuse else ():
            if each.unread >= _WORTH_WAITING and each.sequence.may_share(request.sequence):
                length = min(each.sequence.shareable(common_length(each.tokens, request.tokens)), request.most_reused)
                if length - len(each.sequence.tokens) >= _WORTH_WAITING:
                    request.leader = each, length
                    return True
        return False

    def _start(self, request: Request, running: list[Request]) -> bool:
        """With the longest start of its tokens that the cache holds, unless the rest would not fit beside `running`."""
        limits, sinks = self._limits, request.sinks
        recent, source = limits.recent(sinks), request.sequence
        length = source.reusable(request.tokens[: request.most_reused], sinks, request.needed(recent))
        if request.reuse:
            started = [each.sequence for each in self._requests if each.is_running]
            other, shared = self._idle.longest_match(request, recent, started)
            if other and shared > length:
                source, length = other, shared
        if running:
            taken = self._slots_of([*(each.sequence for each in running), *self._idle.pinned])
            slots = source.slots_of(length)
            taken[slots] = True
            wanted = sum(min(len(each.tokens), limits.per_sequence) for each in [*running, request])
            held = sum(len(each.sequence.slots) for each in running) + len(slots)
            if taken.sum() + wanted - held > limits.slots:
                return False
        self._idle.remove(request.sequence)
        request.sequence.become(source, length)
        request.start(recent)
        return True

    def _slots_of(self, sequences: list[CachedSequence]) -> NDArray[np.bool_]:
        taken = np.zeros(self._pool.capacity, np.bool_)
        for each in sequences:
            taken[each.slots[:]] = True
        return taken

    def _pin_prompt(self, request: Request) -> None:
        """Keep the window at the end of a prompt that has just been read, for the other choices of its group.

        The request's own window moves on. A choice that starts late or is preempted would read the whole prompt again.
        """
        with self._lock:
            sequence, group = request.sequence, request.group
            choices = sum(
                each.group is group and each.prompt_length == request.prompt_length for each in self._requests
            )
            pinned = (each for each, needed_by in self._idle.pinned.items() if needed_by is group)
            if request.reuse and choices > 1 and not any(each.tokens == sequence.tokens for each in pinned):
                copy = self.new_sequence(sequence.tenant, has_owner=False, scope=sequence.scope)
                copy.become(sequence, len(sequence.tokens))
                self._idle.pinned[copy] = group

    def _plan(self, runs: dict[Request, Run], expects_more: bool) -> None:
        requests = self._admit()
        paused = [each for each in self._requests if each.is_running and each not in requests]
        for request in requests:
            request.cross_gap()
        budget = self._limits.shared_chunk if expects_more or len(requests) > 1 else PREFILL_CHUNK
        shares = token_shares(requests, budget)
        for place, (request, count) in enumerate(zip(requests, shares, strict=True)):
            if count and request.is_running:
                if self._limits.window:
                    request.sequence.evict(self._limits.window - 1)
                if count := self._make_room(count, [*paused, *requests[:place:-1]]):
                    runs[request] = request.next_run(count)
        if requests and not runs:
            if self._idle.pinned:
                self._idle.unpin(next(reversed(self._idle.pinned)))
            else:  # Nothing will end and free a slot: sequences that their owners hold have them all.
                requests[0].fail(self._pool.full)

    def _make_room(self, count: int, others: list[Request]) -> int:
        """For up to `count` tokens. Idle sequences give way first, and then `others`, in their order."""
        self._idle.shrink(self._limits.kept - count)
        for other in others:
            if self._pool.free:
                break
            if other.is_running:
                self.preemptions += 1
                other.is_running = False
                self._idle.add(other.sequence)
                self._idle.shrink(self._pool.capacity - count)
                other.note()
        return min(count, self._pool.free)

    def _call(self, runs: dict[Request, Run], requests: list[Request], drafts: Mapping[Request, Draft]) -> None:
        """Takes out of `runs` each one that the model has read."""
        trees = {request: draft.tree for request, draft in drafts.items() if draft.tree.branches}
        whole = [
            replace(runs[each], branches=trees[each].branches) if each in trees else runs[each] for each in requests
        ]
        try:
            began = time.perf_counter()
            logits = self._step(batch := Batch.causal(whole, self._limits.reach))
        except Exception as error:
            if len(requests) == 1 and not trees:
                requests[0].fail(_explained(error))
            else:  # A fault such as an overflow must not end other requests, nor this one if only a guess has it.
                for request in requests:
                    self._call(runs, [request], {})
            return
        self.steps += 1
        if drafts and len(batch.wanted) == len(batch.table):
            self.speculator.budget.model.add(len(batch.table), time.perf_counter() - began)
        first = 0
        for request, run in zip(requests, whole, strict=True):
            del runs[request]
            count, vocab_size = run.wanted + len(run.branches), self._step.arenas.seat(run.tenant).vocab_size
            try:
                self._take(request, run, logits[:, :vocab_size], first, trees.get(request))
            except Exception as error:
                request.fail(_explained(error))
            except BaseException:
                request.fail(IngotError("The reply was interrupted, in the thread that ran its step. Ask again."))
                raise
            first += count

    def _take(self, request: Request, run: Run, logits: NDArray[np.float32], first: int, tree: Tree | None) -> None:
        """A guess that is then drawn joins the sequence, and its logits are taken as those of a step of its own.

        So each token is drawn from the same logits, with the same random numbers, as if nothing had been guessed.
        The run's logits start at row `first`.
        """
        guesses, row = tree.guesses(tree.root) if tree else {}, first
        while True:
            if self._limits.window:
                self.evict(request.sequence, self._limits.window)
                if request.sequence.evicted and len(request.sequence.tokens) == request.prompt_length:
                    self._pin_prompt(request)
            if self._step.tally is not None:
                request.tally = request.tally + self._step.tally[row : row + run.wanted].sum(0)
            request.take(run, logits[row : row + run.wanted], guesses)
            if not (tree and (node := guesses.get(request.tokens[-1]))):
                return
            with self._lock:
                if request.is_over:
                    return
                request.sequence.adopt(node.token, node.path[-1])
            self.accepted += 1
            guesses, row = tree.guesses(node), first + tree.rows[node]


def _explained(error: Exception) -> Exception:
    if isinstance(error, MemoryError):
        return IngotError("The machine ran out of memory in a step. Free some, or ask for fewer --cache-slots.")
    return error
