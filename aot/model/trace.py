"""Traces the model on the meta device into MLIR that names its weights but holds none."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from iree.turbine import aot
from torch import Tensor

from aot.kernels.registry import LOWERINGS
from aot.model.decoder import Decoder, Model
from aot.model.linears import Table
from aot.model.segments import PlannedSegment, whole_segment
from aot.model.signature import Operand, operand, result_operand, rows_of, step_arguments
from aot.model.step import Piece, Values
from aot.ops.transfers import copy
from runtime.format.layout import BLOCK_ROWS
from runtime.format.manifest import DECODE_ENTRY, DRAFT_ENTRY, GENERAL_ENTRY, PARAMETER_SCOPE, PREFILL_ENTRY
from runtime.format.split import (
    DRAFT_INPUT,
    METADATA,
    draft_step,
    is_cache,
    segment_entry,
)


class _Entry(NamedTuple):
    name: str
    lowering: str
    run: Callable[[Values], object]  # It adds the results to the arguments.
    arguments: dict[str, Operand]
    results: dict[str, Operand]  # All but the caches.
    pieces: Sequence[Piece] = ()  # Unless it is the whole step.


def trace(model: Model, path: Path, has_tenants: bool, segments: Mapping[int, PlannedSegment] | None = None) -> None:
    """Write `run_initialize`, for any number of tokens, and `run_forward`, the same step for exactly one.

    If the lowering has other kernels for many tokens, `run_prefill` is `run_initialize` with those. A shard of a split
    build has them for each of its `segments`, which come by number.
    """
    lowerings = {GENERAL_ENTRY: model.lowering, DECODE_ENTRY: model.lowering}
    if for_prefill := LOWERINGS[model.lowering].for_prefill:
        lowerings[PREFILL_ENTRY] = for_prefill

    def entries(name: str, lowering: str) -> Iterator[_Entry]:
        rows = rows_of(name == DECODE_ENTRY)
        usual = step_arguments(model, lowering, rows)
        for number, each in (segments or {0: whole_segment(model, has_tenants)}).items():
            known = usual | {given.name: result_operand(given, rows) for given in each.carried}
            yield _Entry(
                segment_entry(name, number) if segments else name,
                lowering,
                lambda values, pieces=each.pieces: model.forward(values, pieces, has_tenants),  # type: ignore[misc]
                {name: known[name] for name in each.segment.inputs},
                {result.name: result_operand(result, rows) for result in each.segment.results},
                each.pieces,
            )

    _export(model, (each for pair in lowerings.items() for each in entries(*pair)), path)


def trace_draft(model: Decoder, state_widths: Sequence[int], path: Path) -> None:
    """Write `run_draft`, which takes states of these widths. A small model takes none, and also gets `run_forward`."""
    assert isinstance(model.lm_head, Table)
    segment = draft_step(len(model.spec.cached_layers), BLOCK_ROWS * model.lm_head.blocks[0], state_widths)

    def entry(name: str) -> _Entry:
        rows = rows_of(name == DECODE_ENTRY)
        known = step_arguments(model, model.lowering, rows)
        for at, width in enumerate(state_widths):
            known[DRAFT_INPUT.format(at)] = operand(rows[METADATA], width, element="f32")
        results = {each.name: result_operand(each, rows) for each in segment.results}
        return _Entry(name, model.lowering, model.forward, {each: known[each] for each in segment.inputs}, results)

    _export(model, map(entry, [DRAFT_ENTRY] if state_widths else [DRAFT_ENTRY, DECODE_ENTRY]), path)


def _function(entry: _Entry) -> Callable[..., tuple[Tensor, ...]]:
    """Return the entry point. With `targets` for results, those and its small arguments are in the host's memory."""

    def step(_: Decoder, arguments: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, ...]:
        values = {
            name: copy(given, None, entry.lowering) if targets and not each.stays_on_device else given
            for (name, each), given in zip(entry.arguments.items(), arguments, strict=True)
        }
        entry.run(values)
        results = [values[name] for name in entry.results]
        if targets:
            results = [copy(each, target, entry.lowering) for each, target in zip(results, targets, strict=True)]
        return *results, *(values[name] for name in entry.arguments if is_cache(name))

    return step


def _export(model: Decoder, entries: Iterable[_Entry], path: Path) -> None:
    aot.externalize_module_parameters(model, external_scope=PARAMETER_SCOPE)
    programs = aot.FxProgramsBuilder(model)
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # torch 2.13 warns about its own code.
        aot.extend_aot_decompositions(from_current=False),  # Custom ops have none, and looking takes a second trace.
    ):
        for entry in entries:
            groups = (
                entry.arguments.values(),
                entry.results.values() if LOWERINGS[entry.lowering].maps_arguments else (),
            )
            examples = tuple([each.example for each in group] for group in groups)
            shapes = tuple([each.shapes for each in group] for group in groups)
            with model.only(entry.pieces), model.lowered_by(entry.lowering):
                programs.export_program(
                    _function(entry), name=entry.name, args=examples, dynamic_shapes=shapes, strict=False
                )
        aot.export(programs).save_mlir(path)
