"""Mounts each dialect's routes, beside those for health and metrics. No other module imports a dialect."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Scope
from typing_extensions import TypedDict

from runtime.server import bitdelta
from runtime.server.errors import ApiError
from runtime.server.guard import LOCAL_ORIGINS, Guard
from runtime.server.metrics import HttpMetrics
from runtime.server.openai import requests, responses, routes
from runtime.server.service import ModelCard, Service, model_not_found

_ERROR_BODIES = {"/generate": bitdelta.error_body}  # By path. Any other gets OpenAI's.
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_DEFAULT_BODY = 'a JSON object, such as {"model": "...", "messages": [...]}'
_BODIES = {
    "/generate": 'a JSON array of messages, such as [{"role": "user", "content": "Hi"}]',
    "/v1/tenants/{name:path}": 'a JSON object, such as {"path": "coder.delta"}',
}


class Health(TypedDict):
    status: Literal["ok"]


def make_app(service: Service, alias: str, api_key: str | None, delta_dir: Path | None, host: str = "") -> FastAPI:
    """Return the ASGI app. The base model also answers to `alias`, and `host` is the name that it listens on."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.running():
            yield

    errors: dict[int | str, dict[str, Any]] = {each: {"model": responses.ErrorBody} for each in ("4XX", "5XX")}
    # The pages of documentation would load their scripts from another site.
    app = FastAPI(
        title="Ingot", version=version("ingot-llm"), lifespan=lifespan, responses=errors, docs_url=None, redoc_url=None
    )
    metrics = HttpMetrics()
    app.add_middleware(Guard, api_key=api_key, host=host, metrics=metrics, error_response=_error_response)
    origins = ".*" if api_key else LOCAL_ORIGINS
    app.add_middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    def find_model(name: str) -> ModelCard:
        cards = service.model_cards()
        named = {card.name: card for card in cards}
        if name not in named and name != alias:
            raise model_not_found(name, named)
        return named.get(name, cards[0])

    @app.get("/health")
    async def health() -> Health:
        await service.check_health()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def report() -> Response:
        families = [*metrics.registry.collect(), *await service.metrics()]
        return Response(generate_latest(SimpleNamespace(collect=lambda: families)), media_type=CONTENT_TYPE_LATEST)

    app.include_router(routes.routes(service, find_model, delta_dir))
    app.include_router(bitdelta.routes(service))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        error.__traceback__ = None  # As in `ApiError.of`.
        expected = _BODIES.get(request.scope["route"].path, _DEFAULT_BODY)
        return _error_response(request.scope, ApiError.of_validation(error.errors(), expected))

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        advice = "Ingot serves GET /v1/models, POST /v1/chat/completions and POST /v1/completions."
        # Starlette's own header has the methods of only the first route with this path.
        methods = document["paths"].get(getattr(request.scope.get("route"), "path_format", None))
        headers = {"Allow": ", ".join(methods).upper()} if methods and error.status_code == 405 else error.headers
        return _error_response(request.scope, ApiError(f"{error.detail}. {advice}", status=error.status_code), headers)

    document = app.openapi()

    def with_model_names() -> dict[str, Any]:
        for body in (requests.ChatBody, requests.CompletionBody):
            field = document["components"]["schemas"][body.__name__]["properties"]["model"]
            field["enum"] = [card.name for card in service.model_cards()]
        return document

    app.openapi = with_model_names  # type: ignore[method-assign]
    return app


def _error_response(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    error_body = _ERROR_BODIES.get(scope["path"], responses.error_body)
    return JSONResponse(error_body(error), error.status, headers or _ERROR_HEADERS.get(error.status))
