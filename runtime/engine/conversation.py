"""A chat that keeps its place in the cache, so that each turn reads only its own tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from runtime.engine.engine import Engine
from runtime.engine.reply import Reply
from runtime.scheduler.request import Prompt
from runtime.scheduler.sampling import Sampling
from runtime.text.template import exchange, opening


@dataclass
class _Turn:
    question: str
    answer: str = ""
    asked: list[int] = field(default_factory=list)
    said: list[int] | None = None  # The reply's own tokens. Encoding its text again could give others.
    drafted: list[tuple[int, int]] = field(default_factory=list)  # The parts of the answer that were guessed.
    start: tuple[str | None, Prompt] | None = None  # Of a first turn: the system prompt, and the two as tokens.


class Conversation:
    """For one thread at a time, though others may look at `turns`, `reply`, `kept` and `drafted`."""

    def __init__(
        self,
        engine: Engine,
        system: str | None = None,
        turns: Iterable[tuple[str, str]] = (),
        tenant: str | None = None,
    ) -> None:
        self.engine, self.tenant = engine, engine.roster.find(tenant)
        self.sequence = engine.scheduler.new_sequence(self.tenant.key)
        self.system = system  # None is the model's own, and "" is none at all.
        self.reply: Reply | None = None  # The last turn's.
        self._turns = [_Turn(*each) for each in turns]

    @property
    def turns(self) -> list[tuple[str, str]]:
        """Each question, with its answer as far as that has got."""
        turns, reply = self._turns, self.reply
        return [(each.question, reply.text if reply and each is turns[-1] else each.answer) for each in turns]

    def drafted(self) -> list[list[tuple[int, int]]]:
        """For each answer, the spans of it that were guessed ahead."""
        return [each.drafted for each in self._turns]

    def kept(self) -> list[float]:
        """For each question and each answer, the share of its tokens that the last reply could still see."""
        turns, reply = self._turns, self.reply
        if not (reply and reply.progress and reply.progress.evicted):
            return [1.0] * 2 * len(turns)
        sizes = [size for each in turns for size in (len(each.asked), len(each.said or ()))]
        sizes[0], sizes[-1] = sizes[0] - reply.progress.sinks, len(reply.token_ids)
        starts = accumulate(sizes[:-1], initial=-reply.progress.evicted)  # From the oldest token after the sinks.
        return [max(at + size, 0) / max(size, 1) if at < 0 else 1.0 for at, size in zip(starts, sizes, strict=True)]

    @property
    def label(self) -> str:
        """How front ends name who answers."""
        return f"{self.tenant.name} on " * (self.tenant is not self.engine.roster.base) + self.engine.manifest.label

    @property
    def sampling_defaults(self) -> dict[str, float]:
        """The settings that the model or tenant recommends, as `Sampling.resolve` takes them."""
        return self.tenant.prompts.settings.sampling

    def check(self, system: str | None) -> None:
        self.engine.check_chat(opening(system), self.tenant.name)

    def say(self, question: str, sampling: Sampling | None = None, *, turn: int | None = None, **options: Any) -> Reply:
        """Ask a question, in place of `turn` and all later ones if that is given. A refusal changes no turn."""
        self._end_reply()
        turns = [*self._turns[:turn], _Turn(question)]
        reply = self.engine.reply(self.tenant, self._prompt(turns), sampling, sequence=self.sequence, **options)
        self.reply, turns[-1].drafted = None, reply.drafted_spans
        self._turns, self.reply = turns, reply
        return reply

    def restore(self, turns: Iterable[tuple[str, str]]) -> None:
        """Take these turns as the history. The ones that it already starts with are not read again."""
        self._end_reply()
        self.reply, known, self._turns = None, self._turns, [_Turn(*each) for each in turns]
        for number, (old, new) in enumerate(zip(known, self._turns, strict=False)):
            if (old.question, old.answer) == (new.question, new.answer):
                self._turns[number] = old

    def close(self) -> None:
        """Give the cache slots back. The turns stay, and the chat can go on."""
        self._end_reply()
        self.engine.scheduler.clear(self.sequence)

    def _end_reply(self) -> None:
        if self.reply:
            self.reply.close()
            self._turns[-1].answer, self._turns[-1].said = self.reply.text, self.reply.spoken_tokens

    def _prompt(self, turns: list[_Turn]) -> Prompt:
        prompts, (first, *later) = self.tenant.prompts, turns
        if not first.start or first.start[0] != self.system:
            messages = [*opening(self.system), *exchange(first.question)]
            first.start = self.system, self.engine.chat_prompt(self.tenant, messages)
        start = first.start[1]
        first.asked, tokens = start.tokens, list(start.tokens)
        for before, each in zip(turns, later, strict=False):
            if before.said is None:
                before.said = prompts.answer(before.answer)
            each.asked = each.asked or prompts.follow_up(each.question)
            tokens += before.said + each.asked
        return Prompt(tokens, start.sinks, len(tokens) - len(turns[-1].asked))
