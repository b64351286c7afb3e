"""How the CPU's attention kernels rotate heads, and write and find keys and values."""

from aot.kernels.cpu.isa import CACHE_LINE, Isa
from aot.kernels.cpu.softmax import BLOCK
from aot.kernels.dispatch import Dim, Kernel
from aot.kernels.heads import Heads, Operands, Reading
from aot.kernels.vectors import BITS, LOG2_E, Buffer, Index, Value


class Layer(Operands):
    read_slots: Buffer  # Declared by a kernel that reads.

    def __init__(self, isa: Isa, heads: Heads, tokens: Dim, precision: str, writes: bool) -> None:
        super().__init__(Kernel(), heads, tokens, precision, writes)
        self.isa = isa

    def rotate(self, token: Value, head: Value, rotation: Index) -> Value:
        """Head number `head` of qkv, turned to the token's position (rotation 0) or its rank (1)."""
        dim = self.heads.dim
        x = self.qkv.load(self.head_start(token, head), dim)
        if self.gains:
            x = (
                x
                * (x * x).sum().inverse_rms(dim, self.heads.norm_epsilon)
                * self.gains.load(self.gains_start(token, head), dim)
            )
        (a, b), (cos, sin) = x.split(2), self.rotations.load((token * 2 + rotation) * dim, dim).split(2)
        return a.fma(cos, b * sin * -1).join(b.fma(cos, a * sin))

    def write(self, token: Value, head: Value) -> None:
        heads, at = self.heads, self.new_key_start(token, head)
        value = self.qkv.load(self.head_start(token, head + heads.queries + heads.keys), heads.dim)
        self.cache.store(at, self.rotate(token, head + heads.queries, 0).to(self.cache.element))
        self.cache.store(at + self.key_to_value, value.to(self.cache.element))

    def query(self, token: Value, head: Value, rotation: Index) -> Value:
        """Scaled so that its products with keys are scores."""
        return self.rotate(token, head, rotation) * (self.heads.softmax_scale * LOG2_E)

    def find_rows(self, rows: Buffer, reading: Reading, head: Value, first: Value) -> None:
        """In the cache, of a block's keys. After the last key come repeats of it. A block past it is left as it is."""
        kernel, lanes, slots, head = self.kernel, self.isa.lanes, self.read_slots, head.to("i32")
        with kernel.loop(0, first.below(reading.count).select(kernel.index(BLOCK), 0), lanes) as keys:
            start, last_slot = first + keys.index, slots.load(reading.place(reading.count - 1))
            is_run = (start + (lanes - 1)).below(reading.stretch_end(start))
            with kernel.when(is_run, [last_slot.splat(lanes)]) as run:
                run.carried = [slots.load(reading.place(start), lanes)]
            rows.store(keys.index, self.key_row(run.carried[0], head))
            with kernel.loop(0, is_run.select(kernel.index(0), (reading.count - start).min(lanes))) as key:
                rows.store(keys.index + key.index, self.key_row(slots.load(reading.place(start + key.index)), head))

    def key_start(self, rows: Buffer, key: Index) -> Value:
        return rows.load(key).to("index") * self.heads.dim

    def prefetch(self, start: Value, count: int) -> None:
        for line in range(0, count, CACHE_LINE * 8 // BITS[self.cache.element]):
            self.cache.prefetch(start + line, 2)


def pad(row: Buffer, heads: Heads) -> None:
    """A token's row of attention's result."""
    if padding := heads.out_width - (used := heads.queries * heads.dim):
        row.store(used, row.code.constant(0, "f32", padding))
