"""A Linear that skips its small inputs (SCAP), on weights that `aot/quant/panels.py` lays out."""

from typing import Any

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.kernels import sparse as shared
from aot.kernels.cpu import activations
from aot.kernels.cpu import sparse as cpu
from aot.kernels.cpu.isa import ISAS
from aot.kernels.gpu import sparse as gpu
from aot.kernels.sparse import Joining
from aot.ops.experts import runs
from aot.ops.glue import LIBRARY, bound, call, expert_count, returns, specialize, token_count
from aot.ops.inputs import kernel_kind
from aot.ops.linear import rms_norm, swiglu
from aot.quant.formats import FORMATS
from aot.quant.panels import Panels
from aot.targets import GPU
from runtime.format.layout import GROUP
from runtime.format.sparsity import IS_SPARSE


def _panels(x: Tensor, parts: str, form: str) -> Panels:
    return Panels(FORMATS[form], tuple(map(int, parts.split())), x.shape[1] // GROUP)


def _outputs(x: Tensor, parts: str, joining: str, form: str) -> int:
    return sum(_panels(x, parts, form).parts) // (2 if joining == Joining.SWIGLU else 1)


class _SparseLinear(CustomOp):
    """Gives `y` and the tally, to which each part's pruned inputs are added from column `column` on.

    `rules` has each part's mode and threshold, and `constants` each row's sum of weights times its mode. A sparse token
    gets `pruned(norm(x) - mode) @ W.T + constants`, and a dense one `norm(x) @ W.T`. The parts' rows, of which `parts`
    spells the counts, are then joined, and the bias and the addend added. `width` leaves out the padding of `x`.

    With `experts` and `starts` it is a bank, whose rules, weight, constants and scales are each expert's in turn.
    """

    signature = (
        "sparse_linear(Tensor x, Tensor rules, Tensor tally, Tensor weight, Tensor constants, Tensor? scales,"
        " Tensor? gains, Tensor? bias, Tensor? addend, Tensor? experts, Tensor? starts, float epsilon, int width,"
        " int column, str parts, str joining, str form, str lowering) -> (Tensor, Tensor)"
    )

    def select(self, selection: Any) -> None:
        x, _, tally, *_ = tensors = [selection.arg_tensor(i) for i in range(5)]
        specialize(*tensors, *(selection.arg_optional_tensor(i) for i in range(5, 11)))
        selection.attr_float(11), selection.attr_int(12), selection.attr_int(13)
        parts, joining, form, _ = (selection.attr_str(i).v for i in range(14, 18))
        returns(selection, torch.float32, x.t.shape[0], _outputs(x.t, parts, joining, form))
        returns(selection, torch.float32, *tally.t.shape)

    def eager_execute(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        (x, rules, tally, *held), starts, settings = arguments[:6], arguments[10], arguments[11:]
        if starts is None:
            return self._one_matrix(*arguments[:9], *settings)
        y, counted = torch.zeros(len(x), _outputs(x, *settings[3:6])), tally.clone()
        for expert, rows in runs(starts):
            own_rules, *own = (each if each is None else each.chunk(len(starts) - 1)[expert] for each in (rules, *held))
            y[rows], counted[rows] = self._one_matrix(x[rows], own_rules, tally[rows], *own, *[None] * 3, *settings)
        return y, counted

    @staticmethod
    def _one_matrix(*arguments: Any) -> tuple[Tensor, Tensor]:
        """The reference masks, and then multiplies densely."""
        x, rules, tally, weight, constants, scales, gains, bias, addend = arguments[:9]
        epsilon, width, column, parts, joining, form, _ = arguments[9:]
        panels, is_sparse, tally = _panels(x, parts, form), tally[:, IS_SPARSE, None], tally.clone()
        x, inputs = x if gains is None else rms_norm(x, gains, epsilon, width), []
        for part, (mode, threshold) in enumerate(rules):
            centred = x - mode * is_sparse
            is_pruned = (centred.abs() <= threshold) & is_sparse.bool()
            inputs.append(centred.masked_fill(is_pruned, 0))
            tally[:, column + part] += is_pruned[:, :width].sum(1)
        sums = torch.cat([inputs[part] @ each for part, each in panels.matrices(weight, scales)], 1)
        sums += constants * is_sparse
        rows = [sums[:, start : start + count] for start, count in zip(panels.starts, panels.parts, strict=False)]
        y = torch.cat(rows, 1) if joining == Joining.FOLLOW else torch.stack(rows, 2).flatten(1)
        y = swiglu(y) if joining == Joining.SWIGLU else y
        return y + sum(each for each in (bias, addend) if each is not None), tally

    def generate(self, selection: Any, builder: Any) -> None:
        epsilon, width, column, parts, joining, form, lowering = (each.v for each in selection.arg_descs[11:])
        x, rules, tally, weight, constants, scales, gains, bias, addend, experts, starts = bound(selection, builder, 11)
        count, routes = expert_count(selection.arg_descs[10]), [*experts, *starts]
        tokens, panels = token_count(selection.arg_descs[0].t), _panels(selection.arg_descs[0].t, parts, form)
        pruning = (panels, tokens, epsilon if gains else None, width, column, count)
        if lowering == GPU:
            prune, multiply = gpu.prune(*pruning), gpu.multiply(panels, tokens, count)
        else:
            isa = ISAS[lowering]
            prune, multiply = activations.prune(isa, *pruning), cpu.multiply(isa, panels, tokens, count)
        join = shared.join(kernel_kind(selection), panels, tokens, Joining(joining), bool(bias), bool(addend), count)
        inputs, counted = call(builder, prune, *x, *rules, *tally, *gains, *routes)
        sums = call(builder, multiply, inputs, *weight, *scales, *routes)
        builder.yield_results(*call(builder, join, *sums, *tally, *constants, *bias, *addend, *routes), counted)


sparse_linear = CustomOp.register(_SparseLinear, library=LIBRARY)
