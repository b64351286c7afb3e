"""Renders a conversation with the model's chat template, in a sandbox that is set up as transformers' is."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runtime.errors import IngotError
from runtime.manifest import TextSettings

Message = Mapping[str, Any]  # A role and a content, and for tools whatever else transformers' templates read.
Tools = Sequence[Mapping[str, Any]] | None
REPLY_MARK = "Qz7Xj"  # Stands for a reply, to find where a template puts one.


def opening(system_prompt: str | None) -> list[Message]:
    return [] if system_prompt is None else [{"role": "system", "content": system_prompt}]


def exchange(*texts: str) -> list[Message]:
    """Messages by the user and the assistant in turn."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter would escape HTML.


def _check(messages: Sequence[Message]) -> None:
    for message in messages:
        fields = [message.get(name) for name in ("role", "content")] if isinstance(message, Mapping) else [None]
        if not all(isinstance(field, str) for field in fields):
            raise IngotError('Give each message as {"role": "user", "content": "text"}.')
    if not messages or not (messages[-1]["content"].strip() or messages[-1]["role"] == "tool"):
        raise IngotError("The prompt is empty. Write a message for the model to answer.")


def _joined(first: Message, second: Message) -> Message:
    return {**second, "content": f"{first['content']}\n\n{second['content']}"}


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """With each run of one role as one message. Tool calls and their results stay apart."""
    turns = [messages[0]]
    for message in messages[1:]:
        if message["role"] == turns[-1]["role"] != "tool" and "tool_calls" not in turns[-1]:
            message = _joined(turns.pop(), message)
        turns.append(message)
    return turns


class ChatTemplate:
    def __init__(self, settings: TextSettings) -> None:
        if not settings.chat_template:
            raise IngotError("This model has no chat template. Use an instruct model, or `ingot generate --raw`.")
        extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda style: datetime.now().strftime(style)}
        try:
            self._template = sandbox.from_string(settings.chat_template, names | settings.special_tokens)
        except jinja2.TemplateError as error:
            raise IngotError(
                f"The chat template is broken ({error}). Fix it, or use `ingot generate --raw`."
            ) from error
        self._system_prompt = settings.system_prompt

    def render(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """The prompt for the assistant's next turn, special tokens included."""
        _check(messages)
        if messages[0]["role"] != "system":
            messages = [*opening(self._system_prompt or None), *messages]
        elif not messages[0]["content"]:  # Some templates put a prompt of their own in place of a missing one.
            return min(self._fitted(messages, tools), self._fitted(messages[1:], tools), key=len)
        return self._fitted(messages, tools)

    def before_question(self) -> str:
        """A chat's text up to the user's first word."""
        return self.render(exchange(REPLY_MARK)).partition(REPLY_MARK)[0]

    def render_turns(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Without the model's system prompt, which some templates would move to the last turn."""
        _check(messages)
        return self._render(messages, tools)

    def _fitted(self, messages: Sequence[Message], tools: Tools) -> str:
        """Some templates want roles to alternate. Some, such as Mistral's first, have no system role either."""
        try:
            return self._render(messages, tools)
        except IngotError:
            if len(turns := _alternating(messages)) == len(messages):
                if [message["role"] for message in messages[:2]] != ["system", "user"]:
                    raise
                turns = [_joined(*messages[:2]), *messages[2:]]
        return self._fitted(turns, tools)

    def _render(self, messages: Sequence[Message], tools: Tools) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=tools, documents=None)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise IngotError(f"The model's chat template refused this conversation: {error}") from error
