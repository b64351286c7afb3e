"""What the gateway and a replica send each other."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from runtime.cluster.prefix_hashes import PrefixHashes
from runtime.cluster.settings import StoredTenant
from runtime.server.errors import ApiError
from runtime.server.protocol import (
    BaseRequest,
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    Event,
    RequestGroup,
    SamplingRequest,
)

# A replica sends no more bytes than this ahead of what the gateway has acknowledged. Ray would queue any amount.
MAX_UNACKNOWLEDGED = 2**19
_CHARACTERS = 4  # In a token. The gateway does not tokenize.
_USUAL_REPLY = 256  # Tokens. Few replies reach a larger `max_tokens`.


@dataclass(frozen=True)
class GenerateCall:
    group: RequestGroup
    tenants: dict[str, StoredTenant]  # Those that the requests name.
    all_tenants: list[str]  # A replica drops any other.
    hashes: PrefixHashes | None  # For the router,
    routed_by: StoredTenant | None  # as is this.
    reserved: int  # The bytes that the requests take.
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    @cached_property
    def work(self) -> int:
        """About how many tokens it will compute."""
        return 1 + sum(map(_tokens, self.group.requests))


def _tokens(request: BaseRequest) -> int:
    texts: Sequence[str | list[int]] = ()
    if isinstance(request, ChatRequest):
        texts = [str(each.content) for each in request.messages]
    elif isinstance(request, CompletionRequest | EmbeddingRequest):
        texts = request.inputs if isinstance(request, EmbeddingRequest) else [request.prompt]
    read = sum(len(each) // _CHARACTERS if isinstance(each, str) else len(each) for each in texts)
    if not isinstance(request, SamplingRequest):
        return read
    return read + request.n * min(_USUAL_REPLY if request.max_tokens is None else request.max_tokens, _USUAL_REPLY)


class ReplicaOutput(NamedTuple):
    """All that a replica has ready for a call."""

    events: list[Event]
    size: int  # Their estimated bytes.
    log: list[str]  # The replica's lines since its last output. People read the gateway's log.
    is_last: bool = False
    error: ApiError | None = None  # A replica raises nothing, since Serve would log its text, which may quote a prompt.
