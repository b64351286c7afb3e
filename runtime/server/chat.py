"""`/v1/chat/completions`."""

import secrets
from collections.abc import Sequence
from typing import Any

from runtime.engine.reply import Reply
from runtime.scheduler.logprobs import Score, ScoreList
from runtime.server.answer import Answer, Json, OpenAiAnswer, OpenAiChoice, choice_bytes
from runtime.server.budget import Hold
from runtime.server.call_parser import CallParser, Part
from runtime.server.errors import Refusal
from runtime.server.fields import ChatRequest
from runtime.server.grammar import Grammar, Vocabulary
from runtime.server.messages import NO_PARAMETERS, template_messages, template_tools
from runtime.server.model import ServedModel
from runtime.server.schemas import ANY_OBJECT, json_rule, loose_rule
from runtime.server.shapes import ReplyMessage, TokenLogprob, ToolCall, TopLogprob


def answer_chat(model: ServedModel, request: ChatRequest, scope: str, hold: Hold) -> Answer:
    """Refuses whatever can be refused before any work."""
    if request.top_logprobs and not request.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
    engine, messages, (names, must_call) = model.engine, template_messages(request.messages), request.callable_tools()
    # Without a format, the template would drop earlier calls without a word.
    form = model.call_format if names or any("tool_calls" in each for each in messages) else None
    grammar = _grammar(model, request, names, must_call)
    prompt = engine.chat_prompt(
        model.tenant, messages, template_tools(request.tools) if names and request.tools else None
    )
    spelled = form.named_tokens(model.vocabulary) if form and names else []
    vocabulary = model.vocabulary if request.logprobs else None
    options = request.reply_options()
    hold.add(request.choices * (choice_bytes(len(prompt.tokens)) + (grammar.copy_bytes if grammar else 0)))

    def choice(index: int) -> _ChatChoice:
        reply = engine.reply(
            model.tenant,
            prompt,
            request.sampling(index, model.prompts.settings.sampling),
            max_tokens=model.most_tokens(request.max_completion_tokens or request.max_tokens),
            spelled=spelled,
            constraint=grammar.copy() if grammar else None,
            logprobs=request.top_count,
            scope=scope,
            **options,
        )
        parser = CallParser(form, names, must_call) if form and names else None
        return _ChatChoice(index, reply, bool(request.stream), parser, vocabulary)

    return OpenAiAnswer(model, request, [choice(index) for index in range(request.choices)], is_chat=True)


def _grammar(model: ServedModel, request: ChatRequest, names: Sequence[str], must_call: bool) -> Grammar | None:
    content = _content_rule(request)
    if not (names or must_call or content):
        return None
    if request.ignore_eos or not model.prompts.settings.stop_tokens:
        raise Refusal("Tools and response_format need a stop token to end on. Leave them out, or ignore_eos.")
    if names or must_call:
        return _tools_grammar(model, request, names, None if must_call else content)
    return Grammar.compile(f"start: {model.vocabulary.lead}content\ncontent: {content}", model.vocabulary)


def _tools_grammar(model: ServedModel, request: ChatRequest, names: Sequence[str], otherwise: str | None) -> Grammar:
    """Schemas that are too much together hold only the strict tools. The others then take any object."""

    def compiled(rules: dict[str, str]) -> Grammar:
        lark = model.call_format.grammar(model.vocabulary, rules, request.may_call_several, otherwise)
        return Grammar.compile(lark, model.vocabulary)

    rules = _argument_rules(request, names)
    try:
        return compiled(rules)
    except Refusal:
        strict = {each.function.name for each in request.tools or () if each.function.strict}
        return compiled({name: rule if name in strict else ANY_OBJECT for name, rule in rules.items()})


def _content_rule(request: ChatRequest) -> str:
    """Empty for any text."""
    if not (wanted := request.response_format):
        return ""
    if (wanted.type == "json_schema") != bool(wanted.json_schema):
        raise Refusal(
            'response_format needs json_schema with the type "json_schema", and only then.', "response_format"
        )
    schema = wanted.json_schema.definition if wanted.json_schema else None
    if wanted.type == "text":
        return ""
    return json_rule({"type": "object"} if schema is None else schema, "response_format.json_schema.schema")


def _argument_rules(request: ChatRequest, names: Sequence[str]) -> dict[str, str]:
    rules, seen = {}, set()
    for number, function in enumerate(each.function for each in request.tools or ()):
        param = f"tools[{number}].function"
        if function.name in seen:
            raise Refusal(f"Two tools are named {function.name}. Rename one.", f"{param}.name")
        seen.add(function.name)
        schema: Json = function.parameters or NO_PARAMETERS | {"additionalProperties": False}
        if schema.get("type", "object") != "object":
            raise Refusal(f'{param}.parameters must have the type "object".', f"{param}.parameters")
        if function.name in names:
            schema = {**schema, "type": "object"}
            rules[function.name] = json_rule(schema, f"{param}.parameters") if function.strict else loose_rule(schema)
    if not names or set(names) - seen:
        raise Refusal("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    return rules


class _ChatChoice(OpenAiChoice):
    """It has logprobs if it is given a vocabulary to spell their tokens with."""

    def __init__(
        self, index: int, reply: Reply, is_streamed: bool, parser: CallParser | None, vocabulary: Vocabulary | None
    ) -> None:
        super().__init__(index, reply, is_streamed)
        self._parser, self._vocabulary = parser, vocabulary
        self._content: list[str] = []
        self._calls: list[ToolCall] = []

    def first_parts(self) -> list[Json]:
        return [self._part({"role": "assistant", "content": ""})]

    def parts(self, piece: str) -> list[Json]:
        is_last = bool(self.reply.finish_reason)
        found = self._parser.push(piece, is_last) if self._parser else [Part("content", piece)]
        parts = [self._part(self._delta(each)) for each in found if each.text]
        if self._vocabulary and (scores := self._scores(piece)):
            parts = parts or [self._part({})]
            parts[0]["logprobs"] = _logprobs(scores, self._vocabulary)
        return [*parts, *[self._part({}, self._finish_reason)] * is_last]

    def whole(self) -> Json:
        content = "".join(self._content)
        message: ReplyMessage = {"role": "assistant", "content": content, "refusal": None}
        if self._calls:
            message["content"], message["tool_calls"] = content or None, self._calls
        logprobs = _logprobs(self._all_scores, self._vocabulary) if self._vocabulary else None
        return {"index": self.index, "message": message, "logprobs": logprobs, "finish_reason": self._finish_reason}

    @property
    def _finish_reason(self) -> str | None:
        """Calls that a stop string or the limit has cut off are not ready to be made."""
        is_complete = self._calls and self.reply.token_ids[-1] in self.reply.request.stop_tokens
        return "tool_calls" if is_complete else self.reply.finish_reason

    def _delta(self, part: Part) -> Json:
        if part.kind == "content":
            self._content.append(part.text)
            return {"content": part.text}
        if part.kind == "arguments":
            self._calls[-1]["function"]["arguments"] += part.text
            return {"tool_calls": [{"index": len(self._calls) - 1, "function": {"arguments": part.text}}]}
        call: ToolCall = {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": part.text, "arguments": ""},
        }
        self._calls.append(call)
        return {"tool_calls": [{"index": len(self._calls) - 1, **call, "function": dict(call["function"])}]}

    def _part(self, delta: Json, finish_reason: str | None = None) -> dict[str, Any]:
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def _entry(score: Score, vocabulary: Vocabulary) -> TokenLogprob:
    def described(token: int, logprob: float) -> TopLogprob:
        return {"token": vocabulary.spelling(token), "logprob": logprob, "bytes": list(vocabulary.bytes_of(token))}

    return {**described(score.token, score.logprob), "top_logprobs": [described(*each) for each in score.likeliest]}


def _logprobs(scores: ScoreList, vocabulary: Vocabulary) -> Json:
    return {"content": (_entry(each, vocabulary) for each in scores), "refusal": None}
