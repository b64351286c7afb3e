"""What the routes need of whatever generates: one engine in this process, or replicas elsewhere."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from prometheus_client import Metric

from runtime.format.delta_source import DeltaSource
from runtime.server.budget import Reservation
from runtime.server.errors import ApiError
from runtime.server.protocol import Event, RequestGroup

MAX_SILENCE_SECONDS = 15  # Proxies close a stream that stays silent, as in a long prefill.
EventBatches = AsyncGenerator[list[Event], None]


class ModelCard(NamedTuple):
    name: str
    created: int
    max_model_len: int
    random_weights: bool
    supports_tools: bool


class Service(Protocol):
    """The engine or the gateway behind the routes. Its methods are for the event loop's thread."""

    def running(self) -> AbstractContextManager[None]: ...

    def model_cards(self) -> list[ModelCard]:
        """Return the base's card, and then each tenant's."""

    def generate(self, group: RequestGroup, reservation: Reservation) -> EventBatches:
        """Yield all the events that are ready, or an empty list after a long silence. Raise any failure.

        Generation pauses while the caller is behind, and is aborted when the caller closes the generator.
        """

    async def add_tenant(self, name: str, source: DeltaSource) -> ModelCard: ...

    async def remove_tenant(self, name: str) -> None: ...

    async def check_health(self) -> None:
        """Raise an `ApiError` if it could not generate now."""

    async def metrics(self) -> list[Metric]: ...

    def abort_all(self) -> None:
        """End every request with an error, those that are still to come included."""


def model_not_found(name: str, known: Iterable[str]) -> ApiError:
    message = f"There is no model {name[:200]!r} here. Ask for {' or '.join(map(repr, known))}."
    return ApiError(message, "model", status=404, code="model_not_found")
