"""Constrains a reply to a grammar, with llguidance. Grammars are written in its dialect of Lark."""

import json
import re
from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from runtime.server.errors import ApiError
from runtime.system.errors import first_line
from runtime.text.quoting import any_of

# Each optional property that may come next takes four items, and a schema's 100,000 characters can list 10,000.
LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False)


class Vocabulary:
    """A model's tokens as bytes."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Collection[int]) -> None:
        num_tokens = max(size, tokenizer.get_vocab_size())
        try:
            self.tokens = LLTokenizer(tokenizer.to_str(), num_tokens, list(stop_tokens) or None)
        except ValueError as error:
            message = f"This model's tokenizer cannot be used with a schema, tools or logprobs ({first_line(error)})."
            raise ApiError(f"{message} Leave them out.") from error
        self.size = size
        added = tokenizer.get_added_tokens_decoder()
        # To llguidance these are not text, and a grammar names them by number.
        self._special = {each.content: token for token, each in added.items() if self.tokens.is_special_token(token)}
        self._tags = [each for each in self._special.values() if not added[each].special and each not in stop_tokens]
        self._spellings = re.compile(f"({any_of(self._special).pattern})")
        # SentencePiece starts a reply with a space, and then drops it.
        self.lead = '" "? ' if tokenizer.decode(self.tokens.greedy_tokenize(" a")) == "a" else ""

    def bytes_of(self, token: int) -> bytes:
        return self.tokens.decode_bytes([token])

    def special_tokens_in(self, text: str) -> list[int]:
        return [self._special[each] for each in self._spellings.findall(text)]

    def tags_except(self, tokens: Collection[int]) -> list[str]:
        """Return Lark terms for tokens such as <think>, which free text may hold."""
        return [f"<[{token}]>" for token in self._tags if token not in tokens]

    def terms(self, text: str) -> str:
        """Return Lark terms for exactly this text, split as JSON is, so that the lexer can try both at once."""
        terms = []
        for part in self._spellings.split(text):
            if part in self._special:
                terms.append(f"<[{self._special[part]}]>")
            else:
                terms += map(json.dumps, re.findall(r'"[\w.:-]+"|[\w.:-]+|.', part, re.DOTALL))
        return " ".join(terms)


class Grammar:
    """A grammar and one reply's state in it. It is the sampler's `Constraint`."""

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
            raise ApiError(f"The schema cannot be met, or is too complex ({cause}). Simplify it.")
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
