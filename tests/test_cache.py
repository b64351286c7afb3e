"""The slot cache's bookkeeping, under any order of use."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from runtime import IngotError
from runtime.cache import CachedSequence, SlotPool

CAPACITY = 24
tokens, which = st.lists(st.integers(0, 1), max_size=10), st.integers(0, 2)


class Sequences(RuleBasedStateMachine):
    """`written` stands for the device: what a slot holds depends on the whole text up to its token."""

    def __init__(self):
        super().__init__()
        self.pool, self.written = SlotPool(CAPACITY), {}
        self.sequences = [CachedSequence(self.pool) for _ in range(3)]

    @rule(number=which, new=tokens)
    def extend(self, number, new):
        sequence = self.sequences[number]
        if len(new) > self.pool.free:
            with pytest.raises(IngotError, match="24 slots"):
                sequence.extend(new)
            return
        sequence.extend(new)
        for at in range(len(sequence.tokens) - len(new), len(sequence.tokens)):
            self.written[sequence.slots[at]] = sequence.tokens[: at + 1]

    @rule(number=which, length=st.integers(0, CAPACITY))
    def truncate(self, number, length):
        self.sequences[number].truncate(length)

    @rule(source=which, number=which, wanted=tokens)
    def fork(self, source, number, wanted):
        original = self.sequences[source]
        fork = original.fork(wanted)
        common = len(fork.tokens)
        assert fork.tokens == wanted[:common] == original.tokens[:common]
        assert common in (len(wanted), len(original.tokens)) or wanted[common] != original.tokens[common]
        self.sequences[number].truncate(0)
        self.sequences[number] = fork

    @invariant()
    def no_slot_is_overwritten_while_in_use(self):
        for sequence in self.sequences:
            prefixes = [sequence.tokens[: at + 1] for at in range(len(sequence.tokens))]
            assert [self.written[slot] for slot in sequence.slots] == prefixes

    @invariant()
    def no_slot_leaks(self):
        used = {slot for sequence in self.sequences for slot in sequence.slots}
        assert used <= set(range(CAPACITY))
        assert self.pool.free == CAPACITY - len(used)


TestSequences = Sequences.TestCase
