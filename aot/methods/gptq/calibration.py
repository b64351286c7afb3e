"""Rounds every layer's Linears on calibration text, and keeps their codes in a folder of the cache.

Input scales come first, as for the default build. Then each Linear is rounded on the inputs that the rounded ones
before it give. Its matrix is first moved part of the way to the one that would give the float model's outputs from
those, so that it makes up for their errors as well as its own.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from aot.methods.awq.statistics import find_scalings
from aot.methods.experts.allocation import ExpertBudget, ExpertStatistics
from aot.methods.experts.calibration import layer_plan, measure_experts
from aot.methods.gptq.allocation import BitBudget
from aot.methods.gptq.layers import LinearInputs, through_layer
from aot.methods.gptq.rounding import Hessian, round_matrix
from aot.methods.gptq.sensitivity import sensitivities
from aot.methods.saving import Results, ResumeState
from aot.model.decoder import Model, Plan
from aot.model.linears import Linear, Storage
from aot.model.reference import ReferenceModel, Tensors
from aot.quant.formats import pack
from aot.quant.matrices import PackedWeights, fake_quantize, padded
from aot.quant.parts import join_parts
from aot.quant.scaling import Scaling
from runtime.format.layout import BLOCK_ROWS, EMBEDDING, ROUTER
from runtime.format.spec import ModelSpec
from runtime.format.stages import MoeStage
from runtime.system.atomic import atomic_write
from runtime.system.files import read_json

_CODES, _SCALINGS, _STATISTICS, _PLAN_FILE = "codes", "scalings", "statistics", "plan.json"
_CORRECTED_SHARE = 0.5  # Of the earlier errors. All of them would fit the calibration text too closely.
_TOKENS_AT_ONCE = 2048


class Calibration:
    """A finished calibration: each Linear's format, input scales and codes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = {name: Storage(fmt) for name, fmt in read_json(folder / _PLAN_FILE).items()}

    def statistics(self, spec: ModelSpec) -> list[ExpertStatistics]:
        """Return each layer's expert statistics, if they were measured."""
        return _statistics(ResumeState(self.folder), spec)

    def scalings(self) -> dict[str, Scaling]:
        return _scalings(ResumeState(self.folder))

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
    if not state.path(_SCALINGS).exists():
        found = find_scalings(spec, tensors, tokens[: max(len(tokens) // 4, 4)])  # They need little text.
        state.write(_SCALINGS, {name: torch.stack(each) for name, each in found.items()})
    scalings = _scalings(state)
    if isinstance(formats, BitBudget):
        losses = state.cached("survey", partial(sensitivities, spec, tensors, tokens, formats.choices, scalings, state))
        formats = formats.spend({name: each.tolist() for name, each in losses.items()})
    plan = dict(formats)
    linears = new_model(plan).matrices
    model = ReferenceModel(spec, tensors)

    def embedded() -> Tensor:
        rows, table = tensors[EMBEDDING][tokens.flatten()].float(), linears["embed_tokens"]
        scaling = scalings["embed_tokens"] if table.storage.is_scaled else None
        streams = torch.stack([rows, fake_quantize(rows, table.fmt, scaling)])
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
            matrix, (weight, scales) = _round(inputs, linears[inputs.name], scalings[inputs.name])
            assert scales is not None
            results.update({f"{inputs.name}.weight": weight, f"{inputs.name}.scales": scales})
            return matrix

        through_layer(model, number, states, requantize, allocate if for_experts else None)
        return states, results

    state.by_layer(_CODES, "Calibrating", range(len(spec.layers)), embedded, round_layer)
    if for_experts:
        for number, each in zip(spec.moe_layers, _statistics(state, spec), strict=True):
            plan |= layer_plan(spec, number, for_experts.spend(each))
    with atomic_write(state.folder / _PLAN_FILE) as file:  # It marks the work as done, so it precedes the deletion.
        file.write_text(json.dumps({name: each.fmt for name, each in plan.items()}))
    _delete_progress(state.folder)


def _delete_progress(folder: Path) -> None:
    kept = {folder / _PLAN_FILE, ResumeState(folder).path(_SCALINGS), *folder.glob(f"{_CODES}.*.safetensors")}
    for path in set(folder.iterdir()) - kept:
        path.unlink()


def _scalings(state: ResumeState) -> dict[str, Scaling]:
    return {name: Scaling(*each) for name, each in state.read(_SCALINGS).items()}


def _statistics(state: ResumeState, spec: ModelSpec) -> list[ExpertStatistics]:
    layers = (state.read(f"{_CODES}.{number}", _STATISTICS) for number in range(len(spec.layers)))
    found = ([each[f"{_STATISTICS}.{name}"].tolist() for name in ExpertStatistics._fields] for each in layers if each)
    return [ExpertStatistics(*each) for each in found]


def _round(inputs: LinearInputs, linear: Linear, scaling: Scaling) -> tuple[Tensor, PackedWeights]:
    """Return the matrix as it is rounded, and as it is stored."""
    hessian = Hessian(inputs.inputs[1], scaling.input_scales)
    rows, width = inputs.matrix.shape
    target = hessian.fit(_error_products(inputs)).mul_(_CORRECTED_SHARE)
    target[:, :width].addcdiv_(inputs.matrix, scaling.input_scales[:width])
    target = padded(target, linear.blocks[0] * BLOCK_ROWS, target.shape[1])
    packed = []
    for fmt, start, end in linear.parts:
        own = target[start * BLOCK_ROWS : end * BLOCK_ROWS]
        coded = round_matrix(own, hessian, fmt)
        own.copy_(scaling.dequantize(coded))
        packed.append(pack(*coded))
    return target[:rows, :width], packed[0] if len(packed) == 1 else join_parts(packed)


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
