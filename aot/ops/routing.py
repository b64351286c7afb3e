"""Routing tokens to experts, and adding up what those give. `aot/kernels/runs.py` describes a bank's rows."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.kernels import routing as kernels
from aot.ops.glue import LIBRARY, bound, call, returns, specialize, token_count
from aot.ops.inputs import kernel_kind
from runtime.format.sparsity import MAY_SKIP, SKIPPED


class Routes(NamedTuple):
    """All are i32."""

    sources: Tensor  # Each row's token,
    experts: Tensor  # and expert.
    starts: Tensor
    places: Tensor  # Each token's rows, the heaviest first.


def _tensors(selection: Any, count: int) -> list[Tensor]:
    """Of an op whose first arguments are these, and whose last is the lowering."""
    specialize(*(tensors := [selection.arg_tensor(i) for i in range(count)]))
    selection.attr_str(len(selection.arg_descs) - 1)
    return [each.t for each in tensors]


def _call(selection: Any, builder: Any, kernel: Callable[..., Any], *shape: Any) -> None:
    """Of a kernel that takes the op's tensors, of which the first has a row for each token."""
    function = kernel(kernel_kind(selection), token_count(selection.arg_descs[0].t), *shape)
    operands = chain(*bound(selection, builder, len(selection.arg_descs)))
    builder.yield_results(*call(builder, function, *operands))


class _Choose(CustomOp):
    """Gives each token's `chosen` likeliest of `count` experts, and their weights, which sum to 1.

    With a `rule` of a ratio and a magnitude, an expert is skipped if its weight is under that ratio of the first one's,
    the tally lets the token skip, and the L1 norm of its `x` is under that magnitude.
    """

    signature = (
        "choose(Tensor logits, Tensor? x, Tensor? rule, Tensor? tally, int count, int chosen, str lowering)"
        " -> (Tensor, Tensor)"
    )

    def select(self, selection: Any) -> None:
        (logits,), _, chosen = _tensors(selection, 1), selection.attr_int(4), selection.attr_int(5).v
        specialize(*(selection.arg_optional_tensor(i) for i in (1, 2, 3)))
        for dtype in (torch.int32, torch.float32):
            returns(selection, dtype, logits.shape[0], chosen)

    def eager_execute(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        logits, x, rule, tally, count, chosen, _ = arguments
        values, choices = (each[:, :chosen] for each in logits[:, :count].sort(dim=1, descending=True, stable=True))
        shares = (values - values[:, :1]).exp()
        if rule is not None:
            may_skip = tally[:, MAY_SKIP].bool() & (x.abs().sum(1) < rule[1])
            is_skipped = (shares < rule[0]) & may_skip[:, None] & (torch.arange(chosen) > 0)
            shares, choices = shares.masked_fill(is_skipped, 0), choices.masked_fill(is_skipped, count)
        return choices.int(), shares / shares.sum(1, keepdim=True)

    def generate(self, selection: Any, builder: Any) -> None:
        _, x, _, _, count, chosen, _ = selection.arg_descs
        _call(selection, builder, kernels.choose, count.v, chosen.v, x.t.shape[1] if hasattr(x, "t") else None)


class _Sort(CustomOp):
    """Gives `Routes`."""

    signature = "sort_choices(Tensor choices, int count, str lowering) -> (Tensor, Tensor, Tensor, Tensor)"

    def select(self, selection: Any) -> None:
        (tokens, chosen), count = _tensors(selection, 1)[0].shape, selection.attr_int(1).v
        for shape in [(tokens * chosen,), (tokens * chosen,), (count + 1,), (tokens, chosen)]:
            returns(selection, torch.int32, *shape)

    def eager_execute(self, choices: Tensor, count: int, _: str) -> tuple[Tensor, ...]:
        experts, order = choices.flatten().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(count + 1))
        return tuple(
            each.int() for each in (order // choices.shape[1], experts, starts, order.argsort().view_as(choices))
        )

    def generate(self, selection: Any, builder: Any) -> None:
        _call(selection, builder, kernels.sort, selection.arg_descs[1].v, selection.arg_descs[0].t.shape[1])


class _Owners(CustomOp):
    """What stands for the tenants of a bank's rows: each tenant has a row of the directory for each expert."""

    signature = "owners(Tensor tenants, Tensor sources, Tensor experts, int count, str lowering) -> (Tensor)"

    def select(self, selection: Any) -> None:
        selection.attr_int(3)
        returns(selection, torch.int32, *_tensors(selection, 3)[1].shape)

    def eager_execute(self, tenants: Tensor, sources: Tensor, experts: Tensor, count: int, _: str) -> Tensor:
        own = tenants[sources.long()]
        return ((own - 1) * count + experts + 1).where((own > 0) & (experts < count), 0)

    def generate(self, selection: Any, builder: Any) -> None:
        _, sources, _, count, _ = selection.arg_descs
        _call(selection, builder, kernels.owners, token_count(sources.t, "pairs"), count.v)


class _Combine(CustomOp):
    signature = "combine(Tensor addend, Tensor y, Tensor places, Tensor weights, str lowering) -> (Tensor)"

    def select(self, selection: Any) -> None:
        returns(selection, torch.float32, *_tensors(selection, 4)[0].shape)

    def eager_execute(self, addend: Tensor, y: Tensor, places: Tensor, weights: Tensor, _: str) -> Tensor:
        return addend + (y[places.long()] * weights[..., None]).where(weights[..., None] != 0, 0).sum(1)

    def generate(self, selection: Any, builder: Any) -> None:
        y, places = (each.t for each in selection.arg_descs[1:3])
        _call(selection, builder, kernels.combine, token_count(y, "pairs"), places.shape[1], y.shape[1])


class _CountUp(CustomOp):
    """`counted` has a copy of its token's tally for each row, to which sparse banks may have added."""

    signature = (
        "count_up(Tensor tally, Tensor counted, Tensor places, Tensor choices, int count, str lowering) -> (Tensor)"
    )

    def select(self, selection: Any) -> None:
        selection.attr_int(4)
        returns(selection, torch.float32, *_tensors(selection, 4)[0].shape)

    def eager_execute(self, *arguments: Any) -> Tensor:
        tally, counted, places, choices, count, _ = arguments
        added = ((counted[places.long()] - tally[:, None]) * (choices < count)[..., None]).sum(1)
        added[:, SKIPPED] += (choices == count).sum(1)
        return tally + added

    def generate(self, selection: Any, builder: Any) -> None:
        _, counted, places, _, count, _ = selection.arg_descs
        _call(selection, builder, kernels.count_up, token_count(counted.t, "pairs"), count.v, places.t.shape[1])


choose, sort_choices, owners, combine, count_up = (
    CustomOp.register(each, library=LIBRARY) for each in (_Choose, _Sort, _Owners, _Combine, _CountUp)
)
