"""Makes a build. Its parts are cached apart."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from aot.architectures.pooling import read_pooling
from aot.build import resources
from aot.build.drafts import add_draft
from aot.build.parts import compiled, shape_of, weights_entry
from aot.build.planning import BuildPlan, Writer, calibrate_weights, make_plan, new_model, report_plan
from aot.build.request import ExportRequest
from aot.cache import keys, provenance, store
from aot.catalog import short_name
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.source_model import fingerprints
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.methods.draft.kinds import Draft
from aot.methods.sparse.parameters import write_rules
from aot.methods.sparse.thresholds import pruned_inputs
from aot.model import archive
from aot.model.decoder import USUAL, Model, Plan
from aot.model.imported_formats import report
from aot.model.known_answer import compute_answer
from aot.model.segments import plan_segments
from aot.model.trace import trace
from aot.model.weights import UNCALIBRATED, write_weights
from aot.progress import say, stopwatch
from aot.targets import Target
from runtime.format import manifest
from runtime.format.manifest import Base, Manifest
from runtime.format.spec import ModelSpec
from runtime.format.split import Placement, Shard, Split, is_cache
from runtime.system.digests import digest_files
from runtime.system.files import read_json

_FINGERPRINTS_FILE = "fingerprints.json"


def build(
    request: ExportRequest,
    source: CheckpointSource,
    spec: ModelSpec,
    draft: Draft | None,
    writer: Writer,
    folder: Path,
) -> None:
    """Fill `folder` with a build."""
    tokenizer = read_tokenizer(source.folder)
    text = read_text_settings(source.folder, tokenizer, request.row)
    max_tokens = request.row.max_tokens or spec.max_position_embeddings
    placement = request.split.placement(spec, source.name) if request.split else None
    for_draft = request
    if request.split and placement:
        for_draft = request.whole(request.split.shard_targets(placement)[placement.draft_shard])
    draft_info, draft_parts = add_draft(for_draft, source, spec, draft, folder) if draft else (None, [])
    plan, calibration = planned = make_plan(request, source, spec, writer)
    if not placement:
        resources.check_memory(_with_cache(request, spec, plan), request.target, max_tokens)
    weights = _weights(request, source, spec, planned)
    weights_file = weights / request.weights_file
    # The weights have the last word on whether the head is tied.
    spec = replace(spec, tie_word_embeddings="lm_head.weight" not in archive.places(weights_file))
    model = _with_cache(request, spec, plan)
    taps, split = draft.layout.taps if draft else (), None
    if placement:
        split, modules = split_modules(request, spec, plan, taps, placement)
    else:
        modules = {manifest.MODULE_FILE: module(request, spec, plan, taps)}
    parts = [weights, *chain(*modules.values()), *draft_parts, *([calibration.folder] if calibration else [])]
    imported = None if request.random_weights else source.quantized_as
    if imported and not (planned.is_scaled or request.sets_expert_bits):
        report(model, source.checkpoint())
    if plan:
        report_plan(model, calibration, folder)
    for path in (weights_file, weights / manifest.ANSWER_FILE, *(vmfb / name for name, (_, vmfb) in modules.items())):
        store.link(path, folder)
    if request.kv_cache:
        store.link(weights / manifest.SMOOTHING_FILE, folder)
    if thresholds := request.thresholds:
        (folder / manifest.THRESHOLDS_FILE).write_text(thresholds.text, encoding="utf-8")
    if pruning := request.pruning:
        (folder / manifest.PRUNING_FILE).write_text(pruning.text, encoding="utf-8")
    if model.has_stats:
        rules = (request.rules(spec), pruning.rules if pruning else ())
        write_rules(model, *rules, weights_file, folder / manifest.RULES_FILE)
    if tokenizer:
        tokenizer.save(str(folder / manifest.TOKENIZER_FILE), pretty=False)
    base = Base(request.row.model, spec.to_config(), **read_json(weights / _FINGERPRINTS_FILE))
    of_file = source.gguf.model_name if source.gguf and not source.revision else None
    Manifest(
        model=request.row.name or of_file or request.row.model,
        revision=source.revision,
        random_weights=request.random_weights,
        quantization=request.quantization,
        precision=request.precision,
        **_described(request.target),
        toolchain=keys.builder_version(),
        parts=[each.relative_to(request.artifacts).as_posix() for each in parts],
        max_tokens=max_tokens,
        shape=shape_of(spec, spec.sliding_window),
        text=text,
        files=digest_files(folder),
        parameters=model.sizes,
        tenants=request.tenants,
        base=base if request.tenants else None,
        draft=draft_info,
        default_draft=request.default_draft and short_name(request.default_draft),
        thresholds=pruned_inputs(thresholds.rules, spec) if thresholds else None,
        calibration=Path(str(request.calibration)).name if planned.is_scaled and not request.random_weights else None,
        bits=request.bits,
        bits_per_weight=round(model.bits_per_weight, 4),
        imported=imported,
        formats={name: each.storage.fmt for name, each in model.matrices.items() if name in plan},
        expert_bits=request.expert_bits,
        expert_allocation=request.expert_allocation and Path(request.expert_allocation).name,
        expert_rule=request.expert_rule,
        is_mix=request.is_mix and not imported,
        skipping=pruning.skipping(spec) if pruning else None,
        kv_cache=request.kv_cache,
        has_given_template=bool(request.row.forced_template),
        pooling=read_pooling(source.folder, source.name),
        split=split,
    ).save(folder)
    provenance.add(request.build_folder(source.revision), source.name)


def module(request: ExportRequest, spec: ModelSpec, plan: Plan = USUAL, taps: Sequence[int] = ()) -> tuple[Path, Path]:
    """Trace and compile the model unless that is cached. Return the cache entries of its MLIR and its vmfb."""
    model, variant = _with_cache(request, spec, plan, taps), _variant(request, spec, plan, taps)
    return compiled(
        request, spec, variant, manifest.MODULE_FILE, lambda path: trace(model, path, bool(request.tenants))
    )


def split_modules(
    request: ExportRequest, spec: ModelSpec, plan: Plan, taps: Sequence[int], placement: Placement
) -> tuple[Split, dict[str, tuple[Path, Path]]]:
    """Do as `module` for each shard. Return what the manifest says of them, and their entries by the module's name."""
    assert request.split
    has_tenants, shards, modules = bool(request.tenants), [], {}
    planned = plan_segments(_with_cache(request, spec, plan, taps), placement, has_tenants)
    for index, target in enumerate(request.split.shard_targets(placement)):
        own = {number: each for number, each in enumerate(planned) if each.segment.shard == index}
        name = manifest.SHARD_FILE.format(index) if index else manifest.MODULE_FILE
        model = _with_cache(request.whole(target), spec, plan, taps)
        variant = _variant(request, spec, plan, taps), name, [(at, *each[:3]) for at, each in own.items()]
        write_mlir = partial(trace, model, has_tenants=has_tenants, segments=own)
        modules[name] = compiled(request.whole(target), spec, variant, name, write_mlir)
        read = {name for each in own.values() for name in each.parameters}
        parameters = {name: size for name, size in model.sizes.items() if name in read}
        caches = {
            int(name.partition(".")[2]) for each in own.values() for name in each.segment.inputs if is_cache(name)
        }
        shards.append(Shard(**_described(target), module=name, parameters=parameters, caches=sorted(caches)))
    return Split(placement, shards, [each.segment for each in planned], len(spec.moe_layers)), modules


def _described(target: Target) -> dict[str, Any]:
    """Return what a manifest says of a target."""
    return dict(
        backend=target.backend,
        target=target.name,
        machine=target.machine,
        cpu_features=list(target.features if target.machine else ()),
        gpu_features=list(target.features if target.is_fast_gpu else ()),
    )


def _variant(request: ExportRequest, spec: ModelSpec, plan: Plan, taps: Sequence[int]) -> object:
    """Return what shapes a module, beside the model and the target."""
    return bool(request.tenants), list(request.rules(spec)), plan, bool(request.pruning), request.kv_cache, taps


def _with_cache(request: ExportRequest, spec: ModelSpec, plan: Plan, taps: Sequence[int] = ()) -> Model:
    model = new_model(request, spec, plan)
    model.taps = taps
    if request.kv_cache:
        model.use_int8_cache()
    return model


def _weights(request: ExportRequest, source: CheckpointSource, spec: ModelSpec, planned: BuildPlan) -> Path:
    """Pack the weights unless that is cached. Return their entry, which has the known answer and fingerprints too."""
    plan, calibration = planned

    def make(entry: Path) -> None:
        model = new_model(request, spec, plan)
        resources.check_disk(model, entry, None if request.random_weights else source)
        checkpoint = None if request.random_weights else source.checkpoint()
        if checkpoint and spec.tie_word_embeddings and not checkpoint.is_tied(spec):
            say(f"warning: {source.name} is said to be tied, but its lm_head differs. Using that head.")
            model = new_model(request, replace(spec, tie_word_embeddings=False), plan)
        found = calibrate_weights(request, source, model.spec, checkpoint, planned) if checkpoint else UNCALIBRATED
        write_weights(model, checkpoint, entry / request.weights_file, found)
        (entry / _FINGERPRINTS_FILE).write_text(json.dumps(fingerprints(checkpoint, spec)))
        with stopwatch("Computing the known answer"):
            answer, smoothing = compute_answer(model, entry / request.weights_file)
        answer.save(entry)
        archive.write(smoothing, iter(smoothing.items()), entry / manifest.SMOOTHING_FILE)

    shape = replace(spec, max_position_embeddings=0)
    text: object = calibration and calibration.folder.name
    if planned.is_scaled and not (calibration or request.random_weights):
        # The template is left out. It hardly moves the input scales, and editing it should not take minutes.
        text = (tokenizer := read_tokenizer(source.folder)) and tokenizer.get_vocab(with_added_tokens=False)
    layout = (shape, list(request.rules(spec)), request.weights_file, plan, text)
    return store.get_or_make_part(weights_entry(request, [source], layout), make)
