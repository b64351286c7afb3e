"""Mounts each dialect's routes, beside those for health and metrics. No other module imports a dialect."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Scope
from typing_extensions import TypedDict

from runtime.server.dialects import bitdelta, tokenizer
from runtime.server.dialects.anthropic import rendering as anthropic
from runtime.server.dialects.anthropic.routes import routes as anthropic_routes
from runtime.server.dialects.ollama import rendering as ollama
from runtime.server.dialects.ollama.routes import routes as ollama_routes
from runtime.server.dialects.openai import rendering as openai
from runtime.server.dialects.openai.routes import routes as openai_routes
from runtime.server.dialects.responses.routes import routes as responses_routes
from runtime.server.errors import ApiError
from runtime.server.guard import LOCAL_ORIGINS, Guard
from runtime.server.metrics import HttpMetrics
from runtime.server.request_log import Outcome, RequestLog
from runtime.server.service import Service

_ERROR_BODIES: dict[str, Callable[[ApiError], object]] = {  # By the start of the path.
    "/generate": bitdelta.error_body,
    "/v1/messages": anthropic.error_body,
    "/api/": ollama.error_body,
    "": openai.error_body,
}
_ROUTES = (
    "Ingot serves OpenAI's API under /v1, such as /v1/chat/completions, Anthropic's /v1/messages and Ollama's /api."
)
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_DEFAULT_BODY = 'a JSON object, such as {"model": "...", "messages": [...]}'
_BODIES = {
    "/generate": 'a JSON array of messages, such as [{"role": "user", "content": "Hi"}]',
    "/v1/tenants/{name:path}": 'a JSON object, such as {"path": "coder.delta"}',
}


class Health(TypedDict):
    status: Literal["ok"]


def make_app(service: Service, api_key: str | None, delta_dir: Path | None, host: str = "") -> FastAPI:
    """Return the ASGI app. `host` is the name that it listens on."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.running():
            yield

    # The pages of documentation would load their scripts from another site.
    app = FastAPI(
        title="Ingot", version=version("ingot-llm"), lifespan=lifespan, docs_url=None, redoc_url=None, openapi_url=None
    )
    metrics = HttpMetrics()
    app.add_middleware(Guard, api_key=api_key, host=host, metrics=metrics, error_response=_error_response)
    origins = ".*" if api_key else LOCAL_ORIGINS
    app.add_middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def greet() -> Response:  # Ollama's clients look for a server here.
        return PlainTextResponse(f"Ingot is running. {_ROUTES}\n")

    @app.get("/openapi.json", include_in_schema=False)
    async def describe() -> Response:
        names = [card.name for card in await service.model_cards()]
        for body in document["components"]["schemas"].values() if names else ():
            if body["title"].endswith("Body") and "model" in body.get("properties", ()):
                body["properties"]["model"]["enum"] = names
        return JSONResponse(document)

    @app.get("/health", responses=_errors(openai.ErrorBody))
    async def health() -> Health:
        await service.check_health()
        return {"status": "ok"}

    @app.get(
        "/metrics",
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}} | _errors(openai.ErrorBody),
    )
    async def report() -> Response:
        families = [*metrics.registry.collect(), *await service.metrics()]
        return Response(generate_latest(SimpleNamespace(collect=lambda: families)), media_type=CONTENT_TYPE_LATEST)

    for router in (
        openai_routes(service, delta_dir),
        responses_routes(service),
        tokenizer.routes(service),
        bitdelta.routes(service),
    ):
        app.include_router(router, responses=_errors(openai.ErrorBody))
    app.include_router(anthropic_routes(service), responses=_errors(anthropic.ErrorBody))
    app.include_router(ollama_routes(service), responses=_errors(ollama.ErrorBody))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        error.__traceback__ = None  # As in `ApiError.of`.
        expected = _BODIES.get(request.scope["route"].path, _DEFAULT_BODY)
        return _error_response(request.scope, ApiError.of_validation(error.errors(), expected))

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        # Starlette's own header has the methods of only the first route with this path.
        methods = document["paths"].get(getattr(request.scope.get("route"), "path_format", None))
        headers = {"Allow": ", ".join(methods).upper()} if methods and error.status_code == 405 else error.headers
        failure = ApiError(f"{error.detail}. {_ROUTES}", status=error.status_code, reason=f"{error.detail}.")
        return _error_response(request.scope, failure, headers)

    document = app.openapi()
    app.add_middleware(RequestLog, paths={*document["paths"]})
    return app


def _errors(body: type) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI document's entries for a dialect's errors."""
    return {each: {"model": body} for each in ("4XX", "5XX")}


def _error_response(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    Outcome.of(scope).error = error
    error_body = next(body for start, body in _ERROR_BODIES.items() if scope["path"].startswith(start))
    return JSONResponse(error_body(error), error.status, headers or _ERROR_HEADERS.get(error.status))
