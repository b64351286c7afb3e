"""Chooses each Linear's format, by the default mix, a budget or a quantized checkpoint, and runs any calibration."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from aot.build import resources
from aot.build.request import AUTO, ExportRequest
from aot.cache import provenance, store
from aot.checkpoint.reader import Checkpoint
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.methods.awq.passages import builtin_passages
from aot.methods.awq.statistics import find_scalings
from aot.methods.experts import picture
from aot.methods.experts.allocation import evenly
from aot.methods.experts.calibration import layer_plan
from aot.methods.experts.files import read_widths
from aot.methods.gptq import keying, text
from aot.methods.gptq.allocation import BitBudget, usual_losses
from aot.methods.gptq.calibration import Calibration, calibrate
from aot.methods.gptq.layers import check_layers_stand_alone
from aot.methods.saving import ResumeState
from aot.model.decoder import USUAL, Model, Plan
from aot.model.imported_formats import keeping_plan
from aot.model.mix import default_mix, with_input_scales, without_tables
from aot.model.tensors import CheckpointTensors
from aot.model.weights import UNCALIBRATED, Calibrated
from aot.progress import say
from runtime.format.builds import flags
from runtime.format.manifest import MIXED
from runtime.format.spec import ModelSpec

_LISTED_OPTIONS = ("calibration", "bits", "expert_bits", "expert_allocation", "expert_rule")  # By `ingot cache list`.
Writer = Callable[[], Path]  # Returns another build of the model, which runs here and generates calibration text.


class BuildPlan(NamedTuple):
    plan: Plan
    calibration: Calibration | None = None  # GPTQ's.

    @property
    def is_scaled(self) -> bool:
        return any(each.is_scaled for each in self.plan.values())


def new_model(request: ExportRequest, spec: ModelSpec, plan: Plan = USUAL) -> Model:
    with torch.device("meta"):
        settings = (request.quantization, request.precision, request.target.lowering)
        return Model(spec, *settings, request.rules(spec), plan, bool(request.pruning))


def make_plan(request: ExportRequest, source: CheckpointSource, spec: ModelSpec, writer: Writer) -> BuildPlan:
    """Plan a build. If it asks for GPTQ, that runs now, since it may choose the formats."""
    if source.quantized_as and not request.random_weights and _rounds_again(request):
        say(f"warning: {source.name} is quantized already, and rounding it again adds error. Prefer its float weights.")
    if not request.uses_gptq:
        return BuildPlan(expected_plan(request, source, spec))
    calibration = _calibrated(request, source, spec, writer)
    return BuildPlan(_finished(request, spec, calibration.plan), calibration)


def expected_plan(request: ExportRequest, source: CheckpointSource | None, spec: ModelSpec) -> Plan:
    """Return the plan as far as it is known before GPTQ. Only with a `source` are a checkpoint's own formats read."""
    if source and source.quantized_as and not (request.random_weights or _rounds_again(request)):
        keeps_all = request.quantization == MIXED
        return keeping_plan(new_model(request, spec), source.checkpoint(), keeps_all, bool(request.tenants))
    return usual_plan(request, spec)


def _rounds_again(request: ExportRequest) -> bool:
    return bool(request.uses_gptq or request.bits or request.sets_expert_bits)


def usual_plan(request: ExportRequest, spec: ModelSpec) -> Plan:
    """Return the plan that follows from the options and the model's shape alone."""
    budget = _budget(request, spec)
    return _finished(
        request, spec, budget.spend(usual_losses(budget, spec)) if budget else _given_formats(request, spec)
    )


def calibrate_weights(
    request: ExportRequest, source: CheckpointSource, spec: ModelSpec, checkpoint: Checkpoint, planned: BuildPlan
) -> Calibrated:
    """Return what the weights are rounded by. Input scales are found now, unless GPTQ has found them already."""
    if planned.calibration:
        return Calibrated(planned.calibration.scalings(), planned.calibration.packed)
    if not planned.is_scaled:
        return UNCALIBRATED
    return Calibrated(find_scalings(spec, CheckpointTensors(spec, checkpoint), _builtin(request, source, spec)))


def report_plan(model: Model, calibration: Calibration | None, folder: Path) -> None:
    """Print each format's share of the weights. Save a picture of the experts' widths, and print any that differ."""
    counts = Counter[str]()
    for each in model.matrices.values():
        for fmt, rows in zip(each.formats, each.rows, strict=True):
            counts[fmt.name] += each.weight_count * rows // sum(each.rows)
    shares = ", ".join(f"{count / counts.total():.0%} {name}" for name, count in counts.most_common())
    say(f"The weights are {shares}: {model.bits_per_weight:.2f} bits each in all.")
    stacks = [linear.experts for linear in model.linears.values() if linear.experts]
    if any(each.fmt.bits < 4 <= each.stored_fmt.bits for experts in stacks for each in experts):
        say(
            "warning: thresholds widen experts to 5 bits a weight, and then gain no speed. Try --prune-experts instead."
        )
    widths = [[each.fmt.bits for each in experts] for experts in stacks]
    if widths and widths[::2] == widths[1::2]:  # Each layer has two stacks.
        picture.save(widths[::2], calibration.statistics(model.spec) if calibration else [], folder)
        if len({*chain(*widths)}) > 1:
            say(picture.as_text(widths[::2], sys.stderr.isatty()))


def _builtin(request: ExportRequest, source: CheckpointSource, spec: ModelSpec) -> Tensor:
    tokenizer = read_tokenizer(source.folder)
    return builtin_passages(spec, tokenizer, read_text_settings(source.folder, tokenizer, request.row))


def _finished(request: ExportRequest, spec: ModelSpec, formats: Plan) -> Plan:
    return _scaled(request, spec, without_tables(formats) if request.tenants else formats)


def _scaled(request: ExportRequest, spec: ModelSpec, formats: Plan) -> Plan:
    return with_input_scales(new_model(request, spec, formats), formats) if request.calibration else formats


def _scaled_model(request: ExportRequest, spec: ModelSpec, formats: Plan) -> Model:
    return new_model(request, spec, _scaled(request, spec, formats))


def _given_formats(request: ExportRequest, spec: ModelSpec) -> Plan:
    """Return the formats that follow from the options alone."""
    if request.sets_expert_bits:
        return _experts_plan(request, spec)
    return default_mix(spec) if request.is_mix else USUAL


def _experts_plan(request: ExportRequest, spec: ModelSpec) -> Plan:
    """Plan the experts' widths as --expert-allocation has them, or else as evenly as --expert-bits allows."""
    budget = request.expert_budget(spec)
    if request.expert_allocation:
        widths = read_widths(Path(request.expert_allocation), spec, budget)
    else:
        assert budget
        assert spec.moe
        widths = [evenly(layer, spec.moe.num_experts, budget.bits) for layer in range(len(spec.moe_layers))]
    plans = (layer_plan(spec, layer, bits) for layer, bits in zip(spec.moe_layers, widths, strict=True))
    return {name: each for plan in plans for name, each in plan.items()}


def _budget(request: ExportRequest, spec: ModelSpec) -> BitBudget | None:
    """Return the budget for --bits, or None."""
    # Embedding and head stay int8 with tenants, whose copies are int8, or with no calibration to price fewer bits.
    pins_tables = bool(request.tenants or not request.calibration)
    return BitBudget(partial(_scaled_model, request, spec), request.bits, pins_tables) if request.bits else None


def _calibrated(request: ExportRequest, source: CheckpointSource, spec: ModelSpec, writer: Writer) -> Calibration:
    """Return the calibration, running or resuming it unless it is cached. Its codes serve every backend and layout."""
    check_layers_stand_alone(spec, source.name)
    tokenizer = read_tokenizer(source.folder)
    file = None if request.calibration == AUTO else Path(str(request.calibration))
    tokens = text.from_file(file, tokenizer, spec) if file else None
    if tokens is None:
        text_key = keying.writer_inputs(tokenizer, read_text_settings(source.folder, tokenizer, request.row))
    else:
        text_key = tokens.tolist()
    rounding = keying.Rounding(
        request.quantization,
        limits=(request.bits, bool(request.tenants), list(request.rules(spec))) if request.bits else None,
        given=_given_formats(request, spec),
        for_experts=None if request.expert_allocation else request.expert_budget(spec),
    )
    _budget(request, spec)  # Refuses too small a one before the download.
    check_disk = partial(resources.check_disk, new_model(request, spec, rounding.given), source=source, copies=2)
    weights = keying.HashedWeights(source, partial(check_disk, request.artifacts))

    def make(folder: Path) -> None:
        check_disk(folder)
        checkpoint = source.checkpoint()
        settled = replace(spec, tie_word_embeddings=checkpoint.is_tied(spec))
        state = ResumeState(folder, weights.check_unchanged)

        def passages() -> Tensor:
            own = text.generate(writer(), spec, state) if tokens is None else tokens
            return text.with_builtin(own, _builtin(request, source, spec))

        say("Calibrating is done once, and goes on where it was if it is stopped. --calibration builtin is quicker.")
        models = partial(_scaled_model, request, settled)
        tensors = CheckpointTensors(settled, checkpoint)
        calibrate(models, tensors, passages, _budget(request, settled) or rounding.given, rounding.for_experts, state)

    entry = request.artifacts / store.CALIBRATIONS / keying.calibration_key(weights.hash, spec, text_key, rounding)
    options = {name: getattr(request, name) for name in _LISTED_OPTIONS}
    options["quantization"] = None if request.quantization == MIXED or request.is_mix else request.quantization
    with store.lock_entry(entry):
        provenance.add(entry, source.name, " ".join(flags(options)))
    return Calibration(store.get_or_make_part(entry, make, resumes=True))
