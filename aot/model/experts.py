"""Stacked experts: a Linear with a matrix for each of a layer's experts, all served by one dispatch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aot.model.linears import Linear, Operands, SparseLinear, Storage
from aot.ops.experts import directory, expert_linear
from aot.ops.inputs import scale_inputs
from aot.quant.formats import formats_for_stack
from runtime.format.stages import LinearStage


class StackedExperts(Linear):
    """Dense experts, which may differ in format. Its own is the widest, which sets how finely deltas are summed."""

    places: Tensor

    def __init__(self, stage: LinearStage, experts: Sequence[Linear], lowering: str) -> None:
        widest = max((each.fmt for each in experts), key=lambda fmt: fmt.bits)
        super().__init__(stage.in_features, experts[0].rows, Storage(widest.name), lowering, False, stage.activation)
        _stack(self, experts, stage.in_features)
        self._formats = self.directory()[0]
        self.register_buffer("places", torch.empty(len(experts), 3, dtype=torch.int32))

    def directory(self) -> tuple[str, Tensor]:
        return directory([each.fmt for each in self.experts], self.blocks[1])

    def _base(self, x: Tensor, operands: Operands) -> Tensor:
        assert operands.routes
        routes = operands.routes.experts, operands.routes.starts
        x = x if self.input_scales is None else scale_inputs(x, self.input_scales, *routes, self.lowering)
        bias, activation = self.ending(operands)
        tensors = *routes, self.places, self.weight, self.scales, bias
        return expert_linear(x, *tensors, self.blocks[0], activation.value, self._formats, self.lowering)


def _stack(linear: Linear, experts: Sequence[Linear], inputs: int) -> None:
    """Make each of a Linear's tensors hold those of the experts, one after another."""
    linear.experts = tuple(experts)
    for name, first in experts[0].named_buffers():
        if name != "order":
            stacked = first.new_empty(sum(each.get_buffer(name).numel() for each in experts))
            setattr(linear, name, stacked.view(-1, 2) if name == "rules" else stacked)
    if any(each.order is not None for each in experts):
        linear.order = torch.empty(len(experts) * inputs, dtype=torch.int32)


def new_linear(stages: Sequence[LinearStage], wanted: Sequence[Storage], is_sparse: bool, lowering: str) -> Linear:
    """Return the Linear for one stage, or for one of each expert. Formats that cannot be stacked are widened to one."""
    stage = stages[0]
    formats = formats_for_stack([each.formats[0] for each in wanted])

    def matrix(storage: Storage) -> Linear:
        if is_sparse:
            return SparseLinear(stage, storage, lowering, formats)
        return Linear(
            stage.in_features, [*stage.projections.values()], storage, lowering, stage.has_bias, stage.activation
        )

    if len(stages) == 1:
        return matrix(wanted[0])
    matrices = [matrix(each._replace(fmt=fmt.name)) for each, fmt in zip(wanted, formats, strict=True)]
    if not is_sparse:
        return StackedExperts(stage, matrices, lowering)
    stacked = matrix(Storage(matrices[0].stored_fmt.name))
    _stack(stacked, matrices, stage.in_features)
    return stacked
