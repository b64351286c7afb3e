"""Thinking models: what a caller asks of one, how each family marks its thought, and the parser of those marks."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from numbers import Integral
from typing import Any

from runtime.system.errors import IngotError
from runtime.text.detokenizer import safe_length
from runtime.text.histories import Message

# Every API's word for an effort, and the nearest of the three that templates know.
EFFORTS = dict(none="low", minimal="low", low="low", medium="medium", high="high", xhigh="high", max="high")


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """Whether and how long a model thinks before it answers. What is None is left to the model."""

    enabled: bool | None = None
    effort: str | None = None  # For a model whose template takes one. "none" turns thinking off.
    budget: int | None = None  # The thought is ended after so many tokens.

    def __post_init__(self) -> None:
        if not isinstance(self.enabled, bool | None):
            raise IngotError(f"enabled is {self.enabled!r}, but must be True, False or None.")
        if self.effort not in (None, *EFFORTS):
            raise IngotError(f"The reasoning effort is {self.effort!r:.40}, but must be one of {', '.join(EFFORTS)}.")
        if self.budget is not None and not (isinstance(self.budget, Integral) and self.budget >= 0):
            raise IngotError(f"The thinking budget is {self.budget!r}, but must be a whole number, at least 0.")

    @staticmethod
    def of_effort(effort: str | None, enabled: bool | None = None, budget: int | None = None) -> "Thinking":
        """Return the settings where naming an effort also turns thinking on, as in most APIs."""
        return Thinking(enabled=True if effort and enabled is None else enabled, effort=effort, budget=budget)

    @property
    def is_on(self) -> bool | None:
        return False if self.budget == 0 or self.effort == "none" else self.enabled

    @property
    def max_tokens(self) -> int | None:
        """The longest thought. Not every template has a switch, so turning thinking off also ends it at once."""
        return 0 if self.is_on is False else self.budget

    @property
    def template_variables(self) -> dict[str, Any]:
        """The settings by the names that chat templates read. Granite and DeepSeek call the switch `thinking`."""
        effort = self.effort or ("none" if self.is_on is False else None)
        named = {
            "enable_thinking": self.is_on,
            "thinking": self.is_on,
            "reasoning_effort": effort and EFFORTS[effort],
            "thinking_budget": self.budget,
        }
        return {name: value for name, value in named.items() if value is not None}

    def with_defaults(self, defaults: "Thinking") -> "Thinking":
        """Fill in what is not named. Defaults that turn thinking off give way to a caller who turns it on."""
        if self.enabled and defaults.is_on is False:
            return self
        return replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})


class Phase(Enum):
    """How far a reply has got."""

    START = auto()  # It may open a thought, or answer at once.
    THOUGHT = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class ThoughtFormat:
    """A reply is `opening THOUGHT closing`, if the model thinks, and then its answer."""

    opening: str
    closing: str
    gap: str = ""  # What the model usually writes between each mark and its thought.
    history_field: str = "reasoning_content"  # Where a template looks for an earlier thought, if not in the text.
    has_remarks: bool = True  # Whether the template can put text before a call. If not, that joins the thought.
    answer_headers: tuple[str, ...] = ()  # If there are any, an answer starts with one. The first is the usual.
    answer_end: str | None = None

    @staticmethod
    def of(template: str, added_tokens: Collection[str] = ()) -> "ThoughtFormat | None":
        """Return the format that a chat template names, or else one whose marks are tokens of their own."""
        named = (each for each in FORMATS if each.opening in template or each.closing in template)
        return next(named, next((each for each in FORMATS if each.closing in added_tokens), None))

    @property
    def marks(self) -> str:
        return " ".join([self.opening, self.closing, *self.answer_headers])

    def after_prompt(self, prompt: str) -> tuple[Phase, str]:
        """Return the phase that a reply to this prompt starts in, and the marks at the prompt's end that say so."""
        opening, closing = map(re.escape, (self.opening, self.closing))
        if not (found := re.search(rf"{opening}\s*({closing}\s*)?\Z", prompt[-200:])):
            return Phase.START, ""
        return Phase.ANSWER if found[1] else Phase.THOUGHT, found[0]

    def written(self, thought: str, answer: str) -> str:
        return self.gap.join([self.opening, thought, self.closing, answer])

    def in_history(self, message: Message, is_in_content: bool) -> Message:
        """Return an earlier turn with its `reasoning_content` where the template looks for it."""
        thought, content = message.get("reasoning_content") or "", message["content"]
        if is_in_content and thought:
            return {**message, "content": self.written(thought, content)}
        if message.get("tool_calls") and not self.has_remarks:
            thought = "\n\n".join(filter(None, [thought or message.get(self.history_field), content]))
            return {**message, "content": "", self.history_field: thought}
        return message


HARMONY = ThoughtFormat(  # gpt-oss's. Its thought, its answer and each call are messages of their own, in channels.
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    history_field="thinking",
    has_remarks=False,
    answer_headers=("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    answer_end="<|end|>",
)
FORMATS = (
    ThoughtFormat("<think>", "</think>", "\n"),
    ThoughtFormat("[THINK]", "[/THINK]"),  # Mistral's.
    ThoughtFormat("<|channel>thought", "<channel|>", "\n", has_remarks=False),  # Gemma 4's.
    HARMONY,
)


class ThoughtParser:
    """Splits a reply's text into its thought and its answer as it comes, without the marks or white space at them."""

    def __init__(self, form: ThoughtFormat, phase: Phase, is_continued: bool = False) -> None:
        """If the reply `is_continued`, the prompt holds the start of its thought or answer."""
        self.phase = phase
        self.thought_tokens = 0  # The pieces that were pushed between the marks.
        self.has_marks = phase is Phase.THOUGHT or bool(form.answer_headers)  # Whether any text is not the answer's.
        self._form = form
        self._held = ""
        self._held_tokens = 0  # Those that may turn out to be the closing mark's, or the gap before it.
        self._is_at_header = not is_continued and phase is not Phase.ANSWER  # Of the thought, or of the answer.

    @property
    def partial_closing(self) -> str:
        """What the thought has written of its closing mark."""
        return self._held[safe_length(self._held, [self._form.closing]) :]

    @property
    def is_past_marks(self) -> bool:
        return self.phase is Phase.ANSWER and not self._is_at_header

    def push(self, piece: str, last: bool = False) -> tuple[str, str]:
        """Take one token's text, and return more of the thought and more of the answer."""
        self._held += piece
        self._held_tokens += self.phase is Phase.THOUGHT and bool(piece or not last)
        if self.phase is Phase.START:
            self._start(last)
        thought = self._thought(last) if self.phase is Phase.THOUGHT else ""
        if self.phase is not Phase.ANSWER or not self._skip_header(self._form.answer_headers):
            return thought, ""
        answer, self._held = self._held, ""
        return thought, answer

    def _start(self, last: bool) -> None:
        form, text = self._form, self._held.lstrip()
        if text.startswith(form.opening):
            self.phase, self.has_marks = Phase.THOUGHT, True
        elif not form.opening.startswith(text) or (last and not form.answer_headers):
            self.phase = Phase.ANSWER
            self._is_at_header = bool(form.answer_headers)

    def _thought(self, last: bool) -> str:
        # A model may open the thought again, although the prompt has.
        if not self._skip_header([self._form.opening]) and not last:
            return ""
        text, closing, answer = self._held.partition(self._form.closing)
        if closing:
            self.phase, self._held, self._is_at_header = Phase.ANSWER, answer, True
            return text.rstrip()
        safe = len(text) if last else safe_length(text, [self._form.closing])
        thought = text[:safe].rstrip()
        if thought and safe == len(text):
            self.thought_tokens, self._held_tokens = self.thought_tokens + self._held_tokens, 0
        self._held = text[len(thought) :]
        return thought

    def _skip_header(self, headers: Collection[str]) -> bool:
        """Drop the white space and any header that a part starts with. Return whether its own text has begun."""
        if self._is_at_header:
            text = self._held.lstrip()
            self._held = next((text.removeprefix(each).lstrip() for each in headers if text.startswith(each)), text)
            self._is_at_header = not self._held or any(each.startswith(self._held) for each in headers)
        return not self._is_at_header
