"""The dialect of BitDelta's demo: one chat goes to every tenant, and each frame holds all their texts so far."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query, Response
from pydantic import BaseModel

from runtime.scheduler.sampling import UNFILTERED
from runtime.server.dialects.openai import rendering
from runtime.server.errors import ApiError
from runtime.server.protocol import MAX_CHOICES, MAX_MESSAGES, ChatMessage, ChatRequest, Event, Finished, TextDelta
from runtime.server.response import EVENT_STREAM, STREAMED, GeneratedResponse
from runtime.server.service import Service

MAX_NEW_TOKENS = 4096  # Each frame repeats all the text so far.
_GREEDY = replace(UNFILTERED, temperature=0)
_END = "</s>"  # How the demo shows the token that ends a turn. Its page sends that back with the chat.


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/models")
    async def list_tenants() -> list[str]:
        return [card.name for card in await service.model_cards() if card.is_tenant]

    @router.post("/generate", response_class=Response, responses=STREAMED)
    async def generate(
        messages: Annotated[list[Turn], Body(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)],
        max_new_tokens: Annotated[int, Query(ge=1, le=MAX_NEW_TOKENS)] = 16,
    ) -> Response:
        requests = parse(messages, await list_tenants(), max_new_tokens)
        return GeneratedResponse(service, requests, FrameRenderer(len(requests)))

    return router


def parse(turns: Sequence[Turn], tenants: Sequence[str], max_tokens: int) -> list[ChatRequest]:
    """Return one request for each tenant."""
    if not 0 < len(tenants) <= MAX_CHOICES:
        advice = "Ask each by name in /v1/chat/completions" if tenants else "Start it with --delta NAME=PATH"
        raise ApiError(f"This route asks 1 to {MAX_CHOICES} tenants, and the server has {len(tenants)}. {advice}.")
    if turns[-1].role != "user":
        raise ApiError("The last message must be the user's. Add one for the tenants to answer.")
    messages = [ChatMessage("system", turn.content) for turn in turns if turn.role == "system"][-1:]
    for turn in turns:
        if turn.role != "system":
            messages.append(ChatMessage(turn.role, turn.content.removesuffix(_END if turn.role == "assistant" else "")))
    return [
        ChatRequest(model=name, messages=messages, sampling=_GREEDY, max_tokens=max_tokens, skip_special_tokens=False)
        for name in tenants
    ]


def error_body(error: ApiError) -> rendering.ErrorBody:
    """Return OpenAI's error body, with the name of the tenant that could not take the prompt."""
    body = rendering.error_body(error)
    if error.model:
        body["error"]["message"] = f"{error.model}: {error}"
    return body


class FrameRenderer:
    """Renders frames in step: frame `n` has `n` tokens of each tenant, although their prefills end at other times."""

    media_type, keep_alive = EVENT_STREAM, ""

    def __init__(self, tenants: int) -> None:
        self._unsent = [deque[TextDelta]() for _ in range(tenants)]
        self._texts = dict.fromkeys(range(tenants), "")  # Of those that have not stopped.
        self._last: TextDelta  # It waits for its `Finished`, which says whether the turn has ended.

    def render(self, event: Event) -> Iterator[str]:
        if isinstance(event, Finished):
            ending = _END if event.reason == "stop" else ""
            self._unsent[event.choice].append(self._last._replace(text=self._last.text + ending))
        elif isinstance(event, TextDelta) and event.is_last:
            self._last = event
        elif isinstance(event, TextDelta):
            self._unsent[event.choice].append(event)
        while self._texts and all(self._unsent[choice] for choice in self._texts):
            deltas = [self._unsent[choice].popleft() for choice in self._texts]
            self._texts = {delta.choice: self._texts[delta.choice] + delta.text for delta in deltas}
            yield self._frame()
            self._texts = {delta.choice: self._texts[delta.choice] for delta in deltas if not delta.is_last}

    def end(self, error: ApiError | None) -> str:
        return f"{json.dumps(error_body(error))}\n\n" if error else self._frame()

    def _frame(self) -> str:
        texts = map(self._texts.get, range(len(self._unsent)))
        pairs = [["", "stop"] if text is None else [text, "continue"] for text in texts]
        return json.dumps({"response": pairs}) + "\n\n"
