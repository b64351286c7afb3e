"""Traces the model on the meta device into MLIR that names its weights but holds none."""

import warnings
from pathlib import Path

import torch
from iree.turbine import aot

from aot.model import Model
from runtime.manifest import PAGE, PARAMETER_SCOPE, Column


def trace(model: Model, path: Path) -> None:
    """Write `run_initialize`, for any number of tokens, and `run_forward`, the same step for exactly one."""
    aot.externalize_module_parameters(model, external_scope=PARAMETER_SCOPE)
    tokens, slots, wanted, rows = (torch.export.Dim(name) for name in ("tokens", "slots", "wanted", "rows"))
    caches = [{0: rows}] * len(model.layers)
    programs = aot.FxProgramsBuilder(model)
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # torch 2.13 warns about its own code.
        aot.extend_aot_decompositions(from_current=False),  # Custom ops have none, and looking takes a second trace.
    ):
        for name, examples, shapes in [  # Torch freezes an example size of 1, so each dynamic one is larger.
            ("run_initialize", _examples(model, 5, 3), ({0: tokens}, {0: slots}, {0: wanted}, caches)),
            ("run_forward", _examples(model, 1, 1), (None, {0: slots}, None, caches)),
        ]:
            programs.export_program(Model.forward, name=name, args=examples, dynamic_shapes=shapes, strict=False)
        aot.export(programs).save_mlir(path)


def _examples(model: Model, tokens: int, wanted: int) -> tuple[object, ...]:
    with torch.device("meta"):
        indices = [torch.empty(shape, dtype=torch.int32) for shape in [(tokens, len(Column)), (7,), (wanted,)]]
        shape = (2 * model.heads.keys * PAGE, model.heads.dim)
        return *indices, [torch.empty(shape, dtype=model.cache_dtype) for _ in model.layers]
