"""The routes under `/api`."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from runtime.server.dialects.blocks import Json
from runtime.server.dialects.ollama import rendering, requests
from runtime.server.protocol import BaseRequest
from runtime.server.response import GeneratedResponse
from runtime.server.service import Service, find_model

_STREAMED: dict[int | str, dict[str, Any]] = {200: {"content": {rendering.NDJSON: {}}}}


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/api")

    def reply(body: requests.ReplyBody, request: BaseRequest) -> Response:
        renderer = rendering.OllamaRenderer(request, is_chat=isinstance(body, requests.OllamaChatBody))
        is_streamed = body.stream is not False and type(request) is not BaseRequest
        return GeneratedResponse(service, [request], renderer if is_streamed else renderer.render_whole)

    @router.post("/chat", responses=_STREAMED)
    async def chat(body: requests.OllamaChatBody) -> Response:
        return reply(body, requests.parse_chat(body, (await find_model(service, body.model)).name))

    @router.post("/generate", responses=_STREAMED)
    async def generate(body: requests.GenerateBody) -> Response:
        return reply(body, requests.parse_generate(body, (await find_model(service, body.model)).name))

    @router.post("/embed")
    async def embed(body: requests.EmbedBody) -> Response:
        request = requests.parse_embed(body, (await find_model(service, body.model)).name)
        return GeneratedResponse(service, [request], partial(rendering.render_embeddings, time.monotonic()))

    @router.post("/embeddings")
    async def embed_one(body: requests.OlderEmbedBody) -> Response:
        newer = requests.EmbedBody(input=body.prompt, **body.model_dump(exclude={"prompt", "options"}))
        request = requests.parse_embed(newer, (await find_model(service, body.model)).name)
        return GeneratedResponse(service, [request], rendering.render_one_embedding)

    @router.get("/tags")
    async def list_tags() -> Json:
        return {"models": [rendering.listed(card) for card in await service.model_cards()]}

    @router.get("/ps")
    async def list_running() -> Json:
        return {"models": [rendering.running(card) for card in await service.model_cards() if card.expires is not None]}

    @router.post("/show")
    async def show(body: requests.ShowBody) -> Json:
        return rendering.shown(await find_model(service, body.model or body.name))

    @router.get("/version")
    async def version() -> Json:
        return {"version": rendering.VERSION}

    return router
