"""The matmul for one token or a few, on packed int8 dots. Reading the weights takes most of its time.

As in the portable kernel, a workgroup makes a row block, and its threads divide the inputs. A thread takes 4 rows by a
whole group at a time, and has the next group's loads under way while it multiplies. A token's arithmetic is the same
alone and among a few, so speculation changes no bit of it.
"""

from functools import cache

from aot.kernels.dispatch import Function
from aot.kernels.gpu.fast.activations import WIDE_THREADS, declare_floats, round_row
from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.fast.weights import EACH_BYTE, Decoder, InputLayout, bit_words, span_sum, zero_term
from aot.kernels.gpu.matmul import GpuMatmul, tile_size
from aot.kernels.gpu.workgroup import PIECES, QUAD, QUADS, THREADS
from aot.kernels.matmul import MatmulSpec, NormSettings, scale_rows, span_qparams
from aot.kernels.vectors import Buffer, Value, vector_of
from aot.quant.formats import WORDS
from runtime.format.layout import GROUP

_MAX_SHARED_GROUPS = 600  # 26 KB with their qparams, which leaves room for the sums and a table in 32 KB.
_FEW_ROW_BLOCKS = 512  # With no more than these, a large GPU needs wider workgroups to have enough loads under way.


def rounds_its_input(spec: MatmulSpec) -> bool:
    """Whether each workgroup rounds the token's row into shared memory, which saves the dispatch of `quantize`."""
    return tile_size(spec) == 1 and spec.groups <= _MAX_SHARED_GROUPS


def matvec_threads(isa: GpuIsa, spec: MatmulSpec) -> int:
    """Return a workgroup's size. It orders the sums, so one token and a few have the same, here and in `quantize`."""
    is_long = spec.row_blocks <= _FEW_ROW_BLOCKS and spec.groups * QUADS >= WIDE_THREADS
    return WIDE_THREADS if is_long and isa.subgroup > QUADS else THREADS  # Unshuffled, the sums would not fit.


@cache
def matvec(isa: GpuIsa, spec: MatmulSpec, norm: NormSettings | None = None) -> Function:
    """`(activations, the operands that `MatmulSpec` lists) -> y`.

    If it rounds its input, the activations are what `declare_floats` lists. Else they are what `quantize` gives.
    """
    return _Matvec(SubgroupKernel(isa, matvec_threads(isa, spec)), spec, norm).finish()


class _Matvec(GpuMatmul):
    kernel: SubgroupKernel

    def __init__(self, kernel: SubgroupKernel, spec: MatmulSpec, norm: NormSettings | None) -> None:
        self._norm, self._rounds, self._layout = norm, rounds_its_input(spec), InputLayout.of(kernel.isa, spec)
        super().__init__(kernel, spec)

    def declare_activations(self) -> None:
        kernel, tokens, groups = self.kernel, self.spec.tokens, self.spec.groups
        if self._rounds:
            self.x, *self._gains = declare_floats(kernel, self.spec, self._norm)
            self._words = kernel.shared("i32", groups * PIECES, 2)
            self._qparams = kernel.shared("f32", groups * self._layout.num_qparams)
            self._squares = kernel.shared("f32", kernel.partials)
        else:
            self._words = kernel.input("i32", tokens, groups * WORDS, unit=("i32", QUAD))
            self._qparams = kernel.input("f32", tokens, groups * self._layout.num_qparams)
            if self._norm:
                self._factors = kernel.input("f32", tokens)

    def multiply(self) -> list[Value]:
        kernel, groups, count = self.kernel, self.spec.groups, len(self.tile)
        first, decoder = kernel.thread // QUADS, Decoder(kernel, self.fmt, self._layout)
        stored = self._load(decoder, first)  # These arrive while the input is rounded.
        self._round()
        with kernel.loop(first, groups, kernel.slices, self.zeros + stored) as group:
            sums, stored = group.carried[:count], group.carried[count:]
            ahead = self._load(decoder, group.index + kernel.slices)
            group.carried = self._add_group(decoder, stored, group.index, sums) + ahead
        return group.carried[:count]

    def skip_base(self) -> list[Value]:
        self._round()
        return self.zeros

    def sum_signed(self, token: Value, signs: Buffer, has_signs: Value) -> Value:
        """A signed sum is twice that of the inputs whose bit is 1, less that of them all."""
        kernel, isa, zero = self.kernel, self.kernel.isa, self.kernel.constant(0, "i32")
        with kernel.loop(kernel.thread // QUADS, has_signs * self.spec.groups, kernel.slices, self.zeros[:1]) as group:
            stored = [signs.load((group.index * PIECES + piece) * QUADS) for piece in range(PIECES)]
            words, (scale, *_) = self._inputs(token, group.index)
            rows = [
                [word for each in stored for word in bit_words(self._layout, each >> 8 * row)] for row in range(QUAD)
            ]
            whole = isa.dot_all([zero.like(EACH_BYTE)] * WORDS, words, zero)
            sums = vector_of([isa.dot_all(row, words, zero) * 2 - whole for row in rows])
            group.carried = [sums.to("f32").fma(scale, group.carried[0])]
        return group.carried[0]

    def product(self, token: Value, row: Value) -> Value:
        value = super().product(token, row)
        if not self._norm:
            return value
        if not self._rounds:
            return value * self._factors.load(self.first + token)
        return value * self._squares.total(0, self.kernel.partials).inverse_rms(self._norm[1], self._norm[0])

    def _load(self, decoder: Decoder, group: Value) -> list[Value]:
        """Return four rows' stored vectors and then their `scale_rows`. A group past the end stands for the last."""
        assert self.scales
        fmt, quad = self.fmt, self.kernel.thread % QUADS
        block = (self.row_block - self.start) * self.spec.groups + group.min(self.spec.groups - 1)
        weight = self.weight.after(block * (fmt.bits * QUADS) + quad)
        vectors = [weight.load(each * QUADS) for each in decoder.vectors]
        return vectors + [self.scales.load(each * QUADS + quad) for each in scale_rows(fmt, block)]

    def _round(self) -> None:
        """Ready the activations, and any table. Every thread must reach it."""
        kernel, groups = self.kernel, self.spec.groups
        if self._rounds:
            x = self.x.after(self.first * (groups * GROUP // QUAD))
            squares = round_row(kernel, self._layout, groups, x, self._gains, self._words, self._qparams)
            if self._norm:
                kernel.share_sum(self._squares, squares)
        kernel.barrier()

    def _inputs(self, token: Value, group: Value) -> tuple[list[Value], list[Value]]:
        """Return the words and the qparams of a group of a token's rounded inputs."""
        at, loads = group if self._rounds else token * self.spec.groups + group, WORDS // self._words.lanes
        words = [each for i in range(loads) for each in self._words.load(at * loads + i).scalars()]
        count = self._layout.num_qparams
        return words, [self._qparams.load(at * count + i) for i in range(count)]

    def _add_group(self, decoder: Decoder, stored: list[Value], group: Value, sums: list[Value]) -> list[Value]:
        isa, fmt, size = self.kernel.isa, self.fmt, WORDS // self.fmt.spans
        vectors, scales = stored[: len(decoder.vectors)], stored[len(decoder.vectors) :]
        spans = [span_qparams(self.kernel, fmt, scales, group, span) for span in range(fmt.spans)]
        rows = [decoder.levels([each.lane(row) for each in vectors]) for row in range(QUAD)]
        zero, results = self.kernel.constant(0, "i32"), []
        for token, before in zip(self.tile, sums, strict=True):
            words, (scale, *input_sums) = self._inputs(token, group)
            result = before
            for span, qparams in enumerate(spans):
                own = slice(span * size, (span + 1) * size)
                dots = vector_of([isa.dot_all(row[own], words[own], zero) for row in rows])
                result = dots.to("f32").fma(qparams[0] * scale, result)
                result = zero_term(qparams, fmt).fma(span_sum(input_sums, fmt, span), result) if fmt.zero else result
            results.append(result)
        return results
