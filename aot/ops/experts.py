"""The product with a bank of experts. `aot/kernels/runs.py` describes a bank's rows."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import torch
from iree.turbine.runtime.op_reg import CustomOp
from torch import Tensor

from aot.kernels.cpu import activations
from aot.kernels.cpu import matmul as cpu
from aot.kernels.cpu.isa import ISAS
from aot.kernels.gpu import matmul as gpu
from aot.ops.glue import LIBRARY, bound, call, returns, specialize, token_count
from aot.ops.linear import product, swiglu
from aot.quant.formats import FORMATS, Format
from aot.targets import GPU
from runtime.format.layout import GROUP, STRIP


def runs(starts: Tensor) -> Iterator[tuple[int, slice]]:
    """For the references: each expert that has rows, and those."""
    return ((expert, slice(*ends)) for expert, ends in enumerate(pairwise(starts.tolist())) if ends[0] < ends[1])


def _forms(names: str) -> tuple[Format, ...]:
    return tuple(FORMATS[each] for each in names.split())


def directory(forms: Sequence[Format], groups: int) -> tuple[str, Tensor]:
    """For a bank of matrices in these formats: the op's `forms` and `places`."""
    names = sorted({each.name for each in forms})
    sizes = torch.tensor([[each.block_shape[0], each.scale_rows(groups)] for each in forms], device="cpu")
    numbers = torch.tensor([[names.index(each.name)] for each in forms], device="cpu")
    return " ".join(names), torch.cat([numbers, sizes.cumsum(0) - sizes], 1).int()


class _BankLinear(CustomOp):
    """Each row of `x` times its expert's matrix. If `gated`, SwiGLU follows.

    `weight` and `scales` are flat, with one expert's after another's. `places` has, for each: the number of its format
    among `forms`, and of the experts before it, the sums of a block's vectors and of a strip's rows of scales.
    The formats must be ones that `formats.for_bank` leaves as they are.
    """

    signature = (
        "bank_linear(Tensor x, Tensor experts, Tensor starts, Tensor places, Tensor weight, Tensor? scales,"
        " int strips, int gated, str forms, str lowering) -> (Tensor)"
    )

    def select(self, selection: Any) -> None:
        specialize(*(tensors := [selection.arg_tensor(i) for i in range(4)]))
        selection.attr_str(9)
        selection.arg_tensor(4), selection.arg_optional_tensor(5)  # Of any size, so that layers share their kernels.
        strips, gated, _ = selection.attr_int(6).v, selection.attr_int(7).v, selection.attr_str(8)
        returns(selection, torch.float32, tensors[0].t.shape[0], strips * STRIP // (1 + gated))

    def eager_execute(self, *arguments: Any) -> Tensor:
        x, _, starts, places, weight, scales, strips, gated, forms, _ = arguments
        y, groups = torch.zeros(len(x), strips * STRIP), x.shape[1] // GROUP
        for expert, rows in runs(starts):
            number, vectors, scale_rows = places[expert].tolist()
            form = _forms(forms)[number]
            codes = _part(
                weight, vectors * strips * groups * math.prod(form.block_shape[1:]), strips, groups, *form.block_shape
            )
            numbers = (
                _part(scales, scale_rows * strips * STRIP, strips, form.scale_rows(groups), STRIP)
                if form.quantized
                else None
            )
            y[rows] = product(x[rows], codes, numbers, form.name)
        return swiglu(y) if gated else y

    def generate(self, selection: Any, builder: Any) -> None:
        strips, gated, names, lowering = (each.v for each in selection.arg_descs[6:])
        given, forms, (x, *others) = selection.arg_descs[0].t, _forms(names), chain(*bound(selection, builder, 6))
        rows, groups = token_count(given), given.shape[1] // GROUP
        shape = (forms, len(selection.arg_descs[3].t), rows, strips, groups, bool(gated))
        if lowering != GPU and forms[0].quantized:
            (x,) = call(builder, activations.prepare(ISAS[lowering], forms[0], rows, groups, None), x)
        function = gpu.bank_matmul(*shape) if lowering == GPU else cpu.bank_matmul(ISAS[lowering], *shape)
        experts, starts, places, *held = others
        builder.yield_results(*call(builder, function, x, *held, experts, starts, places))


def _part(flat: Tensor, start: int, *shape: int) -> Tensor:
    return flat[start : start + math.prod(shape)].view(shape)


bank_linear = CustomOp.register(_BankLinear, library=LIBRARY)
