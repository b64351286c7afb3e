"""What the gateway and a replica send each other."""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.types import Message

from runtime.cluster.marks import Marks
from runtime.cluster.settings import StoredTenant
from runtime.server.errors import Refusal
from runtime.server.service import Question

# A replica sends no more than this ahead of what the gateway says that it has passed on. Ray would queue any amount.
MOST_UNACKNOWLEDGED = 2**19

Sent = Message | Refusal  # A replica raises nothing, since Serve would log its text, which may quote a prompt.


@dataclass(frozen=True)
class Call:
    question: Question
    names: list[str]  # Of the models that are to answer.
    tenants: dict[str, StoredTenant]  # Those of them that are not the base.
    listed: list[str]  # Every tenant's name. A replica drops any other.
    scope: str  # Within which it may share cached prompts.
    marks: Marks | None  # For the router.
    held: int = 0  # The bytes that its body and the question take.
    id: str = field(default_factory=lambda: secrets.token_hex(8))


class Part(NamedTuple):
    """Of a replica's answer: all that is ready."""

    sent: list[Sent]
    logged: list[str]  # Since its last part. People read the gateway's log.


def is_last(sent: Sent) -> bool:
    return isinstance(sent, Refusal) or (sent["type"] == "http.response.body" and not sent.get("more_body"))


def delta_id(tenant: StoredTenant) -> str:
    """What Serve multiplexes by."""
    return f"{tenant.delta.sha256}@{tenant.delta.url}"
