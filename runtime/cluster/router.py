"""The policy that Serve's router follows: the replica that holds a conversation or a tenant, or has least work."""

import math
import random
import time
from collections import Counter, OrderedDict
from typing import Any, NamedTuple

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from runtime.cluster.call import GenerateCall
from runtime.cluster.prefix_hashes import PrefixHashes
from runtime.cluster.settings import StoredTenant
from runtime.format.layout import MAX_TENANTS

_MAX_HASHES = 2**16
# How many more open requests than the least busy one a replica may have, and still be preferred for what it holds.
_FOLLOW_UP_SLACK, _TENANT_SLACK, _PREFIX_SLACK = 8, 2, 0
# Serve asks a replica for its queue's length unless it has lately, and takes 0.1 seconds of silence for a no. One that
# has just started or is busy may take longer, and would lose its part of a burst to the others.
_PATIENCE_SECONDS = 3
_ARRIVAL_SECONDS = 30  # Serve tells nothing of a request that is cancelled before it is sent.


class _Open(NamedTuple):
    replica: ReplicaID
    work: int
    until: float  # When it stops counting.


class Router(RequestRouter):
    """A prefix-aware router. Each of Serve's own knows only a tenant's replicas, or a hash that ignores the load."""

    def initialize_state(self, **_: Any) -> None:
        self._cached_on = OrderedDict[int, tuple[ReplicaID, bool]]()  # By prefix hash, with whether a turn ended there.
        # By delta. Serve's multiplexing would know, but keeps each request that it routes, prompt and all, for good.
        self._holders = OrderedDict[str, set[ReplicaID]]()
        self._open: dict[str, _Open] = {}  # By request. Serve's own counts lag, and split a burst as 12 to 4.

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Return the best replica. Serve asks again while that is full or silent, and later gets all as well."""
        if not (candidate_replicas and pending_request):
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        own = pending_request.metadata.internal_request_id
        now = time.monotonic()
        self._open = {name: each for name, each in self._open.items() if each.until > now and name != own}
        best = self._best(candidate_replicas, pending_request)
        self._open[own] = _Open(best.replica_id, _work(pending_request), now + _ARRIVAL_SECONDS)
        is_late = time.time() - pending_request.created_at > _PATIENCE_SECONDS
        return [[best], candidate_replicas] if is_late else [[best]]

    def _best(self, replicas: list[RunningReplica], request: PendingRequest) -> RunningReplica:
        loads, work = Counter(each.replica for each in self._open.values()), Counter[ReplicaID]()
        for each in self._open.values():
            work[each.replica] += each.work
        replicas = sorted(replicas, key=lambda each: (work[each.replica_id], random.random()))
        hashes = _hashes(request)
        preferred = []
        if hashes and (known := [each for each in hashes.prefixes if each in self._cached_on]):
            holder, is_end = self._cached_on[known[-1]]
            slack = _FOLLOW_UP_SLACK if is_end and known[-1] != hashes.whole else _PREFIX_SLACK
            preferred += [(each, slack) for each in replicas if each.replica_id == holder]
        holders = self._holders.get(_delta(request), ())
        preferred += [(each, _TENANT_SLACK) for each in replicas if each.replica_id in holders]
        least = loads[replicas[0].replica_id]
        return next((each for each, slack in preferred if loads[each.replica_id] <= least + slack), replicas[0])

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        name = pending_request.metadata.internal_request_id
        if name in self._open:  # Else it has ended already.
            self._open[name] = _Open(replica_id, self._open[name].work, math.inf)
        if hashes := _hashes(pending_request):
            for prefix in filter(None, (hashes.middle, hashes.whole)):
                self._cached_on.pop(prefix, None)
                self._cached_on[prefix] = replica_id, prefix == hashes.whole
        while len(self._cached_on) > _MAX_HASHES:
            self._cached_on.popitem(last=False)
        if delta := _delta(pending_request):
            self._holders[delta] = self._holders.pop(delta, set()) & self.curr_replicas.keys() | {replica_id}
        while len(self._holders) > MAX_TENANTS:
            self._holders.popitem(last=False)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._open.pop(internal_request_id, None)


def _hashes(request: PendingRequest) -> PrefixHashes | None:
    return next((each.hashes for each in request.args if isinstance(each, GenerateCall)), None)


def _delta(request: PendingRequest) -> str:
    """Return the hash of the one delta that a call needs or tries, if the router is to heed it."""
    tenants = [each.routed_by if isinstance(each, GenerateCall) else each for each in request.args]
    return next((each.delta.sha256 for each in tenants if isinstance(each, StoredTenant)), "")


def _work(request: PendingRequest) -> int:
    return next((each.work for each in request.args if isinstance(each, GenerateCall)), 1)
