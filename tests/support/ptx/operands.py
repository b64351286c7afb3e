"""Turns operands into functions that read or write them, for all the threads that run a basic block together.

Those threads' registers are a mapping from a name to an array. It has an element for each thread, or a single one if
all have the same value. No array is changed once it is there.
"""

import numpy as np

from tests.support.ptx import KernelError
from tests.support.ptx.syntax import TYPES, elements, literal

SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
SPECIAL += ["%laneid", "%lanemask_eq", "%lanemask_lt"]


def unsigned(size):
    return np.dtype(f"u{size}")


class Operands:
    """Knows a kernel's names, and notes those that the instruction being decoded `reads` and `writes`."""

    def __init__(self, parameters, addresses):
        self._types = dict.fromkeys(SPECIAL, TYPES["u32"]) | dict(parameters)
        self._addresses = addresses  # Of the variables.
        self.reads, self.writes = [], []

    def declare(self, type_name, *names):
        """Take a `.reg` directive. In it, `%r<9>` stands for `%r0` to `%r8`."""
        self._types |= {name.partition("<")[0]: TYPES[type_name.lstrip(".")] for name in names}

    def reader(self, text, kind):
        """Return a function from the registers to the operand's value, as `kind`. A wider register is cut short."""
        if text[0] == "{":
            return self._packer(elements(text), kind)
        if text[0] == "!":
            read = self.reader(text[1:], kind)
            return lambda registers: ~read(registers)
        if text[0] in "-0123456789" or text in self._addresses:
            value = literal(str(self._addresses.get(text, text)), kind)
            return lambda _: value
        self.reads.append(text)
        if (size := self.type_of(text).itemsize) == kind.itemsize:
            return lambda registers: registers[text].view(kind)
        wide, narrow = unsigned(size), unsigned(kind.itemsize)
        return lambda registers: registers[text].view(wide).astype(narrow).view(kind)

    def writer(self, text, kind):
        """Return a function of the registers and a value of `kind`. It is extended to fill a wider register."""
        if text[0] == "{":
            return self._unpacker(elements(text), kind)
        if text == "_":
            return lambda registers, value: None
        self.writes.append(text)
        if (size := self.type_of(text).itemsize) == kind.itemsize:
            return lambda registers, value: registers.__setitem__(text, value)
        bits, wide = kind if kind.kind == "i" else unsigned(kind.itemsize), unsigned(size)
        return lambda registers, value: registers.__setitem__(text, value.view(bits).astype(wide))

    def address(self, text):
        """Return a reader of an operand such as `[%rd1+8]`."""
        base, _, offset = text.strip("[]").replace(" ", "").partition("+")
        read, offset = self.reader(base, TYPES["s64"]), np.int64(int(offset or "0", 0))
        return (lambda registers: read(registers) + offset) if offset else read

    def type_of(self, name):
        kind = self._types.get(name, self._types.get(name.rstrip("0123456789")))
        if kind is None:
            raise KernelError(f"unknown name {name}")
        return kind

    def _packer(self, parts, kind):
        readers = [self.reader(each, unsigned(kind.itemsize // len(parts))) for each in parts]
        return lambda registers: side_by_side([read(registers) for read in readers]).view(kind)[:, 0]

    def _unpacker(self, parts, kind):
        narrow = unsigned(kind.itemsize // len(parts))
        writers = [self.writer(each, narrow) for each in parts]

        def write_parts(registers, value):
            columns = np.ascontiguousarray(value).view(narrow).reshape(-1, len(parts)).T
            for write, column in zip(writers, columns, strict=True):
                write(registers, column.copy())

        return write_parts


def side_by_side(values, count=1):
    """Return `[threads, len(values)]`, for at least `count` threads."""
    table = np.empty((max(count, *map(len, values)), len(values)), values[0].dtype)
    for index, value in enumerate(values):
        table[:, index] = value
    return table
