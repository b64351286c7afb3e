"""Constrains a reply to a grammar, with llguidance. Grammars are written in its dialect of Lark."""

import json
import re
from collections.abc import Collection, Iterable

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from runtime.system.errors import BadRequest, first_line
from runtime.text.quoting import any_of

# Each optional property that may come next takes four items, and a schema's 100,000 characters can list 10,000.
LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False)
ANY_TEXT = "/(?s:.*)/"
MAX_CHARACTERS = 8 * 2**20  # Of a grammar's rules.


def repeated(least: int, most: int | None) -> str:
    """Return the suffix, in Lark or a regular expression, that repeats something."""
    return f"{{{least},{'' if most is None else most}}}" if (least, most) != (0, None) else "*"


class Vocabulary:
    """A model's tokens as bytes."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Collection[int]) -> None:
        num_tokens = max(size, tokenizer.get_vocab_size())
        try:
            self.tokens = LLTokenizer(tokenizer.to_str(), num_tokens, list(stop_tokens) or None)
        except ValueError as error:
            message = f"This model's tokenizer cannot be used with a schema, tools or logprobs ({first_line(error)})."
            raise BadRequest(f"{message} Leave them out.") from error
        self.size = size
        added = tokenizer.get_added_tokens_decoder()
        # To llguidance these are not text, and a grammar names them by number.
        self._special = {each.content: token for token, each in added.items() if self.tokens.is_special_token(token)}
        self.tags = [each for each in self._special.values() if not added[each].special and each not in stop_tokens]
        self._spellings = re.compile(f"({any_of(self._special).pattern})")
        # SentencePiece starts a reply with a space, and then drops it.
        self.lead = '" "? ' if tokenizer.decode(self.tokens.greedy_tokenize(" a")) == "a" else ""

    def bytes_of(self, token: int) -> bytes:
        return self.tokens.decode_bytes([token])

    def special_tokens_in(self, text: str) -> list[int]:
        return [self._special[each] for each in self._spellings.findall(text)]

    def terms(self, text: str) -> str:
        """Return Lark terms for exactly this text, split as JSON is, so that the lexer can try both at once."""
        terms = []
        for part in self._spellings.split(text):
            if part in self._special:
                terms.append(f"<[{self._special[part]}]>")
            else:
                words = re.findall(r'"[\w.:-]+"|[\w.:-]+|.', part, re.DOTALL)
                terms += [json.dumps(each, ensure_ascii=False) for each in words]
        return " ".join(terms)


class Rules:
    """A Lark grammar while it is written. Its methods return terms, for use in further rules."""

    def __init__(self, vocabulary: Vocabulary, follows_thought: bool = False) -> None:
        self._vocabulary, self.terms = vocabulary, vocabulary.terms
        self._names: dict[str, str] = {}  # By their definitions.
        self._lines: list[str] = []
        self._count = self._size = 0
        # The white space that an answer may start with, and that is not shown.
        self.lead = self.lexeme(r"/[ \n]{1,4}/") + "? " if follows_thought else vocabulary.lead

    def is_token(self, mark: str) -> bool:
        return bool(self._vocabulary.special_tokens_in(mark))

    def reserve(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        self._size += len(body)  # One that is there already has cost as much time to write.
        if self._size > MAX_CHARACTERS:
            raise BadRequest("The schemas are too complex together. Simplify them, or send fewer tools.")
        if (key := prefix + attributes + body) not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key] + attributes, body)
        return self._names[key]

    def lexeme(self, body: str) -> str:
        return self.add(body, "LEXEME")

    def one_of(self, choices: Iterable[str]) -> str:
        return self.add(" | ".join(each or '""' for each in choices))

    def until(self, mark: str, pattern: str = "(?s:.*)", shortest: int = 0) -> str:
        """Return terms for a text that matches the pattern and does not hold the mark, and then for the mark.

        `shortest` is the length from which the pattern is sure to let the text end.
        """
        quoted = json.dumps(mark)
        if self.is_token(mark) and " " not in self.terms(mark):
            text = self.lexeme(f"/{pattern}/ & /(?s:.+)/ & ~({ANY_TEXT} {quoted} {ANY_TEXT})")
            return f"{text}{'?' * bool(re.fullmatch(pattern, ''))} {self.terms(mark)}"
        # A lazy lexeme ends at its first match. Barring every earlier mark instead is too much for a long maxLength.
        return self.add(f"(/{pattern}/ {quoted}) & ~(/(?s:.{{0,{shortest}}})/ {quoted} /(?s:.+)/)", attributes="[lazy]")

    def text(self, without: Collection[str], marks: str, unless: str = "") -> str:
        """Return terms for free text that holds none of some strings. It may hold tags, but not those in `marks`."""
        barred = [f"{ANY_TEXT} {json.dumps(each)} {ANY_TEXT}" for each in without] + [unless] * bool(unless)
        text = self.lexeme(" & ".join(["/(?s:.+)/", *(f"~({each})" for each in barred)]))
        own = self._vocabulary.special_tokens_in(marks)
        tags = [f"<[{token}]>" for token in self._vocabulary.tags if token not in own]
        return f"{text}? (({' | '.join(tags)}) {text}?)*" if tags else f"{text}?"

    def compile(self, start: str) -> "Grammar":
        return Grammar.compile("\n".join([f"start: {start}", *self._lines]), self._vocabulary)


class Grammar:
    """A grammar and one reply's state in it. It is an `AnswerConstraint`."""

    def __init__(self, matcher: LLMatcher, size: int, copy_bytes: int) -> None:
        self._matcher, self._size = matcher, size
        self.copy_bytes = copy_bytes  # An estimate of the memory that each copy takes.

    @staticmethod
    def compile(lark: str, vocabulary: Vocabulary) -> "Grammar":
        matcher = LLMatcher(vocabulary.tokens, lark, log_level=0, limits=LIMITS)
        grammar = Grammar(matcher, vocabulary.size, 100_000 + 50 * len(lark))
        grammar.allowed()  # Refuses one that nothing satisfies.
        return grammar

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size, self.copy_bytes)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            cause = first_line(self._matcher.get_error())
            raise BadRequest(f"The schema cannot be met, or is too complex ({cause}). Simplify it.")
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
