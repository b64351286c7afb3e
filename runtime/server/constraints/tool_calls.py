"""How a model writes tool calls, found by having its chat template write some, and the parser of that format."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from runtime.scheduler.kv_cache import common_prefix_length
from runtime.server.constraints.grammar import Vocabulary
from runtime.system.errors import IngotError
from runtime.text.detokenizer import safe_length
from runtime.text.quoting import any_of
from runtime.text.template import REPLY_MARK, ChatTemplate, Message, exchange

_NAME, _ID, _ARGUMENTS = "probe_function", "a1B2c3D4e", {"probe_key": "probe_value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS}}]
_ANY = "/(?s:.*)/"


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening NAME middle ARGUMENTS`, then any number of `between NAME middle ARGUMENTS`, then `closing`."""

    opening: str
    middle: str
    between: str | None  # None if the model makes one call at a time.
    closing: str

    @staticmethod
    def of(template: ChatTemplate, stop_spellings: Collection[str]) -> "CallFormat | None":
        """Find the format. Return None unless the template shows tools, and writes a name and then JSON arguments."""
        one = two = []
        with suppress(IngotError):
            if _NAME in template.render_turns(exchange("Hi"), _TOOLS):
                one = _around_calls(template, 1, stop_spellings)
                two = _around_calls(template, 2, stop_spellings)
        if not (one and one[0]):
            return None
        return CallFormat(one[0], one[1], two[2] if two else None, one[2])

    @property
    def tag(self) -> str | None:
        """The tag that starts calls in the middle of a reply. Without one, a call must start the reply."""
        found = re.match(r"<[^<>]+>|\[[A-Z_]+\]", self.opening)
        return found[0] if found else None

    def heads(self, names: Collection[str]) -> list[str]:
        return [f"{self.opening}{name}{self.middle}" for name in names]

    def special_tokens(self, vocabulary: Vocabulary) -> list[int]:
        return vocabulary.special_tokens_in(f"{self.opening} {self.middle} {self.between} {self.closing}")

    def grammar(
        self, vocabulary: Vocabulary, arguments: Mapping[str, str], parallel: bool, otherwise: str | None
    ) -> str:
        """Return the Lark grammar of a reply, given a rule for each function's `arguments`.

        `otherwise` is the rule for a reply with no call: "" allows any text, and None requires a call.
        """
        terms, lead = vocabulary.terms, vocabulary.lead
        quote = '"' if self.opening.endswith('"') else ""  # It goes with the name, so that the two make a JSON string.
        heads = [terms(f"{quote}{name}{self.middle}") for name in arguments]
        more = f"({terms(self.between.removesuffix(quote))} call)* " if parallel and self.between else ""
        opening = self.opening.removesuffix(quote)
        end = more + terms(self.closing)
        rules = [f"arguments{number}: {rule}" for number, rule in enumerate(arguments.values())]
        rules.append(f"call: {' | '.join(f'{head} arguments{number}' for number, head in enumerate(heads))}")
        if otherwise is None:
            rules.append(f"start: {lead}{terms(opening)} call {end}")
        elif otherwise:
            rules += [f"start: {lead}({terms(opening)} call {end} | other)", f"other: {otherwise}"]
        else:
            rules += self._text_or_calls(vocabulary, arguments, opening, end)
        return "\n".join(rules)

    def _text_or_calls(self, vocabulary: Vocabulary, names: Collection[str], opening: str, end: str) -> list[str]:
        """Return rules for free text or calls. The lexer never backs up, so text and a call's tag are one lexeme."""
        text = "TEXT?"
        if tags := vocabulary.tags_except(self.special_tokens(vocabulary)):
            text = f"TEXT? (({' | '.join(tags)}) TEXT?)*"
        if not (tag := self.tag):
            starts = [f"START{number}" for number in range(len(names))]
            rules = [f"{a}: /[ \\n]*/ {json.dumps(b)}" for a, b in zip(starts, self.heads(names), strict=True)]
            first = " | ".join(f"{start} arguments{number}" for number, start in enumerate(starts))
            return [*rules, f"start: {text} | ({first}) {end}", f"TEXT: /(?s:.+)/ & ~(({' | '.join(starts)}) {_ANY})"]
        rules = [f"TAGGED: {_ANY} {json.dumps(tag)}", f"TEXT: /(?s:.+)/ & ~(TAGGED {_ANY})"]
        if vocabulary.special_tokens_in(tag):
            return [*rules, f"start: {text} ({vocabulary.terms(opening)} call {end})?"]
        rules.append("UP_TO_TAG: TAGGED & ~(TAGGED /(?s:.+)/)")
        return [*rules, f"start: {text} (UP_TO_TAG {vocabulary.terms(opening.removeprefix(tag))} call {end})?"]


def _around_calls(template: ChatTemplate, count: int, stop_spellings: Collection[str]) -> list[str]:
    """Render `count` calls, and return the texts around their names and arguments, or [] if those are not found."""
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    calling: Message = {"role": "assistant", "content": "", "tool_calls": [call] * count}
    result = {"role": "tool", "content": "1", "tool_call_id": _ID, "name": _NAME}
    hello, answer, again = exchange("Hi", REPLY_MARK, "Hi again")  # Some templates write the last reply differently.
    before, _, after = template.render_turns([hello, answer, again], _TOOLS).partition(REPLY_MARK)
    text = template.render_turns([hello, calling, *[result] * count, answer, again], _TOOLS)
    text = text[common_prefix_length([*map(ord, before)], [*map(ord, text)]) :].lstrip()
    ends = any_of([*stop_spellings, *re.findall(r"<[^<>]+>|\S+", after)[:1]]).pattern
    one = f"(.*?){_NAME}(.*?){re.escape(json.dumps(_ARGUMENTS))}"
    found = re.match(f"{one * count}(.*?)\\s*(?:{ends})", text, re.DOTALL)
    return list(found.groups()) if found and not re.search(f"{_NAME}|{REPLY_MARK}", " ".join(found.groups())) else []


class CallParser:
    """Splits a reply's text into content and calls as it comes. A grammar has already made the calls well formed."""

    def __init__(self, call_format: CallFormat, names: Collection[str], required: bool) -> None:
        self._tag, self._heads = call_format.tag, call_format.heads(names)
        leads = any_of(filter(None, [call_format.opening, call_format.between])).pattern
        self._head = re.compile(f"(?:{leads})({any_of(names).pattern}){re.escape(call_format.middle)}(?=\\{{)")
        self._held = ""
        self._is_calling = required
        self._depth = 0  # Of braces, in a call's arguments.
        self._is_plain = self._in_string = self._is_escaped = False

    def push(self, piece: str, last: bool) -> Iterator[tuple[str, str]]:
        """Yield pairs of a kind and its text. The kind is "content", "name", which starts a call, or "arguments"."""
        self._held += piece
        if not self._is_calling and (content := self._content(last)):
            yield "content", content
        while self._is_calling and self._held:
            if not self._depth:
                if not (head := self._head.search(self._held)):
                    break
                self._take(head.end())
                yield "name", head[1]
            yield "arguments", self._take(self._arguments_length())

    def _content(self, last: bool) -> str:
        """Take the content so far. Hold back whatever may turn out to start a call, and the white space before that."""
        text, tag = self._held, self._tag
        if tag:
            self._is_calling = tag in text
            end = text.index(tag) if self._is_calling else safe_length(text, [tag])
            safe = len(text[:end].rstrip())
        else:
            start = text.lstrip(" \n")
            self._is_calling = not self._is_plain and start.startswith(tuple(self._heads))
            self._is_plain |= not (self._is_calling or any(head.startswith(start) for head in self._heads))
            safe = len(text) if self._is_plain else 0
        return self._take(len(text) if last and not self._is_calling else safe)

    def _arguments_length(self) -> int:
        """Return how much of the held text belongs to the JSON object that is being read."""
        for length, character in enumerate(self._held, 1):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = character == "\\" and not self._is_escaped
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return length
        return len(self._held)

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
