"""Writes replies under the grammar of tool calls, and reads them back, with no model."""

import json

from runtime.constraints.call_parser import CallParser
from runtime.constraints.grammar import Rules, Vocabulary
from runtime.constraints.schemas import schema_rule
from runtime.text.detokenizer import Detokenizer


class CallWriter:
    def __init__(self, tokenizer, end, call_format, schemas):
        self.tokenizer, self.end, self.call_format, self.schemas = tokenizer, end, call_format, schemas
        self.vocabulary = Vocabulary(tokenizer, 400, [end])
        self.bytes_of = [self.vocabulary.bytes_of(token) for token in range(400)]

    def grammar(self, otherwise="", parallel=True):
        """`otherwise` is a schema for a reply with no call, "" for any text, or None."""
        rules = Rules(self.vocabulary)
        arguments = {name: self.call_format.syntax.rule(rules, schema) for name, schema in self.schemas.items()}
        otherwise = otherwise and rules.add(schema_rule(otherwise))
        return rules.compile(self.call_format.grammar(rules, arguments, parallel, otherwise))

    def write(self, text, otherwise="", parallel=True):
        """Return the content and the calls that a client gets, or None if the grammar forbids the text."""
        grammar, left, tokens = self.grammar(otherwise, parallel), text.encode(), []
        while left:
            fitting = [each for each in grammar.allowed().nonzero()[0].tolist() if left.startswith(self.bytes_of[each])]
            if not fitting:
                return None
            token = max(fitting, key=lambda each: len(self.bytes_of[each]))
            tokens.append(token)
            grammar.accept(token)
            left = left[len(self.bytes_of[token]) :]
        return self.read(tokens, required=otherwise is None) if grammar.allowed()[self.end] else None

    def read(self, tokens, required):
        shown = self.vocabulary.special_tokens_in(self.call_format.marks)
        decoder = Detokenizer(self.tokenizer, [self.tokenizer.token_to_id("a")], shown)
        pieces = [*map(decoder.push, tokens), decoder.flush()]
        streamed = self._parse(pieces, required)
        assert streamed == self._parse(["".join(pieces)], required)  # As when it is not streamed.
        return streamed

    def _parse(self, pieces, required):
        parser, content, calls = CallParser(self.call_format, self.schemas, required), "", []
        for number, piece in enumerate(pieces, 1):
            for kind, text in parser.push(piece, number == len(pieces)):
                if kind == "content":
                    content += text
                elif kind == "name":
                    calls.append([text, ""])
                else:
                    calls[-1][1] += text
        return content, [(name, json.loads(arguments)) for name, arguments in calls]
