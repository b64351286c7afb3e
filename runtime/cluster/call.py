"""What the gateway and a replica send each other."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from starlette.types import Message

from runtime.cluster.settings import StoredTenant
from runtime.server.demo import DemoRequest
from runtime.server.errors import Refusal
from runtime.server.fields import ChatRequest
from runtime.server.service import Question

_BLOCK = 16  # Characters or token ids.
_MOST_MARKS = 1024

Sent = Message | Refusal  # A replica raises nothing, since Serve would log its text, which may quote a prompt.


@dataclass(frozen=True)
class Call:
    question: Question
    names: list[str]  # Of the models that are to answer.
    tenants: dict[str, StoredTenant]  # Those of them that are not the base.
    listed: list[str]  # Every tenant's name. A replica drops any other.
    marks: list[int]  # For the router.
    is_large: bool = False


class Part(NamedTuple):
    """Of a replica's answer: all that is ready."""

    sent: list[Sent]
    logged: list[str]  # Since its last part. People read the gateway's log.


def is_last(sent: Sent) -> bool:
    return isinstance(sent, Refusal) or (sent["type"] == "http.response.body" and not sent.get("more_body"))


def delta_id(tenant: StoredTenant) -> str:
    """What Serve multiplexes by."""
    return f"{tenant.delta.sha256}@{tenant.delta.url}"


def marks(question: Question, names: Iterable[str]) -> list[int]:
    """A checksum for each start of the conversation, the whole of it last.

    So a turn's last mark is among the marks of the turn that follows. A false match costs only a cache miss.
    """
    if isinstance(question, ChatRequest | DemoRequest):
        turns = question.turns if isinstance(question, DemoRequest) else question.messages
        pieces = [repr((each.role, each.content)) for each in turns]
    else:
        prompt = question.prompts[0]
        pieces = [repr(prompt[end - _BLOCK : end]) for end in range(_BLOCK, len(prompt) + 1, _BLOCK)]
    total = zlib.crc32(repr(list(names)).encode())
    return [total := zlib.crc32(each.encode(), total) for each in pieces][-_MOST_MARKS:]
