"""The instructions that compute a value from one thread's operands. To add one, add a line to `OPERATIONS`.

An approximate instruction, such as `ex2.approx`, gives the exact result here.
"""

import numpy as np

from tests.support.ptx.operands import side_by_side, unsigned

TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def rounded(exact, kind, mode):
    """Round f64 to a narrower float: towards zero (`rz`), minus infinity (`rm`) or plus infinity (`rp`)."""
    nearest = exact.astype(kind)
    if mode == "rz":
        return np.where(abs(nearest) > abs(exact), np.nextafter(nearest, kind.type(0)), nearest)
    is_past, limit = (nearest > exact, -np.inf) if mode == "rm" else (nearest < exact, np.inf)
    return np.where(is_past, np.nextafter(nearest, kind.type(limit)), nearest)


def flushed(value):
    """Replace subnormal floats by zero."""
    if value.dtype.kind != "f":
        return value
    return np.where(abs(value) < np.finfo(value.dtype).tiny, value * 0, value)


def saturated(value, kind):
    """Clamp to an integer type's range, or for a float type to between 0 and 1. NaN gives 0."""
    if kind.kind == "f":
        return np.fmin(np.fmax(value, 0), 1).astype(kind)
    limits = np.iinfo(kind)
    if value.dtype.kind != "f":
        own = np.iinfo(value.dtype)
        return value.clip(max(limits.min, own.min), min(limits.max, own.max)).astype(kind)
    value = np.where(np.isnan(value), 0, value.astype("f8"))
    return np.where(value >= limits.max, kind.type(limits.max), np.maximum(value, limits.min).astype(kind))


def _bits(value):
    return 8 * value.itemsize


def _widened(value):
    return value.astype(f"{value.dtype.kind}{2 * value.itemsize}")


def _shift_left(value, count):
    return value << np.minimum(count, _bits(value)).astype(value.dtype)


def _shift_right(value, count):
    return value >> np.minimum(count, _bits(value)).astype(value.dtype)


def _high_product(a, b):
    if a.itemsize < 8:
        return _widened(a) * b >> _bits(a)
    return a.astype(object) * b.astype(object) >> 64


def _divide(a, b):
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fused(a, b, c):
    """A product of f32 is exact in f64. Rounding the sum twice changes the last bit only very rarely."""
    return np.multiply(a, b, dtype="f8") + c


def _extract(value, start, length):
    start, length = start & 255, length & 255
    length = np.minimum(length, _bits(value) - np.minimum(start, _bits(value) - (value.dtype.kind == "i")))
    spare = _bits(value) - length
    return _shift_right(_shift_left(_shift_right(value, start), spare), spare)


def _insert(field, base, start, length):
    mask = _shift_left(~_shift_left(~np.zeros(1, base.dtype), length & 255), start & 255)
    return base & ~mask | _shift_left(field, start & 255) & mask


def _joined(low, high):
    return high.astype("u8") << 32 | low


def _funnel_left(low, high, count):
    return _joined(low, high) << count >> 32


def _permute(low, high, selectors):
    """Each of four nibbles picks one of eight bytes. With its top bit set, it gives that byte's sign in every bit."""
    nibbles = selectors[:, None] >> np.array([0, 4, 8, 12], "u4")
    picked = (_joined(low, high)[:, None] >> 8 * (nibbles & 7)).astype("i1")
    return np.where(nibbles & 8, picked >> 7, picked).view("u4")[:, 0]


def _dot_of_bytes(a, b, c):
    a, b = (np.ascontiguousarray(each).view(f"{each.dtype.kind}1").reshape(-1, 4) for each in (a, b))
    products = np.multiply(a, b, dtype="i4")
    return products[:, 0] + products[:, 1] + products[:, 2] + products[:, 3] + c


def _look_up(a, b, c, table):
    """Each bit of the result is the bit of `table` that the three operands' bits number."""
    result = np.zeros(1, a.dtype)
    for row in range(8):
        if table[0] >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _leading_zeros(value):
    for step in (1, 2, 4, 8, 16, 32):
        value = value | value >> step
    return _bits(value) - np.bitwise_count(value)


def _reversed_bits(value):
    bits = np.unpackbits(value.byteswap().view("u1"), bitorder="little")
    return np.packbits(bits).view(unsigned(value.itemsize))


def _halves(high, low):
    return side_by_side([low.astype("f2"), high.astype("f2")])


# An opcode, without its types and rounding, gives the types of its result and operands, and the function. A type is
# `t` for the opcode's first, `s` for its last, `w` for twice the first's width, `u` for u32, or `p` for a predicate.
OPERATIONS = {
    "mov": ("t t", lambda a: a),
    "selp": ("t ttp", lambda a, b, choice: np.where(choice, a, b)),
    "add": ("t tt", np.add),
    "sub": ("t tt", np.subtract),
    "mul": ("t tt", np.multiply),
    "mul.lo": ("t tt", np.multiply),
    "mul.hi": ("t tt", _high_product),
    "mul.wide": ("w tt", lambda a, b: _widened(a) * b),
    "mad.lo": ("t ttt", lambda a, b, c: a * b + c),
    "mad.hi": ("t ttt", lambda a, b, c: _high_product(a, b).astype(c.dtype) + c),
    "mad.wide": ("w ttw", lambda a, b, c: _widened(a) * b + c),
    "fma": ("t ttt", _fused),
    "div": ("t tt", _divide),
    "rem": ("t tt", np.fmod),
    "neg": ("t t", np.negative),
    "abs": ("t t", np.abs),
    "min": ("t tt", np.fmin),
    "max": ("t tt", np.fmax),
    "min.NaN": ("t tt", np.minimum),
    "max.NaN": ("t tt", np.maximum),
    "copysign": ("t tt", lambda sign, value: np.copysign(value, sign)),
    "rcp": ("t t", np.reciprocal),
    "sqrt": ("t t", np.sqrt),
    "rsqrt": ("t t", lambda a: 1 / np.sqrt(a.astype("f8"))),
    "ex2": ("t t", np.exp2),
    "lg2": ("t t", np.log2),
    "sin": ("t t", np.sin),
    "cos": ("t t", np.cos),
    "tanh": ("t t", np.tanh),
    "and": ("t tt", np.bitwise_and),
    "or": ("t tt", np.bitwise_or),
    "xor": ("t tt", np.bitwise_xor),
    "not": ("t t", np.invert),
    "lop3": ("t tttu", _look_up),
    "shl": ("t tu", _shift_left),
    "shr": ("t tu", _shift_right),
    "shf.l.wrap": ("t ttu", lambda low, high, count: _funnel_left(low, high, count & 31)),
    "shf.l.clamp": ("t ttu", lambda low, high, count: _funnel_left(low, high, np.minimum(count, 32))),
    "shf.r.wrap": ("t ttu", lambda low, high, count: _joined(low, high) >> (count & 31)),
    "shf.r.clamp": ("t ttu", lambda low, high, count: _joined(low, high) >> np.minimum(count, 32)),
    "bfe": ("t tuu", _extract),
    "bfi": ("t ttuu", _insert),
    "popc": ("u t", np.bitwise_count),
    "clz": ("u t", _leading_zeros),
    "brev": ("t t", _reversed_bits),
    "prmt": ("t ttt", _permute),
    "dp4a": ("u tsu", _dot_of_bytes),
    "cvt.pack": ("t ss", _halves),  # Written `cvt.rn.f16x2.f32`.
    "setp.eq": ("p tt", np.equal),
    "setp.ne": ("p tt", lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b),
    "setp.lt": ("p tt", np.less),
    "setp.le": ("p tt", np.less_equal),
    "setp.gt": ("p tt", np.greater),
    "setp.ge": ("p tt", np.greater_equal),
    # With a `u`, a comparison also holds if either side is NaN.
    "setp.equ": ("p tt", lambda a, b: ~((a < b) | (a > b))),
    "setp.neu": ("p tt", np.not_equal),
    "setp.ltu": ("p tt", lambda a, b: ~(a >= b)),
    "setp.leu": ("p tt", lambda a, b: ~(a > b)),
    "setp.gtu": ("p tt", lambda a, b: ~(a <= b)),
    "setp.geu": ("p tt", lambda a, b: ~(a < b)),
    "setp.nan": ("p tt", lambda a, b: np.isnan(a) | np.isnan(b)),
    "setp.num": ("p tt", lambda a, b: ~(np.isnan(a) | np.isnan(b))),
}


def _combined(compare, combine):
    return lambda a, b, other: combine(compare(a, b), other)


# A comparison may also be combined with a predicate, as in `setp.lt.and`.
OPERATIONS |= {
    f"{name}.{logic}": ("p ttp", _combined(compare, OPERATIONS[logic][1]))
    for name, (_, compare) in OPERATIONS.items()
    if name.startswith("setp.")
    for logic in ("and", "or", "xor")
}
