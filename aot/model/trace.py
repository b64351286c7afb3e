"""Traces the model on the meta device into MLIR that names its weights but holds none."""

import warnings
from pathlib import Path

import torch
from iree.turbine import aot

from aot.kernels.registry import LOWERINGS
from aot.model.decoder import Decoder, Model
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import DRAFT_ENTRY, NOMINAL_LENGTH, PARAMETER_SCOPE, Column
from runtime.format.sparsity import STATS_WIDTH

Shapes = dict[int, object] | None  # The axes of an argument that may vary.


def trace(model: Model, path: Path, has_tenants: bool) -> None:
    """Write `run_initialize`, for any number of tokens, and `run_forward`, the same step for exactly one."""
    buffers, entries = len(model.linears) if has_tenants else 0, {}
    # Torch freezes an example size of 1, so those that vary are larger.
    for name, sizes in [("run_initialize", (5, 4, 3)), ("run_forward", (1, 1, 1))]:
        shapes = [_varying(each) if sizes[0] > 1 else None for each in ("tokens", "finished", "wanted")]
        step = _step_arguments(model, list(zip(sizes, shapes, strict=True)))
        tenancy = [_indices(each) for each in (*sizes, *[64] * buffers) if buffers]
        varying = [*shapes, *(_varying(f"words{number}") for number in range(buffers))] if buffers else []
        stats = [torch.empty(sizes[0], STATS_WIDTH, device="meta")] * model.has_stats
        entries[name] = [*step, (tenancy, varying), (stats, shapes[: len(stats)])]
    _export(model, entries, path)


def trace_draft(model: Decoder, path: Path) -> None:
    """Write a draft head's one entry point. It mostly takes several tokens, so it has none for exactly one."""
    tokens, width = _varying("tokens"), round_up(model.spec.hidden_size, GROUP)
    step = _step_arguments(model, [(5, tokens), (3, _varying("wanted"))])
    _export(model, {DRAFT_ENTRY: [*step, (torch.empty(5, width, device="meta"), tokens)]}, path)


def _varying(name: str) -> Shapes:
    return {0: torch.export.Dim(name)}


def _indices(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32, device="meta")


def _step_arguments(model: Decoder, rows: list[tuple[int, Shapes]]) -> list[tuple[object, object]]:
    """Return an example and the dynamic axes of the metadata, the slots to read, each choice of rows and the caches."""
    (tokens, any_tokens), *choices = rows
    is_dynamic = LOWERINGS[model.lowering].dynamic_cache_shape
    slots, cache_rows = (_varying(each) if is_dynamic else None for each in ("slots", "rows"))
    widths = [layer.attention.head_dim for layer in model.spec.layers]
    caches = [torch.empty(NOMINAL_LENGTH, width, dtype=model.cache_dtype, device="meta") for width in widths]
    return [
        (_indices(tokens, len(Column)), any_tokens),
        (_indices(NOMINAL_LENGTH), slots),
        *((_indices(size), shapes) for size, shapes in choices),
        (caches, [cache_rows] * len(caches)),
    ]


def _export(model: Decoder, entries: dict[str, list[tuple[object, object]]], path: Path) -> None:
    aot.externalize_module_parameters(model, external_scope=PARAMETER_SCOPE)
    programs = aot.FxProgramsBuilder(model)
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # torch 2.13 warns about its own code.
        aot.extend_aot_decompositions(from_current=False),  # Custom ops have none, and looking takes a second trace.
    ):
        for name, arguments in entries.items():
            examples, shapes = zip(*arguments, strict=True)
            programs.export_program(type(model).forward, name=name, args=examples, dynamic_shapes=shapes, strict=False)
        aot.export(programs).save_mlir(path)
