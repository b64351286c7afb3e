"""How a model writes tool calls. It is found by having the chat template write some, so no model is named here."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from runtime.scheduler.kv_cache import common_length
from runtime.server.constraints.grammar import Vocabulary
from runtime.system.errors import IngotError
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
    text = text[common_length([*map(ord, before)], [*map(ord, text)]) :].lstrip()
    ends = any_of([*stop_spellings, *re.findall(r"<[^<>]+>|\S+", after)[:1]]).pattern
    one = f"(.*?){_NAME}(.*?){re.escape(json.dumps(_ARGUMENTS))}"
    found = re.match(f"{one * count}(.*?)\\s*(?:{ends})", text, re.DOTALL)
    return list(found.groups()) if found and not re.search(f"{_NAME}|{REPLY_MARK}", " ".join(found.groups())) else []
