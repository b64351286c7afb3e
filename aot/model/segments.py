"""Cuts the step into segments, each of which runs on one device, and finds the arrays that cross between them."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from aot.model.decoder import Model
from aot.model.signature import EXAMPLE_ROWS, rows_of, step_arguments
from aot.model.step import Part, Piece
from aot.ops.custom_op import ELEMENTS
from runtime.format.spec import ModelSpec
from runtime.format.split import (
    Placement,
    Result,
    Segment,
    is_cache,
    whole_step,
)

_ROWS = {count: name for name, count in EXAMPLE_ROWS.items()}


class PlannedSegment(NamedTuple):
    segment: Segment
    pieces: list[Piece]
    carried: list[Result]  # Those of its inputs that an earlier segment gave.
    parameters: set[str]


def whole_segment(model: Model, has_tenants: bool) -> PlannedSegment:
    """Return the one segment of a step that is not split."""
    spec = model.spec
    counts = len(spec.cached_layers) + len(spec.delta_nets), len(spec.delta_buffers) * has_tenants, len(model.taps)
    kinds = model.has_stats, spec.has_mixed_windows, bool(spec.delta_nets)
    return PlannedSegment(whole_step((spec.vocab_size, spec.hidden_size), *counts, *kinds), [], [], set(model.sizes))


def plan_segments(model: Model, placement: Placement, has_tenants: bool) -> list[PlannedSegment]:
    """Return the segments in order. A range starts a new one, and so does any change of device.

    What each takes and gives is found by running it on the meta device.
    """
    arguments = step_arguments(model, model.lowering, rows_of(False))
    values, made, runs = {name: each.example for name, each in arguments.items()}, set[str](), []
    for (_, shard), placed in groupby(_placed(model.spec, placement), lambda each: each[:2]):
        pieces, watched = [each[2] for each in placed], _WatchedValues(values)
        with _WatchedParameters(model) as parameters:
            model.forward(watched, pieces, has_tenants)
        carried = [_result(name, each) for name, each in watched.taken.items() if name in made]
        runs.append((shard, pieces, watched, carried, parameters.names))
        values |= watched.written
        made |= {name for name in watched.written if not is_cache(name)}
    wanted, planned = {each.name for each in whole_segment(model, has_tenants).segment.results}, []
    for shard, pieces, watched, carried, names in reversed(runs):
        results = [_result(name, each) for name, each in watched.written.items() if name in wanted & made]
        wanted = wanted - watched.written.keys() | watched.taken.keys()
        planned.append(PlannedSegment(Segment(shard, [*watched.taken], results), pieces, carried, names))
    return planned[::-1]


def _result(name: str, example: Tensor) -> Result:
    return Result(name, _ROWS[example.shape[0]], example.shape[1], ELEMENTS[example.dtype])


def _placed(spec: ModelSpec, placement: Placement) -> Iterator[tuple[int, int, Piece]]:
    """Yield each piece after its range and its shard.

    A step reads one row of the embedding for each token, so that stays off a GPU, unless it is the head too.
    """
    shards, cpu = placement.range_shards, placement.cpu_shard
    ranges = [at for at, count in enumerate(placement.layers) for _ in range(count)]
    yield 0, shards[-1] if spec.tie_word_embeddings else shards[0] if cpu is None else cpu, Piece(Part.EMBEDDING)
    for layer, at in enumerate(ranges):
        if cpu is not None and shards[at] != cpu and layer in spec.moe_layers[: placement.cpu_experts]:
            yield at, shards[at], Piece(Part.BEFORE_EXPERTS, layer)
            yield at, cpu, Piece(Part.EXPERTS, layer)
            if spec.layers[layer].has_post_norms:
                yield at, shards[at], Piece(Part.AFTER_EXPERTS, layer)
        else:
            yield at, shards[at], Piece(Part.LAYER, layer)
    yield ranges[-1], shards[-1], Piece(Part.HEAD)


class _WatchedValues(dict[str, Tensor]):
    """A step's arrays by name, which notes those that a segment takes from before it, and those that it writes."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__(values)
        self.taken: dict[str, Tensor] = {}
        self.written: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.written:
            self.taken[name] = super().__getitem__(name)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Tensor) -> None:
        if value is not self.get(name):
            self.written[name] = value
            super().__setitem__(name, value)


class _WatchedParameters(TorchFunctionMode):
    """Notes the names of the model's parameters that ops are given."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._by_id = {id(each): name for name, each in model.named_buffers()}
        self.names = set[str]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names |= {self._by_id[id(each)] for each in args if id(each) in self._by_id}
        return function(*args, **kwargs or {})
