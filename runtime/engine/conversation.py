"""A chat that keeps its sequence in the KV cache, so that each turn prefills only its own tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from runtime.engine.engine import Engine
from runtime.engine.prompts import Prompts
from runtime.engine.reply import Reply
from runtime.scheduler.request import Prompt
from runtime.scheduler.sampling import Sampling
from runtime.system.advice import option
from runtime.text.template import exchange, system_messages
from runtime.text.thoughts import Thinking

Texts = tuple[str, str]  # A user's message and its reply.
Thoughts = Mapping[int, str]  # By the index of each turn that has one.


@dataclass
class _Turn:
    user: str
    assistant: str = ""
    thought: str = ""
    user_tokens: list[int] = field(default_factory=list)  # As a follow-up, with the template's tokens around them.
    assistant_tokens: list[int] | None = None  # As they were sampled, if they can stay. Encoding could give others.
    drafted_spans: list[tuple[int, int]] = field(default_factory=list)
    first_prompt: tuple[object, Prompt] | None = None  # If it has started a prompt: the settings then, and that prompt.


class Layout(NamedTuple):
    """Where the messages are in the last prompt."""

    skipped_turns: int = 0  # The oldest, which were left out to make room for a thought.
    skipped_tokens: int = 0
    starts: tuple[int, ...] = ()  # Of each message from there on, and of the reply. No system prompt is in the first.


def _new_turns(turns: Iterable[Texts], thoughts: Thoughts | None) -> list[_Turn]:
    return [_Turn(*each, (thoughts or {}).get(index, "")) for index, each in enumerate(turns)]


class Conversation:
    """A chat for one thread at a time, though others may look at `turns`, `thoughts`, `reply`, `kept` and `drafted`."""

    def __init__(
        self,
        engine: Engine,
        system: str | None = None,
        turns: Iterable[Texts] = (),
        tenant: str | None = None,
        thoughts: Thoughts | None = None,
    ) -> None:
        self.engine = engine
        self.tenant = engine.registry.find(tenant)
        self.sequence = engine.scheduler.new_sequence(self.tenant.key)
        self.system = system  # None is the model's own, and "" is none at all.
        self.reply: Reply | None = None  # The last turn's.
        self.layout = Layout()
        self._turns = _new_turns(turns, thoughts)
        self._thinking = Thinking()  # With which the turns were encoded.
        self._keeps_tokens = True  # Whether the last reply's prompt ends as it will in later ones.

    @property
    def turns(self) -> list[Texts]:
        """Each user message, with its reply as far as that has got."""
        turns, reply = self._turns, self.reply
        return [(each.user, reply.text if reply and each is turns[-1] else each.assistant) for each in turns]

    @property
    def thoughts(self) -> Thoughts:
        turns, reply = self._turns, self.reply
        texts = (reply.reasoning_content if reply and each is turns[-1] else each.thought for each in turns)
        return {index: text for index, text in enumerate(texts) if text}

    def drafted(self) -> list[list[tuple[int, int]]]:
        """Return, for each reply, the spans of its text that came from accepted draft tokens."""
        return [each.drafted_spans for each in self._turns]

    def kept(self) -> list[float]:
        """Return, for each user message and each answer, the share of its tokens that has not been evicted."""
        turns, reply, (skipped, _, starts) = self._turns, self.reply, self.layout
        if not (reply and reply.progress):
            return [1.0] * 2 * len(turns)
        first, last = reply.progress.sinks, reply.progress.sinks + reply.progress.evicted

        def share(start: int, end: int) -> float:
            end = max(end, start + 1)  # An empty reply goes with the token after it.
            return 1 - max(min(end, last) - max(start, first), 0) / (end - start)

        answer = starts[-1] + reply.answer_start, starts[-1] + len(reply.token_ids)
        return [0.0] * 2 * skipped + [share(*each) for each in (*pairwise(starts), answer)]

    @property
    def label(self) -> str:
        """The name that front ends show for the model."""
        model = self.engine.manifest.label
        return model if self.tenant is self.engine.registry.base else f"{self.tenant.name} on {model}"

    @property
    def sampling_defaults(self) -> dict[str, float]:
        """The settings that the model or tenant recommends, as `Sampling.resolve` takes them."""
        return self.tenant.prompts.settings.sampling

    def check(self, system: str | None) -> None:
        self.engine.check_chat(system_messages(system), self.tenant.name)

    def say(
        self,
        message: str,
        sampling: Sampling | None = None,
        *,
        turn: int | None = None,
        thinking: Thinking | None = None,
        **options: Any,
    ) -> Reply:
        """Send a message, in place of `turn` and all later ones if that is given. An error changes no turn."""
        self._end_reply()
        thinking = thinking or Thinking()
        turns = [*self._turns[:turn], _Turn(message)]
        prompts = self.tenant.prompts.with_variables(thinking.template_variables)
        if prompts.thinks and thinking.is_on != self._thinking.is_on:  # The template may now write replies otherwise.
            for each in self._turns:
                each.assistant_tokens = None
        self._thinking = thinking
        prompt, layout = self._prompt(turns, prompts)
        budget, notice = self._thought_budget(prompts, prompt)
        options |= dict(sequence=self.sequence, thought_budget=budget)
        reply = self.engine.reply(self.tenant, prompt, sampling, **options)
        reply.notice = " ".join(filter(None, [reply.notice, notice])) or None
        turns[-1].drafted_spans = reply.drafted_spans
        self.reply = None  # Another thread must not see the old reply with the new turns.
        self._turns, self.layout, self._keeps_tokens = turns, layout, not prompt.thought_marks
        self.reply = reply
        return reply

    def restore(self, turns: Iterable[Texts], thoughts: Thoughts | None = None) -> None:
        """Take these turns as the history. The ones that it already starts with are not prefilled again."""
        self._end_reply()
        self.reply = None
        known, self._turns = self._turns, _new_turns(turns, thoughts)
        for index, (old, new) in enumerate(zip(known, self._turns, strict=False)):
            has_same_thought = thoughts is None or old.thought == new.thought
            if has_same_thought and (old.user, old.assistant) == (new.user, new.assistant):
                self._turns[index] = old
            else:
                self.layout = Layout()
        if len(self._turns) < len(known):
            self.layout = Layout()

    def close(self) -> None:
        """Free the cache slots. The turns stay, and the chat can go on."""
        self._end_reply()
        self.engine.scheduler.free(self.sequence)

    def _end_reply(self) -> None:
        if reply := self.reply:
            reply.close()
            last = self._turns[-1]
            last.assistant, last.thought = reply.text, reply.reasoning_content
            is_plain = self._keeps_tokens and reply.text and not reply.answer_start
            last.assistant_tokens = reply.text_tokens if is_plain else None

    def _prompt(self, turns: list[_Turn], prompts: Prompts) -> tuple[Prompt, Layout]:
        """Encode the turns. A prompt that may be thought about is all sinks, so its oldest turns go if it is long."""
        goes_on = len(turns) >= len(self._turns)  # After an edit further back, more turns may fit again.
        skipped = self.layout.skipped_turns if goes_on else 0
        first = self._first_prompt(turns[skipped], prompts)
        for previous, turn in pairwise(turns):
            if previous.assistant_tokens is None:
                previous.assistant_tokens = prompts.assistant_turn(previous.assistant, previous.thought)
            turn.user_tokens = turn.user_tokens or prompts.follow_up(turn.user)
        later = [(previous.assistant_tokens or [], turn.user_tokens) for previous, turn in pairwise(turns)]
        sizes = [len(reply) + len(message) for reply, message in later]
        length, limits = len(first.tokens) + sum(sizes[skipped:]), self.engine.limits
        if not (limits.max_sinks and prompts.may_think(first)):
            skipped = 0
        elif length > limits.max_sinks:  # Down to half a window, so that the next turns are not prefilled afresh too.
            while skipped < len(sizes) and length > limits.per_sequence // 2:
                length -= len(turns[skipped].user_tokens or first.tokens[first.sinks :]) + len(later[skipped][0])
                skipped += 1
        first = self._first_prompt(turns[skipped], prompts)
        marks_start = len(first.tokens) - first.thought_marks
        parts = [first.tokens[:marks_start], *chain.from_iterable(later[skipped:])]
        parts[-1] = parts[-1] + first.tokens[marks_start:]
        starts = (first.sinks, *accumulate(map(len, parts)))
        prompt = first._replace(tokens=[*chain.from_iterable(parts)], turn_start=starts[-1] - len(parts[-1]))
        return prompt, Layout(skipped, sum(sizes[:skipped]), starts)

    def _first_prompt(self, turn: _Turn, prompts: Prompts) -> Prompt:
        if not turn.first_prompt or turn.first_prompt[0] != (self.system, self._thinking):
            messages = [*system_messages(self.system), *exchange(turn.user)]
            turn.first_prompt = (self.system, self._thinking), self.engine.chat_prompt(prompts, messages)
        return turn.first_prompt[1]

    def _thought_budget(self, prompts: Prompts, prompt: Prompt) -> tuple[int | None, str | None]:
        """Return the budget, and any notice. If a message is too long to be sinks, its thought must fit beside it."""
        limits, asked = self.engine.limits, self._thinking.max_tokens
        if not (0 < limits.max_sinks < len(prompt.tokens) and prompts.may_think(prompt)):
            return asked, None
        room = max(limits.per_sequence - len(prompt.tokens), 0) // 2
        if asked is not None and asked <= room:
            return asked, None
        notice = f"Beside this message, the window has room for a thought of {room} tokens."
        return room, f"{notice} A larger {option('window')} gives it more."
