"""Ranks the replicas for Serve's router, which takes the least busy of the first rank that has room."""

import random
from collections import OrderedDict
from typing import Any

from ray.serve.request_router import MultiplexMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from runtime.cluster.call import Call

_MOST_CONVERSATIONS = 2**16
# How many more open requests than the least busy one a replica may have, and still be preferred for what it holds.
_FOR_FOLLOW_UP, _FOR_TENANT, _FOR_REPEAT = 8, 2, 0


class Router(MultiplexMixin, RequestRouter):
    """Serve's own policies each know one thing: a tenant's replicas, or a hash that is blind to the load."""

    def initialize_state(self, **_: Any) -> None:
        self._homes = OrderedDict[int, ReplicaID]()  # By a turn's last mark.

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        replicas = random.sample(candidate_replicas, len(candidate_replicas))  # The first wins a tie.
        if not (replicas and pending_request):
            return [replicas]
        pending_request.routing_context.should_backoff = True
        loads = {each.replica_id: self.replica_queue_len_cache.get(each.replica_id) or 0 for each in replicas}
        least = min(loads.values())

        def within(slack: int, preferred: list[RunningReplica]) -> list[RunningReplica]:
            return [each for each in preferred if loads[each.replica_id] <= least + slack]

        marks, ranks = _marks(pending_request), []
        if known := [each for each in marks if each in self._homes]:
            home = [each for each in replicas if each.replica_id == self._homes[known[-1]]]
            ranks.append(within(_FOR_REPEAT if known == marks[-1:] else _FOR_FOLLOW_UP, home))
        if delta := pending_request.metadata.multiplexed_model_id:
            ranks.append(within(_FOR_TENANT, self.rank_replicas_via_multiplex(replicas, delta)[0]))
        return [*ranks, replicas]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        for mark in _marks(pending_request)[-1:]:
            self._homes.pop(mark, None)
            self._homes[mark] = replica_id
        if len(self._homes) > _MOST_CONVERSATIONS:
            self._homes.popitem(last=False)


def _marks(request: PendingRequest) -> list[int]:
    return next((each.marks for each in request.args if isinstance(each, Call)), [])
