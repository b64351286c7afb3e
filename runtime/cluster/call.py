"""What the gateway and a replica send each other."""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.cluster.prefix_hashes import PrefixHashes
from runtime.cluster.settings import StoredTenant
from runtime.server.errors import ApiError
from runtime.server.protocol import Event, RequestGroup

# A replica sends no more bytes than this ahead of what the gateway has acknowledged. Ray would queue any amount.
MAX_UNACKNOWLEDGED = 2**19


@dataclass(frozen=True)
class GenerateCall:
    group: RequestGroup
    tenants: dict[str, StoredTenant]  # Those that the requests name.
    all_tenants: list[str]  # A replica drops any other.
    hashes: PrefixHashes | None  # For the router.
    reserved: int  # The bytes that the requests take.
    id: str = field(default_factory=lambda: secrets.token_hex(8))


class ReplicaOutput(NamedTuple):
    """All that a replica has ready for a call."""

    events: list[Event]
    size: int  # Their estimated bytes.
    log: list[str]  # The replica's lines since its last output. People read the gateway's log.
    is_last: bool = False
    error: ApiError | None = None  # A replica raises nothing, since Serve would log its text, which may quote a prompt.
