"""The grammars that hold a model's answers to a JSON schema, or to calls of tools."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from runtime.constraints.call_formats import CALL_ENDS, CallFormat
from runtime.constraints.call_parser import CallParser
from runtime.constraints.grammar import Grammar, Rules, Vocabulary
from runtime.constraints.schemas import ANY_OBJECT, Schema, schema_rule
from runtime.constraints.tools import ToolChoice
from runtime.engine.prompts import Prompts
from runtime.format.manifest import Manifest
from runtime.scheduler.request import Prompt
from runtime.system.errors import BadRequest, IngotError
from runtime.text.thoughts import Phase


class AnswerFormat(NamedTuple):
    """What follows any thought: calls with these arguments, or content that keeps to a schema."""

    content: Schema | None = None
    calls: Mapping[str, Schema] = {}  # By the name of each tool that may be called.
    choice: ToolChoice = ToolChoice()


class Constraints(NamedTuple):
    """An `AnswerFormat`, compiled for one prompt. Several replies may use it."""

    form: AnswerFormat
    grammar: Grammar | None = None
    stop_tokens: Sequence[int] = ()  # Beside the model's own. The grammar may end with any of them.
    call_format: CallFormat | None = None  # If the answer may have calls,
    marks: Sequence[int] = ()  # and the special tokens in them.

    def reply_options(self) -> dict[str, Any]:
        """Return the options of `Engine.reply` for one more reply."""
        return dict(constraint=self.grammar and self.grammar.copy(), stop_tokens=self.stop_tokens, spelled=self.marks)

    def call_parser(self) -> CallParser | None:
        return CallParser(self.call_format, self.form.calls, self.form.choice.required) if self.call_format else None


class Grammars:
    """Compiles the constraints of one model or tenant."""

    def __init__(self, prompts: Prompts, name: str) -> None:
        self._prompts, self._name = prompts, name
        self._call_ends = prompts.tokens_in(" ".join(CALL_ENDS))
        self.call_format: CallFormat | None = None
        with suppress(IngotError):  # With no tokenizer or template, a model can still complete text or token ids.
            stop_spellings = map(prompts.need_tokenizer().id_to_token, prompts.settings.stop_tokens)
            self.call_format = CallFormat.of(prompts.template, list(filter(None, stop_spellings)))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        stop_tokens = dict.fromkeys([*self._prompts.settings.stop_tokens, *self._call_ends])
        return Vocabulary(self._prompts.need_tokenizer(), self._prompts.vocab_size, stop_tokens)

    def capabilities(self, manifest: Manifest) -> tuple[str, ...]:
        """Return what the model can do, in Ollama's words."""
        prompts = self._prompts
        able = {"completion": True, "tools": self.call_format, "thinking": prompts.thinks, "insert": prompts.infill}
        return ("embedding",) if manifest.pooling else tuple(name for name, can in able.items() if can)

    def need_call_format(self) -> CallFormat:
        if self.call_format:
            return self.call_format
        raise BadRequest(
            f"{self._name} does not support tools: its chat template does not write calls in a way that Ingot"
            " knows. Leave them out, or use a model such as Qwen 3, Llama 3.1, gpt-oss or Gemma 4.",
            "tools",
            code="unsupported_parameter",
        )

    def for_chat(self, prompt: Prompt, form: AnswerFormat, ignore_eos: bool) -> Constraints:
        if prompt.is_continued and prompt.phase is Phase.ANSWER:
            if form.content or form.choice.required:
                advice = "Leave one of them out."
                raise BadRequest(f"An answer that is continued cannot be held to a schema or a call. {advice}")
            if self._prompts.thoughts and self._prompts.thoughts.answer_headers:  # No call can follow an answer.
                form = AnswerFormat()
        return self.compile(prompt, form, ignore_eos)

    def compile(self, prompt: Prompt, form: AnswerFormat, ignore_eos: bool) -> Constraints:
        if not (form.content or form.calls):
            return Constraints(form)
        if ignore_eos or not self._prompts.settings.stop_tokens:
            raise BadRequest("Tools and schemas need a stop token to end on. Leave them out, or ignore_eos.")
        try:
            grammar = self._grammar(prompt, form)
        except BadRequest:  # The schemas may be too complex together. Enforce only the strict ones.
            if all(schema.is_strict for schema in form.calls.values()):
                raise
            loose = {name: schema if schema.is_strict else ANY_OBJECT for name, schema in form.calls.items()}
            grammar = self._grammar(prompt, form._replace(calls=loose))
        call_format = self.call_format if form.calls else None
        marks = self.vocabulary.special_tokens_in(call_format.marks) if call_format else []
        return Constraints(form, grammar, self._call_ends, call_format, marks)

    def _grammar(self, prompt: Prompt, form: AnswerFormat) -> Grammar:
        rules = Rules(self.vocabulary, follows_thought=self._prompts.may_think(prompt))
        otherwise = rules.add(schema_rule(form.content)) if form.content else ""
        if not form.calls:
            thoughts = self._prompts.thoughts_after(prompt)
            headers = thoughts.answer_headers if thoughts else ()
            return rules.compile(f"{rules.terms(headers[0]) if headers else rules.lead} {otherwise}")
        call_format, (_, required, parallel) = self.need_call_format(), form.choice
        arguments = {name: call_format.syntax.rule(rules, schema) for name, schema in form.calls.items()}
        return rules.compile(call_format.grammar(rules, arguments, parallel, None if required else otherwise))
