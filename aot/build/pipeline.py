"""Makes a build. Weights, MLIR and vmfb are cached apart, each under a key of only what shapes it."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from aot.build import resources
from aot.build.planning import Planned, expert_widths, make_plan, new_model, tell_shares
from aot.build.request import Request
from aot.cache import keys, provenance, store
from aot.catalog import short_name
from aot.checkpoint import origin
from aot.checkpoint.source import Source
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.methods.draft.head import Head
from aot.methods.draft.model import DraftCheckpoint, DraftModel
from aot.methods.experts import picture
from aot.methods.sparse.parameters import write_rules
from aot.methods.sparse.thresholds import extent
from aot.model import archive
from aot.model.decoder import USUAL, Plan
from aot.model.imported_formats import report
from aot.model.known_answer import compute_answer
from aot.model.trace import trace, trace_draft
from aot.model.weights import write_weights
from aot.progress import say, stopwatch
from aot.targets import compile_module, temp_folder
from runtime.format.manifest import (
    ANSWER_FILE,
    DRAFT_FILES,
    MODULE_FILE,
    PRUNING_FILE,
    RULES_FILE,
    THRESHOLDS_FILE,
    TOKENIZER_FILE,
    Base,
    DraftHead,
    Manifest,
    Shape,
    weight_format,
)
from runtime.format.spec import ModelSpec
from runtime.system import disk
from runtime.system.digests import digest_files
from runtime.system.errors import OTHER_TEMP, IngotError
from runtime.system.files import read_json

_MLIR_FILE = "model.mlir"
_ORIGIN_FILE = "origin.json"
_MODEL_CODE = ["aot/model", "aot/ops", "aot/quant", "aot/methods/draft", "runtime/format"]
_WEIGHTS_CODE = [*_MODEL_CODE, "aot/checkpoint", "aot/methods/gptq"]
_MODULE_CODE = [*_MODEL_CODE, "aot/kernels"]


def build(
    request: Request, source: Source, spec: ModelSpec, head: Head | None, writer: Callable[[], Path], folder: Path
) -> None:
    """`writer` gives a build that can write calibration text."""
    target = request.target
    tokenizer = read_tokenizer(source.folder)
    text = read_text_settings(source.folder, tokenizer, request.row)
    max_tokens = request.row.max_tokens or spec.max_position_embeddings
    draft, parts = _add_head(request, source, spec, head, folder) if head else (None, [])
    plan, calibration = planned = make_plan(request, source, spec, writer)
    resources.check_memory(new_model(request, spec, plan), target, max_tokens)
    weights = _weights(request, source, spec, planned)
    # The weights have the last word on whether the head is tied.
    spec = replace(spec, tie_word_embeddings="lm_head.weight" not in archive.places(weights / request.weights_file))
    model, (mlir, vmfb) = new_model(request, spec, plan), module(request, spec, plan)
    parts = [weights, mlir, vmfb, *parts, *([calibration.folder] if calibration else [])]
    imported = None if request.random_weights else source.quantized_as
    if imported and not (calibration or request.sets_expert_bits):
        report(model, source.checkpoint())
    if plan:
        tell_shares(model)
    if plan and (widths := expert_widths(model)):
        picture.save(widths, calibration.statistics(spec) if calibration else [], folder)
        say(picture.as_text(widths, sys.stderr.isatty()))
    for path in (weights / request.weights_file, weights / ANSWER_FILE, vmfb / MODULE_FILE):
        store.link(path, folder)
    if thresholds := request.thresholds:
        (folder / THRESHOLDS_FILE).write_text(thresholds.text, encoding="utf-8")
    if pruning := request.pruning:
        (folder / PRUNING_FILE).write_text(pruning.text, encoding="utf-8")
    if model.has_tally:
        rules = (request.rules(spec), pruning.rules if pruning else ())
        write_rules(model, *rules, weights / request.weights_file, folder / RULES_FILE)
    if tokenizer:
        tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    Manifest(
        model=request.row.model,
        revision=source.revision,
        random_weights=request.random_weights,
        quantization=request.quantization,
        precision=request.precision,
        backend=target.backend,
        target=target.name,
        machine=target.machine,
        cpu_features=list(target.features),
        toolchain=keys.builder(),
        parts=[each.relative_to(request.artifacts).as_posix() for each in parts],
        max_tokens=max_tokens,
        shape=_shape(spec),
        text=text,
        files=digest_files(folder),
        parameters=model.sizes,
        tenants=request.tenants,
        base=Base(request.row.model, spec.to_config(), **read_json(weights / _ORIGIN_FILE))
        if request.tenants
        else None,
        draft=draft,
        thresholds=extent(thresholds.rules, spec) if thresholds else None,
        calibration=request.calibration and Path(request.calibration).name,
        bits=request.bits,
        bits_per_weight=round(model.bits_per_weight, 4),
        imported=imported,
        formats={name: each.form.name for name, each in model.matrices.items() if name in plan},
        expert_bits=request.expert_bits,
        expert_allocation=request.expert_allocation and Path(request.expert_allocation).name,
        expert_rule=request.expert_rule,
        skipping=pruning.skipping(spec) if pruning else None,
    ).save(folder)
    provenance.add(request.build_folder(source.revision), source.name)


def module(request: Request, spec: ModelSpec, plan: Plan = USUAL) -> tuple[Path, Path]:
    """The entries that hold the MLIR and the vmfb."""
    has_tenants = bool(request.tenants)
    variant, model = (
        (has_tenants, list(request.rules(spec)), plan, bool(request.pruning)),
        new_model(request, spec, plan),
    )
    return _compiled(request, spec, variant, MODULE_FILE, lambda to: trace(model, to, has_tenants))


def _compiled(
    request: Request, spec: ModelSpec, variant: object, name: str, write_mlir: Callable[[Path], None]
) -> tuple[Path, Path]:
    def make_mlir(folder: Path) -> None:
        with stopwatch("Tracing"):
            write_mlir(folder / _MLIR_FILE)

    def make_vmfb(folder: Path) -> None:
        source = store.part(mlir, make_mlir) / _MLIR_FILE
        with stopwatch(f"Compiling for {request.target.backend} {request.target.name}"):
            try:
                compile_module(source, folder / name, flags)
            except IngotError:
                _check_temp()
                raise

    options = [request.quantization, request.precision, request.target.lowering, variant]
    key = keys.key(_without_data(spec), options, keys.toolchain(), keys.code_version(*_MODULE_CODE))
    mlir = request.artifacts / "mlir" / key
    # Verifying the compiler's own work after each pass doubles its time. The tests of the kernels do it instead.
    flags = ["--verify=false", *request.target.flags, *request.row.compile_flags]
    return mlir, store.part(request.artifacts / "vmfb" / keys.key(mlir.name, flags), make_vmfb)


def _without_data(spec: ModelSpec) -> ModelSpec:
    """Blank what reaches the step as data and so does not shape the module. Of RoPE, only which table is left."""
    layers = []
    for layer in spec.layers:
        table = spec.rope_tables.index(layer.attention.inv_freq)
        layers.append(replace(layer, attention=replace(layer.attention, inv_freq=(table,), sliding_window=None)))
    return replace(spec, layers=tuple(layers), max_position_embeddings=0, logit_scale=1)


def _check_temp() -> None:
    """The compiler links in the temporary folder. If that is full, it tells only of a bad object file."""
    with disk.writing(temp := temp_folder(), OTHER_TEMP):
        disk.check_room(temp)


def _add_head(
    request: Request, source: Source, spec: ModelSpec, head: Head, folder: Path
) -> tuple[DraftHead, list[Path]]:
    """A module and weights of its own, so that the model's are the same with any head or none."""
    module_file, weights_file, tokens_file = DRAFT_FILES

    def new_head() -> DraftModel:
        with torch.device("meta"):
            return DraftModel(head, request.quantization, request.precision, request.target.lowering)

    def make_weights(entry: Path) -> None:
        resources.check_disk(new_head(), entry, None)
        own = None if request.random_weights else DraftCheckpoint(head, source.checkpoint(), spec)
        write_weights(new_head(), own, entry / weights_file)

    identity = None if request.random_weights else (source.identity, head.source.identity)
    form = weight_format(request.quantization, request.precision)
    key = keys.key(identity, head.spec, head.has_bias, head.vocabulary, form, keys.code_version(*_WEIGHTS_CODE))
    weights = store.part(request.artifacts / "weights" / key, make_weights)
    variant = (head.has_bias, len(head.vocabulary))
    mlir, vmfb = _compiled(request, head.spec, variant, module_file, lambda to: trace_draft(new_head(), to))
    for path in (weights / weights_file, vmfb / module_file):
        store.link(path, folder)
    (folder / tokens_file).write_text(json.dumps({"tokens": head.vocabulary}))
    shape = replace(_shape(head.spec), sliding_window=head.spec.max_position_embeddings)
    return DraftHead(short_name(head.source.name), head.source.revision, shape, new_head().sizes), [
        weights,
        mlir,
        vmfb,
    ]


def _shape(spec: ModelSpec) -> Shape:
    return Shape(
        layers=len(spec.layers),
        kv_heads=spec.layers[0].attention.num_kv_heads,
        head_dim=spec.layers[0].attention.head_dim,
        vocab_size=spec.vocab_size,
        sliding_window=spec.sliding_window,
        hidden_size=spec.hidden_size,
    )


def _weights(request: Request, source: Source, spec: ModelSpec, planned: Planned) -> Path:
    plan, calibration = planned

    def make(folder: Path) -> None:
        model, checkpoint = new_model(request, spec, plan), None
        resources.check_disk(model, folder, None if request.random_weights else source)
        if not request.random_weights:
            checkpoint = source.checkpoint()
            if spec.tie_word_embeddings and checkpoint.has_own_head(spec.vocab_size, spec.hidden_size):
                say(f"warning: {source.name} is said to be tied, but its lm_head differs. Using that head.")
                model = new_model(request, replace(spec, tie_word_embeddings=False), plan)
        write_weights(model, checkpoint, folder / request.weights_file, calibration.packed if calibration else None)
        (folder / _ORIGIN_FILE).write_text(json.dumps(origin.marks(checkpoint, spec)))
        with stopwatch("Computing the known answer"):
            compute_answer(model, folder / request.weights_file).save(folder)

    identity = None if request.random_weights else source.identity
    form, shape = weight_format(request.quantization, request.precision), replace(spec, max_position_embeddings=0)
    layout = (form, list(request.rules(spec)), request.weights_file, plan, calibration and calibration.folder.name)
    key = keys.key(identity, shape, layout, keys.code_version(*_WEIGHTS_CODE))
    return store.part(request.artifacts / "weights" / key, make)
