"""How a step is cut into calls, so that a model can lie on several devices.

A *shard* is what one device holds: a module, and the weights and caches that it reads. A *segment* is one call of a
shard's module. Segments run in order, and each takes and gives arrays by name. A build that is not split has one of
each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from runtime.format.layout import EXTRA_TOKENS, GROUP, round_up
from runtime.format.sparsity import STATS_WIDTH
from runtime.system import cpu
from runtime.system.errors import IngotError
from runtime.system.hardware import Hardware

Item = TypeVar("Item")

# The step's arguments and results, which `docs/step.md` describes.
METADATA, READ_SLOTS, STATE_ROWS, LOGIT_ROWS = "metadata", "read_slots", "state_rows", "logit_rows"
TENANTS = ("tenants", "state_tenants", "logit_tenants")  # Of all tokens, and of each choice of rows.
STATS, WINDOWED, TRANSITIONS = "stats", "windowed", "transitions"
LOGITS, STATES = "logits", "states"
CACHE, DELTAS, TAP = "cache.{}", "deltas.{}", "tap.{}"  # Each takes a number. Recurrent states follow the KV caches.
DRAFT_INPUT = "draft_input.{}"  # The states that a draft head reads.


@dataclass(frozen=True)
class Result:
    name: str
    rows: str  # The argument that has as many: METADATA, STATE_ROWS or LOGIT_ROWS.
    width: int
    element: str = "f32"


@dataclass(frozen=True)
class Segment:
    shard: int
    inputs: list[str]
    results: list[Result]  # The call also returns the caches among its inputs, which it has updated in place.

    @cached_property
    def passed(self) -> list[str]:
        """The inputs that come with each call. The module holds the others, which are caches."""
        return [each for each in self.inputs if not is_cache(each)]


@dataclass(frozen=True)
class Shard:
    backend: str
    target: str
    machine: str | None  # With `cpu_features`, what a CPU must have.
    cpu_features: list[str]
    gpu_features: list[str]
    module: str  # The name of its file.
    parameters: dict[str, int]  # The bytes of each that the module reads.
    caches: list[int]

    @cached_property
    def is_cpu(self) -> bool:
        return self.backend == "cpu"

    def mismatch(self, hardware: Hardware) -> str | None:
        """Return why the hardware cannot run the module, or None. IREE would load it, and die in the first kernel."""
        if self.is_cpu:
            missing = cpu.lacks(self.machine, self.cpu_features)
            return f"this processor lacks {', '.join(sorted(missing))}" if missing else None
        return hardware.mismatch(self.target, self.gpu_features)


@dataclass(frozen=True)
class Placement:
    """Where a model's layers go, as --backend, --layers and --experts say it."""

    backends: list[str]  # Of each range of layers.
    layers: list[int]  # In each range.
    cpu_experts: int = 0  # Of the layers that have experts, so many of the first keep them on the CPU.

    @property
    def backend(self) -> str:
        return ",".join(self.backends)

    @cached_property
    def _owners(self) -> list[int | None]:
        """Each GPU's range has a shard of its own. All the CPU's work shares one, which is None here."""
        owners = [None if each == "cpu" else at for at, each in enumerate(self.backends)]
        return [*owners, *[None] * bool(self.cpu_experts)]

    @cached_property
    def shard_ranges(self) -> list[int | None]:
        """For each shard, the range whose GPU it is on, or None for the CPU."""
        return list(dict.fromkeys(self._owners))

    @property
    def range_shards(self) -> list[int]:
        return [self.shard_ranges.index(each) for each in self._owners[: len(self.backends)]]

    @property
    def cpu_shard(self) -> int | None:
        return self.shard_ranges.index(None) if None in self.shard_ranges else None

    @property
    def draft_shard(self) -> int:
        """A draft takes no room on a GPU if the CPU is in use anyway."""
        return self.cpu_shard or 0

    def of_shards(self, of_ranges: Sequence[Item], of_cpu: Item) -> list[Item]:
        """Return what each shard has, such as its device, given what the ranges and the CPU have."""
        return [of_cpu if at is None else of_ranges[at] for at in self.shard_ranges]

    def options(self) -> dict[str, str | None]:
        """Return the export options that ask for it."""
        return {
            "backend": self.backend,
            "layers": ",".join(map(str, self.layers)) if len(self.layers) > 1 else None,
            "experts": f"cpu:{self.cpu_experts}" if self.cpu_experts else None,
        }

    def describe(self, names: Sequence[str]) -> str:
        """Say what is where, given a name for each range's device."""
        ranges = [f"{count} on {name}" for count, name in zip(self.layers, names, strict=True)]
        ranges[0] = ranges[0].replace(" on ", f" layer{'s' * (self.layers[0] != 1)} on ", 1)
        experts = f", with the experts of {self.cpu_experts} layer{'s' * (self.cpu_experts != 1)} on the CPU"
        where = f"{', '.join(ranges[:-1])} and {ranges[-1]}" if len(ranges) > 1 else names[0]
        return where + experts * bool(self.cpu_experts)


@dataclass(frozen=True)
class Split:
    placement: Placement
    shards: list[Shard]
    segments: list[Segment]
    expert_layers: int  # How many layers have experts.

    def check(self) -> None:
        """Raise ValueError unless its parts agree, as far as is needed to describe a build that is not yet verified."""
        placement = self.placement
        backends = [self.shards[each].backend for each in placement.range_shards if each < len(self.shards)]
        is_whole = len(self.shards) == len(placement.shard_ranges) and len(placement.layers) == len(backends) > 0
        if not is_whole or backends != placement.backends:
            raise ValueError("its shards are not those of its split")


class Layers(NamedTuple):
    """What a placement must know of a model."""

    total: int
    with_experts: int
    last_start: int  # Of a range. Later layers share an earlier one's cache, and so its device.


def whole_step(
    sizes: tuple[int, int],
    caches: int,
    delta_buffers: int,
    taps: int,
    has_stats: bool,
    has_mixed_windows: bool,
    is_hybrid: bool,
) -> Segment:
    """Return the one segment of a step that is not split. `sizes` has the vocabulary's and the hidden size."""
    inputs = [METADATA, READ_SLOTS, STATE_ROWS, LOGIT_ROWS, *map(CACHE.format, range(caches))]
    inputs += [*TENANTS, *map(DELTAS.format, range(delta_buffers))] if delta_buffers else []
    inputs += [STATS] * has_stats + [WINDOWED] * has_mixed_windows + [TRANSITIONS] * is_hybrid
    vocabulary, hidden = (round_up(each, GROUP) for each in sizes)
    results = [Result(LOGITS, LOGIT_ROWS, vocabulary + EXTRA_TOKENS * bool(delta_buffers))]
    results += [Result(STATES, STATE_ROWS, hidden), *[Result(STATS, STATE_ROWS, STATS_WIDTH)] * has_stats]
    return Segment(0, inputs, results + [Result(TAP.format(at), STATE_ROWS, hidden) for at in range(taps)])


def draft_step(caches: int, logits_width: int, state_widths: Sequence[int]) -> Segment:
    """Return a draft's step. A head reads states of these widths, and gives one like the first."""
    inputs = [METADATA, READ_SLOTS, LOGIT_ROWS, *map(CACHE.format, range(caches))]
    inputs += map(DRAFT_INPUT.format, range(len(state_widths)))
    states = [Result(STATES, LOGIT_ROWS, each) for each in state_widths[:1]]
    return Segment(0, inputs, [Result(LOGITS, LOGIT_ROWS, logits_width), *states])


def is_cache(name: str) -> bool:
    return name.startswith(CACHE.format(""))


def segment_entry(entry_point: str, number: int) -> str:
    """Return the name that an entry point has for one segment of a split build."""
    return f"{entry_point}_{number}"


def expert_layers(experts: str | None, all_layers: int) -> int:
    """Return how many layers --experts means."""
    return min(int(experts.partition(":")[2] or all_layers), all_layers) if experts else 0


def read_placement(backend: str, layers: str | None, experts: str | None, model: Layers, name: str) -> Placement:
    """Return what the export options ask for, or refuse them for this model."""
    backends, counts = backend.split(","), [int(each) for each in layers.split(",")] if layers else [model.total]
    if len(counts) != len(backends) or sum(counts) != model.total:
        raise IngotError(
            f"{name} has {model.total} layers, to run on {backend}. Give --layers a number for each device, with that"
            " sum."
        )
    if sum(counts[:-1]) > model.last_start:
        together = model.total - model.last_start
        raise IngotError(f"The last {together} layers of {name} share caches. Give --layers a last range that large.")
    if experts and not model.with_experts:
        raise IngotError(f"{name} has no experts. Leave --experts out: --device cuda,cpu splits a model by its layers.")
    on_cpu = expert_layers(experts, model.with_experts) if set(backends) != {"cpu"} else 0
    return Placement(backends, counts, on_cpu)
