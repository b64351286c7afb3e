"""Adds a draft to a build. It has a module and weights of its own, so the model's weights are the same with any."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from aot.build import resources
from aot.build.parts import compiled, shape_of, weights_entry
from aot.build.planning import BuildPlan, calibrate_weights, usual_plan
from aot.build.request import BUILTIN, ExportRequest
from aot.cache import store
from aot.catalog import Row, read_rows
from aot.checkpoint.source import CheckpointSource
from aot.methods.draft.kinds import Draft, Kind, blaming_the_draft
from aot.methods.draft.model import MODULES, DraftModel
from aot.methods.draft.tensors import CHECKPOINTS
from aot.model.decoder import USUAL, Plan
from aot.model.trace import trace_draft
from aot.model.weights import UNCALIBRATED, write_weights
from aot.progress import say
from runtime.format.manifest import DRAFT_FILES, DraftInfo
from runtime.format.spec import ModelSpec


def draft_model(request: ExportRequest, draft: Draft) -> tuple[ExportRequest, Plan, DraftModel]:
    """Return the draft's own request, its plan, and its module on the meta device."""
    kind, plan = draft.layout.kind, USUAL
    if kind == Kind.MODEL and request.quantization != "none":  # It is rounded as its own default build is.
        row, place = Row(draft.source.name, request.row.compile_flags), request.artifacts
        request = ExportRequest(row, request.target, "int4", request.precision, request.random_weights, place)
        plan = usual_plan(request := replace(request, calibration=BUILTIN, is_mix=True), draft.spec)
    with torch.device("meta"):
        return (
            request,
            plan,
            MODULES[kind](draft, request.quantization, request.precision, request.target.lowering, plan),
        )


@blaming_the_draft()
def add_draft(
    request: ExportRequest, source: CheckpointSource, spec: ModelSpec, draft: Draft, folder: Path
) -> tuple[DraftInfo, list[Path]]:
    """Return what the manifest says of the draft, and its cache entries."""
    module_file, weights_file, tokens_file = DRAFT_FILES
    kind, (request, plan, model) = draft.layout.kind, draft_model(request, draft)

    def make_weights(entry: Path) -> None:
        resources.check_disk(model, entry, None)
        if request.random_weights:
            write_weights(model, None, entry / weights_file)
            return
        say(f"Preparing the draft, {draft.name}")
        found = UNCALIBRATED
        if plan:
            found = calibrate_weights(request, draft.source, draft.spec, draft.checkpoint(), BuildPlan(plan))
            if draft.spec.tie_word_embeddings:
                found = found._replace(scalings={**found.scalings, "lm_head": found.scalings["embed_tokens"]})
        write_weights(model, CHECKPOINTS[kind](draft, source.checkpoint(), spec), entry / weights_file, found)

    sources = [draft.source] if kind == Kind.MODEL else [source, draft.source]
    entry = weights_entry(request, sources, (draft.spec, draft.layout, plan, draft.vocabulary))
    weights = store.get_or_make_part(entry, make_weights)
    variant = draft.layout, plan, len(draft.vocabulary)
    mlir, vmfb = compiled(
        request, draft.spec, variant, module_file, lambda path: trace_draft(model, model.state_widths, path)
    )
    for path in (weights / weights_file, vmfb / module_file):
        store.link(path, folder)
    (folder / tokens_file).write_text(json.dumps({"tokens": draft.vocabulary}))
    rows = (
        name for name, each in read_rows().items() if kind == Kind.MODEL and each.hf_model_name == draft.source.name
    )
    parts = shape_of(draft.spec, draft.window), model.sizes, kind != Kind.MODEL, list(draft.layout.taps)
    return DraftInfo(draft.name, draft.source.revision, *parts, next(rows, None)), [weights, mlir, vmfb]
