"""Compile a language model to a build. The last line of stdout is the build's folder."""

import argparse
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from aot.build.footprint import footprint_json
from aot.build.request import AUTO, BUILTIN, ExportRequest, SplitRequest
from aot.build.trial import fails_known_answer
from aot.cache import names, store
from aot.catalog import AUTO_DRAFT, Row, find_draft
from aot.compiler.driver import check_target
from aot.methods.experts.pruning import PruningFile
from aot.methods.sparse.thresholds import ThresholdsFile
from aot.progress import say
from aot.targets import Target, choose_target, choose_targets, portable_twin, runs_here
from runtime.format.builds import (
    FOOTPRINT,
    FOR_DEVICE,
    PLACEMENT_OPTIONS,
    REFRESH,
    REFUSE_ON_STDOUT,
    add_export_options,
    check_options,
    is_build,
    read_template,
)
from runtime.format.manifest import MIXED, WEIGHTS_FILES, Manifest, TextSettings
from runtime.format.spec import ModelSpec
from runtime.system import cpu, hardware
from runtime.system.errors import IngotError, exit_quietly, report_errors
from runtime.system.files import read_json, user_path

_DEFAULTS = dict(backend="cpu", quantization=AUTO, precision="f16", external_weights="irpa", tenants=0)


def export(request: ExportRequest, if_quantized: ExportRequest | None = None) -> Path:
    """Return the request's build, made unless it is cached. A quantized checkpoint gets `if_quantized` instead."""
    for each in filter(None, (if_quantized, request)):
        if (folder := each.cached_folder()) and folder.exists():
            if not (manifest := _verified(folder)):
                say(f"{folder} is damaged, so it is being made again.")
            elif not (if_quantized and manifest.imported and each is request):
                say(f"Using the cached build of {manifest.label}")
                return folder
    for target in dict.fromkeys(request.targets):
        check_target(target)
    # Each import waits until it is needed: torch takes seconds, which neither a cache hit nor a refusal should.
    from aot.architectures.registry import is_multimodal, read_spec
    from aot.checkpoint.source import CheckpointSource

    source = CheckpointSource.open(request.row.hf_model_name)
    spec = read_spec(source.folder, source.name)
    if is_multimodal(read_json(source.folder / "config.json")):
        say(f"{source.name} is multimodal. Only its text model is built, so it takes no images or sound.")
    request = if_quantized if if_quantized and source.quantized_as else request
    placement = request.split and request.split.placement(spec, source.name)
    if placement and len(placement.backends) == 1 and not placement.cpu_experts:  # It would be so anyway.
        return export(request.whole(request.target))
    if request.thresholds:
        request.thresholds.check(spec, source.name)
    if request.pruning:
        request.pruning.check(spec, source.name)
    if request.sets_expert_bits and not spec.moe:
        raise IngotError(f"{source.name} has no experts to give bits to. For a dense model, use --bits.")
    if request.kv_cache and any(each.head_dim % 4 for each in spec.attentions.values()):
        raise IngotError(
            f"An int8 cache needs a head_dim that 4 divides, unlike {source.name}'s. Leave --kv-cache out."
        )
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning, torch's threads crawl if any core is in use.
    from aot.build.pipeline import build
    from aot.methods.draft.kinds import BadDraft, open_draft

    try:
        draft = open_draft(request.draft, source, spec, not request.random_weights) if request.draft else None
        with store.lock_cache(request.artifacts):
            folder = request.build_folder(source.revision)
            make = partial(build, request, source, spec, draft, partial(_writer, request, spec))
            store.get_or_make(folder, lambda entry: bool(_verified(entry)), make)
            say(f"Built {Manifest.load(folder).label}")
    except BadDraft as error:
        if not request.may_drop_draft:
            raise
        folder = export(replace(request, draft=None))
        say(f"warning: it was built without its draft, so replies are the same but slower. {error}")
    return folder


def export_for_device(request: ExportRequest, if_quantized: ExportRequest | None, address: str | None) -> Path:
    """Export for a target that no user named. If its fast kernels are wrong on a GPU here, take the portable ones."""
    folder, targets = export(request, if_quantized), request.targets
    if not any(each.is_fast_gpu for each in targets):
        return folder
    backends = [each.backend for each in targets]
    if not address and any(len(hardware.devices(each)) < backends.count(each) for each in {*backends} - {"cpu"}):
        return folder
    devices = hardware.find_devices(backends, address)
    if not fails_known_answer(folder, devices, will_run=bool(address)):
        return folder
    fast = {each.name: device.name for each, device in zip(targets, devices, strict=True) if each.is_fast_gpu}
    failure = f"the build for {' and '.join(fast)} fails its known answer on {' and '.join(fast.values())}"
    say(f"warning: {failure}, so the portable one is used, which is slower. A newer driver may mend that.")
    portable = [*map(portable_twin, targets)]
    return export(request.with_targets(portable), if_quantized and if_quantized.with_targets(portable))


def _writer(request: ExportRequest, spec: ModelSpec) -> Path:
    """Return a quick build that generates calibration text here. With the same formats, both share a module."""
    from aot.build.planning import new_model

    target = request.target
    if request.split or not runs_here(target) or all(each.is_software for each in hardware.devices(target.backend)):
        target = choose_target("cpu", None)[0]
    plain = ExportRequest(request.row, target, "int4", request.precision, False, request.artifacts)
    plain = replace(plain, calibration=BUILTIN, is_mix=request.is_mix or bool(request.bits))
    if request.sets_expert_bits and sum(new_model(plain, spec).sizes.values()) > hardware.host_memory():
        say("warning: in int4 the model does not fit in memory, so a coarser one writes. Prefer --calibration FILE.")
        widths = {name: getattr(request, name) for name in ("expert_bits", "expert_allocation", "expert_rule")}
        return export_for_device(replace(plain, quantization=MIXED, is_mix=False, **widths), None, None)
    return export_for_device(plain, _keeping_codes(plain), None)


def _keeping_codes(request: ExportRequest) -> ExportRequest:
    return replace(request, quantization=MIXED, calibration=None, is_mix=False)


def _verified(folder: Path) -> Manifest | None:
    try:
        manifest = Manifest.load(folder)
        manifest.verify(folder)
    except IngotError:
        return None
    return manifest


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m aot.export", description=__doc__)
    help_text = "a name from `ingot list --all`, a Hugging Face id, a folder or a GGUF file"
    parser.add_argument("--model", required=True, help=help_text)
    export_options = add_export_options(parser)
    parser.add_argument(REFUSE_ON_STDOUT, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(FOR_DEVICE, help=argparse.SUPPRESS)
    parser.add_argument(FOOTPRINT, choices=["exact", "estimated"], help=argparse.SUPPRESS)
    parser.add_argument(REFRESH, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    cpu.keep_to_quota()
    with report_errors(sys.stdout if options.refuse_on_stdout else None):
        given = {each.dest: getattr(options, each.dest) for each in export_options}
        options.artifacts = store.artifacts_folder(given.pop("artifacts"))
        if not options.refresh:  # `ingot pull` has looked the name up itself.
            look_up = names.recipe if options.footprint else names.resolve
            options.model, meant = look_up(options.artifacts, options.model, given)
            vars(options).update(meant, **dict.fromkeys(PLACEMENT_OPTIONS if options.footprint else ()))
        if is_build(options.model) and options.footprint:
            raise IngotError(f"{options.model} is a build, which fixes its devices. Name the model instead.")
        if is_build(options.model):
            check_options(user_path(options.model), given)
            print(options.model)
            return
        vars(options).update({name: usual for name, usual in _DEFAULTS.items() if getattr(options, name) is None})
        request = _request(options)
        if options.refresh and not request.row.is_local:
            from aot.checkpoint import hub

            hub.snapshot(request.row.hf_model_name.partition(":")[0], [])
        asks_for_format = options.quantization != AUTO or request.quantization == MIXED
        asks_for_gptq = options.calibration not in (None, "none", BUILTIN)
        keeps_codes = not (asks_for_format or asks_for_gptq or options.random_weights)
        requests = request, _keeping_codes(request) if keeps_codes else None
        if options.footprint:
            print(footprint_json(*requests, options.footprint == "exact", options.refresh))
            return
        is_named = options.target not in (None, "host")
        print(export(*requests) if is_named else export_for_device(*requests, options.for_device))


def _request(options: argparse.Namespace) -> ExportRequest:
    row = names.find_row(options.artifacts, options.model)
    if options.chat_template:
        row = replace(row, forced_template=_template(options.chat_template))
    target, split = _targets(options)
    quantization, calibration = _rounding(options, row)
    usual_rule = "mcmoe" if options.expert_allocation else "error"
    uses_cpu = "cpu" in options.backend.split(",") or options.experts
    default_draft = _default_draft(row) if uses_cpu and not options.random_weights else None
    return ExportRequest(
        row=row,
        target=target,
        quantization=quantization,
        precision=options.precision,
        random_weights=bool(options.random_weights),
        artifacts=options.artifacts,
        weights_file=WEIGHTS_FILES[options.external_weights],
        tenants=options.tenants,
        draft=default_draft if options.draft is None else find_draft(options.draft, row),
        default_draft=default_draft,
        may_drop_draft=options.draft is None,
        thresholds=options.thresholds and ThresholdsFile.read(options.thresholds),
        calibration=calibration,
        is_mix=options.quantization == AUTO and quantization != MIXED,
        bits=options.bits,
        expert_bits=options.expert_bits,
        expert_allocation=options.expert_allocation and _allocation(options.expert_allocation),
        expert_rule=options.expert_rule or (usual_rule if options.expert_bits else None),
        pruning=options.prune_experts and PruningFile.read(options.prune_experts),
        kv_cache=None if options.kv_cache == AUTO else options.kv_cache,
        split=split,
    )


def _targets(options: argparse.Namespace) -> tuple[Target, SplitRequest | None]:
    backends = options.backend.split(",")
    if len(backends) != len(options.layers.split(",") if options.layers else [0]):
        raise IngotError(
            f"--layers needs a number for each of the devices ({options.backend}), as in --backend vulkan,cpu"
            " --layers 20,12."
        )
    if len(backends) > 1 or options.layers or options.experts:
        chosen = choose_targets(backends, options.target, options.for_device)
    else:
        chosen = [choose_target(options.backend, options.target, options.for_device)]
    for remark in dict.fromkeys(filter(None, (each[1] for each in chosen))):
        say(remark)
    *ranges, last = (each[0] for each in chosen)
    if ranges:
        return ranges[0], SplitRequest(tuple(ranges), last, options.layers, options.experts)
    return last, None


def _default_draft(row: Row) -> str | None:
    """A row's draft may be gone. That is an error only for one who asks for it."""
    try:
        return find_draft(AUTO_DRAFT, row) if row.draft else None
    except IngotError as error:
        say(f"warning: the draft that the model's row names is left out. {error}")
        return None


def _template(given: Path) -> str:
    from runtime.text.template import ChatTemplate

    text = read_template(given)
    try:
        ChatTemplate(TextSettings(text, {}, [], None))
    except IngotError as error:
        cause = error.__cause__ or error
        raise IngotError(
            f"{given} is not a template in Jinja ({cause}). Ollama's are in Go, and will not do."
        ) from error
    if "messages" not in text:
        raise IngotError(
            f"{given} never reads `messages`, so it is no chat template. Give one as transformers has them."
        )
    return text


def _allocation(given: Path) -> str:
    if not user_path(given).exists():
        raise IngotError(f"There is no file {given}. Give --expert-allocation MC-MoE's files, or a build's own.")
    return str(user_path(given).resolve())


def _rounding(options: argparse.Namespace, row: Row) -> tuple[str, str | None]:
    """Return the quantization for a float checkpoint, and the calibration: a file's path, AUTO, BUILTIN or None."""
    for_experts = "--expert-allocation" if options.expert_allocation else options.expert_bits and "--expert-bits"
    if options.expert_rule and not options.expert_bits:
        raise IngotError("--expert-rule tells how to spend --expert-bits. Give that too, or leave it out.")
    if options.bits and for_experts:
        raise IngotError(f"--bits chooses the experts' formats too. Leave it or {for_experts} out.")
    budget = "--bits" if options.bits else for_experts
    if budget and options.quantization != AUTO:
        raise IngotError(f"{budget} chooses each Linear's format itself. Leave it or --quantization out.")
    quantization = MIXED if budget else "int4" if options.quantization == AUTO else options.quantization
    given = options.calibration
    if given is None and quantization in ("int4", MIXED):
        given = row.calibration or (AUTO if budget else BUILTIN)
        if options.random_weights and given != "none":  # They get input scales of 1, and so the same module.
            return quantization, BUILTIN
    if given in (None, "none"):
        return quantization, None
    if quantization == "none" or options.random_weights:
        other = "--random-weights" if options.random_weights else "--quantization none"
        raise IngotError(f"With {other} there is nothing to calibrate. Leave it or --calibration out.")
    if given in (AUTO, BUILTIN):
        return quantization, given
    if not user_path(given).is_file():
        raise IngotError(f"There is no file {given}. Give --calibration a text file, builtin, auto or none.")
    return quantization, str(user_path(given).resolve())


if __name__ == "__main__":
    exit_quietly()
    main()
