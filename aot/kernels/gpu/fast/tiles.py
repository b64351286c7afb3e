"""The matmul for many tokens. A workgroup makes a tile of 128 rows by 64 tokens, on a `MatrixUnit`.

Each thread decodes its weights straight into registers. The activations serve every row, so they pass through shared
memory, a few groups at a time. While one such stage is multiplied, the loads of the next are under way.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from aot.kernels.delta_buffer import Matrix
from aot.kernels.dispatch import Function
from aot.kernels.gpu.fast.isa import GpuIsa, SubgroupKernel
from aot.kernels.gpu.fast.matrix_units import MatrixUnit
from aot.kernels.gpu.fast.weights import Decoder, InputLayout, span_sum, zero_term
from aot.kernels.gpu.workgroup import QUAD
from aot.kernels.matmul import MatmulSpec, activate, scale_rows, span_qparams
from aot.kernels.tiling import RowTiling
from aot.kernels.vectors import ROUNDER, ROUNDER_BITS, Buffer, Value
from aot.quant.formats import WORDS, Format
from runtime.format.layout import BLOCK_ROWS

ROW_BLOCKS, TOKENS = 8, 64


@cache
def matmul(isa: GpuIsa, unit: MatrixUnit, spec: MatmulSpec, has_norm: bool = False) -> Function:
    """`(what `quantize` gives, the operands that `MatmulSpec` lists) -> y`. It takes no delta or tenant's head."""
    kernel, lanes = SubgroupKernel(isa, unit.threads), min(QUAD, WORDS // unit.shares)
    words = kernel.input("i32", spec.tokens, spec.groups * WORDS, unit=("i32", lanes))
    qparams = kernel.input("f32", spec.tokens, spec.groups * InputLayout.of(isa, spec).num_qparams)
    tile = Tile(kernel, spec, unit.rows_loaded, has_norm)
    staged = _StagedActivations(tile, unit, words, qparams)
    return tile.finish(lambda matrix, fmt: _Product(tile, unit, staged, matrix, fmt).store())


class Tile:
    """Declares any factor for each token and a matmul's further operands, and gives a workgroup its tile.

    No tile crosses from one part to the next. Weights are loaded for `rows_loaded` rows at a time, and scales for two.
    """

    def __init__(self, kernel: SubgroupKernel, spec: MatmulSpec, rows_loaded: int, has_factors: bool) -> None:
        self.kernel, self.spec, self._rows_loaded = kernel, spec, rows_loaded
        self.layout, self._part = InputLayout.of(kernel.isa, spec), spec.parts[0]
        self._factors = kernel.input("f32", spec.tokens) if has_factors else None
        weight, scales = spec.declare_matrix(kernel, 2)
        self._matrix = (weight if rows_loaded == 2 else kernel.alias(weight, ("i32", 0))), scales
        self._bias, self._residual, self._y = spec.declare_epilogue(kernel)
        self._tiling = RowTiling(kernel, spec.tokens, spec.experts)
        self._columns = list(accumulate((-((each.start - each.end) // ROW_BLOCKS) for each in spec.parts), initial=0))
        self._column, self.first, self.last = self._tiling.workgroup(self._columns[-1], TOKENS)
        self._bias = self._bias and self._tiling.expert_slice(self._bias, spec.row_blocks * BLOCK_ROWS)
        self.row_block = self._column * ROW_BLOCKS  # It counts from the part's first.

    def finish(self, multiply_and_store: Callable[[Matrix, Format], None]) -> Function:
        spec = self.spec
        if not spec.experts:
            for (part, matrix), (start, end) in zip(
                spec.part_matrices(self._matrix), pairwise(self._columns), strict=True
            ):
                column = self._column - start
                with (
                    self.kernel.when(column.is_within(self.kernel.index(end - start))) if spec.split else nullcontext()
                ):
                    self._part, self.row_block = part, column * ROW_BLOCKS
                    multiply_and_store(matrix, part.fmt)
            return self.kernel.finish(f"tiles_{spec.label}")
        rows = spec.row_blocks * BLOCK_ROWS
        steps = rows * spec.groups // self._rows_loaded, rows // 2
        for each in self._tiling.matrices(spec.formats, self._matrix, *steps):
            multiply_and_store(*each)
        return self.kernel.finish("bank_tiles")

    def block(self, row_block: Value, group: Value) -> Value:
        """Return a block's number. Past the part's last row or input, the last block stands in."""
        return row_block.min(self._part.end - self._part.start - 1) * self.spec.groups + group.min(self.spec.groups - 1)

    def token(self, place: Value) -> Value:
        """Return the token at this place in the tile. If that is part-filled, its last stands in."""
        return (self.first + place).min(self.last - 1)

    def store(self, place: Value, row: Value, sums: Sequence[Value]) -> None:
        """Apply the epilogue to a token's sums for a run of a row block's rows, and store them if they are real."""
        token, rows = self.first + place, self.spec.row_blocks * BLOCK_ROWS
        row += self._part.start * BLOCK_ROWS
        with self.kernel.when(token.below(self.last) & row.below(self._part.end * BLOCK_ROWS)):
            start, factor = token * rows + row, self._factors and self._factors.load(token)
            sums = [each * factor for each in sums] if factor else sums
            for addends, at in [(self._bias, row), (self._residual, start)]:
                sums = [each + addends.load(at + i) for i, each in enumerate(sums)] if addends else sums
            if self.spec.activation:
                start, sums = start // 2, [*map(partial(activate, self.spec.activation), sums[::2], sums[1::2])]
            for i, each in enumerate(sums):
                self._y.store(start + i, each)


class _StagedActivations:
    """Brings the tile's activations into shared memory. That holds two stages, so each needs only one barrier."""

    def __init__(self, tile: Tile, unit: MatrixUnit, words: Buffer, qparams: Buffer) -> None:
        self._tile, self._kernel = tile, tile.kernel
        self.groups = unit.stage_groups(max(each.bits for each in tile.spec.formats or tile.spec.input_formats))
        self._words, self._qparams, self._count = words, qparams, tile.layout.num_qparams
        self._per_group, self._per_share = WORDS // words.lanes, WORDS // words.lanes // unit.shares
        # A token's words are padded, so that the tokens which a team reads together lie in different banks.
        self._stride = self.groups * self._per_group + (0 if unit.tokens == 1 else 4 if unit.shares == 4 else 1)
        self._shared_words = self._kernel.shared("i32", 2 * TOKENS * self._stride, words.lanes)
        self._shared_qparams = self._kernel.shared("f32", 2 * self.groups * self._count * TOKENS)

    def _mine(self, per_token: int) -> list[tuple[Value, Value]]:
        """Deal out a stage's items. Return this thread's, as a token's place and an item of it."""
        kernel, count = self._kernel, TOKENS * per_token
        items = ((kernel.thread + at) % count for at in range(0, count, kernel.threads))
        return [(each // per_token, each % per_token) for each in items]

    def load(self, group: Value) -> list[Value]:
        """Return this thread's part of the stage that starts at this group."""
        loaded, groups = [], self._tile.spec.groups
        for source, per_group in [(self._words, self._per_group), (self._qparams, self._count)]:
            for place, item in self._mine(self.groups * per_group):
                within = (group * per_group + item).min(groups * per_group - 1)
                loaded.append(source.load(self._tile.token(place) * (groups * per_group) + within))
        return loaded

    def store(self, group: Value, loaded: list[Value]) -> None:
        """Share what `load` gave. A group past the end gets qparams of 0, and so adds nothing."""
        items, (words, qparams) = iter(loaded), self._stage(group)
        for place, item in self._mine(self.groups * self._per_group):
            words.store(place * self._stride + item, next(items))
        for place, item in self._mine(self.groups * self._count):
            is_inside = (group * self._count + item).below(self._tile.spec.groups * self._count)
            qparams.store(item * TOKENS + place, is_inside.select(next(items), 0))

    def reader(self, group: Value, place: Value, share: Value, sum_place: Value) -> "_Reader":
        words, qparams = self._stage(group)
        words = words.after(place * self._stride + share * self._per_share)
        return _Reader(words, qparams.after(sum_place), self._stride, self._per_group, self._per_share, self._count)

    def _stage(self, group: Value) -> tuple[Buffer, Buffer]:
        tokens, per_token = group // self.groups % 2 * TOKENS, self.groups * self._count  # Those before its half.
        return self._shared_words.after(tokens * self._stride), self._shared_qparams.after(tokens * per_token)


class _Reader(NamedTuple):
    """One thread's view of a stage. Groups count from the stage's first, and tokens from the thread's."""

    shared_words: Buffer
    shared_qparams: Buffer
    stride: int
    per_group: int
    per_share: int
    num_qparams: int

    def words(self, group: int, token: int) -> list[Value]:
        start = token * self.stride + group * self.per_group
        return [each for i in range(self.per_share) for each in self.shared_words.load(start + i).scalars()]

    def qparams(self, group: int, token: int) -> list[Value]:
        starts = range(group * self.num_qparams * TOKENS, (group + 1) * self.num_qparams * TOKENS, TOKENS)
        return [self.shared_qparams.load(start + token) for start in starts]


class _Span(NamedTuple):
    """What one thread holds of a span of a block."""

    levels: list[list[Value]]  # For each row loaded.
    factors: list[list[Value]]  # For each row summed: on a token's dot product, and on any sum of its inputs.


class _Product:
    """One thread's part of a tile: its seat in some row blocks, for some runs of an instruction's tokens."""

    def __init__(self, tile: Tile, unit: MatrixUnit, staged: _StagedActivations, matrix: Matrix, fmt: Format) -> None:
        self._tile, self._unit, self._staged, self._matrix, self._fmt = tile, unit, staged, matrix, fmt
        kernel, row_teams = tile.kernel, ROW_BLOCKS // unit.row_blocks
        team, tokens = kernel.thread // unit.team, TOKENS * row_teams * unit.team // unit.threads
        self._seat = unit.seat(kernel.thread % unit.team)
        self._decoder = Decoder(kernel, fmt, tile.layout, unit.shares, self._seat.share)
        self._row_blocks = [tile.row_block + team % row_teams * unit.row_blocks + i for i in range(unit.row_blocks)]
        self._place, self._runs = team // row_teams * tokens, range(0, tokens, unit.tokens)

    def store(self) -> None:
        kernel, unit, seat, staged = self._tile.kernel, self._unit, self._seat, self._staged
        tokens = [run + i for run in self._runs for i in range(unit.sum_tokens)]
        keys = list(product(range(unit.row_blocks), tokens, range(unit.sum_rows)))
        activations, weights = staged.load(kernel.index(0)), self._load(kernel.index(0))
        carry = [kernel.constant(0, "f32")] * len(keys) + activations + weights
        with kernel.loop(0, self._tile.spec.groups, staged.groups, carry) as stage:
            sums, weights = dict(zip(keys, stage.carried, strict=False)), stage.carried[-len(weights) :]
            staged.store(stage.index, stage.carried[len(keys) : -len(weights)])
            ahead = staged.load(stage.index + staged.groups) + self._load(stage.index + staged.groups)
            kernel.barrier()
            reader = staged.reader(stage.index, self._place + seat.token, seat.share, self._place + seat.sum_token)
            stored = iter(weights)
            for group in range(staged.groups):
                self._add_group(
                    sums, [self._decode(stored, stage.index + group) for _ in self._row_blocks], reader, group
                )
            stage.carried = [*sums.values(), *ahead]
        sums = dict(zip(keys, stage.carried, strict=False))
        for token, (number, row_block) in product(tokens, enumerate(self._row_blocks)):
            run = [sums[number, token, row] for row in range(unit.sum_rows)]
            self._tile.store(self._place + seat.sum_token + token, row_block * BLOCK_ROWS + seat.sum_row, run)

    def _load(self, first_group: Value) -> list[Value]:
        """Return what `_decode` takes, for each block of the stage."""
        (weight, scales), fmt, unit, loaded = self._matrix, self._fmt, self._unit, []
        assert scales
        for group, row_block in product(range(self._staged.groups), self._row_blocks):
            block, per_vector = self._tile.block(row_block, first_group + group), BLOCK_ROWS // unit.rows_loaded
            start = block * (fmt.bits * per_vector) + self._seat.row // unit.rows_loaded
            loaded += [weight.load(start + each * per_vector) for each in self._decoder.vectors]
            starts = [(each * BLOCK_ROWS + self._seat.sum_row) // 2 for each in scale_rows(fmt, block)]
            loaded += [scales.load(start + pair) for pair, start in product(range(unit.sum_rows // 2), starts)]
        return loaded

    def _decode(self, stored: Iterator[Value], group: Value) -> list[_Span]:
        """Return each span of a block."""
        fmt, spans = self._fmt, []
        vectors = [next(stored).scalars() for _ in self._decoder.vectors]
        levels = [self._decoder.levels(row) for row in zip(*vectors, strict=True)]
        count = fmt.num_qparams + fmt.has_sub_scale_rows
        pairs = [[next(stored) for _ in range(count)] for _ in range(self._unit.sum_rows // 2)]
        for span in range(fmt.spans):
            both = (span_qparams(self._tile.kernel, fmt, each, group, span) for each in pairs)
            rows = [row for qparams in both for row in zip(*(each.scalars() for each in qparams), strict=True)]
            factors = [[row[0], zero_term(row, fmt)] if fmt.zero else [row[0]] for row in rows]
            spans.append(_Span([self._within(row, span) for row in levels], factors))
        return spans

    def _within(self, words: list[Value], span: int) -> list[Value]:
        """Clear the levels outside a span. A matrix unit sums a whole group, so each span needs its own product."""
        if self._fmt.spans == 1:
            return words
        places = (self._seat.share * len(words) + j for j in range(len(words)))
        is_inside = ((each // (WORDS // self._fmt.spans)).equals(span) for each in places)
        return [inside.select(word, 0) for inside, word in zip(is_inside, words, strict=True)]

    def _add_group(
        self, sums: dict[tuple[int, int, int], Value], blocks: list[list[_Span]], reader: _Reader, group: int
    ) -> None:
        kernel, unit, fmt = self._tile.kernel, self._unit, self._fmt
        # A sum that starts at ROUNDER's bits ends as the float `ROUNDER + sum`, which one multiply-add can scale.
        start = kernel.constant(ROUNDER_BITS if unit.fuses_exactly else 0, "i32")
        for run in self._runs:
            x, qparams = reader.words(group, run), [reader.qparams(group, run + i) for i in range(unit.sum_tokens)]
            for number, span in product(range(len(blocks)), range(fmt.spans)):
                levels, factors = blocks[number][span]
                dots = unit.multiply(kernel.isa, levels, x, start)
                for dot, (row, i) in zip(dots, product(range(unit.sum_rows), range(unit.sum_tokens)), strict=True):
                    scale, *input_sums = qparams[i]
                    scaled = (
                        dot.view("f32").fma(scale, scale * -ROUNDER) if unit.fuses_exactly else dot.to("f32") * scale
                    )
                    terms = [scaled, span_sum(input_sums, fmt, span)] if fmt.zero else [scaled]
                    for term, factor in zip(terms, factors[row], strict=True):
                        sums[number, run + i, row] = term.fma(factor, sums[number, run + i, row])
