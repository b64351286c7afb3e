"""Lets a stream go on from another replica, which generates it again from the same seed."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from runtime.server.protocol import Event, Finished, RequestGroup, SamplingRequest, Started


class Diverged(Exception):
    """The new replica's tokens are not those that the client has, as it rounds differently."""


def with_seeds(group: RequestGroup) -> RequestGroup:
    """Give a random seed to each request that has none."""
    requests = [
        replace(each, sampling=replace(each.sampling, seed=secrets.randbits(63)))
        if isinstance(each, SamplingRequest) and each.sampling.seed is None
        else each
        for each in group.requests
    ]
    return group._replace(requests=requests)


@dataclass
class _Trail:
    """One choice's events so far, in a fixed size."""

    count: int = 0
    digest: int = 0

    def add(self, event: Event) -> None:
        said = [value for name, value in event._asdict().items() if name in ("text", "call", "name", "arguments")]
        self.count += 1
        self.digest = hash((self.digest, type(event), isinstance(event, Finished) and event.reason, *said))


class Replay:
    """Passes each event of a stream on once, however often the stream is begun again."""

    def __init__(self) -> None:
        self._sent: dict[int, _Trail] = {}  # By choice.
        self._seen: dict[int, _Trail] = {}  # From the present replica.

    def restart(self) -> None:
        self._seen = {}

    def new(self, events: Iterable[Event]) -> Iterator[Event]:
        """Yield those of a replica's next events that the client lacks."""
        for event in events:
            choice = -1 if isinstance(event, Started) else getattr(event, "choice", 0)
            sent, seen = self._sent.setdefault(choice, _Trail()), self._seen.setdefault(choice, _Trail())
            seen.add(event)
            if seen.count > sent.count:
                self._sent[choice] = replace(seen)
                yield event
            elif (seen.count == sent.count or isinstance(event, Finished)) and seen != sent:
                raise Diverged
