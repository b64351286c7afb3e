"""A Linear that skips its small inputs (SCAP), on weights that `aot/panels.py` lays out."""

from typing import Any

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.backends import GPU
from aot.formats import FORMATS
from aot.kernels import sparse as shared
from aot.kernels.cpu import activations
from aot.kernels.cpu import sparse as cpu
from aot.kernels.cpu.isa import ISAS
from aot.kernels.gpu import sparse as gpu
from aot.kernels.sparse import Joining
from aot.ops.glue import LIBRARY, bound, call, returns, specialize, token_count
from aot.ops.inputs import kernel_kind
from aot.ops.linear import rms_norm, swiglu
from aot.panels import Panels
from runtime.layout import GROUP
from runtime.sparsity import IS_SPARSE


def _panels(x: Tensor, parts: str, form: str) -> Panels:
    return Panels(FORMATS[form], tuple(map(int, parts.split())), x.shape[1] // GROUP)


class _SparseLinear(CustomOp):
    """Gives `y` and the tally, to which each part's pruned inputs are added from column `column` on.

    `rules` has each part's mode and threshold, and `constants` each row's sum of weights times its mode. A sparse token
    gets `pruned(norm(x) - mode) @ W.T + constants`, and a dense one `norm(x) @ W.T`. The parts' rows, of which `parts`
    spells the counts, are then joined, and the bias and the addend added. `width` leaves out the padding of `x`.
    """

    signature = (
        "sparse_linear(Tensor x, Tensor rules, Tensor tally, Tensor weight, Tensor constants, Tensor? scales,"
        " Tensor? gains, Tensor? bias, Tensor? addend, float epsilon, int width, int column, str parts, str joining,"
        " str form, str lowering) -> (Tensor, Tensor)"
    )

    def select(self, selection: Any) -> None:
        x, _, tally, *_ = tensors = [selection.arg_tensor(i) for i in range(5)]
        specialize(*tensors, *(selection.arg_optional_tensor(i) for i in range(5, 9)))
        selection.attr_float(9), selection.attr_int(10), selection.attr_int(11)
        parts, joining, form, _ = (selection.attr_str(i).v for i in range(12, 16))
        rows = sum(_panels(x.t, parts, form).parts)
        returns(selection, torch.float32, x.t.shape[0], rows // 2 if joining == Joining.SWIGLU else rows)
        returns(selection, torch.float32, *tally.t.shape)

    def eager_execute(self, *arguments: Any) -> tuple[Tensor, Tensor]:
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
        epsilon, width, column, parts, joining, form, lowering = (each.v for each in selection.arg_descs[9:])
        x, rules, tally, weight, constants, scales, gains, bias, addend = bound(selection, builder, 9)
        tokens, panels = token_count(selection.arg_descs[0].t), _panels(selection.arg_descs[0].t, parts, form)
        pruning = (panels, tokens, epsilon if gains else None, width, column)
        if lowering == GPU:
            prune, multiply = gpu.prune(*pruning), gpu.multiply(panels, tokens)
        else:
            prune, multiply = activations.prune(ISAS[lowering], *pruning), cpu.multiply(ISAS[lowering], panels, tokens)
        join = shared.join(kernel_kind(selection), panels, tokens, Joining(joining), bool(bias), bool(addend))
        inputs, counted = call(builder, prune, *x, *rules, *tally, *gains)
        sums = call(builder, multiply, inputs, *weight, *scales)
        builder.yield_results(*call(builder, join, *sums, *tally, *constants, *bias, *addend), counted)


sparse_linear = CustomOp.register(_SparseLinear, library=LIBRARY)
