"""Renders a conversation with the model's chat template, in a sandbox that is set up as transformers' is."""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runtime.format.manifest import TextSettings
from runtime.system import advice
from runtime.system.errors import IngotError
from runtime.text import histories
from runtime.text.histories import Message, Rewrite
from runtime.text.thoughts import ThoughtFormat

Tools = Sequence[Mapping[str, Any]] | None
REPLY_MARK = "Qz7Xj"  # Stands for a reply, to find where a template puts one.
_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")
_TEXT_MARK = "7305918264"  # With a number, it stands for one text. Digits come through a template's filters unchanged.


def system_messages(system_prompt: str | None) -> list[Message]:
    return [] if system_prompt is None else [{"role": "system", "content": system_prompt}]


def exchange(*texts: str) -> list[Message]:
    """Return messages by the user and the assistant in turn."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Refused(IngotError):
    """The template called `raise_exception`, or has no branch for a message's role."""

    def __init__(self, reason: object) -> None:
        super().__init__(f"The model's chat template refused this conversation: {reason}")


class _Unprintable(jinja2.Undefined):
    """An undefined name that a template may test for, but not print."""

    __str__ = jinja2.Undefined._fail_with_undefined_error


def _refuse(message: str) -> NoReturn:
    raise _Refused(message)


def _without_template() -> str:
    plain = "`ingot generate --raw`" if advice.in_command else "Engine.generate"
    return f"A build takes a template from --chat-template FILE, and {plain} needs none."


def _broken(error: Exception) -> IngotError:
    return IngotError(f"The chat template is broken ({error}). Fix it, or use another model. {_without_template()}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter would escape HTML.


def check_messages(messages: Sequence[Message]) -> None:
    for message in messages:
        fields = [message.get(name) for name in ("role", "content")] if isinstance(message, Mapping) else [None]
        if not all(isinstance(field, str) for field in fields):
            raise IngotError('Give each message as {"role": "user", "content": "text"}.')
        calls = message.get("tool_calls") or []
        if not (isinstance(calls, list | tuple) and all(isinstance(each, Mapping) for each in calls)):
            raise IngotError('Give tool_calls as [{"function": {"name": "f", "arguments": {}}}].')
        if not isinstance(message.get("reasoning_content"), str | None):
            raise IngotError("Give a message's reasoning_content as text, or leave it out.")
    if not messages or not (messages[-1]["content"].strip() or messages[-1]["role"] == "tool"):
        raise IngotError("The prompt is empty. Write a message for the model to answer.")


def _marked(messages: Sequence[Message]) -> tuple[list[Message], dict[str, str]]:
    """Return the messages with a mark in place of each text and called name, and the kind that each stands for."""
    kinds: dict[str, str] = {}

    def mark(kind: str) -> str:
        text = f"{_TEXT_MARK}{len(kinds):08}"
        kinds[text] = kind
        return text

    def marked_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": marked_call(call["function"])}
        return {**call, "name": mark("call")}

    turns: list[Message] = []
    for message in messages:
        turn = dict(message)
        if turn["content"].strip():
            turn["content"] = mark("text with calls" if "tool_calls" in turn else turn["role"])
        if turn.get("tool_calls"):
            turn["tool_calls"] = [marked_call(each) for each in turn["tool_calls"]]
        turns.append(turn)
    return turns, kinds


class ChatTemplate:
    def __init__(self, settings: TextSettings) -> None:
        if not settings.chat_template:
            raise IngotError(f"This model has no chat template. Use an instruct model. {_without_template()}")
        self._source = settings.chat_template
        self._special_tokens = settings.special_tokens
        self._system_prompt = settings.system_prompt
        self._template = self._compile(jinja2.Undefined)
        self._is_system_branch_checked = False
        self._variables: Mapping[str, Any] = {"documents": None}
        self._thoughts = ThoughtFormat.of(self._source)
        described = (wording for phrase, wording in histories.CALL_WORDINGS.items() if phrase in self._source)
        self._call_wording = None if "tool_calls" in self._source else next(described, None)

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        """Return the template with more variables for it to read, such as `enable_thinking`."""
        if taken := [name for name in (*_RESERVED, *self._special_tokens) if name in variables]:
            raise IngotError(f"chat_template_kwargs cannot set {taken[0]}, which Ingot gives itself. Leave it out.")
        return self._with(variables)

    def render(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Return the prompt for the assistant's next turn, special tokens included."""
        messages = self._adapted(messages)
        if messages[0]["role"] != "system":
            messages = [*system_messages(self._system_prompt or None), *messages]
        elif not messages[0]["content"]:  # Some templates put a prompt of their own in place of a missing one.
            prompts = [self._render_with_rewrites(messages[1:], tools)]
            with suppress(IngotError):
                prompts.insert(0, self._render_with_rewrites(messages, tools))
            return min(prompts, key=len)
        return self._render_with_rewrites(messages, tools)

    def render_finished(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Return the conversation alone, with no start of a further turn."""
        return self._with({"add_generation_prompt": False}).render(messages, tools)

    def render_continued(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Return a prompt that ends with the text of the last message, as transformers' `continue_final_message`."""
        *earlier, last = messages
        marked = [*earlier, {**last, "content": f"{last['content']}{REPLY_MARK} "}]
        prompt, mark, rest = self.render_finished(marked, tools).rpartition(REPLY_MARK)
        if not mark:
            raise IngotError("The model's chat template leaves out the last message, so it cannot be continued.")
        return prompt if rest.startswith(" ") else prompt.rstrip()  # The template trims a message.

    def before_user_text(self) -> str:
        """Return a chat's text up to the user's first word."""
        return self.render(exchange(REPLY_MARK)).partition(REPLY_MARK)[0]

    def render_turns(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Render without the model's system prompt, which some templates would move to the last turn."""
        return self._render(self._adapted(messages), tools)

    def _with(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        changed = copy.copy(self)
        changed._variables = {**self._variables, **variables}
        return changed

    def _adapted(self, messages: Sequence[Message]) -> list[Message]:
        """Check the messages, and put their thoughts and calls where this template looks for them."""
        check_messages(messages)
        # Some templates take the key alone for a call.
        turns: list[Message] = [{k: v for k, v in each.items() if v or k != "tool_calls"} for each in messages]
        if form := self._thoughts:
            is_in_content = any(each.get("reasoning_content") for each in turns) and self._keeps_written_thoughts(form)
            turns = [form.in_history(each, is_in_content) if each["role"] == "assistant" else each for each in turns]
        return [*map(self._call_wording.in_content, turns)] if self._call_wording else turns

    def _keeps_written_thoughts(self, form: ThoughtFormat) -> bool:
        """Whether it takes replies as they were written. SmolLM3 stops thinking if its earlier ones have no thought."""
        if form.history_field in self._source:
            return False
        with suppress(IngotError):
            return REPLY_MARK in self._render(exchange("U", form.written(REPLY_MARK, "A"), "V"), None)
        return False

    def _render_with_rewrites(self, messages: Sequence[Message], tools: Tools) -> str:
        """Render the conversation, with one more rewrite each time that the template refuses it or leaves text out."""
        rewrites: set[Rewrite] = set()
        turns = list(messages)
        while True:
            try:
                prompt = self._render(turns, tools)
            except IngotError as error:
                failure = error
                remedies = self._after_refusal(tools) if isinstance(error, _Refused) else [histories.join_runs]
            else:
                if not (missing := self._left_out(turns, tools)):
                    return prompt
                fault = f"The model's chat template leaves out a message of this conversation ({min(missing)!r:.100})."
                failure = IngotError(f"{fault} Send the conversation without it, or fix the template.")
                remedies = self._after_omission(missing, tools)
            for remedy in remedies:
                if (changed := histories.rewritten(messages, {*rewrites, remedy})) != turns:
                    rewrites.add(remedy)
                    turns = changed
                    break
            else:
                raise failure

    def _after_refusal(self, tools: Tools) -> Iterator[Rewrite]:
        """Yield what may help, mildest first. A refusal's words are the template's own, so short chats tell why."""
        yield histories.join_runs
        if not self._accepts([*system_messages("S"), *exchange("U")], tools):
            self._check_system_branch()
            yield histories.system_in_first_user_turn
        yield histories.later_system_as_user
        if "tool_calls" not in self._source:
            yield histories.tools_as_text
        if not (self._accepts(exchange("U", "A", "V")[1:], tools) and self._accepts(exchange("U") * 2, tools)):
            yield histories.alternate
        if not self._accepts(exchange("U", "", "V"), tools):
            yield histories.fill_empty_replies
        yield histories.one_call_a_turn
        yield histories.system_in_first_user_turn

    def _after_omission(self, missing: set[str], tools: Tools) -> Iterator[Rewrite]:
        """Yield what may bring these kinds of text into the prompt."""
        if "call" in missing and "tool_calls" in self._source:
            yield histories.one_call_a_turn
        if missing & {"call", "tool"}:
            yield histories.tools_as_text
        if "text with calls" in missing:
            yield histories.text_before_calls
        if "system" in missing:
            self._check_system_branch()
            yield histories.later_system_as_user
            if self._accepts([*system_messages("S"), *exchange("U")], tools):
                prompt = self._render([*system_messages(_TEXT_MARK), *exchange("U", REPLY_MARK, "V")], tools)
                if _TEXT_MARK in prompt.partition(REPLY_MARK)[2]:  # The template itself puts it in the last turn.
                    yield histories.system_in_last_user_turn
            yield histories.system_in_first_user_turn
        yield histories.join_runs
        yield histories.alternate

    def _left_out(self, messages: Sequence[Message], tools: Tools) -> set[str]:
        """Return the kinds of text that the prompt lacks. Marks stand in, as a template may trim or escape text."""
        turns, kinds = _marked(messages)
        try:
            found = set(re.findall(rf"{_TEXT_MARK}\d{{8}}", self._render(turns, tools)))
        except IngotError:  # The template parses a text or looks up a name, so marks cannot stand in.
            return set()
        return {kind for mark, kind in kinds.items() if mark not in found}

    def _accepts(self, messages: Sequence[Message], tools: Tools) -> bool:
        """Return whether the template renders all of this conversation as it is."""
        try:
            self._render(messages, tools)
        except IngotError:
            return False
        return not self._left_out(messages, tools)

    def _check_system_branch(self) -> None:
        """Refuse a template that prints an undefined name for a system message alone. Jinja prints nothing for it."""
        if self._is_system_branch_checked or "system" not in self._source:
            return
        strict = self._compile(_Unprintable)

        def error_of(messages: Sequence[Message]) -> Exception | None:
            try:
                strict.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
            except Exception as error:
                return None if isinstance(error, _Refused) else error
            return None

        probe = [*system_messages("S"), *exchange("U")]
        if not self._accepts(probe, None) and (error := error_of(probe)) and not error_of(probe[1:]):
            raise _broken(error)
        self._is_system_branch_checked = True

    def _compile(self, undefined: type[jinja2.Undefined]) -> jinja2.Template:
        extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, undefined=undefined
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda style: datetime.now().strftime(style)}
        try:
            return sandbox.from_string(self._source, names | self._special_tokens)
        except jinja2.TemplateError as error:
            raise _broken(error) from error

    def _render(self, messages: Sequence[Message], tools: Tools) -> str:
        try:
            return self._template.render(
                {"add_generation_prompt": True, **self._variables}, messages=messages, tools=tools
            )
        except _Refused:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            roles = {each["role"] for each in messages} - {"user", "assistant"}
            if any(role not in self._source for role in roles):  # It has no branch that could be at fault.
                raise _Refused(error) from error
            raise IngotError(f"The model's chat template failed on this conversation: {error}") from error
