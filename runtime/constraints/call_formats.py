"""How a model writes tool calls, found by having its chat template write some, and the grammar of a reply with them."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from runtime.constraints.arguments.gemma import GemmaArguments
from runtime.constraints.arguments.syntax import Arguments, JsonArguments
from runtime.constraints.arguments.xml import XmlArguments
from runtime.constraints.grammar import ANY_TEXT, Rules
from runtime.scheduler.kv_cache import common_prefix_length
from runtime.system.errors import IngotError
from runtime.text.quoting import any_of
from runtime.text.template import REPLY_MARK, ChatTemplate, Message, exchange
from runtime.text.thoughts import HARMONY

# Models end their calls with these, which not every checkpoint lists as stop tokens: Llama, gpt-oss and Gemma 4.
CALL_ENDS = ("<|eom_id|>", "<|call|>", "<|tool_response>")
_NAME, _ID, _ARGUMENTS = "probe_function", "a1B2c3D4e", {"probe_key": "probe_value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS}}]
_SPACE = r"[ \t\n]{0,33}"


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening NAME middle ARGUMENTS`, then any number of `between NAME middle ARGUMENTS`, then `closing`."""

    opening: str
    middle: str
    between: str | None  # None if the model makes one call at a time.
    closing: str
    syntax: type[Arguments] = JsonArguments

    @staticmethod
    def of(template: ChatTemplate, stop_spellings: Collection[str]) -> "CallFormat | None":
        """Find the format. Return None unless the template shows tools, and writes a name and then its arguments."""
        if not _shows_tools(template):
            return None
        for syntax in (JsonArguments, XmlArguments, GemmaArguments):
            one = two = []
            with suppress(IngotError):
                one = _around_calls(template, 1, syntax.example, stop_spellings)
                two = _around_calls(template, 2, syntax.example, stop_spellings)
            if one and one[0]:
                kind = {'{"name": "': LlamaCalls, "to=functions.": HarmonyCalls}.get(one[0], CallFormat)
                return kind(one[0], one[1], two[2] if two else None, one[2], syntax)
        return None

    @property
    def tags(self) -> list[str]:
        """What starts calls anywhere in a reply."""
        return re.findall(r"^(?:<[^<>]+>|\[[A-Z_]+\])", self.opening)

    def starts(self, name: str) -> list[str]:
        """Return what starts a call only at the start of a reply. White space in it does not count."""
        return [] if self.tags else [f"{self.opening}{name}{self.middle}"]

    def head_pattern(self, name: str) -> str:
        """Return a regular expression for a call up to its arguments, given one for its name."""
        leads = any_of(filter(None, [self.opening, self.between])).pattern
        return f"(?:{leads}){name}{re.escape(self.middle)}"

    @property
    def marks(self) -> str:
        """A text with all the tokens of the format, which a reply's text must spell for its calls to be read."""
        return f"{self.opening} {self.middle} {self.between} {self.closing} {self.syntax.example}"

    def grammar(self, rules: Rules, arguments: Mapping[str, str], parallel: bool, otherwise: str | None) -> str:
        """Return the rule for an answer, given one for each function's `arguments`.

        `otherwise` is the rule for an answer with no call: "" allows any text, and None requires a call.
        """
        quote = '"' if self.opening.endswith('"') else ""  # It goes with the name, so that the two make a JSON string.
        call = rules.one_of(f"{rules.terms(f'{quote}{name}{self.middle}')} {rule}" for name, rule in arguments.items())
        more = f"({rules.terms(self.between.removesuffix(quote))} {call})* " if parallel and self.between else ""
        opening, end = self.opening.removesuffix(quote), more + rules.terms(self.closing)
        if otherwise != "":
            return f"{rules.lead}{rules.one_of([f'{rules.terms(opening)} {call} {end}', *filter(None, [otherwise])])}"
        if not self.tags:
            heads = {name: json.dumps(self.starts(name)[0]) for name in arguments}
            return _text_or_call(rules, self, heads, arguments, end)
        (tag,) = self.tags
        text, rest = rules.text(self.tags, self.marks), f"{rules.terms(opening.removeprefix(tag))} {call} {end}"
        return f"{text} ({rules.terms(tag) if rules.is_token(tag) else rules.until(tag)} {rest})?"


class LlamaCalls(CallFormat):
    """Llama 3's: one JSON object, laid out in any way. It may state its type, and may follow <|python_tag|>."""

    _TAG, _TYPE, _KEYS = "<|python_tag|>", '"type":"function",', ("parameters", "arguments")

    def starts(self, name: str) -> list[str]:
        variants = product(("", self._TAG), ("", self._TYPE), self._KEYS)
        return [f'{tag}{{{kind}"name":"{name}","{key}":' for tag, kind, key in variants]

    def head_pattern(self, name: str) -> str:
        kind = _SPACE.join(['"type"', ":", '"function"', ",", ""])
        pieces = [r"\{", f'(?:{kind})?"name"', ":", f'"{name}"', ",", f'"(?:{"|".join(self._KEYS)})"', ":", ""]
        return _SPACE.join(pieces)

    @property
    def marks(self) -> str:
        return self._TAG

    def grammar(self, rules: Rules, arguments: Mapping[str, str], parallel: bool, otherwise: str | None) -> str:
        if otherwise:  # Beside a schema's JSON, the lexer can follow only the layout that it splits alike.
            return super().grammar(rules, arguments, parallel, otherwise)
        # The space before the arguments is a lexeme of its own, so that the head ends for certain.
        tag = "" if rules.is_token(self._TAG) else f"{json.dumps(self._TAG)}? "
        heads = {name: f"{tag}/{self.head_pattern(re.escape(name)).removesuffix(_SPACE)}/" for name in arguments}
        space = rules.lexeme(r"/[ \t\n]{1,33}/")
        spaced = {name: f"{space}? {rule}" for name, rule in arguments.items()}
        lead = "" if tag else f"{rules.terms(self._TAG)}? "
        return _text_or_call(rules, self, heads, spaced, f'{space}? "}}"', lead, allows_text=otherwise == "")


class HarmonyCalls(CallFormat):
    """gpt-oss's: a message whose header names the function, before or after its channel. A remark may come first."""

    _TO, _CHANNEL, _MESSAGE = " to=functions.", "<|channel|>", "<|message|>"
    _CHANNELS, _TYPES = ("commentary", "analysis"), ("", " json", " code", " <|constrain|>json", "<|constrain|>json")

    @property
    def tags(self) -> list[str]:
        return ["<|end|>", self._CHANNEL]

    def starts(self, name: str) -> list[str]:
        return [f"{self._TO}{name}{self._CHANNEL}"]

    def head_pattern(self, name: str) -> str:
        return f"{re.escape(self._TO.lstrip())}{name}(?=[ <]).*?{re.escape(self._MESSAGE)}"

    @property
    def marks(self) -> str:
        return " ".join([HARMONY.marks, *self._TYPES])

    def grammar(self, rules: Rules, arguments: Mapping[str, str], parallel: bool, otherwise: str | None) -> str:
        terms, (final, remark) = rules.terms, HARMONY.answer_headers
        channel = f"{terms(self._CHANNEL)} {rules.one_of(map(terms, self._CHANNELS))}"
        message = f"{rules.one_of(map(terms, self._TYPES))} {terms(self._MESSAGE)}"
        call = rules.one_of(
            f"({channel} {terms(self._TO)} {terms(name)} | {terms(self._TO)} {terms(name)} {channel}) {message} {rule}"
            for name, rule in arguments.items()
        )
        if otherwise is None:
            return call
        if otherwise:
            return f"{call} | {terms(final)} {otherwise}"
        text = rules.text(self.tags, self.marks)
        return f"{call} | {terms(final)} {text} | {terms(remark)} {text} ({terms(HARMONY.closing)} {call})?"


def _text_or_call(
    rules: Rules,
    form: CallFormat,
    heads: Mapping[str, str],
    arguments: Mapping[str, str],
    end: str,
    lead: str = "",
    allows_text: bool = True,
) -> str:
    """Return the rule for calls that have no tag. The lexer never backs up, so each function's head is one lexeme."""
    starts = {name: rules.lexeme(rf"/[ \t\n]{{0,33}}/ {head}") for name, head in heads.items()}
    calls = f"{lead}{rules.one_of(f'{starts[name]} {rule}' for name, rule in arguments.items())} {end}"
    if not allows_text:
        return calls
    any_head = " | ".join(starts.values())
    return f"{rules.text([], form.marks, unless=f'({any_head}) {ANY_TEXT}')} | {calls}"


def _shows_tools(template: ChatTemplate) -> bool:
    with suppress(IngotError):
        return _NAME in template.render_turns(exchange("Hi"), _TOOLS)
    return False


def _around_calls(template: ChatTemplate, count: int, arguments: str, stop_spellings: Collection[str]) -> list[str]:
    """Render `count` calls, and return the texts around their names and arguments, or [] if those are not found."""
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    calling: Message = {"role": "assistant", "content": "", "tool_calls": [call] * count}
    result = {"role": "tool", "content": "1", "tool_call_id": _ID, "name": _NAME}
    hello, answer, again = exchange("Hi", REPLY_MARK, "Hi again")  # Some templates write the last reply differently.
    before, _, after = template.render_turns([hello, answer, again], _TOOLS).partition(REPLY_MARK)
    text = template.render_turns([hello, calling, *[result] * count, answer, again], _TOOLS)
    text = text[common_prefix_length([*map(ord, before)], [*map(ord, text)]) :].lstrip()
    ends = any_of([*stop_spellings, *CALL_ENDS, *re.findall(r"<[^<>]+>|\S+", after)[:1]]).pattern
    one = f"(.*?){_NAME}(.*?){re.escape(arguments)}"
    found = re.match(f"{one * count}(.*?)\\s*(?:{ends})", text, re.DOTALL)
    return list(found.groups()) if found and not re.search(f"{_NAME}|{REPLY_MARK}", " ".join(found.groups())) else []
