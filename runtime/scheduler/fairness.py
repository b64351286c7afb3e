"""How requests share a step. A group, such as one client's `n` choices, counts as one against other groups."""

from collections import Counter
from collections.abc import Iterable, Sequence

from runtime.scheduler.request import Request


def fair_ranks(requests: Iterable[Request]) -> dict[Request, int]:
    """Return each request's place in its group, ordered by that and then by age.

    So every group's first request comes before any group's second.
    """
    counts: dict[object, int] = {}
    ranks = {}
    for request in requests:
        ranks[request] = counts.get(request.group, 0)
        counts[request.group] = ranks[request] + 1
    return dict(sorted(ranks.items(), key=lambda each: each[1]))


def token_shares(requests: Sequence[Request], budget: int) -> list[int]:
    """Return how many tokens each request reads in a step.

    One that is decoding always reads its token. Prompts share the budget: half is the first's, so that it ends, and the
    rest goes to the groups with least left to read, so that neither a long prompt nor a long list holds up another.
    """
    unread = [each.unread for each in requests]
    shares = [int(count == 1) for count in unread]
    prompts = [number for number, count in enumerate(unread) if count > 1]
    if not prompts:
        return shares
    left = Counter[object]()
    for number in prompts:
        left[requests[number].group] += unread[number]
    shares[prompts[0]] = min(unread[prompts[0]], budget // 2)
    budget -= shares[prompts[0]]
    for number in sorted(prompts, key=lambda each: (left[requests[each].group], unread[each])):
        more = min(unread[number] - shares[number], budget)
        shares[number] += more
        budget -= more
    return shares
