"""Encodes text and conversations as token ids: whole, or a turn at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path

from tokenizers import Tokenizer

from runtime.format.manifest import TOKENIZER_FILE, Manifest, TextSettings
from runtime.scheduler.kv_cache import common_prefix_length
from runtime.scheduler.limits import Limits
from runtime.system.errors import IngotError
from runtime.text.quoting import SpecialTokenEscaper
from runtime.text.template import REPLY_MARK, ChatTemplate, Message, Tools, exchange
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

    def chat(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        return self._encode_rendered(self.template.render(self._escaped(messages), self._escaper.escape(tools)))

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
        """Encode the end of a reply and the next user turn. They are the same after any history, so none is needed."""
        text = self._render_turns("Hi", REPLY_MARK, message)
        if REPLY_MARK not in text:
            raise IngotError("The model's chat template leaves out earlier replies. Start a new chat for each message.")
        end = text.index(REPLY_MARK) + len(REPLY_MARK)
        whole = self._encode_rendered(text)
        head = self._encode_rendered(text[:end])  # On its own, the rest might gain a leading space.
        return whole[len(head) :] if whole[: len(head)] == head else self._encode_rendered(text[end:])

    def assistant_turn(self, text: str) -> list[int]:
        """Encode a reply as it would stand between its prompt and a follow-up."""
        if not text:
            return []
        head, tail = self._around_reply
        whole = self._encode_rendered(self._render_turns("Hi", text, "Hi"))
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

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise IngotError(self._no_text)
        return self.tokenizer

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        return [self._escaper.escape_message(each) for each in messages]

    def _render_turns(self, *texts: str) -> str:
        return self.template.render_turns(self._escaped(exchange(*texts)))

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
        return self._encode_rendered(self._render_turns("Hi")), self.follow_up("Hi")

    @cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self.need_tokenizer(), self.settings)
