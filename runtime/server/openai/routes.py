"""The routes under `/v1`: OpenAI's, and ours for changing the tenants, which answer with OpenAI's objects."""

import os
from collections.abc import Callable
from pathlib import Path

from fastapi import APIRouter, Response

from runtime.format.delta_source import DeltaSource
from runtime.server.errors import ApiError
from runtime.server.openai import responses
from runtime.server.openai.requests import ChatBody, CompletionBody, TenantBody, parse_chat, parse_completion
from runtime.server.response import STREAMED, GeneratedResponse
from runtime.server.service import ModelCard, Service


def routes(service: Service, find_model: Callable[[str], ModelCard], delta_dir: Path | None) -> APIRouter:
    router = APIRouter()

    def need_delta_dir() -> Path:
        if not delta_dir:
            raise ApiError("This server's tenants are fixed. Start it with --delta-dir DIR to change them.", status=403)
        return delta_dir

    @router.get("/v1/models")
    async def list_models() -> responses.ModelList:
        return {"object": "list", "data": [responses.model_object(card) for card in service.model_cards()]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> responses.ModelObject:
        return responses.model_object(find_model(name))

    @router.post("/v1/chat/completions", response_model=responses.ChatCompletion, responses=STREAMED)
    async def chat(body: ChatBody) -> Response:
        request, renderer = parse_chat(body, find_model(body.model).name), responses.ChatRenderer(body)
        return GeneratedResponse(service, [request], renderer if body.stream else renderer.render_whole)

    @router.post("/v1/completions", response_model=responses.Completion, responses=STREAMED)
    async def complete(body: CompletionBody) -> Response:
        requests, renderer = parse_completion(body, find_model(body.model).name), responses.CompletionRenderer(body)
        return GeneratedResponse(service, requests, renderer if body.stream else renderer.render_whole)

    @router.put("/v1/tenants/{name:path}")
    async def put_tenant(name: str, body: TenantBody) -> responses.ModelObject:
        folder = need_delta_dir()
        path = Path(os.path.realpath(folder / body.path))
        if not path.is_relative_to(folder):
            raise ApiError("The path leads out of --delta-dir. Put the delta in that folder.", "path", status=403)
        source = DeltaSource(path, None, body.conv_template, body.system_prompt)
        return responses.model_object(await service.add_tenant(name, source))

    @router.delete("/v1/tenants/{name:path}")
    async def delete_tenant(name: str) -> responses.Deleted:
        need_delta_dir()
        await service.remove_tenant(find_model(name).name)
        return {"id": name, "object": "model", "deleted": True}

    return router
