"""A chat that keeps its sequence in the KV cache, so that each turn prefills only its own tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from runtime.engine.engine import Engine
from runtime.engine.reply import Reply
from runtime.scheduler.request import Prompt
from runtime.scheduler.sampling import Sampling
from runtime.text.template import exchange, system_messages

Texts = tuple[str, str]  # A user's message and its reply.


@dataclass
class _Turn:
    user: str
    assistant: str = ""
    user_tokens: list[int] = field(default_factory=list)  # With the template's tokens around them.
    assistant_tokens: list[int] | None = None  # As they were sampled. Encoding the text again could give others.
    drafted_spans: list[tuple[int, int]] = field(default_factory=list)
    first_prompt: tuple[str | None, Prompt] | None = None  # Of a first turn: a system prompt, and the prompt with it.


class Conversation:
    """A chat for one thread at a time, though others may look at `turns`, `reply`, `kept` and `drafted`."""

    def __init__(
        self, engine: Engine, system: str | None = None, turns: Iterable[Texts] = (), tenant: str | None = None
    ) -> None:
        self.engine = engine
        self.tenant = engine.registry.find(tenant)
        self.sequence = engine.scheduler.new_sequence(self.tenant.key)
        self.system = system  # None is the model's own, and "" is none at all.
        self.reply: Reply | None = None  # The last turn's.
        self._turns = [_Turn(*each) for each in turns]

    @property
    def turns(self) -> list[Texts]:
        """Each user message, with its reply as far as that has got."""
        turns, reply = self._turns, self.reply
        return [(each.user, reply.text if reply and each is turns[-1] else each.assistant) for each in turns]

    def drafted(self) -> list[list[tuple[int, int]]]:
        """Return, for each reply, the spans of its text that came from accepted draft tokens."""
        return [each.drafted_spans for each in self._turns]

    def kept(self) -> list[float]:
        """Return, for each user message and each reply, the share of its tokens that has not been evicted."""
        turns, reply = self._turns, self.reply
        if not (reply and reply.progress and reply.progress.evicted):
            return [1.0] * 2 * len(turns)
        sizes = [size for each in turns for size in (len(each.user_tokens), len(each.assistant_tokens or ()))]
        sizes[0] -= reply.progress.sinks
        sizes[-1] = len(reply.token_ids)
        starts = accumulate(sizes[:-1], initial=-reply.progress.evicted)  # From the oldest token after the sinks.
        return [max(at + size, 0) / max(size, 1) if at < 0 else 1.0 for at, size in zip(starts, sizes, strict=True)]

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

    def say(self, message: str, sampling: Sampling | None = None, *, turn: int | None = None, **options: Any) -> Reply:
        """Send a message, in place of `turn` and all later ones if that is given. An error changes no turn."""
        self._end_reply()
        turns = [*self._turns[:turn], _Turn(message)]
        reply = self.engine.reply(self.tenant, self._prompt(turns), sampling, sequence=self.sequence, **options)
        turns[-1].drafted_spans = reply.drafted_spans
        self.reply = None  # Another thread must not see the old reply with the new turns.
        self._turns, self.reply = turns, reply
        return reply

    def restore(self, turns: Iterable[Texts]) -> None:
        """Take these turns as the history. The ones that it already starts with are not prefilled again."""
        self._end_reply()
        self.reply = None
        known, self._turns = self._turns, [_Turn(*each) for each in turns]
        for index, (old, new) in enumerate(zip(known, self._turns, strict=False)):
            if (old.user, old.assistant) == (new.user, new.assistant):
                self._turns[index] = old

    def close(self) -> None:
        """Free the cache slots. The turns stay, and the chat can go on."""
        self._end_reply()
        self.engine.scheduler.free(self.sequence)

    def _end_reply(self) -> None:
        if self.reply:
            self.reply.close()
            self._turns[-1].assistant, self._turns[-1].assistant_tokens = self.reply.text, self.reply.text_tokens

    def _prompt(self, turns: list[_Turn]) -> Prompt:
        first = turns[0]
        if not first.first_prompt or first.first_prompt[0] != self.system:
            messages = [*system_messages(self.system), *exchange(first.user)]
            first.first_prompt = self.system, self.engine.chat_prompt(self.tenant, messages)
        first.user_tokens, sinks, _ = first.first_prompt[1]
        tokens = list(first.user_tokens)
        for previous, turn in pairwise(turns):
            if previous.assistant_tokens is None:
                previous.assistant_tokens = self.tenant.prompts.assistant_turn(previous.assistant)
            turn.user_tokens = turn.user_tokens or self.tenant.prompts.follow_up(turn.user)
            tokens += previous.assistant_tokens + turn.user_tokens
        return Prompt(tokens, sinks, turn_start=len(tokens) - len(turns[-1].user_tokens))
