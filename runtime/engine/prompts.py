"""From text and conversations to token ids: whole, or a turn at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path

from tokenizers import Tokenizer

from runtime.format.manifest import TOKENIZER_FILE, Manifest, TextSettings
from runtime.scheduler.kv_cache import common_length
from runtime.scheduler.limits import Limits
from runtime.system.errors import IngotError
from runtime.text.quoting import Quoting
from runtime.text.template import REPLY_MARK, ChatTemplate, Message, Tools, exchange
from runtime.text.tokenizing import encode, without_word_cache
from runtime.text.vocabulary import is_too_small

_BROKEN_WORD = 64  # Tokens at the end of a text's start, which the whole text may not have.


def load_tokenizer(path: Path) -> Tokenizer:
    return without_word_cache(Tokenizer.from_buffer(path.read_bytes()))


def _enough_characters(limits: Limits) -> int:
    return 100_000 + 8 * limits.max_tokens


class Prompts:
    def __init__(
        self, tokenizer: Tokenizer | None, settings: TextSettings, vocab_size: int, limits: Limits | None = None
    ) -> None:
        self.tokenizer, self.settings, self.vocab_size, self._limits = tokenizer, settings, vocab_size, limits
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
        tokens, vocabulary = list(token_ids), self.vocab_size
        if not tokens:
            raise IngotError("The prompt is empty. Give at least one token for the model to continue.")
        for token in tokens:
            if not isinstance(token, Integral) or not 0 <= token < vocabulary:
                raise IngotError(f"{token!r} is not a token id of this model. Ids run from 0 to {vocabulary - 1}.")
        return list(map(int, tokens))

    def text(self, text: str, add_special: bool = False) -> list[int]:
        """Plain text, in which the spelling of a special token is that token."""
        return self._encoded(text, partial(encode, self.need_tokenizer(), add_special=add_special))

    def chat(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        return self._rendered(self.template.render(self._quoted(messages), self._quoting.quote(tools)))

    def check_system(self, messages: Sequence[Message]) -> None:
        """A window takes a text of any length, but not as a system prompt. So a huge one is refused on its start."""
        text = messages[0].get("content") if messages and messages[0].get("role") == "system" else None
        if (limits := self._limits) and isinstance(text, str) and len(text) > (cut := _enough_characters(limits)):
            limits.sinks(len(self.text(text[:cut])) - _BROKEN_WORD, is_part=True)

    def system_length(self, messages: Sequence[Message], tools: Tools, tokens: Sequence[int]) -> int:
        """How many of a conversation's `tokens` come before the user's first word, whoever wrote that part."""
        system = [message for message in messages[:1] if message["role"] == "system"]
        return min(common_length(tokens, self.chat([*system, *exchange(word)], tools)) for word in ("A", "z"))

    def follow_up(self, question: str) -> list[int]:
        """What ends a reply and asks this. It is the same after any history, so none has to be rendered again."""
        text = self._turns("Hi", REPLY_MARK, question)
        if REPLY_MARK not in text:
            raise IngotError("The model's chat template leaves out earlier replies. Start a new chat for each message.")
        end = text.index(REPLY_MARK) + len(REPLY_MARK)
        whole, head = self._rendered(text), self._rendered(text[:end])  # On its own, a text may gain a leading space.
        return whole[len(head) :] if whole[: len(head)] == head else self._rendered(text[end:])

    def answer(self, text: str) -> list[int]:
        """A reply as it would stand between its prompt and a follow-up."""
        if not text:
            return []
        (head, tail), whole = self._around_answer, self._rendered(self._turns("Hi", text, "Hi"))
        return whole[common_length(head, whole) : -len(tail)]

    def quote(self, tokens: Sequence[int], first: int, end: int) -> str:
        """The start and the end of `tokens[first:end]`, to show a user which they are."""
        if self.tokenizer is None:
            return ""
        ends = [tokens[first:end]] if end - first <= 16 else [tokens[first : first + 8], tokens[end - 8 : end]]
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

    def _quoted(self, messages: Sequence[Message]) -> list[Message]:
        return [self._quoting.message(each) for each in messages]

    def _turns(self, *texts: str) -> str:
        return self.template.render_turns(self._quoted(exchange(*texts)))

    def _rendered(self, text: str) -> list[int]:
        """The template has already put in the special tokens."""
        return self._encoded(text, self._quoting.encode)

    def _encoded(self, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """Megabytes take seconds, so a text is refused on its start if even that is too long."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise IngotError(f"The prompt is not valid Unicode at character {error.start}. Give it as UTF-8.") from None
        if (limits := self._limits) and not limits.window and len(text) > (cut := _enough_characters(limits)):
            limits.room(len(tokenize(text[:cut])) - _BROKEN_WORD, is_part=True)
        tokens = tokenize(text) if text else []
        self.checked([max(tokens)] if tokens else [])
        return tokens

    @cached_property
    def _around_answer(self) -> tuple[list[int], list[int]]:
        return self._rendered(self._turns("Hi")), self.follow_up("Hi")

    @cached_property
    def _quoting(self) -> Quoting:
        return Quoting(self.need_tokenizer(), self.settings)
