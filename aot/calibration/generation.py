"""Runs the engine to write or read text for a calibration or a draft head, and keeps its state at each token.

A script makes one passage. It is a generator of requests, each of which is finished before it goes on.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aot.calibration.openings import OPENINGS
from aot.progress import say
from runtime.engine.engine import Engine
from runtime.scheduler.request import Drawing, Prompt
from runtime.scheduler.sampling import UNFILTERED
from runtime.scheduler.speculation.settings import OFF
from runtime.system.errors import IngotError
from runtime.text.template import Message, exchange
from runtime.text.tokenizing import encode, text_start

STREAMS = 32
LONGEST, SHORTEST = 512, 8  # Tokens in a passage.
_LONGEST_QUESTION, _LONGEST_REPLY = 128, 256
_PIECE = 1500  # Characters of plain text for a passage.

Script = Iterator[Drawing]
Text = str | list[list[Message]]


class Passage(NamedTuple):
    tokens: NDArray[np.int32]
    states: NDArray[np.float16]  # `[tokens, hidden]`
    reply_start: int  # 0 if the model wrote none of it.


class Writer:
    """The engine must be new, have a window, and serve nothing else."""

    def __init__(self, engine: Engine, done: int, streams: int = STREAMS) -> None:
        """It goes on after so many passages."""
        self._engine, self._done, self._random = engine, done, random.Random(done)
        self._streams = streams
        self._states, self._longest = engine.step.keep_states(), min(LONGEST, engine.limits.per_sequence)

    def seed(self, seed: int) -> None:
        """Restart its random choices. With another seed it writes other passages."""
        self._random.seed(seed)

    def scripts(self, text: Text | None) -> Iterator[Script]:
        """The user's text is shuffled, so that a run which ends early has read some of every part."""
        if text is None:
            return (self._invent() for _ in count())
        if isinstance(text, str):
            scripts = [self._read(text[at : at + _PIECE]) for at in range(0, len(text), _PIECE)]
        else:
            self._engine.check_chat()
            scripts = [self._chat(each, number) for number, each in enumerate(text, 1)]
        random.Random(0).shuffle(scripts)
        return iter(scripts[self._done :])

    def prose(self) -> Script:
        """Text that goes on freely from one common token. It varies far more than the model's chats do."""
        prompts = self._engine.prompts
        opening = text_start(prompts.tokenizer) if prompts.tokenizer else []
        first = self._random.randrange(max(prompts.vocab_size // 4, 1))
        yield self._drawing([*opening, first], _LONGEST_REPLY, temperature=1, min_p=0.005)

    def run(self, scripts: Iterator[Script], is_enough: Callable[[], bool]) -> Iterator[list[Passage]]:
        """For each step, the passages that it ended. Once there is enough, the others end where they are."""
        scheduler, running = self._engine.scheduler, dict[Drawing, Script]()

        def go_on(script: Script) -> bool:
            if request := next(script, None):
                running[request] = script
                scheduler.submit([request])
            return bool(request)

        while not is_enough():
            for _ in islice(filter(go_on, scripts), self._streams - len(running)):
                pass
            if not running:
                return
            scheduler.step()
            for request in running:
                request.drawn.clear()
                if request.error:
                    raise request.error
            # All are copied before a request is submitted, which may take their slots.
            ended = {each: self._passage(each) for each in running if each.is_over}
            yield [each for request, each in ended.items() if not go_on(running.pop(request)) and each]
        yield list(filter(None, map(self._passage, running)))

    def _invent(self) -> Script:
        """A chat model is given its template up to the user's first words, and writes both sides of a chat."""
        prompts, words = self._engine.prompts, self._random.choice(OPENINGS)
        if not prompts.tokenizer:
            yield self._drawing([self._random.randrange(prompts.vocab_size)], _LONGEST_REPLY)
        elif not prompts.settings.chat_template:
            yield self._drawing(prompts.text(words or "The", add_special=True), _LONGEST_REPLY)
        else:
            head = prompts.template.before_question()
            start = encode(prompts.tokenizer, (head + words).rstrip(" ")) or [0]
            yield (asking := self._drawing(start, _LONGEST_QUESTION, temperature=1, min_p=0.03))
            question = words + prompts.tokenizer.decode(asking.tokens[len(start) :].tolist())
            yield self._drawing(prompts.chat(exchange(question.strip() or "Hello")), _LONGEST_REPLY)

    def _read(self, text: str) -> Script:
        yield self._drawing(self._engine.prompts.text(text, add_special=True), 1)

    def _chat(self, messages: list[Message], number: int) -> Script:
        """The model answers one that ends with a question."""
        prompts, last = self._engine.prompts, messages[-1]
        try:
            if last["role"] == "assistant":
                tokens, most = prompts.chat(messages[:-1]) + prompts.answer(last["content"]), 1
            else:
                tokens, most = prompts.chat(messages), _LONGEST_REPLY
        except IngotError as error:
            say(f"warning: chat {number} is left out. {error}")
        else:
            yield self._drawing(tokens, most)

    def _passage(self, request: Drawing) -> Passage | None:
        sequence, width = request.sequence, self._engine.manifest.shape.hidden_size
        if len(sequence.tokens) < SHORTEST:
            return None
        states = self._states.rows[sequence.slots, :width].astype(np.float16)
        has_reply = len(sequence.tokens) > request.prompt_length
        return Passage(np.array(sequence.tokens), states, request.prompt_length * has_reply)

    def _drawing(self, tokens: Sequence[int], most: int, temperature: float = 0.6, min_p: float = 0.1) -> Drawing:
        engine, kept = self._engine, list(tokens[: self._longest])
        sampling = replace(UNFILTERED, temperature=temperature, min_p=min_p, seed=self._random.getrandbits(63))
        limit, base = min(most, self._longest - len(kept) + 1), engine.roster.base
        return engine.reply(base, Prompt(kept, 0), sampling, max_tokens=limit, speculation=OFF).request
