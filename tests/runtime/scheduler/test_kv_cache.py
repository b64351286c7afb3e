"""The slot cache's bookkeeping, under any order of use."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from runtime import IngotError
from runtime.scheduler.kv_cache import CachedSequence, SlotPool

CAPACITY, SINKS = 24, 2
tokens, which = st.lists(st.integers(0, 1), max_size=10), st.integers(0, 2)


class Sequences(RuleBasedStateMachine):
    """`written` stands for the device: what a slot holds depends on the whole text up to its token."""

    def __init__(self):
        super().__init__()
        self.pool, self.written = SlotPool(CAPACITY), {}
        self.sequences = [CachedSequence(self.pool, SINKS) for _ in range(3)]

    @rule(number=which, new=tokens)
    def extend(self, number, new):
        sequence = self.sequences[number]
        if len(new) > self.pool.num_free:
            with pytest.raises(IngotError, match="24 slots"):
                sequence.extend(new)
            return
        sequence.extend(new)
        for back in range(1, len(new) + 1):
            self.written[sequence.slots[-back]] = sequence.tokens[: len(sequence.tokens) - back + 1]

    @rule(number=which, keep=st.integers(SINKS + 1, 8))
    def evict(self, number, keep):
        sequence = self.sequences[number]
        held = len(sequence.slots)
        sequence.evict(keep)
        assert len(sequence.slots) == min(held, keep)

    @rule(number=which, length=st.integers(0, CAPACITY))
    def truncate(self, number, length):
        self.sequences[number].truncate(length)

    @rule(source=which, number=which, shared=st.integers(0, 30), new=tokens, min_recent=st.integers(1, 4))
    def fork(self, source, number, shared, new, min_recent):
        original = self.sequences[source]
        wanted = [*original.tokens[:shared], *new]
        fork = CachedSequence(self.pool)
        fork.fork_from(original, original.reusable_length(wanted, SINKS, min_recent))
        length = len(fork.tokens)
        assert list(fork.tokens) == wanted[:length]
        if not original.evicted:
            assert length in (len(wanted), len(original.tokens)) or wanted[length] != original.tokens[length]
        if fork.evicted and length < len(original.tokens):
            assert len(fork.slots) >= SINKS + min_recent
        self.sequences[number].truncate(0)
        self.sequences[number] = fork

    @invariant()
    def the_sinks_and_the_last_tokens_are_held_and_not_overwritten(self):
        for sequence in self.sequences:
            prefixes = [sequence.tokens[: at + 1] for at in range(len(sequence.tokens))]
            del prefixes[SINKS : SINKS + sequence.evicted]
            assert [self.written[slot] for slot in sequence.slots] == prefixes

    @invariant()
    def no_slot_leaks(self):
        used = {slot for sequence in self.sequences for slot in sequence.slots}
        assert used <= set(range(CAPACITY))
        assert self.pool.num_free == CAPACITY - len(used)


TestSequences = Sequences.TestCase
