"""The matmul for many tokens on Vulkan's cooperative matrices, in the tiles of `tiles.py`.

Vulkan does not tell which thread holds which sum, so a group's scales cannot be applied to int8 products. Instead the
weights are dequantized to f16 in shared memory, a group at a time, and the sums are f32 throughout.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import product
from operator import mul

from aot.kernels.delta_buffer import Matrix
from aot.kernels.dispatch import Function
from aot.kernels.gpu.fast.activations import WIDE_THREADS, declare_floats, in_order
from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.fast.tiles import ROW_BLOCKS, TOKENS, Tile
from aot.kernels.gpu.fast.weights import Decoder, InputLayout
from aot.kernels.gpu.workgroup import PIECES, QUAD
from aot.kernels.matmul import MatmulSpec, NormSettings, scale_rows, span_qparams, weights_of
from aot.kernels.vectors import Buffer, Value, total, vector_of
from aot.quant.formats import WORDS, Format
from runtime.format.layout import BLOCK_ROWS, GROUP

_HALF_QUADS = ("f16", QUAD)
_LENGTH = 2**14  # Of a token's row once it is scaled. No input can then overflow f16, and few are too small for it.
_STRIDE = WORDS + 2  # A row of a group in shared memory, in quads. The padding spreads rows over the banks.
_ROWS = 32  # That a subgroup takes.


@cache
def narrow(isa: GpuIsa, spec: MatmulSpec, norm: NormSettings | None) -> Function:
    """`(what `declare_floats` lists) -> f16 inputs, factors`. A token's factor undoes its scaling, and norms it."""
    kernel, tokens, width = SubgroupKernel(isa, WIDE_THREADS), spec.tokens, spec.groups * GROUP
    x, *gains = declare_floats(kernel, spec, norm)
    halves, factors = kernel.output("f16", tokens, width, unit=_HALF_QUADS), kernel.output("f32", tokens)
    token = kernel.workgroup_per_row(tokens)
    x, halves = (each.after(token * (width // QUAD)) for each in (x, halves))
    factor = _sum_of_squares(kernel, x, width, gains).apply("math.sqrt").max(1e-30) * (1 / _LENGTH)
    inverse = factor.like(1) / factor
    with kernel.spread(spec.groups * PIECES) as piece:
        places = [piece.index * 2 + half for half in (0, 1)]
        values = in_order(InputLayout.of(isa, spec), [_gained(x, gains, at) * inverse for at in places])
        for at, quad in zip(places, (values[:QUAD], values[QUAD:]), strict=True):
            halves.store(at, vector_of(quad).to("f16"))
    if norm:
        factor *= _sum_of_squares(kernel, x, width).inverse_rms(norm[1], norm[0])
    with kernel.spread(1):
        factors.store(token, factor)
    return kernel.finish("narrow")


def _gained(x: Buffer, gains: Sequence[Buffer], at: Value) -> Value:
    return reduce(mul, (each.load(at) for each in (x, *gains)))


def _sum_of_squares(kernel: SubgroupKernel, x: Buffer, width: int, gains: Sequence[Buffer] = ()) -> Value:
    """Return that of a row given in quads, after any gains. Every thread must reach it."""
    with kernel.loop(kernel.thread, width // QUAD, kernel.threads, [kernel.constant(0, "f32", QUAD)]) as each:
        values = _gained(x, gains, each.index)
        each.carried = [values.fma(values, each.carried[0])]
    return kernel.workgroup_sum(total(each.carried[0].scalars()))


@cache
def matmul(isa: GpuIsa, size: int, spec: MatmulSpec) -> Function:
    """`(f16 inputs, factors, the operands that `MatmulSpec` lists) -> y`, on square matrices of this size."""
    cooperative = _Cooperative(SubgroupKernel(isa, is_subgroup_exact=True), size, spec)
    return cooperative.tile.finish(lambda matrix, fmt: cooperative.store(cooperative.multiply(matrix, fmt)))


class _Cooperative:
    def __init__(self, kernel: SubgroupKernel, size: int, spec: MatmulSpec) -> None:
        self._kernel, self._size, self._groups = kernel, size, spec.groups
        self._x = kernel.input("f16", spec.tokens, spec.groups * GROUP, unit=_HALF_QUADS)
        self.tile = Tile(kernel, spec, rows_loaded=2, has_factors=True)
        self._inputs = kernel.shared("f16", TOKENS * _STRIDE, QUAD)
        self._weights = kernel.shared("f16", ROW_BLOCKS * BLOCK_ROWS * _STRIDE, QUAD)
        self._sums = kernel.shared("f32", kernel.partials * size * size)
        self._subgroup, across = kernel.thread // kernel.isa.subgroup, ROW_BLOCKS * BLOCK_ROWS // _ROWS
        tokens = TOKENS * across // kernel.partials
        self._tokens = [self._subgroup // across * tokens + at for at in range(0, tokens, size)]
        self._rows = [self._subgroup % across * _ROWS + at for at in range(0, _ROWS, size)]

    def multiply(self, matrix: Matrix, fmt: Format) -> list[Value]:
        """Return this subgroup's matrices of sums, `[tokens, rows]` each."""
        kernel, count = self._kernel, len(self._tokens) * len(self._rows)
        decoder, kind = Decoder(kernel, fmt, self.tile.layout, 2, kernel.thread % 2), self._type("f32", "C")
        zeros = kernel.emit(f"gpu.subgroup_mma_constant_matrix {kernel.constant(0, 'f32').name} : {kind}", kind)
        loaded = self._load(matrix, fmt, decoder, kernel.index(0))
        with kernel.loop(0, self._groups, carry=[zeros] * count + loaded) as group:
            sums = group.carried[:count]
            kernel.barrier()  # Until here, another subgroup may still need the last group.
            self._share(fmt, decoder, group.index, group.carried[count:])
            ahead = self._load(matrix, fmt, decoder, group.index + 1)
            kernel.barrier()
            for at in range(0, WORDS, self._size // QUAD):
                inputs = [self._operand(self._inputs, each * _STRIDE + at, "A") for each in self._tokens]
                weights = [self._operand(self._weights, each * _STRIDE + at, "B") for each in self._rows]
                sums = [self._add(*pair, each) for pair, each in zip(product(inputs, weights), sums, strict=True)]
            group.carried = sums + ahead
        return group.carried[:count]

    def store(self, matrices: list[Value]) -> None:
        """Pass each matrix through shared memory, so that a thread gets a run of one token's rows."""
        kernel, size = self._kernel, self._size
        run = size * size // kernel.isa.subgroup
        within = kernel.thread % kernel.isa.subgroup * run
        for (token, row), sums in zip(product(self._tokens, self._rows), matrices, strict=True):
            kernel.barrier()
            target = f"{self._sums.name}[{(self._subgroup * (size * size)).name}] leadDimension {size}"
            kernel.lines.append(f"gpu.subgroup_mma_store_matrix {sums.name}, {target} : {sums.type}, {self._sums.type}")
            kernel.barrier()
            values = [self._sums.load(kernel.thread * run + i) for i in range(run)]
            self.tile.store(token + within // size, self.tile.row_block * BLOCK_ROWS + row + within % size, values)

    def _quads(self) -> list[tuple[Value, Value]]:
        """Return this thread's quads of a group's inputs, each as a token's place and a number."""
        items = (self._kernel.thread + at for at in range(0, TOKENS * WORDS, self._kernel.threads))
        return [(each // WORDS, each % WORDS) for each in items]

    def _load(self, matrix: Matrix, fmt: Format, decoder: Decoder, group: Value) -> list[Value]:
        """Return this thread's inputs, its stored vectors for half a group of two rows, and their `scale_rows`."""
        (weight, scales), pairs, pair = matrix, BLOCK_ROWS // 2, self._kernel.thread // 2
        assert scales
        start = group.min(self._groups - 1) * WORDS
        inputs = [
            self._x.load(self.tile.token(place) * (self._groups * WORDS) + start + at) for place, at in self._quads()
        ]
        block = self.tile.block(self.tile.row_block + pair // pairs, group)
        weight = weight.after(block * (fmt.bits * pairs) + pair % pairs)
        vectors = [weight.load(each * pairs) for each in decoder.vectors]
        return inputs + vectors + [scales.load(each * pairs + pair % pairs) for each in scale_rows(fmt, block)]

    def _share(self, fmt: Format, decoder: Decoder, group: Value, loaded: list[Value]) -> None:
        thread, quads = self._kernel.thread, self._quads()
        for (place, at), value in zip(quads, loaded, strict=False):
            self._inputs.store(place * _STRIDE + at, value)
        vectors, scales = loaded[len(quads) :][: len(decoder.vectors)], loaded[len(quads) + len(decoder.vectors) :]
        qparams = span_qparams(self._kernel, fmt, scales, group, thread % fmt.spans)
        to_top = self._kernel.table(range(24, -8, -8), "i32")
        for row in (0, 1):
            numbers = [each.lane(row) for each in qparams]
            start = (thread // 2 * 2 + row) * _STRIDE + thread % 2 * (WORDS // 2)
            for i, word in enumerate(decoder.levels([each.lane(row) for each in vectors])):
                levels = (word.splat(QUAD) << to_top).apply("arith.shrsi", 24).to("f32")
                self._weights.store(start + i, weights_of(levels, numbers, fmt).to("f16"))

    def _type(self, element: str, role: str) -> str:
        return f'!gpu.mma_matrix<{self._size}x{self._size}x{element}, "{role}Op">'

    def _operand(self, shared: Buffer, start: Value, role: str) -> Value:
        """Load tokens by inputs (A), or inputs by rows (B), which are stored the other way round."""
        kind, order = self._type("f16", role), " transpose" * (role == "B")
        source = f"{shared.name}[{start.name}] leadDimension {_STRIDE}{order}"
        return self._kernel.emit(f"gpu.subgroup_mma_load_matrix {source} : {shared.type} -> {kind}", kind)

    def _add(self, a: Value, b: Value, sums: Value) -> Value:
        text = f"gpu.subgroup_mma_compute {a.name}, {b.name}, {sums.name} : {a.type}, {b.type} -> {sums.type}"
        return self._kernel.emit(text, sums.type)
