"""The routes that list tenants, ask them all, and change them while the server runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from runtime.format.delta_source import Offer
from runtime.format.manifest import Manifest
from runtime.server import shapes
from runtime.server.demo import MOST_NEW_TOKENS, DemoRequest, Turn
from runtime.server.errors import Refusal
from runtime.server.fields import MOST_CHOICES, MOST_MESSAGES
from runtime.server.response import STREAMED
from runtime.server.scopes import cache_scope
from runtime.server.service import Service
from runtime.system.errors import IngotError
from runtime.system.files import user_path


class TenantRequest(BaseModel):
    """As an entry of `supported_models.json`."""

    model_config = ConfigDict(extra="forbid", strict=True)
    path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1024)]
    conv_template: Annotated[str, Field(max_length=256)] | None = None
    system_prompt: str | None = None


def checked_folder(delta_dir: Path | None) -> Path | None:
    if delta_dir and not (delta_dir := user_path(delta_dir).resolve()).is_dir():
        raise IngotError(f"{delta_dir} is not a folder. Give --delta-dir the one that holds the deltas.")
    return delta_dir


def check_changeable(manifest: Manifest) -> None:
    if not manifest.tenants:
        raise IngotError("This build has no room for tenants. Export it with --tenants, or leave out --delta-dir.")


def tenant_routes(service: Service, find: Callable[[str], shapes.Model], delta_dir: Path | None) -> APIRouter:
    routes = APIRouter()

    def names() -> list[str]:
        return [each["id"] for each in service.cards()[1:]]

    def folder() -> Path:
        if not delta_dir:
            raise Refusal("This server's tenants are fixed. Start it with --delta-dir DIR to change them.", status=403)
        return delta_dir

    @routes.get("/models")
    async def list_tenants() -> list[str]:
        return names()

    @routes.post("/generate", response_class=Response, responses=STREAMED)
    async def generate(
        http: Request,
        messages: Annotated[list[Turn], Body(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)],
        max_new_tokens: Annotated[int, Query(ge=1, le=MOST_NEW_TOKENS)] = 16,
    ) -> Response:
        tenants = names()
        if not 0 < len(tenants) <= MOST_CHOICES:
            advice = "Ask each by name in /v1/chat/completions" if tenants else "Start it with --delta NAME=PATH"
            raise Refusal(f"This route asks 1 to {MOST_CHOICES} tenants, and the server has {len(tenants)}. {advice}.")
        return service.respond(DemoRequest(messages, max_new_tokens), tenants, cache_scope(http.headers))

    @routes.put("/v1/tenants/{name:path}")
    async def put_tenant(name: str, request: TenantRequest) -> shapes.Model:
        if not (path := Path(os.path.realpath(folder() / request.path))).is_relative_to(folder()):
            raise Refusal("The path leads out of --delta-dir. Put the delta in that folder.", "path", status=403)
        return await service.add_tenant(name, Offer(path, None, request.conv_template, request.system_prompt))

    @routes.delete("/v1/tenants/{name:path}")
    async def delete_tenant(name: str) -> shapes.Deleted:
        folder()
        await service.remove_tenant(find(name)["id"])
        return {"id": name, "object": "model", "deleted": True}

    return routes
