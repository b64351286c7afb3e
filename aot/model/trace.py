"""Traces the model on the meta device into MLIR that names its weights but holds none."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from iree.turbine import aot
from torch import Tensor

from aot.kernels.registry import LOWERINGS
from aot.model.decoder import Decoder, Model
from aot.model.linears import Table
from aot.ops.custom_op import DTYPES
from aot.ops.transfers import copy
from runtime.format.layout import BLOCK_ROWS, GROUP, head_blocks, round_up
from runtime.format.manifest import (
    DECODE_ENTRY,
    DRAFT_ENTRY,
    NOMINAL_LENGTH,
    PARAMETER_SCOPE,
    PREFILL_ENTRY,
    Column,
    Transition,
    cache_row,
)
from runtime.format.sparsity import STATS_WIDTH

Shapes = dict[int, object] | None  # The axes of a tensor that may vary.
Rows = tuple[int, Shapes]  # An example of how many, and whether that varies.


class _Operand(NamedTuple):
    example: Tensor
    shapes: Shapes
    stays_on_device: bool = False


class _Entry(NamedTuple):
    lowering: str
    arguments: list[_Operand | list[_Operand]]
    results: list[_Operand]  # All but the caches.


def trace(model: Model, path: Path, has_tenants: bool) -> None:
    """Write `run_initialize`, for any number of tokens, and `run_forward`, the same step for exactly one.

    If the lowering has other kernels for many tokens, `run_prefill` is `run_initialize` with those.
    """
    buffers, entries = len(model.spec.delta_buffers) if has_tenants else 0, {}
    lowerings = {"run_initialize": model.lowering, DECODE_ENTRY: model.lowering}
    if for_prefill := LOWERINGS[model.lowering].for_prefill:
        lowerings[PREFILL_ENTRY] = for_prefill
    row_blocks = (model.lm_head or model.embed_tokens).blocks[0]
    vocabulary = BLOCK_ROWS * (head_blocks(row_blocks) if has_tenants else row_blocks)
    for name, lowering in lowerings.items():
        # Torch freezes an example size of 1, so those that vary are larger.
        varying: list[Rows] = [(5, _varying("tokens")), (4, _varying("finished")), (3, _varying("wanted"))]
        tokens, finished, wanted = rows = [(1, None)] * 3 if name == DECODE_ENTRY else varying
        deltas = [_indices((64, _varying(f"words{each}")))._replace(stays_on_device=True) for each in range(buffers)]
        tenancy = [*map(_indices, rows), *deltas] if buffers else []
        stats = [_floats(tokens, STATS_WIDTH)] * model.has_stats
        windowed = [_indices(tokens, len(Column))] * model.spec.has_mixed_windows
        transitions = [_indices(tokens, len(Transition))] * bool(model.spec.delta_nets)
        arguments = [*_step_arguments(model, rows), tenancy, stats, windowed, transitions]
        results = [_floats(wanted, vocabulary), _floats(finished, _hidden_width(model))]
        results += [_floats(finished, STATS_WIDTH)] * model.has_stats
        results += [_floats(finished, _hidden_width(model)) for _ in model.taps]
        entries[name] = _Entry(lowering, arguments, results)
    _export(model, entries, path)


def trace_draft(model: Decoder, state_widths: Sequence[int], path: Path) -> None:
    """Write `run_draft`, which takes states of these widths. A small model takes none, and also gets `run_forward`."""
    assert isinstance(model.lm_head, Table)
    sizes: dict[str, list[Rows]] = {DRAFT_ENTRY: [(5, _varying("tokens")), (3, _varying("wanted"))]}
    if not state_widths:
        sizes[DECODE_ENTRY] = [(1, None)] * 2
    entries = {}
    for name, (tokens, wanted) in sizes.items():
        arguments = [*_step_arguments(model, [tokens, wanted]), [_floats(tokens, each) for each in state_widths]]
        widths = [BLOCK_ROWS * model.lm_head.blocks[0], *state_widths[:1]]
        entries[name] = _Entry(model.lowering, arguments, [_floats(wanted, each) for each in widths])
    _export(model, entries, path)


def _varying(name: str) -> Shapes:
    return {0: torch.export.Dim(name)}


def _hidden_width(model: Decoder) -> int:
    return round_up(model.spec.hidden_size, GROUP)


def _indices(rows: Rows, *width: int) -> _Operand:
    return _Operand(torch.empty(rows[0], *width, dtype=torch.int32, device="meta"), rows[1])


def _floats(rows: Rows, width: int) -> _Operand:
    return _Operand(torch.empty(rows[0], width, device="meta"), rows[1])


def _step_arguments(model: Decoder, rows: Sequence[Rows]) -> list[_Operand | list[_Operand]]:
    """Return the metadata, the slots to read, each choice of rows and the caches."""
    tokens, *choices = rows
    is_dynamic = LOWERINGS[model.lowering].dynamic_cache_shape
    varying = cache(lambda name: _varying(name) if is_dynamic else None)

    def pool(width: int, element: str, rows: str) -> _Operand:
        """Those that are alike share the name of their size."""
        return _Operand(torch.empty(NOMINAL_LENGTH, width, dtype=DTYPES[element], device="meta"), varying(rows), True)

    caches = [
        pool(*cache_row(each.head_dim, model.cache_type), f"rows_{each.num_kv_heads}_{bool(each.sliding_window)}")
        for each in model.spec.cached_layers.values()
    ]
    caches += [pool(each.state_size, "f32", "states") for each in model.spec.delta_nets.values()]
    indices = [_indices(tokens, len(Column)), _indices((NOMINAL_LENGTH, varying("slots"))), *map(_indices, choices)]
    return [*indices, caches]


def _each(arguments: Sequence[Any], field: str) -> tuple[Any, ...]:
    """Return a field of every operand, nested as the arguments are."""
    return tuple([*_each(each, field)] if isinstance(each, list) else getattr(each, field) for each in arguments)


def _with_transfers(entry: _Entry) -> Callable[..., tuple[Tensor, ...]]:
    """Return the step of a GPU whose arguments are in the host's memory, as are buffers for its results after them."""

    def on_device(argument: Any, stays: Any) -> Any:
        if isinstance(stays, list):
            return [*map(on_device, argument, stays)]
        return argument if stays else copy(argument, None, entry.lowering)

    def step(model: Decoder, arguments: Sequence[Any], targets: Sequence[Tensor]) -> tuple[Tensor, ...]:
        results = model.forward(*map(on_device, arguments, _each(entry.arguments, "stays_on_device")))
        delivered = [copy(each, target, entry.lowering) for each, target in zip(results, targets, strict=False)]
        return *delivered, *results[len(targets) :]

    return step


def _export(model: Decoder, entries: dict[str, _Entry], path: Path) -> None:
    aot.externalize_module_parameters(model, external_scope=PARAMETER_SCOPE)
    programs = aot.FxProgramsBuilder(model)
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # torch 2.13 warns about its own code.
        aot.extend_aot_decompositions(from_current=False),  # Custom ops have none, and looking takes a second trace.
    ):
        for name, entry in entries.items():
            function = type(model).forward
            examples, shapes = (_each(entry.arguments, each) for each in ("example", "shapes"))
            if LOWERINGS[entry.lowering].maps_arguments:
                function = _with_transfers(entry)
                examples, shapes = (examples, _each(entry.results, "example")), (shapes, _each(entry.results, "shapes"))
            with model.lowered_by(entry.lowering):
                programs.export_program(function, name=name, args=examples, dynamic_shapes=shapes, strict=False)
        aot.export(programs).save_mlir(path)
