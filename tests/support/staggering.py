"""Replies that start, stand still and go on in any order, beside the same replies made alone."""

from functools import cache

from hypothesis import strategies as st

from runtime import Engine, Sampling
from runtime.scheduler.speculation.settings import OFF
from tests.conftest import random_tokens
from tests.support.drafting import oracle_drafts

# Each request has one of two texts, how much it shares of that, the tokens of its own, and the length of its reply.
REQUESTS = st.lists(
    st.tuples(st.integers(0, 1), st.integers(1, 60), st.integers(0, 12), st.integers(1, 30)), min_size=2, max_size=7
)
SCRIPTS = st.lists(st.tuples(st.integers(0, 6), st.integers(1, 12)), max_size=25)  # Whose turn, and for how long.


def _reply(engine, prompt, count, **options):
    return engine.generate(
        list(prompt), Sampling(temperature=1, seed=count), max_tokens=count, ignore_eos=True, **options
    )


class Staggered:
    def __init__(self, build):
        self._engines, self._alone = cache(lambda window: Engine(build, window=window)), {}

    def expected(self, asked, window):
        """Each request's prompt, and its reply when nothing else runs or is cached."""
        found = []
        for family, shared, own, count in asked:
            prompt = random_tokens(shared, family) + random_tokens(own, 9 + shared)
            if (key := (*prompt, count, window)) not in self._alone:
                reply = _reply(self._engines(window), prompt, count, speculation=OFF, reuse_prefix=False)
                self._alone[key] = reply.finish().token_ids
            found.append((prompt, self._alone[key]))
        return found

    @staticmethod
    def check(engine, patch, expected, script):
        """Read the replies as the script has it, with drafts that are mostly right, and then to their ends."""
        oracle_drafts(patch, *(prompt + tokens for prompt, tokens in expected), wrong=range(0, 100, 7))

        @cache
        def begun(number):
            reply = _reply(engine, expected[number][0], len(expected[number][1]))
            return reply, reply.pieces()

        for number, steps in script:
            for _ in range(steps):
                next(begun(number % len(expected))[1], None)
        for number, (_, tokens) in enumerate(expected):
            list(begun(number)[1])
            assert begun(number)[0].token_ids == tokens
