"""The policy that Serve's router follows: the replica that holds a conversation or a tenant, or the least busy."""

import math
import random
import time
from collections import Counter, OrderedDict
from typing import Any

from ray.serve.request_router import MultiplexMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from runtime.cluster.call import Call
from runtime.cluster.marks import Marks

_MOST_MARKS = 2**16
# How many more open requests than the least busy one a replica may have, and still be preferred for what it holds.
_FOR_FOLLOW_UP, _FOR_TENANT, _FOR_SAME_START = 8, 2, 0
_ARRIVAL_SECONDS = 30  # Serve tells nothing of a request that is cancelled before it is sent.


class Router(MultiplexMixin, RequestRouter):
    """Serve's own policies each know one thing: a tenant's replicas, or a hash that is blind to the load."""

    def initialize_state(self, **_: Any) -> None:
        self._homes = OrderedDict[int, tuple[ReplicaID, bool]]()  # By a mark, with whether a turn ended there.
        # Each request's replica, and until when it counts. Serve's own counts lag, and split a burst as 12 to 4.
        self._open: dict[str, tuple[ReplicaID, float]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ranks. Serve goes on to the second if the first is full or does not answer."""
        if not (candidate_replicas and pending_request):
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        own, now = pending_request.metadata.internal_request_id, time.monotonic()
        self._open = {name: each for name, each in self._open.items() if each[1] > now and name != own}
        best = self._best(candidate_replicas, pending_request)
        self._open[own] = best.replica_id, now + _ARRIVAL_SECONDS
        return [[best], candidate_replicas]

    def _best(self, replicas: list[RunningReplica], request: PendingRequest) -> RunningReplica:
        loads = Counter(replica for replica, _ in self._open.values())
        replicas = sorted(replicas, key=lambda each: (loads[each.replica_id], random.random()))
        marks, preferred = _marks(request), []
        if marks and (known := [each for each in marks.starts if each in self._homes]):
            home, is_end = self._homes[known[-1]]
            slack = _FOR_FOLLOW_UP if is_end and known[-1] != marks.whole else _FOR_SAME_START
            preferred += [(each, slack) for each in replicas if each.replica_id == home]
        if delta := request.metadata.multiplexed_model_id:
            preferred += [(each, _FOR_TENANT) for each in self.rank_replicas_via_multiplex(replicas, delta)[0]]
        least = loads[replicas[0].replica_id]
        return next((each for each, slack in preferred if loads[each.replica_id] <= least + slack), replicas[0])

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if (name := pending_request.metadata.internal_request_id) in self._open:  # Else it has ended already.
            self._open[name] = replica_id, math.inf
        if marks := _marks(pending_request):
            for mark in filter(None, (marks.middle, marks.whole)):
                self._homes.pop(mark, None)
                self._homes[mark] = replica_id, mark == marks.whole
        while len(self._homes) > _MOST_MARKS:
            self._homes.popitem(last=False)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._open.pop(internal_request_id, None)


def _marks(request: PendingRequest) -> Marks | None:
    return next((each.marks for each in request.args if isinstance(each, Call)), None)
