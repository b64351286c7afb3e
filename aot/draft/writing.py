"""Runs the engine over a head's training text, and keeps the model's state at each token.

A script makes one passage. It is a generator of requests, each of which is finished before it goes on.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from aot.draft.corpus import Passage
from aot.draft.openings import OPENINGS
from runtime.engine import Engine
from runtime.quoting import encode
from runtime.request import Drawing, Prompt
from runtime.sampling import Sampling
from runtime.template import REPLY_MARK, exchange

STREAMS = 32
LONGEST = 512  # Tokens in a passage.
_LONGEST_QUESTION, _LONGEST_REPLY = 128, 256

Script = Iterator[Drawing]


class Writer:
    def __init__(self, engine: Engine, seed: int) -> None:
        self._engine, self._random = engine, random.Random(seed)
        self._states, self.longest = engine.step.keep_states(), min(LONGEST, engine.max_tokens)

    def invent(self) -> Script:
        """A chat model is given its template up to the user's first words, and writes both sides of a chat."""
        prompts, words = self._engine.prompts, self._random.choice(OPENINGS)
        if not prompts.tokenizer:
            yield self._drawing([self._random.randrange(prompts.vocab_size)], _LONGEST_REPLY)
        elif not prompts.settings.chat_template:
            yield self._drawing(prompts.text(words or "The", add_special=True), _LONGEST_REPLY)
        else:
            head = prompts.template.render(exchange(REPLY_MARK)).partition(REPLY_MARK)[0]
            start = encode(prompts.tokenizer, (head + words).rstrip(" ")) or [0]
            yield (asking := self._drawing(start, _LONGEST_QUESTION, temperature=1, min_p=0.03))
            question = words + prompts.tokenizer.decode(asking.tokens[len(start) :].tolist())
            yield from self.answer(prompts.chat(exchange(question.strip() or "Hello")))

    def answer(self, prompt: Sequence[int]) -> Script:
        yield self._drawing(prompt, _LONGEST_REPLY)

    def read(self, tokens: Sequence[int]) -> Script:
        yield self._drawing(tokens, 1)

    def run(self, scripts: Iterator[Script], should_begin: Callable[[], bool]) -> Iterator[Passage]:
        """Ends once no more scripts are to begin, and those that have begun are done."""
        scheduler, running = self._engine.scheduler, dict[Drawing, Script]()

        def go_on(script: Script) -> bool:
            if request := next(script, None):
                running[request] = script
                scheduler.submit([request])
            return bool(request)

        while True:
            for script in islice(scripts, STREAMS - len(running) if should_begin() else 0):
                go_on(script)
            if not running:
                return
            scheduler.step()
            passages = []  # All are copied before a request is submitted, which may take their slots.
            for request in running:
                request.drawn.clear()
                if request.error:
                    raise request.error
                if request.is_over:
                    passages.append((request, self._passage(request)))
            yield from (passage for request, passage in passages if not go_on(running.pop(request)))

    def _passage(self, request: Drawing) -> Passage:
        sequence, width = request.sequence, self._engine.manifest.shape.hidden_size
        states = self._states.rows[sequence.slots, :width].astype(np.float16)
        return Passage(np.array(sequence.tokens), states, request.prompt_length if request.limit > 1 else 0)

    def _drawing(self, tokens: Sequence[int], most: int, temperature: float = 0.6, min_p: float = 0.1) -> Drawing:
        engine, kept = self._engine, list(tokens[: self.longest - (most > 1)])
        sampling = Sampling(temperature=temperature, top_p=1, min_p=min_p, seed=self._random.getrandbits(63))
        limit = min(most, self.longest - len(kept) + 1)
        return engine.reply(engine.roster.find(None), Prompt(kept, 0), sampling, max_tokens=limit).request
