"""What the routes need of whatever generates: engines in this process, or replicas elsewhere."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractContextManager
from math import inf
from typing import NamedTuple, Protocol

from prometheus_client import Metric

from runtime.format.delta_source import DeltaSource
from runtime.server.budget import Reservation
from runtime.server.errors import ApiError
from runtime.server.protocol import Event, RequestGroup
from runtime.text.thoughts import Thinking

MAX_SILENCE_SECONDS = 15  # Proxies close a stream that stays silent, as in a long prefill.
EventBatches = AsyncGenerator[list[Event], None]


class ServiceOptions(NamedTuple):
    max_replies: int  # Running or waiting, in one engine.
    name: str | None = None  # What the base is listed as, in place of its own name.
    aliases: tuple[str, ...] = ()  # Further names that it answers to.
    thinking: Thinking = Thinking()  # For what a request leaves open.


class ModelCard(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    is_tenant: bool
    created: int
    max_model_len: int
    random_weights: bool
    capabilities: tuple[str, ...]  # In Ollama's words: completion, tools, thinking, insert and embedding.
    checksum: str
    size: int  # Of its build, in bytes.
    weights: str  # Their format, for people to read.
    hidden_size: int
    chat_template: str | None
    on_gpu: bool
    expires: float | None = inf  # When it will be unloaded, by `time.time()`. None if it is not loaded.


class Service(Protocol):
    """The engine or the gateway behind the routes. Its methods are for the event loop's thread."""

    def running(self) -> AbstractContextManager[None]: ...

    async def model_cards(self) -> list[ModelCard]:
        """Return the card of each model. A base's comes before its tenants'."""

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


async def find_model(service: Service, name: str | None) -> ModelCard:
    """Return the card with this name or alias, with or without Ollama's tag. With no name, return the only base's."""
    cards = await service.model_cards()
    bases = [card for card in cards if not card.is_tenant]
    if not name and len(bases) == 1:
        return bases[0]
    named = {alias: card for card in reversed(cards) for alias in card.aliases} | {card.name: card for card in cards}
    if name and (card := named.get(name) or named.get(name.removesuffix(":latest"))):
        return card
    raise model_not_found(name, [card.name for card in cards])


def check_alias(alias: str | None, tenants: Iterable[str]) -> None:
    if alias and alias in tenants:
        raise ApiError(f"{alias!r} is the base's --alias. Give the tenant another name.")


def model_not_found(name: str | None, known: Iterable[str]) -> ApiError:
    names = " or ".join(map(repr, known))
    advice = f"Ask for {names}" if names else "Get one with `ingot pull`, and ask again"
    if not name:
        return ApiError(f"The request names no model. {advice}.", "model")
    message = f"There is no model {name[:200]!r} here. {advice}."
    return ApiError(message, "model", status=404, code="model_not_found", reason="There is no such model.")
