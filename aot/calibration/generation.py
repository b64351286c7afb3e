"""Runs the engine to generate or prefill text for a calibration or a draft head, and records its hidden states.

A script makes one passage. It is a generator of requests, each of which is finished before the script resumes.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aot.progress import say
from runtime.engine.engine import Engine
from runtime.scheduler.request import GenerationRequest, Prompt
from runtime.scheduler.sampling import UNFILTERED
from runtime.scheduler.speculation.settings import OFF
from runtime.system.errors import IngotError
from runtime.text.template import Message, exchange
from runtime.text.tokenizing import bos_tokens, encode

MAX_SEQS = 32  # Sequences that run at once.
MAX_TOKENS, _MIN_TOKENS = 512, 8  # Tokens in a passage.
_MAX_QUESTION, _MAX_REPLY = 128, 256
_CHUNK = 1500  # Characters of plain text for a passage.
# First words of a user's message. Left to itself, a model asks much the same few questions.
_OPENINGS = (
    *("", "", "", "", "What", "What is the", "What are some", "Why", "How", "How do I", "How does", "Can you", "I"),
    *("I'm", "I need", "My", "Which", "Who", "Is it", "Please", "Explain", "Explain the difference between"),
    *("Describe", "Discuss", "Compare", "List", "Suggest", "Give me", "Provide", "Tell me about", "Help me", "Create"),
    *("Write a", "Write a short story", "Write a poem", "Write an email", "Write a persuasive", "Draft a", "Compose"),
    *("Rewrite this", "Edit the following", "Summarize", "Translate", "Plan a", "Design a", "Develop a", "Imagine"),
    *("You are a", "Act as a", "Pretend", "Suppose", "If", "There are", "Consider", "Given the following", "Read the"),
    *("Extract", "Classify", "Analyze", "Evaluate", "Identify", "Solve", "Find the", "Calculate", "Prove that", "A"),
    *("How many", "Let", "What is the probability", "Write a Python function", "Write a function", "Implement a"),
    *("Write a program", "Write a C++", "Write a JavaScript", "Write a SQL", "Fix the bug", "Return a JSON"),
    *("In physics,", "In biology,", "In chemistry,", "In economics,", "In history,", "In machine learning,"),
)

Script = Iterator[GenerationRequest]
TrainingText = str | list[list[Message]]


class RecordedPassage(NamedTuple):
    tokens: NDArray[np.int32]
    states: NDArray[np.float16]  # `[tokens, hidden]`
    reply_start: int  # 0 if the model wrote none of it.


class PassageWriter:
    """A maker of passages, which continues after `done` of them. Its engine must be new, windowed and unshared."""

    def __init__(self, engine: Engine, done: int, streams: int = MAX_SEQS) -> None:
        self._engine, self._done, self._streams = engine, done, streams
        self.random = random.Random(done)  # With another seed it generates other passages.
        self._states = engine.step.keep_states()
        self._max_length = min(MAX_TOKENS, engine.limits.per_sequence)

    def scripts(self, text: TrainingText | None) -> Iterator[Script]:
        """Return scripts for `text`, shuffled so that a short run covers every part, or for endless chats."""
        if text is None:
            return (self._generated_chat() for _ in count())
        if isinstance(text, str):
            scripts = [self._read(text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK)]
        else:
            self._engine.check_chat()
            scripts = [self._chat(each, number) for number, each in enumerate(text, 1)]
        random.Random(0).shuffle(scripts)
        return iter(scripts[self._done :])

    def prose(self) -> Script:
        """Generate free text from one common token. It varies far more than the model's chats do."""
        prompts = self._engine.prompts
        bos = bos_tokens(prompts.tokenizer) if prompts.tokenizer else []
        first = self.random.randrange(max(prompts.vocab_size // 4, 1))
        yield self._request([*bos, first], _MAX_REPLY, temperature=1, min_p=0.005)

    def run(self, scripts: Iterator[Script], is_enough: Callable[[], bool]) -> Iterator[list[RecordedPassage]]:
        """Yield the passages that each step finishes. Once `is_enough`, yield the unfinished ones as they are."""
        running = dict[GenerationRequest, Script]()

        def advance(script: Script) -> bool:
            if request := next(script, None):
                running[request] = script
                self._engine.scheduler.submit([request])
            return bool(request)

        while not is_enough():
            for _ in islice(filter(advance, scripts), self._streams - len(running)):
                pass
            if not running:
                return
            self._engine.scheduler.step()
            for request in running:
                request.outputs.clear()
                if request.error:
                    raise request.error
            # All are copied before a request is submitted, which may take their slots.
            ended = {each: self._passage(each) for each in running if each.is_finished}
            yield [each for request, each in ended.items() if not advance(running.pop(request)) and each]
        yield list(filter(None, map(self._passage, running)))

    def _generated_chat(self) -> Script:
        """Give a chat model its template up to the user's first words, and let it write both sides of a chat."""
        prompts = self._engine.prompts
        words = self.random.choice(_OPENINGS)
        if not prompts.tokenizer:
            yield self._request([self.random.randrange(prompts.vocab_size)], _MAX_REPLY)
        elif not prompts.settings.chat_template:
            yield self._request(prompts.text(words or "The", add_special=True), _MAX_REPLY)
        else:
            start = encode(prompts.tokenizer, (prompts.template.before_user_text() + words).rstrip(" ")) or [0]
            asking = self._request(start, _MAX_QUESTION, temperature=1, min_p=0.03)
            yield asking
            question = words + prompts.tokenizer.decode(asking.tokens[len(start) :].tolist())
            yield self._request(prompts.chat(exchange(question.strip() or "Hello")), _MAX_REPLY)

    def _read(self, text: str) -> Script:
        yield self._request(self._engine.prompts.text(text, add_special=True), 1)

    def _chat(self, messages: list[Message], number: int) -> Script:
        """Prefill one of the user's chats. If it ends with a question, the model answers it."""
        prompts, last = self._engine.prompts, messages[-1]
        is_answered = last["role"] == "assistant"
        try:
            tokens = prompts.chat(messages[:-1] if is_answered else messages)
            answer = prompts.assistant_turn(last["content"]) if is_answered else []
        except IngotError as error:
            say(f"warning: chat {number} is left out. {error}")
        else:
            yield self._request(tokens + answer, 1 if is_answered else _MAX_REPLY)

    def _passage(self, request: GenerationRequest) -> RecordedPassage | None:
        sequence = request.sequence
        if len(sequence.tokens) < _MIN_TOKENS:
            return None
        states = self._states[sequence.slots, : self._engine.manifest.shape.hidden_size].astype(np.float16)
        reply_start = request.prompt_length if len(sequence.tokens) > request.prompt_length else 0
        return RecordedPassage(np.array(sequence.tokens), states, reply_start)

    def _request(
        self, tokens: Sequence[int], max_tokens: int, temperature: float = 0.6, min_p: float = 0.1
    ) -> GenerationRequest:
        prompt = Prompt(list(tokens[: self._max_length]), 0)
        sampling = replace(UNFILTERED, temperature=temperature, min_p=min_p, seed=self.random.getrandbits(63))
        limit = min(max_tokens, self._max_length - len(prompt.tokens) + 1)
        return self._engine.reply(
            self._engine.registry.base, prompt, sampling, max_tokens=limit, speculation=OFF
        ).request
