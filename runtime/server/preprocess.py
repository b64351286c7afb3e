"""Prepares requests for the engine: their chat templates, tokens and grammars. It runs on a worker thread."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import Tokenizer

from runtime.constraints.schemas import Schema, enforceable
from runtime.constraints.tools import argument_schemas
from runtime.engine.embeddings import Embedder
from runtime.engine.grammars import AnswerFormat
from runtime.scheduler.request import Prompt
from runtime.server.budget import Reservation
from runtime.server.chat_prompt import template_inputs, thinking_of
from runtime.server.choice import ChatChoice, Choice, CompletionChoice, EmbeddingChoice, choice_bytes, logprob_bytes
from runtime.server.errors import ApiError
from runtime.server.model import ServedModel
from runtime.server.protocol import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    Event,
    RequestGroup,
    SamplingRequest,
    Tokenized,
    TokenizeRequest,
)
from runtime.system.errors import BadRequest, IngotError

_TOKEN_ID_BYTES, _PIECE_BYTES = 48, 300  # In a list, and then in JSON.
_VECTOR_BYTES = 2000  # The objects of an input to embed.


def prepare(
    group: RequestGroup, models: Mapping[str, ServedModel], reservation: Reservation
) -> tuple[list[Choice], list[Event]]:
    """Return the requests' choices, not yet submitted, and the events that need no step. Any fault is raised here."""
    choices, events = list[Choice](), list[Event]()
    for request in group.requests:
        model = models[request.model]
        try:
            if isinstance(request, SamplingRequest) and model.engine.manifest.pooling:
                raise ApiError(f"{request.model} makes embeddings, and writes no text. Ask another model.", "model")
            match request:
                case ChatRequest():
                    choices += _prepare_chat(model, request, group.scope, reservation)
                case CompletionRequest():
                    choices += _prepare_completion(model, request, group.scope, reservation)
                case EmbeddingRequest():
                    choices += _prepare_embedding(model, request, group.scope, reservation)
                case TokenizeRequest():
                    events.append(_tokenize(model, request, reservation))
        except (ApiError, BadRequest) as error:
            raise ApiError.of(error) from None
        except IngotError as error:
            failure = ApiError.of(error)
            failure.model = request.model
            raise failure from None
    return choices, events


def _prepare_chat(model: ServedModel, request: ChatRequest, scope: str, reservation: Reservation) -> Iterator[Choice]:
    prompts, messages, tools = template_inputs(model, request, model.prompts)
    choice = request.tool_choice
    form = AnswerFormat(_response_schema(request), argument_schemas(request.tools, choice), choice)
    prompt = model.engine.chat_prompt(prompts, messages, tools, request.continue_final_message)
    constraints = model.grammars.for_chat(prompt, form, request.ignore_eos)
    grammar = constraints.grammar
    reservation.add(request.n * (choice_bytes(len(prompt.tokens)) + (2 * grammar.copy_bytes if grammar else 0)))
    options: dict[str, Any] = {"scope": scope, "thought_budget": thinking_of(model, request).max_tokens}
    if not request.skip_special_tokens:
        options["spelled"] = prompts.need_tokenizer().get_added_tokens_decoder()
    for number in range(request.n):
        reply = model.reply(request, number, prompt, **constraints.reply_options() | options)
        yield ChatChoice(model, request, reply, number == 0, constraints.call_parser())


def _response_schema(request: SamplingRequest) -> Schema | None:
    return enforceable(Schema(*request.response_schema)) if request.response_schema else None


def _prepare_completion(
    model: ServedModel, request: CompletionRequest, scope: str, reservation: Reservation
) -> Iterator[Choice]:
    if request.stop:
        model.prompts.need_tokenizer()
    ends: list[int] = []
    if not isinstance(request.prompt, str):
        tokens = model.prompts.checked(request.prompt)
        text = _decode(tokens, model.prompts.tokenizer) if request.echo or request.logprobs is not None else ""
    elif request.suffix:
        text, (tokens, ends) = request.prompt, model.prompts.fill_in_middle(request.prompt, request.suffix)
    else:
        text, tokens = request.prompt, model.prompts.text(request.prompt, add_special=True)
    prompt = Prompt(tokens, model.engine.limits.sinks(), is_continued=True)
    constraints = model.grammars.compile(prompt, AnswerFormat(_response_schema(request)), request.ignore_eos)
    grammar = constraints.grammar
    reservation.add(request.n * (choice_bytes(len(tokens)) + (grammar.copy_bytes if grammar else 0)))
    if request.echo:
        reservation.add(request.n * (sys.getsizeof(text) + len(tokens) * logprob_bytes(request.logprobs)))
    ends += constraints.stop_tokens
    options = dict(stop_tokens=ends, prompt_logprobs=request.echo and request.logprobs is not None)
    for number in range(request.n):
        reply = model.reply(request, number, prompt, scope=scope, constraint=grammar and grammar.copy(), **options)
        yield CompletionChoice(model, request, reply, number == 0, text, request.echo)


def _prepare_embedding(
    model: ServedModel, request: EmbeddingRequest, scope: str, reservation: Reservation
) -> Iterator[Choice]:
    embedder = Embedder(model.engine, model.tenant, request.dimensions)
    reservation.add(len(request.inputs) * (_VECTOR_BYTES + 4 * embedder.width))
    for each in request.inputs:
        pooling = embedder.request(each, scope, request.truncate)
        reservation.add(choice_bytes(pooling.prompt_length) - choice_bytes(0))
        yield EmbeddingChoice(pooling)


def _tokenize(model: ServedModel, request: TokenizeRequest, reservation: Reservation) -> Tokenized:
    """A text may be longer than the model's context, since that is what a client counts its tokens to learn."""
    prompts, given = model.prompts.unlimited, request.prompt
    tokenizer = prompts.need_tokenizer()
    if isinstance(given, list):
        return Tokenized(given, _decode(prompts.checked(given), tokenizer) if given else "")
    if isinstance(given, str):
        tokens = prompts.text(given, request.add_special_tokens) if given else []
    else:
        prompts, messages, tools = template_inputs(model, given, prompts)
        tokens = prompts.turn(messages, tools, given.continue_final_message).tokens
    reservation.add(len(tokens) * (_PIECE_BYTES if request.with_pieces else _TOKEN_ID_BYTES))
    return Tokenized(tokens, pieces=[*map(model.grammars.vocabulary.bytes_of, tokens)] if request.with_pieces else ())


def _decode(tokens: list[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else "".join(f"{each}," for each in tokens)
