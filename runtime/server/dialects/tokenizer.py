"""`/tokenize` and `/detokenize`, which take both llama-server's fields and vLLM's."""

from typing import Any, Literal

from fastapi import APIRouter, Response

from runtime.server.dialects.blocks import tokenized
from runtime.server.dialects.fields import Count, Items, ModelBody
from runtime.server.dialects.openai.requests import ChatFields, Messages, chat_fields
from runtime.server.errors import ApiError
from runtime.server.protocol import ChatRequest, Event, TokenizeRequest
from runtime.server.response import GeneratedResponse
from runtime.server.service import ModelCard, Service, find_model


class TokenizeBody(ModelBody, ChatFields):
    messages: Messages | None = None
    content: str | None = None  # llama-server's name. By default it gets no special tokens,
    prompt: str | None = None  # and vLLM's does.
    add_special: bool | None = None
    add_special_tokens: bool | None = None
    parse_special: Literal[True] | None = None
    with_pieces: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: Items[Count]


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        card = await find_model(service, body.model)
        return GeneratedResponse(service, [parse(body, card.name)], lambda events: render_tokens(card, events))

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        request = TokenizeRequest(model=(await find_model(service, body.model)).name, prompt=body.tokens)
        return GeneratedResponse(service, [request], render_text)

    return router


def parse(body: TokenizeBody, model: str) -> TokenizeRequest:
    chat = ChatRequest(model=model, **chat_fields(body, body.messages)) if body.messages else None
    if len(given := [each for each in (body.content, body.prompt, chat) if each is not None]) != 1:
        raise ApiError("Give just one of content, prompt and messages.")
    choices = body.add_special, body.add_special_tokens, body.prompt is not None
    add_special = next(each for each in choices if each is not None)
    return TokenizeRequest(
        model=model, prompt=given[0], add_special_tokens=add_special, with_pieces=bool(body.with_pieces)
    )


def render_tokens(card: ModelCard, events: list[Event]) -> dict[str, Any]:
    result = tokenized(events)
    pieces = ({"id": token, "piece": _piece(data)} for token, data in zip(result.tokens, result.pieces, strict=True))
    tokens = pieces if result.pieces else result.tokens
    return {"tokens": tokens, "count": len(result.tokens), "max_model_len": card.max_model_len}


def render_text(events: list[Event]) -> dict[str, Any]:
    result = tokenized(events)
    return {"content": result.text, "prompt": result.text}


def _piece(data: bytes) -> str | list[int]:
    """Return a token's text, or its bytes if those are only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
