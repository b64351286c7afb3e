"""The routes, and their OpenAPI document."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from runtime.server import shapes
from runtime.server.errors import Refusal
from runtime.server.fields import ChatRequest, CompletionRequest
from runtime.server.guard import LOCAL_ORIGINS, Guard
from runtime.server.metrics import as_text
from runtime.server.model import no_such_model
from runtime.server.response import STREAMED
from runtime.server.scopes import cache_scope
from runtime.server.service import Service
from runtime.server.tenants import tenant_routes

_ERRORS: dict[int | str, dict[str, Any]] = {each: {"model": shapes.ErrorBody} for each in ("4XX", "5XX")}
_USUAL_BODY = 'a JSON object, such as {"model": "...", "messages": [...]}'
_BODIES = {
    "/generate": 'a JSON array of messages, such as [{"role": "user", "content": "Hi"}]',
    "/v1/tenants/{name:path}": 'a JSON object, such as {"path": "coder.delta"}',
}


def make_app(service: Service, typed_name: str, api_key: str | None, delta_dir: Path | None, host: str = "") -> FastAPI:
    """The base also answers to `typed_name`, which it was started by. `host` is the name that it listens on."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.running():
            yield

    # The pages of documentation would load their scripts from another site.
    app = FastAPI(
        title="Ingot", version=version("ingot-llm"), lifespan=lifespan, responses=_ERRORS, docs_url=None, redoc_url=None
    )
    app.add_middleware(Guard, api_key=api_key, host=host, traffic=service.traffic, budget=service.budget)
    origins = ".*" if api_key else LOCAL_ORIGINS
    app.add_middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    def find(name: str) -> shapes.Model:
        cards = service.cards()
        named = {each["id"]: each for each in cards}
        if card := ({typed_name: cards[0]} | named).get(name):
            return card
        raise no_such_model(name, named)

    @app.get("/health")
    async def health() -> shapes.Health:
        await service.check_health()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def report() -> Response:
        families = [*service.traffic.registry.collect(), *await service.metrics()]
        return Response(as_text(families), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> shapes.ModelList:
        return {"object": "list", "data": service.cards()}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> shapes.Model:
        return find(name)

    @app.post("/v1/chat/completions", response_model=shapes.ChatCompletion, responses=STREAMED)
    async def chat(request: ChatRequest, http: Request) -> Response:
        return service.respond(request, [find(request.model)["id"]], cache_scope(http.headers, request))

    @app.post("/v1/completions", response_model=shapes.Completion, responses=STREAMED)
    async def complete(request: CompletionRequest, http: Request) -> Response:
        return service.respond(request, [find(request.model)["id"]], cache_scope(http.headers, request))

    app.include_router(tenant_routes(service, find, delta_dir))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        error.__traceback__ = None  # As in `Refusal.of`.
        return Refusal.of_invalid(error.errors(), _BODIES.get(request.scope["route"].path, _USUAL_BODY)).response()

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        advice = "Ingot serves GET /v1/models, POST /v1/chat/completions and POST /v1/completions."
        # Starlette's own header has the methods of only the first route with this path.
        methods = document["paths"].get(getattr(request.scope.get("route"), "path_format", None))
        headers = {"Allow": ", ".join(methods).upper()} if methods and error.status_code == 405 else error.headers
        return Refusal(f"{error.detail}. {advice}", status=error.status_code).response(headers)

    document = app.openapi()

    def with_names() -> dict[str, Any]:
        for request in (ChatRequest, CompletionRequest):
            field = document["components"]["schemas"][request.__name__]["properties"]["model"]
            field["enum"] = [each["id"] for each in service.cards()]
        return document

    app.openapi = with_names  # type: ignore[method-assign]
    return app
