"""The route `/v1/responses`."""

from fastapi import APIRouter, Response

from runtime.server.dialects.responses.rendering import ResponseRenderer
from runtime.server.dialects.responses.requests import ResponseBody, parse_response
from runtime.server.response import STREAMED, GeneratedResponse
from runtime.server.service import Service, find_model


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/responses", responses=STREAMED)
    async def create_response(body: ResponseBody) -> Response:
        request, renderer = parse_response(body, (await find_model(service, body.model)).name), ResponseRenderer(body)
        return GeneratedResponse(service, [request], renderer if body.stream else renderer.render_whole)

    return router
