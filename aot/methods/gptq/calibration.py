"""Rounds every layer's Linears on calibration text, and keeps their codes in a folder of the cache.

Each Linear is rounded on the inputs that the rounded ones before it give. Its matrix is first moved part of the way to
the one that would give the float model's outputs from those, so that it makes up for their errors as well as its own.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from aot.methods.experts.allocation import ExpertBudget, Statistics
from aot.methods.experts.statistics import gather, layer_plan
from aot.methods.gptq.allocation import Budget
from aot.methods.gptq.journal import Journal, Results
from aot.methods.gptq.layers import LinearInputs, through_layer
from aot.methods.gptq.rounding import Hessian, round_matrix
from aot.methods.gptq.survey import survey
from aot.model.decoder import Model, Plan
from aot.model.linears import Storage
from aot.model.reference import ReferenceModel, Tensors
from aot.quant.formats import Format, pack
from aot.quant.matrices import Packed, padded, rounded
from runtime.format.layout import EMBEDDING, ROUTER, STRIP
from runtime.format.spec import ModelSpec
from runtime.format.stages import MoeStage
from runtime.system.atomic import atomic_write
from runtime.system.files import read_json

_CODES, _FOUND, _PLAN_FILE = "codes", "statistics", "plan.json"
_SHARE_MADE_UP = 0.5  # Of the earlier errors. All of them would fit the calibration text too closely.
_TOKENS_AT_ONCE = 2048


class Calibration:
    """A finished one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = {name: Storage(form) for name, form in read_json(folder / _PLAN_FILE).items()}

    def statistics(self, spec: ModelSpec) -> list[Statistics]:
        """Of each layer's experts, if they were gathered."""
        return _statistics(Journal(self.folder), spec)

    def packed(self, name: str) -> Packed | None:
        """The embedding and the head are rounded plainly, and a router not at all."""
        if not name.startswith("layers.") or name.endswith(ROUTER):
            return None
        layer = Journal(self.folder).read(f"{_CODES}.{name.split('.')[1]}", f"{name}.")
        return layer[f"{name}.weight"], layer[f"{name}.scales"]


@torch.no_grad()
def calibrate(
    new_model: Callable[[Plan], Model],
    tensors: Tensors,
    text: Callable[[], Tensor],
    formats: Budget | Plan,
    for_experts: ExpertBudget | None,
    journal: Journal,
) -> None:
    """`text` gives `[passages, tokens]`. What the journal holds of an earlier try is not done again.

    With a budget `for_experts`, each layer's experts get their widths just before they are rounded.
    """
    plan_file = journal.folder / _PLAN_FILE
    if not plan_file.exists():  # It marks the work as done, so it is saved before the progress is deleted.
        plan = _round_layers(new_model, tensors, text, formats, for_experts, journal)
        with atomic_write(plan_file) as partial:
            partial.write_text(json.dumps({name: each.form for name, each in plan.items()}))
    for path in set(journal.folder.iterdir()) - {plan_file, *journal.folder.glob(f"{_CODES}.*.safetensors")}:
        path.unlink()


def _round_layers(
    new_model: Callable[[Plan], Model],
    tensors: Tensors,
    text: Callable[[], Tensor],
    formats: Budget | Plan,
    for_experts: ExpertBudget | None,
    journal: Journal,
) -> Plan:
    """Save each layer's codes in the journal, and return the formats that they are in."""
    spec = new_model({}).spec
    tokens = journal.once("text", lambda: {"tokens": text()})["tokens"]
    plan = dict(_spent(formats, spec, tensors, tokens, journal) if isinstance(formats, Budget) else formats)
    linears, model = new_model(plan).matrices, ReferenceModel(spec, tensors)

    def embedded() -> Tensor:
        rows = tensors[EMBEDDING][tokens.flatten()].float()
        streams = torch.stack([rows, rounded(rows, linears["embed_tokens"].form)])
        return streams.mul_(spec.embedding_scale).unflatten(1, tokens.shape)

    def round_layer(number: int, states: Tensor) -> tuple[Tensor, Results]:
        results = Results()

        def allocate(stage: MoeStage, x: Tensor) -> None:
            assert for_experts
            statistics = gather(model, stage, x)
            for name, values in statistics._asdict().items():
                results[f"{_FOUND}.{name}"] = torch.tensor(values, dtype=torch.float64)
            linears.update(new_model({**plan, **layer_plan(spec, number, for_experts.spend(statistics))}).matrices)

        def requantize(inputs: LinearInputs) -> Tensor:
            linear = linears[inputs.name]
            matrix, (weight, scales) = _round(inputs, linear.form, linear.blocks[0] * STRIP)
            assert scales is not None
            results.update({f"{inputs.name}.weight": weight, f"{inputs.name}.scales": scales})
            return matrix

        through_layer(model, number, states, requantize, allocate if for_experts else None)
        return states, results

    journal.walk(_CODES, "Calibrating", range(len(spec.layers)), embedded, round_layer)
    if for_experts:
        for number, each in enumerate(_statistics(journal, spec)):
            plan |= layer_plan(spec, number, for_experts.spend(each))
    return plan


def _statistics(journal: Journal, spec: ModelSpec) -> list[Statistics]:
    layers = (journal.read(f"{_CODES}.{number}", _FOUND) for number in range(len(spec.layers)))
    return [Statistics(*(each[f"{_FOUND}.{name}"].tolist() for name in Statistics._fields)) for each in layers if each]


def _spent(budget: Budget, spec: ModelSpec, tensors: Tensors, tokens: Tensor, journal: Journal) -> Plan:
    losses = journal.once("survey", lambda: survey(spec, tensors, tokens, budget.choices, journal))
    return budget.spend({name: each.tolist() for name, each in losses.items()})


def _round(linear: LinearInputs, form: Format, padded_rows: int) -> tuple[Tensor, Packed]:
    hessian, (rows, width) = Hessian(linear.inputs[1]), linear.matrix.shape
    target = hessian.fit(_missed(linear)).mul_(_SHARE_MADE_UP)
    target[:, :width] += linear.matrix
    coded = round_matrix(padded(target, padded_rows, target.shape[1]), hessian, form)
    return coded.matrix()[:rows, :width], pack(*coded)


def _missed(linear: LinearInputs) -> Tensor:
    """The mean products of the rounded stream's inputs with what the float matrix would leave it short by."""
    (exact, rounded), total = linear.inputs, torch.zeros(())
    is_widening = (
        len(linear.matrix) > linear.matrix.shape[1] and linear.residual is None
    )  # If so, multiplying later is less.
    for start in range(0, len(exact), _TOKENS_AT_ONCE):
        some = slice(start, start + _TOKENS_AT_ONCE)
        gap = exact[some] - rounded[some]
        gap = gap if is_widening else gap @ linear.matrix.T
        if linear.residual is not None:
            gap += linear.residual[0, some] - linear.residual[1, some]
        total = torch.addmm(total, rounded[some].T, gap, alpha=1 / len(exact))
    return total @ linear.matrix.T if is_widening else total
