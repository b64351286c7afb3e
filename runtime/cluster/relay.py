"""The gateway's side of a call: it passes a replica's events on, and fails over if that replica dies."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from runtime.cluster.call import MAX_UNACKNOWLEDGED, GenerateCall, ReplicaOutput
from runtime.server.budget import Reservation
from runtime.server.errors import SHUTTING_DOWN, ApiError
from runtime.server.protocol import Event
from runtime.server.response import ends_before
from runtime.server.service import EventBatches

WAIT_SECONDS = 120  # For a replica to take a call, which is long enough to start another.
STATUS_SECONDS = 3  # For a replica to say how it is.
_TRIES = 3
_LOST = "replica_lost"


@contextmanager
def as_api_errors() -> Iterator[None]:
    """Turn Ray's errors from a call to a replica into `ApiError`s."""
    try:
        yield
    except BackPressureError:
        message = "The queue is full. Try again soon, or raise --queue."
        raise ApiError(message, status=429, code="rate_limit_exceeded") from None
    except (TimeoutError, DeploymentUnavailableError):
        raise ApiError("No replica is running. Try again once one has started.", status=503) from None
    except RayError as error:  # Its text may quote a prompt.
        logging.getLogger("ingot").warning(f"warning: a replica was lost during a request ({type(error).__name__}).")
        message = "The replica that was answering has stopped. Send the request again."
        raise ApiError(message, status=503, code=_LOST) from None


async def broadcast(replicas: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """Call every replica, and return the live ones' results. Serve's async form gives up on all if one is dead."""
    with suppress(ApiError), as_api_errors():
        responses = replicas.broadcast(method, *arguments)
        results = await asyncio.to_thread(responses.results, timeout_s=STATUS_SECONDS, return_exceptions=True)
        return [each for each in results if not isinstance(each, Exception)]
    return []


async def relay(
    replicas: DeploymentHandle, call: GenerateCall, reservation: Reservation, stopping: asyncio.Event
) -> EventBatches:
    """Yield the call's events. Another replica can take over until the first is yielded.

    So those that are not streamed are kept until the end. What is kept beyond the flow control's window is reserved.
    """
    delta_id = next(iter(call.tenants.values())).delta_id if len(call.tenants) == 1 else ""
    covered = MAX_UNACKNOWLEDGED
    for tries_left in reversed(range(_TRIES)):
        kept: list[Event] = []
        size, has_started = 0, False
        try:
            async with aclosing(_outputs(replicas, call, delta_id, stopping)) as outputs:
                async for output in outputs:
                    has_started = True
                    kept += output.events
                    size += output.size
                    if size > covered:
                        reservation.add(size - covered)
                        covered = size
                    if call.group.stream or (output.is_last and not output.error):
                        yield kept
                        kept, size = [], 0
            return
        except ApiError as error:
            if not tries_left or (has_started and call.group.stream):
                raise
            if error.status == 429 and not has_started and (call.hashes or delta_id):
                call, delta_id = replace(call, hashes=None), ""  # Another than the preferred replica may have room.
            elif error.code != _LOST:
                raise


async def _outputs(
    replicas: DeploymentHandle, call: GenerateCall, delta_id: str, stopping: asyncio.Event
) -> AsyncGenerator[ReplicaOutput, None]:
    """Send the call to one replica, and yield its outputs from `Started` on. Raise any error that it ends with."""
    stream: Any = replicas.options(method_name="generate", stream=True, multiplexed_model_id=delta_id).remote(call)
    consumed = acknowledged = 0  # Bytes.

    async def receive(timeout: float | None) -> ReplicaOutput:
        nonlocal acknowledged
        if consumed - acknowledged >= MAX_UNACKNOWLEDGED // 2:
            acknowledged = consumed
            await broadcast(replicas, "acknowledge", call.id, consumed)  # Serve cannot address one replica.
        async with asyncio.timeout(timeout):
            output = await anext(stream)
        for line in output.log:
            logging.getLogger("ingot").warning(line)
        if output.is_last:
            await anext(stream, None)  # So that the router hears of the end before the client's next request.
            unless_ended.pop_all()
        return output

    with as_api_errors(), ExitStack() as unless_ended:
        unless_ended.callback(stream.cancel)
        output = None
        while not (output and output.is_last):
            receiving = asyncio.create_task(receive(None if output else WAIT_SECONDS))
            if not await ends_before(receiving, stopping.wait()):
                raise ApiError(SHUTTING_DOWN, status=503)
            output = receiving.result()
            consumed += output.size
            if consumed:
                yield output
        if output.error:
            raise output.error
