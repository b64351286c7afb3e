"""Turns a statement into a function that runs it, given the threads that run it together."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tests.support.ptx import KernelError
from tests.support.ptx.arithmetic import OPERATIONS, TO_INTEGER, flushed, rounded, saturated
from tests.support.ptx.memory import WINDOWS
from tests.support.ptx.operands import side_by_side
from tests.support.ptx.syntax import TYPES, elements

WARP = 32
_DIRECTED = {"rz", "rm", "rp"}
_ROUNDING = {"rn", "approx", "full", "ftz", "sat", *_DIRECTED, *TO_INTEGER}
_CACHING = {"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile"}  # None changes a value.
_VECTORS = {"v2", "v4"}
_SPACES = {"global": "global", "const": "global", "shared": "shared", "local": "local"}


class Opcode(NamedTuple):
    """Such as `mul.wide.s32` or `fma.rn.f32`, in its parts."""

    name: str
    types: list[str]
    rounding: set[str]
    modifiers: list[str]  # All the rest.

    @property
    def key(self):
        return ".".join([self.name, *self.modifiers])


@cache
def split(opcode):
    name, *parts = opcode.split(".")
    modifiers = [each for each in parts if each not in TYPES and each not in _ROUNDING]
    return Opcode(name, [each for each in parts if each in TYPES], _ROUNDING.intersection(parts), modifiers)


def decode(statement, operands):
    opcode = split(statement.opcode)
    return _DECODERS.get(opcode.name, _arithmetic)(opcode, operands, *statement.operands)


def _require(is_known):
    if not is_known:
        raise KernelError("unknown instruction")


def _arithmetic(opcode, operands, output, *inputs):
    _require(opcode.key in OPERATIONS and opcode.types and "|" not in output)
    signature, function = OPERATIONS[opcode.key]
    _require(len(signature) == 2 + len(inputs))
    names = {"t": opcode.types[0], "s": opcode.types[-1], "u": "u32", "p": "pred"}
    if "w" in signature:
        names["w"] = f"{names['t'][0]}{2 * int(names['t'][1:])}"
    readers = [_reader(operands, text, names[letter]) for text, letter in zip(inputs, signature[2:], strict=True)]
    result = names[signature[0]]
    kind, write = TYPES["f16" if result == "f16x2" else result], operands.writer(output, TYPES[result])
    if opcode.rounding - {"rn", "approx", "full"}:
        _require(kind.kind in "fb")
        function = _with_rounding(function, opcode.rounding, kind)

    def run(threads):
        value = function(*[read(threads) for read in readers]).astype(kind, copy=False)
        write(threads, value.view("u4")[:, 0] if result == "f16x2" else value)

    return run


def _reader(operands, text, type_name):
    read = operands.reader(text, TYPES[type_name])
    if type_name == "f16x2":
        return lambda threads: np.ascontiguousarray(read(threads)).view("f2").reshape(-1, 2)
    return read


def _with_rounding(function, rounding, kind):
    direction = next(iter(rounding & _DIRECTED), None)
    _require(not (direction and kind == np.float64))

    def compute(*values):
        values = map(flushed, values) if "ftz" in rounding else values
        if direction:
            result = rounded(function(*(each.astype("f8") for each in values)), kind, direction)
        else:
            result = function(*values).astype(kind)
        result = saturated(result, kind) if "sat" in rounding else result
        return flushed(result) if "ftz" in rounding else result

    return compute


def _convert(opcode, operands, output, *inputs):
    _require(len(opcode.types) == 2 and not opcode.modifiers)
    if opcode.types[0] == "f16x2":
        _require(opcode.rounding == {"rn"})
        return _arithmetic(opcode._replace(modifiers=["pack"]), operands, output, *inputs)
    (target, source), rounding = (TYPES[each] for each in opcode.types), opcode.rounding
    steps = [flushed] if "ftz" in rounding and source == np.float32 else []
    steps += [TO_INTEGER[each] for each in rounding if each in TO_INTEGER]
    steps += [lambda value, mode=each: rounded(value.astype("f8"), target, mode) for each in rounding & _DIRECTED]
    if "sat" in rounding or (source.kind == "f" and target.kind != "f"):
        steps.append(partial(saturated, kind=target))
    read, write = operands.reader(inputs[0], source), operands.writer(output, target)

    def run(threads):
        value = read(threads)
        for step in steps:
            value = step(value)
        write(threads, value.astype(target, copy=False))

    return run


def _convert_address(opcode, operands, output, address):
    """Between an offset in one kind of memory and a generic address, whose top bits tell the kind."""
    _require(opcode.modifiers[-1] in _SPACES)
    shift = np.int64(WINDOWS[_SPACES[opcode.modifiers[-1]]] * (-1 if "to" in opcode.modifiers else 1))
    read, write = operands.reader(address, TYPES["s64"]), operands.writer(output, TYPES["s64"])
    return lambda threads: write(threads, read(threads) + shift)


def _space(opcode):
    _require(len(opcode.types) == 1 and {*opcode.modifiers} <= {*_SPACES, *_CACHING, *_VECTORS})
    return next((_SPACES[each] for each in opcode.modifiers if each in _SPACES), "generic")


def access_size(statement):
    """Return the bytes that a statement moves for each thread, if it may touch shared memory. Else None."""
    opcode = split(statement.opcode)
    if opcode.name not in ("ld", "st") or {*opcode.modifiers} & {"param", "global", "const", "local"}:
        return None
    return TYPES[opcode.types[0]].itemsize * len(elements(statement.operands[opcode.name == "st"]))


def _load(opcode, operands, outputs, address):
    if opcode.modifiers[:1] == ["param"]:  # Parameters are kept as registers are.
        return _arithmetic(opcode._replace(name="mov", modifiers=[]), operands, outputs, address.strip("[]"))
    space, kind = _space(opcode), TYPES[opcode.types[0]]
    locate, writers = operands.address(address), [operands.writer(each, kind) for each in elements(outputs)]
    size = kind.itemsize * len(writers)

    def run(threads):
        values = threads.memories[space].load(threads, locate(threads), size).view(kind).reshape(-1, len(writers))
        for write, column in zip(writers, np.ascontiguousarray(values.T), strict=True):
            write(threads, column)

    return run


def _store(opcode, operands, address, inputs):
    space, kind = _space(opcode), TYPES[opcode.types[0]]
    locate, readers = operands.address(address), [operands.reader(each, kind) for each in elements(inputs)]
    whole = np.dtype(f"V{kind.itemsize * len(readers)}")

    def run(threads):
        values = side_by_side([read(threads) for read in readers], threads.count).view(whole)[:, 0]
        threads.memories[space].store(threads, threads.each(locate(threads)), values)

    return run


def _barrier(opcode, operands, *inputs):
    """The threads have already waited for each other, at the start of this basic block."""
    _require(opcode.key in ("bar.sync", "barrier.sync", "barrier.sync.aligned") and inputs == ("0",))
    return lambda threads: threads.memories["shared"].synchronize(threads)


# The lane that a shuffle reads, from a thread's own, the instruction's operand, and the mask of a segment's lanes.
_SHUFFLES = {
    "shfl.sync.bfly": lambda lane, operand, segment: lane ^ operand,
    "shfl.sync.down": lambda lane, operand, segment: lane + operand,
    "shfl.sync.up": lambda lane, operand, segment: lane - operand,
    "shfl.sync.idx": lambda lane, operand, segment: lane & segment | operand & ~segment,
}


def _shuffle(opcode, operands, outputs, *inputs):
    _require(opcode.key in _SHUFFLES)
    output, _, flag = outputs.partition("|")
    readers = [operands.reader(each, TYPES["s32"]) for each in inputs]
    write, write_flag = operands.writer(output, TYPES["s32"]), operands.writer(flag or "_", TYPES["pred"])

    def run(threads):
        value, operand, limits, members = (read(threads) for read in readers)
        if (members != -1).any():
            raise KernelError("only shuffles of a whole warp are known")
        own = np.arange(threads.count)
        lane, segment = own & WARP - 1, limits >> 8 & WARP - 1
        source = _SHUFFLES[opcode.key](lane, operand & WARP - 1, segment)
        bound = lane & segment | limits & WARP - 1 & ~segment
        is_valid = source >= bound if "up" in opcode.modifiers else source <= bound
        write(threads, threads.each(value)[np.where(is_valid, own - lane + source, own)])
        write_flag(threads, is_valid)

    return run


# The type of the elements of A and B, and that of the sums. In each, a register holds neighbours along k.
_PRODUCTS = {
    ("m16n8k32", "s32", "s8", "s8", "s32"): ("i1", "i4"),
    ("m16n8k16", "f32", "f16", "f16", "f32"): ("f2", "f4"),
}


def _matrix_product(opcode, operands, outputs, *inputs):
    """D = A B + C, in each warp. Lane 4g + t holds parts of rows g and g + 8 of A, C and D, and of column g of B.

    Of A and B it has the t-th register's worth of each half of k. Of C and D it has columns 2t and 2t + 1.
    """
    shape = "".join(opcode.modifiers[2:3])
    _require(opcode.key == f"mma.sync.aligned.{shape}.row.col" and (shape, *opcode.types) in _PRODUCTS)
    element, total = map(np.dtype, _PRODUCTS[shape, *opcode.types])
    groups = [[operands.reader(each, TYPES["b32"]) for each in elements(group)] for group in inputs]
    writers = [operands.writer(each, total) for each in elements(outputs)]

    def run(threads):
        a, b, c = (side_by_side([read(threads) for read in group], threads.count) for group in groups)
        warps = threads.count // WARP
        a = a.view(element).reshape(warps, 8, 4, 2, 2, -1)  # Warp, g, t, half of k, half of the rows, element.
        b = b.view(element).reshape(warps, 8, 4, 2, -1)  # Warp, g, t, half of k, element.
        rows = a.transpose(0, 4, 1, 3, 2, 5).reshape(warps, 16, -1)
        columns = b.transpose(0, 3, 2, 4, 1).reshape(warps, -1, 8)
        product = (rows.astype("f4") @ columns.astype("f4")).astype(total)  # Exact for 32 products of int8.
        fragments = product.reshape(warps, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
        for write, fragment, addend in zip(writers, fragments, c.view(total).T, strict=True):
            write(threads, fragment + addend)

    return run


_DECODERS = {
    "cvt": _convert,
    "cvta": _convert_address,
    "ld": _load,
    "st": _store,
    "bar": _barrier,
    "barrier": _barrier,
    "shfl": _shuffle,
    "mma": _matrix_product,
}
WAITS_FOR = {"bar": "block", "barrier": "block", "shfl": "warp", "mma": "warp"}  # Whose threads must all be there.
