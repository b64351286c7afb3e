"""Makes a build. Weights, MLIR and vmfb are cached apart, each under a key of only what shapes it."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from aot.architectures.pooling import read_pooling
from aot.build import resources
from aot.build.planning import BuildPlan, Writer, calibrate_weights, make_plan, new_model, report_plan
from aot.build.request import ExportRequest
from aot.cache import keys, provenance, store
from aot.catalog import short_name
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.source_model import fingerprints
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.compiler.driver import compile_module, temp_folder
from aot.compiler.rewrites import FAST_STEP_FLAGS
from aot.methods.draft.head import HeadCheckpoint
from aot.methods.draft.model import DraftCheckpoint, DraftModel
from aot.methods.sparse.parameters import write_rules
from aot.methods.sparse.thresholds import pruned_inputs
from aot.model import archive
from aot.model.decoder import USUAL, Model, Plan
from aot.model.imported_formats import report
from aot.model.known_answer import compute_answer
from aot.model.trace import trace, trace_draft
from aot.model.weights import UNCALIBRATED, write_weights
from aot.progress import say, stopwatch
from runtime.format import manifest
from runtime.format.manifest import Base, CacheShape, DraftHead, Manifest, Shape, weight_format
from runtime.format.spec import ModelSpec
from runtime.system import disk
from runtime.system.digests import digest_files
from runtime.system.errors import OTHER_TEMP, IngotError
from runtime.system.files import read_json

_MLIR_FILE = "model.mlir"
_FINGERPRINTS_FILE = "fingerprints.json"
_MODEL_CODE = ["aot/model", "aot/ops", "aot/quant", "aot/methods/draft", "runtime/format"]
_WEIGHTS_CODE = [*_MODEL_CODE, "aot/architectures", "aot/checkpoint", "aot/methods/awq", "aot/methods/gptq"]
_MODULE_CODE = [*_MODEL_CODE, "aot/kernels"]


def build(
    request: ExportRequest,
    source: CheckpointSource,
    spec: ModelSpec,
    head: HeadCheckpoint | None,
    writer: Writer,
    folder: Path,
) -> None:
    """Fill `folder` with a build."""
    tokenizer = read_tokenizer(source.folder)
    text = read_text_settings(source.folder, tokenizer, request.row)
    max_tokens = request.row.max_tokens or spec.max_position_embeddings
    draft, draft_parts = _add_head(request, source, spec, head, folder) if head else (None, [])
    plan, calibration = planned = make_plan(request, source, spec, writer)
    resources.check_memory(_with_cache(request, spec, plan), request.target, max_tokens)
    weights = _weights(request, source, spec, planned)
    weights_file = weights / request.weights_file
    # The weights have the last word on whether the head is tied.
    spec = replace(spec, tie_word_embeddings="lm_head.weight" not in archive.places(weights_file))
    model = _with_cache(request, spec, plan)
    mlir, vmfb = module(request, spec, plan)
    parts = [weights, mlir, vmfb, *draft_parts, *([calibration.folder] if calibration else [])]
    imported = None if request.random_weights else source.quantized_as
    if imported and not (planned.is_scaled or request.sets_expert_bits):
        report(model, source.checkpoint())
    if plan:
        report_plan(model, calibration, folder)
    for path in (weights_file, weights / manifest.ANSWER_FILE, vmfb / manifest.MODULE_FILE):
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
        backend=request.target.backend,
        target=request.target.name,
        machine=request.target.machine,
        cpu_features=list(request.target.features if request.target.machine else ()),
        gpu_features=list(request.target.features if request.target.is_fast_gpu else ()),
        toolchain=keys.builder_version(),
        parts=[each.relative_to(request.artifacts).as_posix() for each in parts],
        max_tokens=max_tokens,
        shape=shape_of(spec, spec.sliding_window),
        text=text,
        files=digest_files(folder),
        parameters=model.sizes,
        tenants=request.tenants,
        base=base if request.tenants else None,
        draft=draft,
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
    ).save(folder)
    provenance.add(request.build_folder(source.revision), source.name)


def module(request: ExportRequest, spec: ModelSpec, plan: Plan = USUAL) -> tuple[Path, Path]:
    """Trace and compile the model unless that is cached. Return the cache entries of its MLIR and its vmfb."""
    has_tenants = bool(request.tenants)
    variant = (has_tenants, list(request.rules(spec)), plan, bool(request.pruning), request.kv_cache)
    model = _with_cache(request, spec, plan)
    return _compiled(request, spec, variant, manifest.MODULE_FILE, lambda path: trace(model, path, has_tenants))


def _with_cache(request: ExportRequest, spec: ModelSpec, plan: Plan) -> Model:
    model = new_model(request, spec, plan)
    if request.kv_cache:
        model.use_int8_cache()
    return model


def _compiled(
    request: ExportRequest, spec: ModelSpec, variant: object, name: str, write_mlir: Callable[[Path], None]
) -> tuple[Path, Path]:
    def make_mlir(entry: Path) -> None:
        with stopwatch("Tracing"):
            write_mlir(entry / _MLIR_FILE)

    def make_vmfb(entry: Path) -> None:
        source = store.get_or_make_part(mlir, make_mlir) / _MLIR_FILE
        with stopwatch(f"Compiling for {request.target.backend} {request.target.name}"):
            try:
                compile_module(source, entry / name, flags)
            except IngotError:  # If the temporary folder is full, the linker tells only of a bad object file.
                with disk.writing(temp_folder(), OTHER_TEMP):
                    disk.check_room(temp_folder())
                raise

    options = [request.quantization, request.precision, request.target.lowering, variant]
    key = keys.key(_without_data(spec), options, keys.toolchain(), keys.code_version(*_MODULE_CODE))
    mlir = request.artifacts / "mlir" / key
    # Verifying the compiler's own work after each pass doubles its time. The tests of the kernels do it instead.
    flags = ["--verify=false", *request.target.flags, *FAST_STEP_FLAGS * request.target.is_fast_gpu]
    flags += request.row.compile_flags
    key = keys.key(mlir.name, flags, keys.code_version("aot/compiler"))
    return mlir, store.get_or_make_part(request.artifacts / "vmfb" / key, make_vmfb)


def _without_data(spec: ModelSpec) -> ModelSpec:
    """Blank what reaches the step as data and so does not shape the module. Of RoPE, only the table's index is left."""
    layers = list(spec.layers)
    for at, attention in spec.attentions.items():
        table = (float(spec.rope_tables.index(attention.rotary)),)
        tables = {name: table * len(getattr(attention, name)) for name in ("inv_freq", "long_inv_freq")}
        window = 1 if attention.sliding_window and spec.has_mixed_windows else None
        layers[at] = replace(layers[at], attention=replace(attention, sliding_window=window, **tables))  # type: ignore[arg-type]
    return replace(spec, layers=tuple(layers), max_position_embeddings=0, logit_scale=1)


def _add_head(
    request: ExportRequest, source: CheckpointSource, spec: ModelSpec, head: HeadCheckpoint, folder: Path
) -> tuple[DraftHead, list[Path]]:
    """Add a draft head, with a module and weights of its own so that the model's are the same with any head or none."""
    module_file, weights_file, tokens_file = manifest.DRAFT_FILES
    with torch.device("meta"):
        model = DraftModel(head, request.quantization, request.precision, request.target.lowering)

    def make_weights(entry: Path) -> None:
        resources.check_disk(model, entry, None)
        checkpoint = None if request.random_weights else DraftCheckpoint(head, source.checkpoint(), spec)
        write_weights(model, checkpoint, entry / weights_file)

    layout = (head.spec, head.has_bias, head.vocabulary)
    weights = store.get_or_make_part(_weights_entry(request, [source, head.source], layout), make_weights)
    variant = (head.has_bias, len(head.vocabulary))
    mlir, vmfb = _compiled(request, head.spec, variant, module_file, lambda path: trace_draft(model, path))
    for path in (weights / weights_file, vmfb / module_file):
        store.link(path, folder)
    (folder / tokens_file).write_text(json.dumps({"tokens": head.vocabulary}))
    shape = shape_of(head.spec, window=head.spec.max_position_embeddings)
    return DraftHead(short_name(head.source.name), head.source.revision, shape, model.sizes), [weights, mlir, vmfb]


def shape_of(spec: ModelSpec, window: int | None) -> Shape:
    first = spec.first_attention
    shape = Shape(len(spec.layers), first.num_kv_heads, first.head_dim, spec.vocab_size, window, spec.hidden_size)
    caches = [
        CacheShape(each.num_kv_heads, each.head_dim, bool(each.sliding_window)) for each in spec.cached_layers.values()
    ]
    by_layer = [] if caches == caches[:1] * shape.layers else caches
    shape = replace(shape, by_layer=by_layer, recurrent_sizes=[each.state_size for each in spec.delta_nets.values()])
    return replace(shape, long_after=spec.long_after, has_sink_logits=first.has_sink_logits)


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
    return store.get_or_make_part(_weights_entry(request, [source], layout), make)


def _weights_entry(request: ExportRequest, sources: list[CheckpointSource], layout: object) -> Path:
    identities = None if request.random_weights else [each.identity for each in sources]
    fmt = weight_format(request.quantization, request.precision)
    return request.artifacts / "weights" / keys.key(identities, fmt, layout, keys.code_version(*_WEIGHTS_CODE))
