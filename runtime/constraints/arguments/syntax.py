"""What a syntax of arguments provides, and the one that most models use: JSON itself."""

from abc import ABC, abstractmethod
from typing import ClassVar

from runtime.constraints.grammar import Rules
from runtime.constraints.schemas import Schema, schema_rule


class Arguments(ABC):
    """Reads one call's arguments as they come. The grammar has already made them well formed."""

    example: ClassVar[str]  # How {"probe_key": "probe_value"} is written.

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.is_complete = False

    @staticmethod
    @abstractmethod
    def rule(rules: Rules, schema: Schema) -> str:
        """Return the Lark rule for arguments that keep to the schema."""

    @abstractmethod
    def read(self, text: str) -> tuple[str, int]:
        """Return more of the arguments as JSON, and how much of the text that took. With 0, it needs more text."""


class JsonArguments(Arguments):
    example = '{"probe_key": "probe_value"}'
    _depth = 0  # Of braces.
    _in_string = _is_escaped = False

    @staticmethod
    def rule(rules: Rules, schema: Schema) -> str:
        return rules.add(schema_rule(schema))

    def read(self, text: str) -> tuple[str, int]:
        for length, character in enumerate(text, 1):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = character == "\\" and not self._is_escaped
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.is_complete = True
                    return text[:length], length
        return text, len(text)
