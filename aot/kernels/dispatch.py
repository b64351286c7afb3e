"""Wraps kernel code as an IREE executable, behind a function on tensors that a custom op can call."""

import hashlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from aot.kernels.vectors import BITS, Buffer, Code, Index, Loop, Value, type_of
from runtime.format.layout import GROUP

Dim = int | str  # A size, or the name of one that is known only at run time.
Unit = tuple[str, int]  # What one load gives: an element type, and lanes.


class Operand(NamedTuple):
    name: str
    element: str
    shape: tuple[Dim, ...]

    @property
    def type(self) -> str:
        return f"tensor<{''.join('?x' if isinstance(dim, str) else f'{dim}x' for dim in self.shape)}{self.element}>"

    @property
    def dims(self) -> str:
        names = [f"%{dim}" for dim in self.shape if isinstance(dim, str)]
        return f"{{{', '.join(names)}}}" if names else ""


class Function(NamedTuple):
    """MLIR text that defines `util.func @name`, with the function's arguments and results."""

    name: str
    text: str
    inputs: list[Operand]
    results: list[Operand]
    multiples: dict[str, tuple[str, int]]  # Sizes that are so many times another.


class Kernel(Code):
    """One dispatch. Declare operands in the order of the function's arguments and results, then write the body."""

    attributes = ""  # Of the MLIR function.
    column_axis = 0  # The grid's axis along which columns vary.

    def __init__(self) -> None:
        super().__init__()
        self._inputs: list[Operand] = []
        self._results: list[Operand] = []
        self._bound: dict[str, Operand] = {}  # By the name of its buffer.
        self._grid: tuple[int, Dim, int, int] = (1, 1, 1, 0)
        self._multiples: dict[str, tuple[str, int]] = {}

    def size(self, dim: Dim) -> Index:
        return dim if isinstance(dim, int) else Value(self, f"%{dim}", "index")

    def times(self, dim: Dim, factor: int) -> Dim:
        """Return `dim * factor`, as the size of a result that no argument has."""
        if isinstance(dim, int):
            return dim * factor
        self._multiples[f"{dim}_by_{factor}"] = dim, factor
        return f"{dim}_by_{factor}"

    def input(self, element: str, *shape: Dim, unit: Unit | None = None) -> Buffer:
        """Declare an argument. With a `unit`, the tensor's bytes are seen as an array of those."""
        return self._bind(element, shape, self._inputs, unit=unit)

    def vectors(self, rows: Dim, width: int) -> Callable[[Value], Buffer]:
        """Declare an f32 vector for each token, or with one row for all. Return what gives a token's."""
        buffer = self.input("f32", rows, width)
        return lambda token: buffer if rows == 1 else buffer.after(token * width)

    def alias(self, buffer: Buffer, unit: Unit) -> Buffer:
        """View an input once more, as an array of another unit."""
        return self._view(self._bound[buffer.name], unit)

    def output(self, element: str, *shape: Dim, unit: Unit | None = None) -> Buffer:
        return self._bind(element, shape, self._results, unit=unit)

    def in_place(self, element: str, *shape: Dim, unit: Unit | None = None) -> Buffer:
        """Declare an argument that is also a result, in the same memory."""
        return self._bind(element, shape, self._inputs, self._results, unit=unit)

    def workgroup(self, columns: int, rows: Dim, rows_each: int = 1, spare_rows: int = 0) -> tuple[Value, Value, Value]:
        """Spread the body over a grid. Return this workgroup's column, first row, and the row after its last.

        The grid has `spare_rows` more than those need.
        """
        self._grid = (columns, rows, rows_each, spare_rows)
        axes = (self.column_axis, 1 - self.column_axis)
        column, row = (self.emit(f"stream.dispatch.workgroup.id[{axis}] : index", "index") for axis in axes)
        first = self.index(0) if rows == 1 else row * rows_each
        return column, first, (first + rows_each).min(self.size(rows))

    def workgroup_per_row(self, rows: Dim) -> Value:
        return self.workgroup(1, rows)[1]

    def lanes_for(self, *sizes: int) -> int:
        """Return the lanes that an elementwise loop over any of these sizes takes at a time, or 0 for scalars."""
        return math.gcd(GROUP, *sizes)

    def reduce(self, x: Buffer, width: int, add: Callable[[Value, Value], Value]) -> Value:
        """Sum a term of each of `width` floats, with the whole workgroup. `add(value, partial_sum)` adds one."""
        lanes = self.lanes_for(width)
        with self.loop(0, width, lanes, [self.constant(0, "f32", lanes)]) as each:
            each.carried = [add(x.load(each.index, lanes), each.carried[0])]
        return each.carried[0].sum()

    def bits_on_top(self, halves: Value) -> Value:
        """Return each f16 lane's bits as the high half of an i32 lane. The low half may hold anything."""
        # IREE 3.14 crashes if it has to widen what `view` gives here.
        text = f"llvm.bitcast {halves.name} : {halves.type} to {type_of('i16', halves.lanes)}"
        return self.emit(text, "i16", halves.lanes).to("i32") << 16

    def spread(self, count: Index) -> AbstractContextManager[Loop]:
        """Loop with the rounds dealt out to the workgroup's threads. On a CPU it has only one."""
        return self.loop(0, count)

    def _bind(self, element: str, shape: tuple[Dim, ...], *roles: list[Operand], unit: Unit | None = None) -> Buffer:
        operand = Operand(self.fresh(element).name, element, shape)
        for role in roles:
            role.append(operand)
        buffer = self._view(operand, unit or (element, 0))
        self._bound[buffer.name] = operand
        return buffer

    def _view(self, operand: Operand, unit: Unit) -> Buffer:
        element, lanes = unit
        length = math.prod(self.size(dim) for dim in operand.shape)
        loaded, stored = BITS[element] * (lanes or 1), BITS[operand.element]
        if loaded != stored:
            length = length // (loaded // stored) if loaded > stored else length * (stored // loaded)
        memref = f"memref<{length if isinstance(length, int) else '?'}x{type_of(element, lanes)}>"
        dims = "" if isinstance(length, int) else f"{{{length.name}}}"
        text = f"stream.binding.subspan {operand.name}[{self.index(0).name}] : !stream.binding -> {memref}{dims}"
        return Buffer(self, self.emit(text, element).name, element, memref, lanes)

    def finish(self, stem: str) -> Function:
        """Return the finished kernel. `ingot bench --profile` shows its `stem`."""
        inputs, results = self._inputs, self._results
        columns, rows, rows_each, spare = self._grid
        sizes = {
            dim: f"%{dim} = tensor.dim {operand.name}, %axis{axis} : {operand.type}"
            for operand in inputs
            for axis, dim in enumerate(operand.shape)
            if isinstance(dim, str)
        }
        for name, (dim, factor) in self._multiples.items():
            sizes[name] = f"%{name} = affine.apply affine_map<()[size] -> (size * {factor})>()[%{dim}]"
        parameters = [f"{each.name}: !stream.binding" for each in inputs] + [f"%{dim}: index" for dim in sizes]
        parameters += [f"{each.name}: !stream.binding" for each in results if each not in inputs]
        arguments = ", ".join([each.name for each in inputs] + [f"%{dim}" for dim in sizes])
        argument_types = ", ".join([each.type + each.dims for each in inputs] + ["index"] * len(sizes))
        tied_types = ", ".join((each.name if each in inputs else each.type) + each.dims for each in results)
        names = ", ".join(f"%result{i}" for i in range(len(results)))
        types = ", ".join(each.type for each in results)
        axes = [f"%axis{axis} = arith.constant {axis} : index" for axis in range(max(len(x.shape) for x in inputs))]
        fixed_rows = f"%rows = arith.constant {rows} : index" if isinstance(rows, int) else ""
        body = "\n".join(self.lines)
        prelude = "\n".join([*axes, *sizes.values(), fixed_rows])
        text = f"""
stream.executable private @NAME_executable {{
  stream.executable.export public @NAME_kernel workgroups(%rows: index) -> (index, index, index) {{
    %count{self.column_axis} = arith.constant {columns} : index
    %count{1 - self.column_axis} = affine.apply affine_map<()[rows] -> (rows ceildiv {rows_each} + {spare})>()[%rows]
    %count2 = arith.constant 1 : index
    stream.return %count0, %count1, %count2 : index, index, index
  }}
  builtin.module {{
    func.func @NAME_kernel({", ".join(parameters)}) {self.attributes} {{
{body}
      return
    }}
  }}
}}
util.func private @NAME({", ".join(f"{each.name}: {each.type}" for each in inputs)}) -> ({types}) {{
{prelude}
  {names} = flow.dispatch @NAME_executable::@NAME_kernel[%{"rows" if fixed_rows else rows}]({arguments})
      : ({argument_types}) -> ({tied_types})
  util.return {names} : {types}
}}"""
        name = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"  # Symbols must be unique across executables.
        module = "module {\n" + text.replace("@NAME", f"@{name}") + "\n}"
        return Function(name, module, inputs, results, self._multiples)
