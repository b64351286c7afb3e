"""Rounds every layer's Linears on calibration text, and keeps their codes in a folder of the cache.

Each Linear is rounded on the inputs that the rounded ones before it give. Its matrix is first moved part of the way to
the one that would give the float model's outputs from those, so that it makes up for their errors as well as its own.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from aot.architectures.config import ModelConfig
from aot.methods.experts.allocation import ExpertBudget, Statistics
from aot.methods.experts.statistics import gather, layer_plan
from aot.methods.gptq.allocation import Budget
from aot.methods.gptq.journal import Journal, Results
from aot.methods.gptq.layers import Stop, through_layer
from aot.methods.gptq.rounding import Hessian, round_matrix
from aot.methods.gptq.survey import survey
from aot.model.decoder import Model, Plan
from aot.model.linears import Storage
from aot.model.reference import Network, Tensors
from aot.quant.formats import Format, pack
from aot.quant.matrices import Packed, padded, rounded
from runtime.format.layout import EMBEDDING, ROUTER, STRIP
from runtime.system.files import read_json

_CODES, _FOUND, _PLAN_FILE = "codes", "statistics", "plan.json"
_SHARE_MADE_UP = 0.5  # Of the earlier errors. All of them would fit the calibration text too closely.
_TOKENS_AT_ONCE = 2048


class Calibration:
    """A finished one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = {name: Storage(form) for name, form in read_json(folder / _PLAN_FILE).items()}

    def statistics(self, config: ModelConfig) -> list[Statistics]:
        """Of each layer's experts, if they were gathered."""
        return _statistics(Journal(self.folder), config)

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
        draft = plan_file.with_suffix(".partial")
        draft.write_text(json.dumps({name: each.form for name, each in plan.items()}))
        draft.replace(plan_file)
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
    config = new_model({}).config
    tokens = journal.once("text", lambda: {"tokens": text()})["tokens"]
    plan = dict(_spent(formats, config, tensors, tokens, journal) if isinstance(formats, Budget) else formats)
    linears = new_model(plan).named_linears

    def embedded() -> Tensor:
        rows = tensors[EMBEDDING][tokens.flatten()].float()
        return torch.stack([rows, rounded(rows, linears["embed_tokens"].form)]).unflatten(1, tokens.shape)

    def round_layer(number: int, states: Tensor) -> tuple[Tensor, Results]:
        results = Results()

        def allocate(x: Tensor) -> None:
            assert for_experts
            widths = for_experts.spend(statistics := gather(Network(config, tensors), number, x))
            results.update(
                {
                    f"{_FOUND}.{name}": torch.tensor(each, dtype=torch.float64)
                    for name, each in statistics._asdict().items()
                }
            )
            linears.update(new_model({**plan, **layer_plan(config, number, widths)}).named_linears)

        def visit(stop: Stop) -> Tensor:
            matrix, (weight, scales) = _round(stop, linears[stop.name].form, linears[stop.name].blocks[0] * STRIP)
            assert scales is not None
            results.update({f"{stop.name}.weight": weight, f"{stop.name}.scales": scales})
            return matrix

        through_layer(config, tensors, number, states, visit, allocate if for_experts else None)
        return states, results

    journal.walk(_CODES, "Calibrating", range(config.num_hidden_layers), embedded, round_layer)
    if for_experts:
        for number, each in enumerate(_statistics(journal, config)):
            plan |= layer_plan(config, number, for_experts.spend(each))
    return plan


def _statistics(journal: Journal, config: ModelConfig) -> list[Statistics]:
    layers = (journal.read(f"{_CODES}.{number}", _FOUND) for number in range(config.num_hidden_layers))
    return [Statistics(*(each[f"{_FOUND}.{name}"].tolist() for name in Statistics._fields)) for each in layers if each]


def _spent(budget: Budget, config: ModelConfig, tensors: Tensors, tokens: Tensor, journal: Journal) -> Plan:
    losses = journal.once("survey", lambda: survey(config, tensors, tokens, budget.choices, journal))
    return budget.spend({name: each.tolist() for name, each in losses.items()})


def _round(stop: Stop, form: Format, padded_rows: int) -> tuple[Tensor, Packed]:
    hessian, (rows, width) = Hessian(stop.inputs[1]), stop.matrix.shape
    target = hessian.fit(_missed(stop)).mul_(_SHARE_MADE_UP)
    target[:, :width] += stop.matrix
    coded = round_matrix(padded(target, padded_rows, target.shape[1]), hessian, form)
    return coded.matrix()[:rows, :width], pack(*coded)


def _missed(stop: Stop) -> Tensor:
    """The mean products of the rounded stream's inputs with what the float matrix would leave it short by."""
    (exact, rounded), total = stop.inputs, torch.zeros(())
    is_widening = len(stop.matrix) > stop.matrix.shape[1] and stop.residual is None  # If so, multiplying later is less.
    for start in range(0, len(exact), _TOKENS_AT_ONCE):
        some = slice(start, start + _TOKENS_AT_ONCE)
        gap = exact[some] - rounded[some]
        gap = gap if is_widening else gap @ stop.matrix.T
        if stop.residual is not None:
            gap += stop.residual[0, some] - stop.residual[1, some]
        total = torch.addmm(total, rounded[some].T, gap, alpha=1 / len(exact))
    return total @ stop.matrix.T if is_widening else total
