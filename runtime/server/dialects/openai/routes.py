"""The routes under `/v1`: OpenAI's, and ours for changing the tenants, which answer with OpenAI's objects."""

import os
from functools import partial
from pathlib import Path

from fastapi import APIRouter, Response

from runtime.format.delta_source import DeltaSource
from runtime.server.dialects.openai import rendering
from runtime.server.dialects.openai.embeddings import EmbeddingBody, parse_embedding, render_embeddings
from runtime.server.dialects.openai.requests import ChatBody, CompletionBody, TenantBody, parse_chat, parse_completion
from runtime.server.errors import ApiError
from runtime.server.response import STREAMED, GeneratedResponse
from runtime.server.service import Service, find_model


def routes(service: Service, delta_dir: Path | None) -> APIRouter:
    router = APIRouter()

    def need_delta_dir() -> Path:
        if not delta_dir:
            raise ApiError("This server's tenants are fixed. Start it with --delta-dir DIR to change them.", status=403)
        return delta_dir

    @router.get("/v1/models")
    async def list_models() -> rendering.ModelList:
        return {"object": "list", "data": [rendering.model_object(card) for card in await service.model_cards()]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> rendering.ModelObject:
        return rendering.model_object(await find_model(service, name))

    @router.post("/v1/chat/completions", response_model=rendering.ChatCompletion, responses=STREAMED)
    async def chat(body: ChatBody) -> Response:
        card = await find_model(service, body.model)
        request, renderer = parse_chat(body, card.name), rendering.ChatRenderer(body)
        return GeneratedResponse(service, [request], renderer if body.stream else renderer.render_whole)

    @router.post("/v1/completions", response_model=rendering.Completion, responses=STREAMED)
    async def complete(body: CompletionBody) -> Response:
        card = await find_model(service, body.model)
        requests, renderer = parse_completion(body, card.name), rendering.CompletionRenderer(body)
        return GeneratedResponse(service, requests, renderer if body.stream else renderer.render_whole)

    @router.post("/v1/embeddings")
    async def embed(body: EmbeddingBody) -> Response:
        request = parse_embedding(body, (await find_model(service, body.model)).name)
        return GeneratedResponse(service, [request], partial(render_embeddings, body))

    @router.put("/v1/tenants/{name:path}")
    async def put_tenant(name: str, body: TenantBody) -> rendering.ModelObject:
        folder = need_delta_dir()
        path = Path(os.path.realpath(folder / body.path))
        if not path.is_relative_to(folder):
            raise ApiError("The path leads out of --delta-dir. Put the delta in that folder.", "path", status=403)
        source = DeltaSource(path, None, body.conv_template, body.system_prompt)
        return rendering.model_object(await service.add_tenant(name, source))

    @router.delete("/v1/tenants/{name:path}")
    async def delete_tenant(name: str) -> rendering.Deleted:
        need_delta_dir()
        await service.remove_tenant((await find_model(service, name)).name)
        return {"id": name, "object": "model", "deleted": True}

    return router
