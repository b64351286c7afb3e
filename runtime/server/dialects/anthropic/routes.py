"""The routes under `/v1/messages`."""

from fastapi import APIRouter, Response

from runtime.server.dialects.anthropic.rendering import MessageRenderer, render_count
from runtime.server.dialects.anthropic.requests import MessagesBody, parse_messages
from runtime.server.protocol import TokenizeRequest
from runtime.server.response import STREAMED, GeneratedResponse
from runtime.server.service import Service, find_model


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages", responses=STREAMED)
    async def create_message(body: MessagesBody) -> Response:
        request, renderer = parse_messages(body, (await find_model(service, body.model)).name), MessageRenderer()
        return GeneratedResponse(service, [request], renderer if body.stream else renderer.render_whole)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesBody) -> Response:
        chat = parse_messages(body, (await find_model(service, body.model)).name)
        return GeneratedResponse(service, [TokenizeRequest(model=chat.model, prompt=chat)], render_count)

    return router
