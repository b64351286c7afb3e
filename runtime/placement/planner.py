"""Decides what goes on each device, from a model's footprint and the devices' free memory. It touches neither."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from runtime.format.manifest import PAGE
from runtime.format.split import Placement
from runtime.placement.footprint import Footprint, LayerBytes
from runtime.scheduler.cache_sizes import FEWEST_STATES, MAX_WINDOWED_DRAFTS, PREFILL_CHUNK, usable_on_gpu
from runtime.system.errors import IngotError
from runtime.system.hardware import Hardware

USUAL_TOKENS = 8192  # That a GPU keeps room for, before it takes more layers.

Free = Mapping[str, int]  # The bytes that each device has for the model, by its address.
_Cost = tuple[float, float, float]  # Bytes too many on GPUs, bytes on the CPU, and unevenness. The first counts first.


class Plan(NamedTuple):
    devices: list[Hardware]  # Of each range.
    placement: Placement
    excess: int  # The bytes that its GPUs lack.
    on_cpu: int  # Bytes.

    @property
    def is_whole_on_gpus(self) -> bool:
        return not self.placement.cpu_experts and "cpu" not in self.placement.backends


class Planner:
    def __init__(self, footprint: Footprint, free: Free, tokens: int | None = None) -> None:
        """The caches must hold a text of so many `tokens`."""
        self.footprint, self.free = footprint, free
        self.tokens = min(tokens or USUAL_TOKENS, footprint.context)
        layers = footprint.layers
        has_pools = any(each.state for each in layers) or len({each.window for each in layers if each.token}) > 1
        self._slack = 4 / 3 if has_pools else 1  # Windows and recurrent states take up to a quarter of the room each.

    @property
    def needed(self) -> int:
        """The bytes of the weights and the caches."""
        return self.footprint.weights + sum(map(self._cache, self.footprint.layers))

    def split(self, devices: Sequence[Hardware], cpu_experts: int = 0) -> Plan:
        """Give each device a range. GPUs are filled before the CPU, and else each gets its share of the memory."""
        footprint, count = self.footprint, len(self.footprint.layers)
        if len(devices) > footprint.last_start + 1:
            raise IngotError(f"This model can be split over {footprint.last_start + 1} devices at most. Name fewer.")
        moved = [at for at, each in enumerate(footprint.layers) if each.experts][:cpu_experts]
        sizes = [
            each.weights + self._cache(each) + each.experts * (at not in moved)
            for at, each in enumerate(footprint.layers)
        ]
        ends, uses_cpu = [*accumulate(sizes, initial=0)], bool(moved) or any(each.backend == "cpu" for each in devices)
        beside = [0] * len(devices)
        if not uses_cpu:
            beside[0] = footprint.embedding + (
                footprint.draft.weights + self._cache(footprint.draft) if footprint.draft else 0
            )
        beside[-1] += footprint.head
        rooms = [usable_on_gpu(self.free[each.address] // devices.count(each)) for each in devices]

        def cost(at: int, start: int, stop: int) -> _Cost:
            size = ends[stop] - ends[start] + beside[at]
            if devices[at].backend == "cpu":
                return 0, size, (stop - start) ** 2
            return max(size - rooms[at], 0), 0, size**2 / max(rooms[at], 1)

        @cache
        def best(at: int, start: int) -> tuple[_Cost, list[int]]:
            """Return the least cost of the layers from `start` on, with the devices from `at` on, and their ranges."""
            if at == len(devices) - 1:
                return cost(at, start, count), [count - start]

            def ending_at(stop: int) -> tuple[_Cost, list[int]]:
                (a, b, c), ((x, y, z), later) = cost(at, start, stop), best(at + 1, stop)
                return (a + x, b + y, c + z), [stop - start, *later]

            return min(map(ending_at, range(start + 1, footprint.last_start - (len(devices) - at - 2) + 1)))

        (excess, on_cpu, _), layers = best(0, 0)
        on_cpu += sum(footprint.layers[at].experts for at in moved) + footprint.embedding * uses_cpu
        is_cpu_only = all(each.backend == "cpu" for each in devices)
        placement = Placement([each.backend for each in devices], layers, 0 if is_cpu_only else len(moved))
        return Plan([*devices], placement, int(excess), int(on_cpu))

    def best(self, gpus: Sequence[Hardware], cpu: Hardware, cpu_experts: int | None = None) -> Plan | None:
        """Return the fastest plan that fits these GPUs, or None if no layer does. `cpu_experts` is a user's wish."""
        return next((each for each in self._plans(gpus, cpu, cpu_experts) if not each.excess), None)

    def _plans(self, gpus: Sequence[Hardware], cpu: Hardware, cpu_experts: int | None) -> Iterator[Plan]:
        """Yield plans, the fastest first.

        Devices take turns, so one GPU is as fast as several. A token reads few experts, so those are the first to go.
        """
        gpus = sorted(gpus, key=lambda each: -self.free[each.address])[: self.footprint.last_start + 1]
        counts, with_experts = range(1, len(gpus) + 1), self.footprint.counts.with_experts
        yield from (self.split(gpus[:count], cpu_experts or 0) for count in counts)
        if cpu_experts is None:
            cpu_experts = with_experts
            for some in (gpus[:count] for count in reversed(counts) if with_experts):
                fewest = bisect_left(range(with_experts), True, 1, key=lambda moved: not self.split(some, moved).excess)
                yield self.split(some, fewest)
        yield from (
            self.split([*gpus[:count], cpu], cpu_experts) for count in reversed(counts[: self.footprint.last_start])
        )

    def _cache(self, layer: LayerBytes) -> int:
        slots = (
            min(self.tokens, layer.window + MAX_WINDOWED_DRAFTS if layer.window else self.tokens) + PREFILL_CHUNK + PAGE
        )
        return int((layer.token * slots + layer.state * FEWEST_STATES) * self._slack)
