"""What joins generated MLIR to turbine's custom ops."""

from collections.abc import Sequence
from typing import Any

import torch
from iree.compiler import ir
from iree.turbine.runtime.op_reg import KernelBuilder, KernelSelection, def_library, impl_helper

from aot.kernels.dispatch import Dim, Function

LIBRARY = def_library("ingot")

# Turbine 3.9 calls `SomeType.isinstance(x)`, which IREE removed in 3.11.
_CLASSES: list[Any] = [
    ir.IntegerType,
    ir.RankedTensorType,
    ir.IndexType,
    ir.F16Type,
    ir.F32Type,
    ir.F64Type,
    ir.OpResult,
]
for _class in _CLASSES:
    _class.isinstance = staticmethod(lambda value, kind=_class: isinstance(value, kind))


class _TextLoader(impl_helper.TemplateLoader):
    def load_template(self, kb: KernelBuilder, name: str, **_: Any) -> ir.Operation:
        return self._parse_module_asm(kb, name)


def call(builder: KernelBuilder, function: Function, *operands: ir.Value) -> Sequence[ir.Value]:
    """Call `function`, first adding it to the module if it is not there yet."""
    definition = _TextLoader().inline_template_function(builder, function.text, function.name)
    return list(impl_helper.call_function(definition, *operands))


def bound(selection: KernelSelection, builder: KernelBuilder, count: int) -> list[list[ir.Value]]:
    """The first `count` arguments, each in a list that is empty if the tensor was None."""
    given = list(builder.arg_bindings)
    return [[given.pop(0)] if hasattr(each, "t") else [] for each in selection.arg_descs[:count]]


def expert_count(starts: Any) -> int:
    """From the description of an op's `starts`, which is None outside a bank."""
    return len(starts.t) - 1 if hasattr(starts, "t") else 0


def specialize(*tensors: Any) -> None:
    """Compile for every size that the trace knows; the others stay dynamic."""
    for tensor in filter(None, tensors):
        tensor.specialize_dims(*(axis for axis, size in enumerate(tensor.t.shape) if isinstance(size, int)))


def returns(selection: KernelSelection, dtype: torch.dtype, *shape: Any) -> None:
    specialize(selection.return_new_tensor(list(shape), dtype))


def token_count(tensor: torch.Tensor, name: str = "tokens") -> Dim:
    return tensor.shape[0] if isinstance(tensor.shape[0], int) else name
