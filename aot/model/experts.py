"""A bank is a Linear with a matrix for each of a layer's experts. One dispatch serves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aot.model.linears import Linear, RMSNorm, SparseLinear, SparsityStats, Storage
from aot.ops.experts import bank_linear, directory
from aot.ops.routing import Routes
from aot.quant.formats import FORMATS, for_bank
from runtime.format.stages import LinearStage


class Bank(Linear):
    """Its experts may differ in format. Its own is the widest, which sets how finely deltas are summed."""

    places: Tensor

    def __init__(self, stage: LinearStage, members: Sequence[Linear], lowering: str) -> None:
        widest = max((each.form for each in members), key=lambda form: form.bits)
        super().__init__(stage.in_features, stage.out_features, Storage(widest.name), lowering, gated=stage.is_gated)
        _hold(self, members, stage.in_features)
        self._forms = self.directory()[0]
        self.register_buffer("places", torch.empty(len(members), 3, dtype=torch.int32))

    def directory(self) -> tuple[str, Tensor]:
        return directory([each.form for each in self.members], self.blocks[1])

    def _base(
        self,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        stats: SparsityStats | None,
        routes: Routes | None,
        is_all: bool,
    ) -> Tensor:
        assert routes
        tensors = (routes.experts, routes.starts, self.places, self.weight, self.scales)
        return bank_linear(x, *tensors, self.blocks[0], int(self.gated and is_all), self._forms, self.lowering)


def _hold(bank: Linear, members: Sequence[Linear], inputs: int) -> None:
    """Each of its tensors is the members', one after another."""
    bank.members = tuple(members)
    for name, first in members[0].named_buffers():
        if name != "order":
            held = first.new_empty(sum(each.get_buffer(name).numel() for each in members))
            setattr(bank, name, held.view(-1, 2) if name == "rules" else held)
    if any(each.order is not None for each in members):
        bank.order = torch.empty(len(members) * inputs, dtype=torch.int32)


def new_linear(stages: Sequence[LinearStage], wanted: Sequence[Storage], is_sparse: bool, lowering: str) -> Linear:
    """A bank, if there are several stages. Formats that it cannot mix are widened to one."""
    stage, forms = stages[0], for_bank([FORMATS[each.form] for each in wanted])

    def matrix(storage: Storage) -> Linear:
        if is_sparse:
            return SparseLinear(stage, storage, lowering, forms)
        return Linear(stage.in_features, stage.out_features, storage, lowering, stage.has_bias, stage.is_gated)

    members = [matrix(each._replace(form=form.name)) for each, form in zip(wanted, forms, strict=True)]
    if len(members) == 1:
        return members[0]
    if not is_sparse:
        return Bank(stage, members, lowering)
    _hold(bank := matrix(Storage(members[0].stored_form.name)), members, stage.in_features)
    return bank
