"""AMD's intrinsics written out in plain operations, so that the ROCm kernels' own code can run as a CUDA build.

The matrix instructions pass their operands through shared memory. Which lane holds what is as IREE's compiler has it
(`getSingleSubgroupLayout`). This checks how our kernels use those layouts, and nothing of a real Radeon.
"""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from aot.kernels.gpu.fast.isa import Amd
from aot.kernels.gpu.fast.lowering import GPUS, lowerings
from aot.kernels.registry import LOWERINGS
from aot.kernels.vectors import Code, total, vector_of
from aot.targets import choose_target

_intrinsic = Code.intrinsic


def _dot(a, b, addend):
    return _intrinsic(a.code, "nvvm.idp4a.s.s", "i32", 0, a, b, addend)


def _perm(high, low, selector):
    """Byte `i` of the result is byte `selector[i]` of the eight, of which the second operand has the first four."""
    picks = [selector >> 8 * i & 255 for i in range(4)]
    return total([(each.below(4).select(low, high) >> each % 4 * 8 & 255) << 8 * i for i, each in enumerate(picks)])


def _words(value):
    if value.element == "i64":
        value = value.code.emit(f"llvm.bitcast {value.name} : i64 to vector<2xi32>", "i32", 2)
    return value.scalars()


def _matrix(a, b, sums, wave, holders, row_of):
    """Lane `16 * h + i`, for each of `holders` values of h, has a part of row i of `a` and of column i of `b`."""
    kernel, a, b = a.code, _words(a), _words(b)
    if not hasattr(kernel, "operands"):
        kernel.operands = kernel.shared("i32", kernel.threads * 8)
        kernel.lines.insert(0, kernel.lines.pop())  # Before any loop.
    kernel.barrier()
    for i, word in enumerate(a + b):
        kernel.operands.store(kernel.thread * 8 + i, word)
    kernel.barrier()
    lane, shared = kernel.thread % wave, kernel.operands.after(kernel.thread // wave * wave * 8)
    with kernel.loop(0, 16 * holders, 16, sums.scalars()) as holder:
        for i in range(len(a)):
            column = shared.load((holder.index + lane % 16) * 8 + len(a) + i)
            rows = [shared.load((holder.index + row_of(lane // 16, at)) * 8 + i) for at in range(sums.lanes)]
            holder.carried = [_dot(row, column, each) for row, each in zip(rows, holder.carried, strict=True)]
    return vector_of(holder.carried)


def _wmma(_, a, __, b, sums, ___):
    if a.lanes == 4:  # RDNA 3. Both halves of the wave must hold the same, so the second one's are used.
        a, b = (vector_of([Amd(32).shuffle(word, 16) for word in each.scalars()]) for each in (a, b))
        return _matrix(a, b, sums, 32, 1, lambda half, register: half + 2 * register)
    return _matrix(a, b, sums, 32, 2, lambda half, register: half * 8 + register)


def _mfma(a, b, sums, *_):
    return _matrix(a, b, sums, 64, 4, lambda quarter, register: quarter * 4 + register)


_EMULATED = {
    "amdgcn.sdot4": lambda a, b, addend, _: _dot(a, b, addend),
    "amdgcn.perm": _perm,
    "amdgcn.exp2": lambda x: _intrinsic(x.code, "nvvm.ex2.approx.ftz", "f32", 0, x),
    "amdgcn.rcp": lambda x: x.like(1) / x,
    "amdgcn.wmma.i32.16x16x16.iu8": _wmma,
    "amdgcn.mfma.i32.16x16x16i8": _mfma,
    "amdgcn.mfma.i32.16x16x32.i8": _mfma,
}


class _EmulatedAmd(Amd):
    """A class of its own keeps its kernels apart in the generators' caches."""


@contextmanager
def target(lowering):
    """Give a CUDA target with the kernels of a ROCm lowering. Shuffles span 32 lanes, whatever the wave."""
    name = f"emulated-{lowering}"
    LOWERINGS.update(lowerings(name, _EmulatedAmd(32), GPUS[lowering][1]))
    with mock.patch.object(Code, "intrinsic", lambda _, name, __, ___, *operands: _EMULATED[name](*operands)):
        yield replace(choose_target("cuda", "sm_80")[0], lowering=name)
