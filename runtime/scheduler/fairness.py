"""The scheduling policy. A group of requests, such as one client's `n` choices, counts as one against other groups."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from runtime.scheduler.request import Request


def fair_ranks(requests: Iterable[Request]) -> dict[Request, int]:
    """Return each request's index in its group, ordered by that and then by age: a round-robin over the groups."""
    counters = defaultdict[object, Iterator[int]](itertools.count)
    ranks = {request: next(counters[request.group]) for request in requests}
    return dict(sorted(ranks.items(), key=lambda each: each[1]))


def split_token_budget(requests: Sequence[Request], budget: int) -> list[int]:
    """Return how many tokens to schedule for each request, for chunked prefill.

    A decode always gets its token. Prefills share the budget: half is the first's, so that it ends, and the rest goes
    to the groups with the least left to prefill, so that neither a long prompt nor a long list holds up another.
    """
    uncomputed = [each.num_uncomputed for each in requests]
    scheduled = [int(count == 1) for count in uncomputed]
    prefills = [index for index, count in enumerate(uncomputed) if count > 1]
    if not prefills:
        return scheduled
    left_in_group = Counter[object]()
    for index in prefills:
        left_in_group[requests[index].group] += uncomputed[index]
    scheduled[prefills[0]] = min(uncomputed[prefills[0]], budget // 2)
    budget -= scheduled[prefills[0]]
    for index in sorted(prefills, key=lambda each: (left_in_group[requests[each].group], uncomputed[each])):
        more = min(uncomputed[index] - scheduled[index], budget)
        scheduled[index] += more
        budget -= more
    return scheduled
