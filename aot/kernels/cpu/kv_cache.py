"""What the CPU's two attention kernels share: RoPE, the cache, and an order of sums that both follow to the bit.

A token walks its keys in order of rank, a block at a time, with an online softmax in powers of two. A model with few
heads deals the blocks out to several *partitions*, each with its own softmax, so that more cores share a long context.
"""

from aot.kernels.cpu.isa import CACHE_LINE, Isa
from aot.kernels.dispatch import Kernel
from aot.kernels.heads import AttentionOperands, AttentionSpec, Heads, VisibleSlots, to_int8
from aot.kernels.vectors import BITS, LOG2_E, Buffer, Index, Value, largest_divisor

BLOCK = 64
_WIDTH_OF_1B = 1024  # Of all query heads. A smaller model gains nothing from many cores.
_MAX_PARTITIONED, _MAX_PARTITIONS = 8192, 16  # The floats of all partitions' sums, which are on the stack.


def head_group_size(heads: Heads) -> int:
    """Return how many query heads share each load of a key or value."""
    return largest_divisor(heads.queries // heads.keys, 4)


def partition_count(heads: Heads) -> int:
    """Return how many workgroups share a head's keys in a decode step, so that there are 32 in all if the stack allows.

    Workers claim eight at a time once there are eight for each, so 16 to 31 would divide badly by two.
    """
    size = head_group_size(heads)
    groups = heads.queries // size
    if groups < 8 and heads.queries * heads.dim < _WIDTH_OF_1B:
        return min(4, 15 // groups)
    return min(-(-32 // groups), _MAX_PARTITIONED // (size * heads.dim), _MAX_PARTITIONS) or 1


def merge_factors(peak: Value, other: Value) -> tuple[Value, Value, Value]:
    """Return the higher of two softmaxes' peak scores, and the factor for each one's sums."""
    top = peak.max(other)
    return top, (peak - top).exp2(), (other - top).exp2()


class KvCache(AttentionOperands):
    read_slots: Buffer  # Declared by a kernel that reads.

    def __init__(self, isa: Isa, spec: AttentionSpec, writes: bool) -> None:
        super().__init__(Kernel(), spec, writes, ("i8", 0) if spec.is_int8 else None)
        self.isa, self._to_value = isa, self.key_to_value(spec.heads.dim)

    def rotate(self, token: Value, head: Value, rotation: Index) -> Value:
        """Return head number `head` of qkv, rotated to the token's position (rotation 0) or its rank (1)."""
        dim, rotated = self.heads.dim, self.heads.rotated
        x = self.qkv.load(self.head_start(token, head), dim)
        if self.norm_weight:
            x *= (x * x).sum().inverse_rms(dim, self.heads.norm_epsilon)
            x *= self.norm_weight.load(self.norm_start(token, head), dim)
        a, b = x.shuffle(range(rotated)).split(2)
        cos, sin = self.rotations.load((token * 2 + rotation) * rotated, rotated).split(2)
        turned = a.fma(cos, b * sin * -1).join(b.fma(cos, a * sin))
        whole = turned.join(x.shuffle(range(rotated, dim))) if rotated < dim else turned
        return whole * self.smoothing.load(head * dim, dim) if self.smoothing else whole

    def write(self, token: Value, head: Value) -> None:
        heads, row = self.heads, self.new_key_row(token, head)
        value = self.qkv.load(self.head_start(token, head + heads.first_value), heads.dim)
        if heads.value_norm:
            value *= (value * value).sum().inverse_rms(heads.dim, heads.norm_epsilon)
        for is_value, numbers in [(False, self.rotate(token, head + heads.queries, 0)), (True, value)]:
            if self.scales:
                numbers, scale = to_int8(numbers, numbers.apply("math.absf").largest())
                self.scales.store(self.scale_place(row, is_value), scale)
            self.cache.store(self._start(row, is_value), numbers.to(self.cache.element))

    def query(self, token: Value, head: Value, rotation: Index) -> Value:
        """Return a rotated query, scaled so that its products with keys are scores."""
        return self.rotate(token, head, rotation) * self.query_scale(token, LOG2_E)

    def find_rows(self, rows: Buffer, visible: VisibleSlots, head: Value, first: Value) -> None:
        """Store the cache rows of a block's keys. The last key fills its block, and a later block is left as it is."""
        kernel, lanes, slots = self.kernel, self.isa.lanes, self.read_slots
        head = head.to("i32")
        with kernel.loop(0, first.below(visible.count).select(kernel.index(BLOCK), 0), lanes) as keys:
            start = first + keys.index
            last_slot = slots.load(visible.place(visible.count - 1))
            is_run = (start + (lanes - 1)).below(visible.span_end(start))
            with kernel.when(is_run, [last_slot.splat(lanes)]) as run:
                run.carried = [slots.load(visible.place(start), lanes)]
            rows.store(keys.index, self.key_row(run.carried[0], head))
            for is_value in (False, True):
                if self.scales:
                    self.scales.prefetch(self.scale_place(self.key_row(run.carried[0].lane(lanes - 1), head), is_value))
            with kernel.loop(0, is_run.select(kernel.index(0), (visible.count - start).min(lanes))) as key:
                rows.store(keys.index + key.index, self.key_row(slots.load(visible.place(start + key.index)), head))

    def load(self, row: Value, is_value: bool, column: Index, count: int) -> Value:
        """Return some columns of the key in a row that `find_rows` gave, or of its value, in f32."""
        numbers = self.cache.load(self._start(row, is_value) + column, count).to("f32")
        return numbers * self.scales.load(self.scale_place(row, is_value)) if self.scales else numbers

    def prefetch(self, row: Value, is_value: bool, column: Index, count: int) -> None:
        for line in range(0, count, CACHE_LINE * 8 // BITS[self.cache.element]):
            self.cache.prefetch(self._start(row, is_value) + column + line, 2)

    def _start(self, row: Value, is_value: bool) -> Value:
        return self.row_start(row.to("index"), self.heads.dim) + self._to_value * is_value


def zero_padding(row: Buffer, heads: Heads) -> None:
    used = heads.queries * heads.dim
    if used < heads.out_width:
        row.store(used, row.code.constant(0, "f32", heads.out_width - used))
