"""A Linear that skips its small inputs (SCAP), on weights that `aot/quant/panels.py` lays out."""

import torch
from torch import Tensor

from aot.kernels.lowering import Emit, Lowering, Ref
from aot.kernels.sparse import SparseSpec, join
from aot.ops.custom_op import Args, Op
from aot.ops.experts import expert_count, rows_by_expert
from aot.ops.linear import add_present, join_pairs, rms_norm
from aot.quant.formats import FORMATS
from aot.quant.panels import Panels
from runtime.format.layout import GROUP
from runtime.format.sparsity import IS_SPARSE
from runtime.format.stages import Activation


def _panels(args: Args) -> Panels:
    return Panels(FORMATS[args.fmt], tuple(map(int, args.parts.split())), args.x.shape[1] // GROUP)


def _masked_linear(args: Args) -> tuple[Tensor, Tensor]:
    """Compute the op for one matrix, by masking and then multiplying densely."""
    panels, stats, inputs = _panels(args), args.stats.clone(), []
    is_sparse = args.stats[:, IS_SPARSE, None]
    x = args.x if args.norm_weight is None else rms_norm(args.x, args.norm_weight, args.epsilon, args.width)
    for part, (mode, threshold) in enumerate(args.rules):
        centred = x - mode * is_sparse
        is_pruned = (centred.abs() <= threshold) & is_sparse.bool()
        inputs.append(centred.masked_fill(is_pruned, 0) * (1 if args.input_scales is None else args.input_scales))
        stats[:, args.column + part] += is_pruned[:, : args.width].sum(1)
    sums = torch.cat([inputs[part] @ each for part, each in panels.matrices(args.weight, args.scales)], 1)
    sums += args.constants * is_sparse
    rows = [sums[:, start : start + count] for start, count in zip(panels.starts, panels.parts, strict=False)]
    y = torch.stack(rows, 2).flatten(1) if args.is_paired else torch.cat(rows, 1)
    return join_pairs(args.activation, add_present(args.bias, args.residual, y)), stats


class _SparseLinear(Op):
    """Returns `y` and the sparsity stats, to which each part's pruned inputs are added from column `column` on.

    `rules` has each part's mode and threshold, and `constants` each row's sum of weights times its mode. A sparse token
    gets `pruned(norm(x) - mode) @ W.T + constants`, and a dense one `norm(x) @ W.T`. The parts' rows, of which `parts`
    spells the counts, follow one another or if `is_paired` alternate. Then come the bias, and the residual or the
    activation. `width` leaves out the padding of `x`.

    Any input scales multiply what pruning leaves, so thresholds are of the model's own activations.
    With `experts` and `starts`, the rules, weight, constants, bias and both scales hold one expert's after another's.
    """

    signature = (
        "sparse_linear(Tensor x, Tensor rules, Tensor stats, Tensor weight, Tensor constants, Tensor? scales,"
        " Tensor? norm_weight, Tensor? input_scales, Tensor? bias, Tensor? residual, Tensor? experts, Tensor? starts,"
        " float epsilon, int width, int column, str parts, int is_paired, str activation, str fmt)"
        " -> (Tensor, Tensor)"
    )

    def reference(self, args: Args) -> tuple[Tensor, Tensor]:
        if args.starts is None:
            return _masked_linear(args)
        outputs = sum(_panels(args).parts) // (2 if args.activation else 1)
        y, stats = torch.zeros(len(args.x), outputs), args.stats.clone()
        for expert, rows in rows_by_expert(args.starts):
            single = vars(args) | {"x": args.x[rows], "stats": args.stats[rows]}
            for name in ("rules", "weight", "constants", "scales", "input_scales", "bias"):
                if single[name] is not None:
                    single[name] = single[name].chunk(len(args.starts) - 1)[expert]
            y[rows], stats[rows] = _masked_linear(Args(**single))
        return y, stats

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        pruning = (args.epsilon if args.norm_weight else None, args.width, args.column)
        sizes = _panels(args), args.x.rows(), expert_count(args.starts)
        fused = (bool(args.bias), bool(args.residual), bool(args.input_scales))
        spec = SparseSpec(*sizes, *pruning, bool(args.is_paired), Activation(args.activation), *fused)
        prune, multiply = lowering.sparse_kernels(spec)
        routes = (args.experts, args.starts)
        pruned, stats = emit(prune, args.x, args.rules, args.stats, args.norm_weight, args.input_scales, *routes)
        (sums,) = emit(multiply, pruned, args.weight, args.scales, *routes)
        epilogue = (args.stats, args.constants, args.bias, args.residual)
        return [*emit(join(lowering.new_kernel(), spec, lowering.folds_splits), sums, *epilogue, *routes), stats]


sparse_linear = _SparseLinear.define()
