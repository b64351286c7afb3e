"""The ops that route tokens to experts and add up their outputs. `aot/kernels/tiling.py` describes the sorted rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from aot.kernels import routing as kernels
from aot.kernels.dispatch import Function, Kernel
from aot.ops.custom_op import Args, PortableOp
from aot.ops.linear import add_present
from runtime.format.sparsity import MAY_SKIP, SKIPPED


class Routes(NamedTuple):
    """What `_SortByExpert` returns: a row for each expert that each token chose, sorted by expert. All are i32."""

    sources: Tensor  # Each row's token.
    experts: Tensor  # Each row's expert.
    starts: Tensor  # Each expert's first row.
    places: Tensor  # Each token's rows, the heaviest first.


class _SelectExperts(PortableOp):
    """Returns each token's top `top_k` of `count` experts, and their weights, times any of the experts' `scales`.

    The weights are a softmax over the chosen experts if it `normalizes`, and else over all.

    With a `rule` of a ratio and a magnitude, an expert is skipped if its weight is under that ratio of the first one's,
    the sparsity stats let the token skip, and the L1 norm of its `x` is under that magnitude.
    """

    signature = (
        "select_experts(Tensor logits, Tensor? scales, Tensor? x, Tensor? rule, Tensor? stats, int count, int top_k,"
        " int normalizes) -> (Tensor, Tensor)"
    )

    def reference(self, args: Args) -> tuple[Tensor, Tensor]:
        ranked = args.logits[:, : args.count].sort(dim=1, descending=True, stable=True)
        logits, choices = (each[:, : args.top_k] for each in ranked)
        weights = (logits - logits[:, :1]).exp()
        gains = 1 if args.scales is None else args.scales.expand(len(choices), -1).gather(1, choices)
        if args.rule is not None:
            may_skip = args.stats[:, MAY_SKIP].bool() & (args.x.abs().sum(1) < args.rule[1])
            is_skipped = (weights < args.rule[0]) & may_skip[:, None] & (torch.arange(args.top_k) > 0)
            weights = weights.masked_fill(is_skipped, 0)
            choices = choices.masked_fill(is_skipped, args.count)
        terms = weights if args.normalizes else (ranked.values - logits[:, :1]).exp()
        return choices.int(), weights / terms.sum(1, keepdim=True) * gains

    def write(self, args: Args, kernel: Kernel) -> Function:
        optional = args.scales and args.scales.rows(), args.x and args.x.shape[1]
        routing = kernels.Routing(args.count, args.top_k, bool(args.normalizes), args.logits.shape[1], *optional)
        return kernels.select_experts(kernel, args.logits.rows(), routing)


class _SortByExpert(PortableOp):
    signature = "sort_by_expert(Tensor choices, int count) -> (Tensor, Tensor, Tensor, Tensor)"

    def reference(self, args: Args) -> tuple[Tensor, ...]:
        experts, order = args.choices.flatten().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(args.count + 1))
        routes = (order // args.choices.shape[1], experts, starts, order.argsort().view_as(args.choices))
        return tuple(each.int() for each in routes)

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.sort_by_expert(kernel, args.choices.rows(), args.count, args.choices.shape[1])


class _DeltaIndices(PortableOp):
    """Returns each row's entry in the directory of a delta buffer, which has one for each tenant and expert."""

    signature = "delta_indices(Tensor tenants, Tensor sources, Tensor experts, int count) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        tenants = args.tenants[args.sources.long()]
        return ((tenants - 1) * args.count + args.experts + 1).where((tenants > 0) & (args.experts < args.count), 0)

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.delta_indices(kernel, args.tenants.rows(), args.sources.rows("pairs"), args.count)


class _Combine(PortableOp):
    """Adds the weighted sum of each token's rows of `y` to any residual."""

    signature = "combine(Tensor? residual, Tensor y, Tensor places, Tensor weights) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        weights = args.weights[..., None]
        return add_present(args.residual, (args.y[args.places.long()] * weights).where(weights != 0, 0).sum(1))

    def write(self, args: Args, kernel: Kernel) -> Function:
        top_k, width = args.places.shape[1], args.y.shape[1]
        return kernels.combine(kernel, args.places.rows(), args.y.rows("pairs"), top_k, width, bool(args.residual))


class _MergeStats(PortableOp):
    """Adds to each token's sparsity stats its skipped experts, and what its rows added to their copies of them."""

    signature = "merge_stats(Tensor stats, Tensor row_stats, Tensor places, Tensor choices, int count) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        is_run = args.choices < args.count
        added = ((args.row_stats[args.places.long()] - args.stats[:, None]) * is_run[..., None]).sum(1)
        added[:, SKIPPED] += (args.choices == args.count).sum(1)
        return args.stats + added

    def write(self, args: Args, kernel: Kernel) -> Function:
        rows = args.row_stats.rows("pairs")
        return kernels.merge_stats(kernel, args.stats.rows(), rows, args.count, args.places.shape[1])


select_experts = _SelectExperts.define()
sort_by_expert = _SortByExpert.define()
delta_indices = _DeltaIndices.define()
combine = _Combine.define()
merge_stats = _MergeStats.define()
