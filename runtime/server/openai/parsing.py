"""Turns OpenAI's request bodies into the server's own requests."""

from typing import Any

from runtime.scheduler.sampling import Sampling
from runtime.server.errors import ApiError
from runtime.server.openai.fields import ChatBody, CommonBody, CompletionBody, MessageParam
from runtime.server.protocol import (
    ChatMessage,
    ChatRequest,
    CompletionRequest,
    ResponseSchema,
    Tool,
    ToolCall,
    ToolChoice,
)

_DEFAULT_MAX_TOKENS = 16  # Of a completion, as in OpenAI's API.
_SCOPE_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


def parse_chat(body: ChatBody, model: str) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    functions = [tool.function for tool in body.tools or ()]
    return ChatRequest(
        model=model,
        messages=[_message(message, f"messages[{number}]") for number, message in enumerate(body.messages)],
        tools=[
            Tool(each.name, each.description, each.parameters, bool(each.strict), f"tools[{number}].function")
            for number, each in enumerate(functions)
        ],
        tool_choice=_tool_choice(body),
        response_schema=_response_schema(body),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        **_common_fields(body),
    )


def parse_completion(body: CompletionBody, model: str) -> list[CompletionRequest]:
    """Return one request for each prompt."""
    if (body.best_of or 1) > (body.n or 1):
        raise ApiError("Ingot does not support best_of above n. Raise n, and pick by logprobs.", "best_of")
    prompts: Any = [body.prompt] if isinstance(body.prompt, str) or isinstance(body.prompt[0], int) else body.prompt
    max_tokens = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    fields = _common_fields(body)
    fields.update(max_tokens=max_tokens, logprobs=body.logprobs, echo=bool(body.echo))
    return [CompletionRequest(model=model, prompt=prompt, **fields) for prompt in prompts]


def _common_fields(body: CommonBody) -> dict[str, Any]:
    sampling = Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k and max(body.top_k, 0),
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty or body.repeat_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        seed=body.seed and body.seed % 2**64,
    )
    salt = {name: getattr(body, name) for name in _SCOPE_FIELDS if getattr(body, name) is not None}
    return dict(
        sampling=sampling,
        stop=body.stop or (),
        ignore_eos=bool(body.ignore_eos),
        logit_bias={int(token): bias for token, bias in (body.logit_bias or {}).items()},
        n=body.n or 1,
        cache_salt=salt or None,
        cache_prompt=body.cache_prompt is not False,
    )


def _message(message: MessageParam, param: str) -> ChatMessage:
    role = "system" if message.role == "developer" else message.role
    content = message.content
    if content is None and role != "assistant":
        raise ApiError(f"{param} has no content. Give it some text.", f"{param}.content")
    if message.tool_calls and role != "assistant":
        raise ApiError(f"{param} is not the assistant's, so it cannot have tool_calls.", f"{param}.tool_calls")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or message.refusal or ""
    calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return ChatMessage(role, text, message.name, message.reasoning_content, calls, message.tool_call_id)


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls is not False
    if choice == "none":
        return ToolChoice()
    if choice is None or isinstance(choice, str):
        return ToolChoice([tool.function.name for tool in body.tools or ()], choice == "required", parallel)
    if choice.type == "function":
        return ToolChoice([choice.function.name], required=True, parallel=False)
    allowed = choice.allowed_tools
    return ToolChoice([tool.function.name for tool in allowed.tools], allowed.mode == "required", parallel)


def _response_schema(body: ChatBody) -> ResponseSchema | None:
    wanted = body.response_format
    if wanted and (wanted.type == "json_schema") != bool(wanted.json_schema):
        message = 'response_format needs json_schema with the type "json_schema", and only then.'
        raise ApiError(message, "response_format")
    if not wanted or wanted.type == "text":
        return None
    schema = wanted.json_schema.definition if wanted.json_schema else None
    return ResponseSchema({"type": "object"} if schema is None else schema, "response_format.json_schema.schema")
