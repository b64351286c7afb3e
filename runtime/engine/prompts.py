"""Encodes text and conversations as token ids: whole, or a turn at a time."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from runtime.format.manifest import TOKENIZER_FILE, Manifest, TextSettings
from runtime.scheduler.kv_cache import common_prefix_length
from runtime.scheduler.limits import Limits
from runtime.scheduler.request import Prompt
from runtime.system.errors import IngotError
from runtime.text.infill import InfillFormat
from runtime.text.quoting import SpecialTokenEscaper
from runtime.text.template import REPLY_MARK, ChatTemplate, Message, Tools, check_messages, exchange
from runtime.text.thoughts import Phase, ThoughtFormat
from runtime.text.tokenizing import encode, without_word_cache
from runtime.text.vocabulary import is_too_small

_CUT_MARGIN = 64  # Tokens. A text that is cut inside a word may end in so many that the whole text does not have.


def load_tokenizer(path: Path) -> Tokenizer:
    return without_word_cache(Tokenizer.from_buffer(path.read_bytes()))


class Prompts:
    """A model's or a tenant's tokenizer and chat template."""

    def __init__(
        self, tokenizer: Tokenizer | None, settings: TextSettings, vocab_size: int, limits: Limits | None = None
    ) -> None:
        self.tokenizer, self.settings, self.vocab_size, self._limits = tokenizer, settings, vocab_size, limits
        # In characters. A longer text is first measured by this start of it.
        self._sample_length = 100_000 + 8 * limits.max_tokens if limits else 0
        self._no_text = "This build has no tokenizer. Give token ids (--token-ids), or use `ingot bench`."
        if tokenizer and is_too_small(tokenizer, vocab_size):  # Its replies would be empty. Token ids still work.
            self.tokenizer = None
            self._no_text = (
                f"This build's tokenizer has {tokenizer.get_vocab_size()} tokens, but its model has {vocab_size}."
                " Export it again with the model's own tokenizer.json or tokenizer.model, or give token ids."
            )

    @staticmethod
    def of_build(folder: Path, manifest: Manifest, limits: Limits | None = None) -> "Prompts":
        tokenizer = load_tokenizer(folder / TOKENIZER_FILE) if TOKENIZER_FILE in manifest.files else None
        return Prompts(tokenizer, manifest.text, manifest.shape.vocab_size, limits)

    def checked(self, token_ids: Iterable[int]) -> list[int]:
        tokens = list(token_ids)
        if not tokens:
            raise IngotError("The prompt is empty. Give at least one token for the model to continue.")
        for token in tokens:
            if not isinstance(token, Integral) or not 0 <= token < self.vocab_size:
                raise IngotError(f"{token!r} is not a token id of this model. Ids run from 0 to {self.vocab_size - 1}.")
        return list(map(int, tokens))

    def text(self, text: str, add_special: bool = False) -> list[int]:
        """Encode plain text, in which the spelling of a special token is that token."""
        return self._encode(text, partial(encode, self.need_tokenizer(), add_special=add_special))

    def with_variables(self, variables: Mapping[str, Any]) -> "Prompts":
        """Return the prompts of a template that is given these variables. All else is shared."""
        if not variables:
            return self
        return self._with(template=self.template.with_variables(self._escaper.escape(variables)))

    def chat(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        return self.turn(messages, tools).tokens

    def turn(self, messages: Sequence[Message], tools: Tools = None, continues: bool = False) -> Prompt:
        """Return the prompt for the assistant's next turn, or for the rest of its last one. It has no sinks."""
        if continues:
            return self._continued_turn(messages, tools)
        return self._prompt(self.template.render(self._escaped(messages), self._escaper.escape(tools)))

    def finished_chat(self, messages: Sequence[Message]) -> list[int]:
        return self._encode_rendered(self.template.render_finished(self._escaped(messages)))

    def fill_in_middle(self, prefix: str, suffix: str) -> tuple[list[int], list[int]]:
        """Encode the texts on both sides of a gap. Return them, and the further tokens that end what fills it."""
        if not (form := self.infill):
            raise IngotError("This model has no fill-in-the-middle tokens. Leave suffix out, or use a coder model.")
        ends = map(self.need_tokenizer().token_to_id, form.ends)
        return self.text(form.prompt(prefix, suffix), add_special=True), [each for each in ends if each is not None]

    def check_system(self, messages: Sequence[Message]) -> None:
        """Refuse a huge system prompt from its start alone. With a window, any other text may have any length."""
        text = messages[0].get("content") if messages and messages[0].get("role") == "system" else None
        if self._limits and isinstance(text, str) and len(text) > self._sample_length:
            self._limits.sinks(len(self.text(text[: self._sample_length])) - _CUT_MARGIN, is_part=True)

    def system_length(self, messages: Sequence[Message], tools: Tools, tokens: Sequence[int]) -> int:
        """Return how many of a conversation's `tokens` come before the user's first word, whoever wrote that part."""
        system = [message for message in messages[:1] if message["role"] == "system"]
        return min(common_prefix_length(tokens, self.chat([*system, *exchange(word)], tools)) for word in ("A", "z"))

    def follow_up(self, message: str) -> list[int]:
        """Encode the end of a reply and the next user turn, up to any marks of a thought. They are the same after any
        history, so none is needed.
        """
        text = self._render_turns(exchange("Hi", REPLY_MARK, message))
        if REPLY_MARK not in text:
            raise IngotError("The model's chat template leaves out earlier replies. Start a new chat for each message.")
        end = text.index(REPLY_MARK) + len(REPLY_MARK)
        whole = self._encode_rendered(text)
        head = self._encode_rendered(text[:end])  # On its own, the rest might gain a leading space.
        return whole[len(head) :] if whole[: len(head)] == head else self._encode_rendered(text[end:])

    def assistant_turn(self, text: str, thought: str = "") -> list[int]:
        """Encode a reply as it would stand between its prompt and a follow-up. Most templates drop its thought."""
        if not (text or self.thinks):  # With thoughts, even an empty reply may have marks.
            return []
        head, tail = self._around_reply
        hello, reply, again = exchange("Hi", text, "Hi")
        try:
            whole = self._encode_rendered(self._render_turns([hello, {**reply, "reasoning_content": thought}, again]))
        except IngotError:
            if text:
                raise
            return []  # Some templates refuse an empty one.
        return whole[common_prefix_length(head, whole) : -len(tail)]

    def excerpt(self, tokens: Sequence[int]) -> str:
        """Quote the start and the end of some tokens, to show a user which they are."""
        if self.tokenizer is None:
            return ""
        ends = [tokens] if len(tokens) <= 16 else [tokens[:8], tokens[-8:]]
        words = " ... ".join(self.tokenizer.decode(each).strip("\ufffd") for each in ends)
        return f' ("{" ".join(words.split())}")'

    @cached_property
    def template(self) -> ChatTemplate:
        self.need_tokenizer()
        return ChatTemplate(self.settings)

    @cached_property
    def unlimited(self) -> "Prompts":
        """The same, for a text that need not fit the model."""
        return self._with(_limits=None)

    @cached_property
    def thoughts(self) -> ThoughtFormat | None:
        return ThoughtFormat.of(self.settings.chat_template or "", self._added_tokens)

    @cached_property
    def thinks(self) -> bool:
        """Whether the template knows of thoughts. Many a model that never thinks has the tokens for it."""
        return bool(ThoughtFormat.of(self.settings.chat_template or ""))

    def thoughts_after(self, prompt: Prompt) -> ThoughtFormat | None:
        """Return how a reply to this prompt would mark a thought, or None if it can only answer."""
        return None if prompt.phase is Phase.ANSWER else self.thoughts

    def may_think(self, prompt: Prompt) -> bool:
        return self.thinks and prompt.phase is not Phase.ANSWER

    @cached_property
    def infill(self) -> InfillFormat | None:
        return InfillFormat.of(self._added_tokens)

    def tokens_in(self, marks: str) -> list[int]:
        """Return the added tokens, such as <think>, that are spelled in a text."""
        return [token for spelling, token in self._added_tokens.items() if spelling[:1] in "<[" and spelling in marks]

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise IngotError(self._no_text)
        return self.tokenizer

    def _with(self, **changes: Any) -> "Prompts":
        """Return a copy that shares what is slow to make, such as the second tokenizer that escaping needs."""
        changed = copy.copy(self)
        vars(changed).update(changes, _escaper=self._escaper)
        for name in ("_around_reply", "unlimited"):  # They depend on what has changed.
            vars(changed).pop(name, None)
        return changed

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        return [self._escaper.escape_message(each) for each in messages]

    def _continued_turn(self, messages: Sequence[Message], tools: Tools) -> Prompt:
        """Return the prompt that goes on with the last message: with its thought, if that is all that it has."""
        check_messages([*messages, *exchange("?")])  # The last may be empty.
        *earlier, last = self._escaped(messages) or exchange("")
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise IngotError("Only an assistant's text can be continued. End the messages with one that has no calls.")
        form, content, thought = self.thoughts, last["content"], last.get("reasoning_content") or ""
        if form and content.lstrip().startswith(form.opening) and form.closing not in content:
            content, thought = "", content.lstrip().removeprefix(form.opening) or "\n"
        if content.strip():
            text = self.template.render_continued([*earlier, last], self._escaper.escape(tools))
            return Prompt(self._encode_rendered(text), sinks=0, is_continued=True)
        text = self.template.render(earlier, self._escaper.escape(tools))
        if not (form and thought):
            return self._prompt(text)
        phase, marks = form.after_prompt(text)
        opening = marks if phase is Phase.THOUGHT else form.opening + form.gap
        text = text.removesuffix(marks) + opening + thought.lstrip("\n")
        return Prompt(self._encode_rendered(text), sinks=0, phase=Phase.THOUGHT, is_continued=bool(thought.strip()))

    def _prompt(self, text: str) -> Prompt:
        tokens = self._encode_rendered(text)
        phase, marks = self.thoughts.after_prompt(text) if self.thoughts else (Phase.ANSWER, "")
        tail = text[-len(marks) - 64 :]  # On their own, the marks might gain a leading space.
        count = len(self._escaper.encode(tail)) - len(self._escaper.encode(tail.removesuffix(marks))) if marks else 0
        return Prompt(tokens, sinks=0, phase=phase, thought_marks=count)

    def _render_turns(self, messages: Sequence[Message]) -> str:
        """Render without the system prompt, and without any marks that open the next reply's thought."""
        text = self.template.render_turns(self._escaped(messages))
        return text.removesuffix(self.thoughts.after_prompt(text)[1]) if self.thoughts else text

    def _encode_rendered(self, text: str) -> list[int]:
        return self._encode(text, self._escaper.encode)

    def _encode(self, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """Tokenize and check a text. Megabytes take seconds, so it is refused early if even its start is too long."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise IngotError(f"The prompt is not valid Unicode at character {error.start}. Give it as UTF-8.") from None
        if self._limits and not self._limits.window and len(text) > self._sample_length:
            self._limits.max_new_tokens(len(tokenize(text[: self._sample_length])) - _CUT_MARGIN, is_part=True)
        tokens = tokenize(text) if text else []
        self.checked([max(tokens)] if tokens else [])
        return tokens

    @cached_property
    def _around_reply(self) -> tuple[list[int], list[int]]:
        return self._encode_rendered(self._render_turns(exchange("Hi"))), self.follow_up("Hi")

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        added = self.tokenizer.get_added_tokens_decoder() if self.tokenizer else {}
        return {each.content: token for token, each in added.items() if token < self.vocab_size}

    @cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self.need_tokenizer(), self.settings)
