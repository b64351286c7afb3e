"""CPU attention for a run of a prompt's tokens, with one token in each lane.

Keys and values are then converted once for all of them, and nothing is added across lanes. Each sum is made in the
order of `attention.py`, so a token gets the same bits from either.
"""

from collections.abc import Sequence
from itertools import product

from aot.kernels.cpu.isa import Isa
from aot.kernels.cpu.kv_cache import BLOCK, KvCache, head_group_size, merge_factors, partition_count, zero_padding
from aot.kernels.dispatch import Dim
from aot.kernels.heads import MASKED, Heads, SinkLogits, VisibleSlots
from aot.kernels.vectors import Buffer, Index, Value, largest_divisor, transposed
from runtime.format.manifest import Column

_WIDEST = 256  # The total width of the heads that are at work together, which bounds the stack.
_UNSEEN = 2 * MASKED  # Its weight is 0 even in a block of which a token sees nothing.


class _Vectors:
    """An array of `[count, group]` vectors on the stack."""

    def __init__(self, kv: KvCache, count: int, group: int) -> None:
        self._lanes, self._group = kv.isa.lanes, group
        self._buffer = kv.kernel.scratch("f32", count, group, self._lanes)

    def __getitem__(self, place: tuple[Index, Index]) -> Value:
        return self._buffer.load((place[0] * self._group + place[1]) * self._lanes, self._lanes)

    def __setitem__(self, place: tuple[Index, Index], value: Value) -> None:
        self._buffer.store((place[0] * self._group + place[1]) * self._lanes, value)


class QueryTile:
    """The tile that holds `token`. It `is_causal` if it is full, and each token reads one key more than the last."""

    @staticmethod
    def fits(isa: Isa, heads: Heads) -> bool:
        return heads.dim % isa.lanes == 0 and heads.dim <= _WIDEST

    def __init__(self, kv: KvCache, token: Value, tokens: Dim, sink_logits: SinkLogits) -> None:
        self._sink_logits = sink_logits
        kernel, lanes, dim = kv.kernel, kv.isa.lanes, kv.heads.dim
        self._kv, self._kernel, self._lanes, self._dim = kv, kernel, lanes, dim
        self._group = group = largest_divisor(head_group_size(kv.heads), min(3, _WIDEST // dim))
        self._keys = 1 << (8 // group).bit_length() - 1  # So many are scored together.
        self._queries, self._scores = _Vectors(kv, dim, group), _Vectors(kv, BLOCK, group)
        # A softmax: its weighted values, `lanes` sums of its weights, and its peak.
        self._part, self._whole = (_Vectors(kv, dim + lanes + 1, group) for _ in range(2))
        self._floats = kernel.scratch("f32", max(BLOCK * lanes, self._keys * dim))
        self._rows = kernel.scratch("i32", BLOCK)
        self.first = token - token % lanes
        is_full = (self.first + (lanes - 1)).below(kernel.size(tokens))
        start, length = (kv.field(self.first, each) for each in (Column.START, Column.LENGTH))
        with kernel.loop(0, is_full.select(kernel.index(lanes), 0), carry=[is_full]) as each:
            wanted: dict[Column, Index] = {Column.START: start, Column.LENGTH: length + each.index}
            wanted |= {Column.TAIL_LENGTH: 0, Column.SINKS: 0}
            for column, value in wanted.items():
                each.carried = [each.carried[0] & kv.field(self.first + each.index, column).equals(value)]
        (self.is_causal,) = each.carried
        self._counts = kernel.table(range(lanes), "i32") + length.to("i32")

    def attend(self, first_query: Value, key_head: Value, out: Buffer) -> None:
        kv, kernel, stride = self._kv, self._kernel, partition_count(self._kv.heads) * BLOCK
        visible = VisibleSlots(kv, self.first + (self._lanes - 1))
        with kernel.loop(first_query, first_query + head_group_size(kv.heads), self._group) as query:
            self._load_queries(query.index)
            self._clear(self._whole)
            with kernel.loop(0, visible.count.min(stride), BLOCK) as part:
                self._clear(self._part)
                with kernel.loop(part.index, visible.count, stride) as block:
                    kv.find_rows(self._rows, visible, key_head, block.index)
                    size = (visible.count - block.index).min(BLOCK)
                    self._score(block.index, size)
                    self._add_values(size, self._softmax())
                self._merge()
            self._store(query.index, out.after(self.first * kv.heads.out_width))

    def _load_queries(self, first_query: Value) -> None:
        kernel, lanes, dim = self._kernel, self._lanes, self._dim
        with kernel.loop(0, self._group) as head:
            with kernel.loop(0, lanes) as token:
                query = self._kv.query(self.first + token.index, first_query + head.index, 0)
                for number, piece in enumerate(query.split(dim // lanes)):
                    self._queries[token.index + number * lanes, head.index] = piece
            with kernel.loop(0, dim, lanes) as column:
                places = [(column.index + i, head.index) for i in range(lanes)]
                for place, each in zip(places, transposed([self._queries[each] for each in places]), strict=True):
                    self._queries[place] = each

    def _clear(self, softmax: _Vectors) -> None:
        last = self._dim + self._lanes
        with self._kernel.loop(0, last + 1) as row:
            value = row.index.below(last).select(self._vector(0), MASKED)
            for head in range(self._group):
                softmax[row.index, head] = value

    def _vector(self, number: float) -> Value:
        return self._kernel.constant(number, "f32", self._lanes)

    def _score(self, first_rank: Value, size: Value) -> None:
        kv, kernel, dim = self._kv, self._kernel, self._dim
        with kernel.loop(0, size, self._keys) as key:
            for i in range(self._keys):
                row = self._rows.load(key.index + i)
                self._floats.store(i * dim, kv.load(row, False, 0, dim))
                kv.prefetch(row, True, 0, dim)
            places = product(range(self._keys), range(self._group))
            for (i, head), score in zip(places, self._products(kernel.index(0), self._lanes), strict=True):
                is_seen = (first_rank + key.index + i).to("i32").splat(self._lanes).below(self._counts)
                self._scores[key.index + i, head] = is_seen.select(score, _UNSEEN)
        with kernel.loop(size, BLOCK) as key:
            for head in range(self._group):
                self._scores[key.index, head] = self._vector(_UNSEEN)

    def _products(self, first: Value, count: int) -> list[Value]:
        """Return for each key and head the sum of `count` of the lanes in which a lone token adds its products."""
        sums = [self._vector(0)] * (self._keys * self._group)
        if count > 2:
            with self._kernel.loop(first, first + count, count // 2, sums) as half:
                pairs = zip(half.carried, self._products(half.index, count // 2), strict=True)
                half.carried = [a + b for a, b in pairs]
            return half.carried
        if count == 2:
            return [a + b for a, b in zip(self._products(first, 1), self._products(first + 1, 1), strict=True)]
        for column in (first + each for each in range(0, self._dim, self._lanes)):
            keys = [self._floats.load(column + i * self._dim) for i in range(self._keys)]
            terms = product(keys, [self._queries[column, head] for head in range(self._group)])
            sums = [query.fma(key, each) for (key, query), each in zip(terms, sums, strict=True)]
        return sums

    def _softmax(self) -> list[Value]:
        """Turn scores into weights. Return the factors by which the partition's earlier sums must shrink."""
        kernel, lanes, group = self._kernel, self._lanes, range(self._group)
        last = self._dim + lanes
        before = [self._part[last, head] for head in group]
        with kernel.loop(0, BLOCK, carry=before) as key:
            key.carried = [peak.max(self._scores[key.index, head]) for head, peak in enumerate(key.carried)]
        peaks = key.carried
        decays = [(old - new).exp2() for old, new in zip(before, peaks, strict=True)]
        with kernel.loop(0, lanes) as lane:
            with kernel.loop(lane.index, BLOCK, lanes, [self._vector(0) for _ in group]) as key:
                for head in group:
                    self._scores[key.index, head] = weight = (self._scores[key.index, head] - peaks[head]).exp2()
                    key.carried[head] += weight
            for head in group:
                place = lane.index + self._dim, head
                self._part[place] = self._part[place].fma(decays[head], key.carried[head])
        for head in group:
            self._part[last, head] = peaks[head]
        return decays

    def _add_values(self, size: Value, decays: Sequence[Value]) -> None:
        kv, kernel, lanes = self._kv, self._kernel, self._lanes
        columns = largest_divisor(lanes, (kv.isa.registers - 4) // self._group)
        with kernel.loop(0, self._dim, lanes) as slab:
            with kernel.loop(0, size) as key:
                self._floats.store(key.index * lanes, kv.load(self._rows.load(key.index), True, slab.index, lanes))
            with kernel.loop(0, lanes, columns) as column:
                places = [(slab.index + column.index + i, head) for i in range(columns) for head in range(self._group)]
                with kernel.loop(0, size, carry=[self._part[at, head] * decays[head] for at, head in places]) as key:
                    values = [self._floats.load(key.index * lanes + column.index + i) for i in range(columns)]
                    terms = product(values, [self._scores[key.index, head] for head in range(self._group)])
                    key.carried = [w.fma(value, each) for (value, w), each in zip(terms, key.carried, strict=True)]
                for place, each in zip(places, key.carried, strict=True):
                    self._part[place] = each

    def _merge(self) -> None:
        kernel, last = self._kernel, self._dim + self._lanes
        with kernel.loop(0, self._group) as head:
            peak = last, head.index
            self._whole[peak], kept, added = merge_factors(self._whole[peak], self._part[peak])
            with kernel.loop(0, last) as row:
                place = row.index, head.index
                self._whole[place] = self._part[place].fma(added, self._whole[place] * kept)

    def _store(self, first_query: Value, out: Buffer) -> None:
        kernel, lanes, dim, heads = self._kernel, self._lanes, self._dim, self._kv.heads
        with kernel.loop(0, self._group) as head:
            weights = [self._whole[dim + lane, head.index] for lane in range(lanes)]
            while half := len(weights) // 2:
                weights = [a + b for a, b in zip(weights[:half], weights[half:], strict=True)]
            tokens, peak = [self.first + i for i in range(lanes)], self._whole[dim + lanes, head.index]
            factor = self._vector(1) / self._sink_logits.added(weights[0], peak, tokens, first_query + head.index)
            with kernel.loop(0, dim, lanes) as column:
                rows = transposed([self._whole[column.index + i, head.index] * factor for i in range(lanes)])
                for token, row in enumerate(rows):
                    out.store((first_query + head.index) * dim + column.index + token * heads.out_width, row)
        with kernel.loop(0, lanes) as each:
            zero_padding(out.after(each.index * heads.out_width), heads)
