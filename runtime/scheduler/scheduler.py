"""The continuous-batching scheduler: each step picks a chunk of every running request, calls the model and samples."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.executor.delta_buffers import BASE
from runtime.executor.step import Step
from runtime.format.batch import Batch, Chunk
from runtime.scheduler.fairness import fair_ranks, split_token_budget
from runtime.scheduler.kv_cache import CachedSequence, SlotPool, common_prefix_length
from runtime.scheduler.limits import PREFILL_CHUNK, Limits
from runtime.scheduler.prefix_cache import LookaheadSlots, PrefixCache
from runtime.scheduler.recurrent_states import RecurrentStates
from runtime.scheduler.request import PrefillRequest, Request
from runtime.scheduler.sampling import Floats
from runtime.scheduler.speculation.speculator import Draft, Speculator
from runtime.scheduler.speculation.tree import DraftTree
from runtime.scheduler.window_slots import WindowSlots
from runtime.system.errors import IngotError

_MIN_SHARED_PREFIX = 16  # A request waits for another to prefill their common prefix if that saves so many tokens.


class SchedulerStats(NamedTuple):
    running: int
    waiting: int
    slots_in_use: int  # By running requests.
    slots_cached: int  # By the prefix cache, and by conversations between turns.


class Scheduler:
    """Batches requests, which are waiting or running. It has no thread: whoever needs a token calls `step`, for all.

    Prefill, decode and resuming after a preemption are the same work: computing the tokens that a request's sequence
    lacks. The model is called outside the lock. That is safe because requests get and share slots only between steps.
    """

    def __init__(self, model: Step, limits: Limits, speculator: Speculator) -> None:
        self.model = model
        self.speculator = speculator
        self.steps = self.preemptions = self.accepted_drafts = 0
        self._limits = limits
        self._pool = SlotPool(limits.capacity)
        window = limits.layer_window
        self.windows = WindowSlots(window, limits.window_capacity, self._pool) if window else None
        rows, message_ends = limits.recurrent_states, model.manifest.text.stop_tokens
        self.recurrent = RecurrentStates(rows, self._pool, message_ends) if rows else None
        self._lender = self.windows or self.recurrent  # What lends a slot more, which a sequence needs to go on.
        self._prefix_cache = PrefixCache(self._pool, *([self._lender.usable_length] if self._lender else []))
        self._requests: list[Request] = []  # Waiting and running, oldest first.
        self._lock = threading.Condition()
        self._is_stepping = False
        pools = self._pool, self._prefix_cache
        self._lookahead = LookaheadSlots(*pools, limits.soft_capacity, self._lock, limits.max_drafts)

    def new_sequence(self, tenant: int = BASE, has_owner: bool = True, scope: str | None = None) -> CachedSequence:
        sequence = CachedSequence(self._pool, self._limits.sinks(), has_owner, tenant, scope)
        with self._lock:
            self._pool.sequences.add(sequence)
        return sequence

    def drop_tenant(self, tenant: int) -> bool:
        """Drop a tenant's delta and cached prefixes, unless a request is using it. Return whether it was dropped."""
        with self._lock:
            if not self._is_stepping:
                self._remove_finished()
            if any(each.sequence.tenant == tenant for each in self._requests):
                return False
            self._prefix_cache.drop_tenant(tenant)
            self.model.delta_buffers.drop(tenant)
            return True

    def free(self, sequence: CachedSequence) -> None:
        with self._lock:
            self._prefix_cache.free(sequence)

    def evict(self, sequence: CachedSequence, keep: int) -> None:
        with self._lock:
            sequence.evict(keep)

    def prefill(self, sequence: CachedSequence, tokens: Sequence[int], num_logits: int, generated: int = 0) -> Floats:
        """Append tokens to a sequence, and return the last `num_logits` logits. The last `generated` are sparse."""
        request = PrefillRequest(sequence, tokens, num_logits, generated)
        try:
            self.submit([request])
            while not request.is_finished:
                self.step()
        finally:
            request.is_finished = True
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
                self._admit_waiting()

    def step(self, expects_more: bool = False) -> None:
        """Schedule a batch, propose draft tokens, call the model and sample; or wait for another thread that is.

        A prompt that is alone is prefilled in large chunks, unless the caller expects more requests.
        """
        with self._lock:
            if self._is_stepping:
                self._lock.wait()
                return
            self._is_stepping = True
        chunks: dict[Request, Chunk] = {}  # Scheduled, and not yet computed.
        write_slots: list[int] = []
        try:
            with self._lock:
                running = self._schedule(chunks, expects_more)
                write_slots = [slot for chunk in chunks.values() for slot in chunk.slots[-len(chunk.tokens) :]]
                self._pool.share(write_slots)  # If their owner frees them meanwhile, no draft token may get them.
            if chunks:
                drafts = self.speculator.propose(chunks, self._lookahead)
                if self._lender:
                    self._lend(chunks, drafts, running)
                self._execute(chunks, list(chunks), drafts)
                self.speculator.observe(drafts)
        finally:
            with self._lock:
                self._lookahead.release()
                self._pool.release(write_slots)
                for request, chunk in chunks.items():  # After an error or Ctrl-C, these slots may be unwritten.
                    request.sequence.truncate(len(chunk.slots) + chunk.evicted - len(chunk.tokens))
                self._is_stepping = False
                self._remove_finished()
                self._lock.notify_all()

    def stats(self) -> SchedulerStats:
        with self._lock:
            if not self._is_stepping:
                self._remove_finished()
            running = [each.sequence for each in self._requests if each.is_running]
            waiting = len(self._requests) - len(running)
            in_use = int(self._slot_mask(running).sum())
            return SchedulerStats(len(running), waiting, in_use, self._pool.num_used - in_use)

    def _schedule(self, chunks: dict[Request, Chunk], expects_more: bool) -> list[Request]:
        """Add the next chunk of each running request to `chunks`, and allocate its slots, preempting if need be.

        Return those requests, with any that got no token this time.
        """
        running = self._admit_waiting()
        paused = [each for each in self._requests if each.is_running and each not in running]
        for request in running:
            request.skip_old_history()
        token_budget = self._limits.mixed_chunk if expects_more or len(running) > 1 else PREFILL_CHUNK
        for index, (request, count) in enumerate(zip(running, split_token_budget(running, token_budget), strict=True)):
            if count and request.is_running:  # An earlier request may have preempted it.
                if self._limits.window:
                    request.sequence.evict(self._limits.window - 1)
                if count := self._evict_or_preempt(count, victims=[*paused, *running[:index:-1]]):
                    chunks[request] = request.next_chunk(count)
        if running and not chunks:
            if self._prefix_cache.pinned:
                self._prefix_cache.unpin(next(reversed(self._prefix_cache.pinned)))
            else:  # Nothing will finish and free a slot: sequences that their owners hold have them all.
                running[0].fail(self._pool.full_error)
        return running

    def _lend(self, chunks: Mapping[Request, Chunk], drafts: Mapping[Request, Draft], running: list[Request]) -> None:
        """Give the step's tokens their window slots, or their rows of recurrent states."""
        drafted = {each: replace(chunks[each], draft_tokens=draft.tree.draft_tokens) for each, draft in drafts.items()}
        with self._lock:
            if self.windows:
                self.windows.assign(
                    chunks.values(), [x.path[-1] for each in drafted.values() for x in each.draft_tokens]
                )
            if self.recurrent:
                self.recurrent.assign({**chunks, **drafted}, running)

    def _admit_waiting(self) -> list[Request]:
        """Start waiting requests in a fair order, for as long as their prompts fit. Return those to schedule."""
        self._remove_finished()
        for request in filter(self._is_stale, self._requests):
            request.is_running = False
            self._prefix_cache.add(request.sequence)
        if len(self._requests) == 1 and self._requests[0].is_running and not self._requests[0].is_paused:
            return self._requests[:]
        ranks = fair_ranks(each for each in self._requests if not each.is_paused)
        running = [each for each in ranks if each.is_running]
        has_room = True
        for index, (request, rank) in enumerate(ranks.items()):
            if request.is_running:
                continue
            has_room = has_room and index < self._limits.max_running
            if has_room and self._waits_for_prefix(request, running):
                continue
            # Only those that rank before it count. The others are preempted for it if need be.
            has_room = has_room and self._try_admit(request, [each for each in running if ranks[each] <= rank])
            if has_room:
                running.append(request)
            else:
                request.update_progress()
        return [each for each in ranks if each.is_running][: self._limits.max_running]

    def _is_stale(self, request: Request) -> bool:
        """Return whether a running request must start again: it has outgrown LongRoPE's short frequencies, or it lost
        its window slots or its recurrent state while it stood still.
        """
        sequence = request.sequence
        if not request.is_running or request.is_paused:
            return False
        can_go_on = not self._lender or self._lender.can_go_on(sequence)
        return not can_go_on or sequence.is_long != self._limits.is_long(len(request.tokens))

    def _waits_for_prefix(self, request: Request, running: list[Request]) -> bool:
        """Return whether a running request is about to prefill a prefix of this one, which can then share it."""
        if request.awaited_prefix:  # Comparing long prompts again at each step would cost more than the steps.
            other, length = request.awaited_prefix
            if other in running and len(other.sequence.tokens) < length:
                return True
            request.awaited_prefix = None
        for other in running if request.reuse_prefix else ():
            if other.num_uncomputed >= _MIN_SHARED_PREFIX and other.sequence.may_share(request.sequence):
                common = common_prefix_length(other.tokens, request.tokens)
                length = min(other.sequence.shareable_length(common), request.max_cache_hit)
                if length - len(other.sequence.tokens) >= _MIN_SHARED_PREFIX:
                    request.awaited_prefix = other, length
                    other.resume_points.add(length)
                    return True
        return False

    def _try_admit(self, request: Request, running: list[Request]) -> bool:
        """Start a request from its longest cached prefix. Return False if the rest would not fit beside `running`."""
        recent = self._limits.recent(request.sinks)
        source = request.sequence  # It may still hold a conversation's turns, or what a preemption left.
        if source.is_long != self._limits.is_long(len(request.tokens)):
            self._prefix_cache.free(source)
            source.is_long = not source.is_long
        prefix = request.tokens[: request.max_cache_hit]
        hit = self._prefix_cache.resumable_length(source, prefix, request.sinks, request.min_recent(recent))
        if request.reuse_prefix:
            active = [each.sequence for each in self._requests if each.is_running]
            other, other_hit = self._prefix_cache.find_longest_hit(request, recent, active)
            if other and other_hit > hit:
                source, hit = other, other_hit
        if running:
            hit_slots = source.prefix_slots(hit)
            in_use = self._slot_mask([*(each.sequence for each in running), *self._prefix_cache.pinned])
            in_use[hit_slots] = True
            needed = sum(min(len(each.tokens), self._limits.per_sequence) for each in [*running, request])
            allocated = sum(len(each.sequence.slots) for each in running) + len(hit_slots)
            if in_use.sum() + needed - allocated > self._limits.slots:
                return False
        self._prefix_cache.remove(request.sequence)
        request.sequence.fork_from(source, hit)
        request.start(recent, self._prefix_cache.usable_length)
        if self.recurrent:
            self.recurrent.begin(request)
        return True

    def _evict_or_preempt(self, count: int, victims: list[Request]) -> int:
        """Free up to `count` slots, and return how many. Cached prefixes go first, and then `victims` in order."""
        self._prefix_cache.evict_lru(self._limits.soft_capacity - count)
        for victim in victims:
            if self._pool.num_free:
                break
            if victim.is_running:  # Its tokens become a cached prefix, so it recomputes only what is overwritten.
                self.preemptions += 1
                victim.is_running = False
                self._prefix_cache.add(victim.sequence)
                self._prefix_cache.evict_lru(self._pool.capacity - count)
                victim.update_progress()
        return min(count, self._pool.num_free)

    def _execute(self, chunks: dict[Request, Chunk], requests: list[Request], drafts: Mapping[Request, Draft]) -> None:
        """Call the model on these requests' chunks and draft trees, and sample. Computed chunks leave `chunks`."""
        trees = {request: draft.tree for request, draft in drafts.items() if draft.tree.draft_tokens}
        drafted = {each: replace(chunks[each], draft_tokens=tree.draft_tokens) for each, tree in trees.items()}
        inputs = [drafted.get(each) or chunks[each] for each in requests]
        try:
            began = time.perf_counter()
            batch = Batch.causal(inputs, self._limits.attention_window)
            logits = self.model(self._lender.add_to(batch) if self._lender else batch)
        except Exception as error:
            if len(requests) == 1 and not trees:
                requests[0].fail(error)
            else:  # An error such as an overflow must not end other requests, nor this one if a draft token caused it.
                for request in requests:
                    self._execute(chunks, [request], {})
            return
        self.steps += 1
        if drafts and len(batch.logit_rows) == len(batch.metadata):  # Only steps without prefill are timed.
            self.speculator.budget.model_latency.record(len(batch.metadata), time.perf_counter() - began)
        first_row = 0
        for request, chunk in zip(requests, inputs, strict=True):
            del chunks[request]
            vocab_size = self.model.delta_buffers.entry(chunk.tenant).vocab_size
            try:
                self._sample_and_verify(request, chunk, logits[:, :vocab_size], first_row, trees.get(request))
            except Exception as error:
                request.fail(error)
            except BaseException:
                request.fail(IngotError("The reply was interrupted, in the thread that ran its step. Ask again."))
                raise
            first_row += chunk.num_logits + len(chunk.draft_tokens)

    def _sample_and_verify(
        self, request: Request, chunk: Chunk, logits: Floats, first_row: int, tree: DraftTree | None
    ) -> None:
        """Sample from the chunk's logits. While the sampled token is a draft token, accept it and sample from its row.

        So each token comes from the same logits and random numbers as without speculation, and nothing is rolled back.
        """
        candidates = tree.scheduled_children(tree.root) if tree else {}
        row = first_row
        while True:
            if self._limits.window:
                self.evict(request.sequence, self._limits.window)
                if request.sequence.evicted and len(request.sequence.tokens) == request.prompt_length:
                    self._pin_prompt(request)
            rows = slice(row, row + chunk.num_logits)
            if self.model.sparsity_stats is not None:
                request.sparsity_stats = request.sparsity_stats + self.model.sparsity_stats[rows].sum(0)
            request.process_logits(chunk, logits[rows], candidates)
            accepted = candidates.get(request.tokens[-1])
            if not (tree and accepted):
                return
            with self._lock:
                if request.is_finished:
                    return
                request.sequence.append_computed(accepted.token, accepted.path[-1])
            self.accepted_drafts += 1
            candidates = tree.scheduled_children(accepted)
            row = first_row + tree.rows[accepted]

    def _pin_prompt(self, request: Request) -> None:
        """Pin the window at the end of a prompt that has just been prefilled, for the other choices of its group.

        The request's own window moves on, so a choice that starts late or is preempted would prefill it all again.
        """
        sequence, group = request.sequence, request.group
        with self._lock:
            choices = sum(each.prompt_length == request.prompt_length for each in self._requests if each.group is group)
            pinned = (each for each, needed_by in self._prefix_cache.pinned.items() if needed_by is group)
            if request.reuse_prefix and choices > 1 and not any(each.tokens == sequence.tokens for each in pinned):
                copy = self.new_sequence(sequence.tenant, has_owner=False, scope=sequence.scope)
                copy.is_long = sequence.is_long
                copy.fork_from(sequence, len(sequence.tokens))
                self._prefix_cache.pinned[copy] = group

    def _remove_finished(self) -> None:
        for request in [each for each in self._requests if each.is_finished]:
            self._requests.remove(request)
            if request.is_running and request.joins_prefix_cache:
                request.sequence.mark_boundary(len(request.sequence.tokens))
                self._prefix_cache.add(request.sequence)
            request.awaited_prefix = None
        if self._prefix_cache.pinned:
            self._prefix_cache.unpin_except({each.group for each in self._requests})

    def _slot_mask(self, sequences: list[CachedSequence]) -> NDArray[np.bool_]:
        mask = np.zeros(self._pool.capacity, np.bool_)
        for each in sequences:
            mask[each.slots[:]] = True
        return mask
