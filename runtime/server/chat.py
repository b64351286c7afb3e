"""`/v1/chat/completions`."""

import secrets
from collections.abc import Sequence
from typing import Any

from runtime.reply import Reply
from runtime.sampling import Score
from runtime.server.answer import Answer, Json, OpenAiAnswer, OpenAiChoice
from runtime.server.call_parser import CallParser, Part
from runtime.server.errors import Refusal
from runtime.server.fields import ChatRequest
from runtime.server.grammar import Grammar, Vocabulary
from runtime.server.messages import NO_PARAMETERS, template_messages, template_tools
from runtime.server.model import ServedModel
from runtime.server.schemas import json_rule
from runtime.server.shapes import ChatChoice, ChatLogprobs, ReplyMessage, TokenLogprob, ToolCall, TopLogprob


def answer_chat(model: ServedModel, request: ChatRequest) -> Answer:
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

    def choice(index: int) -> _ChatChoice:
        reply = engine.reply(
            model.tenant,
            prompt,
            request.sampling(index, model.prompts.settings.sampling),
            max_tokens=model.most_tokens(request.max_completion_tokens or request.max_tokens),
            spelled=spelled,
            constraint=grammar.copy() if grammar else None,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            **request.reply_options(),
        )
        parser = CallParser(form, names, must_call) if form and names else None
        return _ChatChoice(index, reply, parser, vocabulary)

    return OpenAiAnswer(model, request, [choice(index) for index in range(request.choices)], is_chat=True)


def _grammar(model: ServedModel, request: ChatRequest, names: Sequence[str], must_call: bool) -> Grammar | None:
    content = _content_rule(request)
    if not (names or must_call or content):
        return None
    if request.ignore_eos or not model.prompts.settings.stop_tokens:
        raise Refusal("Tools and response_format need a stop token to end on. Leave them out, or ignore_eos.")
    if names or must_call:
        arguments = _argument_rules(request, names)
        lark = model.call_format.grammar(
            model.vocabulary, arguments, request.may_call_several, None if must_call else content
        )
    else:
        lark = f"start: {model.vocabulary.lead}content\ncontent: {content}"
    return Grammar.compile(lark, model.vocabulary)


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
            rules[function.name] = json_rule({**schema, "type": "object"}, f"{param}.parameters", bool(function.strict))
    if not names or set(names) - seen:
        raise Refusal("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    return rules


class _ChatChoice(OpenAiChoice):
    """It has logprobs if it is given a vocabulary to spell their tokens with."""

    def __init__(self, index: int, reply: Reply, parser: CallParser | None, vocabulary: Vocabulary | None) -> None:
        super().__init__(index, reply)
        self._parser, self._vocabulary = parser, vocabulary
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._logprobs: list[TokenLogprob] = []

    def first_parts(self) -> list[Json]:
        return [self._part({"role": "assistant", "content": ""})]

    def parts(self, piece: str) -> list[Json]:
        is_last = bool(self.reply.finish_reason)
        found = self._parser.push(piece, is_last) if self._parser else [Part("content", piece)]
        parts = [self._part(self._delta(each)) for each in found if each.text]
        if self._vocabulary and (entries := [_entry(each, self._vocabulary) for each in self._scores(piece)]):
            self._logprobs += entries
            parts = parts or [self._part({})]
            parts[0]["logprobs"] = _logprobs(entries)
        return [*parts, *[self._part({}, self._finish_reason)] * is_last]

    def whole(self) -> ChatChoice:
        content = "".join(self._content)
        message: ReplyMessage = {"role": "assistant", "content": content, "refusal": None}
        if self._calls:
            message["content"], message["tool_calls"] = content or None, self._calls
        logprobs = _logprobs(self._logprobs) if self._vocabulary else None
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


def _logprobs(entries: list[TokenLogprob]) -> ChatLogprobs:
    return {"content": entries, "refusal": None}
