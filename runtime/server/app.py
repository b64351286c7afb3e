"""The routes, and their OpenAPI document."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from runtime.server import shapes
from runtime.server.answer import Answer
from runtime.server.chat import answer_chat
from runtime.server.completions import answer_completion
from runtime.server.driver import Driver
from runtime.server.errors import Refusal
from runtime.server.fields import ChatRequest, CompletionRequest
from runtime.server.guard import LOCAL_ORIGINS, Guard
from runtime.server.metrics import Metrics
from runtime.server.model import ServedModels
from runtime.server.response import STREAMED, AnswerResponse
from runtime.server.tenants import tenant_routes

_ERRORS: dict[int | str, dict[str, Any]] = {each: {"model": shapes.ErrorBody} for each in ("4XX", "5XX")}
_USUAL_BODY = 'a JSON object, such as {"model": "...", "messages": [...]}'
_BODIES = {
    "/generate": 'a JSON array of messages, such as [{"role": "user", "content": "Hi"}]',
    "/v1/tenants/{name:path}": 'a JSON object, such as {"path": "coder.delta"}',
}


def make_app(
    models: ServedModels, driver: Driver, metrics: Metrics, api_key: str | None, delta_dir: Path | None
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with driver.running():
            yield

    # The pages of documentation would load their scripts from another site.
    app = FastAPI(
        title="Ingot", version=version("ingot-llm"), lifespan=lifespan, responses=_ERRORS, docs_url=None, redoc_url=None
    )
    app.add_middleware(Guard, api_key=api_key, metrics=metrics)
    origins = ".*" if api_key else LOCAL_ORIGINS
    app.add_middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    def respond(request: ChatRequest | CompletionRequest, answer: Callable[..., Answer]) -> Response:
        model = models.find(request.model)
        return AnswerResponse(driver, metrics, [model.tenant], request.choices, partial(answer, model, request))

    @app.get("/health")
    async def health() -> shapes.Health:
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> shapes.ModelList:
        return {"object": "list", "data": [each.card for each in models.all()]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> shapes.Model:
        return models.find(name).card

    @app.post("/v1/chat/completions", response_model=shapes.ChatCompletion, responses=STREAMED)
    async def chat(request: ChatRequest) -> Response:
        return respond(request, answer_chat)

    @app.post("/v1/completions", response_model=shapes.Completion, responses=STREAMED)
    async def complete(request: CompletionRequest) -> Response:
        return respond(request, answer_completion)

    app.include_router(tenant_routes(models, driver, metrics, delta_dir))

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
            field["enum"] = [each.name for each in models.all()]
        return document

    app.openapi = with_names  # type: ignore[method-assign]
    return app
