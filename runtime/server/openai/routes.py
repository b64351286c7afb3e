"""The routes under `/v1`: OpenAI's, and ours for changing the tenants, which answer in its shapes."""

import os
from collections.abc import Callable
from pathlib import Path

from fastapi import APIRouter, Response

from runtime.format.delta_source import Offer
from runtime.server.errors import ApiError
from runtime.server.openai import shapes
from runtime.server.openai.fields import ChatBody, CompletionBody, TenantBody
from runtime.server.openai.parsing import parse_chat, parse_completion
from runtime.server.openai.rendering import ChatRenderer, CompletionRenderer, OpenAiRenderer, model_object
from runtime.server.response import STREAMED, Requests, StreamedResponse, WholeResponse
from runtime.server.service import ModelCard, Service

BODIES_WITH_MODEL = (ChatBody, CompletionBody)


def routes(service: Service, find_model: Callable[[str], ModelCard], delta_dir: Path | None) -> APIRouter:
    router = APIRouter()

    def respond(requests: Requests, renderer: OpenAiRenderer, stream: bool | None) -> Response:
        if stream:
            return StreamedResponse(service, requests, renderer)
        return WholeResponse(service, requests, renderer.render_whole)

    def need_delta_dir() -> Path:
        if not delta_dir:
            raise ApiError("This server's tenants are fixed. Start it with --delta-dir DIR to change them.", status=403)
        return delta_dir

    @router.get("/v1/models")
    async def list_models() -> shapes.ModelList:
        return {"object": "list", "data": [model_object(card) for card in service.model_cards()]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> shapes.ModelObject:
        return model_object(find_model(name))

    @router.post("/v1/chat/completions", response_model=shapes.ChatCompletion, responses=STREAMED)
    async def chat(body: ChatBody) -> Response:
        return respond([parse_chat(body, find_model(body.model).name)], ChatRenderer(body), body.stream)

    @router.post("/v1/completions", response_model=shapes.Completion, responses=STREAMED)
    async def complete(body: CompletionBody) -> Response:
        return respond(parse_completion(body, find_model(body.model).name), CompletionRenderer(body), body.stream)

    @router.put("/v1/tenants/{name:path}")
    async def put_tenant(name: str, body: TenantBody) -> shapes.ModelObject:
        folder = need_delta_dir()
        path = Path(os.path.realpath(folder / body.path))
        if not path.is_relative_to(folder):
            raise ApiError("The path leads out of --delta-dir. Put the delta in that folder.", "path", status=403)
        return model_object(await service.add_tenant(name, Offer(path, None, body.conv_template, body.system_prompt)))

    @router.delete("/v1/tenants/{name:path}")
    async def delete_tenant(name: str) -> shapes.Deleted:
        need_delta_dir()
        await service.remove_tenant(find_model(name).name)
        return {"id": name, "object": "model", "deleted": True}

    return router
