"""Traces the model on the meta device into MLIR that names its weights but holds none."""

import warnings
from pathlib import Path

import torch
from iree.turbine import aot

from aot.model import Model
from runtime.manifest import PAGE, PARAMETER_SCOPE, Column


def trace(model: Model, path: Path, has_tenants: bool) -> None:
    """Write `run_initialize`, for any number of tokens, and `run_forward`, the same step for exactly one."""
    aot.externalize_module_parameters(model, external_scope=PARAMETER_SCOPE)
    tokens, slots, wanted, rows = (torch.export.Dim(name) for name in ("tokens", "slots", "wanted", "rows"))
    caches = [{0: rows}] * len(model.layers)
    linears = len(model.linears) if has_tenants else 0
    arenas = [{0: torch.export.Dim(f"words{number}")} for number in range(linears)]
    programs = aot.FxProgramsBuilder(model)
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # torch 2.13 warns about its own code.
        aot.extend_aot_decompositions(from_current=False),  # Custom ops have none, and looking takes a second trace.
    ):
        for (
            name,
            examples,
            all_rows,
            wanted_rows,
        ) in [  # Torch freezes an example size of 1, so dynamic ones are larger.
            ("run_initialize", _examples(model, 5, 3, linears), {0: tokens}, {0: wanted}),
            ("run_forward", _examples(model, 1, 1, linears), None, None),
        ]:
            shapes = (all_rows, {0: slots}, wanted_rows, caches, [all_rows, wanted_rows, *arenas] if arenas else [])
            programs.export_program(Model.forward, name=name, args=examples, dynamic_shapes=shapes, strict=False)
        aot.export(programs).save_mlir(path)


def _examples(model: Model, tokens: int, wanted: int, arenas: int) -> tuple[object, ...]:
    with torch.device("meta"):
        indices = [torch.empty(shape, dtype=torch.int32) for shape in [(tokens, len(Column)), (7,), (wanted,)]]
        shape = (2 * model.heads.keys * PAGE, model.heads.dim)
        tenancy = [torch.empty(size, dtype=torch.int32) for size in (tokens, wanted, *[64] * arenas) if arenas]
        return *indices, [torch.empty(shape, dtype=model.cache_dtype) for _ in model.layers], tenancy
