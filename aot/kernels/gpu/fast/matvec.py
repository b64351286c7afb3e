"""The matmul for one token or a few, on packed int8 dots. Reading the weights takes most of its time.

As in the portable kernel, a workgroup makes a row block, and its threads divide the inputs. A thread takes 4 rows by a
whole group at a time, and has the next group's loads under way while it multiplies.
"""

from functools import cache

from aot.kernels.dispatch import Function
from aot.kernels.gpu.fast.activations import FLOAT_QUADS, WIDE_THREADS, NormSettings, round_row
from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.fast.weights import Decoder, zero_term
from aot.kernels.gpu.matmul import GpuMatmul, tile_size
from aot.kernels.gpu.workgroup import PIECES, QUAD, QUADS, THREADS
from aot.kernels.matmul import MatmulSpec
from aot.kernels.vectors import Value, vector_of
from aot.quant.formats import WORDS
from runtime.format.layout import GROUP

_MAX_SHARED_GROUPS = 640  # 25 KB with their qparams, which leaves room for the sums and a table in 32 KB.
_FEW_ROW_BLOCKS = 512  # With no more than these, a large GPU needs wider workgroups to have enough loads under way.


def rounds_its_input(spec: MatmulSpec) -> bool:
    """Whether each workgroup rounds the token's row into shared memory, which saves the dispatch of `quantize`."""
    return tile_size(spec) == 1 and spec.groups <= _MAX_SHARED_GROUPS


@cache
def matvec(isa: GpuIsa, spec: MatmulSpec, norm: NormSettings | None = None) -> Function:
    """`(activations, the operands that `MatmulSpec` lists) -> y`.

    If it rounds its input, the activations are `x, any norm weight`. Else they are `words, qparams`, after `x` if there
    is a delta.
    """
    is_wide = tile_size(spec) == 1 and spec.row_blocks <= _FEW_ROW_BLOCKS and spec.groups * QUADS >= WIDE_THREADS
    return _Matvec(SubgroupKernel(isa, WIDE_THREADS if is_wide else THREADS), spec, norm).finish()


class _Matvec(GpuMatmul):
    kernel: SubgroupKernel

    def __init__(self, kernel: SubgroupKernel, spec: MatmulSpec, norm: NormSettings | None) -> None:
        self._norm, self._rounds = norm, rounds_its_input(spec)
        super().__init__(kernel, spec)

    def declare_activations(self) -> None:
        kernel, tokens, groups = self.kernel, self.spec.tokens, self.spec.groups
        if self._rounds or self.spec.delta:
            super().declare_activations()
        if self._rounds:
            self._norm_weight = kernel.input("f32", groups * GROUP, unit=FLOAT_QUADS) if self._norm else None
            self._words = kernel.shared("i32", groups * PIECES, 2)
            self._qparams = kernel.shared("f32", groups * self.fmt.num_qparams)
            self._squares = kernel.shared("f32", kernel.partials) if self._norm else None
        else:
            self._words = kernel.input("i32", tokens, groups * WORDS, unit=("i32", QUAD))
            self._qparams = kernel.input("f32", tokens, groups * self.fmt.num_qparams)

    def multiply(self) -> list[Value]:
        kernel, groups, count = self.kernel, self.spec.groups, len(self.tile)
        first, decoder = kernel.thread // QUADS, Decoder(kernel, self.fmt)
        stored = self._load(decoder, first)  # These arrive while the input is rounded.
        if self._rounds:
            x = self.x.after(self.first * (groups * GROUP // QUAD))
            squares = round_row(kernel, self.fmt, groups, x, self._norm_weight, self._words, self._qparams)
            if self._squares:
                kernel.share_sum(self._squares, squares)
        kernel.barrier()
        with kernel.loop(first, groups, kernel.slices, self.zeros + stored) as group:
            sums, stored = group.carried[:count], group.carried[count:]
            ahead = self._load(decoder, group.index + kernel.slices)
            group.carried = self._add_group(decoder, stored, group.index, sums) + ahead
        return group.carried[:count]

    def product(self, token: Value, row: Value) -> Value:
        """RMSNorm's factor is the same for a whole row, so it can wait until here."""
        value = super().product(token, row)
        if not (self._norm and self._squares):
            return value
        return value * self._squares.total(0, self.kernel.partials).inverse_rms(self._norm[1], self._norm[0])

    def _load(self, decoder: Decoder, group: Value) -> list[Value]:
        """Return four rows' stored vectors and then their qparams. A group past the end stands for the last."""
        assert self.scales
        fmt, quad = self.fmt, self.kernel.thread % QUADS
        block = self.row_block * self.spec.groups + group.min(self.spec.groups - 1)
        weight = self.weight.after(block * (fmt.bits * QUADS) + quad)
        scales = self.scales.after(block // fmt.groups_per_scale * (fmt.num_qparams * QUADS) + quad)
        vectors = [weight.load(each * QUADS) for each in decoder.vectors]
        return vectors + [scales.load(i * QUADS) for i in range(fmt.num_qparams)]

    def _add_group(self, decoder: Decoder, stored: list[Value], group: Value, sums: list[Value]) -> list[Value]:
        isa, fmt, lanes = self.kernel.isa, self.fmt, self._words.lanes
        vectors, qparams = stored[: -fmt.num_qparams], [each.to("f32") for each in stored[-fmt.num_qparams :]]
        rows = [decoder.levels([each.lane(row) for each in vectors]) for row in range(QUAD)]
        zero, results = self.kernel.constant(0, "i32"), []
        for token, before in zip(self.tile, sums, strict=True):
            at = group if self._rounds else token * self.spec.groups + group
            words = [
                each for i in range(WORDS // lanes) for each in self._words.load(at * (WORDS // lanes) + i).scalars()
            ]
            dots = [isa.dot_all(row, words, zero) for row in rows]
            scale, *input_sum = (self._qparams.load(at * fmt.num_qparams + i) for i in range(fmt.num_qparams))
            result = vector_of(dots).to("f32").fma(qparams[0] * scale, before)
            results.append(zero_term(qparams, fmt).fma(input_sum[0], result) if fmt.zero else result)
        return results
