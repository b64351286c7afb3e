"""Passes a replica's response on to the client, and stands in for a replica that dies."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime.cluster.call import MOST_UNACKNOWLEDGED, Call, delta_id, is_last
from runtime.server.answer import failure_event
from runtime.server.budget import HOLD
from runtime.server.demo import DemoRequest, failure_frame
from runtime.server.errors import SHUTTING_DOWN, Refusal
from runtime.server.metrics import Traffic
from runtime.server.response import ends_before

WAIT_SECONDS = 120  # For a replica to take a call, which is long enough to start another.
ANSWER_SECONDS = 3  # For a replica to say how it is.
TRIES = 3
LOST = "replica_lost"


@contextmanager
def as_refusals() -> Iterator[None]:
    """For calls of replicas."""
    try:
        yield
    except BackPressureError:
        message = "The queue is full. Try again soon, or raise --queue."
        raise Refusal(message, status=429, code="rate_limit_exceeded") from None
    except (TimeoutError, DeploymentUnavailableError):
        raise Refusal("No replica is running. Try again once one has started.", status=503) from None
    except RayError as error:  # Its text may quote a prompt.
        logging.getLogger("ingot").warning(f"warning: a replica was lost during a request ({type(error).__name__}).")
        message = "The replica that was answering has stopped. Send the request again."
        raise Refusal(message, status=503, code=LOST) from None


async def ask_all(replicas: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """What those that are alive say. In its async form, Serve would give up on all of them for one that is not."""
    with suppress(Refusal), as_refusals():
        asked = replicas.broadcast(method, *arguments)
        answers = await asyncio.to_thread(asked.results, timeout_s=ANSWER_SECONDS, return_exceptions=True)
        return [each for each in answers if not isinstance(each, Exception)]
    return []


class Relay(Response):
    def __init__(self, replicas: DeploymentHandle, call: Call, traffic: Traffic, stopping: asyncio.Event) -> None:
        super().__init__()
        self._replicas, self._call, self._traffic, self._stopping = replicas, call, traffic, stopping
        self._has_started = False
        self._passed_on = self._acknowledged = 0  # Bytes.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._call = replace(self._call, held=scope[HOLD].size)
        try:
            if not await ends_before(self._persist(send), receive(), self._stopping.wait()):
                if self._stopping.is_set():
                    raise Refusal(SHUTTING_DOWN, status=503)
                self._traffic.dropped.inc()
        except Refusal as refusal:
            if not self._has_started:
                raise
            question = self._call.question
            if not (isinstance(question, DemoRequest) or question.stream):
                return  # The connection closes in mid-body, which no client takes for an answer.
            ending = failure_frame if isinstance(question, DemoRequest) else failure_event
            await send({"type": "http.response.body", "body": ending(Refusal.of(refusal)).encode()})

    async def _persist(self, send: Send) -> None:
        """Until the client has been sent something, another replica can take over."""
        call = self._call
        delta = delta_id(*call.tenants.values()) if len(call.tenants) == 1 else ""
        for tries_left in reversed(range(TRIES)):
            try:
                return await self._relay(call, delta, send)
            except Refusal as refusal:
                if self._has_started or not tries_left:
                    raise
                if refusal.status == 429 and (call.marks or delta):  # Another than the preferred one may have room.
                    call, delta = replace(call, marks=None), ""
                elif refusal.code != LOST:
                    raise

    async def _relay(self, call: Call, delta: str, send: Send) -> None:
        parts: Any = self._replicas.options(method_name="answer", stream=True, multiplexed_model_id=delta).remote(call)
        with as_refusals(), ExitStack() as unless_ended:
            unless_ended.callback(parts.cancel)
            async with asyncio.timeout(WAIT_SECONDS):
                part = await anext(parts)
            while True:
                for line in part.logged:
                    logging.getLogger("ingot").warning(line)
                if has_ended := bool(part.sent) and is_last(part.sent[-1]):
                    await anext(parts, None)  # So that the router hears of the end before the client's next request.
                    unless_ended.pop_all()
                for message in part.sent:
                    if isinstance(message, Refusal):
                        raise message
                    self._has_started = True
                    await send(message)
                    self._passed_on += len(message.get("body", b""))
                if has_ended:
                    return
                await self._acknowledge()
                part = await anext(parts)

    async def _acknowledge(self) -> None:
        """Let the replica send more. Serve cannot address one replica, so all are told."""
        if self._passed_on - self._acknowledged >= MOST_UNACKNOWLEDGED // 2:
            self._acknowledged = self._passed_on
            await ask_all(self._replicas, "acknowledge", self._call.id, self._passed_on)
