"""Chooses each Linear's format: the default, that of a quantized checkpoint, or what a calibration finds."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from aot.build import resources
from aot.build.request import AUTO, ExportRequest
from aot.cache import provenance, store
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.methods.experts import picture
from aot.methods.experts.allocation import evenly
from aot.methods.experts.calibration import layer_plan
from aot.methods.experts.files import read_widths
from aot.methods.gptq import keying, migration, text
from aot.methods.gptq.allocation import BitBudget, even_losses
from aot.methods.gptq.calibration import Calibration, calibrate
from aot.methods.saving import ResumeState
from aot.model.decoder import USUAL, Model, Plan
from aot.model.imported_formats import keeping_plan
from aot.model.tensors import CheckpointTensors
from aot.progress import say
from runtime.format.builds import flags
from runtime.format.manifest import MIXED
from runtime.format.spec import ModelSpec

_LISTED_OPTIONS = ("calibration", "bits", "expert_bits", "expert_allocation", "expert_rule")  # By `ingot cache list`.
Writer = Callable[[], Path]  # Returns another build of the model, which runs here and generates calibration text.


class BuildPlan(NamedTuple):
    plan: Plan
    calibration: Calibration | None = None


def new_model(request: ExportRequest, spec: ModelSpec, plan: Plan = USUAL) -> Model:
    with torch.device("meta"):
        settings = (request.quantization, request.precision, request.target.lowering)
        return Model(spec, *settings, request.rules(spec), plan, bool(request.pruning))


def make_plan(request: ExportRequest, source: CheckpointSource, spec: ModelSpec, writer: Writer) -> BuildPlan:
    """Plan a build, calibrating if asked."""
    is_quantized = source.quantized_as and not request.random_weights
    if is_quantized and (request.calibration or request.bits or request.sets_expert_bits):
        say(f"warning: {source.name} is quantized already, and rounding it again adds error. Prefer its float weights.")
    if request.calibration:
        calibration = _calibrated(request, source, spec, writer)
        return BuildPlan(calibration.plan, calibration)
    if request.sets_expert_bits:
        return BuildPlan(_experts_plan(request, spec))
    if budget := _budget(request, spec):
        return BuildPlan(budget.spend(even_losses(budget, new_model(request, spec))))
    if is_quantized:
        keeps_all = request.quantization == MIXED
        return BuildPlan(keeping_plan(new_model(request, spec), source.checkpoint(), keeps_all, bool(request.tenants)))
    return BuildPlan({})


def report_plan(model: Model, calibration: Calibration | None, folder: Path) -> None:
    """Print each format's share of the weights. If each expert has one width, print and save a picture of those."""
    counts = Counter[str]()
    for each in model.matrices.values():
        counts[each.fmt.name] += each.weight_count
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
        say(picture.as_text(widths[::2], sys.stderr.isatty()))


def _experts_plan(request: ExportRequest, spec: ModelSpec) -> Plan:
    """Plan the experts' widths as --expert-allocation has them, or else as evenly as --expert-bits allows."""
    budget = request.expert_budget(spec)
    if request.expert_allocation:
        widths = read_widths(Path(request.expert_allocation), spec, budget)
    else:
        assert budget
        assert spec.moe
        widths = [evenly(layer, spec.moe.num_experts, budget.bits) for layer in range(len(spec.layers))]
    return {name: each for layer, bits in enumerate(widths) for name, each in layer_plan(spec, layer, bits).items()}


def _budget(request: ExportRequest, spec: ModelSpec) -> BitBudget | None:
    """Return the budget for --bits, or None."""
    # Embedding and head stay int8 with tenants, whose copies are int8, or with no calibration to price fewer bits.
    pins_tables = bool(request.tenants or not request.calibration)
    return BitBudget(partial(new_model, request, spec), request.bits, pins_tables) if request.bits else None


def _calibrated(request: ExportRequest, source: CheckpointSource, spec: ModelSpec, writer: Writer) -> Calibration:
    """Return the calibration, running or resuming it unless it is cached. Its codes serve every backend and layout."""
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
        given=_experts_plan(request, spec) if request.sets_expert_bits else USUAL,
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
            return text.generate(writer(), spec, state) if tokens is None else tokens

        say("Calibrating is done once. If it is stopped it goes on where it was, and --calibration none skips it.")
        models = partial(new_model, request, settled)
        tensors = CheckpointTensors(settled, checkpoint)
        calibrate(models, tensors, passages, _budget(request, settled) or rounding.given, rounding.for_experts, state)

    entry = request.artifacts / store.CALIBRATIONS / keying.calibration_key(weights.hash, spec, text_key, rounding)
    options = {name: getattr(request, name) for name in _LISTED_OPTIONS}
    options["quantization"] = None if request.quantization == MIXED else request.quantization
    with store.lock_entry(entry):
        migration.adopt(entry, source, spec, request.row, file, rounding)
        provenance.add(entry, source.name, " ".join(flags(options)))
    return Calibration(store.get_or_make_part(entry, make, resumes=True))
