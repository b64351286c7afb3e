"""The base class that joins a torch reference and generated MLIR into one turbine custom op."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from iree.compiler import ir
from iree.turbine.runtime.op_reg import CustomOp, KernelBuilder, def_library, impl_helper
from iree.turbine.transforms.general import custom_op_expansion

from aot.kernels.dispatch import Function, Kernel
from aot.kernels.lowering import Emit, Lowering, Ref
from aot.kernels.registry import LOWERINGS

Args = SimpleNamespace  # An op's arguments, by the names in its signature.

_LIBRARY = def_library("ingot")
DTYPES = {"f32": torch.float32, "f16": torch.float16, "i32": torch.int32, "i8": torch.int8}
ELEMENTS = {dtype: name for name, dtype in DTYPES.items()}
_DECLARERS = {"Tensor": "arg_tensor", "Tensor?": "arg_optional_tensor"}
_DECLARERS |= {"int": "attr_int", "float": "attr_float", "str": "attr_str"}

# Turbine 3.9 calls `SomeType.isinstance(x)`, which IREE removed in 3.11.
for _name in ("IntegerType", "RankedTensorType", "IndexType", "F16Type", "F32Type", "F64Type", "OpResult"):
    _class = getattr(ir, _name)
    _class.isinstance = staticmethod(lambda value, kind=_class: isinstance(value, kind))


class _OneSymbolShapeEnv(custom_op_expansion.ShapeEnv):
    """Gives all dynamic axes one symbol as turbine expands our ops. A new one for each took a fifth of a trace."""

    create_unbacked_symint = cache(custom_op_expansion.ShapeEnv.create_unbacked_symint)


custom_op_expansion.ShapeEnv = _OneSymbolShapeEnv  # An op may ask whether an axis is dynamic, but not compare two.


class Op(CustomOp):
    """A custom op whose `signature` has its tensors, then its constants. A last argument, `str lowering`, is added.

    `reference` computes it in torch. Its kernels declare the results' shapes, and which axes are dynamic.
    """

    signature: str
    _kinds: dict[str, str]  # Each argument's type, by name.

    @abstractmethod
    def reference(self, args: Args) -> Any: ...

    @abstractmethod
    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> Sequence[Ref]:
        """Emit the dispatches that compute the results. Here each tensor in `args` is a `Ref`."""

    @classmethod
    def define(cls) -> Any:
        """Register the op with torch, and return the function that calls it."""
        cls.signature = cls.signature.replace(") ->", ", str lowering) ->")
        cls._kinds = {name: kind for kind, name in re.findall(r"([\w?]+) (\w+)[,)]", cls.signature)}
        return CustomOp.register(cls, library=_LIBRARY)

    def select(self, selection: Any) -> None:
        """Declare the arguments and results to turbine, by lowering the op without dispatching anything."""
        declared = [getattr(selection, _DECLARERS[kind])(index) for index, kind in enumerate(self._kinds.values())]
        for result in self._lower(selection, filter(None, declared), _specialize):
            selection.return_new_tensor(list(result.shape), result.dtype)

    def eager_execute(self, *values: Any) -> Any:
        return self.reference(self._named(values))

    def generate(self, selection: Any, builder: Any) -> None:
        results = self._lower(selection, iter(builder.arg_bindings), partial(_dispatch, builder))
        builder.yield_results(*(each.value for each in results))

    def _lower(self, selection: Any, handles: Iterator[object], emit: Emit) -> Sequence[Ref]:
        def value(argument: Any) -> Any:
            if not hasattr(argument, "t"):
                return getattr(argument, "v", None)
            return Ref(next(handles), argument.t.dtype, tuple(argument.t.shape))

        args = self._named([value(each) for each in selection.arg_descs])
        return self.lower(args, LOWERINGS[args.lowering], emit)

    def _named(self, values: Sequence[Any]) -> Args:
        return Args(**dict(zip(self._kinds, values, strict=True)))


class PortableOp(Op):
    """An op of one small kernel, whose source all targets share and which takes the op's tensors in order."""

    @abstractmethod
    def write(self, args: Args, kernel: Kernel) -> Function: ...

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        tensors = [each for each in vars(args).values() if isinstance(each, Ref)]
        return emit(self.write(args, lowering.new_kernel()), *tensors)


class _TextLoader(impl_helper.TemplateLoader):
    def load_template(self, kb: KernelBuilder, name: str, **_: Any) -> ir.Operation:
        return self._parse_module_asm(kb, name)


def _infer_results(kernel: Function, *operands: Ref | None) -> list[Ref]:
    sizes: dict[str, Any] = {}
    for declared, given in zip(kernel.inputs, filter(None, operands), strict=True):
        sizes |= {dim: size for dim, size in zip(declared.shape, given.shape, strict=True) if isinstance(dim, str)}
    sizes |= {name: sizes[dim] * factor for name, (dim, factor) in kernel.multiples.items()}
    shapes = [tuple(dim if isinstance(dim, int) else sizes[dim] for dim in each.shape) for each in kernel.results]
    return [Ref(None, DTYPES[each.element], shape) for each, shape in zip(kernel.results, shapes, strict=True)]


def _specialize(kernel: Function, *operands: Ref | None) -> list[Ref]:
    for declared, given in zip(kernel.inputs, filter(None, operands), strict=True):
        if given.value:  # It is one of the op's arguments.
            given.value.specialize_dims(*(axis for axis, dim in enumerate(declared.shape) if isinstance(dim, int)))
    return _infer_results(kernel, *operands)


def _dispatch(builder: KernelBuilder, kernel: Function, *operands: Ref | None) -> list[Ref]:
    definition = _TextLoader().inline_template_function(builder, kernel.text, kernel.name)  # Adds it only once.
    values = impl_helper.call_function(definition, *(each.value for each in operands if each))
    return [ref._replace(value=value) for ref, value in zip(_infer_results(kernel, *operands), values, strict=True)]
