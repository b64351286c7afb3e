"""Rounds every layer's Linears on calibration text, and keeps their codes in a folder of the cache.

Each Linear is rounded on the inputs that the rounded ones before it give. Its matrix is first moved part of the way to
the one that would give the float model's outputs from those, so that it makes up for their errors as well as its own.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from aot.methods.experts.allocation import ExpertBudget, ExpertStatistics
from aot.methods.experts.calibration import layer_plan, measure_experts
from aot.methods.gptq.allocation import BitBudget
from aot.methods.gptq.layers import LinearInputs, through_layer
from aot.methods.gptq.rounding import Hessian, round_matrix
from aot.methods.gptq.sensitivity import sensitivities
from aot.methods.saving import Results, ResumeState
from aot.model.decoder import Model, Plan
from aot.model.linears import Storage
from aot.model.reference import ReferenceModel, Tensors
from aot.quant.formats import Format, pack
from aot.quant.matrices import PackedWeights, fake_quantize, padded
from runtime.format.layout import BLOCK_ROWS, EMBEDDING, ROUTER
from runtime.format.spec import ModelSpec
from runtime.format.stages import MoeStage
from runtime.system.atomic import atomic_write
from runtime.system.files import read_json

_CODES, _STATISTICS, _PLAN_FILE = "codes", "statistics", "plan.json"
_CORRECTED_SHARE = 0.5  # Of the earlier errors. All of them would fit the calibration text too closely.
_TOKENS_AT_ONCE = 2048


class Calibration:
    """A finished calibration: each Linear's format and codes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = {name: Storage(fmt) for name, fmt in read_json(folder / _PLAN_FILE).items()}

    def statistics(self, spec: ModelSpec) -> list[ExpertStatistics]:
        """Return each layer's expert statistics, if they were measured."""
        return _statistics(ResumeState(self.folder), spec)

    def packed(self, name: str) -> PackedWeights | None:
        """Return a Linear's codes, or None for the tables, which are rounded to nearest, and for a float router."""
        if not name.startswith("layers.") or name.endswith(ROUTER):
            return None
        layer = ResumeState(self.folder).read(f"{_CODES}.{name.split('.')[1]}", f"{name}.")
        return layer[f"{name}.weight"], layer[f"{name}.scales"]


@torch.no_grad()
def calibrate(
    new_model: Callable[[Plan], Model],
    tensors: Tensors,
    text: Callable[[], Tensor],
    formats: BitBudget | Plan,
    for_experts: ExpertBudget | None,
    state: ResumeState,
) -> None:
    """Save each layer's codes, and then their formats. `text` gives `[passages, tokens]`. Saved work is not redone.

    With a budget `for_experts`, each layer's experts get their widths just before they are rounded.
    """
    if (state.folder / _PLAN_FILE).exists():
        _delete_progress(state.folder)
        return
    spec = new_model({}).spec
    tokens = state.cached("text", lambda: {"tokens": text()})["tokens"]
    if isinstance(formats, BitBudget):
        losses = state.cached("survey", partial(sensitivities, spec, tensors, tokens, formats.choices, state))
        formats = formats.spend({name: each.tolist() for name, each in losses.items()})
    plan = dict(formats)
    linears = new_model(plan).matrices
    model = ReferenceModel(spec, tensors)

    def embedded() -> Tensor:
        rows = tensors[EMBEDDING][tokens.flatten()].float()
        streams = torch.stack([rows, fake_quantize(rows, linears["embed_tokens"].fmt)])
        return streams.mul_(spec.embedding_scale).unflatten(1, tokens.shape)

    def round_layer(number: int, states: Tensor) -> tuple[Tensor, Results]:
        results = Results()

        def allocate(stage: MoeStage, x: Tensor) -> None:
            assert for_experts
            statistics = measure_experts(model, stage, x)
            for name, values in statistics._asdict().items():
                results[f"{_STATISTICS}.{name}"] = torch.tensor(values, dtype=torch.float64)
            linears.update(new_model({**plan, **layer_plan(spec, number, for_experts.spend(statistics))}).matrices)

        def requantize(inputs: LinearInputs) -> Tensor:
            linear = linears[inputs.name]
            matrix, (weight, scales) = _round(inputs, linear.fmt, linear.blocks[0] * BLOCK_ROWS)
            assert scales is not None
            results.update({f"{inputs.name}.weight": weight, f"{inputs.name}.scales": scales})
            return matrix

        through_layer(model, number, states, requantize, allocate if for_experts else None)
        return states, results

    state.by_layer(_CODES, "Calibrating", range(len(spec.layers)), embedded, round_layer)
    if for_experts:
        for number, each in enumerate(_statistics(state, spec)):
            plan |= layer_plan(spec, number, for_experts.spend(each))
    with atomic_write(state.folder / _PLAN_FILE) as file:  # It marks the work as done, so it precedes the deletion.
        file.write_text(json.dumps({name: each.fmt for name, each in plan.items()}))
    _delete_progress(state.folder)


def _delete_progress(folder: Path) -> None:
    for path in set(folder.iterdir()) - {folder / _PLAN_FILE, *folder.glob(f"{_CODES}.*.safetensors")}:
        path.unlink()


def _statistics(state: ResumeState, spec: ModelSpec) -> list[ExpertStatistics]:
    layers = (state.read(f"{_CODES}.{number}", _STATISTICS) for number in range(len(spec.layers)))
    found = ([each[f"{_STATISTICS}.{name}"].tolist() for name in ExpertStatistics._fields] for each in layers if each)
    return [ExpertStatistics(*each) for each in found]


def _round(linear: LinearInputs, fmt: Format, padded_rows: int) -> tuple[Tensor, PackedWeights]:
    hessian = Hessian(linear.inputs[1])
    rows, width = linear.matrix.shape
    target = hessian.fit(_error_products(linear)).mul_(_CORRECTED_SHARE)
    target[:, :width] += linear.matrix
    coded = round_matrix(padded(target, padded_rows, target.shape[1]), hessian, fmt)
    return coded.dequantize()[:rows, :width], pack(*coded)


def _error_products(linear: LinearInputs) -> Tensor:
    """Return the mean products of the rounded stream's inputs with the error that the float matrix would leave."""
    exact, rounded = linear.inputs
    is_widening = len(linear.matrix) > linear.matrix.shape[1] and linear.residual is None  # Cheaper to multiply last.
    total = torch.zeros(())
    for start in range(0, len(exact), _TOKENS_AT_ONCE):
        some = slice(start, start + _TOKENS_AT_ONCE)
        gap = exact[some] - rounded[some]
        gap = gap if is_widening else gap @ linear.matrix.T
        if linear.residual is not None:
            gap += linear.residual[0, some] - linear.residual[1, some]
        total = torch.addmm(total, rounded[some].T, gap, alpha=1 / len(exact))
    return total @ linear.matrix.T if is_widening else total
