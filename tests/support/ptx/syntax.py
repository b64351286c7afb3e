"""Splits PTX text into a kernel's parameters, variables and statements."""

import re
from typing import NamedTuple

import numpy as np

from tests.support.ptx import KernelError

TYPES = {
    f"{prefix}{bits}": np.dtype(f"{kind}{bits // 8}")
    for prefix, kind in zip("bus", "uui", strict=True)
    for bits in (8, 16, 32, 64)
}
TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)}
TYPES["f16x2"] = np.dtype("u4")  # As it is stored. Arithmetic takes its halves apart.

_VARIABLE = re.compile(
    r"\.(shared|local|global|const)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+([\w$]+)(\[\d*\])?\s*(?:=\s*([^;]*))?;"
)
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|(?:@(!?[%\w]+)\s+)?([\w.:]+)([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^\s,]+")


class Variable(NamedTuple):
    space: str
    name: str
    alignment: int
    contents: np.ndarray  # Its bytes at the start. Dynamic shared memory has none.


class Statement(NamedTuple):
    guard: str  # The predicate under which it runs, such as `!%p1`, or nothing.
    opcode: str  # Such as `add.s32`, or `label`, or a directive such as `.reg`.
    operands: list[str]

    def __str__(self):
        return f"{self.opcode} {', '.join(self.operands)}"


class Kernel(NamedTuple):
    parameters: list[tuple[str, np.dtype]]
    variables: list[Variable]
    statements: list[Statement]


def parse(text, name):
    text = re.sub(r"//.*|^[ \t]*\.(?:loc|file)\s.*", "", text, flags=re.MULTILINE)
    if not (header := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)[^{{]*\{{", text)):
        raise KernelError(f"The module has no kernel {name}.")
    body = text[header.end() : _closing_brace(text, header.end())]
    outside = re.sub(r"(?ms)^\{.*?^\}", "", text[: header.start()])  # Without the bodies of earlier kernels.
    parameters = [(each, TYPES[kind]) for kind, each in re.findall(r"\.param\s+\.(\w+)[^,]*\s([\w$]+)", header[1])]
    variables = [_variable(*each) for each in _VARIABLE.findall(outside + body)]
    statements = [
        Statement("", "label", [label]) if label else Statement(guard, opcode, _OPERAND.findall(operands))
        for label, guard, opcode, operands in _STATEMENT.findall(_VARIABLE.sub("", body))
    ]
    return Kernel(parameters, variables, statements)


def elements(operand):
    """Return the parts of a vector such as `{%r1, %r2}`. Any other operand is its own only part."""
    return operand.strip("{}").replace(",", " ").split()


def literal(text, kind):
    """Return a number as an array of one element. PTX writes a float as its bits, after `0f` or `0d`."""
    bits = int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)
    if kind.kind == "b":
        return np.array([bits != 0])
    return np.array([bits % 256**kind.itemsize], f"u{kind.itemsize}").view(kind)


def _closing_brace(text, start):
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise KernelError("The kernel's body has no end.")


def _variable(space, alignment, type_name, name, length, values):
    kind = TYPES[type_name]
    contents = np.zeros(int(length.strip("[]") or 0) if length else 1, kind)
    for index, value in enumerate(elements(values)):
        contents[index] = literal(value, kind)[0]
    return Variable(space, name, int(alignment or kind.itemsize), contents.view(np.uint8))
