"""What the routes need of whatever answers: one engine in this process, or replicas elsewhere."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from prometheus_client import Metric
from starlette.responses import Response

from runtime.format.delta_source import Offer
from runtime.server.budget import MemoryBudget
from runtime.server.demo import DemoRequest
from runtime.server.fields import ChatRequest, CompletionRequest
from runtime.server.metrics import Traffic
from runtime.server.shapes import Model

Question = ChatRequest | CompletionRequest | DemoRequest


class Service(Protocol):
    """Its methods are for the event loop's thread."""

    traffic: Traffic
    budget: MemoryBudget

    def running(self) -> AbstractContextManager[None]: ...

    def cards(self) -> list[Model]:
        """The base's, and then each tenant's."""

    def respond(self, question: Question, names: Sequence[str], scope: str) -> Response:
        """`names` are ids of cards. Only a `DemoRequest` has more than one. `scope` is the `cache_scope`."""

    async def add_tenant(self, name: str, offer: Offer) -> Model: ...

    async def remove_tenant(self, name: str) -> None: ...

    async def check_health(self) -> None:
        """Refuses if it could not answer now."""

    async def metrics(self) -> list[Metric]:
        """All but the traffic's."""

    def cut_off(self) -> None:
        """Ends every request with an error, those that are still to come included."""
