"""The routes that list tenants, ask them all, and change them while the server runs."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Body, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from runtime.server import heap, shapes
from runtime.server.demo import MOST_NEW_TOKENS, Turn, answer_all
from runtime.server.driver import Driver
from runtime.server.errors import Refusal
from runtime.server.fields import MOST_CHOICES, MOST_MESSAGES
from runtime.server.metrics import Metrics
from runtime.server.model import ServedModels
from runtime.server.response import STREAMED, AnswerResponse
from runtime.tenants.offer import Offer

_SWEEP_SECONDS = 0.5


class TenantRequest(BaseModel):
    """As an entry of `supported_models.json`."""

    model_config = ConfigDict(extra="forbid", strict=True)
    path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1024)]
    conv_template: Annotated[str, Field(max_length=256)] | None = None
    system_prompt: str | None = None


def tenant_routes(models: ServedModels, driver: Driver, metrics: Metrics, delta_dir: Path | None) -> APIRouter:
    routes, roster, changing = APIRouter(), models.engine.roster, asyncio.Lock()

    async def change(work: Callable[[], None]) -> None:
        async with changing:  # Changes that wait must not take up the threads that prepare replies.
            await asyncio.to_thread(work)
        heap.trim()

    async def sweep() -> None:
        while roster.leaving:
            await asyncio.sleep(_SWEEP_SECONDS)
            await change(roster.sweep)

    def folder() -> Path:
        if not delta_dir:
            raise Refusal("This server's tenants are fixed. Start it with --delta-dir DIR to change them.", status=403)
        return delta_dir

    @routes.get("/models")
    async def list_tenants() -> list[str]:
        return list(roster.named)

    @routes.post("/generate", response_class=Response, responses=STREAMED)
    async def generate(
        messages: Annotated[list[Turn], Body(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)],
        max_new_tokens: Annotated[int, Query(ge=1, le=MOST_NEW_TOKENS)] = 16,
    ) -> Response:
        tenants = list(roster.named.values())
        if not 0 < len(tenants) <= MOST_CHOICES:
            advice = "Ask each by name in /v1/chat/completions" if tenants else "Start it with --delta NAME=PATH"
            raise Refusal(f"This route asks 1 to {MOST_CHOICES} tenants, and the server has {len(tenants)}. {advice}.")
        return AnswerResponse(
            driver,
            metrics,
            tenants,
            len(tenants),
            partial(answer_all, models.engine, tenants, messages, max_new_tokens),
        )

    @routes.put("/v1/tenants/{name:path}")
    async def put_tenant(name: str, request: TenantRequest, afterwards: BackgroundTasks) -> shapes.Model:
        if not (path := Path(os.path.realpath(folder() / request.path))).is_relative_to(folder()):
            raise Refusal("The path leads out of --delta-dir. Put the delta in that folder.", "path", status=403)
        await change(partial(roster.add, {name: Offer(path, None, request.conv_template, request.system_prompt)}))
        afterwards.add_task(sweep)
        return models.find(name).card

    @routes.delete("/v1/tenants/{name:path}")
    async def delete_tenant(name: str, afterwards: BackgroundTasks) -> shapes.Deleted:
        folder()
        await change(partial(roster.remove, models.find(name).tenant.name))
        afterwards.add_task(sweep)
        return {"id": name, "object": "model", "deleted": True}

    return routes
